"""Every public function that takes rows, at its default settings, and data to call it with."""

import inspect

import numpy as np

import jaxtl

N, M = 64, 48
TRIANGLE = 1 - np.eye(3)
C = {"num_classes": 3}
FUNCTIONS = {name for name in jaxtl.__all__ if inspect.isfunction(getattr(jaxtl, name))}

# A call takes any of the entries of ``data``.
# fmt: off
CALLS = {
    "rbf_kernel": lambda x, z: jaxtl.rbf_kernel(x, z, bandwidth=None),
    "median_bandwidth": lambda x: jaxtl.median_bandwidth(x),
    "squared_mmd": lambda x, z, w: jaxtl.squared_mmd(x, z, weights=w),
    "kde_log_density": lambda x, z: jaxtl.kde_log_density(z, x),
    "fit_kernel_features": lambda x: jaxtl.fit_kernel_features(x, num_features=5),
    "flattened_weights": lambda w: jaxtl.flattened_weights(w, tau=0.5),
    "relative_weights": lambda w: jaxtl.relative_weights(w, alpha=0.5),
    "density_weights": lambda x, z: jaxtl.density_weights(x, z),
    "pooling_weights": lambda w: jaxtl.pooling_weights(N, 3, source_share=0.5, source_weights=w),
    "ratio_from_logits": lambda y: jaxtl.ratio_from_logits(y, num_source=1, num_target=2),
    "effective_sample_size": lambda w: jaxtl.effective_sample_size(w),
    "weighted_risk": lambda y, w, mask: jaxtl.weighted_risk(y, weights=w, mask=mask),
    "weighted_nll": lambda y, ids, w, mask: jaxtl.weighted_nll(
        np.reshape(y, (-1, 1)) * [[0, 1, 2]], ids, likelihood="categorical", weights=w, mask=mask),
    "multitask_risk": lambda y, task, w, mask: jaxtl.multitask_risk(
        y, task, num_tasks=3, weights=w, mask=mask),
    "laplacian_penalty": lambda y, graph: jaxtl.laplacian_penalty(y, graph),
    "agreement_penalty": lambda y: jaxtl.agreement_penalty(y, np.ones(len(y))),
    "fit_iwls": lambda x, y, w, mask: jaxtl.fit_iwls(x, y, weights=w, mask=mask),
    "fit_logistic": lambda x, ids, w, mask: jaxtl.fit_logistic(x, ids, weights=w, mask=mask, **C),
    "fit_ratio": lambda x, z, mask: jaxtl.fit_ratio(x, z, mask=mask),
    "fit_logistic_ratio": lambda x, z, mask: jaxtl.fit_logistic_ratio(x, z, mask=mask),
    "fit_kmm": lambda x, z, mask: jaxtl.fit_kmm(x, z, mask=mask),
    "fit_kmm with rank": lambda x, z, mask: jaxtl.fit_kmm(x, z, mask=mask, rank=16),
    "fit_rulsif": lambda x, z, mask: jaxtl.fit_rulsif(x, z, mask=mask),
    "fit_kliep": lambda x, z, mask: jaxtl.fit_kliep(x, z, mask=mask),
    "fit_kde_ratio": lambda x, z, mask: jaxtl.fit_kde_ratio(x, z, mask=mask),
    "shift_diagnostics": lambda x, z, w, mask: jaxtl.shift_diagnostics(x, z, w, mask=mask),
    "fit_covariate_shift": lambda x, y, z, mask: jaxtl.fit_covariate_shift(x, y, z, mask=mask),
    "knn_graph": lambda x: jaxtl.knn_graph(x),
    "gaussian_graph": lambda x: jaxtl.gaussian_graph(x, bandwidth=None),
    "predict_from_neighbors": lambda x, y, z: jaxtl.predict_from_neighbors(x, y, z),
    "fit_label_propagation": lambda graph, y, labeled: jaxtl.fit_label_propagation(
        graph, y, labeled, lam=0.1),
    "fit_poisson_learning": lambda graph, ids, labeled: jaxtl.fit_poisson_learning(
        graph, ids, labeled, **C),
    "fit_laplacian_ridge": lambda x, y, labeled, graph: jaxtl.fit_laplacian_ridge(
        x, y, labeled, graph, lam=0.1),
    "fit_self_training": lambda x, ids, labeled: jaxtl.fit_self_training(x, ids, labeled, **C),
    "fit_cluster_labels": lambda x, ids, labeled: jaxtl.fit_cluster_labels(
        x, ids, labeled, num_clusters=3, **C),
    "fit_gaussian_mixture": lambda x, ids, labeled: jaxtl.fit_gaussian_mixture(
        x, ids, labeled, **C),
    "stack_tasks": lambda x, y, z: jaxtl.fit_iwls(
        *jaxtl.stack_tasks([(x, y), (z, np.arange(np.shape(z)[0]))])[:2]),
    "fit_multitask_graph": lambda x, y, task, w, mask: jaxtl.fit_multitask_graph(
        x, y, task, TRIANGLE, lam=0.1, ridge=0.1, weights=w, mask=mask),
    "fit_multitask_shared": lambda x, ids, task, w, mask: jaxtl.fit_multitask_shared(
        x, ids, task, num_tasks=3, lam=0.1, weights=w, mask=mask, **C),
    "easy_adapt_features": lambda x, task: jaxtl.easy_adapt_features(x, task, num_tasks=3),
    "fit_easy_adapt": lambda x, y, z: jaxtl.fit_easy_adapt(
        x, y, z, np.arange(np.shape(z)[0]) % 3, lam=0.1),
    "fit_posterior_ratio": lambda x, ids, w, mask: jaxtl.fit_posterior_ratio(
        x, ids, np.full((len(ids), 3), -1.1), weights=w, mask=mask),
    "fit_coral": lambda x, z: jaxtl.fit_coral(x, z),
    "fit_subspace_alignment": lambda x, z: jaxtl.fit_subspace_alignment(x, z, num_components=1),
    "fit_tca": lambda x, z: jaxtl.fit_tca(x, z, num_components=1),
}
# fmt: on


def data(seed=0, d=4):
    """Rows ``x`` and shifted rows ``z`` of numbers that fill a uint8, and what goes with x."""
    rng = np.random.default_rng(seed)
    u, v = rng.normal(size=(N, d)), rng.normal(size=(M, d)) + 1 / d**0.5
    y = u[:, 0] + u[:, -1] ** 2 / 2 + rng.normal(size=N) / 2
    x, z = ((128 + 30 * a).round().clip(0, 255) for a in (u, v))
    return {
        "x": x,
        "z": z,
        "y": y,
        "ids": y.argsort().argsort() * 3 // N,
        "task": rng.permutation(N) % 3,
        "w": rng.lognormal(sigma=0.5, size=N),
        "labeled": rng.permutation(N) < N // 2,
        "mask": None,
        "adjacency": rng.random((N, N)) ** 8,
    }


def arguments(name):
    return list(inspect.signature(CALLS[name]).parameters)


def call(name, data):
    if "graph" in arguments(name):
        data = data | {"graph": jaxtl.Graph.from_adjacency(data["adjacency"])}
    return CALLS[name](*(data[argument] for argument in arguments(name)))


def output(result, z):
    """The numbers that a user would take from a result, at the rows ``z`` if it takes any."""
    if isinstance(result, jaxtl.Graph):
        return result.to_dense()
    if hasattr(result, "transform_source"):
        return result.transform_source(z) * result.transform_target(z)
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
