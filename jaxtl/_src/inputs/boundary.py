"""What surrounds every compiled core, so that the core itself reads like its formula.

The checks raise on a bad concrete value, and mark a bad traced one: a float as NaN, an id as -1,
and flags by being all False. :func:`run` carries a mark to the whole result. :func:`finish` warns,
and moves the result from the table's origin to the data's own coordinates.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.reductions import some
from jaxtl._src.base.results import Info, Result, is_result
from jaxtl._src.base.tracing import is_traced, nan_unless
from jaxtl._src.base.warning_types import ConvergenceWarning, warn
from jaxtl._src.running import flags
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound=Any)


def run(core: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls a core. If a traced argument is marked as bad, the result is NaN and unconverged."""
    result = core(*args, **kwargs)
    traced = [leaf for leaf in jax.tree.leaves(args) if is_traced(leaf)]
    first: Any = result[0] if isinstance(result, tuple) else result
    info = getattr(first, "info", None)
    if is_traced(info):
        return _guarded(result, traced, flags.mark(cast(Info, info).converged))
    return _guarded(result, traced, np.True_) if traced else result


def finish(name: str, result: R, table: Any, fix: str) -> R:
    """Warns if a fit did not converge, unless it is traced and can only carry its flag.

    A result that takes new rows is placed at the ``table`` that it was fitted on.
    """
    info = result.info
    if is_traced(info):
        flags.mark(info.converged)
    elif not (info := fetch(info)).converged:
        warn(
            f"{name} did not converge (residual {info.residual:.2g} after {info.num_steps} "
            f"steps); {fix}.",
            ConvergenceWarning,
        )
    return result if table is None else result._placed(table)


@core
def _guarded(result: T, inputs: list[jax.Array], marked: Any) -> T:
    # Flag by flag, since each is batched over only the sweep axes that its input is.
    # The mark changes nothing, but whatever is kept of the result then keeps it.
    ok = functools.reduce(jnp.logical_and, map(_is_sound, inputs), marked | True)
    return invalid_unless(ok, result)


def _is_sound(leaf: jax.Array) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return ~some(jnp.isnan(leaf))
    if jnp.issubdtype(leaf.dtype, jnp.signedinteger):
        return ~some(leaf < 0)
    return some(leaf) if leaf.dtype == bool else jnp.array(True)


def invalid_unless(ok: jax.Array, tree: T) -> T:
    """Unless ``ok``, makes numbers NaN, class ids -1 and flags False."""

    def invalidate(node: Any) -> Any:
        if not isinstance(node, Result):
            return nan_unless(ok, node)
        spared = node._fields_marked("static") | node._fields_marked("given")
        changes = {k: invalid_unless(ok, v) for k, v in vars(node).items() if k not in spared}
        changes |= {k: jnp.where(ok, changes[k], -1) for k in node._fields_marked("labels")}
        changes |= jax.tree.map(
            lambda v: v & ok, {k: changes[k] for k in node._fields_marked("flag")}
        )
        return node._replace(**changes)

    return jax.tree.map(invalidate, tree, is_leaf=is_result)
