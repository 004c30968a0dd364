"""The linear system behind label propagation and Poisson learning.

With ``J`` marking the anchored nodes, the rows are ``f + 2 lam L f = c`` at those nodes and
``L f = c`` at the others, so ``lam = 0`` clamps. Scaling the anchored unknowns by ``sqrt(2 lam)``
gives the symmetric ``J + S L S``, which conjugate gradient can solve at any ``lam``.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtl._src.base.floats import divide_or_zero, one_if_zero
from jaxtl._src.base.results import Info
from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.solvers.conjugate_gradient import conjugate_gradient
from jaxtl._src.solvers.fixed_point import Pair, iterate
from jaxtl._src.solvers.implicit import differentiable_root

MAX_STEPS = 20_000
_ROUNDS = 4  # Rounding can stall conjugate gradient; each round restarts from the true residual.
_STEPS_A_NODE = 50
FIX = "raise max_steps, or strengthen the edges where the graph is nearly disconnected"


class _System(NamedTuple):
    """Holds no gradient. Per-node fields have shape ``(n, 1)``."""

    graph: Graph
    anchored: jax.Array
    reached: jax.Array
    scale: jax.Array
    diagonal: jax.Array
    tol: jax.Array
    max_steps: int

    def solve(self, c: jax.Array) -> tuple[jax.Array, Info]:
        """Starts from each anchored row's own solution, which suits small and large ``lam``."""
        start = self.start(c)
        g, info = self.solve_symmetric(
            jnp.where(self.anchored, 0, c) + self.scale * self.graph._adjacency(start)
        )
        return start + self.scale * g, info

    def solve_transposed(self, c: jax.Array) -> tuple[jax.Array, Info]:
        """The steps of ``solve``, transposed."""
        h, info = self.solve_symmetric(self.scale * c)
        return jnp.where(
            self.anchored, self.start(c + self.graph._adjacency(self.scale * h)), h
        ), info

    def start(self, c: jax.Array) -> jax.Array:
        return divide_or_zero(c, jnp.where(self.anchored, self.diagonal, 0))

    def solve_symmetric(self, b: jax.Array) -> tuple[jax.Array, Info]:
        """Solves ``(J + S L S) g = b``.

        A cluster that hangs by weak edges can be far from solved while its residual is tiny. So a
        probe column rides along, in which every anchor is 1 and so must every node be.
        """
        inverse = divide_or_zero(1.0, jnp.where(self.reached, self.diagonal, 0))
        probe = self.start(jnp.ones_like(inverse))
        probe_b = self.scale * self.graph._adjacency(probe)
        size = divide_or_zero(jnp.abs(inverse * b).max(axis=0), jnp.max(inverse * probe_b))
        size = one_if_zero(size)
        b = jnp.column_stack([jnp.where(self.reached, b / size, 0), probe_b])

        def matvec(g: jax.Array) -> jax.Array:
            # The selection keeps the product out of a fused multiply-add, which would round it at
            # one end of an edge only: an error that a large lam magnifies.
            f = jnp.where(self.anchored, self.scale * g, g)
            return jnp.where(self.anchored, g, 0) + self.scale * self.graph._laplacian(f)

        def error(g: jax.Array, correction: jax.Array) -> jax.Array:
            missed = jnp.where(self.reached, probe + self.scale * g[:, -1:] - 1, 0)
            done, pending = (jnp.abs(self.scale * v).max(axis=0) for v in (g, correction))
            return jnp.maximum(jnp.abs(missed).max(), divide_or_zero(pending, done + pending).max())

        def refine(state: Pair) -> tuple[Pair, jax.Array]:
            g, steps = state
            change, info = conjugate_gradient(
                matvec,
                b - matvec(g),
                lambda r: inverse * r,
                tol=self.tol,
                max_steps=self.max_steps - steps,
                error=lambda change, correction: error(g + change, correction),
            )
            return (g + change, steps + info.num_steps), info.residual

        (g, steps), info = iterate(refine, (jnp.zeros_like(b), jnp.int32(0)), self.tol, _ROUNDS)
        # Exact arithmetic takes a step a node at most. Far beyond, a probe may pass by luck.
        credible = steps <= _STEPS_A_NODE * self.reached.sum(dtype=jnp.int32)
        return size * g[:, :-1], info._replace(num_steps=steps)._and(credible)


def solve(
    graph: Graph,
    c: jax.Array,
    anchored: jax.Array,
    reached: jax.Array,
    lam: jax.Array,
    tol: jax.Array,
    max_steps: int,
) -> tuple[jax.Array, Info]:
    """Solves for ``f``, shaped like ``c``, with implicit gradients in the graph, ``c`` and ``lam``.

    Nodes that no anchor reaches get zero. The residual estimates the largest relative error.
    """
    anchored, reached = anchored[:, None], reached[:, None]
    fixed, fixed_c, fixed_lam, tol = jax.lax.stop_gradient((graph, c, lam, tol))
    scale = jnp.where(anchored, jnp.sqrt(2 * fixed_lam), 1)
    diagonal = anchored.astype(float) + scale**2 * fixed._degrees()
    system = _System(fixed, anchored, reached, scale, diagonal, tol, max_steps)
    f, info = system.solve(fixed_c)
    valid = jnp.isfinite(diagonal).all() & jnp.isfinite(f).all() & anchored.any() & (tol > 0)

    f = differentiable_root(
        _equation,
        (graph, c, anchored, lam),
        f,
        lambda _, b, system: _or_nan(*system.solve(b)),
        system,
        lambda _, b, system: _or_nan(*system.solve_transposed(b)),
    )
    info = nan_unless(valid, info._and(valid))
    return nan_unless(valid, jnp.where(reached, f, 0)), info


def _equation(f: jax.Array, data: tuple[Graph, jax.Array, jax.Array, jax.Array]) -> jax.Array:
    graph, c, anchored, lam = data
    smoothing = graph._laplacian(f)
    return jnp.where(anchored, f + 2 * lam * smoothing, smoothing) - c


def _or_nan(solution: jax.Array, info: Info) -> jax.Array:
    return nan_unless(info.converged, solution)
