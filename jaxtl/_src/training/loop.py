"""The steps of a run, with its validations and its best point."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtl._src.base.tracing import all_finite
from jaxtl._src.running.branches import any_in_batch, rarely, select
from jaxtl._src.training.objective import Captured
from jaxtl._src.training.optimizers import OptState, starting_state, with_extra_args


class Point(NamedTuple):
    """What a step changes. ``state`` is a list of arrays."""

    params: Any
    state: list[jax.Array]
    opt_state: OptState
    fits_converged: jax.Array  # Every one inside the objective, so far.


class Given(NamedTuple):
    """The key, and the arrays that the objective and ``validate`` read."""

    key: jax.Array
    for_loss: list[jax.Array]
    for_validation: list[jax.Array]


class Run(NamedTuple):
    """How far it has got.

    Attributes:
        last: The latest point; after a failure, the last that was finite.
        ok: Whether every loss and parameter has been finite.
        residual: How much the last step changed the loss.
        best: With validation, the point with the least; until there is one, the last.
        least: That validation loss.
        waited: Validations since then.
    """

    last: Point
    ok: jax.Array
    residual: jax.Array
    best: Point | None
    least: jax.Array
    waited: jax.Array


class Loop(NamedTuple):
    """What is static in a run."""

    loss: Captured
    optimizer: Any
    validate: Captured | None
    every: int
    patience: int | None

    def begin(self, params: Any, state: list[jax.Array], opt_state: Any, *, given: Given) -> Run:
        """Before any step. The start is validated too, since no step may improve on it."""
        point = Point(
            params, state, starting_state(self.optimizer, params, opt_state), jnp.array(True)
        )
        best, least = None, jnp.array(jnp.inf, float)
        if self.validate is not None:
            best, least = point, jnp.fmin(least, self._validated(given, point))
        return Run(point, jnp.array(True), jnp.zeros(()), best, least, jnp.int32(0))

    def is_over(self, run: Run) -> jax.Array:
        """Whether it has failed, or run out of patience."""
        return ~run.ok if self.patience is None else ~run.ok | (run.waited >= self.patience)

    def advance(self, run: Run, given: Given, num_steps: int) -> tuple[Run, jax.Array, Any]:
        """Takes steps, and gives a row of the loss and aux for each, and any validation losses."""
        if self.validate is None:
            # Keeping the last finite point at every step can double a step's cost. So the steps
            # keep none, and if they fail, they are taken again with care.
            found = self._steps(run, given, num_steps)
            careful = functools.partial(self._careful_steps, run, given, num_steps)
            return *rarely(~found[0].ok, lambda: jax.lax.stop_gradient(careful()), found), None
        losses, validations = [], []
        for count, length in (num_steps // self.every, self.every), (1, num_steps % self.every):
            if count and length:
                period = functools.partial(self._period, given, length)
                run, found = jax.lax.scan(period, run, length=count)
                losses.append(jax.lax.collapse(found[0], 0, 2))
                validations.append(found[1])
        return run, jnp.concatenate(losses), jnp.concatenate(validations)

    def _period(self, given: Given, length: int, run: Run, _: None) -> tuple[Run, Any]:
        """Some steps and a validation, unless the run is over."""

        def go_on() -> tuple[Run, Any]:
            moved, losses = self._steps(run, given, length, measure_last=False)
            point = moved.last
            value = jnp.where(moved.ok, self._validated(given, point), jnp.nan)
            gain = value < run.least
            keep = gain | (moved.ok & (run.least == jnp.inf))
            moved = moved._replace(
                best=jax.lax.cond(
                    any_in_batch(keep), lambda: select(keep, point, run.best), lambda: run.best
                ),
                least=jnp.where(gain, value, run.least),
                waited=jnp.where(gain, 0, run.waited + 1),
            )
            return moved, (losses, value)

        def stay() -> tuple[Run, Any]:
            unknown = (
                jnp.full((length, self.loss.record.size), jnp.nan, self.loss.record.dtype),
                jnp.array(jnp.nan, float),
            )
            return run, unknown

        over = self.is_over(run)
        return jax.lax.cond(any_in_batch(~over), lambda: select(over, stay(), go_on()), stay)

    def _validated(self, given: Given, point: Point) -> jax.Array:
        """It has no gradient, and is NaN if a fit inside it failed."""
        assert self.validate is not None
        constants, now = jax.lax.stop_gradient((given.for_validation, point[:2]))
        value, converged = self.validate.outputs(constants, given.key, now)
        return jnp.where(converged, value.astype(float), jnp.nan)

    def _steps(
        self, run: Run, given: Given, length: int, measure_last: bool = True
    ) -> tuple[Run, jax.Array]:
        last, records = jax.lax.scan(
            lambda point, _: self._step(given, point), run.last, length=length
        )
        losses = records[:, 0]
        final = self._loss_at(given, last)(last.params)[0] if measure_last else losses[0]
        ok, residual = all_finite(losses, final, last.params), jnp.abs(final - losses[-1])
        return run._replace(last=last, ok=ok, residual=residual.astype(float)), records

    def _careful_steps(self, run: Run, given: Given, length: int) -> tuple[Run, jax.Array]:
        def step(carry: tuple[Point, Point, jax.Array], _: None) -> Any:
            point, last, running = carry
            moved, value = self._step(given, point)
            ok = running & all_finite(value[0], point.params)
            return (moved, select(ok, point, last), ok), jnp.where(running, value, jnp.nan)

        start = run.last, run.last, jnp.array(True)
        (_, last, _), losses = jax.lax.scan(step, start, length=length)
        return run._replace(last=last, ok=jnp.array(False)), losses

    def _loss_at(self, given: Given, point: Point) -> Callable[[Any], Any]:
        """From the parameters to the next step's loss, its record, and the point that it leaves."""
        key = jax.random.fold_in(given.key, point.opt_state.steps_taken)

        def loss(params: Any) -> tuple[jax.Array, tuple[jax.Array, Point]]:
            value, record, *rest, converged = self.loss.outputs(
                given.for_loss, key, (params, point.state)
            )
            state, left = rest[: len(point.state)], rest[len(point.state) :]
            params = jax.tree.unflatten(jax.tree.structure(params), left)
            return value, (
                record,
                Point(params, state, point.opt_state, point.fits_converged & converged),
            )

        return loss

    def _step(self, given: Given, point: Point) -> tuple[Point, jax.Array]:
        loss, old = self._loss_at(given, point), point.opt_state.optax_state
        (value, (record, point)), grad = jax.value_and_grad(loss, has_aux=True)(point.params)
        grad = jax.tree.map(jnp.conj, grad)  # Descent on a complex leaf needs it.
        updates, new = with_extra_args(self.optimizer).update(
            grad, old, point.params, value=value, grad=grad, value_fn=lambda v: loss(v)[0]
        )
        # With float64 enabled, a line search widens what it stores.
        new = jax.tree.map(lambda new, old: new.astype(jnp.result_type(old)), new, old)
        opt_state = OptState(optax_state=new, steps_taken=point.opt_state.steps_taken + 1)
        params = optax.apply_updates(point.params, updates)
        return point._replace(params=params, opt_state=opt_state), record
