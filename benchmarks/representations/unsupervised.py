"""Unsupervised transfer on four sets of embeddings, beside skada. It needs JAXTL_DATA."""

import argparse
import resource
import time
import warnings

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression

import jaxtl
from benchmarks.representations.embeddings import SETS, pairs, plain_head
from benchmarks.timing import in_fresh_process


def ours(x, y, z):
    return np.asarray(jaxtl.fit_unsupervised_transfer(x, y, z, num_classes=y.max() + 1).labels)


def aligned(fit):
    def labels(x, y, z):
        maps = fit(x, z)
        return plain_head(maps.transform_source(x), y).predict(maps.transform_target(z))

    return labels


def skadas(name):
    def labels(x, y, z):
        import skada

        head = LogisticRegression(C=1 / (0.06 * len(y)), max_iter=1000)
        if name == "SubspaceAlignmentAdapter" and len(z) < z.shape[1]:
            return plain_head(x, y).predict(z)  # It raises there, which counts as no gain.
        model = skada.make_da_pipeline(getattr(skada, name)(), head)
        domains = np.repeat([1, -1], [len(x), len(z)])
        model.fit(np.vstack([x, z]), np.r_[y, np.full(len(z), -1)], sample_domain=domains)
        return model.predict(z)

    return labels


METHODS = {
    "fit_unsupervised_transfer": ours,
    "fit_coral": aligned(jaxtl.fit_coral),
    "fit_transport": aligned(jaxtl.fit_transport),
    "skada's CORAL": skadas("CORALAdapter"),
    "skada's subspace alignment": skadas("SubspaceAlignmentAdapter"),
    "skada's transport": skadas("OTMappingAdapter"),
}


def gains(method, drawn):
    """The mean gain over the plain head in points of accuracy, and each pair's seconds."""
    found = []
    for x, y, z, truth in drawn:
        start = time.perf_counter()
        labels, taken = method(x, y, z), time.perf_counter() - start
        found.append((100 * (np.mean(labels == truth) - plain_head(x, y).score(z, truth)), taken))
    return np.mean(found, axis=0)[0], np.transpose(found)[1]


def error_rate_misses(name):
    """For each pair, the error of the estimate, for a head that is fitted on half the source."""
    found = []
    for x, y, z, truth in pairs(name):
        head = plain_head(x[::2], y[::2])
        estimate = jaxtl.estimate_error_rate(
            head.predict_log_proba(x[1::2]), y[1::2], head.predict_log_proba(z)
        )
        found.append(abs(estimate - (1 - head.score(z, truth))))
    return found


def cost(n, d=100, num_classes=10):
    """The seconds of a first and a second call, and the peak GiB."""
    rng, times = np.random.default_rng(0), []
    y, means = np.arange(n) % num_classes, rng.normal(size=(num_classes, d)) / 3
    x, z = means[y] + rng.normal(size=(2, n, d)) + [[[0]], [[0.3]]]
    for _ in range(2):
        start = time.perf_counter()
        jax.block_until_ready(ours(x, y, z))
        times.append(time.perf_counter() - start)
    return *times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rows", nargs="*", type=int, default=[1000, 50_000])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for n in options.rows:
        print(
            f"{n:,} rows: "
            + "{:.1f} s, then {:.2f} s; {:.1f} GiB".format(*in_fresh_process(cost, n))
        )
    print("| method | target |", " | ".join(SETS), "| mean | median seconds |")
    for thinned in (False, True):
        drawn = [list(pairs(name, thinned, options.seed)) for name in SETS]
        for name in options.only:
            means, times = zip(*(gains(METHODS[name], own) for own in drawn), strict=True)
            cells = (f"{v:+.1f} |" for v in (*means, np.mean(means)))
            print(
                f"| {name} |",
                "thinned |" if thinned else "whole |",
                *cells,
                f"{np.median(np.concatenate(times)):.2f} |",
                flush=True,
            )
    for name in SETS:
        print(f"estimate_error_rate on {name}: off by {np.mean(error_rate_misses(name)):.3f}")


if __name__ == "__main__":
    main()
