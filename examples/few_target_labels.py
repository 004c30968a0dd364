"""Plots five ways to use a large source, as the number of labelled target rows grows."""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxtl

SOURCE, LABELED, TEST, FEATURES, FOLDS = 320, 160, 1000, 12, 4


def draw(key):
    """Source rows, then target rows. The domains' true coefficients are 45° apart."""
    x_key, y_key = jax.random.split(key)
    x = jax.random.normal(x_key, (SOURCE + LABELED + TEST, FEATURES))
    logits = jnp.concatenate([4 * x[:SOURCE, 0], 8**0.5 * (x[SOURCE:, 0] + x[SOURCE:, 1])])
    return x, jax.random.bernoulli(y_key, jax.nn.sigmoid(logits)).astype(int)


def trial(*, size, key, share, lam, fold):
    """Each method's loss on the fold's target labels, and its accuracy on the test rows."""
    x, y = draw(key)
    x_source, y_source, x_target, y_target = x[:SOURCE], y[:SOURCE], x[SOURCE:], y[SOURCE:]
    source, target = (x_source, y_source), (x_target[:LABELED], y_target[:LABELED])

    # Masks, not slices, set the number of labels, so that one program serves every size.
    row = jnp.arange(LABELED)
    held_out = (row < size) & (row % FOLDS == fold)
    train = (row < size) & ~held_out
    both = jnp.concatenate([jnp.ones(SOURCE, bool), train])

    weights = jaxtl.pooling_weights(SOURCE, LABELED, source_share=share, mask=both)
    pooled = jaxtl.fit_logistic(
        x[:-TEST], y[:-TEST], num_classes=2, ridge=lam, weights=weights, mask=both
    )
    easy = jaxtl.fit_easy_adapt(*source, *target, num_classes=2, lam=lam, mask=both)
    frozen = jaxtl.fit_logistic(*source, num_classes=2).logits(x_target)
    ratio = jaxtl.fit_posterior_ratio(*target, frozen[:LABELED], ridge=lam, mask=train)

    def score(logits, model):
        losses = -jax.nn.log_softmax(logits)[row, y_target[:LABELED]]
        accuracy = jnp.mean((logits.argmax(axis=1) == y_target)[LABELED:])
        return {"loss": losses @ held_out, "accuracy": accuracy, "info": model.info}

    return {
        "pooled": score(pooled.logits(x_target), pooled),
        "EasyAdapt": score(easy.logits(x_target, 1), easy),
        "posterior ratio": score(ratio.logits(x_target, frozen), ratio),
    }


grid = {
    "size": [10, 20, 40, 80, 160],
    "key": jax.random.split(jax.random.key(0), 10),
    "share": [0, 0.25, 0.5, 0.75, 1],
    "lam": [1e-3, 1e-2, 1e-1, 1],
    "fold": np.arange(-1, FOLDS),  # Fold -1 holds nothing out: it is the final fit.
}
result = jaxtl.sweep(trial, grid, chunk={"key": 1})()


def tuned_accuracy(cells, method):
    settings, _ = cells.mean("fold").best(lambda value: value[method]["loss"])
    return cells.sel(fold=-1, **settings).value[method]["accuracy"]


curves = {
    "source only": (result.sel(share=1), "pooled"),
    "target only": (result.sel(share=0), "pooled"),
} | {method: (result, method) for method in ("pooled", "EasyAdapt", "posterior ratio")}

figure, ax = plt.subplots(figsize=(6.5, 4.2), layout="constrained")
accuracy = {}
print("Target accuracy from", *grid["size"], "labels")
for name, (cells, method) in curves.items():
    accuracy[name] = np.mean(
        [
            [tuned_accuracy(cells.sel(size=size).isel(key=i), method) for size in grid["size"]]
            for i in range(len(grid["key"]))
        ],
        axis=0,
    )
    ax.plot(grid["size"], 100 * accuracy[name], marker="o", label=name)
    print(f"{name:>16}:", *(f"{value:.1%}" for value in accuracy[name]))
ax.set(xscale="log", xlabel="labelled target rows", ylabel="target accuracy (%)")
ax.set_xticks(grid["size"], map(str, grid["size"]))
ax.minorticks_off()
ax.set_title("Settings cross-validated on the target's labels; ten draws")
ax.legend()
path = sys.argv[1] if len(sys.argv) > 1 else "few_target_labels.png"
figure.savefig(path, dpi=110)
print(f"Saved {path}")
