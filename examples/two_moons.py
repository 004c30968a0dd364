"""Plots every semi-supervised family on two moons, beside the supervised fit."""

import sys

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons

import jaxtl

x, y = make_moons(400, noise=0.08, random_state=0)
labeled = np.arange(len(x)) < 8
axes_x, axes_y = np.meshgrid(np.linspace(-1.5, 2.5, 120), np.linspace(-1, 1.5, 90))
plane = np.column_stack([axes_x.ravel(), axes_y.ravel()])
points = np.concatenate([x, plane])
graph = jaxtl.knn_graph(x)

# The linear models all get the same curved features.
features = jaxtl.fit_kernel_features(x, num_features=100, bandwidth=0.25)
z, z_points = features.transform(x), features.transform(points)
linear = {"num_classes": 2, "ridge": 1e-3}
weights = jaxtl.density_weights(x[labeled], x[~labeled])
on_features = {
    "supervised": jaxtl.fit_logistic(z[labeled], y[labeled], **linear),
    "density-weighted": jaxtl.fit_logistic(z[labeled], y[labeled], weights=weights, **linear),
    "self-training": jaxtl.fit_self_training(z, y, labeled, **linear),
    "Laplacian ridge": jaxtl.fit_laplacian_ridge(z, y, labeled, graph, lam=1.0, **linear),
}
on_graph = {
    "label propagation": jaxtl.fit_label_propagation(graph, y, labeled, lam=0, num_classes=2),
    "Poisson learning": jaxtl.fit_poisson_learning(graph, y, labeled, num_classes=2),
}
on_rows = {
    "cluster, then label": jaxtl.fit_cluster_labels(x, y, labeled, num_classes=2, num_clusters=8),
    "Gaussian mixture": jaxtl.fit_gaussian_mixture(x, y, labeled, num_classes=2),
}
classes = {name: model.predict(z_points) for name, model in on_features.items()}
for name, fit in on_graph.items():
    classes[name] = jaxtl.predict_from_neighbors(x, fit.scores, points).argmax(axis=1)
classes |= {name: model.predict(points) for name, model in on_rows.items()}

figure, axes = plt.subplots(2, 4, figsize=(13, 5.2), layout="constrained")
colors = {"cmap": "coolwarm", "vmin": 0, "vmax": 1}
for ax, (name, predicted) in zip(axes.flat, classes.items(), strict=True):
    title = f"{name}: {np.mean((predicted[: len(x)] == y)[~labeled]):.0%}"
    ax.pcolormesh(axes_x, axes_y, predicted[len(x) :].reshape(axes_x.shape), alpha=0.25, **colors)
    ax.scatter(*x.T, c="0.35", s=3)
    ax.scatter(*x[labeled].T, c=y[labeled], s=70, edgecolors="white", **colors)
    ax.set(title=title, xticks=[], yticks=[], aspect="equal")
    print(title)
figure.suptitle(
    f"Predicted class, and accuracy on the unlabelled rows, from {labeled.sum()} labels"
)
path = sys.argv[1] if len(sys.argv) > 1 else "two_moons.png"
figure.savefig(path, dpi=110)
print(f"Saved {path}")
