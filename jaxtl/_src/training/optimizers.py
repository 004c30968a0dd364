"""What the loop needs to know of an optax optimiser and its state."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

_COUNTERS = "count", "step_count", "mini_step", "gradient_step"
_LONGEST_CYCLE = 1024  # Of steps, for which a wrapper may hold a counter still.


def with_extra_args(optimizer: Any) -> Any:
    """An optimiser that takes a line search's arguments. ``MultiSteps`` does, unannounced."""
    kinds = [argument.kind for argument in inspect.signature(optimizer.update).parameters.values()]
    passes_on = inspect.Parameter.VAR_KEYWORD in kinds
    return optimizer if passes_on else optax.with_extra_args_support(optimizer)


def steps_taken(optimizer: Any, params: Any, state: optax.OptState) -> jax.Array:
    """The number of updates that brings a fresh state's counters to this one's.

    A counter may start at one, wrap around or move every few steps, so the counters are replayed.
    The compiler drops the rest of each update.
    """
    params = jax.lax.stop_gradient(params)
    named, structure = jax.tree.flatten_with_path(optimizer.init(params))
    places = [
        i
        for i, (path, leaf) in enumerate(named)
        if path and getattr(path[-1], "name", None) in _COUNTERS
        if jnp.shape(leaf) == () and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
    ]
    if not places:
        return jnp.int32(0)
    fresh, zeros = [leaf for _, leaf in named], jax.tree.map(jnp.zeros_like, params)

    def counters(tree: Any) -> jax.Array:
        return jnp.array([jax.tree.leaves(tree)[i] for i in places], jnp.int32)

    def update(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        now = dict(zip(places, carry[1], strict=True))
        leaves = [
            jnp.asarray(now.get(i, leaf), jnp.result_type(leaf)) for i, leaf in enumerate(fresh)
        ]
        extra = {"value": jnp.zeros(()), "grad": zeros, "value_fn": lambda _: jnp.zeros(())}
        _, new = optimizer.update(zeros, jax.tree.unflatten(structure, leaves), params, **extra)
        return carry[0] + 1, counters(new)

    goal = counters(state)
    steps, reached = jax.lax.while_loop(
        lambda carry: jnp.any(carry[1] != goal) & (carry[0] // _LONGEST_CYCLE <= goal.max()),
        update,
        (jnp.int32(0), counters(fresh)),
    )
    return jnp.where(jnp.all(reached == goal), steps, goal.max())


def check_state(state: optax.OptState, fresh: optax.OptState) -> None:
    """Requires the structure and shapes of a fresh state."""
    found, expected = (jax.tree.flatten(jax.tree.map(jnp.shape, tree)) for tree in (state, fresh))
    if found != expected:
        raise ValueError(
            "opt_state does not fit this optimizer and these trained parameters; pass one from a "
            "call with the same optimizer and trainable, or None to start afresh."
        )
