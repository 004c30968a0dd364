"""Raw tables with a shift, for ``adapt``. Each case gives a whole source and target for a seed."""

import jax
import numpy as np
import pandas as pd

import jaxtl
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


def mushrooms(source, target):
    sides = (f"`stalk-shape` == {shape!r}" for shape in (source, target))
    return queried("mushrooms", *sides, lambda t: t["class"], ["class", "stalk-shape"])


def digits(strength):
    def draw(seed):
        x, y, target, y_target = cases.digits(seed, strength)
        return Case(x, y.argmax(axis=1).astype(str), target, y_target.argmax(axis=1).astype(str))

    return numbers(draw)


def biased(name, strength):
    def draw(seed):
        data = cases.load(name)
        x, y = data["x"], data["y"]
        z = np.nan_to_num((x - np.nanmean(x, axis=0)) / np.nanstd(x, axis=0))
        chosen = jaxtl.datasets.impose_selection_bias(
            jax.random.key(seed), z, np.arange(len(x)), strength=strength
        )
        return cases.split(x, y, chosen.y_source, chosen.y_target)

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
# These shaped the method too.
FURTHER = {
    "mushrooms, enlarging to tapering": mushrooms("e", "t"),
    "census, men to women": census("sex == 'Male'", "sex == 'Female'", "sex", "relationship"),
    "bikes, 2011, season 3 to 2": bikes("yr == 0 and season == 3", "yr == 0 and season == 2"),
    "California, biased": biased("california_housing", 2.0),
    "diabetes, no shift": numbers(cases.diabetes_unshifted),
}
# These were first run once the method was fixed.
UNSEEN = {
    "mushrooms, tapering to enlarging": mushrooms("t", "e"),
    "census, private to government": census(
        "workclass == 'Private'", "workclass.str.endswith('gov', na=False)", "workclass"
    ),
    "census, under 40 to older": census("age < 40", "age >= 40"),
    "bikes, 2012, season 4 to 1": bikes("yr == 1 and season == 4", "yr == 1 and season == 1"),
    "bikes, 2012, dry to wet": bikes("yr == 1 and weathersit == 1", "yr == 1 and weathersit > 1"),
    "heart, Hungary to Cleveland": heart("Hungary", "Cleveland"),
    "wine, red to white": domains("wine_quality", [0], [1], unique=True),
    "abalone, infants to adults": domains("abalone", [2], [0, 1]),
    "California, inland to the rest": domains("california_housing", [1], [0, 2, 3, 4]),
    "digits, biased the other way": digits(-2.0),
}
# Those with 2,000 source rows or more, to be used whole. They shaped the boosted trees.
WHOLE = {
    name: draw
    for name, draw in (NINE | FURTHER | UNSEEN).items()
    if name.startswith(("abalone, adults", "California", "wine, white", "bikes", "census"))
}
# These were first run once the trees were fixed.
WHOLE_UNSEEN = {
    "census, women to men": census("sex == 'Female'", "sex == 'Male'", "sex", "relationship"),
    "census, full to part time": census("hours_per_week >= 40", "hours_per_week < 40"),
    "census, white to others": census("race == 'White'", "race != 'White'", "race"),
    "bikes, 2011, mild to humid": bikes("yr == 0 and hum < 0.7", "yr == 0 and hum >= 0.7"),
    "bikes, odd to even months": bikes("mnth % 2 == 1", "mnth % 2 == 0"),
    "California, biased the other way": biased("california_housing", -2.0),
    "wine, biased": biased("wine_quality", 2.0),
    "school, biased": biased("school", 2.0),
}


def sampled(draw, seed, size=1000):
    """At most so many random rows a side; ``None`` is all."""
    (x, y, target, y_target), rng = draw(seed), np.random.default_rng(seed)
    a, b = (rng.permutation(len(v))[:size] for v in (y, y_target))
    return Case(x.iloc[a], y[a], target.iloc[b], y_target[b])


def error(predicted, y):
    return np.mean((predicted - y) ** 2 if y.dtype.kind == "f" else predicted != y)
