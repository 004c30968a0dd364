import cvxpy as cp
import numpy as np
import pytest

import jaxtl
from benchmarks.several_tasks.accuracy import coefficient_errors
from benchmarks.work import relative_error
from tests.helpers import tasks

FITS = {"sparse": jaxtl.fit_multitask_sparse, "low_rank": jaxtl.fit_multitask_low_rank}
every_fit = pytest.mark.parametrize("kind", FITS)


def convex_solution(kind, x, y, task, w, lam, num_classes):
    k, count = 3 if num_classes == 3 else 1, task.max() + 1
    coef, level = cp.Variable((count * k, x.shape[1])), cp.Variable(count * k)
    outputs = [
        cp.sum(cp.multiply(coef[task * k + j], x), 1) + level[task * k + j] for j in range(k)
    ]
    if num_classes == 3:
        logits = cp.vstack(outputs)
        losses = cp.log_sum_exp(logits, 0) - cp.sum(cp.multiply(logits, np.eye(3)[y].T), 0)
    else:
        losses = (
            cp.logistic(cp.multiply(1 - 2 * y, outputs[0]))
            if num_classes
            else (outputs[0] - y) ** 2
        )
    norm = cp.sum(cp.norm(coef, 2, axis=0)) if kind == "sparse" else cp.normNuc(coef)
    cp.Problem(cp.Minimize(w @ losses / len(y) + lam * norm)).solve("CLARABEL")
    return coef.value.reshape(count, k, -1).swapaxes(1, 2), np.stack([f.value for f in outputs], 1)


@every_fit
@pytest.mark.parametrize(("num_classes", "lam"), [(None, 0.5), (2, 0.04), (3, 0.06)])
def test_against_cvxpy(kind, num_classes, lam):
    x, y, task, w = tasks((50, 30, 25, 40), num_classes=num_classes)
    x = x * [1, 3, 0.1, 1, 1] + 20
    model = FITS[kind](x, y, task, num_tasks=4, lam=lam, num_classes=num_classes, weights=w)
    coef, outputs = convex_solution(kind, x - 20, y, task, w, lam, num_classes)
    assert relative_error(np.reshape(model.coef, (4, 5, -1))[..., -coef.shape[2] :], coef) < 2e-3
    if num_classes is None:
        assert relative_error(model.predict(x, task), outputs[:, 0]) < 1e-3
    if kind == "sparse":
        assert model.selected.tolist() == (np.abs(coef).max(axis=(0, 2)) > 1e-5).tolist()
        assert not model.selected.all()


@pytest.mark.slow
@every_fit
def test_the_matching_penalty_halves_the_shared_models_error(kind):
    matching, shared = coefficient_errors(kind, seed=0)
    assert matching <= shared / 2


@every_fit
def test_tasks_with_one_row_or_none(kind):
    x, y, task, _ = tasks()
    model = FITS[kind](x, y, task, num_tasks=6, lam=0.1)
    np.testing.assert_allclose(model.predict(x, 3), y.mean(), rtol=1e-4)
    np.testing.assert_allclose(model.predict(x, 2), y[task == 2][0], rtol=1e-4)


def test_limits_and_a_fit_that_stops_short():
    x, y, task, _ = tasks()
    with pytest.warns(jaxtl.ConvergenceWarning, match="raise lam or max_steps"):
        assert not FITS["sparse"](x, y, task, num_tasks=6, lam=0.1, max_steps=2).info.converged
    with pytest.raises(ValueError, match="3,000 singular values, and the limit is 2,000"):
        FITS["low_rank"](np.ones((2, 3000)), [0, 1], [0, 1], num_tasks=4000, lam=1.0)
