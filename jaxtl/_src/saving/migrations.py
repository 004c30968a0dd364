"""Rewrites the manifest of an earlier format, one version at a time. No array is changed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtl._src.saving import earlier  # noqa: F401  It gives the tags that only old files have.
from jaxtl._src.saving.nodes import tuple_names

Node = dict[str, Any]
Arrays = dict[str, np.ndarray]

# Version 1 stored a result under its class's name at that time.
_TAGS_IN_2 = {
    "Alignment": "jaxtl/alignment",
    "Basis": "jaxtl/ratio-basis",
    "ClusterClassifier": "jaxtl/cluster-classifier",
    "CovariateShiftFit": "jaxtl/covariate-shift-fit",
    "DenseGraph": "jaxtl/dense-graph",
    "DensityQuotient": "jaxtl/density-quotient",
    "GaussianMixture": "jaxtl/gaussian-mixture",
    "Info": "jaxtl/info",
    "KernelFeatures": "jaxtl/kernel-features",
    "KernelMeanMatch": "jaxtl/kernel-mean-match",
    "LeastSquaresRatio": "jaxtl/least-squares-ratio",
    "LikelihoodRatio": "jaxtl/likelihood-ratio",
    "LinearClassifier": "jaxtl/linear-classifier",
    "LinearRegressor": "jaxtl/linear-regressor",
    "LogisticRatio": "jaxtl/logistic-ratio",
    "NodeLabels": "jaxtl/node-labels",
    "NodeScores": "jaxtl/node-scores",
    "PosteriorRatio": "jaxtl/posterior-ratio",
    "SelfTrainedClassifier": "jaxtl/self-trained-classifier",
    "SharedClassifier": "jaxtl/shared-classifier",
    "SharedRegressor": "jaxtl/shared-regressor",
    "ShiftData": "jaxtl/shift-data",
    "ShiftDiagnostics": "jaxtl/shift-diagnostics",
    "SparseGraph": "jaxtl/sparse-graph",
    "SweepResult": "jaxtl/sweep",
    "TaskClassifier": "jaxtl/task-classifier",
    "TaskRegressor": "jaxtl/task-regressor",
    "Training": "jaxtl/training",
    "TunedRatio": "jaxtl/tuned-ratio",
    "_Gaussians": "jaxtl/gaussians",
    "_Map": "jaxtl/feature-map",
}


def _from_1(node: Node, arrays: Arrays) -> Node:
    if node["kind"] == "namedtuple" and not node["module"].startswith("jaxtl."):
        names = tuple_names(node["module"], node["type"])
        return {"kind": "namedtuple", **names, "fields": node["fields"]}
    if node["kind"] not in ("result", "namedtuple"):
        return node
    fields = {name.removeprefix("_"): value for name, value in dict(node["fields"]).items()}
    if node["type"] == "CovariateShiftFit":
        fields["estimate"] = None  # It kept the ratio at the source rows, but not its model.
    return {"kind": "result", "tag": _TAGS_IN_2[node["type"]], "fields": fields}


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
_ADDED_IN_3 = [
    *((f"jaxtl/{name}", "fences") for name in _RATIOS),
    *((f"jaxtl/{name}", field) for name in _TUNABLE for field in ("settings", "cv")),
    ("jaxtl/density-quotient", "target_mask"),
    ("jaxtl/ratio-basis", "knots"),
    ("jaxtl/covariate-shift-fit", "reliable"),
]


def _from_2(node: Node, arrays: Arrays) -> Node:
    added = {field: None for tag, field in _ADDED_IN_3 if node.get("tag") == tag}
    return node | {"fields": node["fields"] | added} if added else node


_KNOTS_IN_4 = 17
_ADDED_IN_4 = {
    "risk": "unsupported",
    "shift-diagnostics": "unsupported",
    "node-labels": "offsets",
    "sweep": "fits_converged",
}


def _from_3(node: Node, arrays: Arrays) -> Node:
    """Ratios no longer replace far cells. A classifier's gets strata for them, all empty."""
    if not node.get("tag", "").startswith("jaxtl/"):
        return node
    name, fields = node["tag"].removeprefix("jaxtl/"), dict(node["fields"])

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
    if name in _ADDED_IN_4:
        fields[_ADDED_IN_4[name]] = None
    if name == "adapted-fit":
        fields["code_bounds"] = fields.pop("fences")
    return node | {"fields": fields}


