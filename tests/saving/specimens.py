"""A small result of every type, alone and batched, and all that a user can read from one.

``python -m tests.saving.specimens FOLDER`` writes a file for each. Run it once for each new format
version, into ``kept/version-N``, and never rewrite what it wrote.
"""

import inspect
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import scipy.sparse

import jaxtl
from jaxtl._src.tables.fitting.boosted_trees import boost
from jaxtl._src.tables.fitting.folds import FoldMasks
from jaxtl._src.tables.fitting.level_effects import fit_effects

_RNG = np.random.default_rng(0)
X, Z = _RNG.normal(size=(30, 2)) + 50, 0.6 * _RNG.normal(size=(24, 2)) + 50.7
Y = X[:, 0] - X[:, 1] + _RNG.normal(size=30) / 3
IDS, TASK, LABELED = Y.argsort().argsort() // 10, np.arange(30) % 2, np.arange(30) % 3 != 1
LOG_PROBS, PAIR, C = np.sin(np.arange(90.0)).reshape(30, 3) - 2, 1 - np.eye(2), {"num_classes": 3}
HALVES = np.arange(2)[:, None] != TASK
ADAM = optax.adam(0.1)
ARGUMENTS = {"x": Z[:5], "task": TASK[:5], "source_log_probs": LOG_PROBS[:5]}
ARGUMENTS["predicted"] = np.eye(3)[IDS[:5]] / 2 + 1 / 6


def objective(params, key):
    return jnp.sum((params["w"] - jax.random.normal(key, (2,))) ** 2)


def first_row(x):
    return jnp.asarray(x.to_numpy() if isinstance(x, pd.DataFrame) else x)[0]


def revised(x):
    """The target is the source in other units, so its labels revise the mixture."""
    return jaxtl.adapt(x, Y, (X - 50) * [3, 0.3] + 51, y_target=Y)


