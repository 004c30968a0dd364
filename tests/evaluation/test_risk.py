import numpy as np
import pytest
from scipy import stats

import jaxtl
from benchmarks import cases
from benchmarks.evaluation import accuracy
from tests.helpers import domains, needs_data

S, T = domains(250, 250, shift=0.5)


@pytest.mark.study
def test_coverage_width_and_error_on_gaussians():
    found = accuracy.risk_summary(map(accuracy.gaussian_risk, range(200)))
    assert found["coverage"] >= 0.85 and found["width"] < 1 and found["error"] <= 0.4


def test_a_loss_that_x_determines_is_right_whatever_the_ratio():
    risk = jaxtl.estimate_risk(S, 3 + S[:, 0], T, ratio=np.ones(250))
    assert risk.value == pytest.approx(3 + T[:, 0].mean(), abs=0.02)
    assert risk.source_value == pytest.approx(3 + S[:, 0].mean())


def test_with_no_shift_it_is_the_usual_interval():
    losses = np.random.default_rng(1).normal(size=250)
    risk = jaxtl.estimate_risk(S, losses, S, ratio=np.ones(250), level=0.95)
    expected = stats.t.interval(0.95, 249, losses.mean(), stats.sem(losses))
    np.testing.assert_allclose([risk.low, risk.high], expected, atol=0.015)


def test_groups_and_copies_do_not_narrow_the_interval():
    losses, rows = np.random.default_rng(1).exponential(size=60), np.arange(240) % 60

    def width(x, losses, **groups):
        risk = jaxtl.estimate_risk(x, losses, T - 0.5, ratio=np.ones(len(x)), **groups)
        return float(risk.high - risk.low)

    plain = width(S[:60], losses)
    assert width(S[rows], losses[rows]) == pytest.approx(plain, rel=0.1)
    assert width(S[:240], losses[rows], groups=rows) == pytest.approx(plain, rel=0.1)


def test_no_mistake_at_all_is_not_certainty():
    risk = jaxtl.estimate_risk(S, np.zeros(250), S + 0.1)
    assert risk.value == risk.low == 0 < risk.high < 0.03


def test_bad_input_and_no_overlap():
    with pytest.raises(ValueError, match=r"losses has shape \(3,\) but the data has 250 rows"):
        jaxtl.estimate_risk(S, np.ones(3), T)
    with pytest.warns(jaxtl.OverlapWarning, match="`reliable` is False"):
        assert not jaxtl.estimate_risk(S, S[:, 0] ** 2, T + 9).reliable


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("draw", [cases.wine, cases.california])
def test_real_tables_with_poor_coverage_are_flagged(draw):
    with pytest.warns(jaxtl.OverlapWarning):
        assert not accuracy.table_risk(draw, 0)[0].reliable


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")
@pytest.mark.parametrize("estimator", [None, jaxtl.fit_logistic_ratio])
def test_intervals_hold_among_a_hundred_columns(estimator):
    held, reliable = [], []
    for seed in range(25):
        source, target = domains(500, 500, 100, seed, shift=0.1)
        ratio = estimator and estimator(source, target).weights
        risk = jaxtl.estimate_risk(source, source.sum(axis=1) ** 2 / 100, target, ratio=ratio)
        held.append(risk.low <= 2 <= risk.high), reliable.append(risk.reliable)
    assert np.mean(held) >= 0.8 and np.mean(reliable) > 0.5
