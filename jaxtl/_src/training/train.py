"""One compiled optax loop over any pytree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtl._src.base.messages import shown
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.tracing import gradient_nan_unless, is_traced
from jaxtl._src.base.warning_types import ConvergenceWarning, warn
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.running import flags, jaxprs
from jaxtl._src.running.cores import is_direct, stage
from jaxtl._src.running.devices import fetch, placed_with
from jaxtl._src.sweeps import progress as bars
from jaxtl._src.training.loop import Given, Loop, Run
from jaxtl._src.training.optimizers import OptState
from jaxtl._src.training.problem import Problem


class Training(Result, tag="jaxtl/training"):
    """What :func:`train` returns.

    Attributes:
        params: The parameters after the last step, or with validation the best step.
        state: The state at that step, if one was given.
        opt_state: The optimiser's state at that step, to resume from.
        losses: The loss before each step, shape ``(num_steps,)``. NaN once the run has stopped.
        aux: With ``has_aux``, the objective's, with each leaf as floats over the steps.
        validation_losses: One for each validation; NaN once it has stopped. ``None`` without
            ``validate``.
        best_step: How many of this call's steps lie behind ``params``; 0 if the start was the
            best. ``None`` without ``validate``.
        info: ``converged`` says that every loss was finite, that some validation was, and that the
            objective's own fits converged; not that a minimum was reached. ``num_steps`` counts the
            steps taken. ``residual`` is how much the loss changed in the last step, or over the
            last validation's steps; NaN if it failed.
    """

    params: Any
    state: Any
    opt_state: OptState
    losses: jax.Array
    aux: Any
    validation_losses: jax.Array | None
    best_step: jax.Array | None
    info: Info


@jaxprs.released_on_failure()
def train(
    objective: Callable[..., Any],
    params: Any,
    *,
    optimizer: optax.GradientTransformation,
    num_steps: int,
    key: jax.Array | None = None,
    trainable: Any = None,
    opt_state: Any = None,
    state: Any = None,
    has_aux: bool = False,
    validate: Callable[..., ArrayLike] | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    progress: bool | None = None,
) -> Training:
    """Minimises ``objective(params, key)`` with an optax optimiser, in one compiled loop.

    If the loss or a parameter stops being finite, it returns the last parameters and state at which
    all were, or the best so far, with ``info.converged`` False. ``jax.grad`` passes through the
    unrolled steps, in memory that grows with them, but not through a line search, and it is NaN
    for a run that failed. The objective's matrix products keep the precision that you gave them.

    Args:
        objective: Returns a scalar, and gets a new key at each step. What it closes over is read
            at every call. A loop that computes the same as an earlier one is not compiled again.
        params: Any pytree. Its floating-point leaves are trained; the others pass through. In
            a Flax NNX module only each ``Param`` is, and what it updates in place is carried.
        optimizer: Any optax optimiser, such as ``optax.adam(1e-3)`` or ``optax.lbfgs()``.
        num_steps: The number of updates.
        key: The source of the steps' keys. ``None`` is a fixed seed.
        trainable: Booleans in the structure of ``params``; one may stand for a whole subtree. For
            an NNX module it may be a filter, such as ``nnx.PathContains("head")``. The
            optimiser never sees a frozen leaf, so not even weight decay changes it. A frozen
            NNX ``BatchNorm`` keeps its statistics, and normalises by them.
        opt_state: An earlier result's, to resume. With the same key, the run goes on as if it had
            not stopped.
        state: A pytree of arrays, such as batch statistics. The objective is then
            ``objective(params, state, key) -> (loss, state)``.
        has_aux: Whether the objective also returns a pytree of numbers to record, such as the
            loss's terms. It then returns ``(loss, aux)``, or ``(loss, aux, state)``.
        validate: ``validate(params)``, or with a state ``validate(params, state)``, gives a scalar,
            and the step with the lowest is returned, or the start if that is lower. NaN is never
            the lowest. It is not differentiated. It gets a copy of a module, so it may call
            ``eval()`` on that.
        validate_every: The steps before each validation; the last step has one too. ``None`` is 1.
        patience: It stops after so many validations in a row with no gain.
        progress: Whether to show a bar. ``None`` shows one if the run is large and takes over two
            seconds. The steps are the same either way. Under ``jit`` there is never a bar.

    Returns:
        ``params``, ``state``, ``opt_state``, ``losses``, ``aux``, ``validation_losses``,
        ``best_step`` and ``info``.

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
    for name, value in {"patience": patience, "validate_every": validate_every}.items():
        if value is not None and validate is None:
            raise ValueError(f"{name} needs validate; pass a function that scores the parameters.")
    every = 1 if validate_every is None else checks.count("validate_every", validate_every)
    patience = None if patience is None else checks.count("patience", patience)
    problem, progress = Problem(params, trainable, state), bars.check(progress)
    loss, for_loss = problem.loss(objective, key, checks.flag("has_aux", has_aux))
    check, for_check = (None, []) if validate is None else problem.validation(validate, key)
    loop, given = Loop(loss, optimizer, check, every, patience), Given(key, for_loss, for_check)
    start = problem.trained, problem.state, opt_state

    given = placed_with(given, start) if is_direct() else given  # Once, for all the parts.
    size = sum(leaf.size for leaf in jax.tree.leaves((start[:2], for_loss)))
    parts = bars.split_steps(-(-num_steps // every), size * every, progress) if is_direct() else []
    with (
        jax.numpy_dtype_promotion("standard"),  # For optax.
        jax.numpy_rank_promotion("allow"),
    ):
        if len(parts) > 1 or (parts and progress):
            ends = np.minimum(every * np.cumsum(parts), num_steps)
            result = _in_parts(start, given, loop, np.diff(ends, prepend=0).tolist(), progress)
        else:
            result = _train(start, given, loop=loop, num_steps=num_steps)
    if is_traced(result):
        flags.mark(result.info.converged)
    elif not fetch(result.info.converged):
        _warn(result)
    params, state = problem.whole(result.params, result.state)
    aux = jax.vmap(problem.unravel)(result.aux)[1] if has_aux else None
    return result._replace(params=params, state=state, aux=aux)


def _warn(result: Training) -> None:
    steps = result.info.num_steps if result.best_step is None else result.best_step
    cause, fix = "a loss or parameter that is not finite", "lower the learning rate, or check"
    if not np.isnan(result.info.residual):
        cause, fix = (
            "a fit in objective that did not converge",
            "call it alone to see why, and check",
        )
        if result.validation_losses is not None and not np.isfinite(result.validation_losses).any():
            cause, fix = "no validation loss that is finite", "check validate and"
    warn(
        f"train met {cause}, and returns the parameters after {steps} steps; {fix} the data for "
        "NaN.",
        ConvergenceWarning,
    )


@stage
def _train(start: Any, given: Given, *, loop: Loop, num_steps: int) -> Training:
    first = loop.begin(*start, given=given)
    return _result(first.last.opt_state.steps_taken, *loop.advance(first, given, num_steps))


@stage
def _begin(start: Any, given: Given, *, loop: Loop) -> Run:
    return loop.begin(*start, given=given)


@stage
def _advance(run: Run, given: Given, *, loop: Loop, num_steps: int) -> tuple[Any, jax.Array]:
    found = loop.advance(run, given, num_steps)
    return found, loop.is_over(found[0])


@stage
def _result(before: jax.Array, run: Run, records: jax.Array, validations: Any) -> Training:
    point = run.last if run.best is None else run.best
    return Training(
        params=gradient_nan_unless(run.ok, point.params),
        state=point.state,
        opt_state=point.opt_state,
        losses=records[:, 0],
        aux=records,
        validation_losses=validations,
        best_step=None if run.best is None else point.opt_state.steps_taken - before,
        info=Info(
            converged=run.ok & run.last.fits_converged & (run.best is None or run.least < jnp.inf),
            num_steps=run.last.opt_state.steps_taken - before,
            residual=jnp.where(run.ok, run.residual, jnp.nan),
        ),
    )


def _in_parts(
    start: Any, given: Given, loop: Loop, lengths: list[int], progress: bool | None
) -> Training:
    """:func:`_train` in parts, between which a bar moves and Ctrl-C works."""
    run, total, losses, validations = _begin(start, given, loop=loop), sum(lengths), [], []
    before = run.last.opt_state.steps_taken
    with bars.bar(total, "step", progress) as bar:
        for length in lengths:
            (run, own, checked), over = _advance(run, given, loop=loop, num_steps=length)
            losses.append(fetch(own))
            validations.append(fetch(checked))
            bar.set_postfix(loss=float(losses[-1][:, 0].mean()), refresh=False)
            bar.update(length)
            if fetch(over):
                break

    def joined(parts: list[Any], length: int) -> Any:
        whole: Any = np.concatenate(parts)
        unknown = np.full((length - len(whole), *whole.shape[1:]), np.nan, whole.dtype)
        return placed_with(np.concatenate([whole, unknown]), run)

    checked = None if loop.validate is None else joined(validations, -(-total // loop.every))
    return _result(before, run, joined(losses, total), checked)
