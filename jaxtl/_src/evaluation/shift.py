"""Whether two tables differ, by how much, and in which columns."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import rows
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.rows import Sample, distinct
from jaxtl._src.base.scaling import mean_and_deviation
from jaxtl._src.evaluation import permutations
from jaxtl._src.inputs import frames
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.groups import num_groups
from jaxtl._src.ratios import tuned
from jaxtl._src.ratios.diagnostics import gap_moments
from jaxtl._src.running.cores import composite, core
from jaxtl._src.validation.folds import Folds

FEWEST_ROWS = 4
MOST_COMPARED = 256  # Columns, that a classifier of the domains takes from a wider table.
_SCORED_ROWS = 2048  # Of each domain.


class ShiftTest(Result, tag="jaxtl/shift-test"):
    """The evidence that two tables differ in ``x``. It says nothing of ``y`` given ``x``.

    Attributes:
        p_value: The chance of so large a difference if there were no shift; at least 0.001.
        auc: How well a held-out classifier tells the domains apart, from 0.5 to 1.
        column_gaps: Each column's target mean less its source mean, in pooled standard deviations.
        column_p_values: For a change in each column's location or spread, adjusted for the number
            of columns.
    """

    p_value: jax.Array
    auc: jax.Array
    column_gaps: jax.Array
    column_p_values: jax.Array
    _columns: frames.Columns = static_field(default=None)

    @property
    def columns(self) -> tuple[Any, ...]:
        """The columns' names, or failing those their positions."""
        return self._columns or tuple(range(self.column_gaps.shape[-1]))


def _check(call: Call) -> None:
    for name, sample in zip(call.tables, call.samples, strict=True):
        ids = np.arange(len(sample.rows)) if sample.groups is None else sample.groups
        if (count := num_groups(ids, sample.mask)) is not None and count < FEWEST_ROWS:
            raise ValueError(f"{name} has {count} rows or groups; pass at least {FEWEST_ROWS}.")
    tuned.check_width(call)


@public(Rows(scaled=True, copies=True), check=_check, jit=composite)
def shift_test(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: OrDefault = None,
) -> ShiftTest:
    """Tests whether two tables come from one distribution, and finds the columns that differ.

    The p-values come from a thousand permutations of rank statistics, so they are exact whatever
    the tails and ties. With survey weights, or groups in one domain alone, they are approximate.
    The AUC is that of :func:`fit_ratio`, fitted on each half of the rows and scored on the other,
    of at most 2,048 rows a domain.
    Only ``column_gaps`` has a gradient.

    Args:
        x_source: Shape ``(n_source, d)``.
        x_target: Shape ``(n_target, d)``.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        groups: Of rows that are permuted and held out together, as in :func:`fit_ratio`.
        target_groups: A group id for each target row.
        key: Draws the permutations and the halves. ``None`` is a fixed seed.

    Returns:
        ``p_value``, ``auc``, ``columns``, ``column_gaps`` and ``column_p_values``.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (400, 3))
        >>> test = jaxtl.shift_test(x[:200], x[200:] * jnp.array([[1.0, 2.0, 1.0]]))
        >>> (test.column_p_values < 0.05).tolist()
        [False, True, False]
    """
    plain = x_source.weights is None and x_target.weights is None
    exchangeable = plain and (x_source.groups is None) == (x_target.groups is None)
    source, target = distinct(x_source, x_target)
    p_value, columns = permutations.p_values(
        rows.pool(source, target), len(source.rows), key, exchangeable
    )
    few = jax.lax.stop_gradient([sample.at_most(_SCORED_ROWS) for sample in (source, target)])

    def held_out_auc(fold: jax.Array) -> jax.Array:
        train, test = _halves(*few, fold, key)  # type: ignore[arg-type, call-arg]
        return _auc(tuned.tuned_ratio(*train, key)[0], *test)  # type: ignore[call-arg]

    gaps, scale, _ = gap_moments(x_source, x_target)
    auc = jax.lax.map(held_out_auc, np.arange(2, dtype=np.int32)).mean()
    return ShiftTest(p_value=p_value, auc=auc, column_gaps=gaps / scale, column_p_values=columns)


@core
def _halves(source: Sample, target: Sample, fold: jax.Array, key: jax.Array) -> tuple[Any, Any]:
    """For one of two folds, the samples to train on, and those to score."""
    own, other = (
        Folds.create(key, len(v.rows), v.used, 2, v.groups).ids == fold for v in (source, target)
    )
    if source.rows.shape[1] > MOST_COMPARED:  # The training half says which columns moved most.
        first, second = (
            mean_and_deviation(v.rows, v.used) for v in (source.only(~own), target.only(~other))
        )
        gaps = jnp.hypot(first.mean - second.mean, first.deviation - second.deviation)
        _, kept = jax.lax.top_k(gaps / source.scales.scale, MOST_COMPARED)
        source, target = (
            v._replace(rows=v.rows[:, kept], scales=jax.tree.map(lambda stat: stat[kept], v.scales))
            for v in (source, target)
        )
    return (source.only(~own), target.only(~other)), (source.only(own), target.only(other))


@core
def _auc(fit: tuned.TunedRatio, source: Sample, target: Sample) -> jax.Array:
    ratio = fit._ratio(jnp.vstack([source.rows, target.rows]))
    ranks = permutations.mid_ranks(ratio, jnp.pad(source.shares, (0, len(target.rows))))
    return (target.shares @ ranks[len(source.rows) :] + 1) / 2
