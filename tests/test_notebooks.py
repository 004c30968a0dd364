"""Each notebook runs in a real kernel, draws its plots, and bears out its story."""

from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parent.parent / "examples" / "notebooks"
STORIES = {
    "covariate_shift": "errors['tuned'] < errors['KMM, learnt'] < errors['KMM at the start'] < 2",
    "own_model": "errors.max() > 2 * errors[1:].max() and [*log['fitted again']] == [0, 1, 0]",
    "few_labels": "scores['label propagation'] > scores['logistic regression'] + 0.05",
    "many_tasks": "errors['graph'] < errors['shared'] < errors[['separate', 'pooled']].min()",
}
STUDIES = {"few_labels"}  # It sweeps 75 graph solves.
NOTEBOOKS = [
    pytest.param(path, marks=pytest.mark.study if path.stem in STUDIES else pytest.mark.slow)
    for path in sorted(FOLDER.glob("*.ipynb"))
]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {STORIES[path.stem]}"))
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 3
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
