"""A user's scikit-learn estimators, as candidates of ``adapt``."""

import inspect
from typing import Any, NamedTuple, Self

import numpy as np

from jaxtl._src.base.messages import shown


class Wrapped(NamedTuple):
    """A user's estimator, which predicts columns from the ``used`` features."""

    estimator: Any
    width: int
    used: np.ndarray

    @classmethod
    def fit(
        cls, estimator: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray, used: np.ndarray
    ) -> Self:
        """Fits a copy, with the weights if it takes any."""
        import sklearn.base

        kept, model = weights > 0, sklearn.base.clone(estimator)
        name = weight_argument(model) if np.ptp(weights[kept]) > 0 else None
        extra = {name: weights[kept] / weights[kept].mean()} if name else {}
        labels = y[kept, 0] if y.shape[1] == 1 else y[kept].argmax(axis=1)
        with sklearn.config_context(enable_metadata_routing=False):  # The keyword does the routing.
            model.fit(x[kept][:, used], labels, **extra)
        return cls(model, y.shape[1], used)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Predicts columns of shape ``(n, width)``."""
        x, identity = x[:, self.used], np.eye(self.width)
        if self.width == 1:
            return np.reshape(self.estimator.predict(x), (-1, 1))
        if hasattr(self.estimator, "predict_proba"):
            return self.estimator.predict_proba(x) @ identity[self.estimator.classes_]
        return identity[self.estimator.predict(x)]


def check_estimators(estimators: Any, classify: bool) -> dict[str, Any]:
    """Requires scikit-learn estimators of the right kind, and names them."""
    found = list(estimators) if isinstance(estimators, list | tuple) else [estimators]
    for i, estimator in enumerate(found):
        from sklearn.base import is_classifier, is_regressor

        instance = hasattr(estimator, "get_params") and not isinstance(estimator, type)
        if not (instance and (is_classifier if classify else is_regressor)(estimator)):
            kind = "classifier" if classify else "regressor"
            raise TypeError(f"estimators[{i}] is {shown(estimator)}; pass a scikit-learn {kind}.")
    return {f"{type(v).__name__} (estimators[{i}])": v for i, v in enumerate(found)}


def weight_argument(estimator: Any) -> str | None:
    """The keyword by which an estimator takes row weights, for itself or for those inside it."""
    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        return (inner := weight_argument(last)) and f"{name}__{inner}"
    parameters = inspect.signature(estimator.fit).parameters
    if members := getattr(estimator, "estimators", None):  # A vote or a stack passes on one name.
        own = {weight_argument(v) for _, v in members if v != "drop"}
        return "sample_weight" if own == {"sample_weight"} else None
    if "sample_weight" in parameters:
        return "sample_weight"
    inner = getattr(estimator, "estimator", getattr(estimator, "regressor", None))
    passes_on = any(v.kind is v.VAR_KEYWORD for v in parameters.values())
    return weight_argument(inner) if passes_on and inner is not None else None
