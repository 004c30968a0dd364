"""Boosted oblivious trees (Prokhorenkova et al. 2018), for tables too long for a kernel's rank.

Each level of a tree asks every row the same question, the best of a few drawn at random, so growing
it takes one matrix product. The folds' models grow side by side, and their mean predicts. A stage
of trees sees a bounded sample of the rows. It all runs from the host, not under ``jit``.
"""

import operator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks
from jaxtl._src.base.results import Result
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.padding import Padding, row_by_row
from jaxtl._src.running.cores import core
from jaxtl._src.validation.folds import best_elsewhere

_DEPTH = 6
_RATE = 0.2
_RIDGE = 3.0  # On a leaf, in rows.
_QUESTIONS, _FEW_ROWS = 128, 8192  # How many a tree may choose from; twice that on few rows.
_CUTS = 255  # For each column, so that a rank fits a byte.
_SKETCH = 3  # Questions are judged on this many random projections of the classes.
_STAGE_TREES, _STAGE_ROWS, _MOST_STAGES = 20, 32768, 20
_PROGRESS = 0.002  # It stops once a stage takes less than this share off the held-out loss.
_BLOCK_ROWS = 4096


class BoostedTrees(Result, tag="jaxtl/boosted-trees"):
    """The trees' arrays have leading axes for the stage, the tree and the fold."""

    cuts: np.ndarray  # A value's rank is the number of its column's cuts below it.
    level: np.ndarray
    columns: np.ndarray
    limits: np.ndarray  # A level asks whether the rank in its column is at least this.
    leaves: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        """A column of values, or a probability for each class."""
        ranks = _ranks(x, self.cuts)
        stages = zip(self.columns, self.limits, self.leaves, strict=True)
        return _outputs(self.level + sum(_scores(ranks, trees).mean(axis=1) for trees in stages))


def boost(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, folds: np.ndarray, rng: np.random.Generator
) -> tuple[BoostedTrees, np.ndarray]:
    """The model, and each row's prediction by trees that did not see its fold.

    Args:
        x: Finite rows.
        y: A column of standardised values, or one-hot labels.
        weights: Non-negative. Only their proportions matter.
        folds: For each fold, which rows it trains on.
        rng: Draws the rows and the questions.
    """
    used, k = np.flatnonzero(weights), y.shape[1]
    weights = weights / weights[used].mean()
    num_questions = 2 * _QUESTIONS if len(used) <= _FEW_ROWS else _QUESTIONS

    def some() -> np.ndarray:
        return np.sort(rng.permutation(used)[:_STAGE_ROWS])

    cuts = np.stack([_cuts(column) for column in x[some()].T])
    ranks, pool = _ranks(x, cuts), _Pool.of(cuts)
    own = np.arange(len(y)), folds.argmin(axis=0)  # Each row, and the fold that holds it out.
    level = weights @ y / weights.sum()
    level = level if k == 1 else np.log(level + 1 / len(used))
    scores = checks.narrow(np.zeros((len(y), len(folds), k))) + checks.narrow(level)
    gains, stages, best = np.zeros((len(folds), len(cuts))), list[Any](), np.inf
    found, losses = list[np.ndarray](), list[np.ndarray]()
    for _ in range(_MOST_STAGES):
        ids = some()
        shares = checks.narrow(weights[ids, None] * folds.T[ids])
        data = Padding.of(len(ids))((ranks[ids], checks.narrow(y[ids]), shares, scores[ids]))
        # Each fold draws its own questions, since the others' gains tell of its labels.
        questions = np.stack([pool.draw(num_questions, past, rng) for past in gains], axis=1)
        drawn: Any = *pool.asked(questions), checks.narrow(_sketches(k, rng))
        trees, gained = jax.device_get(_grow(*data, drawn))
        np.add.at(gains, (np.arange(len(folds))[:, None], trees[0]), gained.clip(0))
        scores += _scores(ranks, trees)
        stages.append(trees)
        found.append(_outputs(scores[own]))
        losses.append(~folds @ (weights * np.sum((found[-1] - y) ** 2, axis=1)))
        if losses[-1].sum() >= (1 - _PROGRESS) * best:
            break
        best = losses[-1].sum()
    lasts = best_elsewhere(np.column_stack(losses))
    held_out = np.stack(found)[lasts[own[1]], own[0]].astype(float)
    kept = stages[: np.sum(losses, axis=1).argmin() + 1]
    columns, limits, leaves = map(np.stack, zip(*kept, strict=True))
    model = BoostedTrees(cuts=cuts, level=level, columns=columns, limits=limits, leaves=leaves)
    return model, held_out


def _cuts(column: np.ndarray) -> np.ndarray:
    """Midpoints, spread half by rows and half by distinct values, so that rare ones get theirs."""
    values, counts = np.unique(column, return_counts=True)
    places = np.cumsum(counts / len(column) + 1 / len(values))[:-1] / 2
    kept = np.unique((places * _CUTS).astype(int), return_index=True)[1]
    middles = values[kept] / 2 + values[kept + 1] / 2
    return np.pad(middles, (0, _CUTS - len(kept)), constant_values=np.inf)


def _ranks(x: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    found = [c.searchsorted(column).astype(np.uint8) for c, column in zip(cuts, x.T, strict=True)]
    return np.column_stack(found)


def _outputs(scores: np.ndarray) -> np.ndarray:
    if scores.shape[1] == 1:
        return scores
    return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))


