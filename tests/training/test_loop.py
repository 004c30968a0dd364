import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl
from benchmarks.work import relative_error
from tests.helpers import assert_gradients, compilations, regression

X, Y, W = regression(n=60, d=3)
START = {"w": np.full(3, 0.5, np.float32), "b": 0.0}
ADAM, SGD = optax.adam(0.05), optax.sgd(0.1)


def nll(params, key, data=(X, Y, W)):
    x, y, w = data
    outputs = jnp.asarray(x) @ params["w"] + params["b"]
    return jaxtl.weighted_nll(outputs, y, likelihood="gaussian", weights=w)


def minibatch_nll(params, key):
    return nll(params, None, jaxtl.sample_batch(key, (X, Y, W), batch_size=8))


def descend(rate, num_steps, lam=0.0):
    """Gradient descent on ``nll`` plus L2-SP, in float64."""
    design, start = np.c_[X, np.ones(60)], np.r_[START["w"], 0.0]
    theta, losses = start, []
    for _ in range(num_steps):
        residual, moved = design @ theta - Y, theta - start
        losses.append(np.mean(W * (residual**2 + np.log(2 * np.pi))) / 2 + lam * moved @ moved)
        theta = theta - rate * (design.T @ (W * residual) / 60 + 2 * lam * moved)
    return theta, np.array(losses)


def flat(params):
    return jnp.concatenate([params["w"], params["b"][..., None]], axis=-1)


def anchored(*, rate, lam):
    def objective(params, key):
        return nll(params, key) + lam * jaxtl.l2_penalty(params, anchor=START)

    return jaxtl.train(objective, START, optimizer=optax.sgd(rate), num_steps=40)


def test_matches_gradient_descent_by_hand():
    result, losses = anchored(rate=0.02, lam=0.3), descend(0.02, 41, 0.3)[1]
    np.testing.assert_allclose(result.losses, losses[:40], rtol=1e-5)
    np.testing.assert_allclose(flat(result.params), descend(0.02, 40, 0.3)[0], atol=1e-5)
    assert result.info.converged and result.info.num_steps == 40
    assert result.info.residual == pytest.approx(losses[39] - losses[40], rel=1e-2)


def test_lbfgs_reaches_the_closed_form_and_stays_there():
    result = jaxtl.train(nll, START, optimizer=optax.lbfgs(), num_steps=200)
    root = np.sqrt(W)
    exact = np.linalg.lstsq(np.c_[X, np.ones(60)] * root[:, None], Y * root)[0]
    assert result.info.converged
    assert relative_error(flat(result.params), exact) < 1e-3


def test_resuming_continues_the_same_run():
    def run(params, num_steps, **settings):
        return jaxtl.train(minibatch_nll, params, optimizer=ADAM, num_steps=num_steps, **settings)

    whole, half = run(START, 20), run(START, 10)
    rest = run(half.params, 10, opt_state=half.opt_state)
    np.testing.assert_allclose(np.r_[half.losses, rest.losses], whole.losses, rtol=1e-5)
    np.testing.assert_allclose(flat(rest.params), flat(whole.params), rtol=1e-5)
    assert not np.allclose(run(START, 10, key=jax.random.key(1)).losses, half.losses)
    assert len(set(whole.losses.tolist())) == 20


def test_frozen_leaves_keep_their_bits_under_weight_decay():
    trunk = {"table": np.array([[-0.0, 1 / 3], [2.0, 1e-40]]), "gain": jnp.float32(0.7)}
    params = {"trunk": trunk, "head": jnp.ones(2), "steps": jnp.int32(3), "activation": jnp.tanh}

    def objective(p, key):
        row = p["trunk"]["table"][jax.random.randint(key, (), 0, 2)]
        return (p["activation"](row * p["trunk"]["gain"]) @ p["head"] - 5) ** 2

    trainable = {"trunk": False, "head": True, "steps": True, "activation": True}
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    result = jaxtl.train(objective, params, optimizer=optimizer, num_steps=30, trainable=trainable)
    for name, leaf in trunk.items():
        assert np.asarray(result.params["trunk"][name]).tobytes() == np.asarray(leaf).tobytes()
    assert result.params["steps"] == 3 and result.params["activation"] is jnp.tanh
    assert (result.params["head"] > 1.2).all()


def test_everything_frozen_reports_the_loss():
    result = jaxtl.train(nll, START, optimizer=ADAM, num_steps=2, trainable=False)
    assert result.params["w"] is START["w"]
    np.testing.assert_allclose(result.losses, descend(0, 2)[1], rtol=1e-5)


@pytest.mark.parametrize("num_steps", [9, 4])
def test_a_loss_that_is_not_finite_returns_the_last_finite_point(num_steps):
    def objective(p, key):
        return jnp.where(p > 0, p, jnp.inf)

    optimizer = optax.sgd(optax.constant_schedule(1.0))
    with pytest.warns(jaxtl.ConvergenceWarning, match="after 3 steps"):
        result = jaxtl.train(objective, 3.5, optimizer=optimizer, num_steps=num_steps)
    assert result.params == 0.5 and optax.tree.get(result.opt_state, "count") == 3
    assert not result.info.converged and result.info.num_steps == 3
    expected = [3.5, 2.5, 1.5, 0.5, np.inf] + [np.nan] * 4
    np.testing.assert_array_equal(result.losses, expected[:num_steps])


