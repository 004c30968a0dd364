"""A linear model whose outputs are smooth on a graph."""

from __future__ import annotations

from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.design import Design, as_design, is_matrix_free
from jaxtl._src.base.results import Result
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.geometry.graph import Graph, check_graph
from jaxtl._src.inputs import boundary, checks, limits, tables
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.conditioning import check_conditioning
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.targets import Targets, read_targets
from jaxtl._src.models.iwls import COLLINEAR_FIX, iwls
from jaxtl._src.models.linear import LinearClassifier, LinearRegressor, rescale
from jaxtl._src.models.logistic import SEPARABLE_FIX, logistic, ridge_or_default
from jaxtl._src.models.logistic_objective import MAX_STEPS, class_losses
from jaxtl._src.running.cores import composite, core
from jaxtl._src.solvers.fixed_point import Pair
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Split, Validation, powers

Model: TypeAlias = LinearRegressor | LinearClassifier


@same_row_order
def fit_laplacian_ridge(
    x: ArrayLike,
    y: ArrayLike,
    labeled: ArrayLike,
    graph: Graph,
    *,
    lam: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    standardize: bool | None = None,
    temperature: ArrayLike | None = None,
    num_classes: int | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
    groups: Any = None,
    key: jax.Array | None = None,
) -> LinearRegressor | LinearClassifier:
    """A linear model that fits the labels and varies little along a graph's edges.

    Minimises ``mean_labelled(loss) + ridge * |coef|² + lam / n * laplacian_penalty(x @ coef,
    graph)``, with squared loss or, for classes, logistic loss. For a curved fit, pass
    :func:`fit_kernel_features` of the rows that built the graph. At ``lam = 0`` it is
    :func:`fit_iwls` or :func:`fit_logistic` on the labelled rows.

    Args:
        x: Labelled and unlabelled rows, shape ``(n, d)``, dense or sparse.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids. Ignored where ``labeled`` is False,
            and may be NaN there.
        labeled: Booleans, shape ``(n,)``.
        graph: A :class:`Graph` with a node for each row.
        lam: The strength of the graph penalty. ``None`` chooses it by five folds of the labelled
            rows, after ``ridge`` if that is ``None`` too. The choice has no gradient.
        ridge: Beside a given ``lam``, ``None`` is the supervised fit's default.
        standardize: Whether ``ridge`` acts on columns of unit spread, so that units do not matter.
            ``None`` is True if ``lam`` is left out, and otherwise False.
        temperature: Divides a classifier's logits once it is fitted. ``None`` is 1, or is chosen
            with ``lam``: smoothing shrinks the logits, which is no reason to rule it out.
        num_classes: Given for classification.
        tol: As in :func:`fit_logistic`. Regression has a closed form, and needs none.
        max_steps: Likewise.
        groups: An id for each labelled row. When ``lam`` is chosen, a group is held out whole.
        key: Draws those folds. ``None`` is a fixed seed.

    Returns:
        A model as from :func:`fit_iwls` or :func:`fit_logistic`. One that tuned itself has
        ``settings``, and in ``cv`` the held-out loss at each ``lam``.

    Example:
        >>> x, labeled = [0.0, 1.0, 2.0], [True, False, True]
        >>> graph = jaxtl.Graph.from_edges([0, 1], [1, 2], [1.0, 1.0], num_nodes=3)
        >>> round(jaxtl.fit_laplacian_ridge(x, x, labeled, graph, lam=1.5).coef.item(), 3)
        0.5
    """
    table, _ = tables.read("x", x, sparse=True).compacted()
    limits.linear("x", table.rows)
    check_graph(graph, "x", len(table.rows))
    known = checks.labeled(labeled, len(table.rows))
    targets = read_targets("y", y, len(known), known, num_classes)
    graph, padding = graph._padded()
    settings = tuning.switch("standardize", standardize, True if lam is None else None)
    settings |= tuning.temperature(temperature, targets.num_classes)
    penalties = {"ridge": ridge, "lam": lam}
    settings |= {k: checks.setting(k, v) for k, v in penalties.items() if v is not None}
    data = *padding((table.rows, targets, known)), padding.mask(), graph, settings
    tol, steps = checks.tolerance(tol), checks.count("max_steps", max_steps)
    if lam is None:
        validation = Validation.read(key, known, groups, padding, "pass lam")
        model = boundary.run(_tuned, *data, tol, validation, max_steps=steps)
    else:
        model = boundary.run(_as_given, *data, tol, max_steps=steps)
    ridge = _ridge((model.settings or settings).get("ridge"), targets, len(known))
    scaled = settings.get("standardize")
    by_qr = not targets.num_classes and is_matrix_free(table.rows)  # Or the energy is a square.
    model = check_conditioning(
        model, table, None, ridge, intercept=True, by_qr=by_qr, standardize=scaled
    )
    fix = SEPARABLE_FIX if targets.num_classes else COLLINEAR_FIX
    return boundary.finish("fit_laplacian_ridge", model, table, fix)


class _Problem(NamedTuple):
    """The columns over their ``scale``, and the graph penalty's quadratic form at ``lam = 1``."""

    z: Any
    scale: jax.Array
    energy: Any

    @classmethod
    def create(
        cls, x: jax.Array, nodes: jax.Array | None, graph: Graph, settings: Settings
    ) -> Self:
        scale = tuning.column_scales(x := as_design(x), nodes, settings)
        return cls(x / scale, scale, 1 / rows.row_count(x, nodes) * _energy(x / scale, graph))

    def solve(
        self, y: Targets, shares: jax.Array, settings: Settings, tol: jax.Array, max_steps: int
    ) -> Model:
        # The labels enter as weights, not as a mask, so that folds share the energy.
        data = self.z, y, len(self.z) * shares, None, settings["ridge"]
        coupling = settings["lam"] * self.energy
        if y.num_classes is None:
            return iwls(*data, coupling)
        return logistic(*data, tol, coupling, max_steps=max_steps)


