"""Input that has broken other libraries, and invariances, for every function that they reach.

Each check says which functions it applies to, and compares with the function's result on clean
data. The values themselves are tested against independent solutions elsewhere.
"""

import re
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import jaxtl
from benchmarks.work import relative_error
from tests import catalog
from tests.catalog import M, N
from tests.helpers import compilations

CALLS = [name for name in catalog.CALLS if name not in catalog.NO_ROWS]
CLEAN = catalog.data()
PER_ROW = "x", "y", "ids", "task", "w", "labeled", "log_probs"
ESTIMATORS = {name for name in CALLS if re.match("fit_(ratio|[a-z]+_ratio|kmm|rulsif|kliep)", name)}
ESTIMATORS.remove("fit_posterior_ratio")
UNIT_FREE = ESTIMATORS | {
    *("rbf_kernel", "squared_mmd", "fit_kernel_features", "density_weights", "gaussian_graph"),
    *("fit_iwls", "shift_diagnostics", "fit_covariate_shift", "fit_gaussian_mixture"),
    *("fit_kernel_model", "fit_entropy_balancing", "estimate_risk", "shift_test"),
    "fit_multitask_shared tuned",
}
RETURN_FEATURES = {"easy_adapt_features", "fit_coral", "fit_transport", "fit_linear_transport"}
RETURN_FEATURES.add("smooth")
ONE_TABLE = {"median_bandwidth", "knn_graph", "gaussian_graph", "easy_adapt_features", "smooth"}
ONE_TABLE.add("fit_semi_supervised")
DRAW_ROWS = {  # Their folds, centres or starting points depend on the order of the rows.
    *("fit_ratio", "fit_kmm with rank", "fit_covariate_shift"),
    *("fit_kernel_features", "fit_cluster_labels", "estimate_risk"),
    *("fit_kernel_model", "fit_kernel_model for classes"),
    *("fit_multitask_shared tuned", "circular_risk", "fit_semi_supervised"),
}
ITERATIVE = {
    name: {"tol": 1e-9}
    for name in (ESTIMATORS - {"fit_kde_ratio"})
    | {"fit_logistic", "fit_label_propagation", "fit_poisson_learning", "fit_gaussian_mixture"}
    | {"fit_multitask_graph", "fit_multitask_shared", "fit_easy_adapt", "fit_posterior_ratio"}
    | {"fit_multitask_sparse", "fit_multitask_low_rank", "fit_transport"}
} | {"fit_cluster_labels": {}, "fit_self_training": {"threshold": 0.4}}
CHECKS = []


def check(*needs, only=CALLS, but=(), quick=False):
    """Registers a check of the functions that take any of ``needs``. Quick ones only raise."""

    def register(fn):
        for name in CALLS:
            takes = not needs or set(needs) & set(catalog.arguments(name))
            if takes and name in only and name not in but:
                marks = () if quick else catalog.boundary_mark(name)
                CHECKS.append(pytest.param(name, fn, id=f"{name}-{fn.__name__}", marks=marks))
        return fn

    return register


def run(name, data=CLEAN, **changes):
    data = data | changes
    found = catalog.output(catalog.call(name, data), data["z"])
    return np.asarray(found.toarray() if scipy.sparse.issparse(found) else found, float)


def tables(convert, data=CLEAN):
    return data | {"x": convert(data["x"]), "z": convert(data["z"])}


def assert_same(found, expected, tol=1e-5):
    assert np.isfinite(expected).all() and found.size == expected.size
    found = found.reshape(expected.shape)
    assert np.array_equal(found, expected) or relative_error(found, expected) <= tol


