"""Calibrates a classifier's scores by one slope, and an offset for each class."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks
from jaxtl._src.base.results import Info
from jaxtl._src.models.classifier import floored
from jaxtl._src.objectives.losses import categorical_nll
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator

_RIDGES = 0.5, 0.05  # On the slope about 1, and on the offsets, beside a summed loss.


def calibrated(params: jax.Array, log_probs: jax.Array) -> jax.Array:
    """Log probabilities after a slope and offsets."""
    return jax.nn.log_softmax(params[0] * floored(log_probs) + params[1:])


class Calibration(NamedTuple):
    """The summed log loss of a slope and offsets, which are ``C + 1`` parameters."""

    log_probs: jax.Array
    ids: jax.Array
    weights: jax.Array

    def solve(self, tol: jax.Array | float, max_steps: int) -> tuple[jax.Array, Info]:
        """The slope, then the offsets."""
        start = jnp.zeros(self.log_probs.shape[1] + 1).at[0].set(0.3)
        return newton.minimize(self, start, tol, max_steps, newton.direct)

    def objective(self, params: jax.Array) -> jax.Array:
        """The loss, with weak penalties that hold a perfect classifier's slope finite."""
        losses = categorical_nll(calibrated(params, self.log_probs).T, self.ids)
        slope, offsets = _RIDGES
        return (
            self.weights @ losses
            + slope * (params[0] - 1) ** 2
            + offsets * jnp.sum(params[1:] ** 2)
        )

    def derivatives(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The objective, its gradient and its Hessian."""
        z, p = floored(self.log_probs), jnp.exp(calibrated(params, self.log_probs))
        z -= jnp.vecdot(p, z)[:, None]
        mixed, ridges = self.weights @ (p * z), 2 * np.repeat(_RIDGES, [1, p.shape[1]])
        # With many rows, rounding would outweigh the ridge. So the diagonal is not a difference,
        # and a move of all the offsets together, which changes nothing, is given a curvature.
        confusion = blocks.gram(p, self.weights) * (1 - jnp.eye(p.shape[1]))
        offsets = jnp.diag(confusion.sum(axis=1)) - confusion + confusion.mean()
        hessian = jnp.block(
            [[self.weights @ jnp.vecdot(p * z, z), mixed], [mixed[:, None], offsets]]
        )
        return *jax.value_and_grad(self.objective)(params), hessian + jnp.diag(
            jnp.asarray(ridges, float)
        )

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts the Hessian."""
        return newton.inverted(self.derivatives(params)[2])

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """About the relative change in the logits."""
        return jnp.abs(step[0]) + jnp.abs(step[1:] - step[1:].mean()).max() / 10
