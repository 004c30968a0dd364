"""A linear model whose outputs are smooth on a graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.design import as_design, is_matrix_free
from jaxtl._src.base.floats import one_if_zero
from jaxtl._src.base.results import Info, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.inputs import limits
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.conditioning import Conditioning
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.iwls import COLLINEAR_FIX, iwls
from jaxtl._src.models.linear import Linear, LinearClassifier, LinearRegressor
from jaxtl._src.models.logistic import SEPARABLE_FIX, logistic, ridge_or_default
from jaxtl._src.models.objective import MAX_STEPS
from jaxtl._src.running.cores import composite
from jaxtl._src.solvers.least_squares import Line
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Split, Validation, powers


def _check(call: Call) -> None:
    limits.linear(call)
    tuning.require_two(call)
    call.fix = SEPARABLE_FIX if call["num_classes"] else COLLINEAR_FIX


@public(Rows(sparse=True), check=_check, jit=composite)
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
    tol: OrDefault = None,
    max_steps: int = MAX_STEPS,
    groups: Any = None,
    key: OrDefault = None,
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
        max_steps: As in :func:`fit_logistic`.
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
    if ridge is None and lam is not None:  # By default, regression has none.
        ridge = ridge_or_default(None, labeled.sum(dtype=float)) * (1.0 if num_classes else 0.0)
    model = tuning.fit(
        _pose,
        (x, y, labeled, graph, tol),
        {"ridge": ridge, "lam": lam},
        Validation(key, labeled, x.groups),
        (max_steps,),
        standardize=standardize,
        temperature=temperature,
    )
    refined = not num_classes and is_matrix_free(x.rows)  # Otherwise the penalty is a square.
    return model, Conditioning.of(model, ridge, standardize, refined=refined)  # type: ignore[return-value]


class _Smoothness(NamedTuple):
    """The graph penalty on a model's outputs, as a ``Coupling``."""

    graph: Graph
    strength: jax.Array

    def value(self, outputs: jax.Array) -> jax.Array:
        return self.strength * self.graph._variation(outputs)

    def matrix(self, z: jax.Array) -> jax.Array:
        half = z.T @ self.graph._laplacian(z)
        return self.strength * (half + half.T)

    def curvature(self) -> jax.Array:
        return 4 * self.strength * self.graph._degrees().T


class _Problem(tuning.Problem):
    """``z`` is the columns over their ``scale``, and ``y`` the labels over their ``unit``."""

    z: Any
    nodes: jax.Array | None
    scale: jax.Array
    origin: jax.Array
    unit: jax.Array
    graph: Graph
    max_steps: int = static_field()

    def plan(self) -> tuning.Plan:
        # At this lam, the penalty is the mean squared change along an edge.
        lam = rows.row_count(self.z, self.nodes) / one_if_zero(self.graph._degrees().sum())
        ridge = jnp.sum(scaling.spread(self.z, self.nodes) ** 2) * self.weights.max()
        grids = {"ridge": ridge * powers(1, -5, 6), "lam": lam * powers(5, -4)}
        return tuning.Plan(grids, self.y.strata, self.tol, self.unit)

    def solve(self, settings: Settings, weights: jax.Array, start: None) -> tuple[Linear, Info]:
        # The labels enter as weights, since every row counts toward the penalty.
        data = self.z, self.y, weights, settings["ridge"]
        coupling = _Smoothness(self.graph, settings["lam"] / rows.row_count(self.z, self.nodes))
        model: Linear = (
            logistic(*data, self.tol, self.max_steps, True, coupling)
            if self.y.num_classes
            else iwls(*data, True, coupling)
        )
        return model, model.info

    def held_out_loss(
        self, fit: Linear, split: Split, settings: Settings, unit: jax.Array
    ) -> jax.Array:
        outputs = jnp.atleast_2d(fit._affine(self.z).T)
        return tuning.held_out_loss(outputs, self.y.by_output, split, settings)

    def model(self, fit: Linear, info: Info, settings: Settings) -> Linear:
        coef, level = (
            self.unit * v / settings.get("temperature", 1) for v in (fit.coef, fit._level)
        )
        return fit._of(Line(coef, level + self.origin, 0 * self.scale, self.scale), info)


def _pose(
    x: Sample,
    y: Targets,
    labeled: jax.Array,
    graph: Graph,
    tol: jax.Array,
    max_steps: int,
    settings: Settings,
) -> _Problem:
    scale, (rescaled, unit) = (
        tuning.column_scales(z := as_design(x.rows), x.mask, settings),
        y.rescaled(),
    )
    return _Problem(
        y=rescaled,
        weights=rows.row_shares(z, labeled),
        tol=tol,
        z=z / scale,
        nodes=x.mask,
        scale=scale,
        origin=y.origin,
        unit=unit,
        graph=graph,
        max_steps=max_steps,
    )
