"""One compiled optax loop over any pytree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.tracing import all_finite, is_traced
from jaxtl._src.base.warning_types import ConvergenceWarning, warn
from jaxtl._src.inputs import checks
from jaxtl._src.running.branches import rarely, select
from jaxtl._src.running.cores import is_direct, stage
from jaxtl._src.sweeps import progress as bars
from jaxtl._src.training import parameters
from jaxtl._src.training.objective import Captured, Objective, capture
from jaxtl._src.training.optimizers import check_state, steps_taken, with_extra_args


class Training(Result, tag="jaxtl/training"):
    """What :func:`train` returns.

    Attributes:
        params: The parameters after the last step.
        opt_state: The optimiser's state, which has ``None`` for each leaf that is not trained.
        losses: The loss before each step, shape ``(num_steps,)``. NaN after one that is not finite.
        info: ``converged`` says that every loss was finite, not that a minimum was reached.
            ``num_steps`` counts the steps behind ``params``, and ``residual`` is how much the
            last step changed the loss, or NaN if training failed.
    """

    params: Any
    opt_state: optax.OptState
    losses: jax.Array
    info: Info


def train(
    objective: Objective,
    params: Any,
    *,
    optimizer: optax.GradientTransformation,
    num_steps: int,
    key: jax.Array | None = None,
    trainable: Any = None,
    opt_state: optax.OptState | None = None,
    progress: bool | None = None,
) -> Training:
    """Minimises ``objective(params, key)`` with an optax optimiser, in one compiled loop.

    If the loss or a parameter stops being finite, it returns the last parameters and state at which
    all were, with ``info.converged`` False. ``jax.grad`` passes through the unrolled steps, in
    memory that grows with them, but not through a line search or a run that failed. The objective's
    matrix products keep the precision that you gave them.

    Args:
        objective: Returns a scalar, and gets a new key at each step. What it closes over is read
            at every call. A loop that computes the same as an earlier one is not compiled again.
        params: Any pytree. Its floating-point leaves are trained; the others pass through.
        optimizer: Any optax optimiser, such as ``optax.adam(1e-3)`` or ``optax.lbfgs()``.
        num_steps: The number of updates.
        key: The source of the steps' keys. ``None`` is a fixed seed.
        trainable: Booleans in the structure of ``params``; one may stand for a whole subtree. The
            optimiser never sees a frozen leaf, so not even weight decay changes it.
        opt_state: An earlier result's, to resume. With the same key, an optimiser that counts its
            steps, as Adam does, goes on as if it had not stopped. One that does not, such as plain
            SGD, needs a new key, or it draws the same batches again.
        progress: Whether to show a bar. ``None`` shows one if the run is large and takes over two
            seconds. The steps are the same either way. Under ``jit`` there is never a bar.

    Returns:
        A result with ``params``, ``opt_state``, ``losses`` and ``info``.

    Example:
        >>> import optax
        >>> def objective(params, key):
        ...     return (params["a"] + params["b"] - 3) ** 2
        >>> params, only_b = {"a": jnp.ones(()), "b": jnp.ones(())}, {"a": False, "b": True}
        >>> sgd = optax.sgd(0.5)
        >>> result = jaxtl.train(objective, params, optimizer=sgd, num_steps=2, trainable=only_b)
        >>> result.params["b"].item(), result.losses.tolist()
        (2.0, [1.0, 0.0])
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer is {shown(optimizer)}; pass one such as optax.adam(1e-3).")
    num_steps, key = checks.count("num_steps", num_steps), checks.key(key)
    trained = parameters.trained_part(params, trainable)
    complete = parameters.completion(params)
    loss, constants = capture(objective, lambda p, k: objective(complete(p), k), trained, key)
    loop, start = _Loop(loss, optimizer, num_steps), _Start(trained, opt_state, constants, key)
    progress = bars.check(progress)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # For optax.
        result = _in_parts(start, loop, progress) if is_direct() else None
        if result is None:
            result = _train(start, loop=loop)
    if not is_traced(result) and not result.info.converged:
        warn(
            f"train met a loss or parameter that is not finite, and returns the parameters after "
            f"{result.info.num_steps} steps; lower the learning rate, or check the data for NaN.",
            ConvergenceWarning,
        )
    return result._replace(params=parameters.merge(result.params, params))


class _Start(NamedTuple):
    params: Any
    opt_state: optax.OptState | None
    constants: list[jax.Array]
    key: jax.Array
    taken: Any = None  # Steps before this one; by default, the optimiser's count.


class _Point(NamedTuple):
    """The loop's state after ``step`` steps."""

    params: Any
    opt_state: optax.OptState
    step: jax.Array


@stage
def _train(start: _Start, *, loop: _Loop) -> Training:
    """Keeping the last finite point at every step can double a step's cost.

    So the steps keep none, and if they fail, they are taken again with care.
    """
    result = loop.run(start)
    return rarely(
        ~result.info.converged, lambda: jax.lax.stop_gradient(loop.run_carefully(start)), result
    )


