"""Adapts a frozen classifier, known only by its log probabilities, to a few target labels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.design import Design, as_design
from jaxtl._src.base.results import Info, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks, limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows, reads
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.conditioning import Conditioning
from jaxtl._src.inputs.log_probs import read_class_ids, read_log_probs
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.models.classifier import all_classes, floored, from_logits
from jaxtl._src.models.linear import Linear
from jaxtl._src.models.logistic import SEPARABLE_FIX
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.objectives.losses import row_losses
from jaxtl._src.running.cores import composite
from jaxtl._src.transfer import posterior_problem
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Split, Tunable, Validation, powers

# In nats over all the held-out labels, for the source and then each ridge. If the source is right,
# luck seldom gains four; and the weaker the ridge, the more harm it does when it has.
_HANDICAPS = np.array([0, 4, 4, 4, 4, 5, 6, 7])
_IMAGINED_ROWS = 3


class PosteriorRatio(Linear, Tunable, tag="jaxtl/posterior-ratio"):
    """A linear correction to a source classifier's log probabilities.

    ``coef`` has shape ``(d, C)``. With two classes, class 0's column is zero.
    """

    @same_row_order
    def logits(self, x: ArrayLike, source_log_probs: ArrayLike) -> jax.Array:
        """The target's log probabilities, up to a constant for each row, shape ``(n, C)``."""
        return self._evaluate(
            PosteriorRatio._corrected,
            x,
            lambda n: read_log_probs(
                "source_log_probs", source_log_probs, n, None, self.coef.shape[-1]
            ),
        )

    predict_proba, predict = from_logits(logits)

    def _corrected(self, rows: jax.Array, log_probs: jax.Array) -> jax.Array:
        return floored(log_probs) + self._affine(rows)


def _read_ridge(name: str, value: ArrayLike) -> jax.Array:
    """Reads a setting that may be infinite. The largest float stands for that."""
    array = checks.numeric(name, value, "pass a number, or leave it out to have it chosen")
    return checks.setting(name, checks.narrow(array).clip(max=_largest()))


def _largest() -> Any:
    return np.finfo(jnp.result_type(float)).max


def _read_l1(name: str, value: ArrayLike) -> jax.Array | None:
    """Gives ``None`` for a penalty that is known to be zero, which saves a search."""
    l1 = checks.setting(name, value)
    return l1 if is_traced(l1) or l1 > 0 else None


@reads("source_coef")
def _read_coef(name: str, value: ArrayLike, call: Call) -> jax.Array:
    """Gives shape ``(d, C)``."""
    array, shape = checks.numeric(name, value), (call.width, call["source_log_probs"].shape[1])
    if shape[1] == 2 and array.shape == shape[:1]:
        array = array[:, None] * np.array([[0, 1]], array.dtype)
    if array.shape != shape:
        raise ValueError(
            f"source_coef has shape {array.shape}; pass a row for each feature and a column for "
            f"each class, {shape}."
        )
    return checks.finite(name, array)


def _check(call: Call) -> None:
    limits.linear(call)
    tuning.require_two(call, "ridge")


@public(
    Rows(sparse=True),
    check=_check,
    fix=SEPARABLE_FIX,
    jit=composite,
    y=read_class_ids,
    ridge=_read_ridge,
    l1=_read_l1,
)
def fit_posterior_ratio(
    x: ArrayLike,
    y: ArrayLike,
    source_log_probs: ArrayLike,
    *,
    ridge: ArrayLike | None = None,
    standardize: bool | None = None,
    l1: ArrayLike = 0.0,
    source_coef: ArrayLike | None = None,
    weights: OrDefault = None,
    mask: ArrayLike | None = None,
    fit_intercept: bool = True,
    tol: OrDefault = None,
    max_steps: int = MAX_STEPS,
    groups: Any = None,
    key: OrDefault = None,
) -> PosteriorRatio:
    """Corrects a frozen classifier ``q`` to ``softmax(log q + x @ coef + intercept)``.

    Minimises ``mean(weights * nll) + ridge * |coef|² + l1 * |coef + source_coef|₁`` on the target's
    rows. Two classes use a single logit. Labels have no gradient, and other gradients hold the
    L1 penalty's zeros fixed.

    Args:
        x: The labelled target rows, shape ``(n, d)``, dense or sparse.
        y: Class ids ``0..C-1``, shape ``(n,)``.
        source_log_probs: The source classifier's log probabilities, or logits, at those rows, shape
            ``(n, C)``. A log probability below -30, such as that of zero, counts as -30.
        ridge: ``inf`` keeps the source classifier as it is. ``None`` chooses it by five folds, and
            keeps the source unless a correction is clearly better. The choice has no gradient.
        standardize: Whether ``ridge`` acts on columns of unit spread, so that units do not matter.
            ``None`` is True if ``ridge`` is left out, and otherwise False.
        l1: A positive value makes entries of ``coef + source_coef`` exactly zero.
        source_coef: A linear source's own coefficients, shape ``(d, C)``, so that the zeros select
            features for the target. With two classes it is class 1's less class 0's that counts,
            and may be given as shape ``(d,)``. Zero by default.
        weights: Non-negative, shape ``(n,)``. All ones by default.
        mask: Booleans. False rows leave the sum and the count, and may hold NaN.
        fit_intercept: Whether to fit intercepts, which are not penalised. They would rule out a
            class that has no row, so in that case the correction at the rows' mean stays zero.
        tol: The residual at which to stop. ``None`` suits the float type.
        max_steps: The most Newton steps to take. With ``l1``, 350 cheaper steps may precede each.
        groups: An id for each row. When ``ridge`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        ``coef``, ``intercept``, ``predict(x, source_log_probs)``, likewise ``predict_proba`` and
        ``logits``, and ``info``. Its residual is the last change in the logits, or with ``l1`` the
        largest scaled gradient. One that tuned itself has ``settings`` and ``cv`` too.

    Example:
        >>> x, even = [0.0, 1.0, 4.0, 5.0], jnp.log(jnp.full((4, 2), 0.5))
        >>> jaxtl.fit_posterior_ratio(x, [0, 0, 1, 1], even, ridge=0.1).predict(x, even).tolist()
        [0, 0, 1, 1]
    """
    own = {
        "y": y,
        "weights": weights * x.shares,
        "tol": tol,
        "log_probs": source_log_probs,
        "l1": l1,
        "source_coef": source_coef,
    }
    validation, static = Validation(key, x.mask, x.groups), (fit_intercept, max_steps)
    model = tuning.fit(
        _pose, (x, own), {"ridge": ridge}, validation, static, standardize=standardize
    )
    return model, Conditioning.of(model, ridge, standardize)  # type: ignore[return-value]


