"""Semi-supervised learning in one call: several methods, mixed by their held-out labels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base.results import Info, Result, row_field, static_field
from jaxtl._src.base.rows import Sample
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.base.tracing import array_module, is_traced
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call, Rows, reads
from jaxtl._src.inputs.checks import ArrayLike, OrDefault
from jaxtl._src.inputs.padding import Padding
from jaxtl._src.inputs.targets import Targets
from jaxtl._src.models.classifier import likeliest, over_classes
from jaxtl._src.running.cores import composite, core
from jaxtl._src.running.devices import fetch
from jaxtl._src.semisupervised.candidates import Data, candidates_for, features
from jaxtl._src.semisupervised.graphs import knn_graph
from jaxtl._src.semisupervised.propagation import component_sums, warn_of_unreached
from jaxtl._src.solvers.fixed_point import Pair
from jaxtl._src.validation import tuning
from jaxtl._src.validation.tuning import Settings, Validation

_NEIGHBORS = 10
_FULL_EVIDENCE = 16  # Labels. Beyond, their evidence is tempered, so that close methods are mixed.


class SemiSupervisedFit(Result, tag="jaxtl/semi-supervised-fit"):
    """What :func:`fit_semi_supervised` found.

    Attributes:
        scores: At every row: values shaped like ``y``, or class probabilities.
        reached: Whether any label bears on each row, by a path in the graph or by a feature. If
            not, its scores are even, or the labels' mean. ``None`` if saved before format 7.
        settings: Each candidate's ``shares`` and, for classes, ``temperatures``.
        info: Converged if every candidate with a share did.
    """

    scores: jax.Array = row_field()
    reached: jax.Array | None = row_field()
    settings: Settings
    info: Info
    _losses: jax.Array
    _names: tuple[tuple[str, str], ...] = static_field()

    @property
    def labels(self) -> jax.Array:
        """The likeliest class at every row, or -1 where none is ``reached``. No gradient."""
        if "temperatures" not in self.settings:
            raise AttributeError("A regression has no labels; read scores, or pass num_classes.")
        best, xp = over_classes(likeliest, self.scores), array_module(self.scores)
        return best if self.reached is None else jax.device_put(xp.where(self.reached, best, -1))

    @property
    def candidates(self) -> list[dict[str, Any]]:
        """Each one's ``name``, ``assumption``, ``validation_loss`` and ``share``, on the host.

        The loss is the log loss or the squared error, and NaN if its solver failed. For a batch,
        the numbers are arrays.
        """
        if is_traced(self):
            raise TypeError(
                "candidates has text; return the fit from jit or vmap, and read it then."
            )
        numbers = (
            np.moveaxis(np.asarray(v), -1, 0)
            for v in fetch((self._losses, self.settings["shares"]))
        )
        return [
            {"name": name, "assumption": assumption}
            | {
                k: v if v.ndim else float(v)
                for k, v in (("validation_loss", loss), ("share", share))
            }
            for (name, assumption), loss, share in zip(self._names, *numbers, strict=True)
        ]

    @property
    def assumption(self) -> Any:
        """In words, the one whose candidates have the most share; for a batch, an array."""
        totals = dict[str, Any]()
        for found in self.candidates:
            totals[found["assumption"]] = totals.get(found["assumption"], 0) + found["share"]
        best = np.array([*totals])[np.argmax([*totals.values()], axis=0)]
        return best if best.ndim else best.item()


@reads("shares", "temperatures")
def _read_by_candidate(name: str, value: ArrayLike, call: Call) -> jax.Array:
    count = len(candidates_for(call["num_classes"], 1))
    if name == "temperatures" and not call["num_classes"]:
        raise ValueError("temperatures is for classes; pass num_classes too, or leave it out.")
    if np.shape(value) != (count,):
        raise ValueError(f"{name} has shape {np.shape(value)}; pass {count} numbers.")
    found = checks.weights(name, value)
    return checks.in_range(name, found, positive=True) if name == "temperatures" else found


def _check(call: Call) -> None:
    """Also builds the default graph, whose layout needs the host."""
    tuning.require_two(call)
    if call["graph"] is None:
        x, k, key = call.samples[0], min(_NEIGHBORS, call.num_rows - 1), call["key"]
        if call.table.is_sparse:
            call.read["graph"] = knn_graph(call.table.given, k=k, metric="cosine")
        else:
            few = call.padding().trim(features(x.rows, x.mask, key)[2])
            call.read["graph"] = knn_graph(few, k=k, approximate=True, key=key)


@public(
    Rows(sparse=True),
    check=_check,
    report=warn_of_unreached,
    fix="give a share only to candidates with a validation loss, or enable float64",
    jit=None,
)
def fit_semi_supervised(
    x: ArrayLike,
    y: ArrayLike,
    labeled: ArrayLike,
    *,
    graph: Graph | None = None,
    num_classes: int | None = None,
    groups: Any = None,
    key: OrDefault = None,
    shares: ArrayLike | None = None,
    temperatures: ArrayLike | None = None,
) -> SemiSupervisedFit:
    """Labels every row from a few labels, with nothing to choose.

    The candidates are the supervised linear fit, the same on features that are smoothed over the
    graph, label propagation, Poisson learning, and votes in k-means clusters. They are mixed by how
    likely each makes the labels that five folds hold out. The columns' units do not matter, and a
    labelled row keeps its label. Gradients pass through all but the neighbours, the clusters, the
    temperatures and the offsets that match the labels' class shares.

    Args:
        x: Labelled and unlabelled rows, shape ``(n, d)``, dense or sparse.
        y: Values of shape ``(n,)`` or ``(n, k)``, or class ids. Ignored where ``labeled`` is False,
            and may be NaN there.
        labeled: Booleans, shape ``(n,)``. Two labels a class are enough to validate on.
        graph: A :class:`Graph` with a node for each row. ``None`` joins each row to its ten nearest
            in the top principal components, or for sparse rows by their cosines.
        num_classes: Given for classification.
        groups: An id for each labelled row. A group is held out whole.
        key: Draws the folds, the components and the clusters. ``None`` is a fixed seed.
        shares: Non-negative, one for each of a fit's ``candidates``, in place of those it chooses.
        temperatures: What divides each one's class scores. ``None`` has them chosen.

    Returns:
        ``scores``, for classes ``labels``, ``reached``, ``assumption``, ``candidates``,
        ``settings`` and ``info``. For new rows, see :func:`predict_from_neighbors`.

    Example:
        >>> x = jnp.append(jnp.linspace(0, 1, 30), jnp.linspace(2, 3, 30))
        >>> labeled = jnp.arange(60) % 15 == 0
        >>> fit = jaxtl.fit_semi_supervised(x, x > 1.5, labeled, num_classes=2)
        >>> fit.labels[28:32].tolist()
        [0, 0, 1, 1]
    """
    chosen = None
    if not is_traced(labeled):  # Their places are then known, so the linear fits need no others.
        places = np.flatnonzero(labeled).astype(np.int32)
        chosen = Sample((padding := Padding.of(len(places)))(places), padding.mask())  # type: ignore[arg-type]
    given = {
        k: v for k, v in {"shares": shares, "temperatures": temperatures}.items() if v is not None
    }
    return _fit(x, y, graph, chosen, Validation(key, labeled, x.groups), given)  # type: ignore[arg-type]


@composite
def _fit(
    x: Sample,
    labels: Targets,
    graph: Graph,
    chosen: Sample | None,
    validation: Validation,
    given: Settings,
) -> SemiSupervisedFit:
    (y, unit), candidates = labels.rescaled(), candidates_for(labels.num_classes, len(x.rows))
    z, components, _ = features(x.rows, x.mask, validation.key)
    data, trains = Data(z, components, graph, y, x.keep, chosen), _trains(validation, y)
    scorers = (v.prepare(data, validation.key) for v in candidates)
    found = [_held_out_and_whole(jax.lax.map(scorer, trains), trains) for scorer in scorers]
    reached = _reached(x.rows, graph, trains[-1])
    scores, settings, losses, info = _mix(
        found, y, (trains[-1], reached), unit, labels.origin, given
    )
    names = tuple((v.name, v.assumption) for v in candidates)
    return SemiSupervisedFit(
        scores=scores, reached=reached, settings=settings, info=info, _losses=losses, _names=names
    )


@core
def _trains(validation: Validation, y: Targets) -> jax.Array:
    """The rows that each fold trains on, and last all the labelled ones."""
    assert validation.eligible is not None
    labeled = validation.eligible.astype(float)
    splits = validation.splits(labeled, y.strata)
    return jnp.vstack([splits.training, labeled]) > 0


@core
def _reached(x: Any, graph: Graph, labeled: jax.Array) -> jax.Array:
    """Which rows share a component with a label, or a column in which they leave the origin.

    If the labelled rows vary at all, one of them at the origin bears on the others there.
    """
    sizes = x._replace(data=jnp.abs(x.data)) if isinstance(x, SparseRows) else jnp.abs(x)
    seen = (labeled.astype(float) @ sizes > 0).astype(float)
    blank = sizes @ jnp.ones_like(seen) == 0
    by_features = (sizes @ seen > 0) | (blank & jnp.any(blank & labeled) & seen.any())
    return by_features | (component_sums(labeled.astype(float), graph._components()) > 0)


@core
def _held_out_and_whole(fits: tuple[jax.Array, jax.Array], trains: jax.Array) -> tuple[Any, ...]:
    scores, ok = fits
    own = jnp.arange(trains.shape[1], dtype=jnp.int32)
    scores = jnp.where(ok.all(), scores, 0)
    return scores[trains.argmin(axis=0), own], scores[-1], ok.all()


@core
def _mix(
    found: list[Any], y: Targets, rows: Pair, unit: jax.Array, origin: Any, given: Settings
) -> tuple[jax.Array, Settings, jax.Array, Info]:
    held_out, whole, ok = (jnp.stack(v) for v in zip(*found, strict=True))
    labeled, reached = rows
    count, settings = labeled.sum(dtype=float), dict(given)
    weights = labeled.astype(float) / count
    if y.num_classes:
        labels, split = y.columns, tuning.Split(weights, weights)
        curves = jax.vmap(lambda v, heat: tuning.held_out_loss(v.T, y.values, split, heat))(
            held_out, {"temperature": given.get("temperatures")}
        )
        settings.setdefault(
            "temperatures", jnp.asarray(tuning.TEMPERATURES, float)[curves.argmin(axis=1)]
        )
        losses = misfits = curves.min(axis=1)
        whole = jax.nn.softmax(whole / settings["temperatures"][:, None, None])
    else:
        labels = y.values
        losses = ((held_out - labels) ** 2).reshape(*held_out.shape[:2], -1).sum(axis=2) @ weights
        misfits = jnp.log(losses + 1e-12) / 2
    evidence = jnp.minimum(count, jnp.sqrt(_FULL_EVIDENCE * count))
    settings.setdefault("shares", jax.nn.softmax(-evidence * misfits, where=ok))
    mixed = jnp.tensordot(settings["shares"] / settings["shares"].sum(), whole, 1)
    unknown = 1 / y.num_classes if y.num_classes else jnp.tensordot(weights, labels, 1)
    mixed = jnp.where(reached.reshape(-1, *[1] * (mixed.ndim - 1)), mixed, unknown)
    scores = unit * jnp.where(labeled, labels.T, mixed.T).T + origin
    info = Info._of_formula(ok.any() & jnp.all(ok | (settings["shares"] == 0)))
    return scores, settings, jnp.where(ok, losses * unit**2, jnp.nan), info
