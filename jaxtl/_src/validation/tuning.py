"""How a fit chooses its own penalties: one at a time, each along a cross-validated path."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import scaling
from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import effective_size
from jaxtl._src.base.tracing import is_traced
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.groups import num_groups, read_groups
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.running.cores import core
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.validation.folds import Folds

NUM_FOLDS = 5
_SWITCHES = "standardize", "equal_tasks"
_TEMPERATURES = 2 ** (np.arange(6, -31, -1) / 3)
Settings = dict[str, jax.Array]
# From the settings, a split and a start, to the next start and the held-out loss. A classifier's
# may be a vector, from ``tempered_losses``.
Trial = Callable[[Settings, "Split", Any], tuple[Any, jax.Array]]


class Tunable(Result):
    """A fit that may have chosen its own settings. If not, both fields are ``None``.

    Attributes:
        settings: Every argument that it set. Passing them back gives the same model.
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


def switch(name: str, value: Any, default: bool | None) -> Settings:
    """A setting of True or False, as a number, so that it may be traced. Unset, it is left out."""
    value = default if value is None else value
    if value is None:
        return {}
    return {name: checks.setting(name, value if is_traced(value) else checks.flag(name, value), 1)}


def temperature(value: Any, num_classes: int | None) -> Settings:
    """What divides a classifier's logits, if it is given."""
    if value is None:
        return {}
    if num_classes is None:
        raise ValueError("temperature is for classes; pass num_classes too, or leave it out.")
    return {"temperature": checks.setting("temperature", value, positive=True)}


def column_scales(x: jax.Array, mask: jax.Array | None, settings: Settings) -> jax.Array:
    """The columns' spreads if ``standardize`` is set, and otherwise ones."""
    if "standardize" not in settings:
        return jnp.ones(x.shape[1])
    return jnp.where(settings["standardize"] > 0, scaling.spread(x, mask), 1)


def reported(settings: Settings) -> Settings:
    """The settings as a user would pass them."""
    return {k: v > 0 if k in _SWITCHES else v for k, v in settings.items()}


def tempered_losses(
    losses: Callable[[jax.Array], jax.Array], logits: jax.Array, split: Split, settings: Settings
) -> jax.Array:
    """The held-out log loss at each temperature, or at the one in ``settings``.

    A penalty that merely shrinks the logits then costs nothing. Labels are smoothed by one row,
    which keeps the best temperature above zero where all are right.

    Args:
        losses: Each row's log loss, given logits.
        logits: Shape ``(C, n)``, or one row for two classes.
        split: Its ``held_out`` is in the order of the logits.
        settings: Of the fit.
    """
    doubt = 1 / (effective_size(split.training + split.held_out) + 2)
    logits = jnp.vstack([0 * logits, logits]) if len(logits) == 1 else logits

    def loss(temperature: jax.Array) -> jax.Array:
        evenly = -jax.nn.log_softmax(logits / temperature, axis=0).mean(axis=0)
        return split.held_out @ ((1 - doubt) * losses(logits / temperature) + doubt * evenly)

    given = settings.get("temperature")
    return jax.lax.map(loss, jnp.asarray(_TEMPERATURES, float) if given is None else given[None])


def search(
    trial: Trial,
    splits: Split,
    start: Any,
    settings: Settings,
    grids: Settings,
    *,
    handicaps: Any = 0.0,
) -> tuple[Settings, SweepResult]:
    """Chooses each setting in ``grids`` in turn, and then any temperature.

    A grid goes from the strongest penalty to the weakest, since each fit starts from the last. One
    that is yet to be searched is held at its first. ``handicaps`` are added to the values'
    losses for the choice.
    """
    settings = _firsts(grids) | settings
    for name, values in grids.items():
        losses = _path(trial, splits, start, settings, name, values)
        settings[name], heat, cv = _best(losses, values, handicaps, name=name)
    return heat | settings, cv


@core
def _firsts(grids: Settings) -> Settings:
    return {name: values[0] for name, values in grids.items()}


def _path(
    trial: Trial, splits: Split, start: Any, settings: Settings, name: str, values: jax.Array
) -> jax.Array:
    def path(_: None, split: Split) -> tuple[None, jax.Array]:
        return None, jax.lax.scan(
            lambda s, v: trial(settings | {name: v}, split, s), start, values
        )[1]

    return jax.lax.scan(path, None, splits)[1]


def powers(high: int, low: int, base: float = 4.0) -> jax.Array:
    """A descending grid. The loss is flat about its least, so a coarse one loses little."""
    return jnp.asarray(float(base) ** np.arange(high, low - 1, -1), float)


@core
def _best(
    losses: jax.Array, values: jax.Array, handicaps: jax.Array, *, name: str
) -> tuple[jax.Array, Settings, SweepResult]:
    """From losses by fold, value and perhaps temperature: the best of both, and the curve."""
    tempered, losses = losses.ndim == 3, jnp.atleast_3d(losses).sum(axis=0)
    total = losses.min(axis=1)
    score = total + handicaps
    places = jnp.asarray(_TEMPERATURES, float)[losses.argmin(axis=1)]
    # A tie goes to the stronger penalty.
    chosen, (_, heat) = SweepResult._from_grid((score, places), {name: values}).best(lambda v: v[0])
    cv = SweepResult._from_grid(total[::-1], {name: values[::-1]})
    return chosen[name], {"temperature": heat} if tempered else {}, cv
