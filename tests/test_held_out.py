"""A held-out figure is held out: on labels of pure noise, none beats the noise."""

import jax
import numpy as np
import pytest

import jaxtl
from jaxtl._src.tables.fitting.boosted_trees import boost

pytestmark = pytest.mark.slow
N, D, TRIALS = 250, 40, 8
FEW = np.arange(N) >= N - 60
HEAVY = np.where(FEW, 4.0, 1.0)
FOLDS = np.arange(N) % 5 != np.arange(5)[:, None]


def squared(predicted, y, weights=None):
    """The error, and that of the true mean."""
    return [np.average(v**2, weights=weights) for v in (np.ravel(predicted) - y, y)]


def kernel_model(x, y):
    fit = jaxtl.fit_kernel_model(x, y, weights=HEAVY, num_rounds=1, mixing=0.8)
    return squared(fit.held_out, y, FEW)


def ridges(x, y):
    return squared(jaxtl.fit_kernel_model(x, y, num_centers=0).held_out, y)


def calibration(x, y):
    ids = np.random.default_rng(int(1e6 * abs(y[0]))).integers(25, size=N)
    p = np.asarray(jaxtl.fit_kernel_model(x, ids, num_classes=25, num_centers=0).held_out)
    return -np.log(p[np.arange(N), ids]).mean(), np.log(25)


def early_stopping(x, y):
    return squared(
        boost(x, y[:, None], np.ones(N), (FOLDS, ~FOLDS), np.random.default_rng(0))[1], y
    )


def tuner(x, y):
    return jaxtl.fit_multitask_shared(x, y, np.arange(N) % 5, num_tasks=5).cv.value.min(), y @ y / N


def main_call(x, y):
    return np.nanmin(jaxtl.fit_covariate_shift(x, y, x, ratio=np.ones(N)).cv.value), y @ y / N


def stacking(x, y):
    return jaxtl.adapt(x, y, x).risk.source_value, y @ y / N


def target_labels(x, y, **options):
    fit = jaxtl.adapt(x[~FEW], y[~FEW], x[FEW], y_target=y[FEW], **options)
    return fit.risk.value, np.mean(y[FEW] ** 2)


def choice_of_sources(x, y):
    return target_labels(x, y, source_domains=np.arange(N - 60) % 6)


def conformal_scores(x, y):
    low, high = jaxtl.adapt(x[~FEW], y[~FEW], x[FEW], y_target=y[FEW]).predict_interval(x[:1])
    return (high - low)[0] / 2, np.quantile(abs(y[FEW]), 0.9)


def domain_classifier(x, y):
    return 1 - jaxtl.shift_test(x, x * (y > 0)[:, None], mask=y <= 0, target_weights=y > 0).auc, 0.5


@pytest.mark.parametrize(
    "figure",
    [
        *(kernel_model, ridges, calibration, early_stopping, tuner, main_call),
        *(stacking, target_labels, conformal_scores, domain_classifier),
        pytest.param(choice_of_sources, marks=pytest.mark.study),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")
def test_no_held_out_figure_beats_pure_noise(figure):
    rng = np.random.default_rng(0)
    draws = [(np.float64(rng.random((N, D)) < 0.3), rng.normal(size=N)) for _ in range(TRIALS)]
    shares = np.array([np.divide(*map(float, figure(x, y))) for x, y in draws])
    assert shares.mean() > 1 - 2.5 * shares.std(ddof=1) / TRIALS**0.5


def test_a_label_does_not_move_its_own_held_out_prediction():
    x, y = jax.random.normal(jax.random.key(0), (2, N, D))

    def first(y):
        return jaxtl.fit_kernel_model(x, y, ridge=0.01, num_rounds=2, num_centers=30).held_out[0]

    pulls = np.abs(jax.grad(first)(y[:, 0]))
    assert pulls[0] < 1e-3 * pulls.mean()
