import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

import jaxtl


def test_rows_stay_together_and_are_drawn_evenly():
    ids = np.arange(7)
    data = {"id": ids.tolist(), "rest": (pd.DataFrame({"a": ids / 2, "b": -ids}), ids > 2, None)}
    batch = jaxtl.sample_batch(jax.random.key(0), data, batch_size=7000)
    table, flags, nothing = batch["rest"]
    assert batch["id"].dtype.kind == "i" and nothing is None
    drawn = np.asarray(batch["id"])
    np.testing.assert_array_equal(table, np.c_[drawn / 2, -drawn])
    np.testing.assert_array_equal(flags, drawn > 2)
    assert chisquare(np.bincount(drawn, minlength=7)).pvalue > 1e-3


@pytest.mark.parametrize("data", [(np.ones(3), np.ones(4)), np.ones((0, 2)), 1.0, {}])
def test_leaves_must_share_their_rows(data):
    with pytest.raises(ValueError, match="data has shapes"):
        jaxtl.sample_batch(None, data, batch_size=2)
