"""Lets plans that take the same arguments share their results, as static combinations do."""

import uuid
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jaxtl._src.running import fingerprints, jaxprs
from jaxtl._src.running.plans import Plan, Step

_LARGEST, _MOST_BYTES = 2**24, 2**27  # Of one step's outputs, and of all that are kept.
_MOST_HASHED = 2**16  # Entries.


class Results:
    """The small outputs of steps, each known by the whole computation that led to it."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, list[Any]] = {}
        self.room = _MOST_BYTES

    def run(self, plan: Plan, args: Sequence[Any], label: Hashable) -> list[Any]:
        """Runs only the steps that are new and needed. Equal labels must have equal arguments."""
        # A large constant is one object in all the plans, which outlive these results.
        names = {
            v: str(id(value)) if v.aval.size > _MOST_HASHED else fingerprints.of_array(value)  # type: ignore[attr-defined]
            for v, value in plan.constants.items()
        }
        names |= {v: repr((label, i)) for i, v in enumerate(plan.inputs)}
        keys = []
        for step in plan.steps:
            text, hidden = fingerprints.of_jaxpr(step.jaxpr)
            unique = uuid.uuid4() if hidden or step.jaxpr.effects else None
            keys.append(fingerprints.digest(text, unique, *(names[v] for v in step.inputs)))
            names |= {v: f"{keys[-1]}.{i}" for i, v in enumerate(step.outputs)}

        needed, tasks = set(plan.outputs), list[Any]()
        for step, key in zip(plan.steps[::-1], keys[::-1], strict=True):
            wanted = step.jaxpr.effects or needed.intersection(step.outputs)
            tasks.append(_Remembered(self, step, key) if wanted else None)
            if wanted and key not in self.kept:
                needed.update(step.inputs)
        return plan.run(args, tasks[::-1])


class _Remembered(NamedTuple):
    results: Results
    step: Step
    key: str

    def run(self, args: Sequence[Any]) -> list[Any]:
        results, step, key = self
        if key in results.kept:
            return results.kept[key]
        outputs, size = step.task.run(args), sum(map(jaxprs.size_in_bytes, step.outputs))
        if size <= min(_LARGEST, results.room):
            results.kept[key] = outputs
            results.room -= size
        return outputs
