"""How a fit chooses its own penalties: one at a time, each along a cross-validated path."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import scaling
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.rows import effective_size
from jaxtl._src.base.tracing import is_traced, nan_unless
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.call import Call, reads
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.objectives.losses import row_losses
from jaxtl._src.running.cores import core
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.validation.folds import NUM_FOLDS, Folds, count_units

_SWITCHES = {"standardize": 1, "equal_tasks": 0}  # With their defaults in a fit that is tuned.
TEMPERATURES = 2 ** (np.arange(6, -31, -1) / 3)
Settings = dict[str, jax.Array]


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
    eligible: jax.Array | None
    groups: jax.Array | None

    def splits(self, weights: jax.Array, strata: jax.Array | None) -> Split:
        """One for each fold, which gets its share of every stratum."""
        masks = Folds.create(
            self.key, len(weights), self.eligible, NUM_FOLDS, self.groups, strata
        ).masks()
        held_out = jnp.where(masks, 0, weights)
        return Split(jnp.where(masks, weights, 0), held_out / held_out.sum())


def require_two(call: Call, penalty: str = "lam", among: Any = None) -> None:
    """Requires two rows or groups to validate on, unless the penalty is given."""
    if call[penalty] is None and (found := count_units(call, among))[0] < 2:
        unit = "labelled row" if found[1] == "rows" else "group"
        fix = f"pass {penalty}" if penalty in call.given else "label more rows"
        raise ValueError(f"There is only one {unit} to validate on; {fix}.")


@reads(*_SWITCHES)
def _read_switch(name: str, value: Any) -> jax.Array:
    """Reads True or False as a number, so that it may be traced."""
    return checks.setting(name, value if is_traced(value) else checks.flag(name, value), 1)


@reads("temperature")
def _read_temperature(name: str, value: Any, call: Call) -> jax.Array:
    if call["num_classes"] is None:
        raise ValueError("temperature is for classes; pass num_classes too, or leave it out.")
    return checks.setting(name, value, positive=True)


class Problem(Result):
    """What :func:`fit` needs of a method.

    Attributes:
        y: The labels.
        weights: Each row's share of the loss.
        tol: The solver's tolerance.
    """

    y: Targets
    weights: jax.Array
    tol: jax.Array

    handicaps: ClassVar[Any] = 0.0  # In nats, for each value of a grid.

    def plan(self) -> "Plan":
        """Says what to try, and how."""
        raise NotImplementedError

    def solve(self, settings: Settings, weights: jax.Array, start: Any) -> tuple[Any, Info]:
        """Fits the rows with those weights, from an earlier fit or from ``None``."""
        raise NotImplementedError

    def held_out_loss(
        self, fit: Any, split: Split, settings: Settings, unit: jax.Array
    ) -> jax.Array:
        """Scores a fit. A classifier's loss may be a vector, from :func:`held_out_loss`."""
        raise NotImplementedError

    def model(self, fit: Any, info: Info, settings: Settings) -> Any:
        """Puts a fit in the data's units."""
        raise NotImplementedError


class Plan(NamedTuple):
    """How a problem is tuned.

    Attributes:
        grids: Each setting's candidates, from the strongest penalty to the weakest.
        strata: What each fold should have its share of.
        tol: The tolerance that is enough for validation.
        unit: The labels' unit, in which squared errors do not overflow.
        start: If each fit is to start from the last, what the first starts from.
    """

    grids: Settings
    strata: jax.Array | None
    tol: Any
    unit: Any = 1.0
    start: Any = None


def fit(
    pose: Callable[..., Problem],
    data: tuple[Any, ...],
    penalties: dict[str, Any],
    validation: Validation,
    static: tuple[Any, ...],
    **conventions: Any,
) -> Any:
    """Fits ``pose(*data, *static, settings)``, after tuning it if the last penalty is ``None``.

    It then chooses each penalty that is ``None`` in turn, and last any temperature. One that is yet
    to be searched is held at its strongest. ``conventions`` are the other settings, or ``None``.
    """
    given = {name: v for name, v in (conventions | penalties).items() if v is not None}
    if [*penalties][-1] in given:
        return _as_given(data, given, pose=pose, static=static)
    given = {
        name: np.array(v, jnp.result_type(float))
        for name, v in _SWITCHES.items()
        if name in conventions
    } | given
    problem, plan, splits, settings = _plan(data, given, validation, pose=pose, static=static)
    free = [name for name in penalties if name not in given]
    rough, settings = (
        problem._replace(tol=plan.tol),
        {name: settings[name] for name in free} | given,
    )

    def path(split: Split, name: str) -> jax.Array:
        def trial(start: Any, value: jax.Array) -> tuple[Any, jax.Array]:
            return _attempt(rough, settings | {name: value}, split, start, plan.unit)[:2]

        return jax.lax.scan(trial, plan.start, plan.grids[name])[1]

    for name in free:
        losses = jax.lax.map(partial(path, name=name), splits)
        settings[name], temperature, cv = _best(losses, plan.grids[name], problem, name=name)
    whole = Split(problem.weights, problem.weights)
    *_, found, info = _attempt(problem, settings, whole, plan.start, plan.unit)
    return _tuned_model(problem, found, info, temperature | settings, cv, plan.unit)


