"""Boosted oblivious trees (Prokhorenkova et al. 2018), for tables too long for a kernel's rank.

Each level of a tree asks every row the same question: the best cut of a few columns drawn at
random, found from their histograms. Each fold has a model, and their mean predicts. A stage of
trees sees a bounded sample of the rows. It all runs from the host, not under ``jit``.
"""

from functools import partial
from typing import Any, NamedTuple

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
_COLUMNS, _BINS = 12, 33  # That a level chooses among, and the most bins in each.
_CUTS = 255  # For each column, so that a rank fits a byte.
_SKETCH = 3  # Questions are judged on this many random projections of the classes.
_STAGE_TREES, _STAGE_ROWS, _MOST_STAGES = 20, 32768, 20
_PROGRESS = 0.002  # It stops once a stage takes less than this share off the held-out loss.


class BoostedTrees(Result, tag="jaxtl/boosted-trees"):
    """The trees' arrays have leading axes for the stage, the tree and the fold."""

    cuts: np.ndarray  # A value's rank is the number of its column's cuts below it.
    level: np.ndarray
    columns: np.ndarray
    limits: np.ndarray  # A level asks whether the rank in its column is at least this.
    leaves: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        """A column of values, or a probability for each class."""
        trees = tuple(map(np.concatenate, (self.columns, self.limits, self.leaves)))
        return _outputs(self.level + _scores(_ranks(x, self.cuts), trees).mean(axis=1))


def boost(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    folds: tuple[np.ndarray, np.ndarray],
    rng: np.random.Generator,
) -> tuple[BoostedTrees, np.ndarray]:
    """The model, and each row's prediction by trees that did not see its fold.

    Args:
        x: Finite rows.
        y: A column of standardised values, or one-hot labels.
        weights: Non-negative. Only their proportions matter.
        folds: For each fold, which rows it trains on, and which it scores.
        rng: Draws the rows and the questions.
    """
    used, k, (training, scored) = np.flatnonzero(weights), y.shape[1], folds
    predicting = np.ones(len(training), bool)
    if not training[:, used].any(axis=0).all():  # As forward in time. One more takes every row.
        training = np.pad(training, ((0, 1), (0, 0)), constant_values=True)
        scored, predicting = np.pad(scored, ((0, 1), (0, 0))), np.append(~predicting, True)
    weights = weights / weights[used].mean()

    def some() -> np.ndarray:
        return np.sort(rng.permutation(used)[:_STAGE_ROWS])

    cuts = np.stack([_cuts(column) for column in x[some()].T])
    ranks, num_cuts = _ranks(x, cuts), np.isfinite(cuts).sum(axis=1)
    own = np.arange(len(y)), scored.argmax(axis=0)  # Each row, and the fold that holds it out.
    level = weights @ y / weights.sum()
    level = level if k == 1 else np.log(level + 1 / len(used))
    scores = checks.narrow(np.zeros((len(y), len(scored), k))) + checks.narrow(level)
    gains, stages, best = np.zeros((len(scored), len(cuts))), list[Any](), np.inf
    found, losses = list[np.ndarray](), list[np.ndarray]()
    for _ in range(_MOST_STAGES):
        ids = some()
        shares = checks.narrow(weights[ids, None] * training.T[ids])
        data = Padding.of(len(ids))((ranks[ids], checks.narrow(y[ids]), shares, scores[ids]))
        # Each fold draws its own columns, since the others' gains tell of its labels.
        choices = zip(*(_choices(num_cuts, past, rng) for past in gains), strict=True)
        drawn: Any = [np.stack(v, axis=1) for v in choices], checks.narrow(_sketches(k, rng))
        trees, gained = jax.device_get(_grow(*data, drawn))
        np.add.at(gains, (np.arange(len(scored))[:, None], trees[0]), gained.clip(0))
        scores += _scores(ranks, trees)
        stages.append(trees)
        found.append(_outputs(scores[own]))
        losses.append(scored @ (weights * np.sum((found[-1] - y) ** 2, axis=1)))
        loss = losses[-1].sum()
        if loss >= (1 - _PROGRESS) * best:
            break
        best = loss
    lasts = best_elsewhere(np.column_stack(losses))
    held_out = np.stack(found)[lasts[own[1]], own[0]].astype(float)
    kept = stages[: np.sum(losses, axis=1).argmin() + 1]
    columns, limits, leaves = (np.stack(v)[:, :, predicting] for v in zip(*kept, strict=True))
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


class _Choices(NamedTuple):
    """Columns to try, each with its ranks merged into bins: ``(rank + offset) >> shift``."""

    columns: Any
    offsets: Any
    shifts: Any


