"""A fit that says ``converged`` agrees with float64, however badly its problem is posed."""

import warnings

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import jaxtl
from jaxtl._src.base import scaling
from jaxtl._src.running.cores import precise

pytestmark = pytest.mark.slow

N = 200
TASK = np.arange(N) % 2
PAIR = 1 - np.eye(2)


def design(kind, severity, rng):
    """Hard features, and a well-posed basis for the same functions."""
    u = rng.normal(size=(N, 3))
    if kind == "twins":
        return np.column_stack([u[:, 0], u[:, 0] + u[:, 1] / severity, u[:, 2]]), u
    if kind == "timestamps":
        start = 1.7e9 + 20 * severity * u[:, 0]
        return np.column_stack([start, start + 20 * u[:, 1], u[:, 2]]), u
    if kind == "units":
        return (u + rng.uniform(0, severity, 3)) * severity ** rng.uniform(-1, 1, 3), u
    if kind == "polynomial":
        t, degree = rng.uniform(-1, 1, N), int(np.log10(severity)) + 1
        basis = np.polynomial.legendre.legvander(t, degree)[:, :0:-1]
        return np.vander(15 + 5 * t, degree + 1)[:, :-1], 2 * basis
    u[7, : 3 if kind == "row" else 1] = severity
    return u, u


def losses(outputs, y, classes):
    if not classes:
        return np.mean((outputs - y) ** 2)
    return np.mean(np.logaddexp.reduce(outputs, axis=1) - outputs[np.arange(len(y)), y])


FITS = {
    "iwls": (None, lambda x, y: jaxtl.fit_iwls(x, y)),
    "logistic": (2, lambda x, y: jaxtl.fit_logistic(x, y, num_classes=2, ridge=0.0)),
    "three classes": (3, lambda x, y: jaxtl.fit_logistic(x, y, num_classes=3, ridge=0.0)),
    "tasks": (None, lambda x, y: jaxtl.fit_multitask_graph(x, y, TASK, PAIR, lam=0.0)),
    "task classes": (
        3,
        lambda x, y: jaxtl.fit_multitask_graph(x, y, TASK, PAIR, lam=0.0, num_classes=3),
    ),
}


def least_loss(basis, y, classes):
    """By Newton's method in float64, on the well-posed basis."""
    a = np.column_stack([basis, np.ones(len(y))])
    if not classes:
        return losses(a @ np.linalg.lstsq(a, y)[0], y, None)
    sound = np.abs(basis).max(axis=1) < 50  # A far row is classified with certainty.
    model = LogisticRegression(C=1e12, solver="newton-cg", tol=1e-9).fit(basis[sound], y[sound])
    return losses(model.predict_log_proba(basis[sound]), y[sound], classes) * sound.mean()


@pytest.mark.parametrize("kind", ["twins", "timestamps", "units", "polynomial", "row", "cell"])
@pytest.mark.parametrize("name", FITS)
def test_converged_means_the_loss_of_float64(name, kind):
    (classes, fit), vouched = FITS[name], []
    for seed, severity in enumerate(10.0 ** np.arange(2, 10)):
        rng = np.random.default_rng(seed)
        x, basis = design(kind, severity, rng)
        signal = basis[:, 0] + basis[:, 1]
        if classes:
            y = np.digitize(signal + 1.5 * rng.logistic(size=N), [0.0, 1.5][: classes - 1])
        else:
            y = (signal.clip(-9, 9) + 0.1 * rng.normal(size=N)) * 10.0 ** rng.integers(-12, 12)
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = fit(x, y)
        vouched.append(bool(model.info.converged))
        if not vouched[-1]:
            assert any("float64" in str(warning.message) for warning in caught)
            continue
        parts = [TASK == 0, TASK == 1] if "task" in name else [TASK >= 0]
        outputs = (model.logits if classes else model.predict)(*(x, TASK)[: len(parts)])
        best = np.mean([least_loss(basis[part], y[part], classes) for part in parts])
        assert losses(np.asarray(outputs, float), y, classes) <= 1.02 * best, severity
    assert vouched[0], "The mildest case must converge."


@pytest.mark.parametrize("name", FITS)
def test_exactly_collinear_columns_converge(name):
    classes, fit = FITS[name]
    rng = np.random.default_rng(0)
    u = rng.normal(size=(N, 2)) + 5
    x = np.column_stack([u, u @ [0.3, 1.7], np.eye(3)[rng.integers(3, size=N)]])
    y = rng.integers(classes, size=N) if classes else u[:, 0] + rng.normal(size=N)
    for run in (fit, jax.jit(fit)):
        assert run(x, y).info.converged and run(x.astype(np.float32), y).info.converged


