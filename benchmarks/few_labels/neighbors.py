"""Approximate neighbours: the share of true edges found, and the time, beside pynndescent."""

import argparse
import time

import jax
import numpy as np
from sklearn.neighbors import NearestNeighbors

import jaxtl
from benchmarks.cases import draw_labels


def smooth(n, d=32, inner=8):
    """Rows on a curved surface of ``inner`` dimensions, and four classes."""
    rng = np.random.default_rng(0)
    mixing, phases = rng.normal(size=(inner, d)) / inner**0.5, rng.uniform(0, 2 * np.pi, d)
    y = np.arange(n) % 4
    u = rng.normal(size=(n, inner)) * 0.6 + 2 * np.eye(4, inner)[y]
    return np.float32(np.sin(u @ mixing + phases) + 0.01 * rng.normal(size=(n, d))), y


def edges(graph):
    """The two ends of each, once."""
    ends = np.column_stack(graph.to_scipy().tocoo().coords)
    return ends[ends[:, 0] < ends[:, 1]]


def recall(x, ends, count=1000):
    """Of the ten true neighbours of some rows, the share that ``ends`` joins to them."""
    some = np.linspace(0, len(x) - 1, count).astype(int)
    true = NearestNeighbors(n_neighbors=11, algorithm="brute").fit(x).kneighbors(x[some])[1][:, 1:]
    wanted = np.sort(np.stack(np.broadcast_arrays(some[:, None], true), axis=2), axis=2)
    return np.isin(wanted @ [len(x), 1], np.sort(ends, axis=1).astype(int) @ [len(x), 1]).mean()


def propagation_accuracy(graph, y):
    labeled = draw_labels(y, 50, seed=0)
    fit = jaxtl.fit_label_propagation(graph, y, labeled, lam=0, num_classes=y.max() + 1)
    return 100 * np.mean((np.asarray(fit.labels) == y)[~labeled])


def timed(fn):
    """The seconds of a first call and a second, and the result."""
    times = []
    for _ in range(2):
        start, result = time.perf_counter(), jax.block_until_ready(fn())
        times.append(time.perf_counter() - start)
    return f"{times[0]:.1f} s cold, {times[1]:.1f} s warm", result


def report(n):
    x, y = smooth(n)
    times, graph = timed(lambda: jaxtl.knn_graph(x, approximate=True))
    print(f"{n:,} rows: {times}, recall {recall(x, edges(graph)):.3f}", flush=True)
    if n <= 100_000:
        times, exact = timed(lambda: jaxtl.knn_graph(x))
        scores = (f"{propagation_accuracy(g, y):.1f}%" for g in (graph, exact))
        print(f"  exact: {times}; propagation", " against ".join(scores))
    from pynndescent import NNDescent

    times, ids = timed(lambda: NNDescent(x, n_neighbors=17, n_jobs=-1).neighbor_graph[0][:, 1:11])
    ends = np.column_stack([np.repeat(np.arange(n), 10), ids.ravel()])
    print(f"  pynndescent: {times}, recall {recall(x, ends):.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    for n in parser.parse_args().rows:
        report(n)