def assert_as_in_float64(name, data):
    """float32 gives float64's result, or says that it could not."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = run(name, data)
    with jax.enable_x64(), warnings.catch_warnings(action="ignore"):
        expected = run(name, data)
    gave_up = [str(w.message) for w in caught if w.category is jaxtl.ConvergenceWarning]
    assert all("float64" in message for message in gave_up)
    found, expected = found.clip(max=1e30), expected.clip(max=1e30)  # Each type caps a ratio.
    assert_same(found, expected, np.inf if gave_up else 0.02)
    return bool(gave_up)


def refuses(message, name, data=CLEAN, **changes):
    with pytest.raises((TypeError, ValueError), match=message):
        run(name, data, **changes)


def frame(x):
    return pd.DataFrame(x, columns=list("abcd"))


def spoiled(array, value, index):
    array = array.astype(float)
    array[index] = value
    return array


def taken(name, *keys):
    return [key for key in keys if key in catalog.arguments(name)]


@check("x")
def any_kind_of_table(name):
    expected = run(name)
    for dtype in (np.uint8, np.int16, np.int64, np.float16, jnp.bfloat16, object):
        assert_same(run(name, tables(lambda x, t=dtype: x.astype(t))), expected)
    for convert in (
        *(np.ndarray.tolist, np.asfortranarray, scipy.sparse.csr_matrix, scipy.sparse.coo_array),
        *(frame, lambda x: frame(x).astype("Int64"), lambda x: jnp.asarray(x, jnp.uint8)),
        *(lambda x: pl.from_pandas(frame(x)), lambda x: pa.table(frame(x))),
    ):
        assert_same(run(name, tables(convert)), expected)
    flags = tables(lambda x: x > 135)
    assert_same(run(name, flags), run(name, tables(np.float64, flags)))


@check("y", "ids", "w", "task", "labeled")
def any_kind_of_vector(name):
    whole = CLEAN | {"y": (20 + 5 * CLEAN["y"]).round(), "w": np.ceil(40 * CLEAN["w"]).clip(0, 255)}
    expected, keys = run(name, whole), taken(name, *PER_ROW[1:-1])
    for convert in (
        lambda v: v[:, None],
        lambda v: v.astype(bool if v.dtype == bool else np.uint8),
        lambda v: pd.Series(v, index=np.arange(N)[::-1]),
        *(np.ndarray.tolist, pl.Series, lambda v: pa.chunked_array([v])),
    ):
        for key in keys:
            assert_same(run(name, whole, **{key: convert(whole[key])}), expected)


@check("x")
def one_feature(name):
    data = catalog.data(d=1)
    assert_same(run(name, tables(np.ravel, data)), run(name, data))


@check("x", but=ONE_TABLE)
def columns_in_another_order(name):
    data = tables(frame)
    swapped = data["z"][list("bacd")]
    refuses(r"has columns \['[ab]', '[ab]'\] where", name, data, z=swapped)
    refuses(r"do not both have columns \['d'\]", name, data, z=data["z"][list("abc")])
    result = catalog.call(name, data)
    if any(hasattr(result, method) for method in ("predict", "ratio", "transform_source")):
        with pytest.raises(ValueError, match=r"has columns \['b', 'a'"):
            catalog.output(result, swapped)


@check("x", quick=True)
def a_text_column(name):
    for column in ("Ely", pd.Categorical(["Ely"] * N), pd.Timestamp(0), pd.Timedelta(1)):
        refuses(r"not numeric in columns \['b'\]", name, x=frame(CLEAN["x"]).assign(b=column))


@check("x", quick=True)
def a_sparse_table_too_large_to_hold(name):
    takers = "easy_adapt|covariate_shift|iwls|laplacian|logistic|shared|posterior|semi_sup|stack"
    message = "rows|features" if re.search(takers, name) else "is sparse"  # Its shape is wrong too.
    refuses(message, name, x=scipy.sparse.csr_array((10**5, 10**5)))


@check("x", "y", "w", quick=True)
def nan_or_inf(name):
    row = np.flatnonzero(CLEAN["labeled"])[3]
    for key in taken(name, "x", "z", "y", "w"):
        index = (row, 1)[: CLEAN[key].ndim]
        place = f"{row}, column 1" if key == "x" else r"\d+"
        for bad in (np.nan, np.inf):
            with np.errstate(invalid="ignore"):
                refuses(
                    f"has (nan|inf) at row {place}", name, **{key: spoiled(CLEAN[key], bad, index)}
                )
    if taken(name, "x"):
        missing = frame(CLEAN["x"]).astype("Int64")
        missing.iloc[row, 1] = pd.NA
        refuses(f"has nan at row {row}, column 1 .'b'", name, x=missing)


@check("mask")
def a_masked_row_is_a_deleted_one(name):
    mask = np.random.default_rng(1).permutation(N + 9) < N
    padded = {key: np.full((N + 9, *CLEAN[key].shape[1:]), np.nan) for key in PER_ROW}
    for key, array in padded.items():
        array[mask] = CLEAN[key]
    found = run(name, **padded, mask=mask)
    if len(np.atleast_1d(found)) == len(mask):
        assert not found[~mask].any()
        found = found[mask]
    assert_same(found, run(name), 2e-3)


@check("labeled")
def unlabelled_rows_may_hold_anything(name):
    junk = {key: np.where(CLEAN["labeled"], CLEAN[key], np.nan) for key in ("y", "ids")}
    assert_same(run(name, **junk), run(name))


@check("x")
def constant_collinear_and_repeated(name):
    def degenerate(x):
        x = np.tile(x[: len(x) // 2], (2, 1))
        return np.column_stack([x[:, 0] / 30, np.full(len(x), 0.1), x[:, 1] > 128, x[:, 1] <= 128])

    assert not assert_as_in_float64(name, tables(degenerate))


@check("x")
def more_features_than_rows(name):
    assert not assert_as_in_float64(name, tables(lambda x: x / 30, catalog.data(d=N + M + 8)))


def with_copies_and_an_outlier():
    x = CLEAN["x"].copy()
    x[:15], x[-1] = x[0], 1e4
    return CLEAN | {"x": x}


@check("x", but={"fit_unsupervised_transfer"})
def fifteen_copies_and_an_outlier(name):
    assert_as_in_float64(name, with_copies_and_an_outlier())


@pytest.mark.study
def test_transfers_scores_with_copies_and_an_outlier():
    """Its ``predict`` rests on the labels, which rounding decides where two scores tie."""
    found = catalog.call("fit_unsupervised_transfer", with_copies_and_an_outlier())
    with jax.enable_x64():
        expected = catalog.call("fit_unsupervised_transfer", with_copies_and_an_outlier())
    assert_same(np.asarray(found.scores), np.asarray(expected.scores), 0.02)


@check("graph")
def adjacency_is_symmetrised_and_never_negative(name):
    a = CLEAN["adjacency"]
    assert_same(run(name), run(name, adjacency=(a + a.T) / 2))
    refuses("non-negative", name, adjacency=-a)


@check(only={"fit_label_propagation", "fit_poisson_learning"})
def a_component_with_no_label(name):
    apart = np.arange(N) < 5
    data = {"adjacency": apart == apart[:, None], "labeled": CLEAN["labeled"] & ~apart}
    with pytest.warns(jaxtl.UnreachedWarning):
        fit = catalog.call(name, CLEAN | data)
    np.testing.assert_array_equal(fit.reached, ~apart)
    assert not hasattr(fit, "labels") or (fit.labels[:5] == -1).all()


@check("ids", quick=True)
def labels_that_are_not_ids(name):
    ids = CLEAN["ids"]
    for bad in (np.array(["a", "b", "c"])[ids], np.where(ids, 1, -1), ids + 1, ids / 2):
        refuses("encode_labels", name, ids=bad)


@check("ids", "task", but=["fit_label_shift"])  # It refuses, as its own tests show.
def a_class_or_task_with_one_row_or_none(name):
    first = np.arange(N) == np.flatnonzero(CLEAN["labeled"])[0]
    for key in taken(name, "ids", "task"):
        for ids in (np.where(first, 2, CLEAN[key] % 2), CLEAN[key] % 2):
            assert not assert_as_in_float64(name, CLEAN | {key: ids})


@check(only=ESTIMATORS | {"fit_covariate_shift"})
def source_equal_to_target(name):
    x = CLEAN["x"]
    weights = catalog.call(name, CLEAN | {"z": x}).weights
    assert np.abs(weights - 1).mean() < 0.15


@check(only=ESTIMATORS | {"fit_covariate_shift"})
def no_overlap(name):
    with pytest.warns(jaxtl.OverlapWarning):
        weights = catalog.call(name, CLEAN | {"z": CLEAN["z"] + 2000}).weights
    assert np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0


@check(quick=True)
def empty_mismatched_or_negative(name):
    for key in taken(name, "x", "z", "y", "w"):
        if (name, key) != ("stack_tasks", "z"):  # A task may have no rows.
            refuses("empty|shape|has 0", name, **{key: CLEAN[key][:0]})
    for key, bad, message in (
        ("z", CLEAN["z"][:, :3], "has [34] features but"),
        ("w", -CLEAN["w"], "non-negative"),
        ("labeled", np.zeros(N, bool), "False for every row"),
        ("mask", np.zeros(N, bool), "False for every row"),
    ):
        if taken(name, key):
            refuses(message, name, **{key: bad})


@check()
def the_same_call_twice(name):
    np.testing.assert_array_equal(run(name), run(name))


@check()
def new_data_of_the_same_shape_is_not_traced_again(name):
    run(name)
    with compilations() as compiled, jax.no_tracing():
        run(name, catalog.data(seed=1))
    assert not compiled


@check()
def saving_keeps_the_result_and_a_batch_of_them(name):
    result = catalog.call(name, tables(frame))
    with tempfile.TemporaryDirectory() as folder:
        for saved in (result, jax.tree.map(lambda leaf: jnp.asarray(np.stack([leaf] * 2)), result)):
            jaxtl.save(f"{folder}/result.npz", saved)
            loaded = jaxtl.load(f"{folder}/result.npz")
            assert jax.tree.structure(loaded) == jax.tree.structure(saved)
            np.testing.assert_array_equal(*(catalog.output(r, CLEAN["z"]) for r in (loaded, saved)))


@check(only=ITERATIVE)
def stops_where_it_is_told_to(name):
    with pytest.warns(jaxtl.ConvergenceWarning):
        fit = catalog.call(name, CLEAN, **ITERATIVE[name], max_steps=1)
    assert not fit.info.converged


@check(but=DRAW_ROWS)
def row_order(name):
    for seed in range(3):
        data, order = catalog.data(seed), np.random.default_rng(seed).permutation(N)
        data = tables(
            lambda x, s=seed: x + np.random.default_rng(s).random(x.shape), data
        )  # No ties.
        moved = {key: data[key][order] for key in PER_ROW}
        found = run(name, data, **moved, adjacency=data["adjacency"][order][:, order])
        expected = run(name, data)
        for axis in np.flatnonzero(np.isin(expected.shape, (N, N + 3))):
            expected = expected.take(np.r_[order, N : expected.shape[axis]], axis)
        assert_same(found, expected, 2e-3)


@check("x", but=RETURN_FEATURES)
def offsets(name):
    for seed in range(3):
        data, offset = (
            catalog.data(seed),
            np.random.default_rng(seed).integers(-(10**10), 10**10, 4),
        )
        assert_same(run(name, tables(offset.__add__, data)), run(name, data), 2e-3)


@check(only=UNIT_FREE)
def units(name):
    for seed in range(3):
        data, scale = catalog.data(seed), np.random.default_rng(seed).permutation([1e-3, 1, 7, 1e4])
        moved = tables(lambda x, scale=scale: (x + 1e6) * scale, data)
        assert_same(run(name, moved), run(name, data), 2e-3)


@pytest.mark.parametrize(("name", "verify"), sorted(CHECKS, key=lambda p: p.values[0]))
def test_pitfall(name, verify):
    verify(name)
