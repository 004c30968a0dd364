"""Runs a function over a grid of settings."""

import copy
import functools
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxtl._src.base.messages import shown
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import ConvergenceWarning, warn
from jaxtl._src.running import jaxprs
from jaxtl._src.running.cores import is_direct
from jaxtl._src.running.devices import fetch
from jaxtl._src.running.reuse import Results
from jaxtl._src.sweeps import cells, inputs
from jaxtl._src.sweeps import progress as bars
from jaxtl._src.sweeps.checkpoints import Store, open_stores, read_folder
from jaxtl._src.sweeps.combinations import Parts, trace_all
from jaxtl._src.sweeps.layout import Function, Layout, length
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.sweeps.static_axes import (
    StaticAxis,
    combinations,
    covering,
    require_same_shapes,
    stacked,
)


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
    """Turns ``fn(*data, **settings)`` into a function that computes every cell of a grid.

    Each axis is its own ``vmap``, so work that does not depend on an axis is done once for all of
    it. Each call computes ``fn`` as it is then, with its helpers and whatever it closes over, and
    compiles only the stages that no earlier call or combination had.

    Args:
        fn: Takes the data by position and one value of each axis by keyword, and returns a pytree.
            ``best`` skips the cells in which one of jaxtl's fits did not converge.
        grid: Maps keyword names to arrays, or pytrees of arrays, with a leading axis: numbers, keys
            or fold masks. An axis of text or functions is static; a dict of functions labels them.
        static: Further axes to loop over in Python, such as counts and sample sizes. Each
            combination of static values must give results of the same shapes.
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
        raise TypeError(f"fn is {shown(fn)}; pass a function fn(*data, **settings).")
    axes = inputs.read_grid(grid, static)
    looped = {name: axis for name, axis in axes.items() if isinstance(axis, StaticAxis)}
    mapped = {name: axis for name, axis in axes.items() if name not in looped}
    chunks, devices = inputs.read_chunk(chunk, mapped), inputs.read_devices(devices)
    layout = Layout(tuple(mapped), chunks, devices if mapped else None)
    settings = list(combinations(looped))
    functions = [functools.partial(fn, **cell) for cell in settings]
    progress, folder = bars.check(progress), read_folder(checkpoint, devices)
    in_parts = any(chunks) and (progress is not False or folder is not None)
    in_parts |= not looped and bool(progress or folder)
    total, checked = math.prod(map(length, axes.values())), set[Hashable]()

    def check_ends(data: tuple[Any, ...]) -> None:
        for cell in covering(looped):
            with cells.naming_static_axes(bound := functools.partial(fn, **cell), data, mapped):
                cells.check_ends(bound, data, mapped)

    def transformed(data: tuple[Any, ...]) -> list[Any]:
        if folder:
            raise TypeError("checkpoint needs the host; call the sweep outside jit, vmap and grad.")
        check_ends(data)
        values = []
        for function in functions:
            with cells.naming_static_axes(function, data, mapped):
                values.append(layout.map(function, data, mapped))
        require_same_shapes(settings, [value for value, _ in values], len(mapped))
        return values

    def direct(data: tuple[Any, ...]) -> list[Any]:
        parts = Parts.of(mapped, layout, data, in_parts)
        resuming = folder is not None and any(folder.iterdir())
        traced = trace_all(functions, layout, data, mapped, parts, compile_ahead=not resuming)
        require_same_shapes(settings, [one.shapes[0] for one in traced], len(mapped))
        if (computation := tuple(one.fingerprint.text for one in traced)) not in checked:
            check_ends(data)
            checked.add(computation)
        stores: Sequence[Store | None] = [None] * len(traced)
        if folder:
            identities = [cells.fingerprint(function, data, mapped) for function in functions]
            stores = open_stores(folder, data, (axes, list(axes), chunks), identities)
        values, shared = [], Results() if looped else None
        with bars.bar(total, "cell", progress if in_parts or looped else False) as bar:
            for function, one, store in zip(functions, traced, stores, strict=True):
                values.append(one.run(store, shared, bar.update))
                cells.explain_nan(function, data, mapped, values[-1])
        return values

    def run(*data: Any) -> SweepResult:
        with jaxprs.released_on_failure():
            values = (direct if is_direct() else transformed)(inputs.read_data(data))
        own = [_own_copy(axis) for axis in axes.values()]
        value, fits = stacked(values, axes)
        value = inputs.with_columns(value, data)
        result = SweepResult._from_grid(value, dict(zip(axes, own, strict=True)), fits)
        if not is_traced(result) and not (converged := fetch(result._converged())).all():
            warn(
                f"{np.sum(~converged)} of the sweep's {converged.size} cells did not converge; "
                "best() skips them.",
                ConvergenceWarning,
            )
        return result

    return run


def _own_copy(axis: Any) -> Any:
    """Numbers stay on the host as they were given, so that tables can be searched for them."""
    axis = jax.tree.map(copy.copy, axis)
    return axis if isinstance(axis, np.ndarray) and axis.ndim == 1 else jax.device_put(axis)
