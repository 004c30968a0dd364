"""Labels for a target that has none, from a few linear heads and the target's own neighbours."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

from jaxtl._src.alignment import transport
from jaxtl._src.base.design import Design
from jaxtl._src.base.floats import default_tolerance, divide_or_zero, one_if_zero, sqrt_or_zero
from jaxtl._src.base.results import Info, row_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.scaling import with_scales
from jaxtl._src.geometry.graph import sparse_graph
from jaxtl._src.inputs import limits, readers
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.classifier import RowClassifier, likeliest
from jaxtl._src.models.linear import LinearClassifier
from jaxtl._src.models.logistic import logistic
from jaxtl._src.running.cores import composite, core
from jaxtl._src.running.devices import fetch
from jaxtl._src.semisupervised.graphs import directions, neighbor_edges
from jaxtl._src.validation.tuning import Settings

_RIDGE = 3e-4  # Times the rows' total variance.
_NEIGHBORS = 10
_MOST_SMOOTHING = 0.85
_SMOOTHING_STEPS = 30
_SAMPLE_ROWS = 2048  # Of each domain, for the transport plan and for judging the neighbours.
_ROWS_A_CLASS = 10  # With so many target rows, a head fitted to them counts as much as the others.
_CANDIDATES = "source head", "head on the moved mean", "head on the transported source"


class UnsupervisedTransfer(RowClassifier, tag="jaxtl/unsupervised-transfer"):
    """What :func:`fit_unsupervised_transfer` found.

    Attributes:
        labels: The class of each target row.
        scores: The class probabilities of each target row, shape ``(n_target, C)``.
        prior: The target's class shares, which are those of ``labels``.
        settings: The ``ridge`` and the ``smoothing``. Passing them back gives the same fit.
        info: Converged if every head and the transport did.
    """

    labels: jax.Array = row_field(labels=True)
    scores: jax.Array = row_field()
    prior: jax.Array
    settings: Settings
    info: Info
    _coef: jax.Array  # The candidates' heads, and then one that is fitted to the target's labels.
    _level: jax.Array
    _shares: jax.Array
    _priors: jax.Array
    _agreements: jax.Array

    @property
    def candidates(self) -> list[dict[str, Any]]:
        """Each one's ``name``, ``share``, own ``prior`` and ``agreement`` with the final labels."""
        priors, agreements = fetch((self._priors, self._agreements))
        return [
            {
                "name": name,
                "share": 1 / len(_CANDIDATES),
                "prior": priors[..., i, :],
                "agreement": agreements[..., i],
            }
            for i, name in enumerate(_CANDIDATES)
        ]

    def _logits(self, rows: jax.Array) -> jax.Array:
        logs = jax.nn.log_softmax(rows @ self._coef + self._level[:, None])
        return logsumexp(logs + jnp.log(self._shares)[:, None, None], axis=0)


def _limit_pairs(call: Call) -> None:
    count = call.length("x_target")
    limits.pairs("x_target", count, count, "fit on a subsample, and call predict on the rest")


@public(
    check=_limit_pairs,
    fix="raise ridge, standardise features of mixed units, or enable float64",
    returns=("x_target",),
    jit=composite,
    smoothing=readers.share,
)
def fit_unsupervised_transfer(
    x_source: ArrayLike,
    y_source: ArrayLike,
    x_target: ArrayLike,
    *,
    num_classes: int,
    mask: ArrayLike | None = None,
    key: OrDefault = None,
    ridge: ArrayLike | None = None,
    smoothing: ArrayLike | None = None,
) -> UnsupervisedTransfer:
    """Labels a target that has no labels, whose features and class shares may both have moved.

    It averages three logistic heads: the source's; the same, with the target moved to the source's
    mean; and one fitted to the source after :func:`fit_transport`. The last two first weight the
    source to the class shares that the first predicts. The mean is then smoothed over the target's
    ten nearest neighbours. It is meant for embeddings, whose columns share one unit. No gradient
    passes through the labels or the choice of neighbours.

    Args:
        x_source: Shape ``(n_source, d)``.
        y_source: Class ids ``0..C-1``.
        x_target: Shape ``(n_target, d)``.
        num_classes: The number of classes, ``C``. The target may lack some.
        mask: Booleans for the source rows. False rows are left out, and may hold NaN.
        key: Draws the 2,048 rows of each domain that transport is fitted on. ``None`` is a fixed
            seed.
        ridge: The heads' penalty, as in :func:`fit_logistic`. ``None`` is 0.0003 of the rows' total
            variance.
        smoothing: The neighbours' share of each row's scores, from 0 to 1. ``None`` is up to 0.85,
            as far as neighbours in the source share their labels.

    Returns:
        ``labels`` and ``scores`` at the target's rows; ``predict(x)`` and ``predict_proba(x)`` at
        new ones; ``prior``, ``candidates``, ``settings`` and ``info``. New rows have no neighbours,
        so a head that is fitted to the labels stands in for the smoothing. No row is kept.

    Example:
        >>> y = jnp.arange(40) // 20
        >>> x = 2.0 * y.astype(float) + jnp.linspace(-1, -0.5, 40)
        >>> fit = jaxtl.fit_unsupervised_transfer(x, y, x + 0.8, num_classes=2)
        >>> bool((fit.labels == y).all()), fit.predict([0.1, 2.0]).tolist()
        (True, [0, 1])
    """
    ridge = _default_ridge(x_source, x_target) if ridge is None else ridge
    plain = _head(x_source, y_source, ridge)
    centered, moved, transported = _adapted(x_source, y_source, x_target, plain, key)
    heads: tuple[LinearClassifier, ...] = plain, centered, _head(moved, y_source, ridge)
    smoothing = _default_smoothing(x_source, y_source, key) if smoothing is None else smoothing
    each, scores, guesses = _smoothed(heads, x_target, smoothing)
    heads += (_head(x_target, guesses, ridge),)
    return _assemble(
        heads, x_target, each, scores, transported, {"ridge": ridge, "smoothing": smoothing}
    )


