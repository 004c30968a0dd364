import numpy as np
import pandas as pd
import pytest

import jaxtl
from tests.helpers import random_adjacency, tasks, with_junk_rows

X, Y, TASK, W = tasks()


def test_multitask_risk_sums_each_tasks_mean():
    expected = sum((W * Y)[m == TASK].mean() for m in np.unique(TASK))
    losses, task, weights, mask = with_junk_rows(Y, TASK, W)
    risk = jaxtl.multitask_risk(losses, task, num_tasks=6, weights=weights, mask=mask)
    assert risk == pytest.approx(expected, rel=1e-5)


def test_task_graph_penalty_sums_over_pairs_and_leaves():
    similarity, params = random_adjacency(6), {"w": X[:12].reshape(6, 2, 5), "b": [Y[:6]]}
    flat = np.column_stack([X[:12].reshape(6, -1), Y[:6]])
    expected = np.sum(similarity * ((flat[:, None] - flat) ** 2).sum(axis=2))
    for given in (similarity, jaxtl.Graph.from_adjacency(similarity)):
        assert jaxtl.task_graph_penalty(params, given) == pytest.approx(expected, rel=1e-5)


def test_agreement_is_a_mean_over_rows_of_a_sum_over_outputs():
    expected = ((X[:60] - X[60:]) ** 2).sum() / 60
    assert jaxtl.agreement_penalty(X[:60], X[60:]) == pytest.approx(expected, rel=1e-5)
    assert jaxtl.agreement_penalty(Y + 1e6, Y[:, None] + 1e6 + 0.01) == pytest.approx(
        1e-4, rel=1e-3
    )


@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize("mask", [None, X[:, 0] > 0])
def test_pooling_weights_mix_the_two_mean_losses(share, mask):
    keep = np.ones(120, bool) if mask is None else mask
    weights = jaxtl.pooling_weights(100, 20, source_share=share, source_weights=W[:100], mask=mask)
    expected = share * (W * Y)[:100][keep[:100]].mean() + (1 - share) * Y[100:][keep[100:]].mean()
    assert jaxtl.weighted_risk(Y, weights=weights, mask=mask) == pytest.approx(expected, rel=1e-5)


def test_easy_adapt_features_double_inner_products_within_a_task():
    z = np.asarray(jaxtl.easy_adapt_features(X, TASK, num_tasks=6))
    np.testing.assert_allclose(z @ z.T, X @ X.T * (1 + (TASK[:, None] == TASK)), atol=1e-4)
    expected = np.column_stack([Y, 0 * X, X])
    np.testing.assert_allclose(jaxtl.easy_adapt_features(X, 1, shared=Y), expected, rtol=1e-6)


def test_stack_tasks_keeps_precision_labels_and_empty_tasks():
    x, y, task = jaxtl.stack_tasks([([], []), (X[:3] + 1e9, TASK[:3]), (X[3:4] + 1e9, TASK[3:4])])
    np.testing.assert_array_equal(x, X[:4] + 1e9, strict=True)
    np.testing.assert_array_equal(y, TASK[:4], strict=True)
    assert task.tolist() == [1, 1, 1, 2]
    assert jaxtl.stack_tasks([(X, X[:, :2])] * 2)[1].shape == (240, 2)


def test_stacked_frames_keep_their_column_names():
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    x, y, task = jaxtl.stack_tasks([(frame, X[:, 0]), (frame[:5], X[:5, 0])])
    np.testing.assert_array_equal(x, np.concatenate([X, X[:5]])[:, :2])
    model = jaxtl.fit_multitask_shared(x, y, task, num_tasks=2, lam=0.1)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["b", "a"]], 0)
