"""The default density ratio: logistic models of several kinds, chosen by held-out loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.compiling import compiled
from jaxtl._src.base.results import Info, given_field
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.models.logistic_objective import MAX_STEPS
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.objectives.weights import finite_exp
from jaxtl._src.ratios.candidates import AllRows, Basis, leave_one_out
from jaxtl._src.ratios.diagnostics import warn_if_disjoint
from jaxtl._src.ratios.logistic import domain_problem
from jaxtl._src.solvers import newton

_KINDS = np.array(["linear", "quadratic", "kernel", "shifted columns"])
# Penalties against the summed loss, strongest first, for each kind of feature.
_STRENGTHS = np.outer([1, 1, 1e-2, 1e-2], np.logspace(3, -2, 11))
_TUNING_ROWS = 10_000  # Of each domain. Beyond, only each kind's best penalty meets all the rows.
_MAX_FEATURES = 5000
_UNIFORM_LOSS = 1.0  # Held out, a constant model loses a nat for its one parameter.
_MARGIN = 1.0  # The simplest kind within this many nats of the best summed loss wins.


class TunedRatio(RowFunction, tag="jaxtl/tuned-ratio"):
    """The ratio that :func:`fit_ratio` chose.

    Attributes:
        weights: The ratio at the source rows, with mean 1; zero at masked rows.
        info: How the chosen candidate's solver ended.
    """

    weights: jax.Array
    info: Info
    _basis: Basis = given_field()
    _kind: jax.Array
    _coef: jax.Array
    _level: jax.Array

    @property
    def kind(self) -> Any:
        """The candidate that won, or for a batch an array of them. It is read on the host.

        It is ``"uniform"``, ``"linear"``, ``"quadratic"``, ``"kernel"`` or ``"shifted columns"``.
        """
        if is_traced(self._kind, self._coef):
            raise TypeError(
                "kind is text; return the fit from jit, vmap or sweep, and read it then."
            )
        names = np.where(
            np.any(np.asarray(self._coef), -1), _KINDS[np.asarray(self._kind)], "uniform"
        )
        return names if names.ndim else names.item()

    def ratio(self, x: ArrayLike) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""
        return self._evaluate(TunedRatio._ratio, x)

    def _ratio(self, x: jax.Array) -> jax.Array:
        return finite_exp(self._basis.logits(x, self._kind, self._coef) + self._level)


def fit_ratio(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    key: jax.Array | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
) -> TunedRatio:
    """Estimates the density ratio, target over source, with nothing to tune.

    The candidates are uniform weights, and logistic classifiers of target against source on
    linear features, quadratic ones, kernel features of whole rows and kernel features of the few
    columns that shifted most, each along a path of ridges. The one with the lowest leave-one-out
    log loss wins, but a richer kind must win by a nat. The features' units and offsets do not
    matter, and time and memory are linear in the rows. Gradients pass through the chosen
    candidate, not through the choice.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        key: Draws the kernel centres. ``None`` is a fixed seed.
        tol: The relative change in the logits at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take for each candidate.

    Returns:
        ``weights`` at the source rows, with mean 1, ``ratio(x)`` on the same scale, the ``kind``
        of candidate that won, and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(shift=1.0)
        >>> fit = jaxtl.fit_ratio(data.x_source, data.x_target)
        >>> bool(jnp.corrcoef(fit.weights, data.ratio)[0, 1] > 0.95)
        True
    """
    source, target = tables.read_domains(x_source, x_target, mask)
    result = boundary.run(
        tuned_ratio,
        source.rows,
        target,
        source.mask,
        checks.key(key),
        checks.tolerance(tol, 0.5),
        max_steps=checks.count("max_steps", max_steps),
    )
    warn_if_disjoint(source, target)
    return boundary.finish("fit_ratio", result, source, "rescale the features or enable float64")


class _Candidate(NamedTuple):
    loss: jax.Array
    strength: jax.Array
    params: jax.Array
    info: Info


@compiled
def tuned_ratio(
    source: jax.Array,
    target: jax.Array,
    mask: jax.Array | None,
    key: jax.Array,
    tol: jax.Array,
    *,
    max_steps: int,
) -> TunedRatio:
    """Fits checked input."""
    n, d = source.shape
    fix = "reduce them first, or use fit_logistic_ratio or fit_kmm"
    limits.at_most("x_source", d, "features", _MAX_FEATURES, fix)
    x, pooled_mask = rows.pool(source, target, mask)
    basis = Basis.create(x, n, pooled_mask, key)
    few, real = _tuning_rows(source, mask)
    sample, sample_mask = rows.pool(few, _tuning_rows(target, None)[0], real)

    def on_sample(kind: jax.Array, strength: jax.Array | float) -> LogisticProblem:
        problem = domain_problem(basis.features(sample, kind), len(few), sample_mask)
        return problem._replace(penalty=strength * problem.penalty)

    def on_all_rows(kind: jax.Array, strength: jax.Array) -> AllRows:
        return AllRows.create(basis, kind, x, n, pooled_mask, on_sample(kind, strength))

    def tune(kind: jax.Array) -> _Candidate:
        problem = jax.lax.stop_gradient(on_sample(kind, 1.0))
        best = _best_on_path(problem, jnp.asarray(_STRENGTHS, float)[kind], tol, max_steps)
        if len(sample) == len(x):
            return best
        whole = jax.lax.stop_gradient(on_all_rows(kind, best.strength))
        start = best.params - problem.start + whole.sample.start
        params, info = newton.minimize(whole, start, tol, max_steps, direction=newton.direct)
        loss = jnp.where(info.converged, leave_one_out(whole, params), jnp.inf)
        return _Candidate(loss, best.strength, params, info)

    kinds = jax.lax.map(tune, jnp.arange(len(_STRENGTHS)))
    good_enough = kinds.loss.min() + _MARGIN
    kind = jnp.argmax(kinds.loss <= good_enough)
    best = jax.tree.map(lambda field: field[kind], kinds)
    params = newton.differentiable_minimum(on_all_rows(kind, best.strength), best.params)
    coef = jnp.where(good_enough >= _UNIFORM_LOSS, 0, params[0, :-1])
    keep = rows.row_mask(source, mask)
    log_ratio = jnp.where(keep, basis.logits(source, kind, coef), -jnp.inf)
    top = jax.lax.stop_gradient(log_ratio.max())
    level = -top - jnp.log(jnp.exp(log_ratio - top).sum() / rows.row_count(source, mask))
    return TunedRatio(
        weights=jnp.exp(log_ratio + level),
        info=best.info,
        _basis=basis,
        _kind=kind,
        _coef=coef,
        _level=level,
    )


def _tuning_rows(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
    return (x, mask) if len(x) <= _TUNING_ROWS else rows.sample_rows(x, mask, _TUNING_ROWS)


def _best_on_path(
    problem: LogisticProblem, strengths: jax.Array, tol: jax.Array, max_steps: int
) -> _Candidate:
    (losses, params), infos = problem.solve_path(
        strengths,
        lambda fitted, params: (leave_one_out(fitted, params), params),
        newton.direct,
        tol,
        max_steps,
    )
    path = _Candidate(jnp.where(infos.converged, losses, jnp.inf), strengths, params, infos)
    return jax.tree.map(lambda field: field[path.loss.argmin()], path)