@stage
def _prepare(start: _Start, *, loop: _Loop) -> _Start:
    return loop.prepare(start)


def _in_parts(start: _Start, loop: _Loop, progress: bool | None) -> Training | None:
    """:func:`_train` in parts, between which a bar moves; ``None`` for a short or failed run."""
    size = sum(leaf.size for leaf in jax.tree.leaves((start.params, start.constants)))
    lengths = bars.split_steps(loop.num_steps, size, progress)
    if len(lengths) == 1 and not progress:
        return None
    start, losses = _prepare(start, loop=loop), []
    with bars.bar(loop.num_steps, "step", progress) as bar:
        for length in lengths:
            part = _train(start, loop=loop._replace(num_steps=length))
            if not part.info.converged:
                return None
            losses.append(np.asarray(part.losses))
            taken = np.asarray(start.taken) + np.int32(length)
            start = start._replace(params=part.params, opt_state=part.opt_state, taken=taken)
            bar.set_postfix(loss=float(losses[-1].mean()), refresh=False)
            bar.update(length)
    info = part.info._replace(num_steps=jnp.int32(loop.num_steps))
    return part._replace(losses=jnp.asarray(np.concatenate(losses)), info=info)


class _Loop(NamedTuple):
    """What is static in a run."""

    loss: Captured
    optimizer: Any
    num_steps: int

    def run(self, start: _Start) -> Training:
        first, loss_at = self._begin(start)
        last, losses = jax.lax.scan(
            lambda point, _: self._step(loss_at, point), first, length=self.num_steps
        )
        final = loss_at(last.step)(last.params)
        ok = all_finite(losses, final, last.params)
        info = Info(converged=ok, num_steps=last.step, residual=jnp.abs(final - losses[-1]))
        return Training(params=last.params, opt_state=last.opt_state, losses=losses, info=info)

    def run_carefully(self, start: _Start) -> Training:
        first, loss_at = self._begin(start)

        def step(carry: tuple[_Point, _Point, jax.Array], _: None) -> Any:
            point, last, running = carry
            moved, value = self._step(loss_at, point)
            ok = running & all_finite(value, point.params)
            return (moved, select(ok, point, last), ok), jnp.where(running, value, jnp.nan)

        (_, last, _), losses = jax.lax.scan(
            step, (first, first, jnp.array(True)), length=self.num_steps
        )
        unknown = jnp.array(jnp.nan, losses.dtype)
        info = Info(converged=jnp.array(False), num_steps=last.step, residual=unknown)
        return Training(params=last.params, opt_state=last.opt_state, losses=losses, info=info)

    def prepare(self, start: _Start) -> _Start:
        """Fills in the optimiser's state and the steps taken."""
        state, taken = with_extra_args(self.optimizer).init(start.params), start.taken
        if start.opt_state is not None:
            check_state(start.opt_state, state)
            state = start.opt_state
            taken = (
                steps_taken(with_extra_args(self.optimizer), start.params, state)
                if taken is None
                else taken
            )
        return start._replace(opt_state=state, taken=jnp.int32(0) if taken is None else taken)

    def _begin(self, start: _Start) -> tuple[_Point, Callable[[jax.Array], Any]]:
        """The first point, and a function from a step's index to that step's loss function."""
        start = self.prepare(start)

        def loss_at(index: jax.Array) -> Callable[[Any], jax.Array]:
            key = jax.random.fold_in(start.key, start.taken + index)
            return lambda params: self.loss(start.constants, key, params)

        return _Point(start.params, start.opt_state, jnp.int32(0)), loss_at

    def _step(self, loss_at: Callable[[jax.Array], Any], point: _Point) -> tuple[_Point, jax.Array]:
        loss = loss_at(point.step)
        value, grad = self._value_and_grad(loss, point)
        updates, state = with_extra_args(self.optimizer).update(
            grad, point.opt_state, point.params, value=value, grad=grad, value_fn=loss
        )
        # With float64 enabled, a line search widens what it stores.
        state = jax.tree.map(
            lambda new, old: new.astype(jnp.result_type(old)), state, point.opt_state
        )
        return _Point(optax.apply_updates(point.params, updates), state, point.step + 1), value

    def _value_and_grad(self, loss: Callable[[Any], jax.Array], point: _Point) -> Any:
        """The loss and its gradient, which a line search that had the last word already knows."""

        def compute() -> Any:
            value, grad = jax.value_and_grad(loss)(point.params)
            return value, jax.tree.map(jnp.conj, grad)  # Descent on a complex leaf needs it.

        search = point.opt_state[-1] if type(point.opt_state) is tuple and point.opt_state else None
        if self.loss.uses_key or not isinstance(search, optax.ScaleByZoomLinesearchState):
            return compute()
        known = (
            search.value.astype(jax.eval_shape(loss, point.params).dtype),
            jax.tree.map(jnp.conj, search.grad),
        )
        return jax.lax.cond(point.step == 0, compute, lambda: known)
