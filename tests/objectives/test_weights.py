import jax
import numpy as np
import pytest

import jaxtl

RNG = np.random.default_rng(0)
P_SOURCE, P_TARGET = RNG.lognormal(size=50), np.append(RNG.lognormal(sigma=3, size=49), 0)
RATIO = P_TARGET / P_SOURCE


@pytest.mark.parametrize("strength", [0.0, 0.2, 0.9, 1.0])
def test_weights_match_their_definitions(strength):
    flattened = jaxtl.flattened_weights(RATIO, tau=strength)
    np.testing.assert_allclose(flattened, RATIO**strength, rtol=1e-5)
    mixture = (1 - strength) * P_TARGET + strength * P_SOURCE
    expected = P_TARGET / mixture if strength else np.ones(50)
    np.testing.assert_allclose(jaxtl.relative_weights(RATIO, alpha=strength), expected, rtol=1e-5)


@pytest.mark.parametrize("strength", [0.0, 0.5, 1.0])
def test_gradients_are_finite_at_a_zero_ratio(strength):
    def total(ratio, s):
        return (
            jaxtl.flattened_weights(ratio, tau=s) + jaxtl.relative_weights(ratio, alpha=s)
        ).sum()

    in_ratio, in_strength = jax.grad(total, (0, 1))(RATIO, strength)
    assert np.isfinite(in_strength)
    assert in_ratio[-1] == {0.0: 0, 0.5: 2, 1.0: 2}[strength]


def test_ratio_from_the_bayes_classifier():
    logits = np.log(30 * RATIO[:-1] / 700)
    ratio = jaxtl.ratio_from_logits(logits, num_source=700, num_target=30)
    np.testing.assert_allclose(ratio, RATIO[:-1], rtol=1e-5)
    assert np.isfinite(jaxtl.ratio_from_logits([1e4], num_source=9, num_target=1))


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_effective_sample_size_ignores_scale(scale):
    expected = RATIO.sum() ** 2 / (RATIO @ RATIO)
    assert jaxtl.effective_sample_size(scale * RATIO) == pytest.approx(expected, rel=1e-5)
