"""Rows across devices. JAX fixes its devices at start, so each test runs this file anew."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxtl
from benchmarks.work import relative_error
from tests.helpers import on_four_devices, start_four_devices

N = 28_000  # Enough for blocks, and for the logistic ratio's subsample.
CALLS = {
    "losses": lambda x, y, z, w, mask: (
        jaxtl.weighted_risk(y**2, weights=jaxtl.flattened_weights(w, tau=0.5), mask=mask)
        + jaxtl.weighted_nll(x, y > 0, likelihood="categorical", weights=w)
        + jaxtl.multitask_risk(w, y > 0, num_tasks=2)
    ),
    "iwls": lambda x, y, z, w, mask: jaxtl.fit_iwls(x, y, weights=w, mask=mask).predict(z),
    "collinear": lambda x, y, z, w, mask: jaxtl.fit_iwls(x @ np.ones((3, 2), "f"), y).coef,
    "logistic": lambda x, y, z, w, mask: jaxtl.fit_logistic(
        x, y > 0, num_classes=2, weights=w
    ).predict_proba(z),
    "ratio": lambda x, y, z, w, mask: jaxtl.fit_logistic_ratio(x, z, mask=mask).weights,
    "kmm": lambda x, y, z, w, mask: jaxtl.fit_kmm(x, z, rank=32, mask=mask, ridge=9.0).weights,
}


@pytest.mark.slow
@pytest.mark.parametrize("num_processes", [1, pytest.param(2, marks=pytest.mark.study)])
def test_sharded_rows_give_the_result_of_one_device(num_processes):
    on_four_devices("tests.inputs.test_sharded", num_processes)


def placed(array, mesh):
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def assert_close(found, expected, name):
    for shard in found.addressable_shards:
        assert relative_error(shard.data, np.asarray(expected)[shard.index]) < 1e-3, name


def assert_rows_stay(program, name):
    """No transfer may be as large as one device's share of a column."""
    transfers = r"= (.*) (all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\("
    found = re.findall(transfers, program.compile().as_text())
    assert found, name
    for shapes, kind in found:
        sides = [int(side) for side in re.findall(r"[\[,](\d+)(?=[\d,]*\])", shapes)]
        assert kind != "all-gather" and max(sides, default=0) < N // 4, (name, kind, shapes)


def main(alone):
    rng, mesh = np.random.default_rng(0), jax.make_mesh((4,), ("rows",))
    x, z = rng.standard_normal((2, N, 3), np.float32)
    y, w = x[:, 0] + rng.standard_normal(N, np.float32), rng.random(N, np.float32)
    data = x, y, z + 0.3, w, rng.random(N) < 0.9
    sharded = [placed(array, mesh) for array in data]
    for name, call in CALLS.items():
        expected = call(*data)
        assert_close(call(*sharded), expected, name)
        if alone:
            assert_close(jax.jit(call)(*sharded), expected, name)
            assert_rows_stay(jax.jit(call).lower(*sharded), name)

    def slope(w, x, y):
        return jaxtl.fit_logistic(x, y > 0, num_classes=2, weights=w).coef[0, 1]

    if alone:
        with jax.set_mesh(mesh):
            gradient = jax.jit(jax.grad(slope))(sharded[3], *sharded[:2])
        assert_close(gradient, jax.grad(slope)(w, x, y), "gradient")
    with pytest.raises(TypeError, match="x_source is sharded across devices"):
        (jax.jit(jaxtl.fit_ratio) if alone else jaxtl.fit_ratio)(sharded[0], sharded[2])
    with pytest.raises(ValueError, match="y has NaN"):
        jaxtl.fit_iwls(sharded[0], placed(np.where(y > 3, np.nan, y), mesh))


if __name__ == "__main__":
    main(alone=start_four_devices())
    print(jax.device_count(), "devices agree")
