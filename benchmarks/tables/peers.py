"""What a practitioner fits anyway: a linear model and boosted trees, with default settings."""

import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def predictions(x, y, new):
    """Of both peers, after imputing, scaling and one-hot encoding."""
    both = pd.concat([x, new]).rename(columns=str)
    numeric = list(both.select_dtypes("number"))
    text = [name for name in both if name not in numeric]
    both[text] = both[text].astype(object).fillna("").astype(str)
    prepare = make_column_transformer(
        (make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler()), numeric),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), text),
    )
    train, test = prepare.fit_transform(both[: len(x)]), prepare.transform(both[len(x) :])
    if y.dtype.kind == "f":
        models = RidgeCV(), HistGradientBoostingRegressor()
    else:
        models = LogisticRegression(), HistGradientBoostingClassifier()
    return [model.fit(train, y).predict(test) for model in models]
