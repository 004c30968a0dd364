"""Every public function that computes on arrays, and data to call it with."""

import inspect
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl

N, M = 64, 48
C = {"num_classes": 3}
FUNCTIONS = {name for name in jaxtl.__all__ if inspect.isfunction(getattr(jaxtl, name))}


class Entry(NamedTuple):
    """How to call one function.

    Attributes:
        call: Takes entries of ``data`` by name, and any settings by keyword.
        varied: Settings that depend on a number in (0, 1), for ``vmap`` and ``grad`` to move.
        required: Settings that have no default.
    """

    call: Callable
    varied: Callable | None = None
    required: dict = {}  # noqa: RUF012


def entry(call, varied=None, **required):
    return Entry(call, varied, required)


def steps(z):
    return np.arange(np.shape(z)[0])


def times(values, factors):
    with jax.transfer_guard("allow"):  # This prepares an argument; the call itself stays guarded.
        return (jnp if isinstance(values, jnp.ndarray) else np).reshape(values, (-1, 1)) * factors


def width(s):
    return {"bandwidth": 4 * s}


def ridge(s):
    return {"ridge": s}


def lam(s):
    return {"lam": s}


# fmt: off
CALLS = {
    "rbf_kernel": entry(lambda x, z, **k: jaxtl.rbf_kernel(x, z, **k), width, bandwidth=None),
    "median_bandwidth": entry(lambda x: jaxtl.median_bandwidth(x)),
    "squared_mmd": entry(lambda x, z, w, **k: jaxtl.squared_mmd(x, z, weights=w, **k), width),
    "kde_log_density": entry(lambda x, z, **k: jaxtl.kde_log_density(z, x, **k), width),
    "fit_kernel_features": entry(
        lambda x, **k: jaxtl.fit_kernel_features(x, **k), width, num_features=5),
    "flattened_weights": entry(
        lambda w, **k: jaxtl.flattened_weights(w, **k), lambda s: {"tau": s}, tau=0.5),
    "relative_weights": entry(
        lambda w, **k: jaxtl.relative_weights(w, **k), lambda s: {"alpha": s}, alpha=0.5),
    "density_weights": entry(lambda x, z: jaxtl.density_weights(x, z)),
    "pooling_weights": entry(
        lambda w, **k: jaxtl.pooling_weights(len(w) or N, 3, source_weights=w, **k),
        lambda s: {"source_share": s}, source_share=0.5),
    "ratio_from_logits": entry(
        lambda y, **k: jaxtl.ratio_from_logits(y, num_target=2, **k),
        lambda s: {"num_source": s}, num_source=1),
    "effective_sample_size": entry(lambda w: jaxtl.effective_sample_size(w)),
    "weighted_risk": entry(lambda y, w, mask: jaxtl.weighted_risk(y, weights=w, mask=mask)),
    "weighted_nll": entry(lambda y, ids, w, mask: jaxtl.weighted_nll(
        times(y, np.array([[0.0, 1, 2]])), ids, likelihood="categorical", weights=w, mask=mask)),
    "multitask_risk": entry(lambda y, task, w, mask: jaxtl.multitask_risk(
        y, task, num_tasks=3, weights=w, mask=mask)),
    "l2_penalty": entry(lambda params: jaxtl.l2_penalty([params, {"b": params[0]}])),
    "task_graph_penalty": entry(
        lambda params, similarity: jaxtl.task_graph_penalty([params], similarity)),
    "laplacian_penalty": entry(lambda y, graph: jaxtl.laplacian_penalty(y, graph)),
    "agreement_penalty": entry(lambda y: jaxtl.agreement_penalty(y, np.ones(len(y)))),
    "fit_iwls": entry(
        lambda x, y, w, mask, **k: jaxtl.fit_iwls(x, y, weights=w, mask=mask, **k), ridge),
    "fit_logistic": entry(lambda x, ids, w, mask, **k: jaxtl.fit_logistic(
        x, ids, weights=w, mask=mask, **C, **k), ridge),
    "fit_kernel_model": entry(
        lambda x, y, w, mask, **k: jaxtl.fit_kernel_model(x, y, weights=w, mask=mask, **k),
        lambda s: {"ridge": s / 9, "mixing": s, "num_rounds": 1, "num_centers": 9}),
    "fit_kernel_model for classes": entry(
        lambda x, ids, mask, **k: jaxtl.fit_kernel_model(x, ids, mask=mask, **C, **k),
        lambda s: {"ridge": s / 9, "num_rounds": 0, "num_centers": 9}),
    "fit_ratio": entry(lambda x, z, mask, **k: jaxtl.fit_ratio(x, z, mask=mask, **k)),
    "fit_logistic_ratio": entry(
        lambda x, z, mask, **k: jaxtl.fit_logistic_ratio(x, z, mask=mask, **k), ridge),
    "fit_kmm": entry(lambda x, z, mask, **k: jaxtl.fit_kmm(x, z, mask=mask, **k),
        lambda s: {"bandwidth": 2.0, "ridge": 4 * s}),
    "fit_kmm with rank": entry(lambda x, z, mask, **k: jaxtl.fit_kmm(x, z, mask=mask, **k),
        lambda s: {"bandwidth": 2.0, "ridge": 4 * s}, rank=16),
    "fit_rulsif": entry(lambda x, z, mask, **k: jaxtl.fit_rulsif(x, z, mask=mask, **k),
        lambda s: {"alpha": s, "centers": 9}),
    "fit_kliep": entry(lambda x, z, mask, **k: jaxtl.fit_kliep(x, z, mask=mask, **k),
        lambda s: {"bandwidth": 4 * s, "centers": 9}),
    "fit_kde_ratio": entry(
        lambda x, z, mask, **k: jaxtl.fit_kde_ratio(x, z, mask=mask, **k), width),
    "shift_diagnostics": entry(
        lambda x, z, w, mask, **k: jaxtl.shift_diagnostics(x, z, w, mask=mask, **k)),
    "fit_covariate_shift": entry(
        lambda x, y, z, mask, **k: jaxtl.fit_covariate_shift(x, y, z, mask=mask, **k),
        lambda s: {"taus": s, "ridges": [0.01, 10.0]}),
    "fit_entropy_balancing": entry(
        lambda x, z, mask, **k: jaxtl.fit_entropy_balancing(x, z, mask=mask, **k),
        ridge, ridge=0.01),
    "estimate_risk": entry(
        lambda x, y, z, mask, **k: jaxtl.estimate_risk(x, y, z, mask=mask, **k),
        lambda s: {"level": s}),
    "shift_test": entry(lambda x, z, mask: jaxtl.shift_test(x, z, mask=mask)),
    "estimate_error_rate": entry(lambda ids, y, mask: jaxtl.estimate_error_rate(
        times(y, np.array([[-1.0, 0, 1]])), ids, np.arange(-1, 2) * np.linspace(-2, 2, M)[:, None],
        mask=mask)),
    "information_penalty": entry(
        lambda y, mask: jaxtl.information_penalty(times(y, np.array([[0.0, 1, 2]])), mask=mask)),
    "fit_unsupervised_transfer": entry(lambda x, ids, z, mask, **k: jaxtl.fit_unsupervised_transfer(
        x, ids, z, mask=mask, **C, **k), lambda s: {"ridge": s / 9}),
    "conformal_threshold": entry(
        lambda y, mask: jaxtl.conformal_threshold(y, coverage=0.8, mask=mask)),
    "fit_label_shift": entry(lambda ids, y, w, mask, **k: jaxtl.fit_label_shift(
        times(y, np.array([[-1.0, 0, 1]])), ids, np.arange(-1, 2) * np.linspace(-2, 2, M)[:, None],
        source_weights=w, mask=mask, **k)),
    "knn_graph": entry(lambda x, **k: jaxtl.knn_graph(x, **k), width),
    "gaussian_graph": entry(lambda x, **k: jaxtl.gaussian_graph(x, **k), width, bandwidth=None),
    "predict_from_neighbors": entry(lambda x, y, z: jaxtl.predict_from_neighbors(x, y, z)),
    "fit_label_propagation": entry(lambda graph, y, labeled, **k: jaxtl.fit_label_propagation(
        graph, y, labeled, **k), lam, lam=0.1),
    "smooth": entry(lambda x, graph, **k: jaxtl.smooth(x, graph, **k), lam, lam=0.5),
    "fit_semi_supervised": entry(lambda x, y, labeled, graph, **k: jaxtl.fit_semi_supervised(
        x, y, labeled, graph=graph, **k)),
    "fit_poisson_learning": entry(lambda graph, ids, labeled, **k: jaxtl.fit_poisson_learning(
        graph, ids, labeled, **C, **k)),
    "fit_laplacian_ridge": entry(lambda x, y, labeled, graph, **k: jaxtl.fit_laplacian_ridge(
        x, y, labeled, graph, **k), lam, lam=0.1),
    "fit_self_training": entry(
        lambda x, ids, labeled, **k: jaxtl.fit_self_training(x, ids, labeled, **C, **k),
        lambda s: {"threshold": 0.4, "ridge": s / 9}),
    "fit_cluster_labels": entry(lambda x, ids, labeled, **k: jaxtl.fit_cluster_labels(
        x, ids, labeled, num_clusters=3, **C, **k)),
    "fit_gaussian_mixture": entry(
        lambda x, ids, labeled, **k: jaxtl.fit_gaussian_mixture(x, ids, labeled, **C, **k),
        lambda s: {"unlabeled_weight": s}),
    "stack_tasks": entry(
        lambda x, y, z: jaxtl.fit_iwls(*jaxtl.stack_tasks([(x, y), (z, steps(z))])[:2])),
    "fit_multitask_graph": entry(
        lambda x, y, task, similarity, w, mask, **k: jaxtl.fit_multitask_graph(
            x, y, task, similarity, weights=w, mask=mask, **k),
        lambda s: {"lam": s, "ridge": s}, lam=0.1, ridge=0.1),
    "fit_multitask_shared": entry(lambda x, ids, task, w, mask, **k: jaxtl.fit_multitask_shared(
        x, ids, task, num_tasks=3, weights=w, mask=mask, **C, **k), lam, lam=0.1),
    "fit_multitask_shared tuned": entry(lambda x, y, task, w, mask, **k: jaxtl.fit_multitask_shared(
        x, y, task, num_tasks=3, weights=w, mask=mask, **k)),
    "fit_multitask_sparse": entry(lambda x, ids, task, w, mask, **k: jaxtl.fit_multitask_sparse(
        x, ids, task, num_tasks=3, weights=w, mask=mask, **C, **k),
        lambda s: {"lam": s / 30}, lam=0.1),
    "fit_multitask_low_rank": entry(lambda x, y, task, w, mask, **k: jaxtl.fit_multitask_low_rank(
        x, y, task, num_tasks=3, weights=w, mask=mask, **k), lambda s: {"lam": s / 3}, lam=2.0),
    "easy_adapt_features": entry(lambda x, task: jaxtl.easy_adapt_features(x, task, num_tasks=3)),
    "fit_easy_adapt": entry(lambda x, y, z, **k: jaxtl.fit_easy_adapt(x, y, z, steps(z) % 3, **k),
        lambda s: {"lam": s, "x_unlabeled": np.eye(4), "agreement": s}, lam=0.1),
    "fit_posterior_ratio": entry(lambda x, ids, log_probs, w, mask, **k: jaxtl.fit_posterior_ratio(
        x, ids, log_probs, weights=w, mask=mask, **k),
        lambda s: {"l1": s / 9, "source_coef": s * np.eye(4, 3)}, ridge=0.01),
    "fit_coral": entry(lambda x, z, mask, **k: jaxtl.fit_coral(x, z, mask=mask, **k), ridge),
    "fit_transport": entry(
        lambda x, z, **k: jaxtl.fit_transport(x, z, **k), lambda s: {"epsilon": s / 4}),
    "fit_linear_transport": entry(lambda x, z, **k: jaxtl.fit_linear_transport(x, z, **k), ridge),
    "circular_risk": entry(lambda x, y, z: jaxtl.circular_risk(
        lambda x, y, _, new: jaxtl.predict_from_neighbors(x, y, new, k=3), x, y, z, num_folds=2)),
    "fit_subspace_alignment": entry(
        lambda x, z: jaxtl.fit_subspace_alignment(x, z, num_components=1)),
    "fit_tca": entry(lambda x, z, **k: jaxtl.fit_tca(x, z, num_components=1, **k),
        lambda s: {"ridge": s, "kernel_features": 9}),
    "minimize": entry(lambda params, **k: jaxtl.minimize(
        lambda w, a, s: jnp.exp(a @ w + 1).sum() + s * w @ w, np.zeros(4), params, k["ridge"],
        ), lambda s: {"ridge": jnp.sqrt(s)}),
    "sweep": entry(
        lambda ratio, tau: jaxtl.sweep(jaxtl.flattened_weights, {"tau": tau})(ratio).value,
        lambda s: {"tau": s * jnp.ones(2)}),
}
# fmt: on
NO_ROWS = {"l2_penalty", "task_graph_penalty", "minimize", "sweep"}

