"""Runs a function over a grid of settings as one compiled program."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.compiling import compiled, cpu_options
from jaxtl._src.base.fallbacks import deferring
from jaxtl._src.base.programs import Program, kind_of, program
from jaxtl._src.base.tracing import is_eager, is_traced
from jaxtl._src.base.warning_types import ConvergenceWarning, warn
from jaxtl._src.experiments import progress as bars
from jaxtl._src.experiments import sweep_inputs, sweep_memory
from jaxtl._src.experiments.sweep_layout import Function, Layout, length, padded_indices, take
from jaxtl._src.experiments.sweep_result import SweepResult, is_numeric_axis


def sweep(
    fn: Function,
    grid: Mapping[str, Any],
    *,
    chunk: Mapping[str, int] | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Callable[..., SweepResult]:
    """Turns ``fn(*data, **settings)`` into one compiled program over every cell of a grid.

    Each axis is its own ``vmap``, so work that does not depend on an axis is done once for all of
    it. New data or grid values of the same shapes reuse the program. As under ``jax.jit``, ``fn``
    must be pure: values that it closes over are read when it is first compiled.

    Args:
        fn: Takes the data by position and one value of each axis by keyword, and returns a pytree.
            Return a fit's ``info`` too, and ``best`` will skip cells that did not converge.
        grid: Maps keyword names to arrays, or pytrees of arrays, with a leading axis: numbers, keys
            or fold masks.
        chunk: For any axes, how many values to run at once. It bounds memory and leaves the results
            as they are. A sweep that needs more memory than the device has is refused before it
            runs, with a ``chunk`` that would do.
        devices: Such as ``jax.devices()``. They share out the first axis, whatever its length, and
            each gets a copy of the data. They may belong to several ``jax.distributed`` processes,
            which must all make the same call; each gets the whole result.
        progress: Whether to show a bar, which counts off the first chunked axis. ``None`` shows
            one if there is a ``chunk`` and the sweep takes over two seconds. With no ``chunk``,
            ``True`` runs the first axis in ten parts. Under ``jit`` there is never a bar.

    Returns:
        A function from the data to a :class:`SweepResult`.

    Example:
        >>> def loss(x, *, slope, level):
        ...     return jnp.mean((slope * x + level - 2 * x) ** 2)
        >>> result = jaxtl.sweep(loss, {"slope": [1.0, 2.0, 3.0], "level": [0.0, 1.0]})(jnp.ones(4))
        >>> result.sel(level=0.0).value.tolist()
        [1.0, 0.0, 1.0]
    """
    if not callable(fn):
        raise TypeError(f"fn is {fn!r}; pass a function fn(*data, **settings).")
    axes = sweep_inputs.read_grid(grid)
    hashable = fn if isinstance(fn, Hashable) else functools.partial(fn)
    chunks, devices = sweep_inputs.read_chunk(chunk, axes), sweep_inputs.read_devices(devices)
    runner = _program(hashable, Layout(tuple(axes), chunks, devices))
    progress = bars.check(progress)

    def run(*data: Any) -> SweepResult:
        return runner(sweep_inputs.read_data(data), axes, progress)

    return run


class _Program:
    """A compiled sweep of one function, with the checks that compiled code cannot make."""

    def __init__(self, fn: Function, layout: Layout):
        self._fn, self._layout, self._names = fn, layout, layout.names
        self._traced = jax.jit(self._over_grid)
        self._checked: set[Hashable] = set()

    def __call__(
        self, data: tuple[Any, ...], grid: dict[str, Any], progress: bool | None
    ) -> SweepResult:
        try:
            self._check_ends(data, grid)
            result = self._run(data, grid, progress)
        except TypeError as error:
            if name := self._static_axis(data, grid):
                raise TypeError(
                    f"fn uses {name} as a static value, in a shape, a count or a Python branch, "
                    "so it cannot be a sweep axis; loop over it instead."
                ) from error
            raise
        if not is_traced(result):
            self._report_failures(data, grid, result)
        return result

    def _run(
        self, data: tuple[Any, ...], grid: dict[str, Any], progress: bool | None
    ) -> SweepResult:
        if not is_eager(data, grid):
            return self._traced(data, grid)[0]
        layout, sizes = self._layout, [length(axis) for axis in grid.values()]
        data = layout.scatter(data)
        if progress is False or not (progress or any(layout.chunks)):
            return self._run_part(data, layout.scatter(grid))

        position, width = layout.parts(sizes)
        name, size, values = self._names[position], sizes[position], []
        parts = [grid | {name: take(grid[name], i)} for i in padded_indices(size, width)]
        parts = layout.scatter(parts)
        with bars.bar(math.prod(sizes), "cell", progress) as bar:
            for start, part in zip(range(0, size, width), parts, strict=True):
                values.append(self._run_part(data, part, copies=2 * len(parts) - 1).value)
                bar.update(min(width, size - start) * math.prod(sizes) // size)
        return _join(values, grid, names=self._names, position=position)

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
            trial = self if layout == self._layout else _program(self._fn, layout)
            lowered = trial._compiled(data, grid, fallbacks).jitted.lower(data, grid)
            return sweep_memory.measure(lowered, copies)

        if (seen := (kind_of((data, grid)), copies, fallbacks)) not in self._checked:
            sweep_memory.require_room(self._layout, [length(grid[k]) for k in self._names], need_of)
            self._checked.add(seen)

    def _trace(self, data: tuple[Any, ...], settings: dict[str, Any], **traced: Any) -> None:
        """Traces one cell without running it, so that ``fn``'s checks see concrete settings."""
        jax.eval_shape(lambda data, rest: self._cell(False, *data, **settings | rest), data, traced)

    def _check_ends(self, data: tuple[Any, ...], grid: dict[str, Any]) -> None:
        """Raises what ``fn`` would at the lowest and highest value of each numeric axis."""
        numeric = _numeric_axes(grid)
        for end in (np.argmin, np.argmax):
            cell = {name: int(end(axis)) for name, axis in numeric.items()}
            seen = tuple((name, numeric[name][i].item()) for name, i in cell.items())
            if seen not in self._checked:
                self._trace(data, _settings_at(grid, cell))
                self._checked.add(seen)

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

    def _report_failures(
        self, data: tuple[Any, ...], grid: dict[str, Any], result: SweepResult
    ) -> None:
        """Raises if bad input explains a NaN cell, and warns of cells that did not converge."""
        for leaf in jax.tree.leaves(result.value):
            if jnp.issubdtype(leaf.dtype, jnp.floating) and (nan := np.isnan(leaf)).any():
                cell = np.unravel_index(nan.argmax(), nan.shape)
                settings = _settings_at(grid, dict(zip(self._names, cell, strict=False)))
                concrete = jax.tree.map(jnp.asarray, data)
                jax.eval_shape(functools.partial(self._fn, *concrete, **settings))
                break
        converged = np.asarray(result._converged())
        if not converged.all():
            warn(
                f"{np.sum(~converged)} of the sweep's {converged.size} cells did not converge; "
                "best() skips them.",
                ConvergenceWarning,
            )


_program = functools.lru_cache(maxsize=64)(_Program)


@compiled
def _join(
    values: list[Any], grid: dict[str, Any], *, names: tuple[str, ...], position: int
) -> SweepResult:
    """Joins the parts of one axis, less their padding."""
    real = (slice(None),) * position + (slice(length(grid[names[position]])),)
    value = jax.tree.map(lambda *parts: jnp.concatenate(parts, position)[real], *values)
    return SweepResult._from_grid(value, {name: grid[name] for name in names})


def _numeric_axes(grid: dict[str, Any]) -> dict[str, np.ndarray]:
    return {k: np.asarray(v) for k, v in grid.items() if is_numeric_axis(v) and not is_traced(v)}


def _settings_at(grid: dict[str, Any], cell: Mapping[str, Any]) -> dict[str, Any]:
    """One cell's settings, concrete wherever the grid is. Unnamed axes take their first value."""

    def pick(axis: Any, index: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf[index]), axis)

    with jax.ensure_compile_time_eval():
        return {name: pick(axis, cell.get(name, 0)) for name, axis in grid.items()}
