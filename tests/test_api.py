"""Every public function under jit, vmap and grad, and lowered for accelerators."""

import inspect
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
from tests.helpers import assert_gradients, domains

pytestmark = pytest.mark.slow

# A case takes any of: source rows x, target rows z, weights w and a setting s in (0, 1).
CASES = {
    "rbf_kernel": lambda x, z, s: jaxtl.rbf_kernel(x, z, bandwidth=4 * s),
    "median_bandwidth": lambda x: jaxtl.median_bandwidth(x),
    "squared_mmd": lambda x, z, w, s: jaxtl.squared_mmd(x, z, bandwidth=4 * s, weights=w),
    "fit_kernel_features": lambda x, s: jaxtl.fit_kernel_features(
        x, num_features=9, bandwidth=4 * s
    ),
    "flattened_weights": lambda w, s: jaxtl.flattened_weights(w, tau=s),
    "relative_weights": lambda w, s: jaxtl.relative_weights(w, alpha=s),
    "ratio_from_logits": lambda x, s: jaxtl.ratio_from_logits(x[:, 0], num_source=s, num_target=3),
    "effective_sample_size": lambda w: jaxtl.effective_sample_size(w),
    "weighted_risk": lambda x, w: jaxtl.weighted_risk(x[:, 0] ** 2, weights=w),
    "weighted_nll": lambda x, w: jaxtl.weighted_nll(x, ids(x), likelihood="categorical", weights=w),
    "l2_penalty": lambda x, z: jaxtl.l2_penalty([x, z]),
    "fit_iwls": lambda x, w, s: jaxtl.fit_iwls(x, targets(x), weights=w, ridge=s),
    "fit_logistic": lambda x, w, s: jaxtl.fit_logistic(
        x, ids(x), num_classes=3, weights=w, ridge=s
    ),
    "fit_logistic_ratio": lambda x, z, s: jaxtl.fit_logistic_ratio(x, z, ridge=s),
    "fit_kmm": lambda x, z, s: jaxtl.fit_kmm(x, z, bandwidth=2.0, ridge=4 * s),
    "fit_kmm with rank": lambda x, z, s: jaxtl.fit_kmm(x, z, bandwidth=2.0, ridge=4 * s, rank=9),
    "fit_rulsif": lambda x, z, s: jaxtl.fit_rulsif(x, z, alpha=s, centers=9),
    "fit_kliep": lambda x, z, s: jaxtl.fit_kliep(x, z, bandwidth=4 * s, centers=9),
    "fit_kde_ratio": lambda x, z, s: jaxtl.fit_kde_ratio(x, z, bandwidth=2 * s),
    "fit_ratio": lambda x, z: jaxtl.fit_ratio(x, z),
    "shift_diagnostics": lambda x, z, w: jaxtl.shift_diagnostics(x, z, w),
    "fit_covariate_shift": lambda x, z, w, s: jaxtl.fit_covariate_shift(
        x, targets(x), z, ratio=w, taus=s, ridges=[0.01, 10.0]
    ),
    "kde_log_density": lambda x, z, s: jaxtl.kde_log_density(z, x, bandwidth=2 * s),
    "density_weights": lambda x, z: jaxtl.density_weights(x, z),
    "knn_graph": lambda x, s: jaxtl.knn_graph(x, bandwidth=2 * s),
    "gaussian_graph": lambda x, s: jaxtl.gaussian_graph(x, bandwidth=2 * s),
    "laplacian_penalty": lambda x, w: jaxtl.laplacian_penalty(x, ring(w)),
    "predict_from_neighbors": lambda x, z: jaxtl.predict_from_neighbors(x, targets(x), z),
    "fit_label_propagation": lambda x, w, s: jaxtl.fit_label_propagation(
        ring(w), x, LABELED, lam=s
    ),
    "fit_poisson_learning": lambda w: jaxtl.fit_poisson_learning(
        ring(w), ids(w), LABELED, num_classes=3
    ),
    "fit_laplacian_ridge": lambda x, w, s: jaxtl.fit_laplacian_ridge(
        x, targets(x), LABELED, ring(w), lam=s
    ),
    "fit_self_training": lambda x, s: jaxtl.fit_self_training(
        x, ids(x), LABELED, num_classes=3, threshold=0.4, ridge=s / 9
    ),
    "fit_cluster_labels": lambda x: jaxtl.fit_cluster_labels(
        x, ids(x), LABELED, num_classes=3, num_clusters=4
    ),
    "fit_gaussian_mixture": lambda x, s: jaxtl.fit_gaussian_mixture(
        x, ids(x), LABELED, num_classes=3, unlabeled_weight=s
    ),
    "stack_tasks": lambda x, z: jaxtl.fit_iwls(
        *jaxtl.stack_tasks([(x, targets(x)), (z, targets(z))])[:2]
    ),
    "multitask_risk": lambda x, w: jaxtl.multitask_risk(x[:, 0], ids(x), num_tasks=4, weights=w),
    "pooling_weights": lambda w, s: jaxtl.pooling_weights(120, 9, source_share=s, source_weights=w),
    "task_graph_penalty": lambda x, w: jaxtl.task_graph_penalty([x[:3]], similarity(w)),
    "agreement_penalty": lambda x, z: jaxtl.agreement_penalty(x[:90], z),
    "easy_adapt_features": lambda x: jaxtl.easy_adapt_features(x, ids(x) % 2),
    "fit_multitask_graph": lambda x, w, s: jaxtl.fit_multitask_graph(
        x, targets(x), ids(x), similarity(w), lam=s, ridge=s
    ),
    "fit_multitask_shared": lambda x, w, s: jaxtl.fit_multitask_shared(
        x, ids(x), np.arange(120) % 2, num_tasks=2, lam=s / 9, num_classes=3, weights=w
    ),
    "fit_easy_adapt": lambda x, z, s: jaxtl.fit_easy_adapt(
        x[:2], targets(x)[:2], x[2:], targets(x)[2:], lam=s, x_unlabeled=z, agreement=s
    ),
    "fit_posterior_ratio": lambda x, w, s: jaxtl.fit_posterior_ratio(
        x, ids(x), x, l1=s / 9, source_coef=x[:3], weights=w
    ),
    "fit_subspace_alignment": lambda x, z: jaxtl.fit_subspace_alignment(x, z, num_components=2),
    "fit_coral": lambda x, z, s: jaxtl.fit_coral(x, z, ridge=s),
    "fit_tca": lambda x, z, s: jaxtl.fit_tca(x, z, num_components=2, ridge=s, kernel_features=9),
    "sweep": lambda w, s: jaxtl.sweep(jaxtl.flattened_weights, {"tau": s * jnp.ones(2)})(w).value,
}
NO_REAL_INPUT = {"encode_labels", "kfold_masks", "save", "load"}
# These promise other things of bad values or of gradients, and their own tests transform them.
TESTED_APART = {"train", "sample_batch", "reverse_gradient"}
ARGS = *domains(shift=0.7), np.random.default_rng(0).lognormal(size=120), np.float64(0.4)
LABELED = np.arange(120) % 4 == 0
every_case = pytest.mark.parametrize("name", CASES)


