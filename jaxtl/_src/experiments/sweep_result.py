"""The labelled grid of values that a sweep returns."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import (
    Info,
    Result,
    given_field,
    over_batch,
    static_field,
    summary,
    tree_mean,
)
from jaxtl._src.base.tracing import is_traced, nan_unless
from jaxtl._src.experiments import sweep_table
from jaxtl._src.inputs import checks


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

    @classmethod
    def _from_grid(cls, value: Any, grid: Mapping[str, Any]) -> Self:
        ranks = tuple(jax.tree.leaves(axis)[0].ndim for axis in grid.values())
        return cls(value=value, _names=tuple(grid), _axes=tuple(grid.values()), _ranks=ranks)

    @property
    def grid(self) -> dict[str, Any]:
        """The values along each axis, in order."""
        return dict(zip(self._names, self._axes, strict=True))

    def sel(self, **values: Any) -> Self:
        """Selects by value, as in ``sel(tau=0.5)``, and drops those axes."""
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
            result = result._without(name, _take(result.value, where))
        return result

    def mean(self, axis: str | Sequence[str]) -> Self:
        """Averages over one named axis or several.

        A cell is NaN, or unconverged, if any cell that went into it was.
        """
        result = self
        for name in (axis,) if isinstance(axis, str) or not isinstance(axis, Sequence) else axis:
            result = result._without(name, tree_mean(result.value, result._position(name)))
        return result

    def best(
        self, score: Callable[[Any], jax.Array] | None = None, *, maximize: bool = False
    ) -> tuple[dict[str, Any], Any]:
        """The settings and the value of the best cell; the first, in a tie.

        It skips cells whose score is NaN, and cells whose value holds a fit or an ``info`` that did
        not converge. If none is left it raises, or under ``jit`` returns NaN. The choice of cell
        has no gradient; the value does.

        Args:
            score: Maps ``value`` to one number for each cell. It is needed unless ``value`` holds a
                single array, beside any ``info``.
            maximize: Whether a higher score is better.
        """
        scores = self._scores(score)
        usable = ~jnp.isnan(scores) & self._converged()
        found = usable.reshape(*self._shape[: self._batch_rank], -1).any(-1)
        if not is_traced(found) and not found.all():
            raise ValueError(
                "Every cell of the sweep is NaN or did not converge; call the swept function "
                "at one setting to see why."
            )
        ranking = -scores if checks.flag("maximize", maximize) else scores
        axes, value = over_batch(_lowest, self._batch_rank)(ranking, usable, self._axes, self.value)
        return dict(zip(self._names, axes, strict=True)), value

    def to_records(self) -> list[dict[str, Any]]:
        """One dict for each cell, for ``pandas.DataFrame``. It runs on the host.

        An axis of numbers gives its value, and any other axis its position. Each leaf of ``value``
        is named by its path; a bare array is ``"value"``, also in a pair ``(loss, info)``.
        """
        if self._batch_rank:
            raise ValueError("This result is batched; pick one member with jax.tree.map first.")
        return sweep_table.records(self._labels(), self.value, np.ndindex(self._shape))

    def _repr_html_(self) -> str | None:
        """What a notebook shows. ``None`` makes it use the repr."""
        if self._batch_rank or is_traced(self):
            return None
        return sweep_table.as_html(self._labels(), self.value)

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
        """For each axis, its values if they are numbers, and otherwise their positions."""
        return {
            name: np.asarray(axis) if is_numeric_axis(axis) else np.arange(size)
            for (name, axis), size in zip(self.grid.items(), self._shape, strict=False)
        }

    def _position(self, name: str) -> int:
        if name not in self._names:
            raise ValueError(f"The sweep has no axis {name!r}; choose from {list(self._names)}.")
        return self._batch_rank + self._names.index(name)

    def _without(self, name: str, value: Any) -> Self:
        i = self._names.index(name)
        rest = {k: getattr(self, k) for k in ("_names", "_axes", "_ranks")}
        return self._replace(value=value, **{k: v[:i] + v[i + 1 :] for k, v in rest.items()})

    def _find(self, name: str, value: Any) -> int:
        size, axis = self._shape[self._position(name)], self.grid[name]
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
        """For each cell, whether every ``Info`` in its value converged."""
        flags = [node.converged for node in _nodes(self.value) if isinstance(node, Info)]
        cells = (flag.reshape(*self._shape, -1).all(-1) for flag in flags)
        return functools.reduce(jnp.logical_and, cells, jnp.ones(self._shape, bool))


def is_numeric_axis(axis: Any, batch_rank: int = 0) -> bool:
    """Whether an axis holds one number for each step, as opposed to keys, masks or pytrees."""
    return (
        isinstance(axis, jax.Array | np.ndarray)
        and axis.ndim == batch_rank + 1
        and not jnp.issubdtype(axis.dtype, jax.dtypes.prng_key)
    )


def _nodes(value: Any) -> list[Any]:
    return jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, Info))


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], tree)


@jax.jit
def _lowest(
    ranking: jax.Array, usable: jax.Array, axes: tuple[Any, ...], value: Any
) -> tuple[tuple[Any, ...], Any]:
    """The settings and value at the lowest usable cell; NaN if there is none."""
    lowest = jnp.min(jax.lax.stop_gradient(ranking), where=usable, initial=jnp.inf)
    cell = jnp.unravel_index(jnp.argmax(usable & (ranking == lowest)), ranking.shape)
    return nan_unless(usable.any(), (tuple(map(_take, axes, cell)), _take(value, cell)))
