"""The labelled grid of values that a sweep returns."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import (
    Info,
    Result,
    flag_field,
    given_field,
    over_batch,
    static_field,
    summary,
    tree_mean,
)
from jaxtl._src.base.tracing import array_module, is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch
from jaxtl._src.sweeps import table
from jaxtl._src.sweeps.static_axes import StaticAxis
from jaxtl._src.sweeps.statistics import lowest, lowest_along, reduced


class SweepResult(Result, tag="jaxtl/sweep"):
    """Values over a grid with named axes, as :func:`sweep` returns them.

    A result that was itself batched by ``vmap`` keeps its batch axes in front of the grid's.

    Attributes:
        value: What the swept function returned. Each leaf leads with the axes, in the grid's order.
    """

    value: Any
    # Tuples rather than a dict, whose keys jit would sort, silently transposing the axes.
    _names: tuple[str, ...] = static_field()
    _axes: tuple[Any, ...] = given_field()
    _ranks: tuple[int, ...] = static_field()  # Of each axis's first leaf, before any batching.
    # For each cell, whether the fits inside the function converged; None if that is not known.
    _fits_converged: jax.Array | None = flag_field()

    @classmethod
    def _from_grid(cls, value: Any, grid: Mapping[str, Any], converged: Any = None) -> Self:
        ranks = tuple(jax.tree.leaves(axis)[0].ndim for axis in grid.values())
        return cls(
            value=value,
            _names=tuple(grid),
            _axes=tuple(grid.values()),
            _ranks=ranks,
            _fits_converged=converged,
        )

    @property
    def grid(self) -> dict[str, Any]:
        """The values along each axis, in order. A static axis's are a tuple."""
        axes = (v.values if isinstance(v, StaticAxis) else jax.device_put(v) for v in self._axes)
        return dict(zip(self._names, axes, strict=True))

    def sel(self, **values: Any) -> Self:
        """Selects by value or label, as in ``sel(tau=0.5)``, and drops those axes."""
        return self.isel(**{name: self._find(name, value) for name, value in values.items()})

    def isel(self, **indices: int) -> Self:
        """Selects by position, as in ``isel(tau=3)``, and drops those axes."""
        result = self
        for name, index in indices.items():
            position = result._position(name)
            size = result._shape[position]
            index = checks.count(f"The index for {name}", index, -size)
            if index >= size:
                raise ValueError(f"The index for {name} is {index}; pass one below {size}.")
            where = (slice(None),) * position + (index,)
            result = result._without(name, *_take((result.value, result._fits_converged), where))
        return result

    def mean(self, axis: str | Sequence[str]) -> Self:
        """Averages over one named axis or several.

        A cell is NaN, or unconverged, if any cell that went into it was.
        """
        result = self
        for name in _names(axis):
            result = result._dropping(name, tree_mean(result.value, result._position(name)))
        return result

    def median(self, axes: str | Sequence[str]) -> Self:
        """The median over one named axis or several. A cell is NaN if any that went into it was."""
        return self._dropping(axes, reduced(self.value, self._positions(axes), jnp.median))

    def std(self, axis: str | Sequence[str]) -> Self:
        """The standard deviation over one named axis or several, with ``n - 1``."""
        return self._spread(axis, of_mean=False)

    def sem(self, axis: str | Sequence[str]) -> Self:
        """The standard error of :meth:`mean`: :meth:`std` over the root of the number of values."""
        return self._spread(axis, of_mean=True)

    def select(
        self,
        axes: str | Sequence[str],
        score: Callable[[Any], jax.Array] | None = None,
        *,
        maximize: bool = False,
    ) -> Self:
        """Tunes along some axes: for each cell of the others, the value at the best along these.

        So a validation loss can choose for each seed, and the test loss beside it be reported. It
        skips cells as :meth:`best` does, and where none is left gives NaN.

        Args:
            axes: One name or several. They are dropped.
            score: As in :meth:`best`.
            maximize: Whether a higher score is better.
        """
        positions = self._positions(axes)
        value = lowest_along(*self._ranking(score, maximize), self.value, axes=positions)
        return self._replace(_fits_converged=None)._dropping(axes, value)

    def argbest(
        self,
        axes: str | Sequence[str],
        score: Callable[[Any], jax.Array] | None = None,
        *,
        maximize: bool = False,
    ) -> Self:
        """The settings that :meth:`select` chooses, with the same arguments. It runs on the host.

        The result has the other axes, and its ``value`` maps each of ``axes`` to the chosen numbers
        or labels. An axis of keys or masks gives positions. Where no cell is usable, the entry is
        NaN.
        """
        labels, places = self._unbatched()._labels(), np.indices(self._shape, np.float32)
        found = fetch(
            lowest_along(*self._ranking(score, maximize), [*places], axes=self._positions(axes))
        )

        def chosen(name: str) -> np.ndarray:
            place, own = found[self._position(name)], labels[name]
            if np.isnan(place).any():
                own = np.append(own.astype(object if own.dtype.kind == "U" else own.dtype), np.nan)
            return np.asarray(own[np.nan_to_num(place, nan=-1).astype(int)])

        return self._replace(_fits_converged=None)._dropping(
            axes, {name: chosen(name) for name in _names(axes)}
        )

    def best(
        self, score: Callable[[Any], jax.Array] | None = None, *, maximize: bool = False
    ) -> tuple[dict[str, Any], Any]:
        """The settings and the value of the best cell; the first, in a tie.

        It skips cells whose score is NaN, and cells in which a fit did not converge. If none is
        left it raises, or under ``jit`` returns NaN. The choice of cell has no gradient; the value
        does.

        Args:
            score: Maps ``value`` to one number for each cell. It is needed unless ``value`` holds a
                single array, beside any ``info``.
            maximize: Whether a higher score is better.
        """
        ranking, usable = self._ranking(score, maximize)
        found = usable.reshape(*self._shape[: self._batch_rank], -1).any(-1)
        if not is_traced(found) and not found.all():
            raise ValueError(
                "Every cell of the sweep is NaN or did not converge; call the swept function "
                "at one setting to see why."
            )
        axes = tuple(v.positions if isinstance(v, StaticAxis) else v for v in self._axes)
        axes, value = over_batch(lowest, self._batch_rank)(ranking, usable, (axes, self.value))
        pairs = zip(self._axes, axes, strict=True)
        chosen = (
            axis.at(found) if isinstance(axis, StaticAxis) else found for axis, found in pairs
        )
        return dict(zip(self._names, chosen, strict=True)), value

    def to_records(self) -> list[dict[str, Any]]:
        """One dict for each cell, for ``pandas.DataFrame``. It runs on the host.

        An axis of numbers gives its value, a static one its label, and any other its position. Each
        leaf of ``value`` is named by its path; a bare array is ``"value"``, also in a pair ``(loss,
        info)``.
        """
        return table.records(self._unbatched()._labels(), self.value, np.ndindex(self._shape))

    def to_xarray(self) -> Any:
        """An ``xarray.Dataset``, or for a bare array a ``DataArray``, labelled as records are."""
        return table.as_xarray(self._unbatched()._labels(), self.value)

    def _unbatched(self) -> Self:
        if self._batch_rank:
            raise ValueError("This result is batched; pick one member with jax.tree.map first.")
        return self

    def _ranking(self, score: Any, maximize: bool) -> tuple[jax.Array, jax.Array]:
        """For each cell, a number that is less for better, and whether the cell is usable."""
        scores = self._scores(score)
        return -scores if checks.flag("maximize", maximize) else scores, ~jnp.isnan(
            scores
        ) & self._converged()

    def _spread(self, axis: str | Sequence[str], of_mean: bool) -> Self:
        positions = self._positions(axis)
        if (count := math.prod(self._shape[i] for i in positions)) < 2:
            raise ValueError(f"The axis {axis!r} has one value, and a spread needs two or more.")
        divisor = count**0.5 if of_mean else 1
        return self._dropping(
            axis,
            reduced(self.value, positions, lambda *v: jnp.std(*v, ddof=1) / divisor),  # type: ignore[misc]
        )

    def _positions(self, axes: str | Sequence[str]) -> tuple[int, ...]:
        return tuple(sorted(map(self._position, _names(axes))))

    def _dropping(self, axes: str | Sequence[str], value: Any) -> Self:
        """A cell that is left converged if all that went into it did."""
        fits, positions = self._fits_converged, self._positions(axes)
        fits = fits if fits is None else array_module(fits).asarray(fits).all(positions)
        return functools.reduce(
            lambda result, name: result._without(name, value, fits), _names(axes), self
        )

    def _repr_html_(self) -> str | None:
        """What a notebook shows. ``None`` makes it use the repr."""
        if self._batch_rank or is_traced(self):
            return None
        return table.as_html(self._labels(), self.value)

    def __repr__(self) -> str:
        sizes = zip(self._names, self._shape[self._batch_rank :], strict=True)
        return f"SweepResult(axes={dict(sizes)}, value={summary(self.value)})"

    @property
    def _batch_rank(self) -> int:
        return jax.tree.leaves(self._axes)[0].ndim - self._ranks[0] if self._axes else 0

    @property
    def _shape(self) -> tuple[int, ...]:
        """The batch axes, then the grid's."""
        rank, shapes = self._batch_rank, [jax.tree.leaves(axis)[0].shape for axis in self._axes]
        return (*shapes[0][:rank], *(shape[rank] for shape in shapes)) if shapes else ()

    def _labels(self) -> dict[str, np.ndarray]:
        """For each axis, its labels or numbers, and failing those their positions."""

        def labels(axis: Any, size: int) -> np.ndarray:
            if isinstance(axis, StaticAxis):
                mixed = len(set(map(type, axis.labels))) > 1  # NumPy would make them all text.
                return np.array(axis.labels, object if mixed else None)
            return np.asarray(axis) if is_numeric_axis(axis) else np.arange(size)

        return dict(zip(self._names, map(labels, self._axes, self._shape), strict=True))

    def _position(self, name: str) -> int:
        if name not in self._names:
            raise ValueError(f"The sweep has no axis {name!r}; choose from {list(self._names)}.")
        return self._batch_rank + self._names.index(name)

    def _without(self, name: str, value: Any, converged: Any) -> Self:
        i = self._names.index(name)
        rest = {k: getattr(self, k) for k in ("_names", "_axes", "_ranks")}
        rest = {k: v[:i] + v[i + 1 :] for k, v in rest.items()}
        return self._replace(value=value, _fits_converged=jax.device_put(converged), **rest)

    def _find(self, name: str, value: Any) -> int:
        size, axis = self._shape[self._position(name)], self._axes[self._names.index(name)]
        if isinstance(axis, StaticAxis):
            return axis.find(name, value)
        if is_traced(axis, value) or not is_numeric_axis(axis, self._batch_rank):
            raise TypeError(f"{name} is not an axis of concrete numbers; select it with isel.")
        values = np.asarray(axis).reshape(-1, size)
        gaps = np.where(values == value, 0, np.abs(values - np.float64(value))).max(axis=0)
        index = int(np.nan_to_num(gaps, nan=np.inf).argmin())
        # Rounding may have moved a float, such as the zero of a linspace, a little.
        spacing = np.abs(np.diff(values[0].astype(float))).min() if size > 1 else 0
        close = 1e-5 * abs(value) + 1e-12 * spacing if values.dtype.kind == "f" else 0
        if not gaps[index] <= close:
            raise ValueError(f"The sweep has no {name}={value}; choose from {values[0]}.")
        return index

    def _scores(self, score: Callable[[Any], jax.Array] | None) -> jax.Array:
        if score is None:
            arrays = [node for node in _nodes(self.value) if not isinstance(node, Info)]
            if len(arrays) != 1:
                raise ValueError(
                    f"The value holds {len(arrays)} arrays; pass score, a function from the value "
                    "to the one to rank by."
                )
            scores = arrays[0]
        else:
            scores = jnp.asarray(score(self.value))
        if scores.shape != self._shape:
            raise ValueError(
                f"score has shape {scores.shape} but the grid has shape {self._shape}; "
                "pass a score that gives one number for each cell."
            )
        return scores.astype(float)

    def _converged(self) -> jax.Array:
        """For each cell, whether its fits, and every ``Info`` in its value, converged."""
        flags = [node.converged for node in _nodes(self.value) if isinstance(node, Info)]
        flags += [] if self._fits_converged is None else [self._fits_converged]
        return _all_in_cells(flags, shape=self._shape)


@core
def _all_in_cells(flags: list[jax.Array], *, shape: tuple[int, ...]) -> jax.Array:
    cells = (flag.reshape(*shape, -1).all(-1) for flag in flags)
    return functools.reduce(jnp.logical_and, cells, jnp.ones(shape, bool))


def is_numeric_axis(axis: Any, batch_rank: int = 0) -> bool:
    """Whether an axis holds one number for each step, as opposed to keys, masks or pytrees."""
    return (
        isinstance(axis, jax.Array | np.ndarray)
        and axis.ndim == batch_rank + 1
        and not jnp.issubdtype(axis.dtype, jax.dtypes.prng_key)
    )


def _names(axes: str | Sequence[str]) -> list[str]:
    return (
        [axes]
        if isinstance(axes, str) or not isinstance(axes, Sequence)
        else list(dict.fromkeys(axes))
    )


def _nodes(value: Any) -> list[Any]:
    return jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, Info))


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], tree)
