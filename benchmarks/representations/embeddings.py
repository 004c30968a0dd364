"""Four sets of embeddings, each as its ordered pairs of domains. They need JAXTL_DATA."""

import itertools

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

from benchmarks import cases
from benchmarks.several_tasks.words import reviews

ROWS, WIDTH = 1000, 100


def _by_domain(x, y, domain):
    return [(x[domain == one], y[domain == one].astype(int)) for one in np.unique(domain)]


def googlenet():
    data = cases.load("office_googlenet")
    return _by_domain(data["x"], data["y"], data["domain"])


def surf():
    data = cases.load("office_caltech_surf")
    shares = data["x"] / data["x"].sum(axis=1, keepdims=True)
    return _by_domain(np.sqrt(shares), data["y"], data["domain"])


def words():
    x, y, domain, is_test = reviews()
    weighted = TfidfTransformer(sublinear_tf=True).fit_transform(x[~is_test])
    components = TruncatedSVD(WIDTH, random_state=0).fit_transform(weighted)
    return _by_domain(components, y[~is_test], domain[~is_test])


def digits():
    usps, (x, y) = cases.load("usps"), load_digits(return_X_y=True)
    small = usps["x_milli"][:1500].reshape(-1, 8, 2, 8, 2).mean(axis=(2, 4)).reshape(-1, 64)
    return [(small / 2000 + 0.5, usps["y"][:1500].astype(int)), (x / 16, y)]


SETS = {"GoogLeNet": googlenet, "SURF": surf, "reviews": words, "digits": digits}


def pairs(name, thinned=False, seed=0):
    """Each is on its principal components. Thinning cuts half the classes to a quarter."""
    rng = np.random.default_rng(seed)
    for both in itertools.permutations(SETS[name](), 2):
        (x, y), (z, truth) = (
            (a[i], b[i]) for a, b in both for i in [rng.permutation(len(b))[:ROWS]]
        )
        classes = rng.permutation(np.unique(y))
        rare = np.isin(truth, classes[: len(classes) // 2])
        kept = (rng.random(len(z)) < 1 / 4) | ~rare | (not thinned)
        rows = np.vstack([x, z[kept]])
        rows = PCA(min(WIDTH, rows.shape[1]), random_state=0).fit_transform(rows)
        rows /= rows.std()
        yield cases.Case(rows[: len(x)], y, rows[len(x) :], truth[kept])


def plain_head(x, y):
    return LogisticRegression(C=1 / (0.06 * len(y)), max_iter=1000).fit(x, y)
