"""Size classes change no result, and make a new number of rows free."""

import numpy as np
import pytest

from benchmarks.work import relative_error
from jaxtl._src.inputs import padding
from tests import catalog
from tests.helpers import compilations

NAMES = [name for name in catalog.CALLS if name not in catalog.NO_ROWS]


def output(name, seed, n, m):
    data = catalog.data(seed, n=n, m=m)
    data["x"] += np.random.default_rng(seed).random(data["x"].shape)  # No tied neighbours.
    data["adjacency"] = np.roll(np.eye(n), 1, axis=0) + np.roll(np.eye(n), 5, axis=0) * data["w"]
    return np.asarray(catalog.output(catalog.call(name, data), data["z"]), float)


every_function = pytest.mark.parametrize(
    "name", [pytest.param(v, marks=catalog.boundary_mark(v)) for v in NAMES]
)


@every_function
def test_a_new_number_of_rows_compiles_nothing(name):
    output(name, 0, 61, 47)
    with compilations() as compiled:
        output(name, 1, 58, 50)
    assert not compiled


@every_function
def test_padding_changes_no_result(name, monkeypatch):
    padded = [output(name, seed, 43, 35) for seed in range(3)]
    monkeypatch.setattr(padding, "is_direct", lambda: False)
    for seed, expected in enumerate(padded):
        assert relative_error(output(name, seed, 43, 35), expected) < 1e-3


def test_large_classes_waste_little():
    counts = np.random.default_rng(0).integers(8193, 10**8, 1000)
    assert all(1 <= padding.size_class(int(n)) / n <= 1.0625 for n in counts)
    assert len({padding.size_class(n) for n in range(300, 3001)}) == 3
