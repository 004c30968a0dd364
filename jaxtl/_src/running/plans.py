"""The runner: cuts a jaxpr at the calls of cores, and runs the stages one after another.

A stage is known by what it computes and by its shapes, so any call or sweep that holds it shares
its program. A short ``scan`` around a core is driven from the host, for that reason.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import NamedSharding

from jaxtl._src.running import devices, fingerprints, jaxprs, programs
from jaxtl._src.running.programs import Program

_MOST_TURNS = 128  # Of nested loops on the host. Longer ones are compiled whole.
_USUAL_SETTINGS = {
    "jax_debug_infs": False,
    "jax_debug_nans": False,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_disable_jit": False,
    "jax_threefry_partitionable": True,
}


def is_unusual(args: Sequence[Any]) -> bool:
    """Whether to leave work to plain ``jax.jit``: a mesh, a reference, or a changed setting."""
    if any(getattr(jax.config, name) != usual for name, usual in _USUAL_SETTINGS.items()):
        return True
    meshes = (isinstance(getattr(v, "sharding", None), NamedSharding) for v in args)
    in_mesh = not jax.sharding.get_abstract_mesh().empty
    return in_mesh or any(meshes) or any(isinstance(v, jax.Ref) for v in args)


class Task(Protocol):
    """What a plan runs at one step. Each takes its arguments, or stand-ins ``like`` them."""

    def programs(self, like: Sequence[Any]) -> Iterator[Program]:
        """Starts to compile it, without its rare branches."""

    def working_bytes(self, like: Sequence[Any]) -> float:
        """What it allocates beside its inputs and outputs."""

    def run(self, args: Sequence[Any]) -> list[Any]:
        """Computes the task's outputs."""


class Step(NamedTuple):
    """A task with its place in a plan. ``jaxpr`` is what it computes."""

    task: Task
    jaxpr: Jaxpr
    inputs: list[Var]
    outputs: list[Var]


