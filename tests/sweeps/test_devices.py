"""Sweeps over several devices. JAX fixes its devices at start, so each test runs this file anew."""

import functools
import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtl
from tests.helpers import on_four_devices, start_four_devices

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("num_processes", [1, 2])
def test_each_process_gets_the_whole_result(num_processes):
    on_four_devices("tests.sweeps.test_devices", num_processes)


def trial(x, y, *, ridge, fold):
    return jaxtl.fit_logistic(x, y, num_classes=2, ridge=ridge, mask=fold)


def draw(x, *, key, scale):
    return {"draw": scale * x.sum() + jax.random.normal(key), "key": key}


def check_fits():
    """Seven values do not divide among four devices."""
    x = np.random.default_rng(0).normal(size=(60, 3))
    y, folds = x[:, 0] > x[:, 1] ** 2, jaxtl.kfold_masks(None, 60, num_folds=3)
    grid = {"ridge": np.logspace(-3, 0, 7), "fold": folds}
    ours, alone = (jaxtl.sweep(trial, grid, devices=d)(x, y) for d in (jax.devices(), None))
    if jax.process_index() == 0:  # This would hang if the result still needed the other process.
        assert ours.best(lambda model: model.coef[..., 0, 1], maximize=True)[0]["ridge"] < 2e-3
    np.testing.assert_allclose(ours.value.logits(x), alone.value.logits(x), atol=1e-4)


def check_layouts():
    x = jax.device_put(np.ones(3, np.float32), jax.local_devices()[-1])
    for size, chunk in ((1, None), (4, None), (13, {"key": 3, "scale": 1})):
        grid = {"key": jax.random.split(jax.random.key(0), size), "scale": [1.0, 2.0]}
        ours = jaxtl.sweep(draw, grid, chunk=chunk, devices=jax.devices())(x)
        alone = jaxtl.sweep(draw, grid)(x)
        np.testing.assert_allclose(ours.value["draw"], alone.value["draw"], rtol=1e-6)
        assert len(ours.to_records()) == 2 * size


def check_transformations():
    scales = np.arange(6.0)
    run = jaxtl.sweep(lambda x, *, a: a * x @ x, {"a": scales}, devices=jax.devices())
    for gradient in (grad := jax.grad(lambda x: run(x).value.sum()), jax.jit(grad)):
        np.testing.assert_allclose(gradient(jnp.ones(2)), 2 * scales.sum())

    def working_memory(devices):
        run = jaxtl.sweep(lambda x, *, a: jnp.sort(a * x)[9], {"a": np.ones(8)}, devices=devices)
        return jax.jit(run).lower(np.ones(10_000)).compile().memory_analysis().temp_size_in_bytes

    assert working_memory(jax.devices()) < working_memory(None) / 3


def check_resuming_on_other_devices():
    grid = {"key": jax.random.split(jax.random.key(0), 13), "scale": [1.0, 2.0]}
    for first, second in ((None, jax.devices()), (jax.devices()[:3], jax.devices()[:2])):
        with tempfile.TemporaryDirectory() as folder:
            run = functools.partial(jaxtl.sweep, draw, grid, checkpoint=folder)
            before, files = run(devices=first)(np.ones(3)), set(os.listdir(folder))
            after = run(devices=second)(np.ones(3))
            np.testing.assert_array_equal(after.value["draw"], before.value["draw"])
            assert set(os.listdir(folder)) == files


if __name__ == "__main__":
    if start_four_devices():
        check_transformations()
        check_resuming_on_other_devices()
    check_fits()
    check_layouts()
    print(jax.device_count(), "devices agree")
