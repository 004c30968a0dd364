"""Plots five ways to use a large source, as the number of labelled target rows grows."""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxtl

SOURCE, LABELED, TEST, FEATURES = 320, 160, 1000, 12


def draw(key):
    """Source rows, then target rows. The domains' true coefficients are 45° apart."""
    x_key, y_key = jax.random.split(key)
    x = jax.random.normal(x_key, (SOURCE + LABELED + TEST, FEATURES))
    logits = jnp.concatenate([4 * x[:SOURCE, 0], 8**0.5 * (x[SOURCE:, 0] + x[SOURCE:, 1])])
    return x, jax.random.bernoulli(y_key, jax.nn.sigmoid(logits)).astype(int)


def trial(*, size, key):
    """Each method's accuracy on the target's test rows."""
    x, y = draw(key)
    x_target, y_target = x[SOURCE:], y[SOURCE:]
    source, few = (x[:SOURCE], y[:SOURCE]), (x_target[:LABELED], y_target[:LABELED])

    # Masks, not slices, set the number of labels, so that one program serves every size.
    known = jnp.arange(LABELED) < size
    both = jnp.concatenate([jnp.ones(SOURCE, bool), known])
    halves = jaxtl.pooling_weights(SOURCE, LABELED, source_share=0.5, mask=both)
    pooled = jaxtl.fit_logistic(x[:-TEST], y[:-TEST], num_classes=2, weights=halves, mask=both)
    frozen = jaxtl.fit_logistic(*source, num_classes=2).logits(x_target)
    ratio = jaxtl.fit_posterior_ratio(*few, frozen[:LABELED], mask=known)
    guesses = {
        "source only": frozen.argmax(axis=1),
        "target only": jaxtl.fit_logistic(*few, num_classes=2, mask=known).predict(x_target),
        "pooled": pooled.predict(x_target),
        "EasyAdapt": jaxtl.fit_easy_adapt(*source, *few, num_classes=2, mask=both).predict(
            x_target, 1
        ),
        "posterior ratio": ratio.predict(x_target, frozen),
    }
    return {name: jnp.mean((guess == y_target)[LABELED:]) for name, guess in guesses.items()}


grid = {"size": [10, 20, 40, 80, 160], "key": jax.random.split(jax.random.key(0), 10)}
accuracy = jaxtl.sweep(trial, grid)().mean("key").value

figure, ax = plt.subplots(figsize=(6.5, 4.2), layout="constrained")
print("Target accuracy from", *grid["size"], "labels")
for name, curve in accuracy.items():
    ax.plot(grid["size"], 100 * curve, marker="o", label=name)
    print(f"{name:>16}:", *(f"{value:.1%}" for value in curve))
ax.set(xscale="log", xlabel="labelled target rows", ylabel="target accuracy (%)")
ax.set_xticks(grid["size"], map(str, grid["size"]))
ax.minorticks_off()
ax.set_title("Mean of ten draws")
ax.legend()
path = sys.argv[1] if len(sys.argv) > 1 else "few_target_labels.png"
figure.savefig(path, dpi=110)
print(f"Saved {path}")
