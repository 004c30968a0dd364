"""Labels digits from another scanner, in which some digits are rare, with none of their labels."""

import sys

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import jaxtl

x, y = load_digits(return_X_y=True)
source, labels, rest = x[::2], y[::2], np.arange(1, len(y), 2)
kept = rest[(y[rest] < 5) | (np.arange(len(rest)) % 4 == 0)]  # The digits 5 to 9 become rare.
images = x[kept].reshape(-1, 8, 8)
target = (0.6 * images + 0.4 * np.roll(images, 1, axis=2)).reshape(-1, 64)  # The scanner smears.

fit = jaxtl.fit_unsupervised_transfer(source, labels, target, num_classes=10)
plain = jaxtl.fit_logistic(source, labels, num_classes=10, ridge=fit.settings["ridge"])
guesses = {"plain head": np.asarray(plain.predict(target)), "unsupervised transfer": fit.labels}
accuracy = {name: np.mean(guess == y[kept]) for name, guess in guesses.items()}
print(", ".join(f"{name}: {value:.1%}" for name, value in accuracy.items()))

figure, ax = plt.subplots(figsize=(7, 3), layout="constrained")
for i, (name, guess) in enumerate(({"truth": y[kept]} | guesses).items()):
    label = f"{name}, {accuracy[name]:.0%} right" if name in accuracy else name
    ax.bar(
        np.arange(10) + (i - 1) / 4,
        np.bincount(guess, minlength=10) / len(kept),
        1 / 4,
        label=label,
    )
ax.set(xticks=range(10), xlabel="digit", ylabel="share of the target")
ax.legend()
figure.savefig(sys.argv[1] if sys.argv[1:] else "embeddings.png", dpi=100)