def test_a_nan_parameter_behind_a_finite_loss_is_a_failure():
    def objective(p, key):
        return jnp.where(p > 0, jnp.sqrt(p), 0)

    with pytest.warns(jaxtl.ConvergenceWarning):
        result = jaxtl.train(objective, 1.0, optimizer=optax.sgd(4.0), num_steps=5)
    assert result.params == -1 and not result.info.converged


def test_a_changed_variable_is_seen_and_new_data_does_not_compile():
    def objective(p, key):
        return jnp.sum(jax.nn.softplus(p) * 0 + (p - scale * jnp.asarray(goal)) ** 2)

    def run():
        return jaxtl.train(objective, np.zeros(2), optimizer=SGD, num_steps=99).params

    scale, goal = 1.0, np.array([1.0, 2.0])
    np.testing.assert_allclose(run(), [1, 2], rtol=1e-5)
    goal = np.array([3.0, 4.0])
    with compilations() as events:
        np.testing.assert_allclose(run(), [3, 4], rtol=1e-5)
    assert events == []
    scale = 2.0
    np.testing.assert_allclose(run(), [6, 8], rtol=1e-5)


def test_a_sweep_keeps_each_failure_to_its_own_cell():
    rates, lams = [0.02, 0.2, 50.0], [0.0, 0.3]
    with pytest.warns(jaxtl.ConvergenceWarning, match="2 of the sweep's 6"):
        result = jaxtl.sweep(anchored, {"rate": rates, "lam": lams})()
    for i, j in np.ndindex(3, 2):
        cell = result.isel(rate=i, lam=j).value
        assert cell.info.converged == (i < 2) and cell.info.num_steps > 3
        expected = descend(rates[i], int(cell.info.num_steps), lams[j])[0]
        assert relative_error(flat(cell.params), expected) < 1e-4
    assert result.best(lambda value: value.losses[..., -1])[0]["rate"] == 0.2


@pytest.mark.slow
def test_gradients_pass_through_the_steps():
    assert_gradients(
        lambda rate, lam: jnp.sum(flat(anchored(rate=rate, lam=lam).params) ** 2),
        lambda rate, lam: np.sum(descend(rate, 40, lam)[0] ** 2),
        [0.02, 0.3],
        rtol=1e-3,
    )


@pytest.mark.slow
def test_memory_grows_only_by_the_losses():
    def held(num_steps):
        def run(params):
            return jaxtl.train(minibatch_nll, params, optimizer=ADAM, num_steps=num_steps)

        sizes = jax.jit(run).lower(START).compile().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    assert held(100_100) - held(100) <= 5 * 4 * 100_000  # A few copies of one float a step.


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.lbfgs(), optax.scale(0.5)),
        optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(15)),
        optax.chain(ADAM, optax.contrib.reduce_on_plateau(patience=50)),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.inject_hyperparams(optax.adamw)(0.05),
        optax.multi_transform({"w": ADAM, "b": SGD}, {"w": "w", "b": "b"}),
    ],
)
def test_optimisers_of_every_shape(optimizer):
    result = jaxtl.train(nll, START, optimizer=optimizer, num_steps=400)
    assert relative_error(flat(result.params), descend(0.1, 2000)[0]) < 1e-2


@pytest.mark.slow
def test_half_precision_and_complex_leaves_keep_their_types():
    def objective(p, key):
        return jnp.abs(p["z"] - (1 + 2j)) ** 2 + jnp.sum((p["h"].astype(float) - 2) ** 2)

    params = {"z": jnp.complex64(0), "h": jnp.zeros(2, jnp.bfloat16)}
    end = jaxtl.train(objective, params, optimizer=SGD, num_steps=99).params
    assert end["z"] == pytest.approx(1 + 2j, rel=1e-5)
    assert end["h"].dtype == jnp.bfloat16 and np.allclose(end["h"].astype(float), 2, atol=0.05)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Dropout:
    rate: float


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trainable": {"w": True}}, "trainable does not match params .*'b'"),
        ({"trainable": {"w": [True, False, True], "b": True}}, "trainable does not match"),
        ({"trainable": {"w": None, "b": True}}, "trainable does not match"),
        ({"trainable": {"w": 1, "b": True}}, r"trainable\['w'\] is 1; pass True or False"),
        ({"trainable": {"w": np.ones(3, bool), "b": True}}, r"trainable\['w'\] is array"),
        ({"params": START | {"b": 0}}, r"params\['b'\] is the Python number 0"),
        ({"params": START | {"d": Dropout(0.5)}}, r"params\['d'\].rate is the Python number"),
        ({"params": np.arange(3)}, "params holds no floating-point array"),
        ({"opt_state": SGD.init(START)}, "opt_state does not fit"),
        ({"optimizer": optax.adam}, "optimizer is .*optax.adam"),
        ({"num_steps": 0}, "num_steps is 0"),
        ({"objective": lambda p, key: p["w"]}, r"objective returned float32\[3\]"),
        ({"objective": lambda p, key: (p["b"], "aux")}, "objective returned .*loss alone"),
        ({"objective": lambda p, key: nll(p, key, (X, Y, -W))}, "weights has -"),
    ],
)
def test_bad_input_names_the_cause(changes, message):
    arguments = {"objective": nll, "params": START, "optimizer": ADAM, "num_steps": 3}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxtl.train(**arguments | changes)