# The methods that the library was founded on. The default run transforms them.
CORE = {
    *("weighted_nll", "flattened_weights", "relative_weights", "fit_iwls", "fit_logistic_ratio"),
    *("fit_kmm", "fit_label_propagation", "fit_multitask_graph", "fit_multitask_shared"),
    "fit_easy_adapt",
}
# Between them, these read every kind of input in every way that the boundary does.
REPRESENTATIVE = {
    *("weighted_nll", "rbf_kernel", "fit_iwls", "fit_logistic_ratio", "fit_covariate_shift"),
    *("knn_graph", "fit_label_propagation", "fit_multitask_shared", "fit_posterior_ratio"),
    "fit_coral",
}


def boundary_mark(name):
    """For a check that compiles the function anew, of machinery that the functions share."""
    return pytest.mark.slow if name in REPRESENTATIVE else pytest.mark.study


def data(seed=0, d=4, n=N, m=M):
    """Rows ``x`` and shifted rows ``z`` of numbers that fill a uint8, and what goes with x."""
    rng = np.random.default_rng(seed)
    u, v = rng.normal(size=(n, d)), rng.normal(size=(m, d)) + 1 / d**0.5
    y = u[:, 0] + u[:, -1] ** 2 / 2 + rng.normal(size=n) / 2
    x, z = ((128 + 30 * a).round().clip(0, 255) for a in (u, v))
    return {
        "x": x,
        "z": z,
        "y": y,
        "ids": y.argsort().argsort() * 3 // n,
        "task": rng.permutation(n) % 3,
        "w": rng.lognormal(sigma=0.5, size=n),
        "labeled": rng.permutation(n) < n // 2,
        "mask": None,
        "adjacency": rng.random((n, n)) ** 8,
        "log_probs": np.full((n, 3), -1.1),
        "similarity": 1 - np.eye(3),
    }