@core
def _in_units(model: Model, scale: jax.Array, y: Pair, settings: Settings) -> Model:
    origin, unit = y
    coef, level = (unit * v / settings.get("temperature", 1) for v in (model.coef, model._level))
    return model._from_scaled(coef, level + origin, 0 * scale, scale, model.info)


@core
def _as_given(
    x: jax.Array,
    y: Targets,
    labeled: jax.Array,
    nodes: jax.Array | None,
    graph: Graph,
    settings: Settings,
    tol: jax.Array,
    *,
    max_steps: int,
) -> Model:
    problem = _Problem.create(x, nodes, graph, settings)
    settings = settings | {"ridge": _ridge(settings.get("ridge"), y, rows.row_count(x, labeled))}
    plain = y._replace(origin=0 * y.origin)
    model = problem.solve(plain, rows.row_shares(x, labeled), settings, tol, max_steps)
    return _in_units(model, problem.scale, (y.origin, jnp.ones(())), settings)


def _ridge(ridge: Any, y: Targets, num_rows: Any) -> Any:
    """By default, regression has none."""
    return (
        0.0 * num_rows if ridge is None and not y.num_classes else ridge_or_default(ridge, num_rows)
    )


class _Energy(Result):
    """The graph penalty on a design's outputs, whose matrix is never formed."""

    z: Design
    graph: Graph
    strength: jax.Array

    def __rmul__(self, factor: jax.Array) -> Self:
        return self._replace(strength=factor * self.strength)

    def value(self, params: jax.Array) -> jax.Array:
        return self.strength * self.graph._variation(self.z @ params[:, :-1].T)

    def matrix(self, z: jax.Array) -> jax.Array:
        """Its quadratic form on a few dense columns."""
        return self.strength * _quadratic_form(z, self.graph)

    def curvature(self) -> jax.Array:
        """About what it adds to the loss's curvature at each row."""
        return 4 * self.strength * self.graph._degrees().T


def _energy(x: Any, graph: Graph) -> Any:
    """The graph penalty as a quadratic form, in the units of ``rescale``."""
    shift, scale, _ = rescale(x, None, jnp.zeros(()), True)
    z = (x - shift) / scale
    if isinstance(z, Design):
        return _Energy(z=z, graph=graph, strength=jnp.ones(()))
    return _quadratic_form(z, graph)


def _quadratic_form(z: jax.Array, graph: Graph) -> jax.Array:
    energy = z.T @ graph._laplacian(z)
    return energy + energy.T


@composite
def _tuned(
    x: jax.Array,
    y: Targets,
    labeled: jax.Array,
    nodes: jax.Array | None,
    graph: Graph,
    given: Settings,
    tol: jax.Array,
    validation: Validation,
    *,
    max_steps: int,
) -> Model:
    problem, grids, splits, whole, (y, unit) = _plan(x, y, labeled, nodes, graph, given, validation)

    def trial(settings: Settings, split: Split, _: None) -> tuple[None, jax.Array]:
        return None, _attempt(problem, y, settings, split, tol, max_steps=max_steps)[1]

    grids = {name: grids[name] for name in ("ridge", "lam") if name not in given}
    settings, cv = tuning.search(trial, splits, None, given, grids)
    final = {name: settings[name] for name in (*given, *grids)}  # So that it shares their program.
    model, _ = _attempt(problem, y, final, whole, tol, max_steps=max_steps)
    model = _in_units(model, problem.scale, (y.origin, unit), settings)
    return model._replace(
        settings=tuning.reported(settings), cv=cv._replace(value=cv.value * unit**2)
    )


@core
def _plan(
    x: jax.Array,
    y: Targets,
    labeled: jax.Array,
    nodes: jax.Array | None,
    graph: Graph,
    given: Settings,
    validation: Validation,
) -> tuple[_Problem, Settings, Split, Split, tuple[Targets, jax.Array]]:
    problem, shares = _Problem.create(x, nodes, graph, given), rows.row_shares(x, labeled)
    # At this lam, the penalty is the mean squared change along an edge.
    weight = graph._degrees().sum()
    lam = rows.row_count(x, nodes) / jnp.where(weight > 0, weight, 1)
    ridge = jnp.sum(scaling.spread(problem.z, nodes) ** 2) * shares.max()
    grids = {"ridge": ridge * powers(1, -5, 6), "lam": lam * powers(5, -4)}
    splits = validation.splits(shares, y.values.astype(jnp.int32) if y.num_classes else None)
    return problem, grids, splits, Split(shares, shares), y.rescaled()


@core
def _attempt(
    problem: _Problem,
    y: Targets,
    settings: Settings,
    split: Split,
    tol: jax.Array,
    *,
    max_steps: int,
) -> tuple[Model, jax.Array]:
    """The model of the scaled columns, and its held-out loss."""
    model = problem.solve(y._replace(origin=0 * y.origin), split.training, settings, tol, max_steps)
    outputs = model._affine(problem.z)
    if y.num_classes:
        loss = tuning.tempered_losses(
            lambda logits: class_losses(logits, y.values), outputs.T, split, settings
        )
    else:
        loss = split.held_out @ jnp.sum((outputs - y.values).reshape(len(outputs), -1) ** 2, axis=1)
    return model, nan_unless(model.info.converged, loss)
