"""What every density-ratio estimator must do."""

import numpy as np
import pytest

import jaxtl
from benchmarks.peers import relative_error
from tests.helpers import domains, with_junk_rows

pytestmark = pytest.mark.parametrize(
    "fit", [jaxtl.fit_ratio, jaxtl.fit_logistic_ratio, jaxtl.fit_kmm], ids=lambda f: f.__name__
)


def test_identical_samples_give_unit_weights(fit):
    x, _ = domains(120, 120)
    np.testing.assert_allclose(fit(x, x).weights, 1, atol=1e-3)


def test_units_offsets_and_a_constant_column_do_not_matter(fit):
    clean = [x * [1, 1, 0] for x in domains(120, 120, shift=0.8)]
    odd = [x * [1e-3, 1e4, 1] + [1e3, 1e10, 0.1] for x in clean]
    result, expected = fit(*odd), fit(*clean).weights
    assert expected.std() > 0.3
    assert relative_error(result.weights, expected) < 1e-3
    if fit is not jaxtl.fit_kmm:
        assert relative_error(result.ratio(odd[0]), result.weights) < 1e-5


@pytest.mark.slow
def test_masked_rows_are_deleted_rows(fit):
    x_source, x_target = domains(120, 120, shift=0.8)
    padded, mask = with_junk_rows(x_source)
    weights = fit(padded, x_target, mask=mask).weights
    assert relative_error(weights[mask], fit(x_source, x_target).weights) < 1e-3
    assert not weights[~mask].any()


@pytest.mark.parametrize("shift", [[50, 50, 50], [0, 0, 1e4]])
def test_no_overlap_warns_and_stays_finite(fit, shift):
    with pytest.warns(jaxtl.OverlapWarning):
        weights = fit(*domains(120, 120, shift=shift)).weights
    assert np.isfinite(weights).all()
    assert weights.max() > 0


@pytest.mark.slow
@pytest.mark.parametrize(("n", "m"), [(2000, 100), (100, 2000)])
def test_unequal_sizes_keep_the_scale(fit, n, m):
    x_source, x_target = domains(n, m, d=1, shift=0.7)
    ratio = np.exp(0.7 * x_source[:, 0] - 0.7**2 / 2)
    assert np.median(np.abs(np.asarray(fit(x_source, x_target).weights) / ratio - 1)) < 0.3
