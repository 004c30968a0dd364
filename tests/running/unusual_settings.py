"""Calls under settings that the runner leaves to ``jax.jit``, on four CPU devices."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxtl
from tests.helpers import regression, start_four_devices

X, Y, W = (np.float32(v) for v in regression(n=64, d=2))
DESIGN = np.c_[X, np.ones(64)]
FITTED = DESIGN @ np.linalg.lstsq(DESIGN, Y)[0]


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def fit_and_predict(x=X, y=Y):
    model = jaxtl.fit_iwls(x, y)
    close(model.predict(x), FITTED), close(model.predict(X), FITTED)
    close(jaxtl.fit_iwls(X, Y).predict(x), FITTED)


def train(x=X, y=Y, **options):
    def objective(w, key):
        return jnp.mean((x @ w[:2] + w[2] - y) ** 2)

    fit = jaxtl.train(objective, jnp.zeros(3), optimizer=optax.sgd(0.3), num_steps=60, **options)
    close(DESIGN @ np.asarray(fit.params), FITTED)


def sweep(x=X, y=Y, **options):
    def trial(x, y, *, ridge, name):
        return jaxtl.fit_iwls(x, y, ridge=ridge).predict(x) * W / W

    result = jaxtl.sweep(trial, {"ridge": [0.0, 1.0], "name": ["a", "b"]}, **options)(x, y)
    close(result.value[0, 1], FITTED)


def estimate(x=X, y=Y):
    fit = jaxtl.fit_covariate_shift(x, y, X[::-1], ridge=0.0)
    close(fit.predict(x), FITTED)


def on_a_mesh(count, kind):
    mesh = jax.make_mesh((count,), ("rows",), (kind,), devices=jax.devices()[-count:])
    rows = jax.device_put((X, Y), NamedSharding(mesh, PartitionSpec("rows")))
    for call in (fit_and_predict, train, sweep):
        call(*rows), call()
        with jax.set_mesh(mesh):
            call(), call(*rows)
    train(*rows, progress=True)
    with jax.set_mesh(mesh):
        if count > 1 and kind == AxisType.Explicit:  # The usual mesh, and the longest call.
            estimate()
        close(jaxtl.flattened_weights(W, tau=0.5), W**0.5)


def on_one_set_of_devices_and_then_another():
    for devices in (jax.devices()[:2], jax.devices()[2:], jax.devices()[1:2], None):
        sweep(devices=devices)


def with_references():
    def total(*, a):
        ref = jax.new_ref(jnp.zeros(()))
        ref[...] += jaxtl.weighted_risk(a * W)
        ref[...] += jaxtl.weighted_risk(a * W)
        return ref[...]

    close(jaxtl.sweep(total, {"a": [1]}, static="a")().value, 2 * W.mean())
    outer = jax.new_ref(jnp.float32(3))
    found = jaxtl.sweep(
        lambda *, a: jaxtl.weighted_risk(a * W) + outer[...],
        {
            "a": [1.0],
        },
    )()
    close(found.value, W.mean() + 3)
    fit = jaxtl.train(
        lambda w, _: (w - outer[...]) ** 2, 0.0, optimizer=optax.sgd(0.5), num_steps=2
    )
    close(fit.params, 3)


def with_debug_nans():
    with jax.debug_nans(True):
        fit_and_predict(), train(), sweep(), estimate(), train(progress=True)
        close(jaxtl.fit_iwls(X[:, [0, 1, 1]], Y).predict(X[:, [0, 1, 1]]), FITTED)
        assert jaxtl.fit_kmm(X, X + 0.3).info.converged


def with_another_generator():
    def draw():
        return jaxtl.datasets.make_gaussian_shift(jax.random.key(1), num_source=9).x_source

    def noise(*, seed):
        return jax.random.normal(jax.random.key(seed), (5,))

    draw(), jaxtl.sweep(noise, {"seed": [1]})()
    for setting in (jax.threefry_partitionable(False), jax.default_matmul_precision("bfloat16")):
        with setting:
            close(draw(), jax.jit(draw)())
            close(jaxtl.sweep(noise, {"seed": [1]})().value[0], noise(seed=1))


def after_the_main_thread():
    threading.main_thread().join()
    close(jaxtl.fit_iwls(X[:, :1], 2 * X[:, 0]).coef, 2)
    print("4 devices agree")


if __name__ == "__main__":
    start_four_devices()
    for count in (1, 4):
        for kind in (AxisType.Explicit, AxisType.Auto):
            on_a_mesh(count, kind)
    on_one_set_of_devices_and_then_another()
    with_references()
    with_debug_nans()
    with_another_generator()
    threading.Thread(target=after_the_main_thread).start()
