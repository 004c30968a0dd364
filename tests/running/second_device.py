"""Run by test_devices.py in a process with two CPU devices. The second plays the accelerator."""

import contextlib
import inspect
import sys
import traceback
import warnings

import jax
import numpy as np
import pytest

import jaxtl
from benchmarks.work import relative_error
from tests import catalog

SECOND = jax.devices()[-1]
# They lay out a graph, or call the user's own function, on the host.
READ_ROWS = "graph", "circular_risk", "log_probs", "fit_label_shift", "estimate_error_rate"
# Their entries in the catalog compute with their arguments first.
NOT_DIRECT = {
    "weighted_nll",
    "fit_label_shift",
    "estimate_error_rate",
    "l2_penalty",
    "minimize",
    "sweep",
}


@contextlib.contextmanager
def reads():
    """Collects each array that leaves the second device, and whether ``device_get`` asked for it.

    A CPU's transfer guard ignores such reads. Before Python 3.12, NumPy's cannot be seen either.
    """
    found, kind = [], type(jax.device_put(0))

    def watched(read):
        def call(array, *args):
            if array.devices() == {SECOND}:
                explicit = any("device_get" in frame.name for frame in traceback.extract_stack())
                found.append((array.size * (array.dtype.kind == "f"), explicit))
            return read(array, *args)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "_value", property(watched(kind._value.fget)))
        if hasattr(kind, "__buffer__"):
            patch.setattr(kind, "__buffer__", watched(kind.__buffer__))
        yield found


def fit_and_predict(name, data):
    data = data | {"ratio": data["w"]}
    guard = "allow" if name in NOT_DIRECT else "disallow"
    with jax.transfer_guard(guard):
        result = catalog.call(name, data, **{"minimize": {"ridge": 1.0}}.get(name, {}))
        for method in ("predict", "transform_source", "transform", "ratio"):
            if len(inspect.signature(getattr(result, method, divmod)).parameters) == 1:
                return result, getattr(result, method)(data["z"])
    return result, None


def check(name):
    host = catalog.data(n=60)
    host["params"] = host["x"][:3]
    expected, _ = fit_and_predict(name, host)
    with reads() as found:
        result, predicted = fit_and_predict(name, jax.device_put(host, SECOND))
    assert all(leaf.devices() == {SECOND} for leaf in jax.tree.leaves((result, predicted))), name
    assert name in NOT_DIRECT or all(explicit for _, explicit in found), name
    if not any(word in (name, *catalog.arguments(name)) or word in name for word in READ_ROWS):
        assert max((size for size, _ in found), default=0) < catalog.M, name
    outputs = (catalog.output(v, host["z"]) for v in (result, expected))
    assert relative_error(*outputs) < 1e-3, name


def check_errors_name_the_cell():
    x = np.ones((9, 3), np.float32)
    x[4, 2] = np.nan
    with pytest.raises(ValueError, match="x has nan at row 4, column 2"):
        jaxtl.fit_iwls(jax.device_put(x, SECOND), np.ones(9))
    with pytest.raises(ValueError, match="weights has -1 at row 0"):
        jaxtl.fit_iwls(x[:, :2], np.ones(9), weights=jax.device_put(-np.ones(9), SECOND))


def check_a_sweep_follows_its_data():
    def fit(x, y, *, ridge):
        return jaxtl.fit_iwls(x, y, ridge=ridge).coef * np.arange(4, dtype=np.float32)

    data = catalog.data()
    run = jaxtl.sweep(fit, {"ridge": np.logspace(-2, 2, 6)}, chunk={"ridge": 2})
    x, y = jax.device_put((data["x"], data["y"]), SECOND)
    with jax.transfer_guard_device_to_device("disallow"):
        found = run(x, y).value
    assert found.devices() == {SECOND}
    np.testing.assert_allclose(found, run(data["x"], data["y"]).value, rtol=1e-5)


if __name__ == "__main__":
    assert jax.device_count() == 2
    warnings.simplefilter("error", UserWarning)
    check_errors_name_the_cell()
    check_a_sweep_follows_its_data()
    for case in sys.argv[1:]:
        check(case)
