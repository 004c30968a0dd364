"""The sizes past which a dense method refuses to start, rather than exhaust memory or patience."""

from jaxtl._src.base.design import is_matrix_free
from jaxtl._src.inputs.call import Call

MAX_SIDE = 20_000  # Of a matrix that is factored.
MAX_ENTRIES = 2 * 10**9  # Of one array: 8 GB in float32.
MAX_PAIRS = 25 * 10**10  # Of rows that are compared a block at a time: many minutes on a CPU.


def at_most(name: str, size: int, unit: str, limit: int, fix: str) -> None:
    """Refuses a size above its limit."""
    if size > limit:
        raise ValueError(f"{name} has {size:,} {unit}, and the limit is {limit:,}; {fix}.")


def entries(name: str, shape: tuple[int, int], fix: str) -> None:
    """Refuses an array that is too large to hold whole."""
    at_most(
        f"{name}, {shape[0]:,} by {shape[1]:,},", shape[0] * shape[1], "entries", MAX_ENTRIES, fix
    )


def pairs(name: str, first: int, second: int, fix: str) -> None:
    """For work that compares every row of one set with every row of another."""
    at_most(name, first * second, "pairs of rows to compare", MAX_PAIRS, fix)


def features(name: str, width: int, count: int = 1) -> None:
    """For a method that factors ``count`` matrices with a row and a column for each feature."""
    limit = min(MAX_SIDE, int((MAX_ENTRIES / count) ** 0.5))
    fix = "reduce them first, as with fit_kernel_features, or fit by gradient steps with train"
    at_most(name, width, "features", limit, fix)


def square(call: Call) -> None:
    """For a method that factors one such matrix, or one for each class."""
    features(call.table.name, call.width, call["num_classes"] or 1)


def linear(call: Call) -> None:
    """:func:`square`, unless the rows are fitted by products alone."""
    if not is_matrix_free(call.table.rows):
        square(call)


def centers(name: str, count: int, num_rows: int) -> None:
    """For a method that holds a kernel between its centres, and between them and the rows."""
    fix = "pass fewer; a few hundred are usually enough"
    at_most(name, count, "centres", min(MAX_SIDE, MAX_ENTRIES // num_rows), fix)


def all_pairs(call: Call, fix: str = "pass a subsample") -> None:
    """For a method that compares the first table's rows with those of all the tables."""
    pairs(call.name, call.num_rows, call.all_rows, fix)
