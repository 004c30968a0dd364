"""The tasks' rows, in one form for long dense tables, and another for wide or sparse ones.

Neither builds the expanded design, which would have a block of columns for each task.
"""

from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxtl._src.base import blocks
from jaxtl._src.base.chunks import group_rows
from jaxtl._src.base.design import Design, conditioner
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.multitask.couplings import Coupling


class TallDesign(NamedTuple):
    """Rows in chunks of one size and one task each, so that every product is a batched matrix one.

    Attributes:
        chunks: Shape ``(chunks, size, p)``.
        order: The row in each place of a chunk, or -1 for padding.
        owners: Each chunk's task.
    """

    chunks: jax.Array
    order: jax.Array
    owners: jax.Array

    @classmethod
    def create(cls, design: jax.Array, task: jax.Array, num_tasks: int) -> Self:
        """Half a mean task to a chunk keeps to three chunks a task and half as many rows again."""
        order, owners = group_rows(task, num_tasks, -(-len(task) // (2 * num_tasks)))
        return cls(design[order.T], order.T, owners)

    def arrange(self, values: jax.Array) -> jax.Array:
        """Puts values for the rows, on the last axis, in the order of ``outputs``."""
        return jnp.where(self.order >= 0, values[..., self.order], 0).reshape(
            *values.shape[:-1], -1
        )

    def outputs(self, params: jax.Array) -> jax.Array:
        """Each row's outputs under its task's parameters, shape ``(outputs, rows)``."""
        products = jnp.einsum("kcp,crp->kcr", params[:, self.owners], self.chunks)
        return products.reshape(len(params), -1)

    def task_sums(self, values: jax.Array, num_tasks: int) -> jax.Array:
        """Sums arranged values over each task's rows."""
        return blocks.sum_by(values.reshape(self.order.shape).sum(1), self.owners, num_tasks)

    def invert(
        self, weights: jax.Array, ridge: jax.Array, coupling: Coupling, num_tasks: int
    ) -> Partial:
        """Approximately inverts the Hessian of one output, from each task's Gram matrix."""
        weighted = self.chunks * weights.reshape(*self.order.shape, 1)
        grams = blocks.sum_by(weighted.mT @ self.chunks, self.owners, num_tasks)
        return coupling.invert(grams + jnp.diag(ridge))


class WideDesign(NamedTuple):
    """Rows that are only multiplied, for a Hessian that is inverted a column at a time.

    Attributes:
        design: Shape ``(n, p)``.
        members: One-hot tasks, shape ``(n, tasks)``.
    """

    design: Design
    members: jax.Array

    def arrange(self, values: jax.Array) -> jax.Array:
        """Puts values for the rows, on the last axis, in the order of ``outputs``."""
        return values

    def outputs(self, params: jax.Array) -> jax.Array:
        """Each row's outputs under its task's parameters, shape ``(outputs, rows)``."""
        return jnp.einsum("nmk,nm->kn", self.design @ params.T, self.members)

    def task_sums(self, values: jax.Array, num_tasks: int) -> jax.Array:
        """Sums arranged values over each task's rows."""
        return values @ self.members

    def invert(
        self, weights: jax.Array, ridge: jax.Array, coupling: Coupling, num_tasks: int
    ) -> Partial:
        """Inverts a stand-in for each task's diagonal, with the pull toward the tasks' mean."""
        tie, squares = coupling.grip(), (self.members.T * weights) @ self.design**2
        if not isinstance(self.design.entries, tuple):  # An even stand-in gives the least norm.
            squares = squares.mean(keepdims=True) + 0 * squares
        # What the rows leave open is settled by the penalty, so the stand-in keeps its proportions.
        own, share = (
            conditioner(squares, ridge + tie, jnp.sum(weights > 0)),
            divide_or_zero(tie, ridge + tie),
        )
        return Partial(
            _toward_mean, own * (1 - share) + 1e-3 * jnp.minimum(own, squares), own * share
        )


def _toward_mean(own: jax.Array, tie: jax.Array, v: jax.Array) -> jax.Array:
    inverse = divide_or_zero(1.0, own + tie)
    mean = divide_or_zero(*(jnp.sum(tie * inverse * each, axis=0) for each in (v, own)))
    return inverse * (v + tie * mean)


TaskDesign: TypeAlias = TallDesign | WideDesign
