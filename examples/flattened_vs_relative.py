"""Plots flattened (EIW-LS) against relative (RIW-LS) weighting on two toy problems.

Both fit a straight line with the true density ratio. One sweep runs every trial and strength.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxtl

PROBLEMS = {"cubic": jaxtl.datasets.make_cubic, "sinc": jaxtl.datasets.make_sinc}
NUM_TRIALS = 1000


def target_error(data, weights):
    model = jaxtl.fit_iwls(data.x_source, data.y_source, weights=weights)
    return jnp.mean((model.predict(data.x_target) - data.y_target) ** 2)


def trial(*, key, strength):
    errors = {}
    for name, make in PROBLEMS.items():
        data = make(key)  # Depends on the key alone, so all strengths share it.
        errors[name] = {
            "flattened (EIW-LS)": target_error(
                data, jaxtl.flattened_weights(data.ratio, tau=strength)
            ),
            "relative (RIW-LS)": target_error(
                data, jaxtl.relative_weights(data.ratio, alpha=strength)
            ),
        }
    return errors


strengths = np.union1d(np.linspace(0, 1, 41), np.geomspace(1e-4, 0.02, 10))
keys = jax.random.split(jax.random.key(0), NUM_TRIALS)
result = jaxtl.sweep(trial, {"key": keys, "strength": strengths}, chunk={"key": 100})()

figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, name in zip(axes, PROBLEMS, strict=True):
    for method, errors in result.value[name].items():
        mean = np.mean(errors, axis=0)
        ax.plot(strengths, mean, label=method)
        ax.fill_between(strengths, *np.percentile(errors, [10, 90], axis=0), alpha=0.2)
        print(
            f"{name:5} {method:18}: {mean[0]:.3f} at 0, {mean[-1]:.3f} at 1, "
            f"best {mean.min():.3f} at {strengths[mean.argmin()]:.2f}"
        )
    ax.set(title=name, xlabel="tau or alpha (0: no correction, 1: full)", ylim=0)
    ax.legend()
axes[0].set_ylabel("target mean squared error")
figure.suptitle(f"Mean and 10th to 90th percentile over {NUM_TRIALS:,} trials")
path = sys.argv[1] if len(sys.argv) > 1 else "flattened_vs_relative.png"
figure.savefig(path, dpi=110)
print(f"Saved {path}")
