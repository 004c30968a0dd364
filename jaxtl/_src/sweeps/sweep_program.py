"""One function, compiled over a sweep's vmapped axes, with the checks that it cannot make."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.fallbacks import deferring
from jaxtl._src.base.tracing import is_eager, is_traced
from jaxtl._src.running.cores import compiled, cpu_options
from jaxtl._src.running.fingerprints import of_computation
from jaxtl._src.running.programs import Program, kind_of, program
from jaxtl._src.sweeps import sweep_memory
from jaxtl._src.sweeps.checkpoints import Store
from jaxtl._src.sweeps.sweep_layout import Function, Layout, length, padded_indices, take
from jaxtl._src.sweeps.sweep_result import SweepResult, is_numeric_axis


class GridProgram:
    """A compiled sweep of one function, with the checks that compiled code cannot make."""

    def __init__(self, fn: Function, layout: Layout):
        self._fn, self._layout, self._names = fn, layout, layout.names
        self._traced = jax.jit(self._over_grid)
        self._checked: set[Hashable] = set()
        self._shapes: dict[Hashable, Any] = {}

    def check(self, data: tuple[Any, ...], grid: dict[str, Any]) -> Any:
        """One cell's shapes. It raises what ``fn`` would at either end of each numeric axis."""
        numeric = _numeric_axes(grid)
        for end in (np.argmin, np.argmax):
            cell = {name: int(end(axis)) for name, axis in numeric.items()}
            seen = kind_of((data, grid)), *(numeric[name][i].item() for name, i in cell.items())
            if seen not in self._shapes:
                with self._explaining(data, grid):
                    self._shapes[seen] = self._trace(data, _settings_at(grid, cell))
        return self._shapes[seen]

    def identity(self, data: tuple[Any, ...], grid: dict[str, Any]) -> str:
        """Text that changes with what the function computes."""
        return of_computation(
            lambda data, cell: self._cell(False, *data, **cell)[0], data, _settings_at(grid, {})
        )

    def run(
        self,
        data: tuple[Any, ...],
        grid: dict[str, Any],
        in_parts: bool,
        store: Store | None,
        count: Callable[[int], Any],
    ) -> Any:
        """The value over the grid. ``count`` is told of each number of cells that is finished."""
        with self._explaining(data, grid):
            if not is_eager(data, grid):
                return self._traced(data, grid)[0].value
            value = self._run_parts(self._layout.scatter(data), grid, in_parts, store, count)
        self._explain_nan(data, grid, value)
        return value

    def _run_parts(
        self,
        data: tuple[Any, ...],
        grid: dict[str, Any],
        in_parts: bool,
        store: Store | None,
        count: Callable[[int], Any],
    ) -> Any:
        sizes, parts, cells = [length(axis) for axis in grid.values()], [grid], []
        if in_parts := in_parts and bool(grid):
            position, width = self._layout.parts(sizes)
            name, size = self._names[position], sizes[position]
            parts = [grid | {name: take(grid[name], i)} for i in padded_indices(size, width)]
            cells = [min(width, size - i) * math.prod(sizes) // size for i in range(0, size, width)]
        values = []
        for i, part in enumerate(self._layout.scatter(parts)):
            value = (
                store.read(i, self._compiled(data, part, False).outputs[0].value) if store else None
            )
            if value is None:
                value = self._run_part(data, part, copies=2 * len(parts) - 1).value
                if store:
                    store.write(i, value)
            values.append(value)
            count(cells[i] if cells else math.prod(sizes))
        return _join(values, position=position, size=size) if in_parts else values[0]

    @contextlib.contextmanager
    def _explaining(self, data: tuple[Any, ...], grid: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except TypeError as error:
            if name := self._static_axis(data, grid):
                raise TypeError(
                    f"fn uses {name} as a static value, in a shape, a count or a Python branch; "
                    f"pass static=[{name!r}] to sweep."
                ) from error
            raise

    def _run_part(
        self, data: tuple[Any, ...], grid: dict[str, Any], copies: int = 1
    ) -> SweepResult:
        def attempt(fallbacks: bool) -> tuple[SweepResult, list[jax.Array]]:
            self._check_memory(data, grid, copies, fallbacks)
            found = self._compiled(data, grid, fallbacks)(data, grid)
            return self._layout.gather(found)

        result, sufficed = attempt(False)
        return result if all(np.all(np.asarray(flag)) for flag in sufficed) else attempt(True)[0]

    def _compiled(self, data: tuple[Any, ...], grid: dict[str, Any], fallbacks: bool) -> Program:
        fn = functools.partial(self._over_grid, fallbacks=fallbacks)
        return program((self, fallbacks), fn, (data, grid), **cpu_options())

    def _over_grid(
        self, data: tuple[Any, ...], grid: dict[str, Any], fallbacks: bool = True
    ) -> tuple[SweepResult, list[jax.Array]]:
        value, flags = self._layout.map(functools.partial(self._cell, fallbacks), data, grid)
        return SweepResult._from_grid(value, {name: grid[name] for name in self._names}), flags

    def _cell(self, fallbacks: bool, /, *data: Any, **settings: Any) -> tuple[Any, list[jax.Array]]:
        if fallbacks:
            return self._fn(*data, **settings), []
        with deferring() as flags:
            return self._fn(*data, **settings), flags

    def _check_memory(
        self, data: tuple[Any, ...], grid: dict[str, Any], copies: int, fallbacks: bool
    ) -> None:
        def need_of(layout: Layout) -> sweep_memory.Need:
            trial = self if layout == self._layout else grid_program(self._fn, layout)
            lowered = trial._compiled(data, grid, fallbacks).jitted.lower(data, grid)
            return sweep_memory.measure(lowered, copies)

        if (seen := (kind_of((data, grid)), copies, fallbacks)) not in self._checked:
            sweep_memory.require_room(self._layout, [length(grid[k]) for k in self._names], need_of)
            self._checked.add(seen)

    def _trace(self, data: tuple[Any, ...], settings: dict[str, Any], **traced: Any) -> Any:
        """Traces one cell without running it, so that ``fn``'s checks see concrete settings."""
        return jax.eval_shape(
            lambda data, rest: self._cell(False, *data, **settings | rest)[0], data, traced
        )

    def _static_axis(self, data: tuple[Any, ...], grid: dict[str, Any]) -> str | None:
        """An axis whose value ``fn`` accepts as a Python number but not as a tracer."""
        settings = _settings_at(grid, {})
        numbers = {name: axis[0].item() for name, axis in _numeric_axes(grid).items()}

        def works(**traced: Any) -> bool:
            try:
                self._trace(data, settings | numbers, **traced)
            except (TypeError, AttributeError):
                return False
            return True

        if not works():
            return None
        return next((name for name in numbers if not works(**{name: settings[name]})), None)

    def _explain_nan(self, data: tuple[Any, ...], grid: dict[str, Any], value: Any) -> None:
        """Raises if bad input explains a NaN cell."""
        for leaf in jax.tree.leaves(value):
            if jnp.issubdtype(leaf.dtype, jnp.floating) and (nan := np.isnan(leaf)).any():
                cell = np.unravel_index(nan.argmax(), nan.shape)
                settings = _settings_at(grid, dict(zip(self._names, cell, strict=False)))
                concrete = jax.tree.map(jnp.asarray, data)
                jax.eval_shape(functools.partial(self._fn, *concrete, **settings))
                break


grid_program = functools.lru_cache(maxsize=64)(GridProgram)


@compiled
def _join(values: list[Any], *, position: int, size: int) -> Any:
    """Joins the parts of one axis, less their padding."""
    real = (slice(None),) * position + (slice(size),)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, position)[real], *values)


def _numeric_axes(grid: dict[str, Any]) -> dict[str, np.ndarray]:
    return {k: np.asarray(v) for k, v in grid.items() if is_numeric_axis(v) and not is_traced(v)}


def _settings_at(grid: dict[str, Any], cell: Mapping[str, Any]) -> dict[str, Any]:
    """One cell's settings, concrete wherever the grid is. Unnamed axes take their first value."""

    def pick(axis: Any, index: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf[index]), axis)

    with jax.ensure_compile_time_eval():
        return {name: pick(axis, cell.get(name, 0)) for name, axis in grid.items()}
