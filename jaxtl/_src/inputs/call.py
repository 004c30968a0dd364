"""One call of a public function, whose arguments are read once each, as they are asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxtl._src.base import shards
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import compacted, zeroed
from jaxtl._src.base.tracing import array_module
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.groups import with_copies
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.rounding import made_constant
from jaxtl._src.inputs.row_order import OF_THE_ROWS, OF_THE_TARGET
from jaxtl._src.inputs.tables import Table
from jaxtl._src.inputs.targets import ordinary_rows
from jaxtl._src.running.cores import core

R = TypeVar("R", bound=Callable[..., Any])
_WEIGHTS_AND_GROUPS = "source_weights", "groups", "target_weights", "target_groups"
_WIDE = 256  # Columns. A table with more, and with fewer rows, has a matrix of its rows factored.
_MOST_COPIES = 10  # On average, that one row of a weighted sample may stand for.

# For each argument's name, ``reader(name, value)`` or ``reader(name, value, call)``.
READERS: dict[str, Callable[..., Any]] = {}


def reads(*names: str) -> Callable[[R], R]:
    """Makes a function the reader of the arguments with those names."""

    def register(reader: R) -> R:
        READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


class Rows(NamedTuple):
    """How a method takes its tables.

    Attributes:
        sparse: Whether a wide sparse matrix stays sparse.
        scaled: Whether each sample has its ``scales``.
        copies: Whether each sample has its ``copies``.
        quadratic: Whether the work grows with the square of the rows, so that padding is dear.
        centered: Whether an origin is subtracted.
        separate: Whether each table has an origin of its own, however far apart they lie.
    """

    sparse: bool = False
    scaled: bool = False
    copies: bool = False
    quadratic: bool = False
    centered: bool = True
    separate: bool = False


class Call:
    """``call[name]`` is an argument as its reader checked it, or ``None`` if there is none.

    Attributes:
        name: The function's name.
        given: The arguments as they came, with their defaults.
        rows: How the method takes its tables. A reader may amend it.
        fix: What to do if the result did not converge.
        tables: The tables that have been read, in order.
        num_rows: The length of the first argument that has rows.
        kept_columns: The places of the columns that are left, if empty sparse ones were dropped.
        lengths: Those of any other arguments that have rows of their own.
        read: The arguments that have been read.
        samples: The tables as the method got them.
    """

    def __init__(
        self, name: str, given: dict[str, Any], rows: Rows, readers: dict[str, Any], fix: str
    ):
        self.name, self.given, self.rows, self._readers, self.fix = name, given, rows, readers, fix
        self.tables: dict[str, Table] = {}
        self.num_rows: int = None  # type: ignore[assignment]
        self.kept_columns: jax.Array | None = None
        self.lengths: dict[str, int] = {}
        self.read: dict[str, Any] = {}
        self.samples: list[Sample] = []

    def __getitem__(self, name: str) -> Any:
        if name not in self.read and name in self.given:
            self.read[name] = self._readers[name](self.given[name], self)
        return self.read.get(name)

    @property
    def table(self) -> Table:
        """The first table, whose origin and columns the others share."""
        return next(iter(self.tables.values()))

    @property
    def width(self) -> int:
        """The number of columns that the method gets."""
        return self.table.rows.shape[1]

    @property
    def all_rows(self) -> int:
        """The rows of all the tables together."""
        return sum(len(table.rows) for table in self.tables.values())

    def counted(self, num_rows: int) -> int:
        """The number of rows, which the first argument that has any sets."""
        self.num_rows = num_rows if self.num_rows is None else self.num_rows
        return self.num_rows

    def length(self, name: str) -> int:
        """The number of rows that an argument has an entry for."""
        table = self.tables.get(name) or self._target(name)
        return len(table.rows) if table else self.lengths.get(name, self.num_rows)

    def mask(self, name: str) -> jax.Array | None:
        """Which of those rows are present."""
        table = self.tables.get(name) or self._target(name)
        return table.mask if table else self["mask"]

    def _target(self, name: str) -> Table | None:
        return (
            [*self.tables.values()][1] if len(self.tables) > 1 and name in OF_THE_TARGET else None
        )

    def padding(self, name: str = "") -> Padding:
        """The padding of an argument's rows; by default, of the first argument's."""
        lengths = [len(table.rows) for table in self.tables.values()] or [0]
        wide = bool(lengths[1:]) and len(self.table.origin) > max(min(lengths), _WIDE)
        return Padding.of(self.length(name), max(lengths), fine=self.rows.quadratic or wide)

    def prepare(self) -> None:
        """Does to all the tables together what no one reader could."""
        names, parts = [*self.tables], [table.rows for table in self.tables.values()]
        first = self.table
        if (
            first.is_sparse
            and 4 * sum(v._filled[1] for v in parts) <= 3 * len(first.origin)
            and self.given.get("source_coef") is None
        ):
            found, self.kept_columns = compacted([Padding.of(len(v))(v) for v in parts])
            parts = [
                new._replace(shape=(len(old), new.shape[1]))
                for new, old in zip(found, parts, strict=True)
            ]
        elif not (first.is_sparse or self.rows.separate or first.given is None):
            data = parts, first.origin, first.mask
            if not checks.off_host(data):
                parts = made_constant(*data, first.given.dtype)
            elif parts[1:]:  # Rounding shows a false shift, but in one table it is only noise.
                parts = _made_constant(*data)
        self.tables = {
            name: self.tables[name]._replace(rows=rows)
            for name, rows in zip(names, parts, strict=True)
        }
        self._mask_huge_rows()

    def _mask_huge_rows(self) -> None:
        """On the host, masks each row of weight zero that is so large that it would overflow."""
        name = "y" if "y" in self.given else "y_source"
        table, y, weights = (
            self.table,
            self[name],
            self["ratio" if "ratio" in self.given else "weights"],
        )
        if y is None or weights is None or checks.off_host(table.rows, y, weights) or weights.all():
            return
        keep = ordinary_rows(table.rows, y, weights) & (True if table.mask is None else table.mask)
        self.tables[next(iter(self.tables))] = table._replace(
            rows=zeroed(table.rows, keep), mask=keep
        )
        self.read |= {name: y._replace(values=np.where(keep, y.values.T, 0).T), "mask": keep}

    def arguments(self) -> dict[str, Any]:
        """What the method gets: padded arguments, with each table as a ``Sample``."""
        if self.rows.copies:
            count = 1 + ("x_target" in self.tables)
            self.samples[:count] = with_copies(*self.samples[:count])
        found = self.read | dict(zip(self.tables, self.samples, strict=True))
        for name in found.keys() & (OF_THE_ROWS | OF_THE_TARGET) - self.tables.keys():
            padding = self.padding(name)
            if self.tables and name in _WEIGHTS_AND_GROUPS:
                found[name] = None
            else:
                found[name] = (padding.mask if name == "mask" else padding)(found[name])
        return found

    def sample(self, name: str) -> Sample:
        """A table, padded, with its survey weights and groups."""
        table, padding = self.tables[name], self.padding(name)
        names = _WEIGHTS_AND_GROUPS[:2] if table is self.table else _WEIGHTS_AND_GROUPS[2:]
        weights, groups = (self[v] for v in names)
        x, mask = table.rows, table.mask
        if weights is not None:
            x, weights, mask = (_on_device if checks.off_host(x, weights) else _as_copies)(
                x, weights, mask
            )
        sample = Sample(
            padding(x), padding.mask(mask), *padding((weights, groups)), origin=table.origin
        )
        return sample if self.given.get("kernel") is None else _filled(sample)


def _as_copies(x: Any, weights: Any, mask: Any) -> tuple[Any, Any, Any]:
    """Whole weights are copies. Weights on any other scale must not claim far more rows."""
    xp, used = array_module(weights, x), (weights != 0) & (True if mask is None else mask)
    mean = xp.sum(weights / len(x)) * (len(x) / xp.sum(used, dtype=weights.dtype))
    return (
        zeroed(x, used),
        xp.where(used, weights, 0) * (xp.clip(mean, 1, _MOST_COPIES) / mean),
        used,
    )


_on_device = core(_as_copies)


@core
def _made_constant(tables: list[jax.Array], origin: jax.Array, mask: jax.Array | None) -> list[Any]:
    return made_constant(tables, origin, mask, origin.dtype)


@core
def _filled(sample: Sample) -> Sample:
    """Repeats a row in the masked ones, since a kernel such as the cosine is undefined at zero."""
    return sample._replace(rows=sample.masked(sample.rows, shards.first(sample.rows, sample.mask)))
