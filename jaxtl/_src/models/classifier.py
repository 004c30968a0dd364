"""What every classifier derives from its logits."""

import abc

import jax
import jax.numpy as jnp

from jaxtl._src.core.checks import ArrayLike
from jaxtl._src.core.results import RowFunction

ABSENT_LOGIT = -30.0  # For a class with no training row; an infinite one would swamp a mean loss.


class Classifier(RowFunction):
    """A model of class probabilities."""

    def logits(self, x: ArrayLike) -> jax.Array:
        """Log probabilities up to a constant for each row, shape ``(n, C)``."""
        return self._evaluate(type(self)._logits, x)

    def predict_proba(self, x: ArrayLike) -> jax.Array:
        """Class probabilities of shape ``(n, C)``."""
        return jax.nn.softmax(self.logits(x))

    def predict(self, x: ArrayLike) -> jax.Array:
        """The likeliest class ids, shape ``(n,)``; -1 where the logits are NaN. No gradient."""
        return likeliest(self.logits(x))

    @abc.abstractmethod
    def _logits(self, rows: jax.Array) -> jax.Array:
        """The logits at checked rows."""


def likeliest(scores: jax.Array) -> jax.Array:
    """The class with the highest score in each row, or -1 where one is NaN."""
    return jnp.where(jnp.isnan(scores).any(-1), -1, scores.argmax(-1))


def all_classes(params: jax.Array) -> jax.Array:
    """Given one row, for class 1 of two, adds the zeros of class 0."""
    return jnp.pad(params, [(int(len(params) == 1), 0)] + [(0, 0)] * (params.ndim - 1))
