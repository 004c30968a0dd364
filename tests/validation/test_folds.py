import jax
import numpy as np
import pytest

import jaxtl


@pytest.mark.parametrize(("n", "k"), [(2, 2), (7, 7), (11, 10), (103, 5)])
def test_folds_partition_the_rows_evenly(n, k):
    held_out = ~np.asarray(jaxtl.kfold_masks(jax.random.key(n), n, num_folds=k))
    assert held_out.shape == (k, n)
    assert (held_out.sum(axis=0) == 1).all()
    assert np.ptp(held_out.sum(axis=1)) <= 1


def test_the_key_decides_the_folds():
    keys = jax.random.key(0), jax.random.PRNGKey(0), None, jax.random.key(1)
    first, legacy, default, other = (jaxtl.kfold_masks(key, 103, num_folds=5) for key in keys)
    np.testing.assert_equal([np.asarray(legacy), np.asarray(default)], [np.asarray(first)] * 2)
    assert (first != other).any()


def test_groups_of_any_type_stay_whole():
    days = np.random.default_rng(0).choice(list("abcdefghij"), 100)
    masks = np.asarray(jaxtl.kfold_masks(None, 100, num_folds=5, groups=days))
    assert (masks.sum(axis=0) == 4).all()
    assert sorted(day for mask in masks for day in set(days[~mask])) == list("abcdefghij")
    assert [len(set(days[~mask])) for mask in masks] == [2] * 5
    with pytest.raises(ValueError, match="num_folds is 11 but there are 10 groups"):
        jaxtl.kfold_masks(None, 100, num_folds=11, groups=days)
    with pytest.raises(ValueError, match="groups has None at row 1; give every row a group"):
        jaxtl.kfold_masks(None, 3, num_folds=2, groups=["a", None, "b"])


@pytest.mark.parametrize("seed", range(5))
def test_ten_labels_among_many_rows_fill_every_fold(seed):
    rank = np.random.default_rng(seed).permutation(200)
    labeled, y = rank < 10, np.where(rank < 10, rank % 2, np.nan)
    masks = jaxtl.kfold_masks(jax.random.key(seed), 200, num_folds=5, stratify=y, mask=labeled)
    assert [sorted(y[~mask]) for mask in np.asarray(masks)] == [[0, 1]] * 5
