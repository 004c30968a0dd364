"""Each library's tables and columns."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxtl
from tests.helpers import regression

X, Y, _ = regression(n=20, d=2)
every_library = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])


@every_library
def test_stacking_and_sweeping_keep_the_names(table):
    rows, swapped = table({"a": X[:, 0], "b": X[:, 1]}), table({"b": X[:, 1], "a": X[:, 0]})
    model = jaxtl.fit_iwls(*jaxtl.stack_tasks([(rows, Y), (rows, Y)])[:2])
    np.testing.assert_allclose(model.predict(rows), jaxtl.fit_iwls(X, Y).predict(X), atol=1e-5)
    run = jaxtl.sweep(lambda a, b, *, s: s * (a - b).sum(), {"s": [1.0]})
    for call in (lambda: model.predict(swapped), lambda: run(rows, swapped)):
        with pytest.raises(ValueError, match=r"has columns \['b', 'a'\]"):
            call()


@every_library
def test_labels_with_a_gap(table):
    column = table({"y": ["dog", None, "cat"]})["y"]
    ids, classes = jaxtl.encode_labels(column, labeled=[True, False, True])
    assert ids.tolist() == [1, -1, 0] and classes.tolist() == ["cat", "dog"]
    with pytest.raises(ValueError, match="at row 1"):
        jaxtl.encode_labels(column)


def test_a_lazy_table_is_refused():
    with pytest.raises(TypeError, match="x is a lazy table"):
        jaxtl.fit_iwls(pl.LazyFrame({"a": Y}), Y)
