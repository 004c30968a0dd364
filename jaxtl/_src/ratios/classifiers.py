"""Fits and scores one kind of classifier of target against source, for the default ratio."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxtl._src.base import blocks, rows
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Info
from jaxtl._src.base.rows import Sample
from jaxtl._src.models.logistic_problem import LogisticProblem
from jaxtl._src.objectives.losses import bernoulli_nll
from jaxtl._src.ratios.candidates import Basis
from jaxtl._src.ratios.logistic import domain_problem
from jaxtl._src.running.branches import any_in_batch, select
from jaxtl._src.running.cores import core
from jaxtl._src.solvers import newton
from jaxtl._src.solvers.implicit import Operator
from jaxtl._src.solvers.linear import whitening

T = TypeVar("T")

_TURNED = 4.0  # Nats above its least loss, at which a path is given up.
_FLAT = 0.02  # A change in nats at which a path that has found a shift is finished.


class Candidate(NamedTuple):
    """A fit, with its held-out loss less the constant model's; infinite if it did not converge."""

    loss: jax.Array
    strength: jax.Array
    params: jax.Array
    info: Info


class _Walk(NamedTuple):
    params: jax.Array
    place: jax.Array
    steps: jax.Array
    last_loss: jax.Array
    best: Candidate


@core
def sample_problem(
    basis: Basis, kind: jax.Array, source: Sample, target: Sample, *, narrow: bool = False
) -> LogisticProblem:
    """One kind's problem, at a unit penalty. A ``narrow`` kind is a polynomial one."""
    return domain_problem(source, target, lambda x: basis.features(x, kind, narrow))


@core
def best_on_path(
    problem: LogisticProblem,
    groups: jax.Array | None,
    strengths: jax.Array,
    tol: jax.Array,
    *,
    max_steps: int,
) -> Candidate:
    """Walks from the strongest penalty toward the weakest, until the held-out loss turns.

    It is one loop of Newton steps, and the factor behind a fit's last step also gives its loss.
    """
    problem, strengths, tol = jax.lax.stop_gradient((problem.narrowed()[0], strengths, tol))
    never, zero = jnp.array(jnp.inf, float), jnp.int32(0)

    def advance(walk: _Walk) -> _Walk:
        fitted = problem._replace(penalty=strengths[walk.place] * problem.penalty)
        value, gradient, hessian = fitted.derivatives(walk.params)
        root = whitening(hessian)
        step = -gradient @ root.T @ root
        length = newton.backtrack(fitted, walk.params, step, value, jnp.vdot(gradient, step))
        params, residual = walk.params + length * step, fitted.step_size(walk.params, step)
        info = Info(converged=residual <= tol, num_steps=walk.steps + 1, residual=residual)
        loss = jax.lax.cond(
            any_in_batch(info.converged),
            lambda: jnp.where(
                info.converged, held_out_loss(fitted, walk.params, step, root, groups), never
            ),
            lambda: never,
        )
        found = Candidate(loss, strengths[walk.place], params, info)
        best = select((loss < walk.best.loss) | jnp.isinf(walk.best.loss), found, walk.best)
        flat = (jnp.abs(loss - walk.last_loss) < _FLAT) & (loss < -_TURNED)
        finished = info.converged & (flat | (loss > best.loss + _TURNED))
        following = jnp.where(finished, len(strengths), walk.place + 1)
        ended = ~(residual > tol) | (info.num_steps >= max_steps)
        progress = (following, zero, loss), (walk.place, info.num_steps, walk.last_loss)
        return _Walk(params, *select(ended, *progress), best)

    info = Info(converged=jnp.array(False), num_steps=zero, residual=never)
    start = _Walk(problem.start, zero, zero, never, Candidate(never, never, problem.start, info))
    return jax.lax.while_loop(lambda walk: walk.place < len(strengths), advance, start).best


