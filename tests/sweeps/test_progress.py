import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl
from jaxtl._src.sweeps import progress
from tests.helpers import compilations

GRID = {"a": np.arange(23.0), "key": jax.random.split(jax.random.key(0), 3)}
SGD = optax.sgd(0.1)


def cell(x, *, a, key):
    return {"draw": a * x + jax.random.normal(key), "key": key}


def noisy(params, key):
    return (params - jax.random.normal(key)) ** 2


@pytest.mark.parametrize("chunk", [None, {"a": 4}, {"key": 2}], ids=str)
def test_a_sweep_with_a_bar_gives_the_same_result(chunk, capsys):
    plain = jaxtl.sweep(cell, GRID)(2.0)
    assert not capsys.readouterr().err
    shown = jaxtl.sweep(cell, GRID, chunk=chunk, progress=True)(2.0)
    assert "69/69" in capsys.readouterr().err
    np.testing.assert_allclose(shown.value["draw"], plain.value["draw"], rtol=1e-6)
    assert (shown.value["key"] == plain.value["key"]).all()
    assert shown.grid["a"].tolist() == list(range(23))


@pytest.mark.parametrize(("optimizer", "steps"), [(SGD, 211), (optax.adam(0.1), 300)])
def test_training_with_a_bar_takes_the_same_steps(optimizer, steps, capsys):
    settings = {"optimizer": optimizer, "num_steps": steps}
    settings["opt_state"] = jaxtl.train(noisy, 5.0, **settings).opt_state
    plain = jaxtl.train(noisy, 5.0, **settings)
    assert not capsys.readouterr().err
    with compilations() as events:
        shown = jaxtl.train(noisy, 5.0, progress=True, **settings)
    assert [e["fun_name"] for e in events].count("jit(users._advance)") == (
        2 if steps == 211 else 1
    )
    assert f"{steps}/{steps}" in capsys.readouterr().err
    for ours, expected in zip(*map(jax.tree.leaves, (shown, plain)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-6)


def test_a_failure_in_a_late_part_returns_the_last_finite_step():
    with pytest.warns(jaxtl.ConvergenceWarning):
        result = jaxtl.train(
            lambda p, _: p + 0 * jnp.log(p), 2.05, optimizer=SGD, num_steps=40, progress=True
        )
    assert result.info.num_steps == 20 and result.losses.shape == (40,)


def test_by_default_only_a_long_run_shows_a_bar_and_jit_never_does(monkeypatch, capsys):
    def run(x, show=None):
        jaxtl.sweep(cell, GRID, chunk={"a": 4}, progress=show)(x)
        return jaxtl.train(noisy, x, optimizer=SGD, num_steps=10_000, progress=show).params

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 1e6)
    run(1.0)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    run(1.0, False)
    jax.jit(lambda: run(1.0, True))()
    assert not capsys.readouterr().err
    run(1.0)
    assert "cell" in (printed := capsys.readouterr().err) and "step" in printed
