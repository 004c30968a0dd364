import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from sklearn.decomposition import PCA

import jaxtl
from benchmarks.ratios.peers import rbf
from benchmarks.work import relative_error

FITS = {
    "subspace": functools.partial(jaxtl.fit_subspace_alignment, num_components=3),
    "coral": jaxtl.fit_coral,
    "tca": functools.partial(jaxtl.fit_tca, num_components=3),
}
every_fit = pytest.mark.parametrize("name", FITS)
both_shapes = pytest.mark.parametrize("shape", [(80, 60, 6), (20, 12, 40)])


def correlated(n=80, m=60, d=6, seed=0):
    rng = np.random.default_rng(seed)
    mixings = np.eye(d) + rng.normal(size=(2, d, d)) * 0.7 / d**0.5
    return rng.normal(size=(n, d)) @ mixings[0] + 2, rng.normal(size=(m, d)) @ mixings[1] + 1


def aligned(fit, source, target):
    return np.asarray(fit.transform_source(source)), np.asarray(fit.transform_target(target))


def products(*parts):
    """The inner products between all rows, which the components' signs do not change."""
    z = np.concatenate(parts)
    return z @ z.T


def coral(source, target, ridge, share=0):
    s, t = (np.cov(x.T) + np.diag(ridge + share * x.var(axis=0, ddof=1)) for x in (source, target))
    matrix = np.linalg.solve(scipy.linalg.sqrtm(s), scipy.linalg.sqrtm(t))
    return (source - source.mean(axis=0)) @ matrix + target.mean(axis=0)


def tca(source, target, ridge):
    x, gap = np.r_[source, target], source.mean(axis=0) - target.mean(axis=0)
    _, w = scipy.linalg.eigh(np.cov(x.T), np.outer(gap, gap) + ridge * np.eye(len(gap)))
    return (x - x.mean(axis=0)) @ w[:, -3:] * ridge**0.5


@both_shapes
def test_subspace_alignment_matches_pca(shape):
    source, target = correlated(*shape)
    own, common = (PCA(3, svd_solver="full").fit(x) for x in (source, target))
    expected = own.transform(source) @ own.components_ @ common.components_.T
    ours = aligned(FITS["subspace"](source, target), source, target)
    assert relative_error(products(*ours), products(expected, common.transform(target))) < 1e-4


@both_shapes
def test_coral_matches_matrix_roots(shape):
    source, target = correlated(*shape)
    moved, kept = aligned(jaxtl.fit_coral(source, target, ridge=0.3), source, target)
    assert relative_error(moved, coral(source, target, 0.3)) < 1e-4
    np.testing.assert_array_equal(kept, target.astype(np.float32))


def test_coral_equates_covariances_in_mixed_units():
    units = np.random.default_rng(0).permutation(np.logspace(-3, 4, 40))
    source, target = (x * units for x in correlated(500, 400, 40))
    moved, _ = aligned(jaxtl.fit_coral(source, target, ridge=0), source, target)
    assert relative_error(np.cov((moved / units).T), np.cov((target / units).T)) < 1e-3
    same, _ = aligned(jaxtl.fit_coral(source, source[::-1], ridge=0), source, target)
    assert relative_error(same / units, source / units) < 1e-2


def test_default_coral_ignores_units():
    source, target = correlated()
    scale = np.r_[source - source.mean(axis=0), target - target.mean(axis=0)].std(axis=0)
    expected = coral(source / scale, target / scale, 6 / 60, 30 / 60) * scale
    units = np.logspace(-3, 4, 6)
    moved = jaxtl.fit_coral(source * units, target * units).transform_source(source * units)
    assert relative_error(np.asarray(moved) / units, expected) < 1e-4


