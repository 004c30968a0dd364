"""This family's timed lines, and their rivals. Each line takes 1 for the usual size, or 10."""

import jax
import numpy as np
import optax

import jaxtl
from benchmarks.representations import mlp
from benchmarks.work import Rival, Work, gaussians


def coral(scale):
    source, _, target, _ = gaussians(n := 10_000 * scale, 200)
    return Work(
        f"{n:,} + {n:,} x 200",
        lambda: jaxtl.fit_coral(source, target).transform_source(source),
        np.asarray,
        lambda _: (4 * n * 200**2, 3 * source.nbytes),
    )


def transport(scale):
    source, _, target, _ = gaussians(n := 2000 * scale, 10)
    target *= np.linspace(0.5, 2, 10, dtype=np.float32)

    def run():
        fit = jaxtl.fit_transport(source, target, epsilon=0.03, tol=1e-4)  # As near as POT gets.
        return fit, fit.transform_source(source)

    return Work(
        f"{n:,} + {n:,} x 10",
        run,
        lambda found: found[1],
        lambda found: (0, 8 * n * n * int(found[0].info.num_steps)),
        {"POT": lambda: pot_sinkhorn(source, target)} if scale == 1 else {},
        tight=lambda: (
            None,
            jaxtl.fit_transport(source, target, epsilon=0.03).transform_source(source),
        ),
    )


def pot_sinkhorn(source, target):
    import ot

    def run(tol):
        cost, masses = ot.dist(source, target), np.full(len(source), 1 / len(source), np.float32)
        plan = ot.sinkhorn(masses, masses, cost / cost.mean(), 0.03, stopThr=tol)
        return plan @ target / plan.sum(axis=1, keepdims=True)

    return Rival(run, (1e-3, 1e-4, 1e-5, 1e-6))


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


LINES = coral, transport, training
