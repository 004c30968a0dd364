import functools

import jax
import numpy as np
import pytest

from jaxtl import datasets

GAUSSIAN = functools.partial(datasets.make_gaussian_shift, num_features=4, shift=1.0, scale=0.8)


@pytest.mark.parametrize(
    ("make", "source", "target", "truth", "noise"),
    [
        (datasets.make_cubic, (0.5, 0.5), (0, 0.3), lambda u: u**3 - u, 0.3),
        (datasets.make_sinc, (1, 0.5), (2, 0.25), np.sinc, 0.25),
        (GAUSSIAN, (0, 1), (0.5, 0.8), lambda u: u + u**2 / 2, 0.3),
    ],
)
def test_generators_follow_their_laws(make, source, target, truth, noise):
    data = jax.tree.map(np.asarray, make(jax.random.key(0), num_source=200_000, num_target=50_000))
    for x, y, law in (
        (data.x_source, data.y_source, source),
        (data.x_target, data.y_target, target),
    ):
        assert (x.mean(), x.std()) == pytest.approx(law, abs=0.01)
        assert np.std(y - truth(x.sum(axis=1) / x.shape[1] ** 0.5)) == pytest.approx(
            noise, abs=0.01
        )
    assert data.ratio.mean() == pytest.approx(1, abs=0.03)
    assert np.average(data.x_source[:, 0], weights=data.ratio) == pytest.approx(target[0], abs=0.01)


@pytest.mark.parametrize("strength", [1.0, -1.0])
def test_selection_bias_splits_the_rows_with_the_stated_ratio(strength):
    x = np.random.default_rng(0).exponential(size=(100_000, 2)) * [0.1, 1]
    data = datasets.impose_selection_bias(None, x, np.arange(len(x)), strength=strength / 2)
    assert sorted([*data.y_source, *data.y_target]) == list(range(len(x)))
    np.testing.assert_array_equal(x[data.y_source], data.x_source)
    source, target = data.x_source[:, 1], data.x_target[:, 1]
    assert strength * (source.mean() - target.mean()) > 0.3
    assert np.mean(data.ratio * source) == pytest.approx(target.mean(), abs=0.05)


def test_selection_bias_on_a_given_score():
    x = np.random.default_rng(0).normal(size=(500, 2)) * [1, 100]
    data = datasets.impose_selection_bias(None, x, x[:, 0], score=x[:, 0], strength=10)
    assert np.mean(data.y_source > 0) > 0.9
    with pytest.raises(ValueError, match="score is the same"):
        datasets.impose_selection_bias(None, x, x[:, 0], score=np.ones(500))
