"""Predicts the length of stay at an older clinic, from the labelled records of a younger one."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

import jaxtl


def patients(mean_age, n=1000):  # A made-up clinic, with text and gaps.
    rng = np.random.default_rng(mean_age)
    age, dose = rng.normal(mean_age, 12, n), rng.uniform(0, 4, n)
    ward = rng.choice(["cardiology", "surgery", "general"], n)
    days = rng.normal((age / 25) ** 2 + 2 * np.sin(2 * dose) + age / 20 * (ward == "surgery"))
    dose[rng.random(n) < 0.05] = np.nan
    return pd.DataFrame({"age": age, "dose": dose, "ward": ward, "days": days})


source, target = patients(45), patients(58)
days, truth = source.pop("days"), target.pop("days")
fit = jaxtl.adapt(source, days, target)
print(fit.summary())

trees = HistGradientBoostingRegressor().fit(pd.get_dummies(source), days)
guesses = {"adapt": fit.predict(target), "boosted trees": trees.predict(pd.get_dummies(target))}
errors = {name: np.mean((guess - truth) ** 2) for name, guess in guesses.items()}
print("\nOn the target's hidden labels:", ", ".join(f"{k} {v:.2f}" for k, v in errors.items()))