def _sketches(k: int, rng: np.random.Generator) -> np.ndarray:
    """For each tree, orthonormal contrasts of the classes."""
    draws = rng.normal(size=(_STAGE_TREES, k, np.clip(k - 1, 1, _SKETCH)))
    return np.linalg.qr(draws - (k > 1) * draws.mean(axis=1, keepdims=True))[0]


class _Pool(NamedTuple):
    """Every question, and how many its column has."""

    columns: np.ndarray
    limits: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, cuts: np.ndarray) -> Self:
        real = np.isfinite(cuts)
        real[0, 0] = True  # So that a constant table has one.
        columns, places = np.nonzero(real)
        return cls(columns.astype(np.int32), places.astype(np.uint8) + 1, real.sum(axis=1)[columns])

    def draw(self, count: int, gains: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Questions for each tree of a stage. Half the odds go to columns that have helped."""
        plain, earned = self.counts**-0.5, np.sqrt(gains[self.columns]) / self.counts
        odds = plain / plain.sum() + earned / (earned.sum() or 1)
        order = np.argsort(rng.exponential(size=(_STAGE_TREES, len(odds))) / odds)
        return order.take(np.arange(count), axis=1, mode="wrap")

    def asked(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their columns and limits. Every row answers yes to the last, which so gives totals."""
        count = chosen.shape[-1]
        return self.columns[chosen], self.limits[chosen] * (np.arange(count) < count - 1)


def _scores(ranks: np.ndarray, trees: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.asarray(row_by_row(_walk, (ranks,), trees))


@core
def _walk(ranks: jax.Array, trees: tuple[jax.Array, ...]) -> jax.Array:
    """What a stage adds to the scores, shape ``(n, folds, k)``."""

    def block(ranks: jax.Array) -> jax.Array:
        table = ranks.T

        def tree(columns: jax.Array, limits: jax.Array, leaves: jax.Array) -> jax.Array:
            answers = (table[columns[i]] >= limits[i] for i in range(_DEPTH))
            return leaves[sum(yes.astype(jnp.int32) << i for i, yes in enumerate(answers))]

        return blocks.sum_over(jax.vmap(tree), *trees).swapaxes(0, 1)

    return blocks.map_rows(block, blocks.size(trees[2][0].size, _BLOCK_ROWS), ranks)


@core
def _grow(
    ranks: jax.Array,
    y: jax.Array,
    weights: jax.Array,
    scores: jax.Array,
    draws: tuple[jax.Array, ...],
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """A stage of trees, by Newton steps on the squared or the log loss; and each level's gain."""
    table = ranks.T

    def step(scores: jax.Array, drawn: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple]:
        columns, limits, sketch = drawn
        answers = (table[columns] >= limits[..., None]).astype(float)
        fitted, curvature = scores, weights.T
        if y.shape[1] > 1:
            fitted = jax.nn.softmax(scores, axis=1)
            # The Hessian's trace bounds it, and for two classes equals it.
            curvature *= jnp.sum(fitted * (1 - fitted), axis=1)
        slopes = weights.T[:, None] * (y.T - fitted)
        chosen, gains, nodes = jax.vmap(_ask)(answers, sketch.T @ slopes, curvature)
        leaves = jax.vmap(_leaves)(nodes, slopes, curvature)
        scores += jax.vmap(operator.getitem)(leaves, nodes).mT
        asked = (jnp.take_along_axis(v, chosen, axis=1) for v in (columns, limits))
        return scores, ((*asked, leaves), gains)

    return jax.lax.scan(step, scores.transpose(1, 2, 0), draws)[1]


def _ask(
    answers: jax.Array, slopes: jax.Array, curvature: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The best question for each level, what it gains, and each row's leaf."""

    def worth(sums: jax.Array) -> jax.Array:  # Of sums by node, term and question.
        return jnp.sum(jnp.sum(sums[:, :-1] ** 2, axis=1) / (jnp.abs(sums[:, -1]) + _RIDGE), axis=0)

    terms, nodes = jnp.vstack([slopes, curvature]), jnp.zeros(len(curvature), jnp.int32)
    sums, chosen, gains = jnp.inner(terms, answers)[None], list[Any](), list[Any]()
    for i in range(_DEPTH):
        if i:  # A node's sums are its parent's less its sibling's.
            inside = jnp.where(nodes == np.arange(len(sums))[:, None, None], terms, 0)
            found = jnp.inner(inside.reshape(-1, len(nodes)), answers).reshape(sums.shape)
            sums = jnp.concatenate([found, sums - found])
        yes, whole = sums[..., :-1], sums[..., -1:]
        gain = worth(yes) + worth(whole - yes) - worth(whole)
        chosen.append(gain.argmax())
        gains.append(gain.max())
        nodes += answers[chosen[-1]].astype(jnp.int32) << i
    return jnp.stack(chosen), jnp.stack(gains), nodes


def _leaves(nodes: jax.Array, slopes: jax.Array, curvature: jax.Array) -> jax.Array:
    sums = blocks.sum_by(jnp.vstack([slopes, curvature]).T, nodes, 2**_DEPTH)
    return _RATE * sums[:, :-1] / (sums[:, -1:] + _RIDGE)
