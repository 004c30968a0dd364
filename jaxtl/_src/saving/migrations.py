"""Rewrites the manifest of an earlier format, one version at a time. The arrays never change."""

from collections.abc import Callable
from typing import Any

from jaxtl._src.saving.nodes import tuple_names

Node = dict[str, Any]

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


def _from_1(node: Node) -> Node:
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
# Each of these fields is None in an older result, which then works as it did.
_ADDED_IN_3 = [
    *((f"jaxtl/{name}", "fences") for name in _RATIOS),
    *((f"jaxtl/{name}", field) for name in _TUNABLE for field in ("settings", "cv")),
    ("jaxtl/density-quotient", "target_mask"),
    ("jaxtl/ratio-basis", "knots"),
    ("jaxtl/covariate-shift-fit", "reliable"),
]


def _from_2(node: Node) -> Node:
    added = {field: None for tag, field in _ADDED_IN_3 if node.get("tag") == tag}
    return node | {"fields": node["fields"] | added} if added else node


_STEPS = {1: _from_1, 2: _from_2}
VERSION = len(_STEPS) + 1


def migrate(root: Any, version: int) -> Any:
    """A tree of nodes of any known version, in the current one."""
    for earlier in range(version, VERSION):
        root = _rewrite(root, _STEPS[earlier])
    return root


def _rewrite(node: Any, step: Callable[[Node], Node]) -> Any:
    if not isinstance(node, dict):
        return node
    children: Node = {k: [_rewrite(v, step) for v in node[k]] for k in {"keys", "items"} & {*node}}
    if "fields" in node:
        children["fields"] = {k: _rewrite(v, step) for k, v in dict(node["fields"]).items()}
    return step(node | children)
