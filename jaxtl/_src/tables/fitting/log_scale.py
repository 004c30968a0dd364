"""A model of the logarithm of labels with a long upper tail, on which effects multiply."""

from typing import Any

import numpy as np

from jaxtl._src.base.results import Result

_SKEWED = 1.0


class OnLogScale(Result, tag="jaxtl/on-log-scale"):
    """``zero + factor * exp(model(x))``, with the exponent held within ``ends``."""

    model: Any
    zero: np.ndarray
    factor: np.ndarray
    ends: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        """A column of values."""
        return self.zero + self.factor * np.exp(
            np.clip(np.asarray(self.model.predict(x), float), *self.ends)
        )


def zero_of(y: np.ndarray) -> float | None:
    """Where to measure such labels from, a little below the least; ``None`` for other labels."""
    if y.shape[1] > 1 or np.mean((y - y.mean()) ** 3) <= _SKEWED * y.std() ** 3:
        return None
    return float(y.min() - (y.mean() - y.min()) / 6)
