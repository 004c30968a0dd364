import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl
from benchmarks.work import relative_error
from tests.helpers import domains

S, T = (x + 3 for x in domains(60, 50))
METHODS = {
    "rulsif": lambda **k: jaxtl.fit_rulsif(S, T, **k).ratio(T),
    "kliep": lambda **k: jaxtl.fit_kliep(S, T, **k).ratio(T),
    "kde": lambda **k: jaxtl.fit_kde_ratio(S, T, **k).ratio(T),
    "features": lambda **k: jaxtl.fit_kernel_features(S, num_features=9, **k).transform(T),
    "tca": lambda **k: jaxtl.fit_tca(
        S, T, num_components=2, kernel_features=9, **k
    ).transform_target(T),
    "mmd": lambda **k: jaxtl.squared_mmd(S, T, **k),
}


def gaussian(width):
    return lambda a, b: jnp.exp(-jnp.sum((a[:, None] - b[None]) ** 2, axis=2) / (2 * width[0] ** 2))


@pytest.mark.parametrize("name", METHODS)
def test_the_rbf_as_a_function_gives_the_same_fit(name):
    assert (
        relative_error(METHODS[name](kernel=gaussian([1.5])), METHODS[name](bandwidth=1.5)) < 2e-3
    )
    with pytest.raises(ValueError, match="which kernel replaces"):
        METHODS[name](kernel=gaussian([1.5]), bandwidth=1.0)


def test_what_it_closes_over_is_read_at_each_call_and_has_a_gradient():
    mmd, kernel = METHODS["mmd"], gaussian(width := [1.0])
    for width[0] in (1.0, 2.0):
        assert mmd(kernel=kernel) == pytest.approx(mmd(bandwidth=width[0]).item(), rel=1e-4)
    slope = jax.grad(lambda w: mmd(kernel=gaussian([w])))(2.0)
    assert slope == pytest.approx(jax.grad(lambda w: mmd(bandwidth=w))(2.0).item(), rel=1e-3)


def test_it_sees_raw_rows_and_is_not_saved(tmp_path):
    def cosine(a, b):
        a, b = (v / jnp.linalg.norm(v, axis=1, keepdims=True) for v in (a, b))
        return a @ b.T

    fit = jaxtl.fit_kernel_features(S, num_features=9, kernel=cosine)
    features = np.asarray(fit.transform(T))
    assert relative_error(features @ features.T, cosine(T, T)) < 1e-3
    with pytest.raises(TypeError, match="kernel function, which cannot be saved"):
        jaxtl.save(tmp_path / "fit.npz", fit)
    with pytest.raises(ValueError, match="no negative value"):
        jaxtl.fit_kliep(S - 3, T - 3, kernel=cosine)
