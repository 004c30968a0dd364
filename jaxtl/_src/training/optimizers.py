"""What the loop needs to know of an optax optimiser and its state."""

import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtl._src.base.results import Result


class OptState(Result, tag="jaxtl/opt-state"):
    """An optimiser's state, and where the random stream goes on. Index it as you would optax's.

    Attributes:
        optax_state: It has ``None`` for each leaf that is not trained.
        steps_taken: Over all the calls that led to it.
    """

    optax_state: Any
    steps_taken: jax.Array

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optax_state":
            raise AttributeError(name)
        return getattr(self.optax_state, name)

    def __getitem__(self, index: Any) -> Any:
        return self.optax_state[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.optax_state)

    def __len__(self) -> int:
        return len(self.optax_state)


def with_extra_args(optimizer: Any) -> Any:
    """An optimiser that takes a line search's arguments. ``MultiSteps`` does, unannounced."""
    kinds = [argument.kind for argument in inspect.signature(optimizer.update).parameters.values()]
    passes_on = inspect.Parameter.VAR_KEYWORD in kinds
    return optimizer if passes_on else optax.with_extra_args_support(optimizer)


def starting_state(optimizer: Any, params: Any, given: Any) -> OptState:
    """A fresh one; or the one that was given, if it has the same structure and shapes."""
    fresh = optimizer.init(params)
    if not isinstance(given, OptState):
        given = OptState(optax_state=fresh if given is None else given, steps_taken=jnp.int32(0))
    found, expected = (
        [(path, jnp.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]
        for tree in (given.optax_state, fresh)
    )
    if found != expected:
        raise ValueError(
            "opt_state does not fit this optimizer and these trained parameters; pass one from a "
            "call with the same optimizer and trainable, or None to start afresh."
        )
    # The structure is the fresh one's, since a module's holds its mode, which eval() changes.
    leaves = jax.tree.leaves(given.optax_state)
    return given._replace(optax_state=jax.tree.unflatten(jax.tree.structure(fresh), leaves))
