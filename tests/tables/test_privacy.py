"""What a saved file holds of the rows, and what still works without them."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import jaxtl
from jaxtl._src.tables.fitting.mixing import predict

N = 250
KEPT = Path(__file__).parents[1] / "saving" / "kept"


def customers(seed):
    rng = np.random.default_rng(seed)
    titles = np.where(np.arange(N) < 40, [f"keeper of bees {i}" for i in range(N)], "clerk")
    titles[:3], titles[-60:] = f"astronaut {seed}", "nurse"
    x = pd.DataFrame({"income": rng.lognormal(10 + seed / 5, 0.5, N), "age": rng.normal(40, 9, N)})
    x = x.assign(account=7_000_000 + N * seed + np.arange(N), title=titles)
    return x, x.income / 1e4 + np.sin(x.age / 5) + 2.0 * (x.title == "nurse") + rng.normal(size=N)


(X, Y), (T, TRUTH) = customers(0), customers(1)
FEW = TRUTH.where(np.arange(N) % 4 == 0)


def contents(path):
    """The manifest's text, and every number in it and in the arrays."""
    with np.load(path) as archive:
        arrays = dict(archive)
    text = json.dumps(json.loads(arrays.pop("manifest").item()))
    written = np.array(re.findall(r"\d+\.?\d*", text.replace(",0", "0")), float)
    numbers = [v.ravel() for v in arrays.values() if v.dtype.kind in "fiu"]
    return text, np.concatenate([written, *numbers])


@pytest.fixture(scope="module")
def fit():
    return jaxtl.adapt(X, Y, T, y_target=FEW)


@pytest.mark.parametrize("kind", ["fit", "assessment", "check"])
def test_a_file_holds_no_row_no_id_and_no_rare_text(fit, kind, tmp_path):
    result = {
        "fit": lambda: fit,
        "assessment": lambda: jaxtl.assess(X, Y, X.income / 1e4, T, T.income / 1e4, y_target=FEW),
        "check": lambda: fit.check(T, FEW),
    }[kind]()
    jaxtl.save(tmp_path / "shared.npz", {"inside": [result]})
    text, numbers = contents(tmp_path / "shared.npz")
    both = pd.concat([X, T])
    assert "keeper" not in text and "astronaut" not in text and "nurse" in text
    assert not np.isin(both.account, numbers).any()
    for column in (both.income, both.age):  # At most a median, and a middle for each model.
        assert np.isin(np.float32(column), np.float32(numbers[np.abs(numbers) < 1e9])).sum() < 5
    assert not np.isin([both.income.min(), both.income.max()], numbers).any()

    loaded = jaxtl.load(tmp_path / "shared.npz")["inside"][0]
    use = (lambda v: v.predict_interval(T)) if kind == "fit" else (lambda v: v.correct(T, TRUTH))
    np.testing.assert_array_equal(use(loaded), use(result))


def test_check_needs_the_rows_to_be_kept(fit, tmp_path):
    assert "'astronaut 1'" in fit.summary()
    jaxtl.save(tmp_path / "fit.npz", fit)
    with pytest.raises(ValueError, match="keep_rows=True"):
        jaxtl.load(tmp_path / "fit.npz").check(T)
    jaxtl.save(tmp_path / "fit.npz", fit, keep_rows=True)
    loaded = jaxtl.load(tmp_path / "fit.npz")
    assert loaded.summary() == fit.summary() and loaded.check(T).summary() == fit.check(T).summary()


@pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")
def test_a_file_of_format_6_checks_until_it_is_saved_again(tmp_path):
    old = jaxtl.load(KEPT / "version-6" / "adapted-prices.npz")["results"]["alone"]
    rows = old._reference.target.values.T
    assert old.check(rows).shift.p_value > 0.5
    jaxtl.save(tmp_path / "again.npz", old)
    assert np.isin(rows, contents(tmp_path / "again.npz")[1]).sum() <= 2 * 6  # Their quantiles.
    np.testing.assert_array_equal(
        jaxtl.load(tmp_path / "again.npz").predict(rows), old.predict(rows)
    )


def test_no_centre_of_a_kernel_is_a_row(fit):
    x, target = (np.array(v[["income", "age"]]) for v in (X, T))
    model = jaxtl.fit_kernel_model(x, Y)
    rows = model._evaluate(lambda own, x: own._squash.apply(x) @ own._kernel.metric, x)
    assert cdist(model._kernel.centers[:N], rows).min() > 1e-5

    ratio = jaxtl.fit_ratio(x[:, 1], target[:, 1] + 1)
    rows = (np.append(x[:, 1], target[:, 1] + 1) - ratio.origin.item()) - ratio._basis.mean.item()
    centers = ratio._basis.kernels._centers[0] * ratio._basis.scale.item()
    assert np.median(cdist(centers, rows[:, None]).min(axis=1)) > 1e-3

    errors = next(v for v in fit._models[-1].corrections.parts if v is not None)
    x = fit._read(T[FEW.notna()]).x
    own = fit._models[-1]
    x = np.hstack([predict(own.models, own.factors, x), x[:, errors.used]])
    rows = errors.model._evaluate(lambda own, x: own._squash.apply(x) @ own._kernel.metric, x)
    assert cdist(errors.model._kernel.centers, rows).min() > 1e-3


@pytest.mark.filterwarnings("ignore::jaxtl.OverlapWarning")
def test_the_mean_of_a_tiny_part_does_not_give_its_row_away(tmp_path):
    by = np.where(np.arange(N) == 7, "branch", "head office")
    found = jaxtl.assess(X, Y, X.income / 1e4, T, T.income / 1e4, by=by)
    jaxtl.save(tmp_path / "shared.npz", found)
    text, _ = contents(tmp_path / "shared.npz")
    assert f"to {T.income.drop(7).mean():,.0f}" in text and f"{T.income[7]:,.0f}" not in text
    assert set(found.parts["branch"].shift.changes[:2]) == {"too few values (not tested)"}
