import numpy as np
import pytest
from scipy.spatial import KDTree

import jaxtl
from tests.helpers import domains, with_junk_rows


def test_matches_the_definitions():
    x_source, x_target = (x * [1e-3, 1, 1e4] + 1e3 for x in domains(shift=1.5))
    w = np.random.default_rng(0).lognormal(size=120)
    scale = np.sqrt((x_source.var(axis=0) + x_target.var(axis=0)) / 2)
    tree = KDTree(x_source / scale)
    reach = np.quantile(tree.query(x_source / scale, k=2)[0][:, 1], 0.99)
    padded, weights, mask = with_junk_rows(x_source, w)
    for report in (
        jaxtl.shift_diagnostics(x_source, x_target, w),
        jaxtl.shift_diagnostics(padded, x_target, weights, mask=mask),
    ):
        assert report.effective_sample_size == pytest.approx(w.sum() ** 2 / (w @ w), rel=1e-5)
        assert report.max_weight == pytest.approx(w.max())
        for imbalance, c in ((report.imbalance_before, None), (report.imbalance_after, w)):
            gap = np.average(x_source, axis=0, weights=c) - x_target.mean(axis=0)
            np.testing.assert_allclose(imbalance, np.abs(gap) / scale, rtol=1e-4)
        assert report.overlap == pytest.approx(np.mean(tree.query(x_target / scale)[0] <= reach))


def test_large_sorted_samples_are_subsampled_fairly():
    x = np.sort(np.random.default_rng(0).uniform(size=30_000))
    assert jaxtl.shift_diagnostics(x, 2 * x, x + 1).overlap == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_one_separating_feature_among_many_is_no_overlap(noise):
    x_source, x_target = domains(d=40, shift=0)
    x_source[:, 0] *= noise
    x_target[:, 0] = noise * x_target[:, 0] + 30
    with pytest.warns(jaxtl.OverlapWarning):
        report = jaxtl.shift_diagnostics(x_source, x_target, np.ones(120))
    assert report.overlap == 0
    assert np.isfinite(report.imbalance_before).all()


def test_repeated_rows_keep_the_overlap_but_unseen_categories_have_none():
    x_source, x_target = domains(n=40)
    once = jaxtl.shift_diagnostics(x_source, x_target, np.ones(40)).overlap
    thrice = jaxtl.shift_diagnostics(np.tile(x_source, (3, 1)), x_target, np.ones(120)).overlap
    assert thrice == pytest.approx(float(once), abs=0.05) and once > 0.9
    assert jaxtl.shift_diagnostics(np.arange(120) % 2, [1, 2], np.ones(120)).overlap == 0.5
