"""How a fit chooses its own penalties: one at a time, each along a cross-validated path."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import Result
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.groups import num_groups, read_groups
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.running.cores import core
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.validation.folds import Folds

NUM_FOLDS = 5
Settings = dict[str, jax.Array]
# From the settings, a split and a start, to the next start and the held-out loss.
Trial = Callable[[Settings, "Split", Any], tuple[Any, jax.Array]]


class Tunable(Result):
    """A fit that may have chosen its own settings. If not, both fields are ``None``.

    Attributes:
        settings: What it chose.
        cv: The held-out loss along the last setting that it chose; NaN where a fit failed.
    """

    settings: Settings | None = None
    cv: SweepResult | None = None


class Split(NamedTuple):
    """Each row's weight in training, and its share of the held-out loss over all the folds."""

    training: jax.Array
    held_out: jax.Array


class Validation(NamedTuple):
    """What deals the folds: a key, the rows that may be held out, and any groups."""

    key: jax.Array
    dealt: jax.Array | None
    groups: jax.Array | None

    @classmethod
    def read(cls, key: Any, dealt: Any, groups: Any, padding: Padding, fix: str) -> Self:
        """Requires two rows or groups to deal. Fewer than the folds leave some empty."""
        ids = read_groups("groups", groups, padding.num_rows, dealt)
        count = num_groups(np.arange(padding.num_rows) if ids is None else ids, dealt)
        if count is not None and count < 2:
            unit = "labelled row" if ids is None else "group"
            raise ValueError(f"There is only one {unit} to validate on; {fix}.")
        return cls(checks.key(key), padding.mask(dealt), padding(ids))

    def splits(self, weights: jax.Array, strata: jax.Array | None) -> Split:
        """One for each fold, which gets its share of every stratum."""
        folds = Folds.create(self.key, len(weights), self.dealt, NUM_FOLDS, self.groups, strata)
        held_out = jnp.where(folds.masks(), 0, weights)
        return Split(jnp.where(folds.masks(), weights, 0), held_out / held_out.sum())


def search(
    trial: Trial, splits: Split, start: Any, settings: Settings, name: str, values: jax.Array
) -> tuple[Settings, SweepResult]:
    """Replaces one setting by the best of ``values``.

    They go from the strongest penalty to the weakest, since each fit starts from the last.
    """

    def path(_: None, split: Split) -> tuple[None, jax.Array]:
        return None, jax.lax.scan(
            lambda s, v: trial(settings | {name: v}, split, s), start, values
        )[1]

    best, cv = _best(jax.lax.scan(path, None, splits)[1], values, name=name)
    return settings | {name: best}, cv


def powers(high: int, low: int, base: float = 4.0) -> jax.Array:
    """A descending grid. The loss is flat about its least, so a coarse one loses little."""
    return jnp.asarray(float(base) ** np.arange(high, low - 1, -1), float)


def is_unset(value: Any) -> bool:
    """Whether a penalty has its default, of ``None`` or zero."""
    return value is None or (not is_traced(value) and not np.any(value))


@core
def _best(losses: jax.Array, values: jax.Array, *, name: str) -> tuple[jax.Array, SweepResult]:
    total = losses.sum(axis=0)
    # A tie goes to the stronger penalty.
    best = SweepResult._from_grid(total, {name: values}).best()[0][name]
    return best, SweepResult._from_grid(total[::-1], {name: values[::-1]})