class Plan:
    """The steps that compute a closed jaxpr."""

    def __init__(self, closed: Any, turns: int = _MOST_TURNS):
        self._template, self._uploaded = closed.jaxpr, (None, dict[Var, Any]())
        divisible = _is_divisible(closed) and not is_unusual(closed.consts)
        opened = jaxprs.flatten(closed, _outer_jit if divisible else lambda *_: None)
        self.constants, self.inputs = opened.constants, opened.inputs

        self.outputs = [*map(self._variable, opened.outputs)]
        eqns = jaxprs.live(opened.eqns, opened.outputs)
        groups = [*self._cut(eqns, turns)] if divisible else [(eqns, None)]
        made = {v for eqn in eqns for v in eqn.outvars}
        # An input or a constant that is returned as it is still has to become an array of its own.
        copied = [v for v in dict.fromkeys(self.outputs) if v not in made]
        needed, self.steps = set(self.outputs), list[Step]()
        if copied:
            self.steps.append(self._step([], copied, None, divisible))
        for group, task in reversed(groups):
            whole = divisible and (task is not None or jaxprs.is_core(group[0]))
            outputs = [v for eqn in group for v in eqn.outvars if whole or v in needed]
            self.steps.insert(0, self._step(group, outputs, task, divisible))
            needed.update(self.steps[0].inputs)

    def __call__(self, *args: Any) -> list[Any]:
        """Compiles what is new, and runs it."""
        args = (*devices.upload(args, devices.placement(args)),)
        if len(self.steps) > 1:
            set(self.programs(args))  # They compile side by side.
        return self.run(args)

    def programs(self, like: Sequence[Any]) -> Iterator[Program]:
        """As in :class:`Task`."""
        for step, inputs in self._with_stand_ins(like):
            yield from step.task.programs(inputs)

    def working_bytes(self, like: Sequence[Any]) -> float:
        """The most that is held at once, beside the plan's own inputs and outputs."""
        set(self.programs(like))
        held, peak, outputs = dict[Var, int](), 0.0, set(self.outputs)
        pairs = zip(self._with_stand_ins(like), self._last_uses, strict=True)
        for (step, inputs), finished in pairs:
            held |= {v: jaxprs.size_in_bytes(v) for v in step.outputs if v not in outputs}
            peak = max(peak, sum(held.values()) + step.task.working_bytes(inputs))
            held = {v: size for v, size in held.items() if v not in finished}
        return peak

    def run(self, args: Sequence[Any], tasks: Sequence[Task | None] | None = None) -> list[Any]:
        """As in :class:`Task`. Other ``tasks`` may stand in for the steps'; ``None`` skips one."""
        place = devices.placement(args)
        values = self._constants_at(place) | dict(zip(self.inputs, args, strict=True))
        tasks = [step.task for step in self.steps] if tasks is None else tasks
        for step, task, finished in zip(self.steps, tasks, self._last_uses, strict=True):
            if task is not None:
                outputs = task.run([values.get(v) for v in step.inputs])
                outputs = devices.upload(outputs, place) if not step.inputs else outputs
                values.update(zip(step.outputs, outputs, strict=True))
            for variable in finished:
                values.pop(variable, None)
        return [values[v] for v in self.outputs]

    def _constants_at(self, place: Any) -> dict[Var, Any]:
        where = place or devices.default_device()
        if self._uploaded[0] != where:
            values = devices.upload([*self.constants.values()], place)
            self._uploaded = where, dict(zip(self.constants, values, strict=True))
        return self._uploaded[1]

    @functools.cached_property
    def _last_uses(self) -> list[set[Var]]:
        later, found = set(self.outputs), []
        for step in reversed(self.steps):
            found.append({*step.inputs, *step.outputs} - later)
            later.update(step.inputs)
        return found[::-1]

    def _with_stand_ins(self, like: Sequence[Any]) -> Iterator[tuple[Step, list[Any]]]:
        """Work on an array that was committed to a device is committed there too."""
        values = self._constants_at(devices.placement(like))
        values = values | dict(zip(self.inputs, like, strict=True))
        for step in self.steps:
            yield step, (inputs := [values[v] for v in step.inputs])
            place = devices.placement(inputs)
            values.update((v, jaxprs.shape_of(v.aval, place)) for v in step.outputs)

    def _variable(self, operand: Any) -> Var:
        if not isinstance(operand, Literal):
            return operand
        variable = Var(operand.aval)
        self.constants[variable] = operand.val
        return variable

    def _cut(self, eqns: list[JaxprEqn], turns: int) -> Iterator[tuple[list[JaxprEqn], Any]]:
        """Each core or loop alone, and each run of the equations between them."""

        def stands_alone(eqn: JaxprEqn) -> bool:
            short = 0 < eqn.params.get("length", 1) <= turns
            return jaxprs.is_core(eqn) or (jaxprs.wraps_core(eqn) and short)

        for alone, run in itertools.groupby(eqns, stands_alone):
            if not alone:
                yield list(run), None
                continue
            for eqn in run:
                # Its literals become arguments, so that other values share its program.
                eqn = eqn.replace(invars=[*map(self._variable, eqn.invars)])
                yield [eqn], None if jaxprs.is_core(eqn) else _Loop(eqn, turns)

    def _step(
        self, eqns: list[JaxprEqn], outputs: list[Var], task: Task | None, divisible: bool
    ) -> Step:
        if divisible and eqns and (task or jaxprs.is_core(eqns[0])):
            inputs: list[Any] = list(
                eqns[0].invars
            )  # One for each operand, even if two are the same.
            own: list[Any] = [Var(v.aval) for v in inputs]
            eqns = [eqns[0].replace(invars=own)]
        else:
            made = {v for eqn in eqns for v in eqn.outvars}
            read = [*(v for eqn in eqns for v in jaxprs.variables(eqn.invars)), *outputs]
            own = inputs = [v for v in dict.fromkeys(read) if v not in made]
        jaxpr = jaxprs.assemble(self._template, own, eqns, outputs)
        return Step(task or _Stage(jaxpr, divisible), jaxpr, inputs, outputs)