@core
def _as_given(
    data: tuple[Any, ...],
    settings: Settings,
    *,
    pose: Callable[..., Problem],
    static: tuple[Any, ...],
) -> Any:
    problem = pose(*data, *static, settings)
    return problem.model(*problem.solve(settings, problem.weights, None), settings)


@core
def _plan(
    data: tuple[Any, ...],
    given: Settings,
    validation: Validation,
    *,
    pose: Callable[..., Problem],
    static: tuple[Any, ...],
) -> tuple[Problem, Plan, Split, Settings]:
    problem = pose(*data, *static, given)
    plan = problem.plan()
    plan = plan._replace(tol=jnp.array(plan.tol, float), unit=jnp.array(plan.unit, float))
    firsts = {name: values[0] for name, values in plan.grids.items()}
    return problem, plan, validation.splits(problem.weights, plan.strata), firsts


@core
def _attempt(
    problem: Problem, settings: Settings, split: Split, start: Any, unit: jax.Array
) -> tuple[Any, jax.Array, Any, Info]:
    """One program for every fold and for the last fit: the next start, the loss, and the fit."""
    found, info = problem.solve(settings, split.training, start)
    loss = nan_unless(info.converged, problem.held_out_loss(found, split, settings, unit))
    return None if start is None else jnp.where(info.converged, found, start), loss, found, info


@core
def _tuned_model(
    problem: Problem, found: Any, info: Info, settings: Settings, cv: SweepResult, unit: jax.Array
) -> Any:
    reported = {name: v > 0 if name in _SWITCHES else v for name, v in settings.items()}
    return problem.model(found, info, settings)._replace(
        settings=reported, cv=cv._replace(value=cv.value * unit**2)
    )


def column_scales(x: jax.Array, mask: jax.Array | None, settings: Settings) -> jax.Array:
    """The columns' spreads if ``standardize`` is set, and otherwise ones."""
    if "standardize" not in settings:
        return jnp.ones(x.shape[1])
    return jnp.where(settings["standardize"] > 0, scaling.spread(x, mask), 1)


def held_out_loss(outputs: jax.Array, y: jax.Array, split: Split, settings: Settings) -> jax.Array:
    """The squared error; or the log loss at each temperature, or at the one in ``settings``.

    A penalty that merely shrinks the logits then costs nothing. Labels are smoothed by one row,
    which keeps the best temperature above zero where all are right.

    Args:
        outputs: Shape ``(outputs, n)``, with one row for two classes.
        y: Values of that shape, or class ids.
        split: Its ``held_out`` is in the order of the outputs.
        settings: Those of the fit.
    """
    if y.ndim > 1:
        return split.held_out @ row_losses(outputs, y)
    smoothing = 1 / (effective_size(split.training + split.held_out) + 2)
    logits = jnp.vstack([0 * outputs, outputs]) if len(outputs) == 1 else outputs

    def loss(temperature: jax.Array) -> jax.Array:
        evenly = -jax.nn.log_softmax(logits / temperature, axis=0).mean(axis=0)
        return split.held_out @ (
            (1 - smoothing) * row_losses(logits / temperature, y) + smoothing * evenly
        )

    given = settings.get("temperature")
    return jax.lax.map(loss, jnp.asarray(TEMPERATURES, float) if given is None else given[None])


def powers(high: int, low: int, base: float = 4.0) -> jax.Array:
    """A descending grid. The loss is flat about its least, so a coarse one loses little."""
    return jnp.asarray(float(base) ** np.arange(high, low - 1, -1), float)


@core
def _best(
    losses: jax.Array, values: jax.Array, problem: Problem, *, name: str
) -> tuple[jax.Array, Settings, SweepResult]:
    """From losses by fold, value and perhaps temperature: the best of both, and the curve."""
    tempered, losses = losses.ndim == 3, jnp.atleast_3d(losses).sum(axis=0)
    total = losses.min(axis=1)
    score = total + jnp.asarray(problem.handicaps, float) / effective_size(problem.weights)
    places = jnp.asarray(TEMPERATURES, float)[losses.argmin(axis=1)]
    # A tie goes to the stronger penalty.
    chosen, (_, heat) = SweepResult._from_grid((score, places), {name: values}).best(lambda v: v[0])
    cv = SweepResult._from_grid(total[::-1], {name: values[::-1]})
    return chosen[name], {"temperature": heat} if tempered else {}, cv
