"""Sparse rows: Amazon reviews, beside scikit-learn. It needs JAXTL_DATA."""

import os
import resource
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import scipy.sparse
from sklearn.linear_model import LogisticRegression

import jaxtl
from benchmarks.timing import in_fresh_process

BOOKS, KITCHEN = 0, 3


def reviews():
    """Word counts, labels, domains, and which rows are for testing."""
    with np.load(Path(os.environ["JAXTL_DATA"], "amazon_reviews.npz")) as data:
        parts = (data[f"x_{name}"].astype(int) for name in ("data", "indices", "indptr"))
        x = scipy.sparse.csr_array((*parts,), data["x_shape"].astype(int))
        return x, data["y"].astype(int), data["domain"], data["is_test"]


def easy_adapt(seed=0, width=10**6):
    """Accuracy, seconds and peak GiB, with the words spread over that many columns."""
    (x, y, domain, test), rng = reviews(), np.random.default_rng(seed)
    places = rng.choice(width, x.shape[1], replace=False)
    x = scipy.sparse.csr_array((x.data > 0, places[x.indices], x.indptr), (len(y), width))
    source, new = (domain == BOOKS) & ~test, (domain == KITCHEN) & test
    few = rng.permutation(np.flatnonzero((domain == KITCHEN) & ~test))[:200]
    start = time.perf_counter()
    model = jaxtl.fit_easy_adapt(x[source], y[source], x[few], y[few], num_classes=2)
    accuracy, taken = np.mean(model.predict(x[new], 1) == y[new]), time.perf_counter() - start
    return float(accuracy), taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def timed(call):
    """The result, and the first call's seconds and the least of three more."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return result, times[0], min(times[1:])


def speed():
    x, y, _, test = reviews()
    x, y, ridges = x[~test].astype(float), y[~test], np.logspace(-4.5, -1, 20)

    def ours(x, *, ridge, tol):
        return jaxtl.fit_logistic(x, y, num_classes=2, ridge=ridge, tol=tol)

    def peer(ridge, tol=1e-4):
        return LogisticRegression(C=1 / (2 * len(y) * ridge), tol=tol, max_iter=5000).fit(x, y)

    usual = 1 / (2 * len(y))
    (other, _, one), exact = timed(lambda: peer(usual).coef_), peer(usual, 1e-10).coef_
    loop = timed(lambda: [peer(ridge).coef_ for ridge in ridges])[2]
    print(
        f"scikit-learn: one {one:.2f} s, 20 {loop:.2f} s; error {np.abs(other - exact).max():.1g}"
    )
    for tol in (None, 0.02):  # The second is about as accurate as the peer.
        model, *one = timed(partial(ours, x, ridge=usual, tol=tol))
        swept = jaxtl.sweep(partial(ours, tol=tol), {"ridge": ridges})
        found, *loop = timed(lambda swept=swept: swept(x).value)
        assert found.info.converged.all()
        error = np.abs(np.asarray(model.coef)[:, 1] - exact).max()
        print(f"tol={tol}, cold and warm: one", np.round(one, 2), "20", np.round(loop, 2), error)


if __name__ == "__main__":
    speed()
    for seed in range(3):
        print(
            "EasyAdapt: {:.1%} in {:.1f} s and {:.2f} GiB".format(
                *in_fresh_process(easy_adapt, seed)
            )
        )
