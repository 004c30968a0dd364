"""Adapts a digit classifier that was trained on a biased sample."""

import jax
import numpy as np
from sklearn.datasets import load_digits

import jaxtl

x, y = load_digits(return_X_y=True)
data = jaxtl.datasets.impose_selection_bias(jax.random.key(0), x, y)
one_hot = np.eye(10)[data.y_source]
print(f"{len(data.x_source)} labelled source rows, {len(data.x_target)} unlabelled target rows")

for name, ratio in {"without": np.ones(len(one_hot)), "with": None}.items():
    fit = jaxtl.fit_covariate_shift(data.x_source, one_hot, data.x_target, ratio=ratio)
    error = np.mean(fit.predict(data.x_target).argmax(axis=1) != data.y_target)
    print(
        f"{name:>7} adaptation: target error {error:5.1%}  (tau {fit.settings['tau']:.1f}, "
        f"ridge {fit.settings['ridge']:.2g}, "
        f"effective sample size {fit.diagnostics.effective_sample_size:.0f})"
    )
