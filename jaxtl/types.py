"""The results' classes, and protocols for their kinds, for annotations and ``isinstance``.

Only the fits build them: their constructors take private fields, which may change.
"""

from jaxtl._src.alignment.maps import FeatureAlignment
from jaxtl._src.base.protocols import Alignment, Classifier, Ratio, Regressor
from jaxtl._src.base.results import Info, Result
from jaxtl._src.base.sparse import SparseRows
from jaxtl._src.covariate_shift.fit import CovariateShiftFit
from jaxtl._src.evaluation.risk import RiskEstimate
from jaxtl._src.evaluation.shift import ShiftTest
from jaxtl._src.geometry.copies import GraphOfCopies
from jaxtl._src.geometry.graph import DenseGraph, Graph, SparseGraph
from jaxtl._src.models.kernel_features import KernelFeatures
from jaxtl._src.models.kernel_model import KernelClassifier, KernelRegressor
from jaxtl._src.models.linear import LinearClassifier, LinearRegressor
from jaxtl._src.multitask.models import (
    SharedClassifier,
    SharedRegressor,
    SparseClassifier,
    SparseRegressor,
    TaskClassifier,
    TaskRegressor,
)
from jaxtl._src.ratios.balancing import BalancingRatio
from jaxtl._src.ratios.diagnostics import ShiftDiagnostics
from jaxtl._src.ratios.kde import DensityQuotient
from jaxtl._src.ratios.kliep import LikelihoodRatio
from jaxtl._src.ratios.kmm import KernelMeanMatch
from jaxtl._src.ratios.label_shift import LabelShift
from jaxtl._src.ratios.logistic import LogisticRatio
from jaxtl._src.ratios.rulsif import LeastSquaresRatio
from jaxtl._src.ratios.tuned import TunedRatio
from jaxtl._src.semisupervised.clusters import ClusterClassifier
from jaxtl._src.semisupervised.mixture import GaussianMixture
from jaxtl._src.semisupervised.propagation import NodeLabels, NodeScores
from jaxtl._src.semisupervised.self_training import SelfTrainedClassifier
from jaxtl._src.semisupervised.tuned import SemiSupervisedFit
from jaxtl._src.sweeps.result import SweepResult
from jaxtl._src.tables.adapted import AdaptedFit
from jaxtl._src.tables.assess import Assessment
from jaxtl._src.tables.assessing.outputs import PredictionShift
from jaxtl._src.tables.reading.encoder import TableEncoder
from jaxtl._src.tables.reports.changes import TableShift
from jaxtl._src.training.convex import Minimum
from jaxtl._src.training.optimizers import OptState
from jaxtl._src.training.train import Training
from jaxtl._src.transfer.posterior_ratio import PosteriorRatio
from jaxtl._src.transfer.unsupervised import UnsupervisedTransfer
from jaxtl.datasets import ShiftData

__all__ = [
    "AdaptedFit",
    "Alignment",
    "Assessment",
    "BalancingRatio",
    "Classifier",
    "ClusterClassifier",
    "CovariateShiftFit",
    "DenseGraph",
    "DensityQuotient",
    "FeatureAlignment",
    "GaussianMixture",
    "Graph",
    "GraphOfCopies",
    "Info",
    "KernelClassifier",
    "KernelFeatures",
    "KernelMeanMatch",
    "KernelRegressor",
    "LabelShift",
    "LeastSquaresRatio",
    "LikelihoodRatio",
    "LinearClassifier",
    "LinearRegressor",
    "LogisticRatio",
    "Minimum",
    "NodeLabels",
    "NodeScores",
    "OptState",
    "PosteriorRatio",
    "PredictionShift",
    "Ratio",
    "Regressor",
    "Result",
    "RiskEstimate",
    "SelfTrainedClassifier",
    "SemiSupervisedFit",
    "SharedClassifier",
    "SharedRegressor",
    "ShiftData",
    "ShiftDiagnostics",
    "ShiftTest",
    "SparseClassifier",
    "SparseGraph",
    "SparseRegressor",
    "SparseRows",
    "SweepResult",
    "TableEncoder",
    "TableShift",
    "TaskClassifier",
    "TaskRegressor",
    "Training",
    "TunedRatio",
    "UnsupervisedTransfer",
]
