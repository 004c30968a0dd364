"""Describes the public interface. ``python -m tests.released`` prints it, for ``released.json``."""

import dataclasses
import inspect
import json

import jaxtl
from tests.saving import specimens


def arguments(function):
    """Each argument as ``name``, ``*name`` if keyword-only, or either with ``=default``."""
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + p.name + f"={p.default!r}" * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
    ]


def members(result):
    """The arguments of each public method, and ``None`` for each field or property."""
    names = {*dir(result), *(field.name for field in dataclasses.fields(result))}
    found = {n: getattr(result, n) for n in sorted(names) if n[0] != "_" and hasattr(result, n)}
    return {n: arguments(v) if inspect.isroutine(v) else None for n, v in found.items()}


def describe(results):
    """The public names of each module, and of each of the named results."""
    modules = {
        module.__name__: {
            name: arguments(v) if inspect.isfunction(v := getattr(module, name)) else None
            for name in module.__all__
        }
        for module in (jaxtl, jaxtl.datasets, jaxtl.plot)
    }
    return modules | {name: members(result) for name, result in results.items()}


if __name__ == "__main__":
    found = describe({name: make(specimens.X) for name, make in specimens.MAKERS.items()})
    lines = {
        k: ",\n".join(f"  {json.dumps({n: a})[1:-1]}" for n, a in v.items())
        for k, v in found.items()
    }
    print("{\n" + ",\n".join(f' "{k}": {{\n{v}\n }}' for k, v in lines.items()) + "\n}")
