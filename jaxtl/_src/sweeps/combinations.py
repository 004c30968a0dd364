"""Runs a sweep's static combinations, a part at a time, through the runner."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.running import fingerprints, jaxprs, programs
from jaxtl._src.running.cores import core
from jaxtl._src.running.plans import Plan
from jaxtl._src.running.reuse import Results
from jaxtl._src.sweeps import cells, memory
from jaxtl._src.sweeps.checkpoints import Store
from jaxtl._src.sweeps.layout import Function, Layout, length, padded_indices, take

_AHEAD = 0.8 * programs.MOST_OPERATIONS
# The arrays that the functions close over, each beside its one copy on the devices.
Uploads: TypeAlias = dict[Hashable, tuple[Any, jax.Array]]


class Parts(NamedTuple):
    """The vmapped axes, cut along one of them into grids of one shape.

    Attributes:
        grids: The parts. The last is padded.
        counts: The number of real cells in each.
        spans: Where each lies on the axis that is cut.
        position: Of that axis, if there is one.
    """

    grids: list[dict[str, Any]]
    counts: list[int]
    spans: Sequence[range] = (range(1),)
    position: int | None = None

    @classmethod
    def of(cls, grid: dict[str, Any], layout: Layout, data: Any, cut: bool) -> Self:
        """Unless they are to be ``cut``, the axes are one part."""
        sizes = [length(axis) for axis in grid.values()]
        if not (cut and grid):
            return cls(layout.scatter([grid], data), [math.prod(sizes)])
        position, width = layout.parts(sizes)
        name, size = layout.names[position], sizes[position]
        grids = [grid | {name: take(grid[name], i)} for i in padded_indices(size, width)]
        spans = [range(i, min(i + width, size)) for i in range(0, size, width)]
        counts = [len(span) * math.prod(sizes) // size for span in spans]
        return cls(layout.scatter(grids, data), counts, spans, position)


class Combination:
    """One function, traced over a part of the grid as it is now."""

    def __init__(
        self, fn: Function, layout: Layout, data: tuple[Any, ...], parts: Parts, uploads: Uploads
    ):
        self._fn, self._layout, self._data, self._parts = fn, layout, data, parts
        self._uploads = uploads
        closed, self.shapes = fingerprints.trace(
            functools.partial(layout.map, fn), data, parts.grids[0]
        )
        self.fingerprint, self._plan = fingerprints.of_jaxpr(closed), Plan(closed)
        for variable, value in self._plan.constants.items():
            if (key := _memory_of(value)) not in uploads:
                uploads[key] = value, layout.scatter(value, data)
            self._plan.constants[variable] = uploads[key][1]
        self._like = jax.tree.leaves((data, parts.grids[0]))

    def compile(self) -> set[programs.Program]:
        """Starts to compile its stages."""
        return set(self._plan.programs(self._like))

    def run(self, store: Store | None, shared: Results | None, count: Callable[[int], Any]) -> Any:
        """The value over the whole grid. ``count`` is told of each number of finished cells."""
        values, checked, (grids, counts, spans, position) = [], False, self._parts
        for i, grid in enumerate(grids):
            value = store.read(spans[i], self.shapes, position) if store else None
            if value is None:
                if not checked:
                    self._require_room()
                    checked = True
                value = self._run_part(grid, i, shared)
                if store:
                    store.write(spans[i], value, position)
            values.append(value)
            count(counts[i])
        if position is None or len(values) == 1:
            return values[0]
        return _join(values, position=position, size=spans[-1].stop)

    def _run_part(self, grid: dict[str, Any], index: int, shared: Results | None) -> Any:
        args = jax.tree.leaves((self._data, grid))
        outputs = self._plan.run(args) if shared is None else shared.run(self._plan, args, index)
        value = jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)
        return self._layout.gather(jax.block_until_ready(value))  # So that progress is real.

    def _require_room(self) -> None:
        kept = _bytes(self._like) + (2 * len(self._parts.grids) - 1) * _bytes(self.shapes)
        kept += _bytes([placed for _, placed in self._uploads.values()])

        def need_of(layout: Layout) -> memory.Need:
            same = layout == self._layout
            trial = (
                self
                if same
                else Combination(self._fn, layout, self._data, self._parts, self._uploads)
            )
            return memory.Need(kept, trial._plan.working_bytes(self._like))

        sizes = [length(self._parts.grids[0][name]) for name in self._layout.names]
        memory.require_room(self._layout, sizes, need_of)


@jaxprs.collection_paused()
def trace_all(
    functions: Sequence[Function],
    layout: Layout,
    data: tuple[Any, ...],
    grid: dict[str, Any],
    parts: Parts,
    compile_ahead: bool,
) -> list[Combination]:
    """Traces each. Those before it may compile meanwhile, while all their programs can be kept."""
    placed, traced, started = layout.scatter(data, data), [], set[programs.Program]()
    uploads: Uploads = {}
    for fn in functions:
        with cells.naming_static_axes(fn, data, grid):
            traced.append(Combination(fn, layout, placed, parts, uploads))
        if compile_ahead and sum(program.size for program in started) < _AHEAD:
            started.update(traced[-1].compile())
    return traced


def _memory_of(value: Any) -> Hashable:
    """Equal for two views of the same array, as each trace makes of one that is closed over."""
    return str(value.__array_interface__) if isinstance(value, np.ndarray) else id(value)


def _bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@core
def _join(values: list[Any], *, position: int, size: int) -> Any:
    """Joins the parts of one axis, less their padding."""
    real = (slice(None),) * position + (slice(size),)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, position)[real], *values)
