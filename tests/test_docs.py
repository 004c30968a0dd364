"""The code in the README, the manual and the examples runs."""

import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtl

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


FRAMEWORKS = ROOT / "docs" / "frameworks.md"


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run_code(page, blocks):
    variables = {"__name__": "__main__"}
    exec(compile("\n".join(blocks), page, "exec"), variables)
    return variables


@pytest.fixture(autouse=True)
def _default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != FRAMEWORKS], ids=lambda p: p.name
)
def test_code_blocks_print_finite_results(page, capsys):
    found = run_code(page, blocks(page))
    printed = capsys.readouterr().out
    assert printed
    assert not re.search(r"\b(nan|inf)\b", printed)
    if page.name == "training.md":  # It says that either penalty rescues the target.
        unaligned, *aligned = found["accuracies"].ravel()
        assert unaligned < 0.7 and min(aligned) > 0.9


@pytest.mark.parametrize(("block", "module"), list(enumerate(["flax.nnx", "equinox"])))
def test_every_recipe_does_its_job_in_each_framework(block, module):
    pytest.importorskip(module, exc_type=ImportError)  # Flax can lag behind the newest JAX.
    code = blocks(FRAMEWORKS)
    found = run_code(FRAMEWORKS, [code[block], *code[2:]])
    truth = found["data"].ratio
    assert np.abs(found["ratio"] - truth).mean() < 0.25 * np.abs(1 - truth).mean()
    assert found["target_errors"][1] < 0.7 * found["target_errors"][0]
    assert found["accuracies"][0] < 0.8 and found["accuracies"][1] > 0.95
    assert found["middle_errors"][1] < 0.01 < found["middle_errors"][0]


def test_links_lead_to_files():
    for page in PAGES:
        for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page, link)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Returns an example's variables and the percentages that it printed."""
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "plot.png")])

    def run(name):
        variables = runpy.run_path(str(ROOT / "examples" / name))
        assert (tmp_path / "plot.png").exists() == ("plt" in variables)
        return variables, list(map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out)))

    return run


def test_clinic_example(run_example):
    errors = run_example("clinic.py")[0]["errors"]
    assert errors["adapt"] < errors["boosted trees"]


@pytest.mark.study
def test_paper_table_example(run_example):
    variables, _ = run_example("paper_table.py")
    grid = variables["grid"] | {"estimator": {"logistic": jaxtl.fit_logistic_ratio}, "n": [200]}
    result = jaxtl.sweep(variables["trial"], grid, static="n")().mean("fold")
    tuned = result.select("strength", lambda losses: losses["validation"]).mean("seed")
    plain, *weighted = tuned.value["test"].ravel()
    assert max(weighted) < 0.8 * plain


def test_picture_example(run_example):
    errors = run_example("picture.py")[0]["result"].value["error"]
    assert errors[-1] < errors[0] / 2


def test_embeddings_example(run_example):
    plain, adapted, *_ = run_example("embeddings.py")[1]
    assert adapted > plain + 3


def test_digits_example(run_example):
    plain, adapted = run_example("digits.py")[1]
    assert adapted < 0.45 * plain


def test_two_moons_example(run_example):
    variables, percentages = run_example("two_moons.py")
    accuracy = dict(zip(variables["classes"], percentages, strict=True))
    for name in ("label propagation", "Poisson learning", "Laplacian ridge"):
        assert accuracy[name] > accuracy["supervised"] + 5


def test_few_labels_example(run_example):
    (accuracy,) = run_example("few_labels_sweep.py")[1]
    assert accuracy > 90


@pytest.mark.study
def test_weighting_example(run_example):
    result = run_example("flattened_vs_relative.py")[0]["result"].mean("key")
    # From an independent float64 simulation of 1,000 trials.
    for tau, error in {0: 0.311, 0.5: 0.101, 1: 0.099}.items():
        ours = result.sel(strength=tau).value["cubic"]["flattened (EIW-LS)"]
        assert ours == pytest.approx(error, rel=0.05)


@pytest.mark.study
def test_few_target_labels_example(run_example):
    accuracy = run_example("few_target_labels.py")[0]["accuracy"]
    for name in ("pooled", "EasyAdapt", "posterior ratio"):
        assert accuracy[name][0] > max(
            accuracy["target only"][0], accuracy["source only"][0] - 0.02
        )
        assert accuracy[name][-1] > accuracy["source only"][-1] + 0.05


@pytest.mark.study
def test_layer_transfer_example(run_example):
    variables, _ = run_example("layer_transfer.py")
    transfer, scratch = variables["transfer"].mean(axis=1), variables["scratch"].mean(axis=1)
    assert transfer[0].max() > scratch[0] > 30  # Chance is 20%.
    assert (transfer[1] > transfer[0] + 5).all()


@pytest.mark.study
def test_resnet_example(monkeypatch, tmp_path):
    pytest.importorskip("huggingface_hub")
    script = str(ROOT / "examples" / "fine_tune_resnet.py")
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"Download model\.safetensors from"):
        runpy.run_path(script)
    monkeypatch.setattr(sys, "argv", ["example"])
    accuracies = runpy.run_path(script)["accuracies"]
    assert min(accuracies.values()) > 0.3 and max(accuracies.values()) > 0.75  # Chance is 0.1.


def test_task_similarity_example(run_example):
    variables, _ = run_example("task_similarity.py")
    group, errors = variables["group"], variables["history"][:, 1]
    assert (group[np.nanargmax(variables["similarity"], axis=1)] == group).all()
    assert errors[-1] < errors[0] / 2


def test_the_api_page_lists_every_public_name_once():
    listed = re.findall(r"auto(?:function|class):: (\w+)", (ROOT / "docs/api.md").read_text())
    assert sorted(listed) == sorted({*jaxtl.__all__} - {"datasets", "plot", "types"})
