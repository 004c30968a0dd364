import numpy as np
import pytest

import jaxtl
from benchmarks.ratios.peers import rbf
from benchmarks.work import relative_error
from tests.helpers import domains


@pytest.mark.parametrize("bandwidth", [0.7, [0.5, 1.0, 2.0], None], ids=str)
def test_is_the_quotient_of_two_densities(bandwidth):
    source, target = domains()
    fit = jaxtl.fit_kde_ratio(source, target, bandwidth=bandwidth)
    width = fit.bandwidth if bandwidth is None else bandwidth
    for x, ratio in ((source, fit.weights), (target, fit.ratio(target))):
        expected = rbf(x, target, width).mean(axis=1) / rbf(x, source, width).mean(axis=1)
        assert relative_error(ratio, expected) < 1e-4
    assert np.isfinite(fit.ratio(target + 1e3)).all()


def test_the_default_width_in_one_dimension_is_scotts():
    source, target = domains(d=1)
    expected = np.vstack([source, target]).std() * 90**-0.2
    assert jaxtl.fit_kde_ratio(source, target).bandwidth.item() == pytest.approx(expected, rel=1e-5)


def test_a_rows_own_bump_does_not_swamp_many_dimensions():
    assert 0.8 < jaxtl.fit_kde_ratio(*domains(300, 300, d=50, shift=0)).weights.mean() < 1.1
