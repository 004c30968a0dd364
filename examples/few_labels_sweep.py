"""Chooses lam and the bandwidth for label propagation from 50 labelled digits."""

import numpy as np
from sklearn.datasets import load_digits

import jaxtl

x, truth = load_digits(return_X_y=True)
known = np.concatenate([np.flatnonzero(truth == digit)[:5] for digit in range(10)])
labeled = np.isin(np.arange(len(x)), known)
y = np.where(labeled, truth, np.nan)

# A fold hides one label of each class. Every row stays in the graph.
folds = np.array([labeled & ~np.isin(np.arange(len(x)), known[i::5]) for i in range(5)])


def trial(x, y, *, lam, bandwidth, fold):
    graph = jaxtl.knn_graph(x, bandwidth=bandwidth)  # The search depends on no axis: it runs once.
    fit = jaxtl.fit_label_propagation(graph, y, fold, lam=lam, num_classes=10)
    # With so few labels, error rates tie. Squared error tells the settings apart.
    losses = ((fit.scores - (y[:, None] == np.arange(10))) ** 2).sum(axis=1)
    return jaxtl.weighted_risk(losses, mask=labeled & ~fold), fit.info


grid = {"lam": [0, 1, 10], "bandwidth": [7.0, 10.0, 20.0, np.inf], "fold": folds}
result = jaxtl.sweep(trial, grid)(x, y).mean("fold")
print("Held-out squared error, with a row for each lam and a column for each bandwidth:")
print(np.array2string(result.value[0], precision=3))

settings, _ = result.best()
graph = jaxtl.knn_graph(x, bandwidth=settings["bandwidth"])
fit = jaxtl.fit_label_propagation(graph, y, labeled, lam=settings["lam"], num_classes=10)
accuracy = np.mean((fit.labels == truth)[~labeled])
print(f"lam {settings['lam']:g}, bandwidth {settings['bandwidth']:g}: accuracy {accuracy:.1%}")
