"""Learning when the data you have is not the data you will meet."""

from jaxtl import datasets
from jaxtl._src.core.kernels import median_bandwidth, rbf_kernel, squared_mmd
from jaxtl._src.core.warning_types import ConvergenceWarning, OverlapWarning
from jaxtl._src.experiments.folds import kfold_masks
from jaxtl._src.experiments.sweep import sweep
from jaxtl._src.experiments.sweep_result import SweepResult
from jaxtl._src.models.iwls import fit_iwls
from jaxtl._src.models.kernel_features import fit_kernel_features
from jaxtl._src.models.logistic import fit_logistic
from jaxtl._src.objectives.labels import encode_labels
from jaxtl._src.objectives.losses import weighted_nll, weighted_risk
from jaxtl._src.objectives.penalties import l2_penalty
from jaxtl._src.objectives.weights import (
    effective_sample_size,
    flattened_weights,
    ratio_from_logits,
    relative_weights,
)
from jaxtl._src.ratios.diagnostics import shift_diagnostics
from jaxtl._src.ratios.kmm import fit_kmm
from jaxtl._src.ratios.logistic import fit_logistic_ratio
from jaxtl._src.ratios.tuned import fit_ratio
from jaxtl._src.transfer.covariate_shift import fit_covariate_shift

__all__ = [
    "ConvergenceWarning",
    "OverlapWarning",
    "SweepResult",
    "datasets",
    "effective_sample_size",
    "encode_labels",
    "fit_covariate_shift",
    "fit_iwls",
    "fit_kernel_features",
    "fit_kmm",
    "fit_logistic",
    "fit_logistic_ratio",
    "fit_ratio",
    "flattened_weights",
    "kfold_masks",
    "l2_penalty",
    "median_bandwidth",
    "ratio_from_logits",
    "rbf_kernel",
    "relative_weights",
    "shift_diagnostics",
    "squared_mmd",
    "sweep",
    "weighted_nll",
    "weighted_risk",
]
