"""``fit_semi_supervised`` on Cora and three of Chapelle's sets. It needs JAXTL_DATA."""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import scipy.sparse
from sklearn.linear_model import LogisticRegression

import jaxtl


def load(name):
    with np.load(Path(os.environ["JAXTL_DATA"], name)) as data:
        return dict(data)


def cora(form=scipy.sparse.csr_array):
    """Test accuracy from the 140 training labels, and the fit."""
    data = load("citation_graphs.npz")
    x, y, test = data["cora_X"].astype(float), data["cora_y"], data["cora_test"]
    graph = jaxtl.Graph.from_edges(*data["cora_edges"].reshape(-1, 2).T, num_nodes=len(y))
    labeled = np.isin(np.arange(len(y)), data["cora_train"])
    fit = jaxtl.fit_semi_supervised(form(x), y, labeled, graph=graph, num_classes=7)
    return np.mean((np.asarray(fit.labels) == y)[test]), fit


def chapelle(name, num_labels, num_splits=12):
    """For each split, the error on the other rows, and that of logistic regression."""
    data, errors = load("ssl_book.npz"), []
    x, (y, classes) = data[f"{name}_X"].astype(float), jaxtl.encode_labels(data[f"{name}_y"])
    for rows in data[f"{name}_labelled{num_labels}"][:num_splits]:
        labeled = np.isin(np.arange(len(y)), rows)
        fit = jaxtl.fit_semi_supervised(x, y, labeled, num_classes=len(classes))
        plain = LogisticRegression(max_iter=1000).fit(x[labeled], y[labeled]).predict(x)
        errors.append([np.mean((np.asarray(v) != y)[~labeled]) for v in (fit.labels, plain)])
    return np.array(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=12)
    splits = parser.parse_args().splits
    for form in (scipy.sparse.csr_array, scipy.sparse.csr_array, np.asarray):
        start, (accuracy, fit) = time.perf_counter(), cora(form)
        taken = time.perf_counter() - start
        print(f"Cora, {form.__name__}: {accuracy:.1%} in {taken:.1f} s; {fit.assumption}")
    for name in ("digit1", "g241c", "coil"):
        for count in (10, 100):
            errors = 100 * chapelle(name, count, splits)
            ours, plain, worst = *errors.mean(axis=0), np.max(errors[:, 0] - errors[:, 1])
            print(
                f"{name}, {count}: {ours:.1f}; logistic {plain:.1f}; at worst {worst:+.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
