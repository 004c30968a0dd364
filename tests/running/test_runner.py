"""The runner computes what ``jit`` would, compiles no stage twice, and is never out of date."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl
from jaxtl._src.running import fingerprints, programs
from jaxtl._src.running.branches import rarely
from jaxtl._src.running.cores import composite, core
from tests.helpers import compilations, on_four_devices, regression

X, Y, W = regression(n=30, d=2)


@core
def mix(a, b):
    return jnp.sin(a) + 2 * b


@core
def safe_log(a):
    return rarely(jnp.any(a <= 0), lambda: jnp.log(jnp.abs(a) + 1), jnp.log(a))


def scanned(a, b, length=3, reverse=False):
    def turn(carry, item):
        return mix(carry, item), (carry + b, item)

    return jax.lax.scan(turn, a, jnp.arange(float(length)), reverse=reverse)


PIECES = [
    lambda a, b: mix(a, b),
    lambda a, b: mix(a, a) * 3,
    lambda a, b: mix(1.5, b),
    lambda a, b: safe_log(a) + safe_log(b**2 + 1),
    lambda a, b: jax.jit(mix)(b, a + np.arange(2.0)),
    lambda a, b: jax.lax.cond(a[0] > b[0], mix, lambda a, b: b, a, b),
    lambda a, b: scanned(a, b)[1][0].sum(axis=0),
    lambda a, b: scanned(a, b, reverse=True)[1][0][0],
    lambda a, b: scanned(a, b, length=200)[0] / 400,
    lambda a, b: jax.grad(lambda a: safe_log(mix(a, b)).sum())(a).clip(-2, 2),
    lambda a, b: a,
]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_gives_what_jit_gives(seed):
    rng = np.random.default_rng(seed)
    steps = [(PIECES[k], *rng.integers(i + 2, size=2)) for i, k in enumerate(rng.permutation(11))]

    def program(*values):
        for piece, i, j in steps:
            values += (piece(values[i], values[j]),)
        return values, 4.0

    args = rng.normal(size=(2, 2)).astype(np.float32)
    found, expected = composite(program)(*args), jax.jit(program)(*args)
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-3, atol=1e-4)
    assert found[1] == 4 and all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found))


def names(events):
    return [event["fun_name"] for event in events]


def test_static_combinations_share_stages_and_an_edit_compiles_one():
    def run(power):
        def trial(x, y, w, *, form, tau):
            errors = jaxtl.fit_iwls(x, y, weights=form(w, tau)).predict(x) - y
            return jnp.mean(jnp.abs(errors) ** power)

        forms = [lambda w, tau: w**tau, lambda w, tau: 1 + tau * w]
        with compilations() as events:
            value = jaxtl.sweep(trial, {"form": forms, "tau": np.linspace(0, 1, 7)})(X, Y, W).value
        errors = np.c_[X, np.ones(30)] @ np.linalg.lstsq(np.c_[X, np.ones(30)], Y)[0] - Y
        np.testing.assert_allclose(value[:, 0], np.mean(np.abs(errors) ** power), rtol=1e-4)
        return names(events)

    assert run(2).count("jit(fit_iwls)") == 1
    assert run(3) == ["jit(stage)"]


def test_static_combinations_share_results_but_not_effects(monkeypatch):
    runs, call, printed = [], programs.Program.__call__, []
    monkeypatch.setattr(
        programs.Program, "__call__", lambda p, *a: runs.append(p._jitted.__name__) or call(p, *a)
    )

    def trial(x, *, k):
        jax.debug.callback(printed.append, x[0])
        return safe_log(mix(x, x) + k)

    value = jaxtl.sweep(trial, {"k": [1, 2, 3]}, static="k")(W).value
    jax.effects_barrier()
    np.testing.assert_allclose(value, np.log(np.sin(W) + 2 * W + [[1], [2], [3]]), rtol=1e-5)
    assert (runs.count("mix"), runs.count("safe_log"), len(printed)) == (1, 3, 3)


def test_a_sweep_computes_the_function_as_it_is_now():
    now = {"helper": jnp.sin, "number": 2.0, "array": np.ones(3, np.float32)}

    def fn(*, a):
        return mix(now["helper"](a), now["number"] * now["array"])

    run = jaxtl.sweep(fn, {"a": [0.5]})
    for edit in ({}, {"helper": jnp.cos}, {"number": 3.0}, {"array": np.zeros(3, np.float32)}, {}):
        now |= edit
        now["array"] += 1  # In place.
        expected = np.sin(now["helper"](0.5)) + 2 * now["number"] * now["array"]
        for found in (run(), jaxtl.sweep(fn, {"a": [0.5]})(), jax.jit(lambda: run())()):
            np.testing.assert_allclose(found.value[0], expected, rtol=1e-6)


def test_a_new_callback_is_a_new_stage():
    def run(host):
        def fn(*, a):
            return jax.pure_callback(host, jax.typeof(a), a, vmap_method="expand_dims")

        return jaxtl.sweep(fn, {"a": [2.0]})().value[0]

    assert (run(lambda a: a + 1), run(lambda a: a * 5)) == (3, 10)


def test_training_again_with_a_new_optimizer_object_compiles_nothing():
    def run():
        return jaxtl.train(lambda p, _: (p - 3) ** 4, 0.0, optimizer=optax.adam(0.1), num_steps=7)

    run()
    with compilations() as events:
        run()
    assert not events


def test_fingerprints_tell_near_twins_apart():
    functions = [
        *(lambda x, k=k: x + k for k in (1.0, 1.0000001)),
        *(lambda x, k=k: x.sum(k) for k in (0, 1)),
        *(lambda x, k=k: jax.lax.reduce(x, 0.0, lambda a, b: a + b, [k]) for k in (0, 1)),
        *(lambda x, k=k: jnp.dot(x, x, precision=k) for k in ("default", "highest")),
        *(lambda x, k=k: x.at[np.array([5])].get(mode=k) for k in ("clip", "fill")),
        *(lambda x, k=k: jax.jit(lambda x: x * np.full((2, 2), k))(x) for k in (1.0, 2.0)),
        *(
            lambda x, k=k: jax.random.normal(jax.random.key(0, impl=k))
            for k in ("threefry2x32", "rbg")
        ),
    ]
    first, again = (
        [fingerprints.of_closed(fingerprints.trace(fn, np.eye(2))[0]) for fn in functions]
        for _ in range(2)
    )
    assert first == again and len(set(first)) == len(functions)


def test_old_programs_are_dropped_and_the_users_are_not(monkeypatch):
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    own = jax.jit(lambda v: v + 1)
    own(1.0)
    mix(np.ones(1), 1.0)
    monkeypatch.setattr(
        programs, "MOST_OPERATIONS", 3 * next(iter(programs._programs.values())).size
    )
    for d in (2, 3, 1, 4):
        mix(np.ones(d), 1.0)
        assert len(programs._programs) <= 3
    for d, expected in ((1, 0), (4, 0), (2, 1)):
        with compilations() as compiled:
            mix(np.ones(d), 1.0)
            own(2.0)
        assert len(compiled) == expected


def test_a_sweep_compiles_the_second_pass_only_when_it_is_needed():
    x, y, _ = regression()
    run = jaxtl.sweep(lambda x, *, ridge: jaxtl.fit_iwls(x, y, ridge=ridge), {"ridge": [0.0, 1.0]})
    assert run(x).value.info.num_steps.tolist() == [1, 1]
    x[:, 3] = x[:, 2]
    with compilations() as compiled:
        found = run(x).value
    assert names(compiled) == ["jit(fit_iwls)"]
    assert found.info.num_steps.tolist() == [2, 1] and found.info.converged.all()
    np.testing.assert_allclose(found.coef[0], jaxtl.fit_iwls(x, y).coef, rtol=1e-4)


def test_a_users_swept_sums_are_right():
    """This is the sum that jaxlib 0.10.2 gets wrong."""
    m, rows = np.split(np.random.default_rng(0).normal(size=(32_777, 8)), [8])
    found = jaxtl.sweep(lambda m, *, row: jnp.sum((m @ row) ** 2), {"row": rows})(m).value
    np.testing.assert_allclose(found, np.sum((rows @ m.T) ** 2, axis=1), rtol=1e-4)


FACTORISATIONS = """
import jax, jax.numpy as jnp, numpy as np, jaxtl
a = np.random.default_rng(0).normal(size=(64, 40, 40))
def both(a):
    return sum(jnp.linalg.eigh(k * a)[0][0] + jnp.linalg.cholesky(k * a)[0, 0] for k in (1, 2, 3))
def fn(*, a):
    return both(a) + jax.lax.fori_loop(0, 3, lambda i, v: v + both(a + i), 0.0)
run = jaxtl.sweep(fn, {"a": a @ a.transpose(0, 2, 1) + np.eye(40)})
assert all(np.isfinite(run().value).all() for _ in range(10))
"""


@pytest.mark.slow
def test_a_users_swept_factorisations_do_not_deadlock():
    subprocess.run([sys.executable, "-c", FACTORISATIONS], check=True, timeout=200)


def test_jaxs_own_functions_hide_nothing_from_a_fingerprint():
    def of(side):
        def fn(x):
            found = jnp.searchsorted(x, x, side=side), jnp.nonzero(x, size=2), jnp.frexp(x)
            return found, jnp.ldexp(x, 2), jnp.einsum("i,j->ij", x, x)

        return fingerprints.of_closed(jax.make_jaxpr(jax.vmap(fn))(np.ones((2, 3))))

    assert of("left") == of("left") != of("right")
    assert not of("left").hidden


@pytest.mark.slow
def test_meshes_references_and_other_settings_work_as_under_jit():
    on_four_devices("tests.running.unusual_settings", 1)