def _choices(num_cuts: np.ndarray, gains: np.ndarray, rng: np.random.Generator) -> _Choices:
    """For each tree of a stage and each level. Half the odds go to columns that have helped."""
    plain, earned = np.sqrt(num_cuts.clip(max=_BINS)) + 1e-9, np.sqrt(gains)
    odds = plain / plain.sum() + earned / (earned.sum() or 1)
    races = rng.exponential(size=(_STAGE_TREES, _DEPTH, len(odds))) / odds
    columns = np.argsort(races)[..., :_COLUMNS]
    shifts = np.ceil(np.log2((num_cuts + 1) / (_BINS - 1))).clip(0).astype(int)[columns]
    return _Choices(*(v.astype(np.int32) for v in (columns, rng.integers(1 << shifts), shifts)))


def _scores(ranks: np.ndarray, trees: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.asarray(row_by_row(_walk, (ranks,), trees))


@core
def _walk(ranks: jax.Array, trees: tuple[jax.Array, ...]) -> jax.Array:
    """What the trees add to the scores, shape ``(n, folds, k)``."""

    def block(ranks: jax.Array) -> jax.Array:
        table = ranks.T

        def tree(columns: jax.Array, limits: jax.Array, leaves: jax.Array) -> jax.Array:
            answers = (table[columns[i]] >= limits[i] for i in range(_DEPTH))
            return leaves[sum(yes.astype(jnp.int32) << i for i, yes in enumerate(answers))]

        return blocks.sum_over(jax.vmap(tree), *trees).swapaxes(0, 1)

    return blocks.map_rows(block, blocks.size(trees[2][0].size, blocks.ROWS), ranks)


@core
def _grow(
    ranks: jax.Array,
    y: jax.Array,
    weights: jax.Array,
    scores: jax.Array,
    draws: tuple[list[jax.Array], jax.Array],
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """A stage of trees, by Newton steps on the squared or the log loss; and each level's gain."""
    table, (choices, sketches) = ranks.T, draws

    def one_fold(scores: jax.Array, weights: jax.Array, choices: _Choices) -> tuple:
        def tree(scores: jax.Array, drawn: tuple[_Choices, jax.Array]) -> tuple[jax.Array, tuple]:
            fitted, curvature = scores, weights
            if y.shape[1] > 1:
                fitted = jax.nn.softmax(scores, axis=1)
                # The Hessian's trace bounds it, and for two classes equals it.
                curvature *= jnp.sum(fitted * (1 - fitted), axis=1)
            slopes = weights[:, None] * (y - fitted)
            terms = jnp.column_stack([slopes @ drawn[1], curvature])
            levels = jnp.arange(_DEPTH, dtype=jnp.int32), drawn[0]
            nodes, found = jax.lax.scan(
                partial(_ask, table, terms), jnp.zeros(len(y), jnp.int32), levels
            )
            columns, limits, gains = found
            sums = blocks.sum_by(jnp.column_stack([slopes, curvature]), nodes, 2**_DEPTH)
            leaves = _RATE * sums[:, :-1] / (sums[:, -1:] + _RIDGE)
            return scores + leaves[nodes], ((columns, limits, leaves), gains)

        return jax.lax.scan(tree, scores, (choices, sketches))[1]

    by_fold = jax.tree.map(lambda v: v.swapaxes(0, 1), (scores, weights, _Choices(*choices)))
    return jax.tree.map(lambda v: v.swapaxes(0, 1), jax.lax.map(lambda v: one_fold(*v), by_fold))


def _ask(
    table: jax.Array, terms: jax.Array, nodes: jax.Array, level: tuple[jax.Array, _Choices]
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Each row's node after the best question; and its column, its limit and what it gains."""

    def worth(sums: jax.Array) -> jax.Array:
        return jnp.sum(jnp.sum(sums[..., :-1] ** 2, -1) / (jnp.abs(sums[..., -1]) + _RIDGE), -1)

    depth, (columns, offsets, shifts) = level
    count, width = len(columns), 2 ** (_DEPTH - 1)
    bins = (table[columns].astype(jnp.int32) + offsets[:, None]) >> shifts[:, None]
    slots = (bins * count + jnp.arange(count, dtype=jnp.int32)[:, None]) * width + nodes
    repeated = jnp.broadcast_to(terms, (count, *terms.shape))
    sums = jnp.zeros((_BINS * count * width, terms.shape[1])).at[slots].add(repeated)
    yes = (jnp.tri(_BINS, dtype=float).T @ sums.reshape(_BINS, -1)).reshape(_BINS, count, width, -1)
    gains = worth(yes) + worth(yes[0] - yes) - worth(yes[0])
    first, chosen = jnp.divmod(gains.argmax().astype(jnp.int32), count)
    limit = ((first << shifts[chosen]) - offsets[chosen]).clip(0, _CUTS).astype(jnp.uint8)
    answers = (table[columns[chosen]] >= limit).astype(jnp.int32)
    return nodes + (answers << depth), (columns[chosen], limit, gains.max())
