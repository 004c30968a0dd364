import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import jaxtl
from benchmarks.evaluation import accuracy, speed
from tests.helpers import needs_data

PRIOR = np.array([0.7, 0.2, 0.1])


def draw(seed, n=1000, moved=0.0):
    """An overconfident, biased classifier of three Gaussian classes, and the true target logits."""
    rng = np.random.default_rng(seed)
    y, other = rng.integers(3, size=n), rng.choice(3, n, p=PRIOR)
    source, target = (2 * (2 * np.eye(3)[ids] + rng.normal(size=(n, 3))) for ids in (y, other))
    scores = [log_softmax(3 * v + [2, 0, 0], axis=1) for v in (source, target * (1 - moved))]
    return scores[0], y, scores[1], target + np.log(PRIOR)


def test_shares_intervals_and_probabilities():
    fits = [jaxtl.fit_label_shift(*draw(seed)[:3]) for seed in range(100)]
    assert np.mean([np.abs(fit.prior - PRIOR).sum() for fit in fits]) < 0.05
    assert 0.85 <= np.mean([(fit.low <= PRIOR) & (fit.high >= PRIOR) for fit in fits]) <= 0.96
    _, y, target, logits = draw(0)
    assert np.abs(fits[0].predict_proba(target) - softmax(logits, axis=1)).mean() < 0.015
    np.testing.assert_allclose(
        np.asarray(fits[0].class_weights) * np.bincount(y) / 1000, fits[0].prior, 1e-5
    )


@pytest.mark.slow
def test_many_rows_and_classes():
    fit = speed.label_shift(10).run()
    assert fit.info.converged and fit.reliable
    np.testing.assert_allclose(fit.prior, np.repeat([2 / 30, 1 / 30], 10), atol=2e-3)


def test_scores_that_no_mixture_explains():
    with pytest.warns(jaxtl.OverlapWarning, match="not those of any mixture"):
        assert not jaxtl.fit_label_shift(*draw(0, moved=0.6)[:3]).reliable


def test_zero_probabilities_and_bad_input():
    source, y, target, _ = draw(0)
    hard = [np.where(v == v.max(axis=1, keepdims=True), 0, -np.inf) for v in (source, target)]
    np.testing.assert_allclose(jaxtl.fit_label_shift(hard[0], y, hard[1]).prior, PRIOR, atol=0.06)
    for arguments, message in (
        ((np.exp(source), y, target), "source_log_probs holds probabilities"),
        ((source, y, np.exp(target)), "target_log_probs holds probabilities"),
        ((source, y % 2, target), "y_source has no row of class 2"),
        ((source, y, target[:, :2]), "each of the 3 classes"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxtl.fit_label_shift(*arguments)


@needs_data
@pytest.mark.study
def test_real_tables():
    assert accuracy.usps_shares(range(10))[0] <= 0.06
    with pytest.warns(jaxtl.OverlapWarning):
        found = accuracy.hospitals()
    for name, (fit, truth) in found.items():
        near = abs(fit.prior[1] - truth) < 0.05
        assert near or (name == "VA Long Beach" and not fit.reliable)
