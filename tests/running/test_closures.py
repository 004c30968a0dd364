"""A NumPy array that a user's function closes over is read anew at every call."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl
from tests.helpers import domains

X, Z = domains(20, 20, 3, shift=0.5)


def swept(scale):
    return jaxtl.sweep(lambda *, s: (s * scale).sum(), {"s": [1.0, 2.0]})().value


def trained(scale):
    def loss(params, key):
        return jnp.mean((params - scale) ** 2)

    return jaxtl.train(loss, jnp.zeros(()), optimizer=optax.sgd(0.5), num_steps=2).params


def matched(scale):
    def kernel(a, b):
        return jnp.exp(-((a[:, None] - b[None]) ** 2) @ scale)

    return jaxtl.fit_kde_ratio(X, Z, kernel=kernel).weights


@pytest.mark.parametrize("run", [swept, trained, matched])
def test_an_edit_in_place_and_float64_both_reach_it(run):
    scale = np.array([0.5, 0.6, 0.7])
    for _ in range(3):
        scale += 0.3
        np.testing.assert_allclose(run(scale), run(scale.copy()), rtol=1e-6)
    with jax.enable_x64():
        assert jax.jit(lambda s: s * scale)(1.0).dtype == np.float64


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("how", ["directly", "in a jit", "in a loop", "by a sweep that failed"])
def test_no_old_value_outlives_the_call(shape, how):
    scale = np.ones(shape)

    def total(*, s):
        if how == "in a jit":
            return jax.jit(lambda s: (s * scale).sum())(s)
        if how == "in a loop":
            return jax.lax.map(jax.jit(lambda s: (s * scale).sum()), s[None])[0]
        return jaxtl.weighted_risk((s * scale).reshape(-1)) * scale.size

    for _ in range(3):
        if how == "by a sweep that failed":
            with pytest.raises(ZeroDivisionError) as failure:
                jaxtl.sweep(lambda *, s: total(s=s) + 1 / 0, {"s": [1.0]})()
        scale += 1
        assert jnp.sum(scale) == scale.sum() == jaxtl.sweep(total, {"s": [1.0]})().value[0]
        fit = jaxtl.train(lambda w, _: total(s=w), 0.0, optimizer=optax.sgd(1.0), num_steps=1)
        assert fit.params == -scale.sum()
    assert how != "by a sweep that failed" or failure.tb


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_table_is_uploaded_once_and_freed(dtype, monkeypatch):
    uploads, put = [], jax.device_put

    def counted(tree, *args, **kwargs):
        uploads.extend(v.size for v in jax.tree.leaves(tree) if isinstance(v, np.ndarray))
        return put(tree, *args, **kwargs)

    def run():
        table = np.ones((2**17, 8), dtype)
        loss = jax.jit(lambda w: jnp.mean((table @ w - 1) ** 2))
        grid = {"k": range(20), "a": [0.0, 1.0]}
        found = jaxtl.sweep(
            lambda *, k, a: loss(jnp.full(8, a)) + jnp.sum(a * table), grid, static="k"
        )()
        assert (found.value[:, 1] == 49 + table.size).all() and uploads.count(table.size) == 1
        options = {"optimizer": optax.sgd(0.01), "num_steps": 20, "progress": True}
        jaxtl.train(lambda w, _: loss(w), jnp.zeros(8), **options)
        assert uploads.count(table.size) == 2

    monkeypatch.setattr(jax, "device_put", counted)
    tracemalloc.start()
    run()
    gc.collect()
    held = [v for v in tracemalloc.take_snapshot().traces if v.size >= 2**22]
    tracemalloc.stop()
    assert not held and all(v.size < 2**20 for v in jax.live_arrays())
