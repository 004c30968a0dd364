"""Files that earlier versions wrote, which are never rewritten, against what was seen in them."""

import collections
import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxtl
from jaxtl._src.base.results import OWN_TAGS, TYPES
from jaxtl._src.saving import earlier
from jaxtl._src.saving.migrations import VERSION
from tests import catalog
from tests.saving import specimens

KEPT = Path(__file__).with_name("kept")
FILES = sorted(KEPT.glob("*/*.npz"), key=lambda file: file.name)


def contents(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("manifest").item()), arrays


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_kept_file_opens_whole_and_gives_what_it_gave(file, tmp_path):
    old, arrays = contents(file)
    assert file.parent.name == f"version-{old['version']}"
    saved = jaxtl.load(file)
    found = specimens.observe(saved["results"])
    for name, expected in saved["seen"].items():
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], expected, err_msg=name)

    jaxtl.save(tmp_path / "again.npz", saved, keep_rows=True)
    manifest, again = contents(tmp_path / "again.npz")
    kept, written = (collections.Counter(a.tobytes() for a in v.values()) for v in (arrays, again))
    # Since format 4, a ratio replaces no cell, and a classifier's has strata for far ones.
    fences = re.findall(r'"fences": {"kind": "array", "name": "(\d+)"', json.dumps(old))
    assert set(kept - written) <= {arrays[name].tobytes() for name in fences}
    # Since format 6, a run's count of steps is in its optimiser's state too.
    added = [a for a in again.values() if a.tobytes() not in kept]
    assert all(np.isin(a, [np.inf, -1, 0]).all() and old["version"] < 4 for a in added)
    assert manifest["version"] == VERSION and not re.search(r'["./]_', json.dumps(manifest))


def test_every_type_of_result_is_in_a_kept_file_of_this_version():
    text = json.dumps([contents(file)[0] for file in (KEPT / f"version-{VERSION}").iterdir()])
    retired = {tag for tag, kinds in TYPES.items() if earlier.__name__ in kinds}
    own = {tag for tag in TYPES if tag.startswith(OWN_TAGS)}
    assert set(re.findall('"tag": "(.*?)"', text)) == own - retired
    text = json.dumps([contents(file)[0] for file in FILES])
    assert retired < set(re.findall('"tag": "(.*?)"', text))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_kept_result_still_works(version):
    def kept(name):
        return jaxtl.load(KEPT / f"version-{version}" / f"{name}.npz")["results"]["alone"]

    with pytest.raises(ValueError, match=r"has columns \['b', 'a'\]"):
        kept("shift-regressor").predict(pd.DataFrame(specimens.Z, columns=["b", "a"]))
    trained, go_on = kept("training"), {"optimizer": specimens.ADAM, "num_steps": 2}
    resumed = jaxtl.train(specimens.objective, trained.params, opt_state=trained.opt_state, **go_on)
    assert resumed.opt_state[0].count == 5
    assert jax.tree.structure(resumed) == jax.tree.structure(trained)


def test_a_fit_from_version_1_says_that_it_has_no_ratio_at_new_rows():
    fit = jaxtl.load(KEPT / "version-1" / "shift-regressor.npz")["results"]["alone"]
    with pytest.raises(ValueError, match="saved in format 1"):
        fit.ratio(specimens.Z)


def test_many_results_in_one_file_of_version_1():
    saved = jaxtl.load(KEPT / "version-1-together.npz")
    for name, expected in saved["outputs"].items():
        found = catalog.output(saved["results"][name], saved["z"])
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5, err_msg=name)
    assert saved["results"]["sweep"].mean("key").best()[0]["tau"] == 0
