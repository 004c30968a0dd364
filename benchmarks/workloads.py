"""What ``python -m benchmarks`` times. Each function takes 1 for the usual size, or 10.

Inputs are NumPy arrays in float32, so a timed call includes input checks and transfers.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaxtl
from benchmarks import cases, mlp, rivals

TAUS, RIDGES, FOLDS = np.linspace(0, 1, 21), np.logspace(-6, 1, 50), 5


class Unavailable(Exception):
    pass


class Work(NamedTuple):
    """A call to time.

    Attributes:
        shape: The size, in words.
        run: The call.
        numbers: From its result, the array to compare with float64 and with peers.
        cost: From its result, the operations and the bytes that the algorithm's main step needs.
        peers: Functions that prepare a ``Rival``.
        truth: The true ratio, if the numbers estimate it.
        tight: What to run in float64, if ``run`` has a loose tolerance.
    """

    shape: str
    run: Callable
    numbers: Callable
    cost: Callable
    peers: dict = {}  # noqa: RUF012
    truth: np.ndarray | None = None
    tight: Callable | None = None


def gaussians(n, d):
    """Source rows, their targets, target rows and the true ratio."""
    rng = np.random.default_rng(0)
    source, target = rng.standard_normal((2, n, d), np.float32)
    target += d**-0.5
    u = source.sum(axis=1) / d**0.5
    return source, u + u**2 / 2 + 0.3 * rng.standard_normal(n, np.float32), target, np.exp(u - 0.5)


def table(name):
    if not cases.has_data():
        raise Unavailable("JAXTL_DATA is not set")
    return cases.load(name)


def weights(fit):
    return fit.weights


def regression_grid(scale):
    x, y, target, ratio = gaussians(n := 20_000 * scale, 64)
    grid = x, y, ratio, TAUS, RIDGES, np.asarray(jaxtl.kfold_masks(None, n, num_folds=FOLDS))
    return Work(
        f"{n:,} x 64, 21 x 50 x 5",
        partial(jaxtl.fit_covariate_shift, x, y, target, ratio=ratio, taus=TAUS, ridges=RIDGES),
        lambda fit: fit.cv.value,
        lambda _: (22 * n * 66**2, x.nbytes),
        {
            "NumPy": partial(rivals.numpy_grid, *grid),
            "RidgeCV": partial(rivals.ridge_cv, *grid),
            "Ridge loop": partial(rivals.ridge_loop, *grid),
        },
    )


def classification_grid(scale, num_classes=2):
    x, y, target, ratio = gaussians(n := 5000 * scale, 20)
    y = np.digitize(y, np.quantile(y, np.arange(1, num_classes) / num_classes))
    taus, ridges = np.linspace(0, 1, 5), np.logspace(0, -5, 11)
    settings = {"ratio": ratio, "taus": taus, "ridges": ridges, "num_classes": num_classes}
    folds = np.asarray(jaxtl.kfold_masks(None, n, num_folds=FOLDS))
    return Work(
        f"{n:,} x 20, {num_classes} classes, 5 x 11 x 5",
        partial(jaxtl.fit_covariate_shift, x, y, target, **settings),
        lambda fit: fit.cv.value,
        lambda _: (275 * n * 21**2 * (num_classes - 1), x.nbytes),
        {"LogisticRegressionCV": partial(rivals.logistic_cv, x, y, ratio, taus, ridges, folds)},
    )


def multiclass_grid(scale):
    return classification_grid(scale, num_classes=5)


def first_call(scale):
    x, y, target, ratio = gaussians(n := 1000 * scale, 10)
    return Work(
        f"{n:,} + {n:,} x 10",
        partial(jaxtl.fit_covariate_shift, x, y, target),
        lambda fit: fit.source_ratio,
        lambda _: (2 * 65**2 * (33 * min(n, 10_000) + 3 * n), 2 * x.nbytes),
        truth=ratio,
    )


def default_job(scale):
    return first_call(100 * scale)


def iwls_sweep(scale):
    def fit(x, y, ratio, *, tau, ridge):
        return jaxtl.fit_iwls(x, y, weights=jaxtl.flattened_weights(ratio, tau=tau), ridge=ridge)

    x, y, _, ratio = gaussians(n := 20_000 * scale, 64)
    return Work(
        f"{n:,} x 64, 21 x 50",
        partial(jaxtl.sweep(fit, {"tau": TAUS, "ridge": RIDGES}), x, y, ratio),
        lambda result: result.value.coef,
        lambda _: (21 * n * 66**2, x.nbytes),
    )


def logistic_ratio(scale):
    source, _, target, _ = gaussians(n := 100_000 * scale, 50)
    return Work(
        f"{n:,} + {n:,} x 50",
        partial(jaxtl.fit_logistic_ratio, source, target, tol=1e-3),  # As near as the peer gets.
        weights,
        lambda fit: (0, 2 * source.nbytes * int(fit.info.num_steps)),
        {"LogisticRegression": partial(rivals.logistic_ratio, source, target)},
        tight=partial(jaxtl.fit_logistic_ratio, source, target),
    )


def estimator(fit, n, cost, **peers):
    """A ratio estimator on ten features."""
    source, _, target, ratio = gaussians(n, 10)
    peers = {name: partial(rival, source, target) for name, rival in peers.items()}
    return Work(f"{n:,} + {n:,} x 10", partial(fit, source, target), weights, cost, peers, ratio)


def kmm(scale):
    n, fit = 2000 * scale, partial(jaxtl.fit_kmm, bandwidth=4.5)
    work = estimator(
        fit,
        n,
        lambda fit: (0, 4 * n**2 * int(fit.info.num_steps)),
        cvxopt=partial(rivals.cvxopt_kmm, bandwidth=4.5),
    )
    return work._replace(run=partial(work.run, tol=1e-3), tight=work.run)  # Nearer than the peer.


def low_rank_kmm(scale):
    n = 100_000 * scale
    fit = partial(jaxtl.fit_kmm, rank=128)
    return estimator(fit, n, lambda fit: (n * 128**2 * (2 + int(fit.info.num_steps)), 0))


def rulsif(scale):
    n = 2000 * scale
    return estimator(jaxtl.fit_rulsif, n, lambda _: (9 * 5e4 * n, 0), densratio=rivals.densratio)


def rulsif_sweep(scale):
    def fit(source, target, **settings):
        return jaxtl.fit_rulsif(source, target, **settings)

    grid = {"bandwidth": np.logspace(0, 1, 9), "ridge": np.logspace(-3, 1, 9)}
    n, run = 2000 * scale, jaxtl.sweep(fit, grid)
    work = estimator(run, n, lambda _: (9 * 1e4 * n, 0), densratio=rivals.densratio)
    return work._replace(
        shape=f"{work.shape}, 9 x 9", numbers=lambda r: r.value.weights, truth=None
    )


def kliep(scale):
    n = 2000 * scale
    return estimator(jaxtl.fit_kliep, n, lambda _: (45 * 1e4 * min(n, 5000), 0))


def kde_ratio(scale):
    n = 2000 * scale
    return estimator(jaxtl.fit_kde_ratio, n, lambda _: (60 * n**2, 0))


def graph_and_propagation(x, y):
    labeled, classes = cases.draw_labels(y, 5, seed=0), y.max() + 1

    def run():
        graph = jaxtl.knn_graph(x)
        return jaxtl.fit_label_propagation(graph, y, labeled, lam=0, num_classes=classes)

    return Work(
        "{:,} x {}".format(*x.shape),
        run,
        lambda fit: fit.scores,
        lambda _: (2 * len(x) * x.size, 0),
        {"scikit-learn and graphlearning": partial(rivals.graphlearning, x, y, labeled)},
    )


def usps(scale):
    if scale == 1:
        data = table("usps")
        x = (data["x_milli"] / 1000).astype(np.float32)
        return graph_and_propagation(x, data["y"].astype(int))


def propagation(scale):
    x, y, *_ = gaussians(10_000 * scale, 20)
    return graph_and_propagation(x, (y > 0).astype(int))


def mixture(scale):
    x, y, *_ = gaussians(n := 10_000 * scale, 20)
    y = np.arange(n) % 3
    x += 4 * np.eye(3, 20, dtype=np.float32)[y]
    return Work(
        f"{n:,} x 20, 3 classes",
        partial(jaxtl.fit_gaussian_mixture, x, y, cases.draw_labels(y, 20, 0), num_classes=3),
        lambda fit: fit.means,
        lambda fit: (6 * n * 20**2 * int(fit.info.num_steps), 0),
    )


def school(scale):
    if scale > 1:
        return None
    data, lams = table("school"), np.logspace(-3, 2, 20)
    x, y, task = (data[name][data["train_mask"][0] > 0] for name in ("x", "y", "task"))
    x, task = np.column_stack([x, np.ones(len(x))]), task.astype(int)
    fit = partial(jaxtl.fit_multitask_shared, num_tasks=139, fit_intercept=False)
    return Work(
        "139 tasks, 20 lams",
        partial(jaxtl.sweep(fit, {"lam": lams}), x, y, task),
        lambda result: result.value.coef,
        lambda _: (28**2 * (len(x) + 20 * 139 * 28), 0),
        {"Ridge": partial(rivals.sparse_ridge, x, y, task, lams)},
    )


def many_tasks(scale):
    rng, count = np.random.default_rng(0), 1000 * scale
    task = rng.permutation(np.repeat(np.arange(count), rng.integers(1, 100, count)))
    x, y, *_ = gaussians(len(task), 30)
    y += x[:, 0] * rng.standard_normal(count, np.float32)[task]
    return Work(
        f"{count:,} tasks, {len(x):,} x 30",
        partial(jaxtl.fit_multitask_shared, x, y, task, num_tasks=count, lam=0.1),
        lambda model: model.coef,
        lambda model: (31**2 * (len(x) + count * 31), x.nbytes * int(model.info.num_steps)),
    )


def coral(scale):
    source, _, target, _ = gaussians(n := 10_000 * scale, 200)
    return Work(
        f"{n:,} + {n:,} x 200",
        lambda: jaxtl.fit_coral(source, target).transform_source(source),
        np.asarray,
        lambda _: (4 * n * 200**2, 3 * source.nbytes),
    )


def training(scale):
    (x, y, *_), steps, adam = gaussians(2000, 64), 2000 * scale, optax.adam(1e-3)
    start = mlp.init(jax.random.key(0), (64, 64, 1))

    def objective(params, key):
        outputs = mlp.apply(params, x[:64].astype(params[0][0].dtype))
        return jaxtl.weighted_nll(outputs, y[:64], likelihood="gaussian")

    def run():
        params = jax.tree.map(lambda leaf: np.asarray(leaf, jax.numpy.result_type(float)), start)
        return jaxtl.train(objective, params, optimizer=adam, num_steps=steps, progress=False)

    cost = steps * 4 * 64**3, 0
    return Work(f"{steps:,} steps, 64 x 64 x 1", run, lambda fit: fit.losses, lambda _: cost)


WORKLOADS = {
    work.__name__: work
    for work in (
        *(first_call, default_job, regression_grid, classification_grid, multiclass_grid),
        *(iwls_sweep, logistic_ratio, kmm, low_rank_kmm, rulsif, rulsif_sweep, kliep, kde_ratio),
        *(usps, propagation, mixture, school, many_tasks, coral, training),
    )
}
