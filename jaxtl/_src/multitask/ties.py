"""The quadratic penalties between tasks: a similarity graph, and a shared part."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import epsilon, one_if_zero
from jaxtl._src.base.results import Info
from jaxtl._src.base.rows import effective_size
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.multitask import models, problem
from jaxtl._src.multitask.couplings import Agreement, GraphCoupling, MeanCoupling
from jaxtl._src.multitask.inputs import Layout
from jaxtl._src.validation.tuning import Settings, powers


class _Tied(Layout):
    @staticmethod
    def tolerances(y: Targets, wide: bool) -> tuple[float, float]:
        if y.num_classes:
            return epsilon() ** 0.5, 0.05
        # One step settles squared loss well enough to validate. Rows that outnumber the features
        # leave residuals, and with them rounding error that a tighter tolerance would only chase.
        return epsilon() ** 0.5 * (1 if wide else 10), 2.0

    def by_column(self, coef: jax.Array, level: jax.Array | float) -> jax.Array:
        values = jnp.full(self.x.shape[1], coef)
        return values.at[-1].set(level) if self.fit_intercept else values

    def ridges_and_lams(self) -> tuple[jax.Array, jax.Array]:
        """Grids about the best ridge if the features explain as much as the noise.

        On wide rows, any weaker penalties would interpolate alike.
        """
        usual = jnp.sum(self.weights @ self.x**2) / effective_size(self.weights)
        return usual * powers(2, -2 if self.wide else -4, 6), usual * powers(
            4, -2 if self.wide else -6
        )


class GraphTasks(_Tied):
    """Tasks that a similarity graph ties."""

    graph: Graph

    def grids(self) -> Settings:
        """Gives the ridges and the ``lam``s."""
        (ridges, lams), degree = self.ridges_and_lams(), one_if_zero(self.graph._degrees().mean())
        return {"ridge": ridges / self.num_tasks, "lam": lams / degree}

    def solve(self, settings: Settings, weights: jax.Array, start: Any) -> tuple[jax.Array, Info]:
        """Minimises the loss, the ridge and the graph's penalty."""
        coupling = GraphCoupling.create(self.graph, settings["lam"])
        return problem.solve(self, weights, self.by_column(settings["ridge"], 0), coupling, start)


class SharedTasks(_Tied):
    """Tasks with a shared part, of which two may have to agree on unlabelled rows."""

    agreement: jax.Array | None = None

    def grids(self) -> Settings:
        """Gives both kinds of ``lam``."""
        ridges, lams = self.ridges_and_lams()
        return {"shared_lam": ridges / 2, "lam": lams / 2}

    def solve(self, settings: Settings, weights: jax.Array, start: Any) -> tuple[jax.Array, Info]:
        """Without ``w_0``, there is a ridge and a pull toward the tasks' mean."""
        lam, (share, rest) = settings["lam"], self._shares(settings)
        coupling = MeanCoupling(2 * self.by_column(lam * share, lam))
        if self.unlabeled is not None and self.agreement is not None:
            own = Agreement(self.unlabeled.rows, 2 * self.agreement * self.unlabeled.shares)
            coupling = coupling._replace(agreement=own)
        return problem.solve(self, weights, 2 * self.by_column(lam * rest, 0), coupling, start)

    def model(self, fit: jax.Array, info: Info, settings: Settings) -> models.TaskModels:
        """Adds the shared part."""
        model = super().model(fit, info, settings)
        kind = models.SharedClassifier if self.y.num_classes else models.SharedRegressor
        return kind(**vars(model), shared=self._shares(settings)[0] * model.coef.mean(0))

    def _shares(self, settings: Settings) -> tuple[jax.Array, jax.Array]:
        """The best ``w_0`` is a share of the tasks' mean. Returns that share, and one less it."""
        own, common = self.num_tasks * settings["lam"], settings.get("shared_lam", settings["lam"])
        idle = own + common == 0  # Then take the limit in which both penalties vanish together.
        own = jnp.where(idle, self.num_tasks, own)
        common = jnp.where(idle, float("shared_lam" not in settings), common)
        return own / (own + common), common / (own + common)
