"""From raw tables to a model for the target, in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxtl._src.inputs import boundary, checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.sweeps import progress as bars
from jaxtl._src.tables.adapted import AdaptedFit
from jaxtl._src.tables.assessing import revising
from jaxtl._src.tables.fitting import mixing
from jaxtl._src.tables.fitting.aligning import aligned
from jaxtl._src.tables.fitting.candidates import candidates_for
from jaxtl._src.tables.fitting.estimators import check_estimators
from jaxtl._src.tables.fitting.evidence import Evidence
from jaxtl._src.tables.fitting.mixing import Stack, Tick
from jaxtl._src.tables.fitting.offsets import ignoring_offset
from jaxtl._src.tables.fitting.preparing import prepare
from jaxtl._src.tables.fitting.problem import Problem
from jaxtl._src.tables.fitting.sites import by_trusted_sites
from jaxtl._src.tables.host import on_the_host
from jaxtl._src.tables.reading.inputs import Inputs, read_inputs
from jaxtl._src.tables.reports.changes import compare


@same_row_order
def adapt(
    x_source: Any,
    y_source: Any,
    x_target: Any,
    *,
    y_target: Any = None,
    classify: bool | None = None,
    positive: Any = None,
    threshold: float = 0.5,
    time: str | None = None,
    align: bool = False,
    estimators: Sequence[Any] = (),
    source_domains: Any = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    groups: Any = None,
    target_groups: Any = None,
    key: jax.Array | None = None,
    progress: bool | None = None,
) -> AdaptedFit:
    """Fits the best model that it can for the target, and says how far to trust it.

    It encodes both tables, estimates the density ratio, fits linear and kernel models with and
    without weights, and boosted trees on a long table, and mixes them by their ratio-weighted loss
    on held-out rows. Where that cannot be trusted, it warns.
    It runs on the host, not under ``jit``; :func:`fit_covariate_shift` is the differentiable call.

    Args:
        x_source: A pandas, polars or Arrow table, or an array; see :func:`fit_table_encoder`.
        y_source: A label for each row. Rows with none are left out.
        x_target: A table with the same columns.
        y_target: A label for each target row, missing where it is unknown. Even twenty let it see
            a change in ``y`` given ``x``.
        classify: ``None`` classifies text, booleans and categories, and regresses on numbers, but
            asks if they take just two values.
        positive: The class that precision, recall and average precision are of. ``None`` is the
            second of two.
        threshold: The probability from which that class is predicted.
        time: The name of a column of dates or numbers, along which to validate forward. ``None``
            takes a column of dates on which the target lies after the source, if there is one.
        align: Whether the target is the same population through another instrument. The source's
            measurements are then mapped onto the target's first. That harms any other shift.
        estimators: scikit-learn estimators to join the candidates. Copies are fitted on the encoded
            table.
        source_domains: A site for each source row. One whose labels mislead gets less weight.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Survey weights for the target's rows.
        groups: An id for each source row, such as a patient. A group is held out whole.
        target_groups: A group id for each target row.
        key: Draws the folds and the centres. ``None`` is a fixed seed.
        progress: Whether to show a bar. ``None`` shows one after two seconds.

    Returns:
        ``predict(x)``, ``predict_proba(x)``, ``classes``, ``predict_interval(x)``,
        ``predict_set(x)``, ``risk``, ``metrics``, ``shift``, ``importance``, ``reliable``,
        ``candidates``, ``summary()``, ``check(x, y=None, by=None)`` and ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(num_source=250, num_target=250, shift=0.5)
        >>> fit = jaxtl.adapt(data.x_source, data.y_source, data.x_target)
        >>> line = jaxtl.fit_iwls(data.x_source, data.y_source)
        >>> error = lambda model: jnp.mean((model.predict(data.x_target) - data.y_target) ** 2)
        >>> bool(error(fit) < error(line) / 2)
        True
    """
    if x_target is None:
        raise TypeError("x_target is None; pass the rows that the model is for.")
    inputs = read_inputs(
        {"x_source": x_source, "x_target": x_target},
        (y_source, y_target),
        classify,
        (source_weights, target_weights),
        (groups, target_groups),
        source_domains,
    )
    inputs = inputs._replace(outcome=inputs.outcome.flagging(positive, threshold))
    return fit_inputs(
        inputs,
        check_estimators(estimators, inputs.outcome.classes is not None),
        checks.key(key),
        bars.check(progress),
        inputs.check_time(time),
        checks.flag("align", align),
    )


def fit_inputs(
    inputs: Inputs,
    estimators: dict[str, Any],
    key: jax.Array,
    progress: bool | None = False,
    time: str | None = None,
    align: bool = False,
) -> AdaptedFit:
    """Follows the recipe, and gives its own warning in place of those of its parts."""
    with on_the_host():
        pairs = aligned(inputs.pairs) if align else inputs.pairs
        prepared = prepare(inputs, pairs, time, key)
        problem = Problem.of(
            inputs, prepared, Evidence.of(*inputs.sides(prepared.for_ratio), key), key
        )
        problem, offset_notes = ignoring_offset(problem, prepared)
        numbers = len(inputs.encoder.names) + np.arange(len(prepared.numbered))
        rows = mixing.less_level_effects(problem.rows, problem.weights, numbers)
        wide = len(prepared.weighed) < len(prepared.tested)
        candidates = candidates_for(rows, problem.weights, problem.shift, estimators, wide)

        def mixtures(problem: Problem, tick: Tick) -> tuple[Stack, Stack]:
            """From the source alone, and revised by any target labels."""
            stack = mixing.from_source(rows, candidates, problem.weights, problem.shift, tick)
            stack = mixing.with_level_effects(problem.rows, stack, problem.weights, numbers)
            if not problem.labels.any():
                return stack, stack
            return stack, revising.with_target_labels(problem, stack, tick)

        steps = len(candidates) + revising.NUM_STEPS * problem.labels.any() + 1
        with bars.bar(int(steps), "step", progress) as bar:
            problem, stacks, notes = by_trusted_sites(problem, inputs, mixtures, bar.update)
            fit = AdaptedFit._of(
                inputs,
                pairs,
                prepared,
                problem,
                stacks,
                compare(inputs, prepared, key),
                offset_notes + notes,
            )
            bar.update()
    fix = "look for extreme values, or enable float64"
    return boundary.finish("adapt", fit if inputs.alone else fit._warned("adapt"), fix)