@pytest.mark.parametrize("name", ["logistic", "tasks"])
def test_traced_twins_are_flagged(name):
    classes, fit = FITS[name]
    x, u = design("twins", 1e5, np.random.default_rng(0))
    y = u[:, 1] + np.sin(np.arange(N)) * 2
    assert not jax.jit(fit)(x, y > 0 if classes else y).info.converged


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4, 1e-5])
def test_a_gradient_is_right_or_nan(gap):
    rng = np.random.default_rng(0)
    x, u = design("twins", 1 / gap, rng)
    x, y, w = x.astype(np.float32), u.sum(axis=1) + rng.normal(size=N), rng.lognormal(size=N)

    def gradients(w):
        return [
            jax.grad(lambda w: jaxtl.fit_iwls(x, y, weights=w).predict(x[:5]).sum())(w),
            jax.grad(
                lambda w: (
                    jaxtl.fit_logistic(x, y > 0, num_classes=2, weights=w, ridge=0.0)
                    .logits(x[:5])
                    .sum()
                )
            )(w),
        ]

    with warnings.catch_warnings(action="ignore"):
        found = list(map(np.asarray, gradients(w)))
        with jax.enable_x64():
            exact = list(map(np.asarray, gradients(w)))
    # Least squares may give up below 1e-3. A Hessian squares the condition number.
    for ours, expected, resolved in zip(found, exact, (1e-3, 1e-2), strict=True):
        assert np.isfinite(expected).all()
        if gap >= resolved or not np.isnan(ours).all():
            assert np.linalg.norm(ours - expected) <= 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("share", [0.2, 0.6])
@pytest.mark.parametrize("scaled", ["x", "y"])
def test_a_huge_task_leaves_the_others_accurate(scaled, share):
    rng = np.random.default_rng(0)
    task = np.where(np.arange(N) < share * N, 0, 1 + TASK)
    x = rng.normal(size=(N, 3))
    y = x @ [1, 2, 3] + 0.5 * task + rng.normal(size=N)
    factor = np.where(task == 0, 1e6, 1)
    big = (x * factor[:, None], y) if scaled == "x" else (x, y * factor)
    apart = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0]])
    with warnings.catch_warnings(action="ignore"):
        found, plain = (jaxtl.fit_multitask_graph(*v, task, apart, lam=0.0) for v in (big, (x, y)))
    assert (
        found.info.converged or scaled == "x"
    )  # The levels are at the mean of all rows, far from these.
    if found.info.converged:
        others = x[task > 0], task[task > 0]
        np.testing.assert_allclose(found.predict(*others), plain.predict(*others), atol=2e-3)


@pytest.mark.parametrize("scaled", ["edges", "y"])
def test_a_huge_component_leaves_the_others_accurate(scaled):
    rng = np.random.default_rng(0)
    first, labeled = np.arange(N) < N // 3, np.arange(N) % 20 == 0
    near = np.abs(np.arange(N) - np.arange(N)[:, None]) < 4
    a, y = rng.random((N, N)) * near * (first == first[:, None]), rng.normal(size=N)
    factor = np.where(first, 1e6, 1)

    def scores(a, y):
        fit = jaxtl.fit_label_propagation(jaxtl.Graph.from_adjacency(a), y, labeled, lam=0.1)
        return fit.scores[~first]

    big = (a * factor[:, None], y) if scaled == "edges" else (a, y * factor)
    np.testing.assert_allclose(scores(*big), scores(a, y), atol=2e-3)


def test_a_far_first_row_is_no_false_alarm():
    rng = np.random.default_rng(0)
    x, y = design("twins", 100, rng)[0], rng.integers(2, size=N)
    x[0] = 40
    model = jaxtl.fit_logistic(x, y, num_classes=2, ridge=1e-4)
    peer = LogisticRegression(C=1 / (2e-4 * N), solver="newton-cholesky", tol=1e-10).fit(x, y)
    assert model.info.converged
    np.testing.assert_allclose(model.predict_proba(x), peer.predict_proba(x), atol=1e-4)


def test_every_member_of_a_large_batch_of_masks_finds_its_own_constant_columns():
    rng = np.random.default_rng(0)
    x, masks = rng.normal(size=(1024, 8)).astype(np.float32), rng.random((96, 1024)) < 0.5
    x[:512, 0], masks[::2, 512:] = 3, False
    means, deviations = jax.vmap(precise(scaling.mean_and_deviation), (None, 0))(x, masks)
    np.testing.assert_allclose(means, [x[mask].mean(axis=0) for mask in masks], atol=1e-5)
    np.testing.assert_allclose(deviations, [x[mask].std(axis=0) for mask in masks], rtol=1e-5)
