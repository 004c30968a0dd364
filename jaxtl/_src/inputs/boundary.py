"""The boundary around every method, so that the method itself reads like its formula.

:func:`public` reads, checks, pads, runs, trims, places, marks and warns. A reader raises on a bad
concrete value, and marks a bad traced one: a float by not being finite, an id as -1, and flags by
being all False. The boundary then carries that mark to the whole result.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import Info, Result, invalid_unless, is_result
from jaxtl._src.base.scaling import with_scales
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.base.warning_types import ConvergenceWarning, warn
from jaxtl._src.inputs import readers as _readers  # noqa: F401  It registers them.
from jaxtl._src.inputs import sharded
from jaxtl._src.inputs.call import READERS, Call, Rows
from jaxtl._src.inputs.conditioning import Conditioning
from jaxtl._src.inputs.row_function import RowFunction
from jaxtl._src.inputs.row_order import same_row_order
from jaxtl._src.inputs.tables import Table
from jaxtl._src.running import flags
from jaxtl._src.running.cores import core
from jaxtl._src.running.devices import fetch, placed_with

P = ParamSpec("P")
T = TypeVar("T")
_WITH_DEFAULTS = "key", "tol", "weights", "bandwidth"  # Their readers take None too.


def public(
    rows: Rows = Rows(),  # noqa: B008
    *,
    check: Callable[[Call], Any] | None = None,
    report: Callable[..., None] | None = None,
    fix: str = "enable float64",
    name: str | None = None,
    amend: Callable[[Call, Any], Any] | None = None,
    returns: tuple[Any, ...] = (),
    jit: Callable[[Any], Any] | None = core,
    shardable: bool | str = False,
    **readers: Callable[..., Any] | None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Declares a public function, whose body is then a core.

    The body gets each argument as its reader left it, and padded. A table is a ``Sample``, which
    has its mask, survey weights and groups. Integers, booleans, text and ``None`` are static. The
    body returns its result, or a tuple of that and some evidence.

    Args:
        rows: How the method takes its tables.
        check: Refuses a size past a limit, or arguments that do not go together.
        report: ``report(call, result, *evidence)`` warns or raises. Under tracing it is not called.
        fix: What to do if the result did not converge.
        name: What warnings call the function, if that is not its own name.
        amend: ``amend(call, result)`` adds what no core may hold, such as an object of the user's.
        returns: The argument whose rows each axis of an array has; or those of a ``Result``, if
            that is not the first.
        jit: ``composite`` makes each core that the body calls a stage of its own, and ``None``
            leaves the body to run on the host.
        shardable: Whether the rows may be split across devices, or the setting that allows it.
        **readers: Readers for arguments that mean something else here. ``None`` reads nothing.
    """

    def declare(method: Callable[P, T]) -> Callable[P, T]:
        signature, run = inspect.signature(method), _as_core(method, rows, jit)

        @functools.cache
        def bound_readers() -> dict[str, Callable[[Any, Call], Any]]:
            every = READERS | readers
            return {name: _bound(every[name], v) for name, v in signature.parameters.items()}

        @functools.wraps(method)
        def function(*args: P.args, **kwargs: P.kwargs) -> T:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            call = Call(name or method.__name__, given.arguments, rows, bound_readers(), fix)
            for argument in call.given:
                call[argument]
            if call.tables:
                call.prepare()
            call.samples = [*map(call.sample, call.tables)]
            if check:
                check(call)
            result, *evidence = run(call)
            if report and not is_traced(result, evidence):
                report(call, result, *evidence)
            if isinstance(result, Result) and call.num_rows:
                result = call.padding(*returns).trim(
                    _placed(result, call) if call.tables else result
                )
            elif np.ndim(result):
                for axis, own in enumerate(returns):
                    result = call.padding(own).trim(result, axis) if own else result
            return finish(call.name, amend(call, result) if amend else result, call.fix)

        function.declared = True  # type: ignore[attr-defined]
        checked = same_row_order(function)
        return sharded.shardable(checked, shardable) if shardable else checked

    return declare


def _bound(
    reader: Callable[..., Any] | None, parameter: inspect.Parameter
) -> Callable[[Any, Call], Any]:
    """Makes a reader one of a value and the call, which leaves an optional ``None`` as it is."""
    name, optional = (
        parameter.name,
        parameter.default is None and parameter.name not in _WITH_DEFAULTS,
    )
    takes_call = reader and "call" in inspect.signature(reader).parameters

    def read(value: Any, call: Call) -> Any:
        if reader is None or (value is None and optional):
            return None
        found = reader(name, value, call) if takes_call else reader(name, value)
        if isinstance(found, Table):
            call.tables[name] = found
        return found

    return read


