import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from jaxtl._src.tables.fitting import boosted_trees

N = 2000
FOLDS = np.arange(N) % 5 != np.arange(5)[:, None]
X, NEW, NOISE = np.random.default_rng(0).normal(size=(3, N, 5))


def steps(x):
    return np.sign(x[:, 0] * x[:, 1]) + (x[:, 2] > 1)


Y = steps(X)[:, None] + 0.3 * NOISE[:, :1]


def boost(x=X, y=Y, weights=1.0):
    return boosted_trees.boost(
        x, y, weights * np.ones(N), (FOLDS, ~FOLDS), np.random.default_rng(0)
    )


@pytest.fixture(scope="module")
def fit():
    return boost()


def test_as_good_as_scikit_learns_trees(fit):
    peer = HistGradientBoostingRegressor().fit(X, Y[:, 0])
    ours, theirs = (np.mean((m.predict(NEW).ravel() - steps(NEW)) ** 2) for m in (fit[0], peer))
    assert ours < 1.1 * theirs


def test_held_out_rows_are_walked_down_their_own_folds_trees(monkeypatch):
    monkeypatch.setattr(boosted_trees, "_MOST_STAGES", 1)  # Each fold chooses its own number.
    model, held_out = boost()
    cuts = np.pad(model.cuts, ((0, 0), (1, 0)), constant_values=-np.inf)
    for row in range(10):
        total = model.level.copy()
        for tree in np.ndindex(model.leaves.shape[:2]):
            at = (*tree, row % 5)
            yes = X[row, model.columns[at]] > cuts[model.columns[at], model.limits[at]]
            total += model.leaves[at][yes @ 2 ** np.arange(len(yes))]
        np.testing.assert_allclose(held_out[row], total, atol=1e-5)


def test_held_out_predictions_know_nothing_of_noise():
    assert abs(np.corrcoef(boost(y=NOISE[:, :1])[1][:, 0], NOISE[:, 0])[0, 1]) < 3 / np.sqrt(N)


def test_units_offsets_and_the_weights_scale_do_not_matter(fit):
    model, _ = boost(1e9 + 10 * X, weights=2.0**-100)
    np.testing.assert_array_equal(model.predict(1e9 + 10 * NEW), fit[0].predict(NEW))


def test_weights_say_whose_labels_count():
    odd = np.arange(N) % 2 == 1
    for light, expected in ((0, 1), (1 / 3, 0.5)):
        held_out = boost(
            y=np.where(odd, 1.0, -1.0)[:, None] * np.sign(X[:, :1]), weights=np.where(odd, 1, light)
        )[1]
        assert np.mean(held_out * np.sign(X[:, :1])) == pytest.approx(expected, abs=0.1)


def test_a_constant_table_gives_the_mean():
    np.testing.assert_allclose(boost(0 * X)[0].predict(NEW), Y.mean(), atol=0.01)


def test_classes_of_which_one_is_absent():
    ids, truth = ((v[:, :3] > 0) @ [1, 2, 3] for v in (X + 0.2 * NOISE, NEW))
    p = boost(y=np.eye(8)[ids])[0].predict(NEW)
    theirs = np.mean(HistGradientBoostingClassifier(max_iter=30).fit(X, ids).predict(NEW) != truth)
    assert np.mean(p.argmax(axis=1) != truth) < 1.1 * theirs and p[:, 7].max() < 0.01
    np.testing.assert_allclose(p.sum(axis=1), 1)
