"""Logistic regression of target against source, in blocks of rows, and its held-out loss."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxtl._src.base import blocks
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Info
from jaxtl._src.base.rows import Sample, with_ones
from jaxtl._src.base.sparse import stacked
from jaxtl._src.objectives.losses import softplus
from jaxtl._src.running.branches import select
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.fixed_point import Pair
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import as_diagonal, whitening

T = TypeVar("T")
_BLOCK_ROWS = 2048
_TURNED = 4.0  # Nats above its least loss, at which a path is given up.
_FLAT = 0.02  # A change in nats at which a path that has found a shift is finished.


class Part(NamedTuple):
    """Some rows; for each a sign, which is 1 in the source and -1 in the target; their counts."""

    rows: jax.Array
    signs: jax.Array
    counts: jax.Array

    @classmethod
    def pair(cls, source: Sample, target: Sample) -> tuple[Self, Self]:
        """One for each domain."""
        ones = jnp.ones(len(source.rows)), jnp.full(len(target.rows), -1, float)
        return cls(source.rows, ones[0], source.counts), cls(target.rows, ones[1], target.counts)

    @classmethod
    def pooled(cls, source: Sample, target: Sample) -> Self:
        """Both domains as one."""
        return cls(*map(stacked, zip(*cls.pair(source, target), strict=True)))


class DomainClassifier(NamedTuple):
    """The summed log loss, plus ``strength`` times the squared slopes. The intercept comes last.

    Attributes:
        parts: The rows.
        features: Maps a block of them to their features. ``None`` takes them as they are.
        strength: The penalty's.
        start: The best constant model.
    """

    parts: tuple[Part, ...]
    features: Partial | None
    strength: jax.Array
    start: jax.Array

    @classmethod
    def create(
        cls, parts: tuple[Part, ...], features: Partial | None, strength: Any, log_odds: jax.Array
    ) -> Self:
        """Sets it up, given the log of the target's total count over the source's."""
        rows = parts[0].rows
        width = (rows if features is None else jax.eval_shape(features, rows)).shape[1]
        return cls(
            parts, features, strength, jnp.pad(jax.lax.stop_gradient(log_odds)[None], (width, 0))
        )

    def design(self, x: jax.Array) -> jax.Array:
        """The features of some rows, and a column of ones."""
        return with_ones(x if self.features is None else self.features(x))

    def total(self, fn: Callable[[jax.Array, jax.Array, jax.Array], T]) -> T:
        """Sums ``fn(design, signs, counts)`` over blocks of the rows."""
        size = blocks.size(4 * len(self.start), max(_BLOCK_ROWS, 2 * len(self.start)))
        sums = (
            blocks.sum_rows(lambda x, *rest: fn(self.design(x), *rest), size, *part)
            for part in self.parts
        )
        return functools.reduce(partial(jax.tree.map, jnp.add), sums)

    @property
    def penalty(self) -> jax.Array:
        """The ridge on each parameter, which is zero on the intercept."""
        return self.strength * (np.arange(len(self.start))[::-1] > 0).astype(self.start.dtype)

    def objective(self, params: jax.Array) -> jax.Array:
        """The value to minimise."""
        return self.derivatives(params)[0]

    def derivatives(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The objective, its gradient and its Hessian, from one pass over the rows."""

        def block(z: jax.Array, signs: jax.Array, counts: jax.Array) -> tuple[jax.Array, ...]:
            margins = signs * (z @ params)
            slopes, curvatures = _slopes_and_curvatures(margins, signs, counts)
            return counts @ softplus(margins), slopes @ z, z.T * curvatures @ z

        (loss, gradient, hessian), penalty = self.total(block), self.penalty
        pull = penalty * params
        return loss + pull @ params, gradient + 2 * pull, hessian + as_diagonal(2 * penalty)

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts the Hessian, unless the features outnumber the rows."""
        if len(params) > sum(len(part.rows) for part in self.parts):
            return lambda v: v, jnp.ones_like(params)
        return newton.inverted(self.derivatives(params)[2])

    def step(self, params: jax.Array, _: jax.Array) -> newton.Step:
        """The Newton step. Its size is the change in the logits of the rows that are in doubt."""
        value, gradient, hessian = self.derivatives(params)
        root = whitening(hessian)
        whitened = root @ gradient
        size = jnp.sqrt(whitened @ whitened / hessian[-1, -1])
        return newton.Step(value, gradient, -whitened @ root, size, root)

    def descend(
        self, start: jax.Array, tol: jax.Array, max_steps: int
    ) -> tuple[newton.Descent, Info]:
        """Newton's method, with no gradient."""
        root = jnp.zeros((len(start), len(start)))
        return newton.descend(self, start, tol, max_steps, DomainClassifier.step, root=root)

    def held_out_loss(
        self, params: jax.Array, step: newton.Step, groups: jax.Array | None = None
    ) -> jax.Array:
        """The summed loss of each row, or group, under a fit without it: a Newton step from there.

        Unlike a held-out split, this needs no refit, wastes no rows and has no randomness. The
        constant model's training loss is subtracted row by row, so that a nat shows in a large sum.
        The step must be the one at ``params``: where the domains are separable, a slight mismatch
        would ruin the leverages. With groups, the rows must be one part.
        """

        def block(z: jax.Array, signs: jax.Array, counts: jax.Array) -> jax.Array:
            logits, change, white = z @ params, z @ step.move, z @ cast(jax.Array, step.root).T
            slopes, curvatures = _slopes_and_curvatures(signs * logits, signs, counts)
            slopes += curvatures * change
            if groups is None:
                variances = jnp.sum(white**2, axis=1)
                moves, leverages = slopes * variances, curvatures * variances
            else:  # A group's leverage is taken along its own pull, which is exact for copies.
                pulls = by_group(slopes[:, None] * white)
                moves = jnp.vecdot(white, pulls[groups])
                leverages = divide_or_zero(
                    by_group(curvatures * moves**2), jnp.vecdot(pulls, pulls)
                )[groups]
            held_out = logits + change + moves / jnp.maximum(1 - leverages, 1e-3)
            own, constant = softplus(
                signs * jnp.stack([held_out, jnp.full_like(signs, self.start[-1])])
            )
            losses = counts * (own - constant)
            if groups is None:
                return losses.sum()
            # Losses that move together within a group are worth fewer nats of evidence.
            sums = by_group(losses)
            return losses.sum() / jnp.maximum(divide_or_zero(sums @ sums, losses @ losses), 1)

        (x, *rest), by_group = self.parts[0], Sample(self.start, groups=groups).by_group
        return self.total(block) if groups is None else block(self.design(x), *rest)


