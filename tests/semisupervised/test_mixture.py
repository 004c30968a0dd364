import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.datasets import load_iris

import jaxtl
from benchmarks.cases import draw_labels
from benchmarks.few_labels import accuracy as few_labels

X, Y = few_labels.standardized(load_iris)
LABELED = draw_labels(Y, 3, seed=0)


def fit(x=X, y=Y, labeled=LABELED, **settings):
    return jaxtl.fit_gaussian_mixture(x, y, labeled, num_classes=3, **settings)


def log_joint(model):
    parts = (np.asarray(v, float) for v in (model.priors, model.means, model.covariances))
    return np.transpose(
        [np.log(p) + multivariate_normal(m, c).logpdf(X) for p, m, c in zip(*parts, strict=True)]
    )


def objective(model):
    joint, covariances = log_joint(model), np.asarray(model.covariances, float)
    likelihood = joint[np.arange(150), Y][LABELED].sum() + logsumexp(joint[~LABELED], axis=1).sum()
    traces = np.linalg.trace(np.linalg.inv(covariances))
    return likelihood - np.sum(traces - 4 + np.linalg.slogdet(covariances)[1]) / 2


@pytest.mark.parametrize(("weight", "shrinkage"), [(0, 1), (0.3, 0.2), (1, 1)])
def test_the_result_is_a_fixed_point_of_em(weight, shrinkage):
    model = fit(y=np.where(LABELED, Y, np.nan), unlabeled_weight=weight, shrinkage=shrinkage)
    posterior, weights = softmax(log_joint(model), axis=1), np.where(LABELED, 1, weight)
    np.testing.assert_allclose(model.predict_proba(X), posterior, atol=1e-4)
    prior = shrinkage * np.diag(np.diag(np.cov(X.T, aweights=weights, ddof=0)))
    for c, w in enumerate(np.where(LABELED, np.eye(3)[Y].T, posterior.T) * weights):
        scatter = w.sum() * np.cov(X.T, aweights=w, ddof=0)
        assert model.priors[c] == pytest.approx(w.sum() / weights.sum(), abs=1e-3)
        np.testing.assert_allclose(model.means[c], w @ X / w.sum(), atol=1e-3)
        expected = (scatter + prior) / (w.sum() + shrinkage)
        np.testing.assert_allclose(model.covariances[c], expected, atol=1e-3)


def test_the_objective_never_falls():
    with pytest.warns(jaxtl.ConvergenceWarning):
        models = [fit(max_steps=steps) for steps in (1, 2, 4)]
    models.append(fit())
    values = [objective(model) for model in models]
    assert (np.diff(values) > 0).all()
    np.testing.assert_allclose([model.objective for model in models], values, rtol=1e-4)


def test_units_offsets_and_constant_columns_do_not_matter():
    x = np.column_stack([X * [1e-3, 1e4, 1, 1] + 1e6, np.full(150, 7.0)])
    np.testing.assert_allclose(fit(x).predict_proba(x), fit().predict_proba(X), atol=1e-3)


def test_a_class_with_one_label_and_a_class_with_none():
    model = fit(labeled=np.isin(np.arange(150), [50, 100]))
    assert model.info.converged and model.predict_proba(X)[:, 0].max() < 1e-9
    assert np.isfinite(jax.nn.log_softmax(model.logits(X))).all()


def test_unlabelled_rows_help_two_gaussians():
    x, y = few_labels.two_gaussians()
    methods = few_labels.methods(x, y)
    ours, plain = (
        few_labels.accuracy(methods[m], y, 3) for m in ("mixture", "mixture, labels only")
    )
    assert ours >= 0.89 and ours >= plain + 0.02
