"""A user's parameters, state and functions, as the arrays and operations that the loop takes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxtl._src.base.messages import shown
from jaxtl._src.inputs import modules
from jaxtl._src.training import parameters
from jaxtl._src.training.objective import Captured, capture, scalar


class Problem:
    """The loop's state is the leaves of the user's, and then those that modules change in place."""

    def __init__(self, params: Any, trainable: Any, state: Any):
        self._params, self._modules = modules.opened(params), modules.Split(params)
        trainable = modules.flags_of_filter(self._params, trainable)
        self.trained = parameters.trained_part(self._params, trainable)
        pairs = zip(
            modules.owners(self._params), parameters.flags(self._params, trainable), strict=True
        )
        frozen = {id(owner) for owner, flag in pairs if modules.is_variable(owner) and not flag}
        layers = [layer for _, layer in modules.layers(params)]
        self._frozen_norms = [modules.is_a(v, "BatchNorm") and id(v.mean) in frozen for v in layers]

        def is_carried(owner: Any) -> bool:
            if not modules.is_variable(owner):
                return isinstance(owner, jax.Array | np.ndarray)
            free = id(owner) not in frozen and not modules.is_a(owner, "Param")
            return free or modules.is_a(owner, "RngState")

        inside = self._modules.state
        named = zip(jax.tree.leaves_with_path(inside), modules.owners(inside), strict=True)
        self._carried = {path: leaf for (path, leaf), owner in named if is_carried(owner)}
        own, self._structure = jax.tree.flatten(state)
        self._explicit = state is not None
        try:
            arrays = [jnp.asarray(v) for v in (*own, *self._carried.values())]
        except TypeError as error:
            raise TypeError(
                f"state holds something other than arrays ({error}); drop it."
            ) from None
        self.state = [v.astype(v.dtype) if jax.typeof(v).weak_type else v for v in arrays]

    def whole(self, trained: Any, state: list[jax.Array], traced: bool = False) -> tuple[Any, Any]:
        """The user's parameters, with new modules, and the user's state."""
        merged = (parameters.completed if traced else parameters.merge)(trained, self._params)
        old, new = (jax.tree.leaves(v, modules.is_variable) for v in (self._params, merged))
        # In reverse, since a variable that occurs twice is trained where it first does.
        now = {
            id(a): b for a, b in zip(old[::-1], new[::-1], strict=True) if modules.is_variable(a)
        }
        inside = jax.tree.map(
            lambda v: now.get(id(v), v), self._modules.state, is_leaf=modules.is_variable
        )
        count = self._structure.num_leaves  # type: ignore[attr-defined]
        carried = dict(zip(self._carried, state[count:], strict=True))
        inside = jax.tree.map_with_path(carried.get, inside)
        return self._modules.merged(merged, inside), jax.tree.unflatten(
            self._structure, state[:count]
        )

    def loss(
        self, objective: Callable[..., Any], key: jax.Array, has_aux: bool
    ) -> tuple[Captured, list[Any]]:
        """Captures the loss, a vector of it and any aux, the state, and the parameters."""
        fix = (
            "return the loss first"
            if has_aux or self._explicit
            else "pass has_aux=True, or return the loss alone"
        )

        def call(now: Any, key: jax.Array) -> Any:
            params, state = self.whole(now[0], now[1], traced=True)
            # The variables outlast any attribute that the objective adds.
            variables = jax.tree.leaves(modules.opened(params), modules.is_variable)
            with self._using_frozen_statistics(params):
                found = objective(params, *[state] * self._explicit, key)
            names = ["loss", *["aux"] * has_aux, *["state"] * self._explicit]
            found = found if names[1:] else (found,)
            if not (isinstance(found, tuple) and len(found) == len(names)):
                raise TypeError(
                    f"objective did not return {len(names)} values; return ({', '.join(names)})."
                )
            parts = dict(zip(names, found, strict=True))
            value, state = scalar("objective", found[0], fix), parts.get("state")
            aux = jax.tree.map(lambda leaf: jnp.asarray(leaf, value.dtype), parts.get("aux"))
            record, self.unravel = ravel_pytree((value, aux))
            changed = dict(jax.tree.leaves_with_path(modules.Split(params).state))
            places = jax.tree.structure(self._params).flatten_up_to(now[0])  # type: ignore[attr-defined]
            pairs = zip(places, jax.tree.leaves(variables), strict=True)
            left = [new.astype(old.dtype) for old, new in pairs if old is not None]
            return (
                value,
                record,
                self._like_the_first(state, [changed[path] for path in self._carried]),
                left,
            )

        return capture("objective", objective, call, (self.trained, self.state), key)

    @contextlib.contextmanager
    def _using_frozen_statistics(self, params: Any) -> Iterator[None]:
        """Makes a frozen ``BatchNorm`` normalise by its statistics, as it will when evaluated."""
        frozen = [*itertools.compress(modules.layers(params), self._frozen_norms)]
        for _, norm in frozen:
            norm.use_running_average = True
        before = [norm.mean.get_value() for _, norm in frozen]
        yield
        for (path, norm), mean in zip(frozen, before, strict=True):
            if norm.mean.get_value() is not mean:
                raise ValueError(
                    f"trainable freezes the BatchNorm at {path}, but objective updates its "
                    "statistics; leave out train() and use_running_average=False there, or freeze "
                    "only its scale and bias."
                )

    def validation(
        self, validate: Callable[..., Any], key: jax.Array
    ) -> tuple[Captured, list[Any]]:
        """Whatever it changes in place is dropped."""

        def call(now: Any, _: jax.Array) -> Any:
            args = self.whole(now[0], now[1], traced=True)[: 1 + self._explicit]
            return scalar("validate", validate(*args), "return a loss", integer=True)

        return capture("validate", validate, call, (self.trained, self.state), key, gradient=False)

    def _like_the_first(self, state: Any, carried: list[Any]) -> list[jax.Array]:
        structure: Any
        named, structure = jax.tree.flatten_with_path(state)
        if structure != self._structure:
            raise TypeError(
                f"objective returned a state of structure {shown(str(structure))}, but was given "
                f"{shown(str(self._structure))}; keep its structure the same at every step."
            )
        names = [f"state{jax.tree_util.keystr(path)}" for path, _ in named]
        names += [f"a module's {jax.tree_util.keystr(path[1:])}" for path in self._carried]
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
