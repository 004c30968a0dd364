"""Lays a grid's axes out over ``vmap``, chunks and devices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtl._src.running import flags
from jaxtl._src.running.devices import default_device, placed_with

Function = Callable[..., Any]

_MESH_AXIS = "jaxtl_sweep"
_CHUNKED_PARTS = 50
_PLAIN_PARTS = 10  # Each part repeats the work that one call would share.


class Layout(NamedTuple):
    """The axes' names in order, their chunk sizes, and any devices that share the first axis."""

    names: tuple[str, ...]
    chunks: tuple[int | None, ...]
    devices: tuple[Any, ...] | None

    def map(self, fn: Function, data: tuple[Any, ...], grid: dict[str, Any]) -> Any:
        """``fn(*data, **settings)`` at every cell, and whether its fits converged there.

        Each leaf leads with the axes.
        """

        def nest(data: tuple[Any, ...], grid: dict[str, Any], settings: dict[str, Any]) -> Any:
            if len(settings) == len(self.names):
                return flags.collected(lambda: fn(*data, **settings))
            name, size = self.names[len(settings)], self.chunks[len(settings)]
            return _map_axis(lambda v: nest(data, grid, {**settings, name: v}), grid[name], size)

        if self.devices is None:
            return nest(data, grid, {})
        first, everywhere, split = self.names[0], self._replicated(), PartitionSpec(_MESH_AXIS)
        shared = jax.shard_map(
            lambda data, grid: nest(data, grid, {}),
            mesh=everywhere.mesh,
            in_specs=(everywhere.spec, dict.fromkeys(grid, everywhere.spec) | {first: split}),
            out_specs=split,
            check_vma=False,  # The check rejects ordinary while loops.
        )
        size = length(grid[first])
        padded = take(grid[first], padded_indices(size, len(self.devices)).ravel())
        value = jax.lax.with_sharding_constraint(
            jax.jit(shared)(data, grid | {first: padded}), everywhere
        )
        return take(value, slice(size))

    def scatter(self, tree: Any, data: Any) -> Any:
        """Copies concrete input to each of this process's devices, or else beside the ``data``."""
        if self.devices is None:
            return placed_with(tree, data)
        everywhere = self._replicated()

        def copy(leaf: Any) -> jax.Array:
            local = [jax.device_put(leaf, device) for device in self.local_devices()]
            return jax.make_array_from_single_device_arrays(np.shape(leaf), everywhere, local)

        return jax.tree.map(copy, tree)

    def gather(self, tree: Any) -> Any:
        """This process's own copy of the output, which it can use without the others."""
        if self.devices is None:
            return tree
        return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)

    def local_devices(self) -> list[Any]:
        """The devices of this process that the sweep runs on."""
        devices = self.devices or [default_device()]
        return [device for device in devices if device.process_index == jax.process_index()]

    def share(self, position: int, size: int) -> int:
        """How many of an axis's values one device holds."""
        return math.ceil(size / len(self.devices)) if self.devices and not position else size

    def parts(self, sizes: list[int]) -> tuple[int, int]:
        """The axis that a progress bar counts off, and how many of its values one call runs."""
        chunked = [i for i, chunk in enumerate(self.chunks) if chunk and chunk < sizes[i]]
        position = chunked[0] if chunked else 0
        unit = (self.chunks[position] or 1) * (1 if position else len(self.devices or [None]))
        most = _CHUNKED_PARTS if chunked else _PLAIN_PARTS
        return position, min(sizes[position], unit * math.ceil(sizes[position] / unit / most))

    def _replicated(self) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.devices), (_MESH_AXIS,)), PartitionSpec())


def length(axis: Any) -> int:
    """The number of values along an axis."""
    return len(jax.tree.leaves(axis)[0])


def take(tree: Any, index: Any) -> Any:
    """Indexes every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def padded_indices(size: int, width: int) -> np.ndarray:
    """Rows of ``width`` indices. The last is the padding: zero may be invalid, or slow to solve."""
    return np.minimum(np.arange(size + -size % width), size - 1).reshape(-1, width)


def _map_axis(fn: Function, values: Any, chunk: int | None) -> Any:
    """Maps ``fn`` over the leading axis, ``chunk`` values at a time."""
    size = length(values)
    if chunk is None or chunk >= size:
        return jax.vmap(fn)(values)
    indices = padded_indices(size, chunk)
    chunks = jax.lax.map(jax.vmap(fn), take(values, indices))
    return jax.tree.map(lambda leaf: leaf.reshape(indices.size, *leaf.shape[2:])[:size], chunks)
