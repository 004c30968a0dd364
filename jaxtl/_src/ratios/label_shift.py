"""Label shift: the classes' shares change, and each class looks the same as before."""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jaxtl._src.base import blocks
from jaxtl._src.base.results import Info, Result, flag_field, over_batch
from jaxtl._src.base.rows import Sample, to_effective_size
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.log_probs import read_class_ids, read_log_probs
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.models.calibration import Calibration, calibrated
from jaxtl._src.models.classifier import ABSENT_LOGIT, floored
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch
from jaxtl._src.solvers.linear import whitening
from jaxtl._src.solvers.simplex import best_mixture

_IMAGINED_ROWS = 0.5  # Of each class in the target. They keep its share off zero.
_LEVELS = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
_MISFIT = 0.05  # The least gap between two shares of rows that counts against the model.
_FALSE_ALARMS = 0.02
_WIDEST = 0.5
_ALL_BUT, _PLAINLY_ONE = 0.98, 0.8


class LabelShift(Result, tag="jaxtl/label-shift"):
    """The target's class shares. They assume that ``x`` given ``y`` has not changed.

    Attributes:
        prior: The shares, shape ``(C,)``.
        low: The lower end of an interval for each.
        high: Its upper end.
        source_prior: The source's shares.
        reliable: False if no mixture of the source's classes has the target's scores, or the
            scores say too little about the shares.
        info: How the solver for the shares ended.
    """

    prior: jax.Array
    low: jax.Array
    high: jax.Array
    source_prior: jax.Array
    reliable: jax.Array = flag_field()
    info: Info
    _calibration: jax.Array  # The slope, then an offset for each class.

    @property
    def class_weights(self) -> jax.Array:
        """``prior / source_prior``. Indexed by the source's labels, they are training weights."""
        return self.prior / self.source_prior

    def predict_proba(self, log_probs: ArrayLike) -> jax.Array:
        """The target's class probabilities, shape ``(n, C)``, from the classifier's log ones."""
        array = read_log_probs("log_probs", log_probs, None, None, self.prior.shape[-1])
        padding = Padding.of(len(array))
        return padding.trim(_corrected(self, padding(array)), axis=self.prior.ndim - 1)


def _require_every_class(call: Call) -> None:
    ids, mask = call["y_source"].values, call.samples[0].mask
    if not is_traced(ids, mask):
        present = ids[slice(None) if mask is None else fetch(mask)[: len(ids)]]
        for absent in np.setdiff1d(np.arange(call.width), present)[:1]:
            raise ValueError(
                f"y_source has no row of class {absent}, so its share is unknown; hold out "
                "some of its rows, or drop its column."
            )


def _warn_unless_reliable(call: Call, fit: LabelShift, fits: jax.Array) -> None:
    if fetch(fit.info.converged) and not fetch(fit.reliable):
        cause = "the target's scores are not those of any mixture of the source's classes"
        cause = "the classifier is too unsure to support these shares" if fetch(fits) else cause
        warn(f"{call.name}'s `reliable` is False: {cause}; label some target rows.", OverlapWarning)


@public(
    check=_require_every_class,
    report=_warn_unless_reliable,
    fix="raise max_steps, or enable float64",
    y_source=read_class_ids,
)
def fit_label_shift(
    source_log_probs: ArrayLike,
    y_source: ArrayLike,
    target_log_probs: ArrayLike,
    *,
    level: ArrayLike = 0.9,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: OrDefault = None,
    tol: OrDefault = None,
    max_steps: int = MAX_STEPS,
) -> LabelShift:
    """Estimates the target's class shares from any classifier's outputs, and corrects them.

    It calibrates ``softmax(slope * log_probs + offsets)`` on the source rows, and then finds the
    shares under which the target is most likely (Saerens et al. 2002; Alexandari et al. 2020). The
    intervals allow for the sampling of both domains, and have no gradient.

    Args:
        source_log_probs: Log probabilities or logits of source rows that the classifier was not
            trained on, shape ``(n_source, C)``. Minus infinity is allowed.
        y_source: Their class ids. Every class needs a row.
        target_log_probs: Shape ``(n_target, C)``.
        level: The intervals' coverage, between 0 and 1.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        groups: Of rows that are not independent, as in :func:`fit_ratio`.
        target_groups: A group id for each target row.
        key: Nothing is drawn at random; it is taken so that a sweep can treat the methods alike.
        tol: Where both solvers stop. ``None`` suits the float type.
        max_steps: The most Newton steps that each takes.

    Returns:
        ``prior``, ``low``, ``high``, ``source_prior``, ``class_weights``,
        ``predict_proba(log_probs)``, ``reliable`` and ``info``.

    Example:
        >>> y = jnp.arange(400) % 2
        >>> log_probs = jnp.log(jnp.array([[0.9, 0.1], [0.2, 0.8]]))
        >>> target = log_probs[(jnp.arange(400) < 100).astype(int)]
        >>> [round(p, 2) for p in jaxtl.fit_label_shift(log_probs[y], y, target).prior.tolist()]
        [0.75, 0.25]
    """
    source, target, ids = source_log_probs, target_log_probs, y_source.values
    num_classes = source.rows.shape[1]
    a, b = (to_effective_size(v.shares) for v in (source, target))
    problem = Calibration(source.rows, ids, a)
    params, calibration = problem.solve(tol**0.75, max_steps)
    members = y_source.columns
    source_prior = source.shares @ members
    logs = calibrated(params, target.rows) - jnp.log(source_prior)
    imagined = jnp.where(jnp.eye(num_classes, dtype=bool), 0.0, ABSENT_LOGIT)
    counts = jnp.append(b, jnp.full(num_classes, _IMAGINED_ROWS))
    prior, info = best_mixture(jnp.vstack([logs, imagined]), counts / counts.sum(), tol, max_steps)

    fixed = jax.lax.stop_gradient((problem, params, source, members, target, b, prior, level))
    low, high = _interval(*fixed)
    fits = _mixture_fits(*jax.lax.stop_gradient((params, source, members, target, prior)))
    # Where x given y has moved, the likelihood often ends at one class. Only a classifier that is
    # fairly sure of that class can tell this from a target that has no other.
    counted = target.shares @ jax.nn.softmax(logs + jnp.log(source_prior))
    collapsed = (prior.max() > _ALL_BUT) & (counted[prior.argmax()] < _PLAINLY_ONE)
    result = LabelShift(
        prior=prior,
        low=low,
        high=high,
        source_prior=source_prior,
        reliable=fits & jnp.all(high - low < _WIDEST) & ~collapsed,
        info=info._and(calibration.converged & (source_prior > 0).all()),
        _calibration=params,
    )
    return result, fits  # type: ignore[return-value]