@both_shapes
def test_tca_matches_the_generalised_eigenproblem(shape):
    source, target = correlated(*shape)
    default = np.r_[source, target].var(axis=0).sum() * (1 / len(source) + 1 / len(target))
    for ridge in (0.01, 30.0, None):
        ours = aligned(FITS["tca"](source, target, ridge=ridge), source, target)
        expected = products(tca(source, target, ridge or default))
        assert relative_error(products(*ours), expected) < 1e-4
    moved, kept = aligned(FITS["tca"](source, target, ridge=0), source, target)
    np.testing.assert_allclose(moved.mean(axis=0), kept.mean(axis=0), atol=1e-5)


def test_kernel_tca_with_every_row_a_centre_is_exact():
    source, target = correlated(20, 12, 3)
    x = np.r_[source, target]
    features = np.linalg.cholesky(rbf(x, x, bandwidth=1.5))
    fit = FITS["tca"](source, target, ridge=0.05, kernel_features=99, bandwidth=1.5)
    expected = products(tca(features[:20], features[20:], 0.05))
    assert relative_error(products(*aligned(fit, source, target)), expected) < 1e-3


@every_fit
def test_constant_columns_change_nothing(name):
    source, target = correlated(d=4)
    settings = {} if name == "subspace" else {"ridge": 0.0}
    wide = [np.c_[x[:, :2], np.full((len(x), 2), 0.1), x[:, 2:]] for x in (source, target)]
    ours = aligned(FITS[name](*wide, **settings), *wide)
    expected = aligned(FITS[name](source, target, **settings), source, target)
    if name == "coral":
        ours = [np.delete(z, [2, 3], axis=1) for z in ours]
    assert relative_error(products(*ours), products(*expected)) < 1e-4


@every_fit
def test_degenerate_tables_give_finite_maps(name):
    source, target = correlated(20, 12, 40)
    settings = {} if name == "subspace" else {"ridge": 0.0}
    for pair in ((source, target), (0 * source, target), (source * 0 + 1, target * 0 + 1)):
        fit = FITS[name](*pair, **settings)
        assert (
            fit.info.converged and np.isfinite(np.concatenate(aligned(fit, source, target))).all()
        )


def test_a_component_beyond_the_rank_adds_nothing():
    source, target = correlated(3, 3, 40)
    ours, expected = (
        aligned(jaxtl.fit_subspace_alignment(source, target, num_components=k), source, target)
        for k in (3, 2)
    )
    assert relative_error(products(*ours), products(*expected)) < 1e-4


def test_each_domain_may_have_its_own_large_offset():
    source, target = correlated()
    expected = aligned(FITS["subspace"](source, target), source, target)
    far = source + 1e8, target - 1e7
    assert (
        relative_error(products(*aligned(FITS["subspace"](*far), *far)), products(*expected)) < 1e-4
    )
    with pytest.warns(UserWarning, match="x_target has an offset"):
        jaxtl.fit_coral(*far)


@every_fit
def test_column_names_are_checked(name):
    source, target = (pd.DataFrame(x, columns=list("abcdef")) for x in correlated())
    with pytest.raises(ValueError, match="x_target has columns"):
        FITS[name](source, target[list("bacdef")])
    with pytest.raises(ValueError, match="x has columns"):
        FITS[name](source, target.to_numpy()).transform_target(target[list("bacdef")])


@pytest.mark.slow
@every_fit
def test_gradients_at_repeated_eigenvalues(name):
    """Constant columns and d > n both repeat an eigenvalue, where eigh's own gradient is NaN."""
    source, target = correlated(9, 8, 30)
    direction = np.random.default_rng(1).normal(size=source.shape)
    source[:, :3] = target[:, :3] = direction[:, :3] = 0

    def loss(step):
        x, z = source.copy() + step * direction.copy(), target.copy()
        fit = FITS[name](x, z)
        return jnp.sum(jnp.sin(fit.transform_source(x) @ fit.transform_target(z).T / 30))

    with jax.enable_x64():
        value = jax.jit(loss)
        expected = float(value(1e-6) - value(-1e-6)) / 2e-6
    assert jax.jit(jax.grad(loss))(0.0) == pytest.approx(expected, rel=2e-3)
