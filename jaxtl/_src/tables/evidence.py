"""What the two tables' features alone say: the ratio, how far to trust it, and what shifted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtl._src.base.rows import Sample
from jaxtl._src.evaluation.shift import FEWEST_ROWS, ShiftTest, shift_test
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.inputs.groups import distinct
from jaxtl._src.ratios import tuned
from jaxtl._src.ratios.support import Support, measure_support
from jaxtl._src.ratios.trust import Trust
from jaxtl._src.ratios.tuned import TunedRatio
from jaxtl._src.running.cores import composite, core

_TESTED_ROWS = 10_240  # Of each table.


class Evidence(NamedTuple):
    """The shift between encoded tables.

    Attributes:
        ratio: ``None`` if there is no target.
        weights: The ratio at the source rows.
        trust: Whether validation can rest on it.
        samples: Both domains, padded, as the ratio saw them.
    """

    ratio: TunedRatio | None
    weights: np.ndarray
    trust: Trust
    samples: tuple[Sample, Sample]


def weigh(
    tables: tuple[Any, Any], weights: Any, groups: Any, key: jax.Array, same: bool
) -> Evidence:
    """:func:`fit_ratio`, with the evidence on it. If the tables are the ``same``, it is one."""
    domains = read_domains(*tables, None, weights, groups)
    tuned.check_width(domains)
    source, target, copies = distinct(domains.source, domains.target)
    grouped = domains.source._replace(groups=copies)
    if same:
        ones, zero = checks.narrow(np.ones(len(source.rows))), checks.narrow(np.zeros(()))
        return Evidence(
            None,
            np.ones(domains.num_source),
            _trust(grouped, ones, zero, Support.full()),
            (grouped, target),
        )
    fit, trust = _weigh(grouped, (source, target), key)
    fit = domains.padding.trim(fit._placed(domains.table))
    return Evidence(
        fit._replace(weights=None), np.asarray(fit.weights, float), trust, (grouped, target)
    )


def compare(
    tables: Sequence[Any], weights: Any, groups: Any, key: jax.Array, seed: Any
) -> ShiftTest:
    """:func:`shift_test` on a bounded number of rows. Tables too small to test show no shift."""
    rng = np.random.default_rng(seed)
    some = [np.sort(rng.permutation(len(table))[:_TESTED_ROWS]) for table in tables]
    x = [table[i] for table, i in zip(tables, some, strict=True)]
    w, g = (
        [v if v is None else v[i] for v, i in zip(pair, some, strict=True)]
        for pair in (weights, groups)
    )
    sizes = (
        len(np.unique((i if ids is None else ids)[slice(None) if v is None else v > 0]))
        for i, ids, v in zip(some, g, w, strict=True)
    )
    if min(sizes) < FEWEST_ROWS:
        return no_shift(x[0].shape[1])
    return shift_test(
        *x, source_weights=w[0], target_weights=w[1], groups=g[0], target_groups=g[1], key=key
    )


def no_shift(width: int) -> ShiftTest:
    """The result of a test that found nothing."""
    one, ones = checks.narrow(np.ones(())), checks.narrow(np.ones(width))
    return jax.device_put(
        ShiftTest(p_value=one, auc=one / 2, column_gaps=0 * ones, column_p_values=ones)
    )


_trust = core(Trust.create)


@composite
def _weigh(
    source: Sample, merged: tuple[Sample, Sample], key: jax.Array
) -> tuple[TunedRatio, Trust]:
    fit, explained = tuned.tuned_ratio(*merged, key, checks.tolerance(None, 0.5))
    return fit, _trust(source, fit.weights, explained, measure_support(*merged))
