"""What a practitioner fits anyway: a linear model and boosted trees, with default settings."""

import warnings

import numpy as np
import pandas as pd
from scipy.linalg import fractional_matrix_power
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def predictions(x, y, new, trees=None):
    """Of both peers, after imputing, scaling and one-hot encoding. Given ``trees`` get it raw."""
    train, test, raw = encoded(x, new)
    if trees is not None:
        return _linear(train, y, test), trees(raw[0], y, raw[1])
    kind = HistGradientBoostingRegressor if y.dtype.kind == "f" else HistGradientBoostingClassifier
    return _linear(train, y, test), kind().fit(train, y).predict(test)


def with_labels(x, y, labelled, known, new):
    """LightGBM and a linear model on both domains with a site column; a linear one on the few."""
    both = pd.concat([x.assign(site=0), labelled.assign(site=1)])
    labels = np.concatenate([y, known])
    train, test, raw = encoded(both, new.assign(site=1))
    boosted = lightgbm(raw[0], labels, raw[1], np.where(both["site"], 5, 1))
    few, other, _ = encoded(labelled, new)
    return boosted, _linear(train, labels, test), _linear(few, known, other)


def encoded(x, new):
    """Both tables as numbers; and then both with their text as categories."""
    both = pd.concat([x, new]).rename(columns=str)
    for name in both.select_dtypes("datetime"):
        both[name] = (both[name] - both[name].min()).dt.days
    numeric = list(both.select_dtypes("number"))
    text = [name for name in both if name not in numeric]
    both[text] = both[text].astype(object).fillna("").astype(str).astype("category")
    prepare = make_column_transformer(
        (make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler()), numeric),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=100), text),
    )
    raw = both[: len(x)], both[len(x) :]
    return prepare.fit_transform(raw[0]), prepare.transform(raw[1]), raw


def _linear(x, y, new):
    with warnings.catch_warnings(action="ignore"):  # Of the default number of iterations.
        return (RidgeCV() if y.dtype.kind == "f" else LogisticRegression()).fit(x, y).predict(new)


def lightgbm(x, y, new, weights=None):
    """With its own handling of categories and gaps."""
    import lightgbm

    model = (lightgbm.LGBMRegressor if y.dtype.kind == "f" else lightgbm.LGBMClassifier)(verbose=-1)
    x, new = (v.set_axis(range(v.shape[1]), axis=1) for v in (x, new))
    return model.fit(x, y, weights).predict(new)


def after_coral(x, y, new):
    """Logistic regression on standardised domains, the source given the target's covariance."""
    x, new = (StandardScaler().fit_transform(v) for v in (x, new))
    own, other = (np.cov(v.T) + np.eye(v.shape[1]) for v in (x, new))
    x = x @ fractional_matrix_power(own, -0.5) @ fractional_matrix_power(other, 0.5)
    return LogisticRegression(max_iter=1000).fit(x, y).predict(new)
