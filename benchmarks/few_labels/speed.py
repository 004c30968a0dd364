"""This family's timed lines, and their rivals. Each line takes 1 for the usual size, or 10."""

from functools import partial

import numpy as np

import jaxtl
from benchmarks import cases
from benchmarks.work import Rival, Work, gaussians, table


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
        {"scikit-learn and graphlearning": partial(graphlearning, x, y, labeled)},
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


def graphlearning(x, y, labeled):
    import graphlearning
    from sklearn.neighbors import NearestNeighbors

    def run(tol):
        distances, indices = NearestNeighbors(n_neighbors=11).fit(x).kneighbors(x)
        weights = graphlearning.weightmatrix.knn(None, 10, knn_data=(indices, distances))
        return graphlearning.ssl.laplace(weights, tol=tol).fit(np.flatnonzero(labeled), y[labeled])

    return Rival(run, (1e-3, 1e-4, 1e-5, 1e-6))


LINES = usps, propagation, mixture