def _interval(
    problem: Calibration,
    params: jax.Array,
    source: Sample,
    members: jax.Array,
    target: Sample,
    counts: jax.Array,
    prior: jax.Array,
    level: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """From each row's influence on the shares, on the scale where a share's error is constant."""
    source_prior, num_classes = source.shares @ members, len(prior)

    # The shares solve Σ (posterior - prior) = 0, where the imagined rows count too.
    p = jax.nn.softmax(calibrated(params, target.rows) + jnp.log(prior / source_prior))
    information = blocks.gram(p - prior, counts) + _IMAGINED_ROWS * blocks.gram(
        jnp.eye(num_classes) - prior, jnp.ones(num_classes)
    )
    root = whitening(information + counts.sum() * jnp.outer(prior, prior))
    response = root.T @ root @ (jnp.diag(prior) - jnp.outer(prior, prior))
    # The derivatives of Σ posterior, by hand, since autodiff would hold rows x classes x classes.
    z, by_offsets = floored(target.rows), jnp.diag(counts @ p) - blocks.gram(p, counts)
    by_slope = counts @ (p * (z - jnp.vecdot(p, z)[:, None]))
    by_params, by_prior = jnp.column_stack([by_slope, by_offsets]), -by_offsets / source_prior

    errors = members - jnp.exp(calibrated(params, source.rows))
    pulls = problem.weights[:, None] * jnp.column_stack(
        [jnp.vecdot(errors, floored(source.rows)), errors]
    )
    moves = problem.preconditioner(params)[0](pulls) @ by_params.T
    moves += source.shares[:, None] * (members - source_prior) @ by_prior.T
    parts = jnp.vstack([source.by_group(moves), target.by_group(counts[:, None] * (p - prior))])
    error, quantile = jnp.linalg.norm(parts @ response, axis=0), ndtri((1 + level) / 2)
    margin = jnp.maximum(error / jnp.sqrt(prior * (1 - prior)), counts.sum() ** -0.5) * quantile / 2
    angle = jnp.arcsin(jnp.sqrt(prior))
    low, high = (jnp.sin(v.clip(0, math.pi / 2)) ** 2 for v in (angle - margin, angle + margin))
    # The imagined rows keep a share off zero, so the real ones are asked whether it could be zero.
    evidence = counts @ (p - prior) ** 2 - _IMAGINED_ROWS
    present = (evidence > quantile * jnp.linalg.norm(parts, axis=0)) | (prior == prior.max())
    low = jnp.where(present, low, 0)
    return low, jnp.where(low.sum() == low, 1, high)


def _mixture_fits(
    params: jax.Array, source: Sample, members: jax.Array, target: Sample, prior: jax.Array
) -> jax.Array:
    """Whether the reweighted source has the target's distribution of each class's probability."""
    weights = source.shares * (members @ (prior / (source.shares @ members)))
    p, q = (jnp.exp(calibrated(params, v.rows)) for v in (source, target))

    def gaps_at(level: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, second = (p > level).astype(float), (q > level).astype(float)
        within = (members.T * source.shares) @ first / (source.shares @ members)[:, None]
        parts = (
            source.by_group(weights[:, None] * (first - members @ within)),
            target.by_group(target.shares[:, None] * (second - target.shares @ second)),
        )
        return target.shares @ second - weights @ first, jnp.linalg.norm(jnp.vstack(parts), axis=0)

    gaps, errors = jax.lax.map(gaps_at, jnp.asarray(_LEVELS, float))
    bound = NormalDist().inv_cdf(1 - _FALSE_ALARMS / gaps.size)
    return jnp.all(jnp.abs(gaps) <= jnp.maximum(bound * errors, _MISFIT))


@core
def _corrected(fit: LabelShift, log_probs: jax.Array) -> jax.Array:
    def correct(fit: LabelShift) -> jax.Array:
        return jax.nn.softmax(calibrated(fit._calibration, log_probs) + jnp.log(fit.class_weights))

    return over_batch(correct, fit.prior.ndim - 1)(fit)
