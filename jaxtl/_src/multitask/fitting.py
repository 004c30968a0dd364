"""From checked rows to a model, for any penalty between tasks: as given, or cross-validated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import scaling
from jaxtl._src.base.results import Info
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.inputs import boundary, checks
from jaxtl._src.inputs.targets import Targets, Weighted
from jaxtl._src.models.classifier import all_classes
from jaxtl._src.models.logistic_objective import class_losses
from jaxtl._src.multitask import models
from jaxtl._src.multitask.inputs import Inputs, Layout, Static, lay_out
from jaxtl._src.running.cores import composite, core
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Split, Validation


class Penalty(NamedTuple):
    """A way to tie tasks. It is static, and ``extra`` is whatever else it needs, such as a graph.

    Attributes:
        solve: ``solve(layout, weights, settings, extra, start, tol, static, num_classes)`` gives
            parameters of shape ``(outputs, tasks, p)``, and an ``Info``.
        tolerances: ``tolerances(static, num_classes)`` gives the default, and one for validation.
        grids: ``grids(layout, extra, static, num_classes)`` gives each setting's candidates, the
            strongest first.
        finish: ``finish(model, settings)`` adds what only this kind of model has.
    """

    solve: Callable[..., tuple[jax.Array, Info]]
    tolerances: Callable[[Static, int | None], tuple[float, float]]
    grids: Callable[..., Settings]
    finish: Callable[[Any, Settings], models.TaskModels] = lambda model, _: model


def fit(
    penalty: Penalty,
    inputs: Inputs,
    settings: dict[str, Any],
    validation: Validation | None,
    extra: Any = None,
    unlabeled: Sample | None = None,
) -> models.TaskModels:
    """With ``validation``, chooses the settings that are ``None``, in their order."""
    static, rows = inputs.static, (inputs.data, inputs.task, unlabeled)
    usual, rough = checks.narrow(np.array(penalty.tolerances(static, inputs.data.y.num_classes)))
    tol = usual if inputs.tol is None else inputs.tol
    if validation is None:
        return boundary.run(_as_given, rows, settings, extra, tol, penalty=penalty, static=static)
    free = tuple(name for name, value in settings.items() if value is None)
    given = {name: value for name, value in settings.items() if value is not None}
    data = rows, given, extra, (tol, rough), validation
    return boundary.run(_tuned, *data, penalty=penalty, static=static, free=free)


@core
def _as_given(
    rows: tuple[Weighted, jax.Array, Sample | None],
    settings: Settings,
    extra: Any,
    tol: jax.Array,
    *,
    penalty: Penalty,
    static: Static,
) -> models.TaskModels:
    layout, y = lay_out(*rows, settings, static=static), rows[0].y
    start = _zeros(layout, y.num_classes)
    found = penalty.solve(
        layout, layout.weights, settings, extra, start, tol, static, y.num_classes
    )
    return _model(layout, y, *found, settings, penalty=penalty)


@composite
def _tuned(
    rows: tuple[Weighted, jax.Array, Sample | None],
    given: Settings,
    extra: Any,
    tols: tuple[jax.Array, jax.Array],
    validation: Validation,
    *,
    penalty: Penalty,
    static: Static,
    free: tuple[str, ...],
) -> models.TaskModels:
    layout, y = lay_out(*rows, given, static=static), rows[0].y
    kind: Any = {"penalty": penalty, "static": static, "num_classes": y.num_classes}
    grids, splits, whole, start, unit = _plan(layout, extra, validation, **kind)

    def trial(settings: Settings, split: Split, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _attempt(layout, settings, split, extra, start, tols[1], unit, **kind)[:2]

    settings, cv = tuning.search(trial, splits, start, given, {name: grids[name] for name in free})
    final = {name: settings[name] for name in (*given, *free)}  # So that it shares their program.
    *_, params, info = _attempt(layout, final, whole, extra, start, tols[0], unit, **kind)
    return _model(layout, y, params, info, settings, (cv, unit), penalty=penalty)


@core
def _plan(
    layout: Layout,
    extra: Any,
    validation: Validation,
    *,
    penalty: Penalty,
    static: Static,
    num_classes: int | None,
) -> tuple[Any, ...]:
    grids = penalty.grids(layout, extra, static, num_classes)
    strata, unit = layout.task, jnp.ones(())
    if num_classes:
        strata = strata * num_classes + layout.y.astype(jnp.int32)
    else:  # Squared errors might overflow in the data's units.
        unit = jax.lax.stop_gradient(scaling.mean_and_scale(layout.y, layout.mask)[1].max())
    return (
        grids,
        validation.splits(layout.weights, strata),
        Split(layout.weights, layout.weights),
        _zeros(layout, num_classes),
        unit.astype(float),
    )


@core
def _attempt(
    layout: Layout,
    settings: Settings,
    split: Split,
    extra: Any,
    start: jax.Array,
    tol: jax.Array,
    unit: jax.Array,
    *,
    penalty: Penalty,
    static: Static,
    num_classes: int | None,
) -> tuple[jax.Array, jax.Array, jax.Array, Info]:
    """One program for every fold and for the last fit: the next start, the loss, and the fit."""
    found = penalty.solve(layout, split.training, settings, extra, start, tol, static, num_classes)
    (params, info), design = found, layout.design
    outputs, y = design.outputs(params), design.arrange(layout.y.T)
    split = Split(*map(design.arrange, split))
    if num_classes:
        loss = tuning.tempered_losses(lambda z: class_losses(z, y), outputs, split, settings)
    else:
        loss = jnp.sum(((outputs - y) / unit) ** 2, axis=0) @ split.held_out
    loss = nan_unless(info.converged, loss)
    return jnp.where(info.converged, params, start), loss, params, info


def _zeros(layout: Layout, num_classes: int | None) -> jax.Array:
    outputs = layout.y.shape[1] if num_classes is None else 1 if num_classes == 2 else num_classes
    return jnp.zeros((outputs, *layout.ranges.shape))


@core
def _model(
    layout: Layout,
    y: Targets,
    params: jax.Array,
    info: Info,
    settings: Settings,
    search: Any = None,
    *,
    penalty: Penalty,
) -> models.TaskModels:
    d, params = len(layout.scale), params / settings.get("temperature", 1)
    params = jnp.moveaxis(all_classes(params) if y.num_classes else params, 0, -1)
    coef = params[:, :d] / layout.scale[:, None]
    level = params[:, d:].sum(axis=1) - jnp.einsum("mdk,md->mk", coef, layout.centers)
    if not y.num_classes:
        shape = y.values.shape[1:]
        coef, level = coef.reshape(-1, d, *shape), level.reshape(-1, *shape) + y.origin
    kind = models.TaskClassifier if y.num_classes else models.TaskRegressor
    model = penalty.finish(kind(coef=coef, _level=level, info=info), settings)
    if search is None:
        return model
    cv, unit = search
    return model._replace(
        settings=tuning.reported(settings), cv=cv._replace(value=cv.value * unit**2)
    )
