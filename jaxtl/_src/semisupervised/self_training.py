"""Self-training: a classifier that adopts its own confident predictions."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.base.results import row_field
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.models.classifier import all_classes
from jaxtl._src.models.linear import LinearClassifier, rescale
from jaxtl._src.models.logistic import SEPARABLE_FIX, ridge_or_default
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.models.problem import LinearProblem
from jaxtl._src.solvers import fixed_point, newton
from jaxtl._src.solvers.least_squares import penalty_for


class SelfTrainedClassifier(LinearClassifier, tag="jaxtl/self-trained-classifier"):
    """A classifier, and the labels that it ended up training on.

    Attributes:
        labels: For each row, its given or adopted class, or -1 if it has neither.
    """

    labels: jax.Array = row_field(labels=True)


class _Round(NamedTuple):
    ids: jax.Array
    known: jax.Array
    params: jax.Array
    converged: jax.Array


@public(check=limits.square, fix=SEPARABLE_FIX)
def fit_self_training(
    x: ArrayLike,
    y: ArrayLike,
    labeled: ArrayLike,
    *,
    num_classes: int,
    threshold: ArrayLike = 0.9,
    ridge: ArrayLike | None = None,
    tol: OrDefault = None,
    max_steps: int = 1000,
) -> SelfTrainedClassifier:
    """Fits a logistic model, adopts its confident predictions, and refits until none is added.

    Given labels never change, and nor does a label once adopted. Gradients are those of the last
    fit with its labels held fixed, so ``threshold`` has none.

    Args:
        x: Shape ``(n, d)``.
        y: Class ids, shape ``(n,)``; ignored where ``labeled`` is False, and may be NaN there.
        labeled: Booleans, shape ``(n,)``.
        num_classes: Two or more.
        threshold: A row is adopted once a class's probability exceeds this. At 1 or more none is,
            which gives the supervised fit.
        ridge: As in :func:`fit_logistic`, over the rows that have a label in each round.
        tol: As in :func:`fit_logistic`, for each round's fit.
        max_steps: The most rounds to take.

    Returns:
        A classifier as from :func:`fit_logistic`, with ``labels``, which is -1 for rows that were
        never adopted. ``info`` counts rounds; its residual is the rows that the last one added.

    Example:
        >>> x, y = [-2.0, -1.9, 2.1, 2.0], [0, 0, 0, 1]
        >>> labeled = [True, False, False, True]
        >>> jaxtl.fit_self_training(x, y, labeled, num_classes=2, threshold=0.7).labels.tolist()
        [0, 0, 1, 1]
    """
    shift, scale = rescale(x.rows, x.mask, True)
    inputs = (x.rows - shift) / scale, ridge
    fixed, threshold = jax.lax.stop_gradient((inputs, threshold))

    def problem(state: _Round, z: jax.Array, ridge: jax.Array | None) -> LinearProblem:
        shares = rows.row_shares(z, state.known)
        penalty = penalty_for(ridge_or_default(ridge, 1 / shares.max()), scale)
        return LinearProblem.create(z, y._replace(values=state.ids), shares, penalty)

    def refit_and_adopt(states: tuple[_Round, _Round]) -> tuple[tuple[_Round, _Round], jax.Array]:
        _, state = states
        current = problem(state, *fixed)
        params, info = newton.minimize(current, state.params, tol, MAX_STEPS)
        fitted = state._replace(params=params, converged=info.converged)
        p = jax.nn.softmax(current.outputs(all_classes(params)), axis=0)
        adopt = x.keep & ~state.known & (p.max(axis=0) > threshold)
        guesses = jnp.where(adopt, p.argmax(axis=0).astype(float), state.ids)
        following = fitted._replace(ids=guesses, known=state.known | adopt)
        return (fitted, following), adopt.sum(dtype=float)

    first = _Round(jax.lax.stop_gradient(y.values), labeled, jnp.zeros(()), jnp.array(False))
    first = first._replace(params=problem(first, *fixed).start)
    (last, _), info = fixed_point.iterate(refit_and_adopt, (first, first), 0, max_steps)
    params = newton.differentiable_minimum(problem(last, *inputs), last.params)
    info = info._and(last.converged)
    labels = jnp.where(last.known, last.ids, -1).astype(jnp.int32)
    return SelfTrainedClassifier._from_params(params, shift, scale, info, labels=labels)
