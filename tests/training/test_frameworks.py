"""What the manual says of Flax and Equinox modules, beyond its recipes."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl

X = np.linspace(-1, 1, 30, dtype=np.float32)[:, None]


def test_equinox_functions_and_rates_pass_through():
    mlp = eqx.nn.MLP(1, 1, 8, 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.1, inference=True), mlp])

    def objective(model, key):
        return jnp.mean((jax.vmap(model)(X) - 2 * X) ** 2) + 1e-6 * jaxtl.l2_penalty(model[1])

    settings = {"optimizer": optax.adam(0.03), "num_steps": 300}
    with pytest.raises(TypeError, match=r"\.p is the Python number 0.1"):
        jaxtl.train(objective, model, **settings)
    flags = jax.tree.map(eqx.is_inexact_array, model)
    trained = jaxtl.train(objective, model, trainable=flags, **settings).params
    assert trained[0].p == 0.1 and trained[1].activation is mlp.activation
    np.testing.assert_allclose(jax.vmap(trained)(X), 2 * X, atol=0.1)


def test_flax_dropout_draws_from_the_step_key_and_the_module_is_not_changed():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind JAX.
    model, dropout = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)
    before = np.array(model.kernel[...])

    def objective(model, key):
        return jnp.mean((dropout(model(X), rngs=nnx.Rngs(key)) - 2 * X) ** 2)

    result = jaxtl.train(objective, model, optimizer=optax.sgd(0.05), num_steps=300)
    # Half the outputs are doubled and half are zero, so the best slope is 1.
    assert result.params.kernel[...].item() == pytest.approx(1, abs=0.01)
    assert result.losses[-50:].std() > 0.05
    np.testing.assert_array_equal(model.kernel[...], before)


WIDE = np.random.default_rng(0).normal(5, 3, (40, 2)).astype(np.float32)
ADAMW = optax.adamw(0.02, weight_decay=0.5)


@pytest.fixture
def network():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def build(width=4):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.BatchNorm(2, momentum=0.9, rngs=rngs),
            nnx.Linear(2, width, rngs=rngs),
            nnx.Dropout(0.3, rngs=rngs),
            nnx.Linear(width, 1, rngs=rngs),
        )

    return nnx, build


def squared_error(model, key=None):
    return jnp.mean((model(WIDE)[:, 0] - WIDE[:, 0]) ** 2)


def same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if isinstance(a, jax.Array) and not jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            np.testing.assert_allclose(a, b, atol=1e-4)


def test_flax_state_is_carried_as_by_its_own_loop_and_through_a_file(network, tmp_path):
    nnx, build = network
    half = jaxtl.train(squared_error, build(), optimizer=ADAMW, num_steps=10)
    jaxtl.save(tmp_path / "run.npz", half)
    half = jaxtl.load(tmp_path / "run.npz", like=build())
    fit = jaxtl.train(
        squared_error, half.params, optimizer=ADAMW, num_steps=10, opt_state=half.opt_state
    )
    same(fit.params, by_flax(nnx, build(), squared_error, 20))
    with pytest.raises(ValueError, match=r"module of class Sequential; pass one .*like="):
        jaxtl.load(tmp_path / "run.npz")
    with pytest.raises(ValueError, match="differs from it at"):
        jaxtl.load(tmp_path / "run.npz", like=build(5))


def test_a_frozen_flax_layer_keeps_and_uses_its_statistics(network):
    model = network[1]()

    def validate(model):
        model.eval()
        return squared_error(model)

    def trial(*, rate):
        flags = jax.tree.map_with_path(lambda path, _: "3" in jax.tree_util.keystr(path), model)
        settings = {"num_steps": 60, "trainable": flags, "validate": validate}
        return jaxtl.train(squared_error, model, optimizer=optax.adamw(rate), **settings)

    fit = jaxtl.sweep(trial, {"rate": [0.001, 0.05]})().isel(rate=1).value
    same(fit.params.layers[:2], model.layers[:2])
    assert fit.params.layers[2].rngs.count[...].item() == fit.best_step
    assert not fit.params.layers[0].use_running_average
    # Had it trained on batch statistics, the rows would now be on another scale.
    assert float(validate(fit.params)) == pytest.approx(min(fit.validation_losses.tolist()), 1e-4)
    assert fit.validation_losses.min() < WIDE[:, 0].var() / 2


def test_tied_flax_weights_stay_tied(network):
    nnx = network[0]
    first, second = (nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(i)) for i in (0, 1))
    second.kernel = first.kernel

    def objective(layers, key):
        return jnp.mean((layers[0](X) - X) ** 2 + (layers[1](X) - 3 * X) ** 2)

    tied = jaxtl.train(objective, [first, second], optimizer=optax.sgd(0.3), num_steps=60).params
    assert tied[0].kernel is tied[1].kernel and tied[0].kernel[...].item() == pytest.approx(2)


def test_equinox_state_and_saving(tmp_path):
    def build():
        layers = [eqx.nn.BatchNorm(2, "batch", momentum=0.5, mode="batch")]
        return eqx.nn.Sequential([*layers, eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))])

    def outputs(model, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(WIDE, state)

    def objective(model, state, key):
        found, state = outputs(model, state)
        return jnp.mean((found[:, 0] - WIDE[:, 0]) ** 2), state

    model, state = eqx.nn.make_with_state(build)()
    flags = jax.tree.map(eqx.is_inexact_array, model)
    adam = optax.adam(0.05)
    fit = jaxtl.train(objective, model, optimizer=adam, num_steps=200, state=state, trainable=flags)
    jaxtl.save(tmp_path / "run.npz", fit)
    loaded = jaxtl.load(tmp_path / "run.npz", like=eqx.nn.make_with_state(build)())
    found, _ = outputs(eqx.nn.inference_mode(loaded.params), loaded.state)
    assert np.mean((found[:, 0] - WIDE[:, 0]) ** 2) < WIDE[:, 0].var() / 10


def by_flax(nnx, model, loss, num_steps):
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    step = nnx.jit(lambda model, own: own.update(model, nnx.grad(loss)(model)))
    with jax.numpy_dtype_promotion("standard"):  # For optax.
        for _ in range(num_steps):
            step(model, optimizer)
    return model


def test_whatever_a_flax_module_updates_in_place_is_as_by_its_own_loop(network, tmp_path):
    nnx = network[0]

    class Opaque(nnx.Module, pytree=False):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=rngs)

    class Busy(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.opaque, self.calls = Opaque(rngs), jnp.zeros(())
            self.first = nnx.WeightNorm(nnx.Linear(2, 3, rngs=rngs), rngs=rngs)
            self.second = nnx.SpectralNorm(nnx.Linear(3, 1, rngs=rngs), rngs=rngs)

        def __call__(self, x):
            self.calls += 1
            return self.second(self.first(self.opaque.norm(x))) + self.calls / 10

    with jax.numpy_rank_promotion("allow"):
        fit = jaxtl.train(squared_error, Busy(), optimizer=ADAMW, num_steps=8)
        same(nnx.state(fit.params), nnx.state(by_flax(nnx, Busy(), squared_error, 8)))
    assert fit.params.calls == 8
    with pytest.raises(TypeError, match="opaque has pytree=False"):
        jaxtl.save(tmp_path / "busy.npz", fit.params)


def test_a_run_resumes_from_a_module_that_was_left_in_eval(network):
    build = network[1]
    settings = {"optimizer": ADAMW, "num_steps": 10}
    half = jaxtl.train(squared_error, build(), **settings)
    half.params.eval()
    fit = jaxtl.train(squared_error, half.params, opt_state=half.opt_state, **settings)
    same(fit.params.layers[0].mean, half.params.layers[0].mean)
    assert fit.opt_state[0].count == 20 and fit.params.layers[0].use_running_average


def test_a_frozen_batch_norm_that_is_told_to_update_is_refused(network):
    model = network[1]()
    flags = jax.tree.map_with_path(lambda path, _: "3" in jax.tree_util.keystr(path), model)

    def objective(model, key):
        model.train()
        return squared_error(model)

    with pytest.raises(ValueError, match=r"freezes the BatchNorm at \('layers', 0\).*train\(\)"):
        jaxtl.train(objective, model, optimizer=ADAMW, num_steps=1, trainable=flags)


def test_the_penalties_count_only_parameters(network):
    nnx, build = network
    model, anchor = build(), build()
    squared_error(model), anchor.eval()
    expected = sum(np.sum(v**2) for v in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert jaxtl.l2_penalty([model, model]) == pytest.approx(expected)
    assert jaxtl.l2_penalty(model, anchor=anchor) == 0
    both = jax.tree.map(lambda a, b: jnp.stack([a, b]), model, build())
    assert jaxtl.task_graph_penalty(both, 1 - np.eye(2)) == 0
    assert jaxtl.l2_penalty(eqx.nn.Dropout(0.5)) == 0


def test_each_module_loads_as_it_was_saved(network, tmp_path):
    nnx, path, key = network[0], tmp_path / "modules.npz", jax.random.key(0)
    from flax.training.train_state import TrainState

    def mlp(activation):
        return eqx.nn.MLP(1, 1, 4, 1, activation, key=key)

    for first, second in (jax.nn.relu, jnp.tanh), (lambda v: v, lambda v: -v):
        jaxtl.save(path, collections.OrderedDict(b=mlp(first), a=mlp(second)))
        loaded = jaxtl.load(path, like=(mlp(first), mlp(second)))
        assert type(loaded) is collections.OrderedDict
        assert (loaded["b"].activation, loaded["a"].activation) == (first, second)
    jaxtl.save(path, [mlp(jax.nn.relu), mlp(jnp.tanh)])
    assert jaxtl.load(path, like=(mlp(jnp.tanh), mlp(jax.nn.relu)))[1].activation is jnp.tanh

    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=ADAMW)
    jaxtl.save(
        path, [eqx.nn.Dropout(0.4), nnx.Dropout(0.3, deterministic=True), state.replace(step=7)]
    )
    first, second, third = jaxtl.load(path, like=(eqx.nn.Dropout(), nnx.Dropout(0.5), state))
    assert (first.p, second.rate, second.deterministic, third.step) == (0.4, 0.3, True, 7)


def test_an_nnx_filter_says_what_is_trained():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs, x = nnx.Rngs(0), jnp.arange(12.0).reshape(6, 2)
    model = nnx.Sequential(
        nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Linear(2, 1, rngs=rngs)
    )

    def moved(trainable):
        found = jaxtl.train(
            lambda m, _: jnp.mean((m(x) - x[:, :1] ** 2) ** 2),
            model,
            optimizer=optax.adam(0.1),
            num_steps=2,
            trainable=trainable,
        ).params
        pairs = zip(*(nnx.to_flat_state(nnx.state(v)) for v in (model, found)), strict=True)
        return {path[1:] for (path, a), (_, b) in pairs if not np.array_equal(a[...], b[...])}

    assert moved(nnx.PathContains(2)) == {(2, "kernel"), (2, "bias")}
    assert moved(nnx.All(nnx.Param, nnx.PathContains("scale"))) == {
        (1, "scale"),
        (1, "mean"),
        (1, "var"),
    }
    assert moved(nnx.Param) == moved(None)
    with pytest.raises(ValueError, match="matches no Param"):
        moved(nnx.PathContains("head"))
