"""Whether two tables differ, by how much, and in which columns."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import far_cells, rows, scaling
from jaxtl._src.base.results import Result, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.evaluation import permutations
from jaxtl._src.inputs import boundary, checks, frames
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.inputs.groups import distinct, num_groups
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.ratios import tuned
from jaxtl._src.running.cores import composite, core
from jaxtl._src.validation.folds import Folds

FEWEST_ROWS = 4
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


@same_row_order
def shift_test(
    x_source: ArrayLike,
    x_target: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: jax.Array | None = None,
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
        target_weights: Likewise.
        groups: Of rows that are permuted and held out together, as in :func:`fit_ratio`.
        target_groups: Likewise.
        key: Draws the permutations and the halves. ``None`` is a fixed seed.

    Returns:
        ``p_value``, ``auc``, ``columns``, ``column_gaps`` and ``column_p_values``.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (400, 3))
        >>> test = jaxtl.shift_test(x[:200], x[200:] * jnp.array([[1.0, 2.0, 1.0]]))
        >>> (test.column_p_values < 0.05).tolist()
        [False, True, False]
    """
    weights = source_weights, target_weights
    domains = read_domains(x_source, x_target, mask, weights, (groups, target_groups))
    for name, sample in (("x_source", domains.source), ("x_target", domains.target)):
        ids = np.arange(len(sample.rows)) if sample.groups is None else sample.groups
        if (count := num_groups(ids, sample.mask)) is not None and count < FEWEST_ROWS:
            raise ValueError(f"{name} has {count} rows or groups; pass at least {FEWEST_ROWS}.")
    tuned.check_width(domains)
    samples = distinct(domains.source, domains.target)[:2]
    plain = source_weights is None and target_weights is None
    exchangeable = plain and (groups is None) == (target_groups is None)
    result = boundary.run(
        compare_samples,
        samples,
        checks.key(key),
        exchangeable=exchangeable,
    )
    return result._replace(_columns=domains.table.columns)


@composite
def compare_samples(
    samples: tuple[Sample, Sample], key: jax.Array, *, exchangeable: bool
) -> ShiftTest:
    """Tests checked samples."""
    both = _pooled(*samples)
    p_value, columns = permutations.p_values(both, len(samples[0].rows), key, exchangeable)
    source, target = (sample.at_most(_SCORED_ROWS) for sample in jax.lax.stop_gradient(samples))

    def held_out_auc(train: tuple[Sample, Sample], test: tuple[Sample, Sample]) -> jax.Array:
        fit, _ = tuned.tuned_ratio(*train, key, checks.tolerance(None, 0.5))
        return _auc(fit, *test)

    aucs = jax.lax.map(lambda pair: held_out_auc(*pair), _halves(source, target, key))
    reach = far_cells.lone_reach(samples, far_cells.reach_of(samples))
    auc, gaps = _summarize(aucs, scaling.moments(*samples, reach=reach))
    return ShiftTest(p_value=p_value, auc=auc, column_gaps=gaps, column_p_values=columns)


_pooled = core(rows.pool)


@core
def _halves(source: Sample, target: Sample, key: jax.Array) -> tuple[Any, Any]:
    """For each of two folds, the samples to train on, and those to score."""

    def split(sample: Sample) -> Sample:
        folds = Folds.create(key, len(sample.rows), sample.counts, 2, sample.groups)
        return jax.vmap(sample.only)(folds.masks())

    train = split(source), split(target)
    return train, jax.tree.map(lambda leaf: leaf[::-1], train)


@core
def _auc(fit: tuned.TunedRatio, source: Sample, target: Sample) -> jax.Array:
    ratio = fit._ratio(jnp.vstack([source.rows, target.rows]))
    ranks = permutations.mid_ranks(ratio, jnp.pad(source.shares, (0, len(target.rows))))
    return (target.shares @ ranks[len(source.rows) :] + 1) / 2


@core
def _summarize(aucs: jax.Array, moments: Any) -> tuple[jax.Array, jax.Array]:
    source_mean, target_mean, scale = scaling.means_and_pooled_scale(moments)
    return aucs.mean(), (target_mean - source_mean) / scale
