"""From raw tables to a model for the target, in one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxtl._src.base.warning_types import OverlapWarning, warn
from jaxtl._src.inputs import boundary, checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.ratios.trust import Trust
from jaxtl._src.running.threads import one_blas_thread
from jaxtl._src.sweeps import progress as bars
from jaxtl._src.tables import assessing, evidence, stacking
from jaxtl._src.tables.adapted import AdaptedFit
from jaxtl._src.tables.candidates import Rows, check_estimators, power_for
from jaxtl._src.tables.preparing import Prepared, prepare
from jaxtl._src.tables.reading import Inputs, read_inputs
from jaxtl._src.tables.stacking import Stack

_FEWEST_LABELS = 5  # Fewer target labels just join the source's.
_ENOUGH_LABELS = 20  # From here on, the risk and the intervals come from the target's own labels.
_CALIBRATING = 0.2  # The share of the rows' effective number that a tempered ratio must keep.


def adapt(
    x_source: Any,
    y_source: Any,
    x_target: Any,
    *,
    y_target: Any = None,
    classify: bool | None = None,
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
    without weights, and boosted trees on a long table, and mixes them by their ratio-weighted
    held-out loss. Where the ratio cannot be trusted, it leans on the plain linear model, and warns.
    It runs on the host, not under ``jit``; :func:`fit_covariate_shift` is the differentiable call.

    Args:
        x_source: A pandas, polars or Arrow table, or an array; see :func:`fit_table_encoder`.
        y_source: A label for each row. Rows with none are left out.
        x_target: A table with the same columns.
        y_target: A label for each target row, missing where it is unknown. Even twenty let it see
            a change in ``y`` given ``x``.
        classify: ``None`` classifies text, booleans and categories, and regresses on numbers, but
            asks if they take just two values.
        estimators: scikit-learn estimators to join the candidates. Copies are fitted on the encoded
            table.
        source_domains: A site for each source row. One whose labels mislead gets less weight.
        source_weights: Survey weights, as in :func:`fit_ratio`.
        target_weights: Likewise.
        groups: An id for each source row, such as a patient. A group is held out whole.
        target_groups: Likewise for the target.
        key: Draws the folds and the centres. ``None`` is a fixed seed.
        progress: Whether to show a bar. ``None`` shows one after two seconds.

    Returns:
        ``predict(x)``, ``predict_proba(x)``, ``classes``, ``predict_interval(x)``,
        ``predict_set(x)``, ``risk``, ``shift``, ``reliable``, ``candidates``, ``summary()`` and
        ``info``.

    Example:
        >>> data = jaxtl.datasets.make_gaussian_shift(num_source=250, num_target=250)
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
    return fit_inputs(inputs, estimators, checks.key(key), bars.check(progress))


@one_blas_thread()
def fit_inputs(
    inputs: Inputs, estimators: Any, key: jax.Array, progress: bool | None
) -> AdaptedFit:
    """The recipe, for checked input."""
    estimators = check_estimators(estimators, inputs.outcome.classes is not None)
    seed = np.asarray(jax.random.key_data(key))
    tables = prepare(inputs.encoder, *inputs.columns, inputs.y[0], seed)
    rows, weights, labels = _labelled_rows(inputs, tables, key)
    num_labels, notes = int(np.count_nonzero(labels)), list(tables.notes)
    revise = num_labels >= _FEWEST_LABELS

    steps = 8 + 2 * len(estimators) + 3 * revise
    with bars.bar(steps, "step", progress) as bar, ThreadPoolExecutor(1) as helper:
        # The two halves compile side by side.
        about = inputs.weights, inputs.groups, key
        shift = helper.submit(_in_this_mode(evidence.weigh), tables.compared, *about, inputs.alone)
        test = (
            None
            if inputs.alone
            else helper.submit(_in_this_mode(evidence.compare), tables.whole, *about, seed)
        )

        def mixtures(weights: np.ndarray, tick: Callable[[], Any]) -> tuple[Stack, Stack]:
            """From the source alone, and revised by the target's labels."""
            used = weights if revise else weights + labels
            plain = stacking.plain_candidates(rows, used, estimators, tick)
            ratio = np.pad(shift.result().weights, (0, num_labels), constant_values=1)
            validates = bool(shift.result().trust.validates) and not tables.extrapolates
            source = stacking.from_source(rows, plain, used, ratio, validates, estimators, tick)
            if not revise:
                return source, source
            return source, stacking.with_target_labels(rows, source, weights, labels, tick)

        if inputs.sites is None:
            source, stack = mixtures(weights, bar.update)
        else:
            ids = np.pad(inputs.sites, (0, num_labels), constant_values=-1)
            sites = stacking.Sites.fit(rows, ids, weights, 2 if revise else 3)
            factors = sites.factors(rows, labels * revise)
            source, stack = mixtures(weights * factors[ids], bar.update)
            # A fold's labels must not have chosen the sources that predict them.
            for train in rows.folds if revise else ():
                if np.any((without := sites.factors(rows, labels * train)) != factors):
                    _, other = mixtures(weights * without[ids], lambda: None)
                    stack.held_out[~train] = other.held_out[~train]
            weights = weights * factors[ids]
            notes += [
                f"The labels of source {name!r} mislead, so it gets {s:.0%} of its weight."
                for name, s in zip(inputs.site_names, factors, strict=True)
                if s < 1
            ]
        found = shift.result()
        ratio = np.pad(found.weights, (0, num_labels), constant_values=1)
        if tables.extrapolates:  # The ratio does not see that column, but the model does.
            found = found._replace(trust=found.trust.unsupported_throughout())
        trusted = bool(found.trust.reliable)

        by_labels, tempered = num_labels >= _ENOUGH_LABELS, power_for(ratio, weights, _CALIBRATING)
        power = 0.0 if by_labels else 1.0 if found.trust.validates else tempered
        # A classifier's calibration must not rest on a few target labels alone.
        judged = weights * ratio**tempered
        judged = judged / judged.sum() * (_ENOUGH_LABELS if revise else len(judged)) + labels
        errors = assessing.held_out_errors(rows, stack.held_out, judged)
        own = assessing.held_out_errors(rows, source.held_out, judged) if revise else errors
        if by_labels:
            risk = assessing.risk_from_labels(rows, errors.losses, labels)
            risk = risk._replace(unsupported=jax.device_put(found.trust.support.unsupported))
            kept = assessing.calibration_set(errors.scores, labels, ratio**0)
        else:
            target = np.pad(tables.target, ((0, 0), (0, 1))) if revise else tables.target
            risk = assessing.risk_from_source(rows, own.losses, weights, target, found)
            kept = assessing.calibration_set(own.scores, weights, ratio**power)
        tested = evidence.no_shift(len(inputs.encoder.names)) if test is None else test.result()
        bar.update(steps - bar.n)

    unit = inputs.outcome.scale**2
    converged = stack.converged and (found.ratio is None or bool(found.ratio.info.converged))
    fit = AdaptedFit(
        risk=assessing.in_units(risk, unit, np.average(own.losses, weights=weights)),
        shift=tested._replace(_columns=inputs.encoder.names),
        reliable=jax.device_put(np.bool_(trusted or by_labels)),
        info=inputs.encoder.info._and(np.bool_(converged)),
        _encoder=inputs.encoder,
        _code_bounds=tables.code_bounds,
        _outcome=inputs.outcome,
        _models=tuple(stack.models),
        _factors=stack.factors,
        _calibration=errors.calibration,
        _ratio=found.ratio,
        _compared=tables.shown,
        _scores=kept[0],
        _score_weights=kept[1],
        _power=float(power),
        _marks_target=bool(revise),
        _records=tuple((name, unit * loss, share) for name, loss, share in stack.records),
        _counts=inputs.counts,
        _notes=(*inputs.notes, *notes),
        _doubt="" if trusted or by_labels else _doubt(found.trust, tables.extrapolates),
    )
    if not fit.reliable:
        warn(
            f"adapt's `reliable` is False. {fit._doubt.removeprefix('Not reliable. ')}",
            OverlapWarning,
        )
    return boundary.finish("adapt", fit, None, "look for extreme values, or enable float64")


