"""Runs a function over a grid of settings as one compiled program."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxtl._src.base.tracing import is_eager, is_traced
from jaxtl._src.base.warning_types import ConvergenceWarning, warn
from jaxtl._src.sweeps import progress as bars
from jaxtl._src.sweeps import sweep_inputs
from jaxtl._src.sweeps.checkpoints import Store, open_stores, read_folder
from jaxtl._src.sweeps.static_axes import (
    Bound,
    StaticAxis,
    combinations,
    require_same_shapes,
    stacked,
)
from jaxtl._src.sweeps.sweep_layout import Function, Layout, length
from jaxtl._src.sweeps.sweep_program import grid_program
from jaxtl._src.sweeps.sweep_result import SweepResult


def sweep(
    fn: Function,
    grid: Mapping[str, Any],
    *,
    static: str | Sequence[str] = (),
    checkpoint: str | os.PathLike[str] | None = None,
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
            or fold masks. An axis of text or functions is static; a dict of functions labels them.
        static: Further axes to loop over in Python, such as counts and sample sizes. Each
            combination of static values compiles once, and must give results of the same shapes.
        checkpoint: A folder in which to keep each finished part, so that the same call resumes a
            run that was killed. The parts are the static combinations and the chunks, or with
            neither, tenths of the first axis. A folder from any other sweep is refused.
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
    axes = sweep_inputs.read_grid(grid, static)
    looped = {name: axis for name, axis in axes.items() if isinstance(axis, StaticAxis)}
    mapped = {name: axis for name, axis in axes.items() if name not in looped}
    chunks, devices = sweep_inputs.read_chunk(chunk, mapped), sweep_inputs.read_devices(devices)
    layout = Layout(tuple(mapped), chunks, devices if mapped else None)
    cells = list(combinations(looped))
    programs = [grid_program(Bound(fn, cell), layout) for cell in cells]
    progress, folder = bars.check(progress), read_folder(checkpoint, devices)
    in_parts = any(chunks) and (progress is not False or folder is not None)
    in_parts |= not looped and bool(progress or folder)
    total = math.prod(map(length, axes.values()))

    def run(*data: Any) -> SweepResult:
        data = sweep_inputs.read_data(data)
        require_same_shapes(cells, [program.check(data, mapped) for program in programs])
        stores: Sequence[Store | None] = [None] * len(programs)
        if folder:
            identities = [program.identity(data, mapped) for program in programs]
            stores = open_stores(folder, data, (axes, list(axes), chunks), identities)
        shown = progress if is_eager(data, mapped) and (in_parts or looped) else False
        with bars.bar(total, "cell", shown) as bar:
            pairs = zip(programs, stores, strict=True)
            values = [
                program.run(data, mapped, in_parts, store, bar.update) for program, store in pairs
            ]
        own = jax.device_put(jax.tree.map(copy.copy, list(axes.values())))
        result = SweepResult._from_grid(stacked(values, axes), dict(zip(axes, own, strict=True)))
        if not is_traced(result) and not (converged := np.asarray(result._converged())).all():
            warn(
                f"{np.sum(~converged)} of the sweep's {converged.size} cells did not converge; "
                "best() skips them.",
                ConvergenceWarning,
            )
        return result

    return run
