"""Traces single cells of a sweep, so that the function's own checks see concrete settings."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.tracing import is_traced
from jaxtl._src.running import fingerprints
from jaxtl._src.running.devices import fetch, is_resident
from jaxtl._src.sweeps.layout import Function, take
from jaxtl._src.sweeps.result import is_numeric_axis


def check_ends(fn: Function, data: tuple[Any, ...], grid: dict[str, Any]) -> None:
    """Raises what ``fn`` would at either end of each numeric axis."""
    if numeric := _numeric_axes(grid):
        for end in (np.argmin, np.argmax):
            _trace(fn, data, _settings_at(grid, {k: int(end(v)) for k, v in numeric.items()}))


def fingerprint(fn: Function, data: tuple[Any, ...], grid: dict[str, Any]) -> Any:
    """Of what ``fn`` computes at any cell, with every value that it closes over."""
    cell = _settings_at(grid, {})
    return fingerprints.of_closed(fingerprints.trace(lambda d, c: fn(*d, **c), data, cell)[0])


def explain_nan(fn: Function, data: tuple[Any, ...], grid: dict[str, Any], value: Any) -> None:
    """Raises if bad input explains a NaN cell. A mask that is empty there leaves it NaN."""
    for leaf in jax.tree.leaves(value):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and (nan := _is_nan(leaf)).any():
            cell = np.unravel_index(nan.argmax(), nan.shape)
            settings = _settings_at(grid, dict(zip(grid, cell, strict=False)))
            masks = {k: v for k, v in settings.items() if getattr(v, "dtype", None) == np.bool_}
            concrete = functools.partial(fn, *jax.tree.map(jnp.asarray, data), **settings)
            _trace(concrete, (), {}, **masks)
            break


def _is_nan(leaf: jax.Array) -> Any:
    return fetch(jnp.isnan(leaf)) if is_resident(leaf) else np.isnan(leaf)


@contextlib.contextmanager
def naming_static_axes(fn: Function, data: tuple[Any, ...], grid: dict[str, Any]) -> Iterator[None]:
    """Explains a ``TypeError`` that comes of tracing an axis which ``fn`` needs as a number."""
    try:
        yield
    except TypeError as error:
        if name := _static_axis(fn, data, grid):
            raise TypeError(
                f"fn uses {name} as a static value, in a shape, a count or a Python branch; "
                f"pass static=[{name!r}] to sweep."
            ) from error
        raise


def _static_axis(fn: Function, data: tuple[Any, ...], grid: dict[str, Any]) -> str | None:
    settings = _settings_at(grid, {})
    numbers = {name: axis[0].item() for name, axis in _numeric_axes(grid).items()}

    def works(**traced: Any) -> bool:
        try:
            _trace(fn, data, settings | numbers, **traced)
        except (TypeError, AttributeError):
            return False
        return True

    if not works():
        return None
    return next((name for name in numbers if not works(**{name: settings[name]})), None)


def _trace(fn: Function, data: tuple[Any, ...], settings: dict[str, Any], /, **traced: Any) -> None:
    fingerprints.trace(lambda data, rest: fn(*data, **settings | rest), data, traced)


def _numeric_axes(grid: dict[str, Any]) -> dict[str, np.ndarray]:
    return {k: fetch(v) for k, v in grid.items() if is_numeric_axis(v) and not is_traced(v)}


def _settings_at(grid: dict[str, Any], cell: Mapping[str, Any]) -> dict[str, Any]:
    """One cell's settings, concrete wherever the grid is. Unnamed axes take their first value."""

    def pick(axis: Any, index: int) -> Any:
        return jax.tree.map(lambda leaf: jax.device_put(take(leaf, index)), axis)

    with jax.ensure_compile_time_eval():
        return {name: pick(axis, cell.get(name, 0)) for name, axis in grid.items()}
