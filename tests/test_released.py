"""Programs written against a release keep working. ``released.json`` lists what they may use."""

import json
from pathlib import Path

import pytest

import jaxtl
from jaxtl._src.saving.migrations import VERSION
from tests import released

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "released.json").read_text())


@pytest.fixture(scope="module")
def current():
    files = (HERE / "saving" / "kept" / f"version-{VERSION}").iterdir()
    return released.describe({file.stem: jaxtl.load(file)["results"]["alone"] for file in files})


def accepts_the_same_calls(old, new):
    """Positional arguments keep their places, all keep their defaults, and new ones have one."""
    positional = [argument for argument in old if not argument.startswith("*")]
    added = [argument for argument in new if argument not in old]
    return (
        [a.partition("=")[0] for a in new[: len(positional)]]
        == [a.partition("=")[0] for a in positional]
        and all(a in new or any(b.startswith(f"{a}=") for b in new) for a in old)
        and all("=" in argument for argument in added)
    )


@pytest.mark.parametrize("owner", RELEASED)
def test_released_names_arguments_and_fields_remain(owner, current):
    for name, old in RELEASED[owner].items():
        new = current[owner][name]
        assert new is None if old is None else accepts_the_same_calls(old, new), (name, old, new)


def test_the_comparison_sees_a_break():
    old = ["x", "y", "*lam", "*tol=None"]
    assert accepts_the_same_calls(old, ["x", "y", "*lam=None", "*tol=None", "*key=None"])
    for new in (["y", "x", *old[2:]], old[:3], [*old[:3], "*tol=1"], [*old, "*key"]):
        assert not accepts_the_same_calls(old, new)
