"""This family's timed lines, and their rivals. Each line takes 1 for the usual size, or 10."""

from functools import partial

import numpy as np

import jaxtl
from benchmarks.ratios import peers
from benchmarks.work import Rival, Work, gaussians


def weights(fit):
    return fit.weights


def estimator(fit, n, cost, **rivals):
    """A ratio estimator on ten features."""
    source, _, target, ratio = gaussians(n, 10)
    rivals = {name: partial(rival, source, target) for name, rival in rivals.items()}
    return Work(f"{n:,} + {n:,} x 10", partial(fit, source, target), weights, cost, rivals, ratio)


def logistic_ratio(scale, n=100_000, d=50):
    source, _, target, _ = gaussians(n := n * scale, d)
    return Work(
        f"{n:,} + {n:,} x {d}",
        partial(jaxtl.fit_logistic_ratio, source, target, tol=1e-3),  # As near as the peer gets.
        weights,
        lambda fit: (0, 2 * source.nbytes * int(fit.info.num_steps)),
        {"LogisticRegression": partial(lbfgs_ratio, source, target)},
        tight=partial(jaxtl.fit_logistic_ratio, source, target),
    )


def small_logistic_ratio(scale):
    return logistic_ratio(scale, 500, 8)


def kmm(scale):
    n, fit = 2000 * scale, partial(jaxtl.fit_kmm, bandwidth=4.5)
    work = estimator(
        fit,
        n,
        lambda fit: (0, 4 * n**2 * int(fit.info.num_steps)),
        cvxopt=partial(cvxopt_kmm, bandwidth=4.5),
    )
    return work._replace(run=partial(work.run, tol=1e-3), tight=work.run)  # Nearer than the peer.


def low_rank_kmm(scale):
    n = 100_000 * scale
    fit = partial(jaxtl.fit_kmm, rank=128)
    return estimator(fit, n, lambda fit: (n * 128**2 * (2 + int(fit.info.num_steps)), 0))


def rulsif(scale):
    n = 2000 * scale
    return estimator(jaxtl.fit_rulsif, n, lambda _: (9 * 5e4 * n, 0), densratio=default_densratio)


def rulsif_sweep(scale):
    def fit(source, target, **settings):
        return jaxtl.fit_rulsif(source, target, **settings)

    grid = {"bandwidth": np.logspace(0, 1, 9), "ridge": np.logspace(-3, 1, 9)}
    n, run = 2000 * scale, jaxtl.sweep(fit, grid)
    work = estimator(run, n, lambda _: (9 * 1e4 * n, 0), densratio=default_densratio)
    return work._replace(
        shape=f"{work.shape}, 9 x 9", numbers=lambda r: r.value.weights, truth=None
    )


def fit_ratio(scale):
    n = 1000 * scale
    return estimator(jaxtl.fit_ratio, n, lambda _: (2 * 65**2 * 33 * min(n, 10_000), 0))


def kliep(scale):
    n = 2000 * scale
    return estimator(jaxtl.fit_kliep, n, lambda _: (45 * 1e4 * min(n, 5000), 0))


def kde_ratio(scale):
    n = 2000 * scale
    return estimator(jaxtl.fit_kde_ratio, n, lambda _: (60 * n**2, 0))


def lbfgs_ratio(source, target):
    """L-BFGS, given its stacked rows. They are already on one scale, which is its best case."""
    from sklearn.linear_model import LogisticRegression

    x, y = np.vstack([source, target]), np.repeat([0, 1], [len(source), len(target)])

    def run(tol):
        return np.exp(LogisticRegression(tol=tol).fit(x, y).decision_function(source))

    return Rival(run, (1e-3, 1e-4, 1e-5, 1e-6))


def cvxopt_kmm(source, target, bandwidth):
    """It is given the kernel matrix."""
    terms = peers.kmm_terms(source, target, partial(peers.rbf, bandwidth=bandwidth))
    return Rival(lambda tol: peers.solve_kmm(*terms, tol=tol), (1e-6, 1e-7, 1e-8, 1e-9))


def default_densratio(source, target):
    """Its default call, which searches a fixed grid of 9 widths and 9 ridges."""
    return Rival(lambda _: peers.densratio(source, target)(source), part=None)


LINES = (
    fit_ratio,
    logistic_ratio,
    small_logistic_ratio,
    kmm,
    low_rank_kmm,
    rulsif,
    rulsif_sweep,
    kliep,
    kde_ratio,
)
