from fractions import Fraction

import jax
import numpy as np
import pytest

import jaxtl
from benchmarks.evaluation.accuracy import airfoil_coverage
from tests.helpers import needs_data


@pytest.mark.parametrize("coverage", ["0.5", "0.8", "0.9", "0.95", "0.99"])
def test_equal_weights_give_the_usual_rank(coverage):
    for n in (1, 4, 9, 18, 19, 20, 39, 99, 199):
        scores, rank = (
            np.random.default_rng(n).permutation(n) + 1,
            -(-(n + 1) * Fraction(coverage) // 1),
        )
        for weights in (None, np.full(n, 0.37)):
            found = jaxtl.conformal_threshold(scores, coverage=float(coverage), weights=weights)
            assert found == (rank if rank <= n else np.inf)


@pytest.mark.parametrize("seed", range(5))
def test_matches_its_definition(seed):
    rng = np.random.default_rng(seed)
    scores, w, new = (
        rng.integers(20, size=50),
        rng.lognormal(size=50) * (rng.random(50) < 0.8),
        rng.lognormal(1, 2, 30),
    )
    expected = [
        min([s for s in scores if w[scores <= s].sum() >= 0.8 * (w.sum() + v)], default=np.inf)
        for v in new
    ]
    found = jaxtl.conformal_threshold(scores, coverage=0.8, weights=w, new_weights=new)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("coverage", [0, 1, 90, np.nan])
def test_a_bad_coverage(coverage):
    with pytest.raises(ValueError, match=r"coverage is .*in \(0, 1\)"):
        jaxtl.conformal_threshold([1.0], coverage=coverage)
    assert np.isnan(jax.jit(lambda c: jaxtl.conformal_threshold([1.0], coverage=c))(coverage))


@needs_data
@pytest.mark.study
def test_the_published_airfoil_coverage():
    found = np.mean([airfoil_coverage(seed) for seed in range(400)], axis=0)
    np.testing.assert_allclose(found, [0.902, 0.822, 0.910], atol=0.01)
