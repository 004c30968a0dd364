"""What an accelerator needs, checked without one: in lowered programs, and on a second CPU."""

import os
import re
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxtl
from jaxtl._src.base import blocks
from jaxtl._src.base.warning_types import warn
from tests import catalog

PAIRWISE, LINEAR = 200_000, 10_000_000
ids = partial(jax.lax.iota, np.int32)
LARGE = {
    "kde_log_density": (PAIRWISE, lambda x, y: jaxtl.kde_log_density(x, x)),
    "knn_graph": (PAIRWISE, lambda x, y: jaxtl.knn_graph(x)),
    "fit_iwls": (LINEAR, jaxtl.fit_iwls),
    "squared_mmd": (PAIRWISE, lambda x, y: jaxtl.squared_mmd(x, x + 1)),
    "approximate": (PAIRWISE, lambda x, y: jaxtl.knn_graph(x, approximate=True)),
    "fit_transport": (40_000, lambda x, y: jaxtl.fit_transport(x, x + 1).transform_source(x)),
    "fit_kmm": (LINEAR // 10, lambda x, y: jaxtl.fit_kmm(x, x + 1, rank=64)),
    "fit_rulsif": (LINEAR // 10, lambda x, y: jaxtl.fit_rulsif(x, x + 1)),
    "fit_logistic_ratio": (LINEAR, lambda x, y: jaxtl.fit_logistic_ratio(x, x + 1)),
    "fit_covariate_shift": (LINEAR, lambda x, y: jaxtl.fit_covariate_shift(x, y, x + 1)),
    "fit_kernel_model": (LINEAR // 10, jaxtl.fit_kernel_model),
    "fit_coral": (LINEAR, lambda x, y: jaxtl.fit_coral(x, x + 1)),
    "estimate_risk": (LINEAR, lambda x, y: jaxtl.estimate_risk(x, y, x + 1)),
    "shift_test": (LINEAR, lambda x, y: jaxtl.shift_test(x, x + 1)),
    "fit_multitask_shared": (
        LINEAR,
        lambda x, y: jaxtl.fit_multitask_shared(x, y, ids(len(x)) % 5, num_tasks=5, lam=0.1),
    ),
}


def on_accelerator(jaxpr):
    """The equations that are lowered for one."""
    for eqn in jaxpr.eqns:
        yield eqn
        inner = [*jaxprs_in_params(eqn.params)]
        for one in inner[-1:] if eqn.params.get("branches_platforms") else inner:
            yield from on_accelerator(one)


@pytest.mark.parametrize(
    "name",
    [pytest.param(v, marks=pytest.mark.slow if i > 2 else ()) for i, v in enumerate(LARGE)],
)
def test_loops_are_short_and_blocks_bounded_on_an_accelerator(name):
    n, fn = LARGE[name]
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((n, 8), (n,)))
    eqns = [*on_accelerator(jax.make_jaxpr(fn)(*shapes).jaxpr)]
    assert max(eqn.params.get("length", 0) for eqn in eqns) <= 500
    if n <= PAIRWISE:
        assert max(v.aval.size for eqn in eqns for v in eqn.outvars) * 4 < 2 * 2**30


def test_each_platforms_branch_gives_the_float64_answer(monkeypatch):
    rng = np.random.default_rng(0)
    x, w, slots = rng.normal(size=(2501, 35)), rng.random(2501), rng.integers(-1, 7, 2501)
    monkeypatch.setattr(blocks, "_ACCELERATOR_ROWS", 1100)

    def run(x, w):
        return (
            blocks.gram(x, w),
            blocks.sum_by(x, slots, 7),
            blocks.sum_rows(lambda x, w: w @ x**-2, blocks.size(35, 9), x + 9, w, mode="edge"),
            blocks.map_rows(lambda x: x.sum(axis=1), blocks.size(35, 9), x),
            blocks.map_items(jax.numpy.sort, x.T, blocks._ACCELERATOR_ENTRIES // 4),
        )

    sums = [x[slots == i].sum(axis=0) for i in range(7)]
    expected = x.T * w @ x, sums, w @ (x + 9) ** -2, x.sum(axis=1), np.sort(x.T)
    for branch in ("cpu", "default"):
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda b=branch, **fns: fns[b]())
        with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
            for found, wanted in zip(jax.jit(partial(run))(x, w), expected, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def test_sums_into_a_few_slots_are_products_on_an_accelerator():
    def program(platform):
        run = jax.jit(lambda v, task: jaxtl.multitask_risk(v, task, num_tasks=3))
        lowered = jax.export.export(run, platforms=[platform])(np.ones(9), np.arange(9) % 3)
        return lowered.mlir_module()

    assert "scatter" in program("cpu") and "scatter" not in program("cuda") + program("tpu")


def test_the_main_call_uploads_each_table_once_and_a_sweep_too(monkeypatch):
    data, put, uploads = catalog.data(), jax.device_put, []

    def counted(tree, *args, **kwargs):
        leaves = jax.tree.leaves(tree)
        uploads.extend(v for v in leaves if isinstance(v, np.ndarray) and v.shape == (64, 4))
        return put(tree, *args, **kwargs)

    def fit(x, y, *, ridge):
        return jaxtl.fit_iwls(x, y, ridge=ridge).coef

    monkeypatch.setattr(jax, "device_put", counted)
    with jax.transfer_guard("disallow"):
        catalog.call("fit_covariate_shift", data)
    assert len(uploads) == 2
    with jax.transfer_guard_host_to_device("disallow"):
        jaxtl.sweep(fit, {"ridge": np.arange(6.0)}, chunk={"ridge": 2})(data["x"], data["y"])
    assert len(uploads) == 3


OTHERS = sorted(catalog.CALLS.keys() - catalog.REPRESENTATIVE - {"sweep"})


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(sorted(catalog.REPRESENTATIVE), marks=pytest.mark.slow),
        *(pytest.param(OTHERS[i::2], marks=pytest.mark.study) for i in range(2)),
    ],
)
def test_input_on_another_device_is_checked_and_fitted_there(names):
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    command = sys.executable, "-m", "tests.running.second_device", *names
    subprocess.run(command, env=os.environ | flags, check=True)


def test_a_tpu_is_not_told_to_enable_float64(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.warns(UserWarning, match="raise ridge, or run it in float64 on a CPU"):
        warn("raise ridge, or enable float64", UserWarning)


def test_a_full_device_is_not_a_damaged_file(tmp_path, monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    jaxtl.save(path := tmp_path / "line.npz", jaxtl.fit_iwls([0.0, 1.0], [1.0, 3.0]))
    monkeypatch.setattr(jax, "device_put", full)
    with pytest.raises(jax.errors.JaxRuntimeError, match=re.escape("RESOURCE_EXHAUSTED")):
        jaxtl.load(path)