def held_out_loss(
    problem: LogisticProblem,
    params: jax.Array,
    step: jax.Array,
    root: jax.Array,
    groups: jax.Array | None = None,
) -> jax.Array:
    """The summed loss of each row, or group, under a fit without it: a Newton step from ``params``.

    Unlike a held-out split, this needs no refit, wastes no rows and has no randomness. The
    constant model's training loss is subtracted row by row, so that a nat shows in a large sum.
    ``step`` is the one with every row, and ``root`` the Hessian's whitening. Both must be those
    at ``params``: where the domains are separable, a slight mismatch would ruin the leverages.
    """
    (curvature,), (logits,), y = problem.curvatures(params), problem.logits(params), problem.ids
    white, slope = (
        problem.design @ root.T,
        problem.weights * (1 - 2 * y) * jax.nn.sigmoid((1 - 2 * y) * logits),
    )
    (change,) = problem.outputs(step)
    logits, slope = logits + change, slope + curvature * change

    def excess(move: jax.Array, leverage: jax.Array) -> jax.Array:
        held_out = logits + move / jnp.maximum(1 - leverage, 1e-3)
        return problem.weights * (
            bernoulli_nll(held_out, y) - bernoulli_nll(problem.start[0, -1], y)
        )

    if groups is None:
        variance = jnp.sum(white**2, axis=1)
        return excess(slope * variance, curvature * variance).sum()

    def over_group(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, groups, len(groups))

    # A group's leverage is taken along its own pull, which is exact for one row or for copies.
    pulls = over_group(slope[:, None] * white)
    move = jnp.vecdot(white, pulls[groups])
    losses = excess(
        move, divide_or_zero(over_group(curvature * move**2), jnp.vecdot(pulls, pulls))[groups]
    )
    # Losses that move together within a group are worth fewer nats of evidence.
    sums = over_group(losses)
    return losses.sum() / jnp.maximum(divide_or_zero(sums @ sums, losses @ losses), 1)


class AllRows(NamedTuple):
    """One candidate's problem, whose features are computed a block of rows at a time.

    Attributes:
        basis: The features.
        kind: Which of them.
        columns: The rows, their domains and their weights.
        sample: The same problem on a subsample, which supplies the penalty and measures steps.
    """

    basis: Basis
    kind: jax.Array
    columns: tuple[jax.Array, ...]
    sample: LogisticProblem

    @classmethod
    def create(
        cls,
        basis: Basis,
        kind: jax.Array,
        source: Sample,
        target: Sample,
        sample: LogisticProblem,
        strength: jax.Array,
    ) -> Self:
        """The problem at a penalty, given the subsample's at a unit one."""
        both = rows.pool(source, target)
        ids = (jnp.arange(len(both.rows)) >= len(source.rows)).astype(float)
        start = sample.start.at[0, -1].set(jnp.log(target.total / source.total))
        columns = both.rows, ids, rows.row_counts(ids, both.counts)
        return cls(
            basis, kind, columns, sample._replace(start=start, penalty=strength * sample.penalty)
        )

    def total(self, fn: Callable[[LogisticProblem], T]) -> T:
        """Sums ``fn`` over each block's problem. The blocks share the penalty equally."""
        narrow = self.sample.design.shape[1] <= self.basis.width

        def over(count: int) -> T:
            parts = [blocks.split(v, count) for v in self.columns]
            problem = self.sample._replace(penalty=self.sample.penalty / len(parts[0]))

            def term(x: jax.Array, ids: jax.Array, weights: jax.Array) -> T:
                design = rows.with_ones(self.basis.features(x, self.kind, narrow))
                return fn(problem._replace(design=design, ids=ids, weights=weights))

            return blocks.sum_over(term, *parts)

        return blocks.sized(over, self.basis.block, len(self.columns[0]))

    def objective(self, params: jax.Array) -> jax.Array:
        """The summed loss plus the penalty."""
        return self.total(lambda block: block.objective(params))

    def derivatives(self, params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The objective, its gradient and its Hessian, from one pass over the rows."""
        return self.total(lambda block: block.derivatives(params))

    def preconditioner(self, params: jax.Array) -> tuple[Operator, jax.Array]:
        """Inverts the Hessian."""
        return newton.factored(self, params)

    def step_size(self, params: jax.Array, step: jax.Array) -> jax.Array:
        """The relative change in the subsample's logits."""
        return self.sample.step_size(params, step)


@core
def on_all_rows(
    basis: Basis,
    kind: jax.Array,
    domains: tuple[Sample, Sample],
    sample: LogisticProblem,
    best: Candidate,
    tol: jax.Array,
    *,
    max_steps: int,
) -> Candidate:
    """Refits and scores a subsample's best on all the rows."""
    basis, domains, sample, best = jax.lax.stop_gradient((basis, domains, sample, best))
    source, target = domains
    grouped = source.groups is not None or target.groups is not None
    # More rows of the same groups say little more, so the subsample's verdict stands.
    growth = (source.total + target.total) / sample.weights.sum() if grouped else 1
    whole = AllRows.create(basis, kind, source, target, sample, growth * best.strength)
    start = best.params - sample.start + whole.sample.start
    params, info = newton.minimize(whole, start, tol, max_steps, direction=newton.direct)
    root, loss = whitening(whole.derivatives(params)[2]), best.loss
    if not grouped:
        loss = whole.total(lambda block: held_out_loss(block, params, 0 * params, root))
    return Candidate(jnp.where(info.converged, loss, jnp.inf), growth * best.strength, params, info)