def _as_core(method: Callable[..., Any], rows: Rows, jit: Any) -> Callable[[Call], list[Any]]:
    """Makes the function that runs a method on a call's arguments, for its result and evidence."""

    def body(
        arrays: dict[str, Any], *, static: tuple[tuple[str, Any], ...], names: tuple[str, ...]
    ) -> Any:
        if rows.scaled:
            arrays = arrays | dict(zip(names, with_scales(*map(arrays.get, names)), strict=True))  # type: ignore[arg-type]
        return method(**arrays, **dict(static))

    body.__name__ = method.__name__
    compiled = jit(body) if jit else body

    def run(call: Call) -> list[Any]:
        arguments = call.arguments()
        static = {k: v for k, v in arguments.items() if v is None or isinstance(v, int | str)}
        arrays = {k: v for k, v in arguments.items() if k not in static}
        found = compiled(arrays, static=(*static.items(),), names=(*call.tables,))
        result, *evidence = found if type(found) is tuple else [found]
        if evidence and isinstance(evidence[0], Conditioning):
            result = evidence.pop(0).checked(result, call)
        read = (call.read | call.tables).values()  # Only the prepared rows need then be stored.
        inputs = [(v.rows, v.mask) if isinstance(v, Table) else v for v in read]
        return [guarded(result, inputs), *evidence]

    return run


def guarded(result: T, inputs: Any) -> T:
    """Spoils a result if a traced input is marked, and lets a sweep see whether it converged."""
    traced = [leaf for leaf in jax.tree.leaves(inputs) if is_traced(leaf)]
    if is_traced(info := getattr(result, "info", None)):
        return _guarded(result, traced, flags.mark(cast(Info, info).converged))
    return _guarded(result, traced, np.True_) if traced else result


@core
def _guarded(result: T, inputs: list[jax.Array], marked: Any) -> T:
    # Flag by flag, since each is batched over only the sweep axes that its input is.
    # The mark changes nothing, but whatever is kept of the result then keeps it.
    ok = functools.reduce(jnp.logical_and, map(_is_sound, inputs), marked | True)
    return invalid_unless(ok, result)


def _is_sound(leaf: jax.Array) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        # A CPU sums floats far faster than it reduces booleans, and rows first need no copy.
        return jnp.sum(0 * (leaf.sum(axis=1) if leaf.ndim > 1 else leaf)) == 0
    if jnp.issubdtype(leaf.dtype, jnp.signedinteger):
        return jnp.all(leaf >= 0)
    return leaf.any() if leaf.dtype == bool else jnp.array(True)


def _placed(result: Any, call: Call) -> Any:
    """Gives a result, and those that it holds, the data's own origin, columns and names."""
    fields = vars(result)
    changes = (
        {}
        if isinstance(result, RowFunction)
        else {name: _placed(v, call) for name, v in fields.items() if is_result(v)}
    )
    if "_columns" in fields:
        changes["_columns"] = next(filter(None, (v.columns for v in call.tables.values())), None)
    if isinstance(result, RowFunction) and result.origin is None:
        changes["origin"] = placed_with(call.table.origin, result)
    if call.kept_columns is not None:
        for name, (axis,) in result._fields_marked("columns").items():
            changes[name] = _widened(
                fields[name], call.kept_columns, axis=axis, width=len(call.table.origin)
            )
    return result._replace(**changes) if changes else result


@core
def _widened(values: jax.Array, places: jax.Array, *, axis: int, width: int) -> jax.Array:
    values = jnp.moveaxis(values, axis, 0)
    whole = jnp.zeros((width, *values.shape[1:]), values.dtype).at[places].set(values, mode="drop")
    return jnp.moveaxis(whole, 0, axis)


def finish(name: str, result: T, fix: str) -> T:
    """Warns if a result did not converge, unless it is traced and can only carry its flag."""
    info: Any = getattr(result, "info", None)
    if is_traced(info):
        flags.mark(info.converged)
    elif info is not None and not fetch(info.converged):
        info = fetch(info)
        warn(
            f"{name} did not converge (residual {info.residual:.2g} after {info.num_steps} "
            f"steps); {fix}.",
            ConvergenceWarning,
        )
    return result
