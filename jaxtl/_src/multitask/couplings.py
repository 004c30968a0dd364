"""The penalties that tie tasks together, and how to invert their Hessians beside the data's.

Parameters have shape ``(outputs, tasks, p)``. The data's Hessian is one ``(p, p)`` block a task.
"""

from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxtl._src.base import blocks
from jaxtl._src.base.floats import divide_or_zero, epsilon
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.objectives.penalties import variation
from jaxtl._src.solvers.fixed_point import iterate
from jaxtl._src.solvers.linear import eigh, jittered_whitening, solve_blocks, whitening

_MARGIN = 200  # Rounding units, which keep the Schur complement positive definite.


class Agreement(NamedTuple):
    """``Σ_rows weights |f_0 - f_1|²`` between two tasks. A row's weight may be zero."""

    design: Any
    weights: jax.Array


class _Factors(NamedTuple):
    roots: jax.Array
    schur_root: jax.Array
    jitter: jax.Array


class MeanCoupling(NamedTuple):
    """``Σ_m Σ_j strength_j (w_mj - mean_j)²``, plus any agreement term."""

    strength: jax.Array
    agreement: Agreement | None = None

    def penalty(self, params: jax.Array) -> jax.Array:
        """The value of the penalty."""
        # Differences from one task are exact, which a strong coupling needs.
        offsets = params - params[:, :1]
        value = jnp.sum((offsets - offsets.mean(axis=1, keepdims=True)) ** 2 @ self.strength)
        if self.agreement is None:
            return value
        return value + jnp.sum(
            (offsets[:, 1] @ self.agreement.design.T) ** 2 @ self.agreement.weights
        )

    def groups(self, num_tasks: int) -> jax.Array:
        """An id that the tasks which are tied together have in common."""
        tied = self.strength.any() | (self.agreement is not None and self.agreement.weights.any())
        return jnp.where(tied, 0, jnp.arange(num_tasks, dtype=jnp.int32))

    def grip(self) -> jax.Array:
        """Roughly the penalty on a parameter when the other tasks stay still, shape ``(1, p)``."""
        return self.strength[None]

    def invert(self, grams: jax.Array) -> Partial:
        """Block elimination: one factorisation a task, and one for their mean."""
        tie = jnp.diag(self.strength)
        if self.agreement is not None:
            tie += 2 * blocks.gram(*self.agreement)
        margin = _MARGIN * epsilon() * jnp.diag(tie)

        def factor(state: _Factors) -> tuple[_Factors, jax.Array]:
            roots = jax.vmap(jittered_whitening, (0, None))(grams + tie, state.jitter)
            moved = roots * self.strength if self.agreement is None else roots @ tie
            moved = moved.reshape(-1, len(tie))
            schur_root = whitening(len(grams) * (tie + jnp.diag(margin)) - moved.T @ moved)
            return _Factors(roots, schur_root, 16 * state.jitter), jnp.isnan(schur_root).sum(
                dtype=float
            )

        # Jitter acts as a ridge, and the true one is faint, so take the least that works.
        # With no tie at all, more of it keeps rounding error out of what the rows leave open.
        jitter = jnp.where(tie.any(), 2, 512).astype(float) * epsilon()
        start = _Factors(jnp.zeros_like(grams), tie, jitter)
        (roots, schur_root, _), _ = iterate(factor, start, tol=0.0, max_steps=4)
        # Where the tie dwarfs the data, that difference loses the data, and the tasks move as one.
        pooled = grams.sum(axis=0)
        rigid = len(grams) * margin > jnp.diag(pooled) / 10
        pooled_root = whitening(jnp.where(rigid & rigid[:, None], pooled, 0)) * rigid.astype(float)
        return Partial(_eliminate, roots, tie, schur_root, pooled_root)


class GraphCoupling(NamedTuple):
    """``lam * Σ_mm' similarity_mm' |w_m - w_m'|²``."""

    graph: Graph
    lam: jax.Array
    values: jax.Array
    vectors: jax.Array
    agreement: None = None

    @classmethod
    def create(cls, graph: Graph, lam: jax.Array) -> Self:
        """Factors the Laplacian, once for every ``lam``."""
        laplacian = jnp.diag(graph._degrees()[:, 0]) - graph._off_diagonal()
        return cls(graph, lam, *_spectrum(jax.lax.stop_gradient(laplacian), graph._components()))

    @property
    def strength(self) -> jax.Array:
        """What multiplies the Laplacian."""
        return 2 * self.lam

    def penalty(self, params: jax.Array) -> jax.Array:
        """The value of the penalty."""
        return self.lam * variation(params.swapaxes(0, 1), self.graph)

    def groups(self, num_tasks: int) -> jax.Array:
        """An id that the tasks which are tied together have in common."""
        return jnp.where(self.lam > 0, self.graph._components(), jnp.arange(num_tasks, dtype="i4"))

    def grip(self) -> jax.Array:
        """The penalty on a parameter when the other tasks stay still, shape ``(tasks, 1)``."""
        return self.strength * self.graph._degrees()

    def invert(self, grams: jax.Array) -> Partial:
        """Inverts the diagonal blocks in two bases: the tasks, and the Laplacian's eigenvectors.

        The first suits a weak coupling and the second a strong one. Their sum serves both.
        """
        tie = self.strength * jnp.eye(grams.shape[-1])
        by_task = grams + self.graph._degrees()[..., None] * tie
        by_mode = jnp.tensordot(self.vectors**2, grams, (0, 0)) + self.values[:, None, None] * tie
        roots = jax.vmap(whitening)(jnp.concatenate([by_task, by_mode]))
        return Partial(_in_two_bases, roots, jnp.where(self.lam > 0, self.vectors, 0))


Coupling: TypeAlias = MeanCoupling | GraphCoupling


def _spectrum(laplacian: jax.Array, components: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Makes the null vectors exact, since a strong coupling would magnify any error in them."""
    members = jax.nn.one_hot(components, len(components))
    sizes = members.sum(axis=0)
    null = divide_or_zero(members, jnp.sqrt(sizes))[:, jnp.argsort(sizes)]
    beyond = 4 * jnp.where(laplacian.any(), laplacian.max(), 1)  # Sorts them last.
    values, vectors = eigh(laplacian + beyond * null @ null.T)
    is_null = null.any(axis=0)
    values = jnp.where(is_null, 0, jnp.maximum(values, epsilon() * beyond))
    return values, jnp.where(is_null, null, vectors)


def _eliminate(
    roots: jax.Array, tie: jax.Array, schur_root: jax.Array, pooled_root: jax.Array, v: jax.Array
) -> jax.Array:
    mean = (schur_root @ (tie @ solve_blocks(roots, v).sum(axis=0))) @ schur_root
    return solve_blocks(roots, v + tie @ mean) + (pooled_root @ v.sum(axis=0)) @ pooled_root


def _in_two_bases(roots: jax.Array, vectors: jax.Array, v: jax.Array) -> jax.Array:
    by_task, by_mode = jnp.split(solve_blocks(roots, jnp.concatenate([v, vectors.T @ v])), 2)
    return by_task + vectors @ by_mode
