"""The classifiers of target against source that the default ratio chooses among."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows, scaling
from jaxtl._src.base.results import Result
from jaxtl._src.geometry import kernels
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
_MOST_COLUMNS = 3


class Basis(Result, tag="jaxtl/ratio-basis"):
    """Four kinds of feature on standardised rows.

    They are linear, quadratic, kernel features of whole rows, and kernel features of the few
    columns that differ most between the domains.
    """

    mean: jax.Array
    scale: jax.Array
    kernels: KernelFeatures  # A batch of those two.

    @classmethod
    def create(cls, x: jax.Array, num_source: int, mask: jax.Array | None, key: jax.Array) -> Self:
        """The basis for the stacked rows, source first."""
        mean, scale = scaling.mean_and_scale(x, mask)
        z = (x - mean) / scale
        whole = kernels.median_distance(z, mask, size=_BANDWIDTH_ROWS) / 2
        chosen = _shifted_columns(jax.lax.stop_gradient(z), *domain_labels(x, num_source, mask))
        # About half the median distance between normal rows with that many columns.
        narrow = jnp.where(chosen, jnp.sqrt(jnp.sum(chosen, dtype=float) / 2 - 0.27), jnp.inf)
        centers = min(_CENTERS, _CENTERS_PER_FEATURE * x.shape[1])
        fit = jax.vmap(lambda width: kernel_features(z, mask, width, key, num_features=centers))
        return cls(mean=mean, scale=scale, kernels=fit(jnp.stack([whole + 0 * mean, narrow])))

    def features(self, x: jax.Array, kind: jax.Array) -> jax.Array:
        """One kind of feature, padded so that one compiled solver fits all."""
        kernel = jax.tree.map(lambda leaf: leaf[jnp.maximum(kind - 2, 0)], self.kernels)
        width = max(2 * x.shape[1] + 1, len(kernel._centers))
        kinds = (lambda z: z), _quadratic, kernel._features

        def padded(fn: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
            return jnp.pad(f := fn(z), ((0, 0), (0, width - f.shape[1])))

        branches = [functools.partial(padded, fn) for fn in kinds]
        return jax.lax.switch(jnp.minimum(kind, 2), branches, (x - self.mean) / self.scale)

    def logits(self, x: jax.Array, kind: jax.Array, coef: jax.Array) -> jax.Array:
        """``features @ coef``, a block of rows at a time."""
        block = jax.checkpoint(lambda x: self.features(x, kind) @ coef)
        return rows.map_blocks(block, _BLOCK_ROWS, x)


def _quadratic(z: jax.Array) -> jax.Array:
    squares = (z**2 - 1) / 2**0.5
    # With the sum, a change of spread that all features share costs one coefficient rather than d.
    return jnp.column_stack([z, squares, squares.sum(axis=1)])


def _shifted_columns(z: jax.Array, is_target: jax.Array, keep: jax.Array) -> jax.Array:
    """Marks up to three columns whose distribution, alone or in a pair, differs between domains.

    The evidence is a z-score for the gap in the mean of a wave in one column, or of a product of
    two. Leave-one-out cannot see that the columns were picked on the same rows, so a score must
    pass what chance would reach among so many, about once in a hundred times.
    """
    n, m, d = keep @ (1 - is_target), keep @ is_target, z.shape[1]
    frequencies, phases = jnp.array([[1, 1, 2, 2, 3, 3], [0, math.pi / 2] * 3])

    def sums(z: jax.Array, is_target: jax.Array, keep: jax.Array) -> jax.Array:
        signed, shares = keep * (is_target / m - (1 - is_target) / n), keep / (n + m)
        waves = jnp.sin(z[:, :, None] * frequencies + phases)
        t = jnp.tanh(z)
        terms = (signed, waves, t), (shares, waves, t), (shares, waves**2, t**2)
        return jnp.stack([jnp.hstack([jnp.tensordot(w, a, 1), b.T * w @ b]) for w, a, b in terms])

    blocks = (rows.split_rows(v, _BLOCK_ROWS) for v in (z, is_target, keep))
    gap, mean, square = rows.sum_blocks(sums, *blocks)
    scores = jnp.max(gap**2 / (jnp.maximum(square - mean**2, 1e-4) * (1 / n + 1 / m)), axis=1)
    chance = 2 * math.log(20 * (6 * d + d**2 / 2))
    best, columns = jax.lax.top_k(scores, min(d, _MOST_COLUMNS))
    return jnp.zeros(d, bool).at[columns].set(best > chance)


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
