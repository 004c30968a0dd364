"""What every density-ratio estimator must do."""

import functools

import numpy as np
import pytest

import jaxtl
from benchmarks import cases
from benchmarks.work import relative_error
from tests.helpers import domains

LOW_RANK = functools.partial(jaxtl.fit_kmm, rank=32)
SMOOTHED = jaxtl.fit_rulsif, jaxtl.fit_kliep  # A sum of bumps is never exactly flat.
FITS = jaxtl.fit_ratio, jaxtl.fit_logistic_ratio, jaxtl.fit_kmm, jaxtl.fit_kde_ratio, LOW_RANK
pytestmark = pytest.mark.parametrize(
    "fit", FITS + SMOOTHED, ids=lambda f: getattr(f, "__name__", "low rank")
)


def test_identical_samples_give_unit_weights(fit):
    x, _ = domains(120, 120)
    np.testing.assert_allclose(fit(x, x).weights, 1, atol=0.05 if fit in SMOOTHED else 1e-3)


@pytest.mark.study
def test_beats_uniform_weights_in_mixed_units(fit):
    draws = [cases.shifted("mean", 1000, 5, seed, np.logspace(-3, 4, 5), 100) for seed in range(5)]
    assert cases.ratio_error(lambda *data: fit(*data).weights, draws) <= 0.85


def test_units_offsets_and_a_constant_column_do_not_matter(fit):
    clean = [x * [1, 1, 0] for x in domains(120, 120, shift=0.8)]
    odd = [x * [1e-3, 1e4, 1] + [1e3, 1e10, 0.1] for x in clean]
    result, expected = fit(*odd), fit(*clean).weights
    assert expected.std() > 0.3
    assert relative_error(result.weights, expected) < 1e-3
    if hasattr(result, "ratio"):
        assert relative_error(result.ratio(odd[0]), result.weights) < 1e-5
        far = np.asarray(result.ratio(odd[1] * 3))
        assert np.isfinite(far).all() and far.min() >= 0


@pytest.mark.parametrize("shift", [[50, 50, 50], [0, 0, 1e4]])
def test_no_overlap_warns_and_stays_finite(fit, shift):
    with pytest.warns(jaxtl.OverlapWarning):
        weights = fit(*domains(120, 120, shift=shift)).weights
    assert np.isfinite(weights).all()
    assert weights.max() > 0


@pytest.mark.study
@pytest.mark.parametrize(("n", "m"), [(2000, 100), (100, 2000)])
def test_unequal_sizes_keep_the_scale(fit, n, m):
    x_source, x_target = domains(n, m, d=1, shift=0.7)
    ratio = np.exp(0.7 * x_source[:, 0] - 0.7**2 / 2)
    assert np.median(np.abs(np.asarray(fit(x_source, x_target).weights) / ratio - 1)) < 0.3
