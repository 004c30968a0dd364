"""Size classes change no result, and make a new number of rows free."""

import jax
import numpy as np
import pytest

import jaxtl
from benchmarks.work import relative_error
from jaxtl._src.inputs import padding
from jaxtl._src.running import programs
from tests import catalog
from tests.helpers import compilations, regression

NAMES = [name for name in catalog.CALLS if name not in catalog.NO_ROWS]


def output(name, seed, n, m):
    data = catalog.data(seed, n=n, m=m)
    data["x"] += np.random.default_rng(seed).random(data["x"].shape)  # No tied neighbours.
    data["adjacency"] = np.roll(np.eye(n), 1, axis=0) + np.roll(np.eye(n), 5, axis=0) * data["w"]
    return np.asarray(catalog.output(catalog.call(name, data), data["z"]), float)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_new_number_of_rows_compiles_nothing(name):
    output(name, 0, 61, 47)
    with compilations() as compiled:
        output(name, 1, 58, 50)
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_padding_changes_no_result(name, monkeypatch):
    padded = [output(name, seed, 43, 35) for seed in range(3)]
    monkeypatch.setattr(padding, "is_direct", lambda: False)
    for seed, expected in enumerate(padded):
        assert relative_error(output(name, seed, 43, 35), expected) < 1e-3


def test_large_classes_waste_little():
    counts = np.random.default_rng(0).integers(8193, 10**8, 1000)
    assert all(1 <= padding.size_class(int(n)) / n <= 1.0625 for n in counts)
    assert len({padding.size_class(n) for n in range(300, 3001)}) == 3


def test_old_programs_are_dropped_and_the_users_are_not(monkeypatch):
    monkeypatch.setattr(programs, "_MOST_OPERATIONS", 1000)
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    own = jax.jit(lambda v: v + 1)
    own(1.0)
    for d in (1, 2, 3, 4, 1, 5):
        jaxtl.fit_iwls(*regression(d=d)[:2])
        assert sum(program.size for program in programs._programs.values()) <= 1000
    for d, expected in ((1, 0), (5, 0), (2, 1)):
        with compilations() as compiled:
            jaxtl.fit_iwls(*regression(d=d)[:2])
            own(2.0)
        assert len(compiled) == expected


def test_a_sweep_compiles_the_qr_fallback_only_when_it_is_needed():
    x, y, _ = regression()
    run = jaxtl.sweep(lambda x, *, ridge: jaxtl.fit_iwls(x, y, ridge=ridge), {"ridge": [0.0, 1.0]})
    assert run(x).value.info.num_steps.tolist() == [1, 1]
    x[:, 3] = x[:, 2]
    found = run(x).value
    assert found.info.num_steps.tolist() == [2, 1] and found.info.converged.all()
    np.testing.assert_allclose(found.coef[0], jaxtl.fit_iwls(x, y).coef, rtol=1e-4)
