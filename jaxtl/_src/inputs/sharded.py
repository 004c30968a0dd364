"""Lets a public function take rows that are split across devices, and leaves them there."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxtl._src.base.results import is_result
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import ConvergenceWarning, warn
from jaxtl._src.running.cores import is_direct, stage

P = ParamSpec("P")
T = TypeVar("T")


def row_sharding(value: Any) -> NamedSharding | None:
    """How an array's rows are split, if they are. A tracer tells only of explicit axes."""
    if not isinstance(value, jax.Array):
        return None
    sharding = jax.typeof(value).sharding if is_traced(value) else value.sharding
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec[:1]):
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))


def refuse(name: str, value: Any) -> None:
    """For a function that needs every row at hand. One process can collect them itself."""
    if row_sharding(value) and (is_traced(value) or not value.is_fully_addressable):
        raise TypeError(
            f"{name} is sharded across devices, which only the losses, fit_iwls, fit_logistic, "
            "fit_logistic_ratio and fit_kmm with a rank take; gather it first, or use one of those."
        )


def shardable(fn: Callable[P, T], needs: bool | str = True) -> Callable[P, T]:
    """Traces ``fn`` with automatic axes if rows are sharded, and it has what it ``needs``."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        split: list[Any] = [value for value in (*args, *kwargs.values()) if row_sharding(value)]
        if not split or (isinstance(needs, str) and kwargs.get(needs) is None):
            return fn(*args, **kwargs)
        given = inspect.signature(fn).bind(*args, **kwargs).arguments
        static = {k: v for k, v in given.items() if _is_static(fn, k, v)}
        data = {
            k: v if is_result(v) else jnp.asarray(v) for k, v in given.items() if k not in static
        }
        sharding, num_rows = row_sharding(split[0]), len(split[0])
        if callable(static.get("kernel")):  # As a new object, so that it is traced as it is now.
            static["kernel"] = functools.partial(static["kernel"])
        result = _on_mesh(
            data, fn=fn, static=(*static.items(),), sharding=sharding, num_rows=num_rows
        )
        if is_direct():
            _report(fn.__name__, result, data)
        return result

    return call


def _is_static(fn: Callable[..., Any], name: str, value: Any) -> bool:
    counts = str(inspect.signature(fn).parameters[name].annotation).startswith("int")
    return counts or value is None or isinstance(value, bool | str) or callable(value)


@stage
def _on_mesh(
    data: dict[str, Any], *, fn: Callable[..., T], static: Any, sharding: Any, num_rows: int
) -> T:
    """Outputs with an entry for each row are split as the rows are, and the rest are copied."""
    mesh, found = sharding.mesh.abstract_mesh, []

    def parted(data: dict[str, Any]) -> Any:
        leaves, structure = jax.tree.flatten(fn(**data, **dict(static)))
        found.append(structure)
        by_row = {i: leaf for i, leaf in enumerate(leaves) if jnp.shape(leaf)[:1] == (num_rows,)}
        return by_row, {i: leaf for i, leaf in enumerate(leaves) if i not in by_row}

    with jax.sharding.use_abstract_mesh(mesh):
        if AxisType.Explicit in mesh.axis_types:
            parted = jax.sharding.auto_axes(parted, out_sharding=(sharding.spec, PartitionSpec()))
        by_row, rest = parted(data)
    return jax.tree.unflatten(found[0], jax.tree.leaves(by_row | rest))


def _report(name: str, result: Any, data: dict[str, Any]) -> None:
    """Does, after the fact, what the checks and the boundary do for input on the host."""
    info = getattr(result, "info", None)
    if info.converged if info else not jnp.isnan(result).any():
        return
    for argument, value in data.items():
        if "mask" not in data and not is_result(value) and not jnp.isfinite(value).all():
            raise ValueError(f"{argument} has NaN or inf; fill it, or mask those rows.")
    if info is None or jnp.isnan(info.residual):
        raise ValueError(
            f"{name} was given a bad value, such as a negative weight or a class id out of range; "
            "call it on one device's rows to see which."
        )
    warn(
        f"{name} did not converge; raise ridge or max_steps, or enable float64.", ConvergenceWarning
    )