# fmt: off
MAKERS = {
    "info": lambda x: jaxtl.fit_iwls(x, Y).info,
    "iwls": lambda x: jaxtl.fit_iwls(x, Y),
    "logistic": lambda x: jaxtl.fit_logistic(x, IDS, **C),
    "kernel-features": lambda x: jaxtl.fit_kernel_features(x, num_features=4),
    "ratio": lambda x: jaxtl.fit_ratio(x, Z),
    "logistic-ratio": lambda x: jaxtl.fit_logistic_ratio(x, Z),
    "kmm": lambda x: jaxtl.fit_kmm(x, Z),
    "rulsif": lambda x: jaxtl.fit_rulsif(x, Z, centers=5, bandwidth=1.0, ridge=0.1),
    "kliep": lambda x: jaxtl.fit_kliep(x, Z, centers=5, bandwidth=1.0),
    "kde-ratio": lambda x: jaxtl.fit_kde_ratio(x, Z, mask=LABELED),
    "diagnostics": lambda x: jaxtl.shift_diagnostics(x, Z, 1.0 + TASK),
    "balancing": lambda x: jaxtl.fit_entropy_balancing(x, Z, ridge=0.1),
    "risk": lambda x: jaxtl.estimate_risk(x, Y**2, Z),
    "shift-test": lambda x: jaxtl.shift_test(x, Z),
    "label-shift": lambda x: jaxtl.fit_label_shift(
        LOG_PROBS + 3 * np.eye(3)[IDS], IDS, LOG_PROBS * first_row(x)[0] / 25),
    "shift-regressor": lambda x: jaxtl.fit_covariate_shift(x, Y, Z),
    "shift-classifier": lambda x: jaxtl.fit_covariate_shift(
        x, IDS, Z, ratio=1.0 + TASK, alphas=[0.0, 1.0], ridges=[0.1, 1.0], **C),
    "sparse-graph": lambda x: jaxtl.knn_graph(x, k=3),
    "graph-of-copies": lambda x: jaxtl.knn_graph(x.round(), k=3),
    "dense-graph": lambda x: jaxtl.gaussian_graph(x, bandwidth=1.0),
    "node-scores": lambda x: jaxtl.fit_label_propagation(jaxtl.knn_graph(x), Y, LABELED, lam=0.1),
    "node-labels": lambda x: jaxtl.fit_poisson_learning(jaxtl.knn_graph(x), IDS, LABELED, **C),
    "semi-supervised": lambda x: jaxtl.fit_semi_supervised(x, IDS, LABELED, **C),
    "self-training": lambda x: jaxtl.fit_self_training(x, IDS, LABELED, threshold=0.6, **C),
    "clusters": lambda x: jaxtl.fit_cluster_labels(x, IDS, LABELED, num_clusters=4, **C),
    "mixture": lambda x: jaxtl.fit_gaussian_mixture(x, IDS, LABELED, **C),
    "task-regressor": lambda x: jaxtl.fit_multitask_graph(x, Y, TASK, PAIR, lam=0.1),
    "task-classifier": lambda x: jaxtl.fit_multitask_graph(
        x, IDS, TASK, PAIR, lam=0.1, ridge=0.1, **C),
    "shared-regressor": lambda x: jaxtl.fit_multitask_shared(x, Y, TASK, num_tasks=2, lam=0.1),
    "shared-classifier": lambda x: jaxtl.fit_multitask_shared(
        x, IDS, TASK, num_tasks=2, lam=0.1, **C),
    "sparse-regressor": lambda x: jaxtl.fit_multitask_sparse(x, Y, TASK, num_tasks=2),
    "sparse-classifier": lambda x: jaxtl.fit_multitask_sparse(
        x, IDS, TASK, num_tasks=2, lam=0.1, **C),
    "transport": lambda x: jaxtl.fit_transport(x, Z),
    "posterior-ratio": lambda x: jaxtl.fit_posterior_ratio(x, IDS, LOG_PROBS),
    "unsupervised": lambda x: jaxtl.fit_unsupervised_transfer(x, IDS, Z, **C),
    "coral": lambda x: jaxtl.fit_coral(x, Z),
    "kernel-tca": lambda x: jaxtl.fit_tca(x, Z, num_components=2, kernel_features=4),
    "kernel-regressor": lambda x: jaxtl.fit_kernel_model(x, Y, num_centers=5, num_rounds=1),
    "kernel-classifier": lambda x: jaxtl.fit_kernel_model(x, IDS, num_centers=0, **C),
    "minimum": lambda x: jaxtl.minimize(
        lambda w, a: jnp.sum((w - a) ** 2), np.ones(2), first_row(x)),
    "static-sweep": lambda x: jaxtl.sweep(
        lambda a, *, f: a * len(f), {"f": ["a", "bc"]})(first_row(x)),
    "shift-data": lambda x: jaxtl.datasets.make_gaussian_shift(
        num_source=3, num_target=2, shift=first_row(x)[0] / 50),
    "training": lambda x: jaxtl.train(
        objective, {"w": first_row(x)}, optimizer=ADAM, num_steps=3),
    "sweep": lambda x: jaxtl.sweep(
        lambda x, *, ridge, key: jaxtl.fit_iwls(x, Y + jax.random.normal(key), ridge=ridge),
        {"ridge": [0.0, 1.0], "key": jax.random.split(jax.random.key(0))})(x),
}
ON_THE_HOST = {  # These have no batch.
    "sparse-rows": lambda x: jaxtl.sparse_rows(scipy.sparse.csr_array(np.asarray(x))),
    "table-encoder": lambda x: jaxtl.fit_table_encoder(x),
    "adapted": lambda x: jaxtl.adapt(x, np.array(list("abc"))[IDS], Z),
    "adapted-prices": lambda x: jaxtl.adapt(x, np.exp(2 * Y), Z),
    "adapted-by-labels": revised,
    "assessment": lambda x: jaxtl.assess(
        x, IDS, np.exp(LOG_PROBS) / np.exp(LOG_PROBS).sum(axis=1, keepdims=True), Z,
        np.full((24, 3), 1 / 3), y_target=IDS[:24] // 2 * 2, by=TASK[:24]),
    "level-effects": lambda x: fit_effects(  # Inside an adapted fit, for a column of many levels.
        np.c_[IDS, IDS], np.arange(1), np.asarray(x)[:, :1], np.ones(30),
        FoldMasks(HALVES, ~HALVES))[0],
    "boosted-trees": lambda x: boost(  # Inside an adapted fit of a long table.
        np.asarray(x), Y[:, None], np.ones(30), (HALVES, ~HALVES),
        np.random.default_rng(0))[0],
}
# fmt: on


def observe(node, path="result"):
    """Every public field, property and function of rows, as arrays under their paths."""
    if isinstance(node, jaxtl.types.SparseRows):
        return {path: node.toarray()}
    if isinstance(node, jaxtl.types.OptState):
        node = node.optax_state
    if isinstance(node, dict | tuple):
        items = node.items() if isinstance(node, dict) else enumerate(node)
        return {k: v for key, item in items for k, v in observe(item, f"{path}.{key}").items()}
    if inspect.ismethod(node):
        names = list(inspect.signature(node).parameters)
        if (names[:1] != ["x"] and node.__name__ != "to_dense") or node.__name__ == "check":
            return {}
        try:
            return {path: np.asarray(node(**{k: ARGUMENTS[k] for k in names if k in ARGUMENTS}))}
        except (TypeError, ValueError):  # Such as a ratio that was given, at new rows.
            return {}
    if type(node).__module__.startswith("jaxtl."):
        names = [name for name in dir(node) if not name.startswith("_") and hasattr(node, name)]
        return observe({name: getattr(node, name) for name in names}, path)
    if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
        node = jax.random.key_data(node)
    if isinstance(node, list):
        return observe(tuple(node), path)
    return {} if callable(node) or node is None else {path: np.asarray(node)}


def write(folder):
    folder.mkdir(parents=True)
    for name, make in (MAKERS | ON_THE_HOST).items():
        results = {"alone": make(pd.DataFrame(X, columns=["a", "b"]))}
        if name in MAKERS:
            results["batch"] = jax.vmap(make)(np.stack([X, X[::-1] - 0.2]))
        saved = {"results": results, "seen": observe(results)}
        jaxtl.save(folder / f"{name}.npz", saved, keep_rows=name != "adapted-prices")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
