"""Warm time beside the peers, in one run. Timed calls include input checks and transfers."""

import functools

import jax
import numpy as np
from sklearn.linear_model import Ridge, RidgeCV

import jaxtl
from benchmarks import peers
from benchmarks.timing import describe_machine, peak_memory_mib, time_jaxtl, time_peer

TAUS, RIDGES, FOLDS = np.linspace(0, 1, 21), np.logspace(-6, 1, 50), 5


def gaussians(n, d):
    """NumPy arrays in float32, which is also scikit-learn's faster type."""
    data = jaxtl.datasets.make_gaussian_shift(num_source=n, num_target=n, num_features=d)
    return jax.tree.map(np.asarray, data)


def report(work, ours, peer_name, peer, note):
    warm, compiling = ours
    print(
        f"| {work} | {1e3 * warm:.0f} ms | {compiling:.1f} s | {peer_name} | {peer:.2f} s "
        f"| {peer / warm:.0f}x | {note} |",
        flush=True,
    )


def main_job(data):
    x, y, ratio = data.x_source, data.y_source, data.ratio
    job = functools.partial(
        jaxtl.fit_covariate_shift, x, y, data.x_target, ratio=ratio, taus=TAUS, ridges=RIDGES
    )
    ours, memory = time_jaxtl(job), peak_memory_mib()

    # The peers get their standardised rows and their folds for free.
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    masks = np.asarray(jaxtl.kfold_masks(None, len(x), num_folds=FOLDS))
    folds = [(m, z[m], y[m], z[~m], y[~m], ratio[~m]) for m in masks]
    weightings = [(c := ratio ** np.float32(tau)) / c.mean() for tau in TAUS]
    sample = [(0, 0), (5, 12), (10, 25), (15, 37), (20, 49)]

    def cell(i, j):
        losses = []
        for mask, z_train, y_train, z_test, y_test, r_test in folds:
            model = Ridge(len(z_train) * RIDGES[j]).fit(z_train, y_train, weightings[i][mask])
            losses.append(np.mean(r_test * (model.predict(z_test) - y_test) ** 2))
        return np.mean(losses)

    loop = time_peer(lambda: [cell(*c) for c in sample]) * len(TAUS) * len(RIDGES) / len(sample)
    cv = np.asarray(job().cv.value)
    gap = max(abs(cv[c] / cell(*c) - 1) for c in sample)
    work = "fit_covariate_shift"
    report(work, ours, "Ridge loop, scaled from 25 of 5,250 fits", loop, f"losses within {gap:.0e}")
    each = time_peer(lambda: RidgeCV(len(z) * RIDGES).fit(z, y, weightings[10]))
    note = f"peak memory {memory:.0f} MiB"
    report(work, ours, "RidgeCV for each tau, scaled from 1 of 21", each * len(TAUS), note)


def kernel_mean_matching():
    data, bandwidth = gaussians(2000, 10), 4.5
    job = functools.partial(jaxtl.fit_kmm, data.x_source, data.x_target, bandwidth=bandwidth)
    ours = time_jaxtl(job)
    kernel = functools.partial(peers.rbf, bandwidth=bandwidth)
    terms = peers.kmm_terms(data.x_source, data.x_target, kernel)
    exact = peers.solve_kmm(*terms)
    # cvxopt stops at the loosest tolerance that gives weights within 0.5%.
    tol = next(
        tol
        for tol in np.logspace(-6, -12, 7)
        if peers.relative_error(peers.solve_kmm(*terms, tol=tol), exact) < 5e-3
    )
    peer = time_peer(lambda: peers.solve_kmm(*terms, tol=tol))
    note = f"weights within {peers.relative_error(job().weights, exact):.0e}"
    report("fit_kmm", ours, f"cvxopt at tolerance {tol:.0e}, given the kernel", peer, note)


def own_sweep(data):
    def fit(x, y, ratio, *, tau, ridge):
        return jaxtl.fit_iwls(x, y, weights=jaxtl.flattened_weights(ratio, tau=tau), ridge=ridge)

    def fit_and_score(x, y, ratio, **settings):
        losses = (fit(x, y, ratio, **settings).predict(x) - y) ** 2
        return jaxtl.weighted_risk(losses, weights=ratio)

    args = data.x_source, data.y_source, data.ratio
    for fn in (fit, fit_and_score):
        runs = (jaxtl.sweep(fn, {"tau": TAUS, "ridge": ridges}) for ridges in (RIDGES[:1], RIDGES))
        (one, _), (fifty, compiling) = (time_jaxtl(functools.partial(run, *args)) for run in runs)
        print(
            f"sweep of {fn.__name__} over 21 taus: 1 ridge {1e3 * one:.0f} ms, 50 ridges "
            f"{1e3 * fifty:.0f} ms ({fifty / one:.1f}x), compile {compiling:.1f} s"
        )


def default_job():
    data = gaussians(1000, 10)
    job = functools.partial(jaxtl.fit_covariate_shift, data.x_source, data.y_source, data.x_target)
    warm, compiling = time_jaxtl(job)
    print(
        f"default fit_covariate_shift, 1,000 x 10: {1e3 * warm:.0f} ms, compile {compiling:.1f} s"
    )


if __name__ == "__main__":
    print(describe_machine())
    print("\n| work | jaxtl | compile | peer | peer's time | ratio | check |\n" + "|---" * 7 + "|")
    large = gaussians(20_000, 64)
    main_job(large)
    kernel_mean_matching()
    print()
    own_sweep(large)
    default_job()