def _by_class(columns: jax.Array) -> jax.Array:
    """A row for each class, or for two classes one row, of class 1 less class 0."""
    return columns.T[1:] - columns.T[0] if columns.shape[1] == 2 else columns.T


class _Problem(tuning.Problem):
    """``x`` is the rows less ``mean``, and ``units`` is what multiplies each column's ridge."""

    x: Any
    mask: jax.Array | None
    mean: jax.Array
    units: jax.Array
    log_probs: jax.Array
    l1: jax.Array | None
    source_coef: jax.Array | None
    fit_intercept: bool = static_field()
    max_steps: int = static_field()

    handicaps = _HANDICAPS

    def plan(self) -> tuning.Plan:
        variance = jnp.sum(scaling.spread(self.x, self.mask) ** 2 / self.units)
        usual = variance * self.weights.sum() / rows.effective_size(self.weights)
        return tuning.Plan(
            {"ridge": jnp.append(jnp.full(1, jnp.inf), usual * powers(3, -3))},
            self.y.strata,
            self.tol,
        )

    def solve(self, settings: Settings, weights: jax.Array, start: None) -> tuple[jax.Array, Info]:
        x, d, frozen = self.x, len(self.mean), settings["ridge"] >= _largest()
        every_class = jnp.all(weights @ self.y.columns != 0)
        level = jnp.where(every_class & self.fit_intercept, 1.0, 0.0)
        design = (
            x._replace(ones=level)
            if isinstance(x, Design)
            else jnp.column_stack([x, jnp.full(len(x), level)])
        )
        coef = (
            jnp.zeros((d, self.log_probs.shape[1]))
            if self.source_coef is None
            else self.source_coef
        )
        kinks = -jnp.pad(_by_class(coef), ((0, 0), (0, 1)))
        problem = posterior_problem.PosteriorProblem(
            design=design,
            offsets=_by_class(floored(self.log_probs)),
            y=self.y.values,
            weights=weights,
            start=jnp.zeros_like(kinks),
            penalty=jnp.pad(jnp.where(frozen, 1, settings["ridge"]) * self.units, (0, 1)),
            kinks=kinks,
            slopes=jnp.zeros_like(kinks),
            free=jnp.ones(kinks.shape, bool),
        )
        l1 = None if self.l1 is None else jnp.pad(jnp.full(d, self.l1), (0, 1))
        params, info = posterior_problem.solve(problem, l1, self.tol, self.max_steps)
        return jnp.where(frozen, 0, params), info

    def held_out_loss(
        self, fit: jax.Array, split: Split, settings: Settings, unit: jax.Array
    ) -> jax.Array:
        """The log loss, whose scale the source sets."""
        source = floored(self.log_probs)
        logits = source + rows.with_ones(self.x) @ all_classes(fit).T
        # A few labels may all fall on one side of a plane by luck. Imagined rows, which the source
        # labels, keep that from rewarding certainty.
        source = jax.nn.log_softmax(source)
        departure = jnp.vecdot(jnp.exp(source), source - jax.nn.log_softmax(logits))
        share = _IMAGINED_ROWS / rows.effective_size(self.weights)
        return split.held_out @ (row_losses(logits.T, self.y.values) + share * departure)

    def model(self, fit: jax.Array, info: Info, settings: Settings) -> PosteriorRatio:
        return PosteriorRatio._from_params(fit, self.mean, jnp.ones_like(self.mean), info)


def _pose(
    sample: Sample, own: dict[str, Any], fit_intercept: bool, max_steps: int, settings: Settings
) -> _Problem:
    x, mask = as_design(sample.rows, always=sample.rows.shape[1] > len(sample.rows)), sample.mask
    mean = scaling.mean_and_deviation(x, mask).mean * float(fit_intercept)
    units = tuning.column_scales(x, mask, settings) ** 2
    return _Problem(
        x=x - mean,
        mask=mask,
        mean=mean,
        units=units,
        fit_intercept=fit_intercept,
        max_steps=max_steps,
        **own,
    )
