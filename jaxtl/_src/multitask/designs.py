"""The tasks' rows, in the forms that suit more rows than features, fewer, and sparse ones.

None builds the expanded design, which would have a block of columns for each task.
"""

from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jax.tree_util import Partial

from jaxtl._src.base import blocks
from jaxtl._src.base.chunks import group_rows
from jaxtl._src.base.design import Design, conditioner
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.multitask.couplings import Coupling
from jaxtl._src.running.versions import uses_lapack
from jaxtl._src.solvers.linear import scaled_cholesky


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
    """Rows as they are, for a Hessian that is inverted in the dual, by one ``(n, n)`` matrix.

    Attributes:
        design: Shape ``(n, p)``.
        members: One-hot tasks, shape ``(n, tasks)``.
        features: The design and then any agreement rows, less the last column.
        kernel: Their inner products.
    """

    design: jax.Array
    members: jax.Array
    features: jax.Array
    kernel: jax.Array

    @classmethod
    def create(cls, design: jax.Array, task: jax.Array, num_tasks: int, extra: jax.Array) -> Self:
        """The last column is kept out of the kernel, since an intercept has its own penalty."""
        features = jax.lax.stop_gradient(jnp.concatenate([design, extra]))
        kernel = features[:, :-1] @ features[:, :-1].T
        return cls(design, jax.nn.one_hot(task, num_tasks), features, kernel)

    def arrange(self, values: jax.Array) -> jax.Array:
        """Puts values for the rows, on the last axis, in the order of ``outputs``."""
        return values

    def outputs(self, params: jax.Array) -> jax.Array:
        """Each row's outputs under its task's parameters, shape ``(outputs, rows)``."""
        return jnp.einsum("kmn,nm->kn", params @ self.design.T, self.members)

    def task_sums(self, values: jax.Array, num_tasks: int) -> jax.Array:
        """Sums arranged values over each task's rows."""
        return values @ self.members

    def invert(
        self, weights: jax.Array, ridge: jax.Array, coupling: Coupling, num_tasks: int
    ) -> Partial:
        """Approximately inverts the Hessian of one output, by the Woodbury identity."""
        values, vectors = coupling.spectrum(num_tasks)
        loadings = jnp.sqrt(weights)[:, None] * self.members
        if coupling.agreement is not None:
            contrast = jnp.sqrt(coupling.agreement.weights)[:, None] * jnp.array([1.0, -1.0])
            loadings = jnp.vstack([loadings, contrast])
        loadings, last = loadings @ vectors, self.features[:, -1]
        penalty = ridge + values[:, None] * coupling.strength
        same_task = loadings @ loadings.T
        sizes = (
            jnp.linalg.norm(same_task * self.kernel),
            jnp.linalg.norm(same_task * last * last[:, None]),
        )
        variance = 1 / _invertible(penalty, *sizes)
        first, second = ((loadings * variance[:, j]) @ loadings.T for j in (0, -1))
        matrix = first * self.kernel + second * last * last[:, None] + jnp.eye(len(last))
        factor = uses_lapack(lambda a: scaled_cholesky(a, 0.0))(matrix)
        return Partial(_woodbury, self.features, loadings, vectors, variance, *factor)


class SparseDesign(NamedTuple):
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
        tie, squares = coupling.strength, (self.members.T * weights) @ self.design**2
        if coupling.agreement is not None:
            tie += 2 * coupling.agreement.weights @ coupling.agreement.design**2
        own = conditioner(squares, ridge, jnp.sum(weights > 0))
        return Partial(_toward_mean, own, tie)


def _toward_mean(own: jax.Array, tie: jax.Array, v: jax.Array) -> jax.Array:
    inverse = divide_or_zero(1.0, own + tie)
    mean = divide_or_zero(jnp.sum(inverse * v, axis=0), jnp.sum(inverse * own, axis=0))
    return inverse * (v + tie * mean)


TaskDesign: TypeAlias = TallDesign | WideDesign | SparseDesign


def _invertible(penalty: jax.Array, size: jax.Array, last_size: jax.Array) -> jax.Array:
    """Raises a penalty that is so weak beside the data that Woodbury's subtraction would fail.

    Scaling it first keeps its shape, which decides what the rows leave open.
    """
    sizes = jnp.full(penalty.shape[1], size).at[-1].set(last_size)
    sizes = jnp.where(sizes == 0, 1, sizes)
    weak, weakest = 10_000 * epsilon(), 100 * epsilon()
    # With no ridge, the common direction gets the floor, which must stay far below the rest.
    wanted = size * jnp.where(penalty[:, 0].all(), weak, 1)
    penalty = penalty * jnp.maximum(1, divide_or_zero(wanted, penalty[:, 0].max()))
    return jnp.maximum(penalty, sizes * jnp.where(penalty.any(), weakest, weak))


def _woodbury(
    features: jax.Array,
    loadings: jax.Array,
    vectors: jax.Array,
    variance: jax.Array,
    lower: jax.Array,
    scale: jax.Array,
    v: jax.Array,
) -> jax.Array:
    prior = variance * (vectors.T @ v)
    outputs = jnp.einsum("mn,nm->n", prior @ features.T, loadings)
    dual = uses_lapack(lambda a, b: cho_solve((a, True), b))(lower, outputs / scale) / scale
    return vectors @ (prior - variance * ((loadings.T * dual) @ features))