def arguments(name):
    names = inspect.signature(CALLS[name].call).parameters
    return [argument for argument in names if argument not in ("k", "tau")]


def call(name, data, **settings):
    if "graph" in arguments(name) and "graph" not in data:
        data = data | {"graph": jaxtl.Graph.from_adjacency(data["adjacency"])}
    fn, _, required = CALLS[name]
    with warnings.catch_warnings():
        # So few rows are rightly too few for these two to vouch for their intervals.
        warnings.filterwarnings("ignore", "(estimate_risk|fit_label_shift)'s", jaxtl.OverlapWarning)
        return fn(*(data[argument] for argument in arguments(name)), **required | settings)


def output(result, z):
    """The numbers that a user would take from a result, at the rows ``z`` if it takes any."""
    if isinstance(result, jaxtl.Graph):
        return result.to_dense()
    if hasattr(result, "transform_source"):
        xp = jnp if isinstance(both := result.transform_source(z), jax.core.Tracer) else np
        return xp.multiply(both, result.transform_target(z))
    if isinstance(result, jaxtl.types.UnsupervisedTransfer):  # Its prior is a count.
        return result.predict_proba(z)
    for name in ("prior", "high", "column_gaps", "params"):
        if hasattr(result, name):
            return getattr(result, name)
    if hasattr(result, "predict"):
        names, ids = inspect.signature(result.predict).parameters, np.arange(np.shape(z)[0])
        if len(names) == 2:
            other = ids % 2 if "task" in names else np.sin(ids[:, None] + np.arange(3)) - 2
            return getattr(result, "predict_proba", result.predict)(z, other)
    methods = "predict_proba", "predict", "transform", "ratio"
    for name in (*methods, "weights", "imbalance_after", "scores"):
        if hasattr(result, name):
            return getattr(result, name)(z) if name in methods else getattr(result, name)
    return result