def _labelled_rows(
    inputs: Inputs, tables: Prepared, key: jax.Array
) -> tuple[Rows, np.ndarray, np.ndarray]:
    """The source's rows and then the target's labelled ones, and the weights of each of those."""
    known = ~np.isnan(inputs.y[1][:, 0])
    weights = [
        np.ones(len(y)) if w is None else w / w[w > 0].mean()
        for w, y in zip(inputs.weights, inputs.y, strict=True)
    ]
    known &= weights[1] > 0
    n, k = len(tables.source), int(known.sum())
    x, y = tables.source, np.vstack([inputs.y[0], inputs.y[1][known]])
    if k:
        x = np.vstack([x, tables.target[known] * ~tables.ignored])
    if k >= _FEWEST_LABELS:
        x = np.column_stack([x, np.arange(n + k) >= n])
    groups = None
    if any(ids is not None for ids in inputs.groups):
        first, second = (
            np.arange(len(y)) if ids is None else ids
            for ids, y in zip(inputs.groups, inputs.y, strict=True)
        )
        groups = np.append(first, first.max() + 1 + second[known])
    rows = Rows.create(x, y, groups, key)
    return rows, np.pad(weights[0], (0, k)), np.pad(weights[1][known], (n, 0))


def _doubt(trust: Trust, extrapolates: bool) -> str:
    cause = (
        "a column that matters separates the domains; label some target rows"
        if extrapolates
        else trust.cause()
    )
    action = (
        "Its figures hold for part of the target only"
        if trust.validates
        else "It falls back toward a plain linear model"
    )
    return f"Not reliable. {action}: {cause} (y_target)."


def _in_this_mode(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``fn`` for another thread, which would not see this one's float type or default device."""
    x64, device = jax.dtypes.canonicalize_dtype(float) == np.float64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def call(*args: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return fn(*args)

    return call
