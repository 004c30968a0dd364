"""The quadratic penalties between tasks: a similarity graph, and a shared part."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base.results import Info
from jaxtl._src.base.rows import effective_size
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.multitask import models, problem
from jaxtl._src.multitask.couplings import Agreement, GraphCoupling, MeanCoupling
from jaxtl._src.multitask.fitting import Penalty
from jaxtl._src.multitask.inputs import Layout, Static
from jaxtl._src.validation.tuning import Settings, powers


def _by_column(
    layout: Layout, static: Static, coef: jax.Array, level: jax.Array | float
) -> jax.Array:
    values = jnp.full(layout.x.shape[1], coef)
    return values.at[-1].set(level) if static.fit_intercept else values


def _usual_ridge(layout: Layout) -> jax.Array:
    """The best one if the features explain as much as the noise: their variance over the rows."""
    return jnp.sum(layout.weights @ layout.x**2) / effective_size(layout.weights)


def _factors(static: Static) -> tuple[jax.Array, jax.Array]:
    """For the ridge and for ``lam``. On wide rows, any weaker ones would interpolate alike."""
    return powers(2, -2 if static.wide else -4, 6), powers(4, -2 if static.wide else -6)


def _solve_graph(
    layout: Layout,
    weights: jax.Array,
    settings: Settings,
    graph: Graph,
    start: jax.Array,
    tol: jax.Array,
    static: Static,
    num_classes: int | None,
) -> tuple[jax.Array, Info]:
    ridge = _by_column(layout, static, settings["ridge"], 0)
    coupling = GraphCoupling.create(graph, settings["lam"])
    return problem.solve(layout, weights, ridge, coupling, start, tol, static, num_classes)


def _graph_grids(layout: Layout, graph: Graph, static: Static, _: int | None) -> Settings:
    usual, degree = _usual_ridge(layout), graph._degrees().mean()
    ridges, lams = _factors(static)
    return {
        "ridge": usual / static.num_tasks * ridges,
        "lam": usual / jnp.where(degree > 0, degree, 1) * lams,
    }


def _shares(settings: Settings, num_tasks: int) -> tuple[jax.Array, jax.Array]:
    """The best ``w_0`` is a share of the tasks' mean. Returns that share, and one less it."""
    own, common = num_tasks * settings["lam"], settings.get("shared_lam", settings["lam"])
    idle = own + common == 0  # Then take the limit in which both penalties vanish together.
    own = jnp.where(idle, num_tasks, own)
    common = jnp.where(idle, float("shared_lam" not in settings), common)
    return own / (own + common), common / (own + common)


def _solve_shared(
    layout: Layout,
    weights: jax.Array,
    settings: Settings,
    agreement: jax.Array | None,
    start: jax.Array,
    tol: jax.Array,
    static: Static,
    num_classes: int | None,
) -> tuple[jax.Array, Info]:
    """Without ``w_0``, there is a ridge and a pull toward the tasks' mean."""
    lam, (share, rest) = settings["lam"], _shares(settings, static.num_tasks)
    coupling = MeanCoupling(2 * _by_column(layout, static, lam * share, lam))
    if (unlabeled := layout.unlabeled) is not None and agreement is not None:
        own = Agreement(unlabeled.rows, 2 * agreement * unlabeled.shares)
        coupling = coupling._replace(agreement=own)
    ridge = 2 * _by_column(layout, static, lam * rest, 0)
    return problem.solve(layout, weights, ridge, coupling, start, tol, static, num_classes)


def _shared_grids(layout: Layout, _: Any, static: Static, num_classes: int | None) -> Settings:
    usual, (ridges, lams) = _usual_ridge(layout) / 2, _factors(static)
    return {"shared_lam": usual * ridges, "lam": usual * lams}


def _with_shared(model: models.TaskModels, settings: Settings) -> models.TaskModels:
    classes = isinstance(model, models.TaskClassifier)
    kind = models.SharedClassifier if classes else models.SharedRegressor
    return kind(**vars(model), shared=_shares(settings, len(model.coef))[0] * model.coef.mean(0))


GRAPH = Penalty(_solve_graph, problem.tolerances, _graph_grids)
SHARED = Penalty(_solve_shared, problem.tolerances, _shared_grids, _with_shared)
