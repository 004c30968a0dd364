"""Results: frozen pytrees that report convergence and work when batched."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.tracing import is_traced

T = TypeVar("T")
OWN_TAGS = "jaxtl/"
# For each tag, the class that each module last gave it: a notebook may define one many times.
TYPES: dict[str, dict[str, type]] = {}
_SHOWN_ITEMS = 6


def static_field(default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of the pytree's structure rather than a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


def given_field(default: Any = dataclasses.MISSING) -> Any:
    """A field that only repeats some input. Bad input elsewhere leaves it, so sweeps share it."""
    return dataclasses.field(default=default, metadata={"given": True})


def row_field(*, labels: bool = False) -> Any:
    """A field with an entry for each row, which is padded and trimmed with them."""
    return dataclasses.field(metadata={"rows": True, "labels": labels})


def flag_field() -> Any:
    """A field that says whether to trust the result. Bad input clears it, and a mean needs all."""
    return dataclasses.field(metadata={"flag": True})


def column_field(axis: int = 0) -> Any:
    """A field with an entry for each column along an axis. An empty sparse column's is zero."""
    return dataclasses.field(metadata={"columns": [axis]})


def label_field() -> Any:
    """A field of class ids, in which -1 stands for none."""
    return dataclasses.field(metadata={"labels": True})


@dataclass_transform(
    frozen_default=True,
    kw_only_default=True,
    field_specifiers=(static_field, given_field, row_field, flag_field, column_field, label_field),
)
class Result:
    """The base of every result. Subclass it, with annotated fields, for a method of your own.

    The subclass is a frozen dataclass, built by keyword, and a pytree with a short repr.
    ``SweepResult.best`` skips it where an :class:`Info` inside it did not converge, and
    :func:`save` stores it. A field declared as ``dataclasses.field(metadata={"static": True})``
    is part of the pytree's structure rather than a leaf.

    A saved file knows the class by its tag. That is its name, unless you fix one that survives
    renaming, as in ``class Mean(jaxtl.Result, tag="lab/mean")``.

    Example:
        >>> class Mean(jaxtl.Result):
        ...     value: jax.Array
        >>> jax.vmap(lambda x: Mean(value=x.mean()))(jnp.ones((3, 5)))
        Mean(value=float32[3])
    """

    _tag: ClassVar[str | None] = None

    def __init_subclass__(cls, tag: str | None = None) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)
        jax.tree_util.register_dataclass(cls)
        if not cls.__module__.startswith("jaxtl."):
            tag = cls.__name__ if tag is None else tag
            if not isinstance(tag, str) or not tag or tag.startswith(OWN_TAGS):
                raise ValueError(f"tag is {tag!r}; pass text that does not begin {OWN_TAGS!r}.")
        cls._tag = tag
        if tag:
            TYPES.setdefault(tag, {})[cls.__module__] = cls

    def __repr__(self) -> str:
        public = {k: v for k, v in vars(self).items() if not k.startswith("_") and v is not None}
        shown = [f"{k}={summary(v)}" for k, v in public.items()]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**vars(self), **changes})

    def _mean(self, axis: int) -> Self:
        """Averages a batch of results over one batch axis."""
        leaves = {k: v for k, v in vars(self).items() if k not in self._fields_marked("static")}
        for name in self._fields_marked("labels"):
            raise TypeError(
                f"{name} of a {type(self).__name__} holds class ids, which have no mean; return "
                "scores or an error rate from the swept function instead."
            )
        flags = {k: leaves.pop(k) for k in self._fields_marked("flag")}
        flags = jax.tree.map(lambda flag: flag.all(axis), flags)
        return self._replace(**tree_mean(leaves, axis), **flags)

    def _for_saving(self) -> Self:
        return self

    def _without_rows(self) -> Self:
        """Returns the result with only what predicting needs."""
        return self

    def _unsavable(self) -> str | None:
        """Why :func:`save` must refuse it, and what to do."""
        return None

    def _fields_marked(self, mark: str) -> dict[str, Any]:
        """The names of the fields that have a mark, each with its value of the mark."""
        return _marked(type(self), mark)  # type: ignore[arg-type]