def ids(x):
    return np.arange(len(x)) % 3


def targets(x):
    return jnp.sin(x[:, 0]) + x[:, 1]


def ring(w):
    return jaxtl.Graph.from_edges(np.arange(120), np.arange(1, 121) % 120, w, num_nodes=120)


def similarity(w):
    return w[:9].reshape(3, 3)[::-1]  # The first entry must be off the diagonal.


def output(result, z):
    """Class ids have no gradient, so clusters are judged by their centres."""
    return result.centers if hasattr(result, "cluster_labels") else catalog.output(result, z)


def used_arguments(name):
    return ["xzws".index(argument) for argument in inspect.signature(CASES[name]).parameters]


def case(name):
    return lambda *args: CASES[name](*(args[i] for i in used_arguments(name)))


def numbers(name):
    return lambda *args: output(case(name)(*args), ARGS[1])


def test_every_public_function_has_a_case():
    assert {name.split()[0] for name in CASES} | NO_REAL_INPUT | TESTED_APART == catalog.FUNCTIONS
    assert {name for name in vars(jaxtl) if not name.startswith("_")} == set(jaxtl.__all__)


@every_case
def test_jit_and_nested_vmap_match_eager_calls(name):
    x, z, w, s = ARGS
    xs, settings = np.stack([x, 1.2 * x[::-1]]), np.array([s, 0.9, 0.7])
    inner = jax.vmap(case(name), (None, None, None, 0))
    batch = output(jax.jit(jax.vmap(inner, (0, None, None, None)))(xs, z, w, settings), z)
    for i, j in np.ndindex(2, 3):
        assert relative_error(batch[i, j], numbers(name)(xs[i], z, w, settings[j])) < 1e-3


@every_case
def test_gradients_match_differences_in_float64(name):
    used = used_arguments(name)
    if name == "fit_covariate_shift":
        used.remove(1)  # With a given ratio, the target rows enter only the diagnostics.

    def scalar(*chosen):
        args = dict(enumerate(ARGS)) | dict(zip(used, chosen, strict=True))
        return jnp.sum(jnp.log1p(numbers(name)(*args.values()) ** 2))

    with jax.enable_x64():
        assert_gradients(scalar, scalar, [ARGS[i] for i in used], rtol=2e-3, step=1e-6)


@every_case
def test_a_bad_traced_value_gives_nan_and_no_convergence(name):
    run = jax.jit(case(name))
    for i in used_arguments(name):
        for bad in (np.nan, np.inf) if i < 2 else (np.nan, -1.0):
            args = [np.array(arg) for arg in ARGS]
            args[i].flat[0] = bad
            result = run(*args)
            assert np.isnan(output(result, ARGS[1])).any(), (i, bad)
            assert not (hasattr(result, "info") and result.info.converged), (i, bad)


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
def test_a_bad_traced_label_or_none_at_all_gives_no_class(classify):
    x = ARGS[0]
    run = jax.jit(lambda y, labeled: classify(x, y, labeled, num_classes=3))
    assert (run(np.where(LABELED, ids(x), -1), LABELED) >= 0).all()
    assert (run(ids(x) + 1, LABELED) == -1).all()
    assert (run(ids(x), LABELED & False) == -1).all()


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


@every_case
def test_lowers_for_accelerators_at_full_precision(name):
    step = jax.jit(jax.value_and_grad(lambda *args: numbers(name)(*args).sum(), range(4)))
    program = jax.export.export(step, platforms=["cuda", "tpu"])(*ARGS).mlir_module()
    assert "callback" not in program
    products = re.findall("stablehlo.dot_general.*", program)
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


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
