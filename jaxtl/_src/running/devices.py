"""Where arrays live. Every transfer is explicit, so a call works under ``jax.transfer_guard``."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


class Staged(np.ndarray):
    """A host array of jaxtl's own that will not change, so one upload serves every stage."""

    uploaded: tuple[Any, jax.Array] | None = None


def default_device() -> Any:
    """Where work on host arrays runs."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def is_resident(value: Any) -> bool:
    """Whether it is a concrete array on one device, which NumPy could not stand in for."""
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    devices: Any = value.sharding.device_set
    device, *others = devices
    return not others and (device.platform != "cpu" or device != default_device())


def placement(args: Sequence[Any]) -> Any:
    """The sharding of the largest argument that is committed to its devices, if any is."""
    placed = [arg for arg in args if _is_placed(arg)]
    if not placed:
        return None
    return max(placed, key=lambda arg: (len(arg.sharding.device_set), arg.size)).sharding


def _is_placed(arg: Any) -> bool:
    sharding = getattr(arg, "sharding", None) if getattr(arg, "committed", True) else None
    abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return sharding is not None and not abstract


def platform(args: Sequence[Any]) -> str:
    """Where work on these arguments runs."""
    place = placement(args)
    return (default_device() if place is None else next(iter(place.device_set))).platform


def upload(args: Sequence[Any], place: Any) -> list[Any]:
    """Puts arrays at a :func:`placement`. On a mesh, JAX spreads them itself."""
    if isinstance(place, jax.sharding.NamedSharding):
        return list(args)

    def put(arg: Any) -> Any:
        if isinstance(arg, Staged):
            where = place or default_device()
            if arg.uploaded is None or arg.uploaded[0] != where:
                arg.uploaded = where, jax.device_put(np.asarray(arg), place)
            return arg.uploaded[1]
        if isinstance(arg, jax.Ref):
            return arg
        if isinstance(arg, jax.Array) and (not place or (arg.committed and arg.sharding == place)):
            return arg
        return jax.device_put(arg, place)

    return [*map(put, args)]


def placed_with(tree: T, other: Any) -> T:
    """Puts a pytree on the device that another is committed to, if any."""
    concrete = [v for v in jax.tree.leaves(other) if not isinstance(v, jax.core.Tracer)]
    place = placement(concrete)
    place = None if isinstance(place, jax.sharding.NamedSharding) else place

    def put(leaf: Any) -> Any:
        stays = isinstance(leaf, jax.Ref) or (isinstance(leaf, jax.Array) and place is None)
        return leaf if stays else jax.device_put(leaf, place)

    return jax.tree.map(put, tree)


def fetch(tree: T) -> T:
    """A pytree on the host, unless it is traced."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        return tree
    # Ctrl-C interrupts this wait, but not one in a conversion to NumPy.
    return jax.device_get(jax.block_until_ready(tree))
