"""Every public function under jit, vmap and grad, and lowered for accelerators."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtl
from benchmarks.work import relative_error
from tests import catalog
from tests.catalog import CALLS, M, N
from tests.helpers import compare_gradients, domains

NO_REAL_INPUT = {"encode_labels", "kfold_masks", "save", "load"}
# These promise other things of bad values or of gradients, and their own tests transform them.
ON_THE_HOST = {"adapt", "assess", "sparse_rows", "fit_table_encoder"}
TESTED_APART = ON_THE_HOST | {"train", "sample_batch", "reverse_gradient"}
# These take functions or need the host, or reshape their input for a declared function.
READ_BY_HAND = {"circular_risk", "easy_adapt_features", "fit_easy_adapt", "knn_graph", "minimize"}
READ_BY_HAND |= {"smooth", "stack_tasks", "sweep"}
# Source rows x, target rows z, weights w and a setting s. All other data follows from them.
ARGS = *domains(N, M, 4, shift=0.7), np.random.default_rng(0).lognormal(size=N), np.float64(0.4)
FOLLOWS = {"y": "x", "params": "x", "log_probs": "x", "graph": "w", "similarity": "w", "ratio": "w"}
LABELED = np.arange(N) % 4 == 0
every_case = pytest.mark.parametrize(
    "name", [pytest.param(v, marks=() if v in catalog.CORE else pytest.mark.slow) for v in CALLS]
)


@pytest.fixture
def _core_as_users_compile(request, name):
    if name in catalog.CORE:
        request.getfixturevalue("as_users_compile")


def ids(x):
    return np.arange(len(x)) % 3


def targets(x):
    return jnp.sin(x[:, 0]) + x[:, 1]


def ring(w):
    return jaxtl.Graph.from_edges(np.arange(N), np.arange(1, N + 1) % N, w, num_nodes=N)


def similarity(w):
    return w[:9].reshape(3, 3)[::-1]  # The first entry must be off the diagonal.


def output(result, z):
    """Class ids have no gradient, so clusters are judged by their centres."""
    return result.centers if hasattr(result, "cluster_labels") else catalog.output(result, z)


def used_arguments(name):
    used = {FOLLOWS.get(argument, argument) for argument in catalog.arguments(name)}
    return [i for i in range(3) if "xzw"[i] in used] + [3] * bool(CALLS[name].varied)


def case(name):
    def run(x, z, w, s):
        data = {"x": x, "z": z, "w": w, "ratio": w, "mask": None, "labeled": LABELED}
        data |= {"y": targets(x), "params": x[:3], "log_probs": x[:, :3], "ids": ids(x)}
        data |= {"task": np.arange(N) // 5 % 3, "similarity": similarity(w)}
        if "graph" in catalog.arguments(name):
            data["graph"] = ring(w)
            data["y"] += 2 * np.sin(np.arange(N) / 10)  # So that the graph is of use.
        return catalog.call(name, data, **(CALLS[name].varied or (lambda s: {}))(s))

    return run


def numbers(name):
    return lambda *args: output(case(name)(*args), ARGS[1])


def test_every_public_function_has_a_case():
    assert {name.split()[0] for name in CALLS} | NO_REAL_INPUT | TESTED_APART == catalog.FUNCTIONS
    assert {name for name in vars(jaxtl) if not name.startswith("_")} <= {*jaxtl.__all__, "sklearn"}


def test_every_public_function_of_arrays_is_declared():
    undeclared = {
        name for name in catalog.FUNCTIONS if not hasattr(getattr(jaxtl, name), "declared")
    }
    assert undeclared - NO_REAL_INPUT - TESTED_APART == READ_BY_HAND


@pytest.mark.parametrize(
    "name",
    [pytest.param(v, marks=() if v in catalog.CORE else catalog.boundary_mark(v)) for v in CALLS],
)
@pytest.mark.usefixtures("_core_as_users_compile")
def test_jit_and_nested_vmap_match_eager_calls_and_bad_values_show(name):
    x, z, w, s = ARGS
    xs, settings = np.stack([x, 1.2 * x[::-1]]), np.array([s, 0.9, 0.7])
    inner = jax.vmap(case(name), (None, None, None, 0))
    run = jax.jit(jax.vmap(inner, (0, None, None, None)))
    batch = output(run(xs, z, w, settings), z)
    for i, j in np.ndindex(2, 3):
        assert relative_error(batch[i, j], numbers(name)(xs[i], z, w, settings[j])) < 1e-3

    for i in used_arguments(name):  # The same program, since compiling is most of the time.
        for bad in (np.nan, np.inf) if i < 2 else (np.nan, -1.0):
            args = [np.array(arg) for arg in (xs, z, w, settings)]
            args[i].flat[0] = bad
            result = run(*args)
            assert np.isnan(output(result, z)[0, 0]).any(), (i, bad)
            assert not (hasattr(result, "info") and result.info.converged[0, 0]), (i, bad)


@every_case
@pytest.mark.usefixtures("_core_as_users_compile")
def test_gradients_match_differences_and_lower_for_accelerators_at_full_precision(name):
    used = used_arguments(name)

    def scalar(*chosen):
        args = dict(enumerate(ARGS)) | dict(zip(used, chosen, strict=True))
        return jnp.sum(jnp.log1p(numbers(name)(*args.values()) ** 2))

    step, args = jax.jit(jax.value_and_grad(scalar, range(len(used)))), [ARGS[i] for i in used]
    with jax.enable_x64():  # One trace serves the gradients, the differences and the lowering.
        if name != "estimate_error_rate":  # It is a count, and promises no gradient.
            compare_gradients(step(*args)[1], lambda *v: step(*v)[0], args, rtol=2e-3, step=1e-6)
        program = jax.export.export(step, platforms=["cuda", "tpu"])(*args).mlir_module()
    assert "callback" not in program
    assert not re.search(r"bitcast_convert.*(f64.*i64|i64.*f64)", program)  # A TPU has none.
    products = re.findall("stablehlo.dot_general.*", program)
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.slow
def test_bad_traced_labels_and_masks():
    x, z, w, _ = ARGS
    fit = jax.jit(lambda y, mask, w: jaxtl.fit_logistic(x, y, num_classes=3, mask=mask, weights=w))
    for args in ((ids(x) - 1, w > 0, w), (ids(x), w < 0, w), (ids(x), w > 0, 0 * w)):
        model = fit(*args)
        assert np.isnan(model.coef).all() and not model.info.converged
        assert (model.predict(z) == -1).all()
    assert np.isnan(jax.grad(lambda tau: jaxtl.flattened_weights(w, tau=tau).sum())(2.0))


@pytest.mark.parametrize(
    "classify",
    [
        lambda x, *a, **k: jaxtl.fit_label_propagation(ring(ARGS[2]), *a, lam=0, **k).labels,
        lambda x, *a, **k: jaxtl.fit_poisson_learning(ring(ARGS[2]), *a, **k).labels,
        lambda x, *a, **k: jaxtl.fit_laplacian_ridge(x, *a, ring(ARGS[2]), lam=1, **k).predict(x),
        lambda x, *a, **k: jaxtl.fit_self_training(x, *a, **k).predict(x),
        lambda x, *a, **k: jaxtl.fit_cluster_labels(x, *a, num_clusters=4, **k).predict(x),
        lambda x, *a, **k: jaxtl.fit_gaussian_mixture(x, *a, **k).predict(x),
    ],
)
@pytest.mark.slow
def test_a_bad_traced_label_or_none_at_all_gives_no_class(classify):
    x = ARGS[0]
    run = jax.jit(lambda y, labeled: classify(x, y, labeled, num_classes=3))
    assert (run(np.where(LABELED, ids(x), -1), LABELED) >= 0).all()
    assert (run(ids(x) + 1, LABELED) == -1).all()
    assert (run(ids(x), LABELED & False) == -1).all()


@pytest.mark.slow
def test_a_bad_traced_task_gives_nan():
    x = ARGS[0]

    @jax.jit
    def run(task, new_task):
        model = jaxtl.fit_multitask_shared(x, targets(x), task, num_tasks=3, lam=1.0)
        return (
            model.info.converged,
            model.predict(x, new_task),
            jaxtl.multitask_risk(x[:, 0], task, num_tasks=3),
            jaxtl.easy_adapt_features(x, task, num_tasks=3),
        )

    for shift in (-1, 1):
        converged, *values = run(ids(x) + shift, ids(x))
        assert not converged and all(np.isnan(value).any() for value in values)
        np.testing.assert_array_equal(np.isnan(run(ids(x), ids(x) + shift)[1]), ids(x) == 1 + shift)


def test_training_lowers_for_accelerators():
    def objective(params, key):
        batch = jaxtl.sample_batch(key, ARGS[0], batch_size=8)
        return jnp.sum((batch - jaxtl.reverse_gradient(params)) ** 2)

    run = jax.jit(
        lambda p: jaxtl.train(objective, p, optimizer=optax.adam(0.1), num_steps=3).params
    )
    assert "callback" not in jax.export.export(run, platforms=["cuda", "tpu"])(1.0).mlir_module()


def test_import_is_light_and_leaves_the_configuration_alone():
    script = (
        "import sys, jax; before = dict(jax.config.values); import jaxtl;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "assert not {'matplotlib', 'pandas', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
