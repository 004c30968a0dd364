"""Rewrites the manifest of an earlier format. No array is changed."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtl._src.base.results import OWN_TAGS
from jaxtl._src.saving import earlier  # noqa: F401  It gives the tags that only old files have.
from jaxtl._src.saving.nodes import tuple_names

Node = dict[str, Any]
Arrays = dict[str, np.ndarray]

# Version 1 stored a result under its class's name at that time. Its tag is that name in lower case
# with hyphens, except for these.
_RENAMED_IN_2 = {"Basis": "RatioBasis", "SweepResult": "Sweep", "_Map": "FeatureMap"}


def _from_1(node: Node) -> Node:
    if node["kind"] == "namedtuple" and not node["module"].startswith("jaxtl."):
        names = tuple_names(node["module"], node["type"])
        return {"kind": "namedtuple", **names, "fields": node["fields"]}
    if node["kind"] not in ("result", "namedtuple"):
        return node
    fields = {name.removeprefix("_"): value for name, value in dict(node["fields"]).items()}
    if node["type"] == "CovariateShiftFit":
        fields["estimate"] = None  # It kept the ratio at the source rows, but not its model.
    words = re.findall("[A-Z][a-z]*", _RENAMED_IN_2.get(node["type"]) or node["type"])
    return {"kind": "result", "tag": OWN_TAGS + "-".join(words).lower(), "fields": fields}


_RATIOS = (
    "density-quotient",
    "least-squares-ratio",
    "likelihood-ratio",
    "logistic-ratio",
    "tuned-ratio",
)
_TUNABLE = (
    *(f"{a}-{b}" for a in ("linear", "task", "shared") for b in ("regressor", "classifier")),
    "self-trained-classifier",
    "posterior-ratio",
)


_KNOTS_IN_4 = 17


_NOTHING = {"kind": "tuple", "items": []}
# For each version, the fields that a result gained, with the values that an earlier one gets.
_ADDED: dict[int, dict[str, Node]] = {
    3: {name: {"fences": None} for name in _RATIOS}
    | {name: {"settings": None, "cv": None} for name in _TUNABLE}
    | {
        "density-quotient": {"fences": None, "target_mask": None},
        "ratio-basis": {"knots": None},
        "covariate-shift-fit": {"reliable": None},
    },
    4: {
        "risk": {"unsupported": None},
        "shift-diagnostics": {"unsupported": None},
        "node-labels": {"offsets": None},
        "sweep": {"fits_converged": None},
    },
    5: {
        "column-code": {"zone": None},
        "adapted-fit": dict.fromkeys(("tested", "score_classes", "noise", "limits", "ranges"))
        | dict.fromkeys(("numbered", "reading", "checks"), _NOTHING)
        | {"uncalibrated": 0.0},
    },
    6: {
        "risk": {"metric": "", "num_labels": 0},
        "training": dict.fromkeys(("state", "validation_losses", "best_step")),
        "adapted-fit": {"reference": None},
    },
    7: {
        "column-code": {"num_common": 0},
        "semi-supervised-fit": {"reached": None},
        "reference": {"ids": _NOTHING},
        "training": {"aux": None},
        "ranges": {"log_sizes": None},
        "recalibration": {"floor": 0.0},
        "assessment": {"non_negative": False},
        "outcome": {"threshold": 0.5},
    },
}


def _to_4(name: str, fields: Node, arrays: Arrays) -> None:
    """Ratios no longer replace far cells. A classifier's gets strata for them, all empty."""

    def full(like: Node, value: float, resized: Callable[[tuple[int, ...]], Any]) -> Node:
        old = arrays[like["name"]]
        arrays[key := f"added {len(arrays)}"] = np.full(resized(old.shape), value, old.dtype)
        return like | {"name": key}

    if name in (*_RATIOS, "balancing-ratio"):
        del fields["fences"]
    if name in ("logistic-ratio", "tuned-ratio"):
        reach = full(fields["origin"], np.inf, tuple)
        ratios = full(fields["origin"], -1, lambda shape: (*shape[:-1], 2 * shape[-1]))
        far = {"reach": reach, "ratios": ratios}
        fields["far"] = {"kind": "result", "tag": "jaxtl/far-rows", "fields": far}
    if name == "ratio-basis" and fields["knots"] is None:  # Zeros say that no tail is long.
        fields["knots"] = full(fields["mean"], 0, lambda shape: (*shape, _KNOTS_IN_4))
    if name == "adapted-fit":
        fields["code_bounds"] = fields.pop("fences")


def _to_5(name: str, fields: Node, _: Arrays) -> None:
    """An adapted fit says what was not checked."""
    if name == "adapted-fit":
        if fields["power"] or not fields["marks_target"]:
            fields["checks"] = _NOTHING | {"items": ["Not checked: whether y given x has changed."]}
        fields["doubt"] = fields["doubt"].removeprefix("Not reliable. ")


def _to_6(name: str, fields: Node, arrays: Arrays) -> None:
    """An adapted fit's risk becomes one of its metrics, and an optimiser's state counts steps."""
    if name == "training":
        counted = {
            "optax_state": fields["opt_state"],
            "steps_taken": fields["info"]["fields"]["num_steps"],
        }
        fields["opt_state"] = {"kind": "result", "tag": "jaxtl/opt-state", "fields": counted}
    if name == "adapted-fit":
        risk, shift = fields.pop("risk"), fields["shift"]
        metric = "error_rate" if fields["outcome"]["fields"]["classes"] else "squared_error"
        num_labels = 0 if fields["power"] else len(arrays[fields["scores"]["name"]])
        risk["fields"] |= {"metric": metric, "num_labels": num_labels * fields["marks_target"]}
        gaps = [f"{gap:+.2g} sd" for gap in arrays[shift["fields"]["column_gaps"]["name"]]]
        shift["fields"] |= {"changes": _NOTHING | {"items": gaps}, "importance": None}
        shift["tag"] = "jaxtl/table-shift"
        fields["metrics"] = {"kind": "dict", "keys": [metric], "items": [risk]}


def _to_7(name: str, fields: Node, arrays: Arrays) -> None:
    """A far cell is held at its column's bound, and the second of two classes is positive."""
    if name in ("adapted-fit", "assessment"):
        fields["bounds"] = fields.pop("code_bounds")
        fields["parts"] = {"kind": "dict", "keys": [], "items": []}
        fields |= {"prediction_shift": None, "num_source": np.inf}
    if name == "outcome":
        two = fields["classes"] and len(arrays[fields["classes"]["name"]]) == 2
        fields["positive"] = 1 if two else None


_CHANGED = {4: _to_4, 5: _to_5, 6: _to_6, 7: _to_7}  # Each edits the fields in place.
VERSION = max(_ADDED)


def migrate(node: Any, version: int, arrays: Arrays) -> Any:
    """A tree of nodes of any known version, in the current one. Children are migrated first."""
    if not isinstance(node, dict):
        return node
    node = node | {
        k: [migrate(v, version, arrays) for v in node[k]] for k in {"keys", "items"} & {*node}
    }
    if "fields" in node:
        node["fields"] = {k: migrate(v, version, arrays) for k, v in dict(node["fields"]).items()}
    node = _from_1(node) if version == 1 else node
    if node.get("tag", "").startswith(OWN_TAGS):
        name = node["tag"].removeprefix(OWN_TAGS)
        for later in range(version + 1, VERSION + 1):
            node["fields"] |= _ADDED.get(later, {}).get(name, {})
            if later in _CHANGED:
                _CHANGED[later](name, node["fields"], arrays)
    return node
