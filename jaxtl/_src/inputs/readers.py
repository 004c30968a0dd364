"""The reader of each argument name. A reader raises on a bad value, or marks a bad traced one.

Those of ``graph``, ``bandwidth``, ``task`` and a few others are beside the types that they give.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks, frames, limits, tables
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.inputs.groups import read_groups
from jaxtl._src.inputs.sparse import is_sparse
from jaxtl._src.inputs.tables import Table
from jaxtl._src.inputs.targets import Targets, read_targets

positive = partial(checks.setting, positive=True)
share = partial(checks.setting, high=1)
reads("ridge", "lam", "shared_lam", "slack", "agreement", "l1", "threshold", "unlabeled_weight")(
    checks.setting
)
reads("epsilon", "shrinkage", "max_weight", "num_source", "num_target")(positive)
reads("tau", "alpha", "mixing", "source_share")(share)
reads("level", "coverage")(checks.fraction)
reads("taus", "alphas")(partial(checks.setting_grid, high=1))
reads("ridges")(checks.setting_grid)
reads("tol")(checks.tolerance)
reads("max_steps", "k", "num_tasks", "num_components", "num_clusters", "num_starts")(checks.count)
reads("num_rounds", "num_centers")(partial(checks.count, minimum=0))
reads("num_classes", "num_folds")(partial(checks.count, minimum=2))
reads("fit_intercept", "approximate")(checks.flag)


def tolerance_or_none(name: str, value: ArrayLike | None) -> jax.Array | None:
    """Leaves the default to the method, for one whose solvers each have their own."""
    return None if value is None else checks.tolerance(name, value)


@reads("key")
def _key(_: str, value: Any) -> jax.Array:
    return checks.key(value)


@reads(
    "x",
    "x_source",
    "x_target",
    "x_unlabeled",
    "x_new",
    "z",
    "samples",
    "source_outputs",
    "target_outputs",
)
def table(name: str, value: ArrayLike, call: Call) -> Table:
    """Reads the first table about its own origin, and any later one like the first."""
    if call.tables and not call.rows.separate:
        return tables.read_like(name, value, call.table)
    array, columns = tables.matrix(name, value, call.rows.sparse), frames.column_names(value)
    if call.tables:
        tables.same_features(name, array, columns, call.table)
    call.counted(array.shape[0])
    # A user's kernel takes raw rows, and traced sparse rows cannot gain entries.
    raw = call.given.get("kernel") is not None or (
        is_sparse(array) and is_traced(call.given.get("x_target"))
    )
    center = call.rows.centered and call["fit_intercept"] is not False and not raw
    return tables.read(name, array, None if call.tables else call["mask"], columns, center=center)


@reads("mask", "labeled", "reached")
def _flags(name: str, value: ArrayLike, call: Call) -> jax.Array:
    meaning = {"mask": "to keep", "labeled": "with a label", "reached": "reached"}[name]
    return checks.flags(name, value, call.num_rows, meaning)


@reads("y", "y_source")
def targets(name: str, value: ArrayLike, call: Call) -> Targets:
    """Reads values, or with ``num_classes`` class ids, at the rows that are kept or labelled."""
    known = call["labeled" if "labeled" in call.given else "mask"]
    center = call["fit_intercept"] is not False
    return read_targets(name, value, call.num_rows, known, call["num_classes"], center=center)


def _vector(name: str, value: ArrayLike, call: Call) -> Any:
    array = checks.vector(name, checks.numeric(name, value, stay=True), call.length(name))
    call.counted(len(array))
    return array


@reads("losses", "scores", "logits")
def _numbers(name: str, value: ArrayLike, call: Call) -> jax.Array:
    return checks.finite(name, _vector(name, value, call), call["mask"])


@reads("weights", "ratio", "source_weights", "target_weights")
def weights(
    name: str, value: ArrayLike | None, call: Call, allow_all_zero: bool = False
) -> jax.Array:
    """Reads non-negative weights, which by default are ones."""
    array = _vector(name, np.ones(call.num_rows) if value is None else value, call)
    return checks.weights(name, array, None, call.mask(name), allow_all_zero=allow_all_zero)


any_weights = partial(weights, allow_all_zero=True)


@reads("groups", "target_groups", "stratify")
def _groups(name: str, value: Any, call: Call) -> jax.Array:
    known = call["labeled"] if "labeled" in call.given else call.mask(name)
    return read_groups(name, value, call.length(name), known)


@reads("num_features", "rank", "kernel_features")
def _number_of_centers(name: str, value: int, call: Call) -> int:
    """Reads how many rows become centres, which is at most all of them."""
    count = min(checks.count(name, value), call.all_rows)
    limits.centers(name, count, count if name == "num_features" else call.num_rows)
    return count
