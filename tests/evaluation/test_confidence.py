import numpy as np
import pytest
from scipy.special import log_softmax

import jaxtl
from benchmarks.representations.unsupervised import error_rate_misses
from tests.helpers import needs_data


@pytest.mark.parametrize("seed", range(3))
def test_it_counts_the_target_rows_below_the_sources_threshold(seed):
    rng = np.random.default_rng(seed)
    source, target = 3 * rng.normal(size=(200, 4)), 2 * rng.normal(size=(150, 4))
    y = (source + rng.gumbel(size=source.shape)).argmax(axis=1)
    own, other = (log_softmax(v, axis=1).max(axis=1) for v in (source, target))
    threshold = np.sort(own)[np.sum(source.argmax(axis=1) != y)]
    assert jaxtl.estimate_error_rate(source, y, target) == pytest.approx(np.mean(other < threshold))


def test_on_the_source_itself_it_is_the_error_rate_with_ties_and_with_certainty():
    y = np.arange(100) % 2
    guesses = np.where(np.arange(100) < 13, 1 - y, y)
    for size in (1.0, 200.0, 20 + np.arange(100)[:, None]):
        logits = size * np.eye(2)[guesses] - 7
        assert jaxtl.estimate_error_rate(logits, y, logits) == pytest.approx(0.13)


@needs_data
@pytest.mark.study
def test_on_embeddings():
    assert np.mean(error_rate_misses("GoogLeNet") + error_rate_misses("reviews")) < 0.06
