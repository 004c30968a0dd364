"""This family's timed lines, and their rivals. Each line takes 1 for the usual size, or 10."""

from functools import partial

import numpy as np
from scipy import sparse

import jaxtl
from benchmarks.several_tasks import peers
from benchmarks.work import Rival, Work, gaussians, table


def school(scale):
    if scale > 1:
        return None
    data, lams = table("school"), np.logspace(-3, 2, 20)
    x, y, task = (data[name][data["train_mask"][0] > 0] for name in ("x", "y", "task"))
    x, task = np.column_stack([x, np.ones(len(x))]), task.astype(int)
    fit = partial(jaxtl.fit_multitask_shared, num_tasks=139, fit_intercept=False)
    return Work(
        "139 tasks, 20 lams",
        partial(jaxtl.sweep(fit, {"lam": lams}), x, y, task),
        lambda result: result.value.coef,
        lambda _: (28**2 * (len(x) + 20 * 139 * 28), 0),
        {"Ridge": partial(sparse_ridge, x, y, task, lams)},
    )


def many_tasks(scale):
    rng, count = np.random.default_rng(0), 1000 * scale
    task = rng.permutation(np.repeat(np.arange(count), rng.integers(1, 100, count)))
    x, y, *_ = gaussians(len(task), 30)
    y += x[:, 0] * rng.standard_normal(count, np.float32)[task]
    return Work(
        f"{count:,} tasks, {len(x):,} x 30",
        partial(jaxtl.fit_multitask_shared, x, y, task, num_tasks=count, lam=0.1),
        lambda model: model.coef,
        lambda model: (31**2 * (len(x) + count * 31), x.nbytes * int(model.info.num_steps)),
    )


def sparse_ridge(x, y, task, lams):
    """The shared model as one sparse design, with a block of columns for each task."""
    from sklearn.linear_model import Ridge

    d, weights = x.shape[1], peers.task_weights(task)
    design = sparse.hstack([x, peers.expanded_design(x, task, task.max() + 1)], "csr")

    def coef(lam, tol):
        w = Ridge(2 * lam, fit_intercept=False, tol=tol).fit(design, y, weights).coef_
        return w[:d] + w[d:].reshape(-1, d)

    return Rival(lambda tol: [coef(lam, tol) for lam in lams], (1e-4, 1e-6, 1e-7, 1e-8))


LINES = school, many_tasks
