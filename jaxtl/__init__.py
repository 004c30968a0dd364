"""Learning when the data you have is not the data you will meet."""

from jaxtl import datasets, plot, types
from jaxtl._src.alignment.coral import fit_coral
from jaxtl._src.alignment.subspace import fit_subspace_alignment
from jaxtl._src.alignment.tca import fit_tca
from jaxtl._src.alignment.transport import fit_linear_transport, fit_transport
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.warning_types import ConvergenceWarning, OverlapWarning, UnreachedWarning
from jaxtl._src.covariate_shift.fit import fit_covariate_shift
from jaxtl._src.evaluation.circular import circular_risk
from jaxtl._src.evaluation.confidence import estimate_error_rate
from jaxtl._src.evaluation.conformal import conformal_threshold
from jaxtl._src.evaluation.risk import estimate_risk
from jaxtl._src.evaluation.shift import shift_test
from jaxtl._src.geometry.density import kde_log_density
from jaxtl._src.geometry.graph import Graph
from jaxtl._src.geometry.kernels import median_bandwidth, rbf_kernel, squared_mmd
from jaxtl._src.inputs.labels import encode_labels
from jaxtl._src.inputs.sparse import sparse_rows
from jaxtl._src.models.iwls import fit_iwls
from jaxtl._src.models.kernel_features import fit_kernel_features
from jaxtl._src.models.kernel_model import fit_kernel_model
from jaxtl._src.models.logistic import fit_logistic
from jaxtl._src.multitask.fits import fit_multitask_graph, fit_multitask_shared
from jaxtl._src.multitask.joint import fit_multitask_low_rank, fit_multitask_sparse
from jaxtl._src.multitask.tasks import multitask_risk, pooling_weights, stack_tasks
from jaxtl._src.objectives.adversarial import reverse_gradient
from jaxtl._src.objectives.information import information_penalty
from jaxtl._src.objectives.losses import weighted_nll, weighted_risk
from jaxtl._src.objectives.penalties import (
    agreement_penalty,
    l2_penalty,
    laplacian_penalty,
    task_graph_penalty,
)
from jaxtl._src.objectives.weights import (
    density_weights,
    effective_sample_size,
    flattened_weights,
    ratio_from_logits,
    relative_weights,
)
from jaxtl._src.ratios.balancing import fit_entropy_balancing
from jaxtl._src.ratios.diagnostics import shift_diagnostics
from jaxtl._src.ratios.kde import fit_kde_ratio
from jaxtl._src.ratios.kliep import fit_kliep
from jaxtl._src.ratios.kmm import fit_kmm
from jaxtl._src.ratios.label_shift import fit_label_shift
from jaxtl._src.ratios.logistic import fit_logistic_ratio
from jaxtl._src.ratios.rulsif import fit_rulsif
from jaxtl._src.ratios.tuned import fit_ratio
from jaxtl._src.saving.files import load, save
from jaxtl._src.semisupervised.clusters import fit_cluster_labels
from jaxtl._src.semisupervised.graphs import gaussian_graph, knn_graph, predict_from_neighbors
from jaxtl._src.semisupervised.laplacian_ridge import fit_laplacian_ridge
from jaxtl._src.semisupervised.mixture import fit_gaussian_mixture
from jaxtl._src.semisupervised.propagation import (
    fit_label_propagation,
    fit_poisson_learning,
    smooth,
)
from jaxtl._src.semisupervised.self_training import fit_self_training
from jaxtl._src.semisupervised.tuned import fit_semi_supervised
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.sweeps.sweep import sweep
from jaxtl._src.tables.adapt import adapt
from jaxtl._src.tables.assess import assess
from jaxtl._src.tables.reading.encoder import fit_table_encoder
from jaxtl._src.training.batches import sample_batch
from jaxtl._src.training.convex import minimize
from jaxtl._src.training.train import train
from jaxtl._src.transfer.easy_adapt import easy_adapt_features, fit_easy_adapt
from jaxtl._src.transfer.posterior_ratio import fit_posterior_ratio
from jaxtl._src.transfer.unsupervised import fit_unsupervised_transfer
from jaxtl._src.validation.folds import kfold_masks

__all__ = [
    "ConvergenceWarning",
    "Graph",
    "Info",
    "OverlapWarning",
    "Result",
    "SweepResult",
    "UnreachedWarning",
    "adapt",
    "agreement_penalty",
    "assess",
    "circular_risk",
    "conformal_threshold",
    "datasets",
    "density_weights",
    "easy_adapt_features",
    "effective_sample_size",
    "encode_labels",
    "estimate_error_rate",
    "estimate_risk",
    "fit_cluster_labels",
    "fit_coral",
    "fit_covariate_shift",
    "fit_easy_adapt",
    "fit_entropy_balancing",
    "fit_gaussian_mixture",
    "fit_iwls",
    "fit_kde_ratio",
    "fit_kernel_features",
    "fit_kernel_model",
    "fit_kliep",
    "fit_kmm",
    "fit_label_propagation",
    "fit_label_shift",
    "fit_laplacian_ridge",
    "fit_linear_transport",
    "fit_logistic",
    "fit_logistic_ratio",
    "fit_multitask_graph",
    "fit_multitask_low_rank",
    "fit_multitask_shared",
    "fit_multitask_sparse",
    "fit_poisson_learning",
    "fit_posterior_ratio",
    "fit_ratio",
    "fit_rulsif",
    "fit_self_training",
    "fit_semi_supervised",
    "fit_subspace_alignment",
    "fit_table_encoder",
    "fit_tca",
    "fit_transport",
    "fit_unsupervised_transfer",
    "flattened_weights",
    "gaussian_graph",
    "information_penalty",
    "kde_log_density",
    "kfold_masks",
    "knn_graph",
    "l2_penalty",
    "laplacian_penalty",
    "load",
    "median_bandwidth",
    "minimize",
    "multitask_risk",
    "plot",
    "pooling_weights",
    "predict_from_neighbors",
    "ratio_from_logits",
    "rbf_kernel",
    "relative_weights",
    "reverse_gradient",
    "sample_batch",
    "save",
    "shift_diagnostics",
    "shift_test",
    "smooth",
    "sparse_rows",
    "squared_mmd",
    "stack_tasks",
    "sweep",
    "task_graph_penalty",
    "train",
    "types",
    "weighted_nll",
    "weighted_risk",
]


def __getattr__(name: str) -> object:
    if name == "sklearn":  # On first use, since it imports scikit-learn.
        return __import__("jaxtl.sklearn").sklearn
    raise AttributeError(f"module 'jaxtl' has no attribute {name!r}")
