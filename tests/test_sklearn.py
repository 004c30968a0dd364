import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import jaxtl
from benchmarks.tables import peers
from jaxtl.sklearn import AdaptedClassifier, AdaptedRegressor
from tests.tables.test_adapt import TRUTH, Y_TARGET, T, X, Y, grades


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "kind", [pytest.param(AdaptedRegressor, marks=pytest.mark.study), AdaptedClassifier]
)
def test_the_estimator_checks(kind):
    results = check_estimator(kind(), on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.slow
def test_clone_pipeline_and_search_on_raw_tables():
    pipeline = make_pipeline(FunctionTransformer(), jaxtl.sklearn.AdaptedRegressor())
    search = GridSearchCV(clone(pipeline), {"adaptedregressor__estimators": [(), [Ridge()]]}, cv=2)
    search.fit(X, Y, adaptedregressor__X_target=T[:200])
    errors = [np.mean((p - TRUTH) ** 2) for p in (search.predict(T), *peers.predictions(X, Y, T))]
    assert errors[0] < min(errors[1:]) / 2
    assert search.best_estimator_[-1].fit_.shift.p_value < 0.01
    assert AdaptedClassifier().fit(X, grades(Y)).score(T, grades(Y_TARGET)) > 0.8
