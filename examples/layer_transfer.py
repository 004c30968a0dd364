"""Pretrains a network on the digits 0 to 4, and transfers it to 5 to 9 with few labels.

Plots accuracy against the number of frozen layers, beside training from scratch. Each digit is
moved by up to a pixel, which leaves something to learn: on centred digits the raw pixels serve so
well that pretraining does not help.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxtl

SIZES, LABELS_A_CLASS, SEEDS = (100, 128, 128, 128, 5), (3, 10), 8
DEPTH = len(SIZES) - 1
x, y = load_digits(return_X_y=True)
canvas = np.pad(x.reshape(-1, 8, 8) / 16, ((0, 0), (1, 1), (1, 1)))
moves = itertools.product((-1, 0, 1), repeat=2)
x = np.stack([np.roll(canvas, move, (1, 2)).reshape(-1, 100) for move in moves])
source = x[:, y < 5].reshape(-1, 100), np.tile(y[y < 5], 9)  # Every source digit in every place.
x_target, y_target = x[np.arange(len(y)) % 9, np.arange(len(y))][y >= 5], y[y >= 5] - 5


def init(key):
    pairs = zip(jax.random.split(key, DEPTH), itertools.pairwise(SIZES), strict=True)
    return [(jax.random.normal(k, (a, b)) * (2 / a) ** 0.5, jnp.zeros(b)) for k, (a, b) in pairs]


def network(layers, x):
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def fit(layers, data, key, num_frozen=0):
    def objective(layers, key):
        x, y = jaxtl.sample_batch(key, data, batch_size=32)
        return jaxtl.weighted_nll(network(layers, x), y, likelihood="categorical")

    trainable = [i >= num_frozen for i in range(DEPTH)]  # One flag covers a layer's two arrays.
    return jaxtl.train(
        objective, layers, optimizer=optax.adam(1e-3), num_steps=500, key=key, trainable=trainable
    ).params


def trial(*, seed, count):
    keys = jax.random.split(jax.random.key(seed), 5)
    pretrained = fit(init(keys[0]), source, keys[1])  # Does not depend on count: once a seed.

    # The last rows of each class, in a random order, are the test set; the first few get labels.
    draws = jax.random.uniform(keys[2], y_target.shape) + (y_target == np.arange(5)[:, None])
    order = jax.lax.top_k(draws, 170)[1]
    few = order[:, jnp.arange(max(LABELS_A_CLASS)) % count].ravel()
    test = order[:, max(LABELS_A_CLASS) :].ravel()
    rows, labels = jnp.asarray(x_target), jnp.asarray(y_target)

    def accuracy(start, num_frozen=0):
        layers = fit(start, (rows[few], labels[few]), keys[3], num_frozen)
        return 100 * jnp.mean(network(layers, rows[test]).argmax(axis=1) == labels[test])

    fresh = init(keys[4])
    new_head = pretrained[:-1] + fresh[-1:]
    return jnp.stack([accuracy(new_head, k) for k in range(DEPTH)]), accuracy(fresh)


transfer, scratch = jaxtl.sweep(trial, {"count": LABELS_A_CLASS, "seed": range(SEEDS)})().value

figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
for ax, count, ours, plain in zip(axes, LABELS_A_CLASS, transfer, scratch, strict=True):
    listed = ", ".join(f"{value:.1f}%" for value in ours.mean(axis=0))
    print(f"{count} labels a class: from scratch {plain.mean():.1f}%; 0 to 3 frozen {listed}")
    error, plain_error = (v.std(axis=0, ddof=1) / SEEDS**0.5 for v in (ours, plain))
    ax.errorbar(range(DEPTH), ours.mean(axis=0), error, fmt="o-", capsize=3, label="pretrained")
    ax.axhline(plain.mean(), color="C1", linestyle="--", label="from scratch")
    ax.axhspan(plain.mean() - plain_error, plain.mean() + plain_error, color="C1", alpha=0.2)
    ax.set(title=f"{count} labels a class", xlabel="frozen layers", xticks=range(DEPTH))
axes[0].set_ylabel("accuracy on the digits 5 to 9 (%)")
axes[1].legend(title=f"mean ± standard error, {SEEDS} seeds", loc="lower left")
path = sys.argv[1] if len(sys.argv) > 1 else "layer_transfer.png"
figure.savefig(path, dpi=110)
print(f"Saved {path}")
