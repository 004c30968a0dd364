"""What a user can name, annotate with and read in ``help``."""

import inspect
from pathlib import Path

import jaxtl
from jaxtl._src.saving.migrations import VERSION
from tests import catalog

KEPT = Path(__file__).parent / "saving" / "kept" / f"version-{VERSION}"
# Saved inside another result; no public call returns one.
PRIVATE_PARTS = {"boosted-trees", "level-effects"}


def kept(name):
    return jaxtl.load(KEPT / f"{name}.npz")["results"]["alone"]


def test_every_result_has_a_public_class():
    for file in KEPT.iterdir():
        kind = type(kept(file.stem))
        public = None if file.stem in PRIVATE_PARTS else kind
        assert getattr(jaxtl.types, kind.__name__, None) is public, file.stem
        assert issubclass(kind, jaxtl.Result)


def test_protocols_tell_the_kinds_apart():
    protocols = "Ratio", "Regressor", "Classifier", "Alignment"
    for name, expected in {
        "ratio": {"Ratio"},
        "kmm": set(),
        "iwls": {"Regressor"},
        "logistic": {"Regressor", "Classifier"},
        "coral": {"Alignment"},
        "shift-regressor": {"Ratio", "Regressor"},
        "shift-classifier": {"Ratio", "Regressor", "Classifier"},
    }.items():
        found = {p for p in protocols if isinstance(kept(name), getattr(jaxtl.types, p))}
        assert found == expected, name


def test_signatures_are_short():
    """An alias that is spelt out would bury the arguments in ``help``."""
    for name in catalog.FUNCTIONS:
        arguments = inspect.signature(getattr(jaxtl, name)).parameters.values()
        assert max(map(len, map(str, arguments))) < 100, name


def test_a_fit_with_a_limit_on_its_steps_has_a_tolerance():
    for name in catalog.FUNCTIONS:
        arguments = inspect.signature(getattr(jaxtl, name)).parameters
        assert ("tol" in arguments) == ("max_steps" in arguments), name
