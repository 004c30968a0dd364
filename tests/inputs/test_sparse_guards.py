"""What protects dense rows protects sparse ones, and tables of any width."""

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxtl

N = 1000
_RNG = np.random.default_rng(0)
LEVELS, (U, V, NOISE) = np.eye(300)[_RNG.permutation(N) % 300], _RNG.normal(size=(3, N))
Y = LEVELS @ _RNG.normal(size=300) + U + NOISE / 10
CLASSES, TASK = 1 * (Y + NOISE > 0), np.arange(N) % 2
SOLVED = {
    "a price": (440_000 + 2e5 * U, V),
    "a timestamp": (1.7e9 + 1e3 * U, V),
    "an offset": (1e6 + U, V),
    "mixed units": (1e-6 * U, 1e6 * V),
    "a far cell": (U, np.where(np.arange(N) == 3, 9_999_999, V)),
    "a constant": (U, 0 * V + 1e5),
}


def least_squares(x, y):
    z = np.c_[(x - x.mean(axis=0)) / np.where(np.ptp(x, axis=0), x.std(axis=0), 1), np.ones(len(x))]
    return z @ np.linalg.lstsq(z, y)[0]


@pytest.mark.parametrize("name", SOLVED)
def test_one_hot_columns_beside_others_give_the_float64_fit(name):
    x = np.column_stack([LEVELS, *SOLVED[name]])
    model = jaxtl.fit_iwls(rows := scipy.sparse.csr_array(x), Y)
    for given in (rows, x):
        assert np.std(model.predict(given) - least_squares(x, Y)) < 0.005


FITS = {
    "logistic": lambda x: jaxtl.fit_logistic(x, CLASSES, num_classes=2).predict_proba(x),
    "ratio": lambda x: jaxtl.fit_logistic_ratio(x[CLASSES == 0], x[CLASSES == 1]).ratio(x),
    "main": lambda x: jaxtl.fit_covariate_shift(x, Y, x, ratio=1.0 + TASK, ridge=0.01).predict(x),
    "tasks": lambda x: jaxtl.fit_multitask_shared(x, Y, TASK, num_tasks=2, lam=0.1).predict(
        x, TASK
    ),
    "easy": lambda x: jaxtl.fit_easy_adapt(x[:900], Y[:900], x[900:], Y[900:], lam=0.1).predict(
        x, 1
    ),
    "posterior": lambda x: jaxtl.fit_posterior_ratio(
        x, CLASSES, np.zeros((N, 2)), ridge=1e-3
    ).predict_proba(x, np.zeros((N, 2))),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")
@pytest.mark.parametrize("fit", FITS)
def test_every_sparse_fit_is_the_dense_one_beside_a_price_and_an_offset(fit):
    x = np.c_[LEVELS, 1e8 + U, 440_000 + 2e5 * V]
    dense, sparse = FITS[fit](x), FITS[fit](scipy.sparse.csr_array(x))
    assert np.std(sparse - dense) < 0.01 * np.std(dense)


@pytest.mark.parametrize("kind", ["sparse", "600 columns", "more columns than rows"])
def test_a_direction_that_float32_hides_is_flagged_at_any_width(kind):
    start_and_end = np.c_[1.7e9 + 1e7 * V, 1.7e9 + 1e7 * V + 5 * U]
    x = scipy.sparse.csr_array(np.c_[LEVELS, start_and_end])
    if kind != "sparse":
        x = np.c_[np.random.default_rng(1).normal(size=(N, 600)), start_and_end]
    n = 200 if kind == "more columns than rows" else N
    with pytest.warns(jaxtl.ConvergenceWarning, match="float64"):
        assert not jaxtl.fit_iwls(x[:n], Y[:n]).info.converged


def test_traced_powers_are_right_or_flagged():
    t = np.random.default_rng(0).uniform(10, 20, 200)
    for degree in (4, 6, 7):
        x = np.c_[t[:, None] ** np.minimum(np.arange(7) + 1, degree), 0 * t + 1]
        model = jax.jit(jaxtl.fit_iwls)(x, np.sin(t))
        assert model.info.converged == (degree == 4)
        assert np.std(model.predict(x) - least_squares(x, np.sin(t))) < 0.005 or degree > 4


def test_repeated_entries_of_a_narrow_type_do_not_overflow():
    x = scipy.sparse.coo_array((np.uint8([200, 200, 100]), ([0, 0, 1], [1, 1, 0])), (2, 2))
    np.testing.assert_allclose(
        jaxtl.fit_iwls(x, [400, 0], fit_intercept=False).coef, [0, 1], atol=1e-5
    )
    assert jaxtl.Graph.from_adjacency(x).to_dense()[0, 1] == 250


def test_a_sweep_warns_of_a_sparse_column_that_narrowing_spoils():
    x = scipy.sparse.csr_array(np.c_[LEVELS, 1e8 + U])
    with pytest.warns(UserWarning, match="Column 300 of argument 0 has an offset too large"):
        jaxtl.sweep(lambda x, *, k: k * x.data[0], {"k": [1.0]})(x)
