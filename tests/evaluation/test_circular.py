import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import jaxtl
from tests.helpers import classification, regression


def test_it_prefers_the_alignment_that_helps():
    x, y, _ = classification(2)
    target = 0.3 * np.random.default_rng(1).normal(size=x.shape) + 4

    def method(align):
        def fit_predict(x, y, other, new):
            moved = jaxtl.fit_coral(x, other).transform_source(x) if align else x
            return LogisticRegression().fit(moved, y).predict(new)

        return jaxtl.circular_risk(fit_predict, x, y, target, num_classes=2).item()

    assert method(True) < 0.7 * method(False)


def test_each_row_is_scored_once_by_a_model_that_never_saw_its_group():
    x, y, _ = regression(n=31)
    x[:, 0], calls = np.arange(31) // 2, []

    def fit_predict(x, y, other, new):
        calls.append((other, new))
        return new[:, 1]

    risk = jaxtl.circular_risk(fit_predict, x, y, x + 100, groups=x[:, 0])
    assert risk.item() == pytest.approx(np.mean((x[:, 1] - y) ** 2), rel=1e-5)
    assert len(calls) == 6 and all(not {*a[:, 0]} & {*b[:, 0]} for a, b in calls[1::2])


@pytest.mark.slow
def test_it_is_the_same_in_a_sweep():
    x, y, _ = regression(n=50)

    def risk(x, *, ridge):
        def fit_predict(x, y, _, new):
            return jaxtl.fit_iwls(x, y, ridge=ridge).predict(new)

        return jaxtl.circular_risk(
            fit_predict, x, y, x[:40] + 1, num_folds=2, key=jax.random.key(1)
        )

    swept = jaxtl.sweep(risk, {"ridge": [0.1, 1.0]})(x).value
    np.testing.assert_allclose(swept, [risk(x, ridge=r) for r in (0.1, 1.0)], rtol=1e-3)


def test_bad_predictions():
    x, y, _ = regression()
    for output, message in (
        (y[:3], "one for each row of x_new"),
        (y * np.nan, "fit_predict has nan"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxtl.circular_risk(lambda *_, output=output: output, x, y, x)
