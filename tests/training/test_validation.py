"""State and validation, against a loop written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl


def objective(w, state, key):
    return (w - 10) ** 2 / 2, {"calls": state["calls"] + 1, "seen": w}


def run(rate=0.1, validate=lambda w, state: (w - 6) ** 2, **settings):
    settings = {
        "num_steps": 40,
        "state": {"calls": 0, "seen": 0.0},
        "validate": validate,
    } | settings
    return jaxtl.train(objective, 0.0, optimizer=optax.sgd(rate), **settings)


def path(steps, rate=0.1):
    return 10 * (1 - (1 - rate) ** np.asarray(steps, float))


@pytest.mark.parametrize("progress", [False, True])
def test_the_best_step_is_returned(progress):
    fit, steps = run(validate_every=3, progress=progress), [*range(3, 40, 3), 40]
    np.testing.assert_allclose(fit.validation_losses, (path(steps) - 6) ** 2, rtol=1e-3)
    np.testing.assert_allclose([fit.params, fit.state["seen"]], path([9, 8]), rtol=1e-5)
    assert fit.best_step == fit.state["calls"] == fit.opt_state.steps_taken == 9
    assert fit.info.converged and fit.info.num_steps == 40

    early = run(validate_every=3, patience=2, progress=progress)
    assert (early.best_step, early.info.num_steps, early.params) == (9, 15, fit.params)
    assert np.isnan(early.losses).tolist() == [i >= 15 for i in range(40)] and early.info.converged
    assert np.isnan(early.validation_losses).tolist() == [i >= 5 for i in range(14)]


def test_each_cell_of_a_sweep_has_its_own():
    rates = np.array([0.03, 0.1, 0.4])
    found = jaxtl.sweep(lambda *, rate: run(rate, patience=3), {"rate": rates})().value
    best = np.array([np.abs(path(range(41), rate) - 6).argmin() for rate in rates])
    assert found.best_step.tolist() == best.tolist() == (found.info.num_steps - 3).tolist()
    np.testing.assert_allclose(found.params, path(best, rates), rtol=1e-5)
    slope = jax.grad(lambda rate: run(rate, patience=3).params)(0.1)
    assert slope == pytest.approx(90 * 0.9**8, rel=1e-4)


def test_nan_is_never_the_best():
    fit = run(validate=lambda w, _: jnp.where((w < 2) | (w > 5), jnp.nan, -w))
    assert fit.best_step == 6 and fit.info.converged
    with pytest.warns(jaxtl.ConvergenceWarning, match="no validation loss that is finite"):
        assert run(validate=lambda w, _: w * jnp.nan).best_step == 40
    with pytest.warns(jaxtl.ConvergenceWarning, match="not finite.* after 2 steps"):
        diverged = run(
            1e4, lambda w, state: jnp.where(jnp.isfinite(w), abs(state["calls"] - 2), -1)
        )
    assert np.isfinite(diverged.params) and diverged.info.num_steps < 40


def test_what_validate_closes_over_is_read_at_each_call():
    def validate(w, state):
        return (w - goal) ** 2

    for goal in (np.float32(2), np.float32(6)):
        assert abs(run(validate=validate).params - goal) < 0.2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validate": lambda w, s: jnp.ones(2)}, r"validate returned float32\[2\]"),
        ({"validate": None, "patience": 3}, "patience needs validate"),
        ({"validate": 3}, "validate is 3"),
        ({"validate_every": 0}, "validate_every is 0"),
        (
            {"state": {"calls": 0, "seen": np.zeros(2)}},
            r"changed state\['seen'\] from float32\[2\]",
        ),
        ({"state": {"calls": 0, "seen": 0}}, r"changed state\['seen'\] from int32"),
        ({"state": {"calls": 0}}, "keep its structure the same"),
    ],
)
def test_bad_input_names_the_cause(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(**changes)


def test_an_objective_that_forgets_its_state():
    with pytest.raises(TypeError, match=r"2 values; return \(loss, state\)"):
        jaxtl.train(lambda w, s, key: w**2, 1.0, optimizer=optax.sgd(0.1), num_steps=1, state=0.0)


@pytest.mark.parametrize("progress", [False, True])
def test_the_start_may_be_the_best_and_a_resumed_run_keeps_its_best(progress):
    fit = run(validate=lambda w, _: w**2, patience=2, progress=progress)
    assert (fit.best_step, fit.params, fit.info.num_steps, fit.info.converged) == (0, 0, 2, True)
    first = run(num_steps=20)
    settings = {"state": first.state, "opt_state": first.opt_state, "progress": progress}
    settings |= {"optimizer": optax.sgd(0.1), "validate": lambda w, _: (w - 6) ** 2}
    assert jaxtl.train(objective, first.params, num_steps=20, **settings).params == run().params


def test_validate_is_never_differentiated():
    def validate(w, _):
        w = jax.pure_callback(np.float32, jax.typeof(w), jax.nn.relu(w))
        return jax.lax.while_loop(lambda v: v < 0, jnp.negative, w - 6)

    assert run(validate=validate).best_step == 9
    slope = jax.grad(lambda rate: run(rate, validate).params)(0.1)
    assert slope == pytest.approx(90 * 0.9**8, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"progress": True}, {"validate": lambda w, _: -w, "patience": 3}]
)
def test_aux_is_recorded_at_each_step(options):
    def objective(w, count, key):
        return w**2, {"w": w, "pair": jnp.stack([count, 2 * count])}, count + 1

    sgd = optax.sgd(0.25)
    found = jaxtl.train(
        objective, 1.0, optimizer=sgd, num_steps=5, state=0, has_aux=True, **options
    )
    steps = np.where(np.arange(5) < options.get("patience", 5), np.arange(5), np.nan)
    np.testing.assert_allclose(found.aux["w"], 0.5**steps)
    np.testing.assert_allclose(found.losses, 0.25**steps)
    np.testing.assert_array_equal(found.aux["pair"], np.outer(steps, [1, 2]))
    with pytest.raises(TypeError, match=r"did not return 2 values; return \(loss, aux\)"):
        jaxtl.train(lambda w, _: w, 1.0, optimizer=sgd, num_steps=5, has_aux=True)
