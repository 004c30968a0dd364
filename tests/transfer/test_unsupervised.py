"""Labels for a target whose features and class shares have both moved."""

import jax
import numpy as np
import pytest

import jaxtl
from benchmarks.representations import embeddings, unsupervised
from benchmarks.work import relative_error
from tests.helpers import needs_data

C, D, N = 4, 12, 240
MEANS = 1.1 * np.random.default_rng(0).normal(size=(C, D))


def draw(seed, shares=(1, 1, 1, 1), offset=0.0, n=N):
    rng = np.random.default_rng(seed)
    y = rng.choice(C, n, p=np.divide(shares, sum(shares)))
    return MEANS[y] + rng.normal(size=(n, D)) + offset * (MEANS[1] - MEANS[0]), y


X, Y = draw(1)


def fit(z, x=X, y=Y, **settings):
    return jaxtl.fit_unsupervised_transfer(x, y, z, num_classes=C, **settings)


def test_it_undoes_an_offset_finds_the_shares_and_predicts_new_rows():
    (z, truth), (new, answers) = (
        draw(seed, (3, 3, 1, 1), 0.45, n) for seed, n in ((2, 200), (3, N))
    )
    found, plain = fit(z), embeddings.plain_head(X, Y)
    assert np.mean(found.labels == truth) > plain.score(z, truth) + 0.03
    assert np.mean(found.predict(new) == answers) > plain.score(new, answers) + 0.03
    shares = np.bincount(truth) / len(z)
    assert np.abs(found.prior - shares).sum() < np.abs(found.candidates[0]["prior"] - shares).sum()
    np.testing.assert_array_equal(found.labels, found.scores.argmax(axis=1))
    np.testing.assert_allclose(found.scores.sum(axis=1), 1, atol=1e-4)


def test_the_first_candidate_is_the_logistic_head_and_the_settings_pass_back():
    found = fit(z := draw(2, offset=0.3)[0])
    plain = jaxtl.fit_logistic(X, Y, num_classes=C, ridge=found.settings["ridge"]).predict(z)
    assert found.candidates[0]["agreement"] == pytest.approx(np.mean(plain == found.labels))
    assert relative_error(fit(z, **found.settings).scores, found.scores) < 1e-5
    assert relative_error(fit(1e3 * z + 1e6, 1e3 * X + 1e6).scores, found.scores) < 2e-2


@pytest.mark.parametrize("shares", [(1, 1, 1, 1), (1, 1, 1, 0), (8, 1, 1, 1), (1, 0, 0, 0)])
def test_it_is_safe_where_only_the_shares_move(shares):
    for seed in range(2, 6):
        z, truth = draw(seed, shares)
        assert np.mean(fit(z).labels == truth) > embeddings.plain_head(X, Y).score(z, truth) - 0.025


def test_a_target_equal_to_the_source_a_class_of_one_row_and_masked_rows():
    assert np.mean(fit(X).labels == Y) >= embeddings.plain_head(X, Y).score(*draw(2, n=5000)) - 0.01
    mask = (Y != 3) | (np.arange(N) == np.argmax(Y == 3))
    found = fit(X, np.where(mask[:, None], X, np.nan), mask=mask)
    assert np.mean((found.labels == Y)[Y != 3]) > 0.9
    assert relative_error(found.scores, fit(X, X[mask], Y[mask]).scores) < 1e-3


def test_a_few_target_rows():
    new, answers = draw(3)
    for count in (1, 5):
        found = fit(new[:count])
        assert found.labels.shape == (count,) and np.mean(found.predict(new) == answers) > 0.85


@pytest.mark.slow
def test_more_columns_than_rows_in_a_sweep():
    wide = np.linalg.qr(np.random.default_rng(0).normal(size=(500, D)))[0].T
    z, _ = draw(2, offset=0.3)
    run = jaxtl.sweep(
        lambda z, x, *, key: fit(z, x, key=key), {"key": jax.random.split(jax.random.key(0))}
    )
    found = run(z @ wide, X @ wide).value
    assert (
        found.predict(z @ wide).shape == (2, N) and np.mean(found.labels[0] == fit(z).labels) > 0.98
    )


def test_too_many_rows_are_refused_at_once():
    with pytest.raises(ValueError, match=r"x_target has .* pairs of rows to compare"):
        jaxtl.fit_unsupervised_transfer([0.0, 1.0], [0, 1], np.zeros(600_000), num_classes=2)


@needs_data
@pytest.mark.study
@pytest.mark.parametrize(("thinned", "goal"), [(False, 4.5), (True, 3)])
def test_the_gains_on_embeddings(thinned, goal):
    gains = [
        unsupervised.gains(unsupervised.ours, embeddings.pairs(v, thinned))[0]
        for v in embeddings.SETS
    ]
    assert np.mean(gains) > goal and min(gains) > -2.5