@core
def _default_ridge(*samples: Sample) -> jax.Array:
    return _RIDGE * one_if_zero(jnp.sum(with_scales(*samples)[0].scales.pooled_deviation ** 2))


@core
def _head(x: Sample, y: Targets, ridge: jax.Array) -> LinearClassifier:
    return logistic(Design.of(x.rows), y, x.shares, ridge, jnp.array(default_tolerance() ** 0.5))


@core
def _adapted(
    source: Sample, y: Targets, target: Sample, plain: LinearClassifier, key: jax.Array
) -> tuple[LinearClassifier, Sample, Info]:
    """Gives the head with its mean moved, and the transported source."""
    counts = (
        target.counts
        @ jax.nn.one_hot(plain._affine(target.rows).argmax(axis=1), y.columns.shape[1])
        + 1
    )
    weights = source.shares * (
        y.columns @ divide_or_zero(counts / counts.sum(), source.shares @ y.columns)
    )
    gap = weights @ source.rows / weights.sum() - target.shares @ target.rows
    few = (
        v._replace(origin=0 * gap).at_most(_SAMPLE_ROWS, key)
        for v in (source._replace(weights=weights), target)
    )
    fit = transport.transport(  # type: ignore[call-arg]
        *few,  # type: ignore[arg-type]
        None,
        jnp.array(default_tolerance() ** 0.5),
        transport.MAX_STEPS,
    )
    return (
        plain._replace(_level=plain._affine(gap)),
        source._replace(rows=fit._source._apply(source.rows)),
        fit.info,
    )


def _neighbors(sample: Sample) -> tuple[jax.Array, jax.Array]:
    """Each row's nearest by the cosine, and the edges' weights, which are zero to any padding.

    A constant column keeps the rows' lengths from being lost, which matters among few columns.
    """
    x = sample.rows - sample.shares @ sample.rows
    lift = sqrt_or_zero(sample.shares @ jnp.vecdot(x, x)) / 2
    x = directions(jnp.column_stack([x, jnp.full(len(x), lift)]))
    chosen, weights = neighbor_edges(x, sample.mask, None, None, k=min(_NEIGHBORS, len(x)))
    return chosen, jnp.where(sample.keep[chosen], weights, 0)


@core
def _default_smoothing(source: Sample, y: Targets, key: jax.Array) -> jax.Array:
    """It follows how much more often than chance a source row's neighbours have its label."""
    few, ids = (v.at_most(_SAMPLE_ROWS, key) for v in (source, source._replace(rows=y.values)))
    alike = ids.rows[_neighbors(few)[0]] == ids.rows[:, None]
    chance = jnp.sum((source.shares @ y.columns) ** 2)
    excess = divide_or_zero(few.shares @ alike.mean(axis=1, dtype=float) - chance, 1 - chance)
    return _MOST_SMOOTHING * sqrt_or_zero(jnp.maximum(excess, 0))


@core
def _smoothed(
    heads: tuple[LinearClassifier, ...], target: Sample, smoothing: jax.Array
) -> tuple[jax.Array, jax.Array, Targets]:
    """Gives each head's probabilities, their smoothed mean, and its likeliest classes."""
    each = jax.nn.softmax(jnp.stack([head._affine(target.rows) for head in heads]))
    (chosen, weights), mean = _neighbors(target), each.mean(axis=0)
    senders = jnp.arange(chosen.size, dtype=jnp.int32) // chosen.shape[1]
    graph = sparse_graph(senders, chosen.ravel(), weights.ravel(), num_nodes=len(chosen))
    rate = divide_or_zero(smoothing, graph._degrees())

    def step(_: jax.Array, scores: jax.Array) -> jax.Array:
        return (1 - smoothing) * mean + smoothing * scores - rate * graph._laplacian(scores)

    scores = jax.lax.fori_loop(0, _SMOOTHING_STEPS, step, mean)
    guesses = Targets(
        values=scores.argmax(axis=1).astype(float), origin=jnp.zeros(()), num_classes=mean.shape[1]
    )
    return each, scores, guesses


@core
def _assemble(
    heads: tuple[LinearClassifier, ...],
    target: Sample,
    each: jax.Array,
    scores: jax.Array,
    transported: Info,
    settings: Settings,
) -> UnsupervisedTransfer:
    stacked, labels = jax.tree.map(lambda *v: jnp.stack(v), *heads), likeliest(scores)
    own, guesses = target.total / (_ROWS_A_CLASS * scores.shape[1]), likeliest(each)
    return UnsupervisedTransfer(
        labels=labels,
        scores=scores,
        prior=target.shares @ jax.nn.one_hot(labels, scores.shape[1]),
        settings=settings,
        info=stacked.info._mean(0)._and(transported.converged),
        _coef=stacked.coef,
        _level=stacked._level,
        _shares=jnp.append(jnp.full(len(each), 1 / len(each)), own) / (1 + own),
        _priors=target.shares @ jax.nn.one_hot(guesses, scores.shape[1]),
        _agreements=(guesses == labels).astype(float) @ target.shares,
    )