def _from_4(node: Node, arrays: Arrays) -> Node:
    """An adapted fit gains parts that an earlier one does without."""
    if node.get("tag") == "jaxtl/column-code":
        return node | {"fields": node["fields"] | {"zone": None}}
    if node.get("tag") != "jaxtl/adapted-fit":
        return node
    fields, nothing = dict(node["fields"]), {"kind": "tuple", "items": []}
    fields |= dict.fromkeys(("tested", "score_classes", "noise", "limits", "ranges")) | {
        "uncalibrated": 0.0
    }
    fields |= dict.fromkeys(("numbered", "reading", "checks"), nothing)
    if fields["power"] or not fields["marks_target"]:
        fields["checks"] = nothing | {"items": ["Not checked: whether y given x has changed."]}
    fields["doubt"] = fields["doubt"].removeprefix("Not reliable. ")
    return node | {"fields": fields}


def _from_5(node: Node, arrays: Arrays) -> Node:
    """An adapted fit's risk becomes one of its metrics, and an optimiser's state counts steps."""
    fields = dict(node.get("fields", ()))
    if node.get("tag") == "jaxtl/risk":
        fields |= {"metric": "", "num_labels": 0}
    elif node.get("tag") == "jaxtl/training":
        counted = {
            "optax_state": fields["opt_state"],
            "steps_taken": fields["info"]["fields"]["num_steps"],
        }
        fields["opt_state"] = {"kind": "result", "tag": "jaxtl/opt-state", "fields": counted}
        fields |= dict.fromkeys(("state", "validation_losses", "best_step"))
    elif node.get("tag") == "jaxtl/adapted-fit":
        risk, shift = fields.pop("risk"), fields["shift"]
        name = "error_rate" if fields["outcome"]["fields"]["classes"] else "squared_error"
        num_labels = 0 if fields["power"] else len(arrays[fields["scores"]["name"]])
        risk["fields"] |= {"metric": name, "num_labels": num_labels * fields["marks_target"]}
        gaps = [f"{gap:+.2g} sd" for gap in arrays[shift["fields"]["column_gaps"]["name"]]]
        shift["fields"] |= {"changes": {"kind": "tuple", "items": gaps}, "importance": None}
        fields["shift"] = shift | {"tag": "jaxtl/table-shift"}
        fields |= {"metrics": {"kind": "dict", "keys": [name], "items": [risk]}, "reference": None}
    return node | {"fields": fields} if fields else node


_ADDED_IN_7: dict[Any, Node] = {
    "jaxtl/column-code": {"num_common": 0},
    "jaxtl/semi-supervised-fit": {"reached": None},
    "jaxtl/reference": {"ids": {"kind": "tuple", "items": []}},
    "jaxtl/training": {"aux": None},
    "jaxtl/ranges": {"log_sizes": None},
    "jaxtl/recalibration": {"floor": 0.0},
    "jaxtl/assessment": {"non_negative": False},
}


def _from_6(node: Node, arrays: Arrays) -> Node:
    """A far cell is held at its column's bound, where it was taken for a gap. Some fields are new."""
    fields = dict(node.get("fields", ())) | _ADDED_IN_7.get(node.get("tag"), {})
    if node.get("tag") in ("jaxtl/adapted-fit", "jaxtl/assessment"):
        fields["bounds"], nothing = (
            fields.pop("code_bounds"),
            {"kind": "dict", "keys": [], "items": []},
        )
        fields |= {"prediction_shift": None, "parts": nothing, "num_source": np.inf}
    if node.get("tag") == "jaxtl/outcome":
        two = fields["classes"] and len(arrays[fields["classes"]["name"]]) == 2
        fields |= {"positive": 1 if two else None, "threshold": 0.5}
    return node | {"fields": fields} if fields else node


_STEPS = {1: _from_1, 2: _from_2, 3: _from_3, 4: _from_4, 5: _from_5, 6: _from_6}
VERSION = len(_STEPS) + 1


def migrate(root: Any, version: int, arrays: Arrays) -> Any:
    """A tree of nodes of any known version, in the current one."""
    for step in range(version, VERSION):
        root = _rewrite(root, functools.partial(_STEPS[step], arrays=arrays))
    return root


def _rewrite(node: Any, step: Callable[[Node], Node]) -> Any:
    if not isinstance(node, dict):
        return node
    children: Node = {k: [_rewrite(v, step) for v in node[k]] for k in {"keys", "items"} & {*node}}
    if "fields" in node:
        children["fields"] = {k: _rewrite(v, step) for k, v in dict(node["fields"]).items()}
    return step(node | children)
