"""This family's timed lines, and their rivals. Each line takes 1 for the usual size, or 10."""

import jax
import numpy as np
import optax

import jaxtl
from benchmarks.representations import mlp
from benchmarks.work import Work, gaussians


def coral(scale):
    source, _, target, _ = gaussians(n := 10_000 * scale, 200)
    return Work(
        f"{n:,} + {n:,} x 200",
        lambda: jaxtl.fit_coral(source, target).transform_source(source),
        np.asarray,
        lambda _: (4 * n * 200**2, 3 * source.nbytes),
    )


def training(scale):
    (x, y, *_), steps, adam = gaussians(2000, 64), 2000 * scale, optax.adam(1e-3)
    start = mlp.init(jax.random.key(0), (64, 64, 1))

    def objective(params, key):
        outputs = mlp.apply(params, x[:64].astype(params[0][0].dtype))
        return jaxtl.weighted_nll(outputs, y[:64], likelihood="gaussian")

    def run():
        params = jax.tree.map(lambda leaf: np.asarray(leaf, jax.numpy.result_type(float)), start)
        return jaxtl.train(objective, params, optimizer=adam, num_steps=steps, progress=False)

    cost = steps * 4 * 64**3, 0
    return Work(f"{steps:,} steps, 64 x 64 x 1", run, lambda fit: fit.losses, lambda _: cost)


LINES = coral, training