@functools.cache
def _marked(kind: Any, mark: str) -> dict[str, Any]:
    return {v.name: v.metadata[mark] for v in dataclasses.fields(kind) if v.metadata.get(mark)}


def is_result(node: Any) -> bool:
    """Whether a node of a pytree is a result."""
    return isinstance(node, Result)


def tree_mean(tree: Any, axis: int) -> Any:
    """Averages each array in a pytree over an axis; a result averages in its own way."""
    return jax.tree.map(
        lambda node: node._mean(axis) if isinstance(node, Result) else jnp.mean(node, axis),
        tree,
        is_leaf=is_result,
    )


def summary(value: Any) -> str:
    """A few characters that stand for a field in a repr."""
    if isinstance(value, dict) and len(value) <= _SHOWN_ITEMS:
        return "{" + ", ".join(f"{k!r}: {summary(v)}" for k, v in value.items()) + "}"
    if type(value) is tuple and len(value) <= _SHOWN_ITEMS:
        return f"({', '.join(map(summary, value))})"
    if isinstance(value, Result) and not isinstance(value, Info):
        return type(value).__name__
    if not isinstance(value, jax.Array | np.ndarray):
        return repr(value) if isinstance(value, Info | int | float) else type(value).__name__
    if value.ndim or is_traced(value) or jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return f"{value.dtype}{list(value.shape)}"
    return f"{value.item():.3g}" if value.dtype.kind == "f" else str(value.item())


class Info(Result, tag="jaxtl/info"):
    """How a solver ended.

    Attributes:
        converged: Whether the result met the solver's tolerance.
        num_steps: The iterations that it took.
        residual: Its measure of the remaining error, defined by each ``fit_*`` function.
    """

    converged: jax.Array = flag_field()
    num_steps: jax.Array
    residual: jax.Array

    @classmethod
    def _of_formula(cls, ok: jax.Array) -> Self:
        """Reports on a closed form, which either works or does not."""
        return cls(
            converged=ok, num_steps=jnp.int32(1), residual=jnp.where(ok, jnp.zeros(()), jnp.nan)
        )

    @classmethod
    def _exact(cls) -> Self:
        """Reports on work on the host, in which nothing is iterated."""
        ok, steps, residual = jax.device_put((np.True_, np.int32(1), np.float32(0)))
        return cls(converged=ok, num_steps=steps, residual=residual)

    def _and(self, ok: Any) -> Self:
        """Returns a copy that is converged only if ``ok`` holds too."""
        return self._replace(converged=self.converged & ok)

    def _mean(self, axis: int) -> Self:
        return self._replace(
            converged=self.converged.all(axis),
            num_steps=self.num_steps.max(axis),
            residual=self.residual.max(axis),
        )


def over_batch(fn: Callable[..., Any], num_axes: int) -> Callable[..., Any]:
    """Maps ``fn`` over the leading axes of its arguments."""
    for _ in range(num_axes):
        fn = jax.vmap(fn)
    return fn


def invalid_unless(ok: jax.Array, tree: T) -> T:
    """Unless ``ok``, makes a pytree's numbers NaN, its class ids -1 and its flags False.

    It multiplies the numbers, because selecting NaN would leave a gradient of zero.
    """
    factor = jnp.where(ok, 1.0, jnp.nan).astype(float)

    def invalidate(node: Any) -> Any:
        if not isinstance(node, Result):
            floating = jnp.issubdtype(node.dtype, jnp.floating)
            return node * factor.astype(node.dtype) if floating else node
        spared = node._fields_marked("static") | node._fields_marked("given")
        fields = {name: v for name, v in vars(node).items() if name not in spared}
        fields = jax.tree.map(invalidate, fields, is_leaf=is_result)
        fields |= {name: jnp.where(ok, fields[name], -1) for name in node._fields_marked("labels")}
        flags = {name: fields[name] for name in node._fields_marked("flag")}
        return node._replace(**fields | jax.tree.map(lambda flag: flag & ok, flags))

    return jax.tree.map(invalidate, tree, is_leaf=is_result)
