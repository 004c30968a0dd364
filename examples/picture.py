"""Draws the README's picture: what weighting by the density ratio does to a fitted line."""

import sys

import matplotlib.pyplot as plt
import numpy as np

import jaxtl

data = jaxtl.datasets.make_cubic()
x, y = data.x_source, data.y_source
ratio = jaxtl.fit_ratio(x, data.x_target).weights
taus = np.linspace(0, 1, 21)


def trial(*, tau):
    model = jaxtl.fit_iwls(x, y, weights=ratio**tau)
    return {"model": model, "error": ((model.predict(data.x_target) - data.y_target) ** 2).mean()}


result = jaxtl.sweep(trial, {"tau": taus})()
figure, (left, right) = plt.subplots(
    1, 2, figsize=(9, 3), width_ratios=[3, 2], layout="constrained"
)
left.scatter(data.x_target[:300], data.y_target[:300], 6, "tab:orange", alpha=0.4, label="target")
left.scatter(x, y, 4 + 15 * ratio, "tab:blue", alpha=0.7, label="source, sized by weight")
ends = np.array([-0.9, 1.7])
for tau, style, label in (0.0, "k--", "plain fit"), (1.0, "k-", "weighted fit"):
    left.plot(ends, result.sel(tau=tau).value["model"].predict(ends), style, label=label)
left.set(xlabel="x", ylabel="y", xlim=ends, ylim=(-1.5, 2.6))
left.legend(loc="upper left", ncols=2, fontsize="small")
right.plot(taus, result.value["error"], marker=".")
right.set(xlabel="tau, from no weighting to full", ylabel="squared error on the target", ylim=0)
figure.savefig(sys.argv[1] if sys.argv[1:] else "picture.png", dpi=100)
