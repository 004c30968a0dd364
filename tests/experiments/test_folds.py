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
