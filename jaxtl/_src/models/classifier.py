"""What every classifier derives from its logits."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import ParamSpec

import jax
import jax.numpy as jnp

from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.sharded import shardable
from jaxtl._src.running.cores import core

P = ParamSpec("P")

ABSENT_LOGIT = -30.0  # For a class with no training row; an infinite one would swamp a mean loss.


def from_logits(
    logits: Callable[P, jax.Array],
) -> tuple[Callable[P, jax.Array], Callable[P, jax.Array]]:
    """The methods ``predict_proba`` and ``predict``, which take the arguments of ``logits``."""

    def predict_proba(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        """Class probabilities of shape ``(n, C)``."""
        return over_classes(_softmax, logits(*args, **kwargs))

    def predict(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        """The likeliest class ids, shape ``(n,)``; -1 where the logits are NaN. No gradient."""
        return over_classes(likeliest, logits(*args, **kwargs))

    for method in (predict_proba, predict):
        method.__qualname__ = logits.__qualname__.removesuffix("logits") + method.__name__
        functools.update_wrapper(method, logits, assigned=("__module__",))
    return predict_proba, predict


class RowClassifier(RowFunction):
    """A model of class probabilities that needs only the rows."""

    @shardable
    def logits(self, x: ArrayLike) -> jax.Array:
        """Log probabilities up to a constant for each row, shape ``(n, C)``."""
        return self._evaluate(type(self)._logits, x)

    predict_proba, predict = from_logits(logits)

    @abc.abstractmethod
    def _logits(self, rows: jax.Array) -> jax.Array:
        """The logits at checked rows."""


@shardable
def over_classes(fn: Callable[[jax.Array], jax.Array], scores: jax.Array) -> jax.Array:
    """Applies a compiled function of each row's class scores, shape ``(..., n, C)``."""
    padding, axis = Padding.of(scores.shape[-2]), scores.ndim - 2
    return padding.trim(fn(padding(scores, axis=axis)), axis)


@core
def _softmax(logits: jax.Array) -> jax.Array:
    return jax.nn.softmax(logits)


@core
def likeliest(scores: jax.Array) -> jax.Array:
    """The class with the highest score in each row, or -1 where one is NaN."""
    return jnp.where(jnp.isnan(scores).any(-1), -1, scores.argmax(-1))


def all_classes(params: jax.Array) -> jax.Array:
    """Given one row, for class 1 of two, adds the zeros of class 0."""
    return jnp.pad(params, [(int(len(params) == 1), 0)] + [(0, 0)] * (params.ndim - 1))


def floored(log_probs: jax.Array) -> jax.Array:
    """Normalised log probabilities, none of them infinite."""
    return jnp.maximum(jax.nn.log_softmax(log_probs), ABSENT_LOGIT)