def _slopes_and_curvatures(margins: jax.Array, signs: jax.Array, counts: jax.Array) -> Pair:
    """The first and second derivatives of each row's loss in its logit."""
    wrong = counts * jax.nn.sigmoid(margins)
    return signs * wrong, wrong * jax.nn.sigmoid(-margins)


class Candidate(NamedTuple):
    """A fit, with its held-out loss less the constant model's; infinite if it did not converge."""

    loss: jax.Array
    strength: jax.Array
    params: jax.Array
    info: Info


def best_on_path(
    problem: DomainClassifier,
    wanted: jax.Array,
    strengths: jax.Array,
    groups: jax.Array | None,
    tol: jax.Array,
    max_steps: int,
) -> Candidate:
    """Walks from the strongest penalty toward the weakest, until the held-out loss turns."""

    def advance(walk: tuple[jax.Array, jax.Array, jax.Array, Candidate]) -> Any:
        place, start, last_loss, best = walk
        fitted = problem._replace(strength=strengths[place])
        end, info = fitted.descend(start, tol, max_steps)
        loss = jnp.where(info.converged, fitted.held_out_loss(end.point, end.step, groups), jnp.inf)
        found = Candidate(loss, fitted.strength, end.params(tol), info)
        best = select((loss < best.loss) | (best.loss == jnp.inf), found, best)
        flat = (jnp.abs(loss - last_loss) < _FLAT) & (loss < -_TURNED)
        finished = info.converged & (flat | (loss > best.loss + _TURNED))
        return jnp.where(finished, len(strengths), place + 1), found.params, loss, best

    start = problem.start
    never, zero = np.array(np.inf, start.dtype), np.int32(0)
    info = Info(converged=np.False_, num_steps=zero, residual=never)  # type: ignore[arg-type]
    first = zero, start, never, Candidate(never, never, start, info)  # type: ignore[arg-type]
    return jax.lax.while_loop(lambda walk: wanted & (walk[0] < len(strengths)), advance, first)[3]  # type: ignore[arg-type]
