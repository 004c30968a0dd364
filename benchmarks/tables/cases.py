"""Raw tables with a shift, for ``adapt``. Each case gives a whole source and target for a seed."""

import numpy as np
import pandas as pd

from benchmarks import cases
from benchmarks.cases import Case


def numbers(draw):
    def case(seed):
        x, y, target, y_target = draw(seed)
        return Case(pd.DataFrame(x), y, pd.DataFrame(target), y_target)

    return case


def domains(name, source_ids, target_ids, unique=False):
    def draw(seed):
        data = cases.load(name)
        keep = ~pd.DataFrame(data["x"]).duplicated().to_numpy() | (not unique)
        sides = (keep & np.isin(data["domain"], ids) for ids in (source_ids, target_ids))
        return cases.split(data["x"], data["y"], *sides)

    return numbers(draw)


def queried(name, source, target, label, drop):
    def draw(seed):
        table = cases.table(name)
        a, b = table.query(source), table.query(target)
        return Case(
            a.drop(columns=drop), label(a).to_numpy(), b.drop(columns=drop), label(b).to_numpy()
        )

    return draw


def bikes(source, target):
    drop = ["instant", "dteday", "casual", "registered", "cnt"]
    return queried("bike_hourly", source, target, lambda t: t.cnt.astype(float), drop)


def heart(source, target):
    sides = (f"dataset == {name!r}" for name in (source, target))
    return queried("heart_disease", *sides, lambda t: t.num > 0, ["id", "dataset", "num"])


def census(source, target, *drop):
    return queried(
        "adult", source, target, lambda t: t.income, ["fnlwgt", "split", "income", *drop]
    )


def digits(strength):
    def draw(seed):
        x, y, target, y_target = cases.digits(seed, strength)
        return Case(x, y.argmax(axis=1).astype(str), target, y_target.argmax(axis=1).astype(str))

    return numbers(draw)


HOME, ABROAD = (
    "native_country == 'United-States'",
    "native_country != 'United-States' and native_country.notna()",
)
NINE = {
    "airfoil": numbers(cases.airfoil),
    "abalone, adults to infants": domains("abalone", [0, 1], [2]),
    "California, the rest to inland": domains("california_housing", [0, 2, 3, 4], [1]),
    "wine, white to red": domains("wine_quality", [1], [0], unique=True),
    "bikes, 2012, season 2 to 4": bikes("yr == 1 and season == 2", "yr == 1 and season == 4"),
    "digits, biased": digits(2.0),
    "heart, Cleveland to Hungary": heart("Cleveland", "Hungary"),
    "heart, Cleveland to Long Beach": heart("Cleveland", "VA Long Beach"),
    "census, United States to elsewhere": census(HOME, ABROAD, "native_country"),
}


def sampled(draw, seed, size=1000):
    """At most so many random rows a side; ``None`` is all."""
    (x, y, target, y_target), rng = draw(seed), np.random.default_rng(seed)
    a, b = (rng.permutation(len(v))[:size] for v in (y, y_target))
    return Case(x.iloc[a], y[a], target.iloc[b], y_target[b])


def error(predicted, y):
    return np.mean((predicted - y) ** 2 if y.dtype.kind == "f" else predicted != y)
