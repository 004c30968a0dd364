"""A user's parameters, state and functions, as the arrays and operations that the loop takes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base.messages import shown
from jaxtl._src.training import modules, parameters
from jaxtl._src.training.objective import Captured, capture, scalar


class Problem:
    """The loop's state is the leaves of the user's, and then those that modules change in place."""

    def __init__(self, params: Any, trainable: Any, state: Any):
        self.trained, self._params = parameters.trained_part(params, trainable), params
        pairs = [*zip(modules.roles(params), parameters.flags(params, trainable), strict=True)]
        self._frozen = [role == "statistic" and not flag for role, flag in pairs]
        self._carried = [
            i
            for i, (role, flag) in enumerate(pairs)
            if role == "stream" or (role == "statistic" and flag)
        ]
        own, self._structure = jax.tree.flatten(state)
        self._explicit, leaves = state is not None, jax.tree.leaves(params)
        try:
            arrays = [jnp.asarray(v) for v in (*own, *(leaves[i] for i in self._carried))]
        except TypeError as error:
            raise TypeError(
                f"state holds something other than arrays ({error}); drop it."
            ) from None
        self.state = [v.astype(v.dtype) if jax.typeof(v).weak_type else v for v in arrays]

    def whole(self, trained: Any, state: list[jax.Array], traced: bool = False) -> tuple[Any, Any]:
        """The user's parameters and state."""
        merged = (parameters.completed if traced else parameters.merge)(trained, self._params)
        (leaves, structure), count = jax.tree.flatten(merged), self._structure.num_leaves  # type: ignore[attr-defined]
        for i, leaf in zip(self._carried, state[count:], strict=True):
            leaves[i] = leaf
        params = modules.shared_as_in(self._params, jax.tree.unflatten(structure, leaves))
        return params, jax.tree.unflatten(self._structure, state[:count])

    def loss(self, objective: Callable[..., Any], key: jax.Array) -> tuple[Captured, list[Any]]:
        """Its outputs are the loss and the new state."""

        def call(now: Any, key: jax.Array) -> Any:
            params, state = self.whole(now[0], now[1], traced=True)
            modules.use_frozen_statistics(params, self._frozen)
            nodes = jax.tree.leaves(params, modules.is_variable)  # They outlast any new attribute.
            if not self._explicit:
                value = scalar("objective", objective(params, key), "return the loss alone")
            elif isinstance(found := objective(params, state, key), tuple) and len(found) == 2:
                value, state = scalar("objective", found[0], "return the loss first"), found[1]
            else:
                raise TypeError(
                    "objective did not return a pair; with state, return (loss, state)."
                )
            changed = jax.tree.leaves(nodes)
            return value, self._like_the_first(state, [changed[i] for i in self._carried])

        return capture("objective", objective, call, (self.trained, self.state), key)

    def validation(
        self, validate: Callable[..., Any], key: jax.Array
    ) -> tuple[Captured, list[Any]]:
        """Whatever it changes in place is dropped."""

        def call(now: Any, _: jax.Array) -> Any:
            args = self.whole(now[0], now[1], traced=True)[: 1 + self._explicit]
            return scalar("validate", validate(*args), "return a loss", integer=True)

        return capture("validate", validate, call, (self.trained, self.state), key)

    def _like_the_first(self, state: Any, carried: list[Any]) -> list[jax.Array]:
        structure: Any
        named, structure = jax.tree.flatten_with_path(state)
        if structure != self._structure:
            raise TypeError(
                f"objective returned a state of structure {shown(str(structure))}, but was given "
                f"{shown(str(self._structure))}; keep its structure the same at every step."
            )
        paths = [path for path, _ in jax.tree.leaves_with_path(self._params)]
        names = [f"state{jax.tree_util.keystr(path)}" for path, _ in named]
        names += [f"params{jax.tree_util.keystr(paths[i])}" for i in self._carried]
        found, leaves = [], map(jnp.asarray, [*(leaf for _, leaf in named), *carried])
        for name, new, old in zip(names, leaves, self.state, strict=True):
            floats = all(jnp.issubdtype(v.dtype, jnp.floating) for v in (new, old))
            if new.shape != old.shape or not (floats or new.dtype == old.dtype):
                raise TypeError(
                    f"objective changed {name} from {jax.typeof(old)} to {jax.typeof(new)}; keep "
                    "the state's shapes and types the same at every step."
                )
            found.append(new.astype(old.dtype) if floats else new)
        return found