class _Stage:
    """One program. It leaves out its rare branches, and a second has them if they are needed."""

    def __init__(self, jaxpr: Jaxpr, divisible: bool):
        self._jaxpr, self._has_rare = jaxpr, divisible and jaxprs.has_rare_branch(jaxpr)
        self._fingerprint = fingerprints.of_jaxpr(jaxpr)

    def programs(self, like: Sequence[Any]) -> Iterator[Program]:
        yield self._program(like)

    def working_bytes(self, like: Sequence[Any]) -> float:
        return self._program(like).working_bytes

    def run(self, args: Sequence[Any]) -> list[Any]:
        outputs, count = self._program(args)(*args), len(self._jaxpr.outvars)
        if not any(devices.fetch(outputs[count:])):
            return outputs[:count]
        del outputs
        return self._program(args, True)(*args)

    def _program(self, like: Sequence[Any], rare: bool = False) -> Program:
        usual = self._has_rare and not rare

        def create() -> Program:
            jaxpr, constants = self._jaxpr, list[Any]()
            names = [jaxprs.name_of(eqn) for eqn in jaxpr.eqns if jaxprs.is_core(eqn)]
            if usual:
                jaxpr, constants = jaxprs.without_rare_branches(ClosedJaxpr(jaxpr, ()))
            name = names[0].removeprefix(jaxprs.CORE) if len(names) == 1 else "stage"
            return Program(name, jaxpr, constants, like)

        mesh = getattr(devices.placement(like), "mesh", None)  # A jaxpr's text omits its devices.
        return programs.find((self._fingerprint, usual, devices.platform(like), mesh), create)


class _Loop:
    """A ``scan``. Its operands are constants, the carry, and then the arrays that it goes along."""

    def __init__(self, eqn: JaxprEqn, turns: int):
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        self._order = np.arange(length, dtype=np.int32)[:: -1 if eqn.params["reverse"] else 1]
        self._whole, self._carried = jaxprs.scan_operands(eqn)

        def turn(index: jax.Array, *args: Any) -> list[Any]:
            items = (jax.lax.dynamic_index_in_dim(v, index, 0, False) for v in args[self._whole :])
            return jax.core.eval_jaxpr(body.jaxpr, body.consts, *args[: self._whole], *items)

        operands = (jaxprs.shape_of(v.aval) for v in eqn.invars)
        self._turn = Plan(fingerprints.trace(turn, self._order[0], *operands)[0], turns // length)
        self._items = [
            [jaxprs.shape_of(v.aval)] * length for v in body.jaxpr.outvars[self._carried :]
        ]
        self._stack = Plan(fingerprints.trace(lambda v: [*map(jnp.stack, v)], self._items)[0])
        self._held = sum(map(jaxprs.size_in_bytes, eqn.outvars))

    def programs(self, like: Sequence[Any]) -> Iterator[Program]:
        yield from self._turn.programs([self._order[0], *like])
        yield from self._stack.programs(jax.tree.leaves(self._items))

    def working_bytes(self, like: Sequence[Any]) -> float:
        return self._held + self._turn.working_bytes([self._order[0], *like])

    def run(self, args: Sequence[Any]) -> list[Any]:
        args, carry = list(args), slice(self._whole - self._carried, self._whole)
        found: list[Any] = [None] * len(self._order)
        indices = devices.upload([*self._order], devices.placement(args))
        for index, placed in zip(self._order, indices, strict=True):
            outputs = self._turn.run([placed, *args])
            args[carry], found[index] = outputs[: self._carried], outputs[self._carried :]
        columns = [item for column in zip(*found, strict=True) for item in column]
        return [*args[carry], *self._stack.run(columns)]


def _outer_jit(eqn: JaxprEqn, _: JaxprEqn | None) -> Any:
    return eqn.params["jaxpr"] if jaxprs.name_of(eqn) and jaxprs.wraps_core(eqn) else None


@jaxprs.per_jaxpr
def _is_divisible(jaxpr: Jaxpr) -> bool:
    """Whether all its values can pass between programs: plain arrays, on no mesh."""

    def can_pass(aval: Any) -> bool:
        return (
            isinstance(aval, jax.core.ShapedArray)
            and aval.sharding.mesh.empty
            and jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True) == aval.dtype
        )

    made = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    inner = (_outer_jit(eqn, None) for eqn in jaxpr.eqns)
    return all(map(can_pass, {v.aval for v in made})) and all(
        _is_divisible(body) for body in inner if body is not None
    )
