"""``train`` beside loops written by hand, and beside the closed form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxtl
from benchmarks.representations import mlp
from benchmarks.timing import describe_machine, seconds
from benchmarks.work import relative_error

X, Y = load_digits(return_X_y=True)
DATA = jnp.asarray(X / 16), jnp.asarray(Y)
ADAM = optax.adam(1e-3)


def objective(params, key):
    x, y = jaxtl.sample_batch(key, DATA, batch_size=64)
    return jaxtl.weighted_nll(mlp.apply(params, x), y, likelihood="categorical")


def step(carry, key):
    params, state = carry
    loss, grad = jax.value_and_grad(objective)(params, key)
    updates, state = ADAM.update(grad, state, params)
    return (optax.apply_updates(params, updates), state), loss


def step_keys(key, num_steps):
    """The keys that ``train`` uses, so that the losses can be compared."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(num_steps))


def take_turns(fns, repeats):
    """Median warm times and compile times. Taking turns spreads the machine's noise evenly."""
    first, *warm = [[seconds(fn) for fn in fns] for _ in range(repeats + 1)]
    return np.median(warm, axis=0), first - np.median(warm, axis=0)


def against_scan(sizes, num_steps=2000):
    def ours(params, key):
        return jaxtl.train(objective, params, optimizer=ADAM, num_steps=num_steps, key=key)

    @jax.jit
    def by_hand(params, key):
        return jax.lax.scan(step, (params, ADAM.init(params)), step_keys(key, num_steps))

    args = mlp.init(jax.random.key(0), sizes), jax.random.key(1)
    fns = [functools.partial(fn, *args) for fn in (by_hand, ours, jax.jit(ours))]
    warm, compiling = take_turns(fns, 15)
    gap = relative_error(ours(*args).losses, by_hand(*args)[1])
    print(
        f"{sizes}, {num_steps} steps: scan {1e3 * warm[0]:.0f} ms; train {warm[1] / warm[0]:.2f}x, "
        f"under jit {warm[2] / warm[0]:.2f}x; compile {compiling.round(1)} s; "
        f"losses within {gap:.0e}"
    )


def with_state(sizes, num_steps=2000):
    """The inputs are centred on a running mean."""

    def stateful(params, mean, key):
        x, y = jaxtl.sample_batch(key, DATA, batch_size=64)
        loss = jaxtl.weighted_nll(mlp.apply(params, x - mean), y, likelihood="categorical")
        return loss, 0.9 * mean + 0.1 * x.mean(axis=0)

    def step(carry, key):
        params, mean, state = carry
        (loss, mean), grad = jax.value_and_grad(stateful, has_aux=True)(params, mean, key)
        updates, state = ADAM.update(grad, state, params)
        return (optax.apply_updates(params, updates), mean, state), loss

    def by_hand(params, mean, key):
        return jax.lax.scan(step, (params, mean, ADAM.init(params)), step_keys(key, num_steps))

    def ours(params, mean, key):
        return jaxtl.train(
            stateful, params, optimizer=ADAM, num_steps=num_steps, key=key, state=mean
        )

    args = mlp.init(jax.random.key(0), sizes), jnp.zeros(64), jax.random.key(1)
    warm, _ = take_turns([functools.partial(jax.jit(fn), *args) for fn in (by_hand, ours)], 15)
    print(f"{sizes}, with state: scan {1e3 * warm[0]:.0f} ms; under jit {warm[1] / warm[0]:.2f}x")


def seed_sweep(sizes, num_steps=500, num_seeds=32):
    keys, jitted_step = jax.random.split(jax.random.key(0), num_seeds), jax.jit(step)

    def trial(*, key):
        return jaxtl.train(
            objective, mlp.init(key, sizes), optimizer=ADAM, num_steps=num_steps, key=key
        )

    starts = [(mlp.init(key, sizes), list(step_keys(key, num_steps))) for key in keys]

    def python_loop():
        ends = []
        for params, draws in starts:
            carry = params, ADAM.init(params)
            for key in draws:
                carry, loss = jitted_step(carry, key)
            ends.append(loss)
        return jnp.stack(ends)

    swept = jaxtl.sweep(trial, {"key": keys})
    warm, compiling = take_turns([python_loop, swept], 5)
    gap = np.median(np.abs(swept().value.losses[:, -1] / python_loop() - 1))
    print(
        f"{sizes}, {num_seeds} seeds: Python loop {warm[0]:.2f} s, sweep {warm[1]:.2f} s "
        f"({warm[0] / warm[1]:.1f}x); compile {compiling.round(1)} s; median loss gap {gap:.0e}"
    )


def memory(num_steps):
    run = jax.jit(lambda p: jaxtl.train(objective, p, optimizer=ADAM, num_steps=num_steps))
    held = run.lower(mlp.init(jax.random.key(0), (64, 64, 10))).compile().memory_analysis()
    return held.temp_size_in_bytes + held.output_size_in_bytes


def lbfgs_error():
    data = jaxtl.datasets.make_gaussian_shift(num_features=10)
    x, y, weights = data.x_source, data.y_source, data.ratio

    def nll(params, key):
        outputs = x @ params[:-1] + params[-1]
        return jaxtl.weighted_nll(outputs, y, likelihood="gaussian", weights=weights)

    found = jaxtl.train(nll, jnp.zeros(11), optimizer=optax.lbfgs(), num_steps=50).params
    exact = jaxtl.fit_iwls(x, y, weights=weights)
    return relative_error(found, jnp.append(exact.coef, exact.intercept))


if __name__ == "__main__":
    print(describe_machine())
    for sizes in ((64, 10), (64, 64, 10), (64, 256, 256, 10)):
        against_scan(sizes)
        with_state(sizes)
    for sizes in ((64, 10), (64, 64, 10)):
        seed_sweep(sizes)
    print(f"Memory a step: {(memory(10**6 + 100) - memory(100)) / 10**6:.1f} bytes")
    print(f"L-BFGS against fit_iwls: {lbfgs_error():.0e}")
