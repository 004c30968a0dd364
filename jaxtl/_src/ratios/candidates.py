"""The classifiers of target against source that the default ratio chooses among."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.core import kernels, rows, scaling
from jaxtl._src.models.kernel_features import KernelFeatures, kernel_features
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.objectives.losses import bernoulli_nll
from jaxtl._src.ratios.logistic import domain_labels
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import whitening

T = TypeVar("T")

_CENTERS = 64
_CENTERS_PER_FEATURE = 24
_BANDWIDTH_ROWS = 256
_BLOCK_ROWS = 4096


class Basis(NamedTuple):
    """Three kinds of feature on standardised rows: linear, quadratic and kernel."""

    mean: jax.Array
    scale: jax.Array
    kernel: KernelFeatures

    @classmethod
    def create(cls, x: jax.Array, mask: jax.Array | None, key: jax.Array) -> Self:
        """The basis for the stacked rows of both domains."""
        mean, scale = scaling.mean_and_scale(x, mask)
        z = (x - mean) / scale
        bandwidth = kernels.median_distance(z, mask, size=_BANDWIDTH_ROWS) / 2
        centers = min(_CENTERS, _CENTERS_PER_FEATURE * x.shape[1])
        return cls(mean, scale, kernel_features(z, mask, bandwidth, key, num_features=centers))

    def features(self, x: jax.Array, kind: jax.Array) -> jax.Array:
        """One kind of feature, padded so that one compiled solver fits all."""
        width = max(2 * x.shape[1] + 1, len(self.kernel._centers))
        kinds = (lambda z: z), _quadratic, self.kernel._features

        def padded(fn: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
            return jnp.pad(f := fn(z), ((0, 0), (0, width - f.shape[1])))

        branches = [functools.partial(padded, fn) for fn in kinds]
        return jax.lax.switch(kind, branches, (x - self.mean) / self.scale)

    def logits(self, x: jax.Array, kind: jax.Array, coef: jax.Array) -> jax.Array:
        """``features @ coef``, a block of rows at a time."""
        block = jax.checkpoint(lambda x: self.features(x, kind) @ coef)
        return rows.map_blocks(block, _BLOCK_ROWS, x)


def _quadratic(z: jax.Array) -> jax.Array:
    squares = (z**2 - 1) / 2**0.5
    # With the sum, a change of spread that all features share costs one coefficient rather than d.
    return jnp.column_stack([z, squares, squares.sum(axis=1)])


class AllRows(NamedTuple):
    """One candidate's problem, whose features are computed a block of rows at a time.

    Attributes:
        basis: The features.
        kind: Which of them.
        blocks: The rows, their domains and their weights, split into blocks.
        sample: The same problem on a subsample, which supplies the penalty and measures steps.
    """

    basis: Basis
    kind: jax.Array
    blocks: tuple[jax.Array, ...]
    sample: LogisticProblem

    @classmethod
    def create(
        cls,
        basis: Basis,
        kind: jax.Array,
        x: jax.Array,
        num_source: int,
        mask: jax.Array | None,
        sample: LogisticProblem,
    ) -> Self:
        """The problem for the stacked rows, source first."""
        ids, keep = domain_labels(x, num_source, mask)
        log_sizes = jnp.log((len(x) - num_source) / keep[:num_source].sum())
        sample = sample._replace(start=sample.start.at[0, -1].set(log_sizes))
        blocks = tuple(rows.split_rows(v, _BLOCK_ROWS) for v in (x, ids, keep))
        return cls(basis, kind, blocks, sample)

    def total(self, fn: Callable[[LogisticProblem], T]) -> T:
        """Sums ``fn`` over each block's problem. The blocks share the penalty equally."""

        def term(x: jax.Array, ids: jax.Array, weights: jax.Array) -> T:
            design = rows.with_ones(self.basis.features(x, self.kind))
            penalty = self.sample.penalty / len(self.blocks[0])
            return fn(
                self.sample._replace(design=design, ids=ids, weights=weights, penalty=penalty)
            )

        return rows.sum_blocks(term, *self.blocks)

    def objective(self, params: jax.Array) -> jax.Array:
        """The summed loss plus the penalty."""
        return self.total(lambda block: block.objective(params))

    def derivatives(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The objective, its gradient and its Hessian, from one pass over the rows."""
        return self.total(lambda block: block.derivatives(params))

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts the Hessian."""
        hessian = self.derivatives(params)[2]
        root = whitening(hessian)
        return lambda v: v @ root.T @ root, jnp.diag(hessian)[None]

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The relative change in the subsample's logits."""
        return self.sample.step_size(params, step)


def leave_one_out(problem: LogisticProblem | AllRows, params: jax.Array) -> jax.Array:
    """The summed loss of each row under a fit without it, taken as one Newton step from ``params``.

    Unlike a held-out split, this needs no refit, wastes no rows and has no randomness. The
    constant model's training loss is subtracted row by row, so that a nat shows in a large sum.
    """
    root = whitening(problem.derivatives(params)[2])

    def loss(block: LogisticProblem) -> jax.Array:
        (curvature,), y = block.curvatures(params), block.ids
        variance = jnp.sum((block.design @ root.T) ** 2, axis=1)
        (logits,) = params @ block.design.T
        slope = jax.nn.sigmoid(logits) - y
        held_out = logits + slope * variance / jnp.maximum(1 - curvature * variance, 1e-3)
        return block.weights @ (bernoulli_nll(held_out, y) - bernoulli_nll(block.start[0, -1], y))

    return problem.total(loss) if isinstance(problem, AllRows) else loss(problem)
