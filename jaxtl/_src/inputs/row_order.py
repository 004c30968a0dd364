"""Rows are matched by position, so a pandas index that says otherwise is refused."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import narwhals.stable.v2 as nw

P = ParamSpec("P")
T = TypeVar("T")

# The arguments that have an entry for each row of one table, and those for each row of the target.
_OF_THE_ROWS = """
    x x_source y y_source weights source_weights mask labeled groups task stratify source_domains
    ratio losses scores reached outputs source_outputs target_outputs predicted predicted_source
    source_log_probs log_probs_source shared logits graph X sample_weight
"""
_OF_THE_TARGET = """
    x_target y_target target_weights target_groups predicted_target target_log_probs
    log_probs_target
"""
OF_THE_ROWS, OF_THE_TARGET = frozenset(_OF_THE_ROWS.split()), frozenset(_OF_THE_TARGET.split())


def same_row_order(fn: Callable[P, T]) -> Callable[P, T]:
    """Applies :func:`require_same_order` to the arguments of a public function that share rows."""
    names = [*inspect.signature(fn).parameters]

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        given = dict(zip(names, args, strict=False)) | kwargs
        for side in OF_THE_ROWS, OF_THE_TARGET:
            require_same_order({k: given[k] for k in names if k in side and k in given})
        return fn(*args, **kwargs)

    return call


def require_same_order(arguments: Mapping[str, Any]) -> None:
    """Refuses an index that has the first one's labels in other places. A default one has none."""
    pandas = nw.dependencies.get_pandas()
    kinds = (pandas.Series, pandas.DataFrame) if pandas else ()
    indexed = {name: v for name, v in arguments.items() if isinstance(v, kinds)}
    first, *others = indexed or [""]
    for name in others:
        rows, index = indexed[first].index, indexed[name].index
        is_default = pandas.RangeIndex(len(rows)).identical(index)
        if is_default or index.equals(rows) or not (len(index) and index.isin(rows).all()):
            continue
        fix = f"pass {name}.reindex({first}.index) to match the rows by index"
        if len(index) != len(rows):
            raise ValueError(
                f"{name} has shape {indexed[name].shape} but the data has {len(rows)} rows; {fix}."
            )
        raise ValueError(
            f"{name} has the index of {first} in another order; {fix}, or {name}.to_numpy() to "
            "match them by position."
        )
