"""Several sources, of which one whose labels mislead gets less weight."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jaxtl._src.base.rows import effective_size
from jaxtl._src.tables.fitting.candidates import Rows, kernel_on_directions
from jaxtl._src.tables.fitting.folds import FoldMasks
from jaxtl._src.tables.fitting.mixing import Stack, Tick
from jaxtl._src.tables.fitting.problem import Problem
from jaxtl._src.tables.reading.inputs import Inputs
from jaxtl._src.validation.folds import NUM_FOLDS

_EXCUSED = 1.3  # A source keeps its full weight up to this many times the best one's loss.


class Sites(NamedTuple):
    """The sources with rows enough to be judged: each one's weights, and its model's guesses."""

    usable: np.ndarray
    weights: list[np.ndarray]
    guesses: np.ndarray

    @classmethod
    def fit(cls, rows: Rows, ids: np.ndarray, weights: np.ndarray, fewest: int) -> Self:
        """None is usable unless ``fewest`` are."""
        own = [weights * (ids == site) for site in range(ids.max() + 1)]
        usable = np.array([np.count_nonzero(w) >= NUM_FOLDS for w in own])
        usable &= usable.sum() >= fewest
        own = [w for w, ok in zip(own, usable, strict=True) if ok]
        return cls(usable, own, np.array([kernel_on_directions(rows, w).held_out for w in own]))

    def factors(self, rows: Rows, target_weights: np.ndarray) -> np.ndarray:
        """For each source, a power of a quarter that is less if its model misleads.

        Its model is judged on the target's labels, apart from its level. With none, its own labels
        are judged by what the sources' models agree on, allowing for the luck of few rows.
        """
        factors = np.ones(len(self.usable))
        if not self.usable.any():
            return factors
        if target_weights.any():
            levels = np.average(self.guesses - rows.y, axis=1, weights=target_weights)[:, None]
            losses = np.array([rows.loss(v, target_weights) for v in self.guesses - levels])
            usual = losses.min()
        else:
            losses = np.array([rows.loss(np.median(self.guesses, axis=0), w) for w in self.weights])
            sizes = np.array([effective_size(w) for w in self.weights])
            usual = np.median(losses) * (1 + 2 * np.sqrt(2 / sizes))
        excess = np.maximum(losses, 1e-9) / (_EXCUSED * np.maximum(usual, 1e-9))
        factors[self.usable] = 0.25 ** np.round(2 * np.log2(excess)).clip(0, 4)
        return factors


def by_trusted_sites(
    problem: Problem,
    inputs: Inputs,
    mixtures: Callable[[Problem, Tick], tuple[Stack, Stack]],
    tick: Tick,
) -> tuple[Problem, tuple[Stack, Stack], list[str]]:
    """The problem with less weight on any source that misleads, its ``mixtures``, and notes."""
    weights, labels = problem.weights, problem.labels
    if inputs.sites is None:
        return problem, mixtures(problem, tick), []
    ids = np.pad(inputs.sites, (0, len(weights) - len(inputs.sites)), constant_values=-1)
    rows = problem.rows._replace(folds=FoldMasks.of_groups(problem.groups, problem.rows.key))
    sites = Sites.fit(rows, ids, weights, 2 if labels.any() else 3)

    def weighed(factors: np.ndarray) -> Problem:
        return problem._replace(weights=weights * np.append(factors, 1)[ids])

    factors = sites.factors(rows, labels)
    source, stack = mixtures(weighed(factors), tick)
    # A fold's labels must not have chosen the sources that predict them.
    for scored in rows.folds.scored if labels.any() else ():
        if np.any((without := sites.factors(rows, labels * ~scored)) != factors):
            stack.held_out[scored] = mixtures(weighed(without), lambda: None)[1].held_out[scored]
    notes = [
        f"The labels of source {name!r} mislead, so it gets {share:.0%} of its weight."
        for name, share in zip(inputs.site_names, factors, strict=True)
        if share < 1
    ]
    return weighed(factors), (source, stack), notes
