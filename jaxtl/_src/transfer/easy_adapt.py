"""EasyAdapt for linear models: the shared model with a source task and a target task."""

from jaxtl._src.core import checks, tables
from jaxtl._src.core.checks import ArrayLike
from jaxtl._src.core.results import warn_if_unconverged
from jaxtl._src.core.tracing import is_traced
from jaxtl._src.multitask import fits
from jaxtl._src.multitask.models import TaskModels
from jaxtl._src.objectives.tasks import stack


def fit_easy_adapt(
    x_source: ArrayLike,
    y_source: ArrayLike,
    x_target: ArrayLike,
    y_target: ArrayLike,
    *,
    lam: ArrayLike,
    x_unlabeled: ArrayLike | None = None,
    agreement: ArrayLike = 0.0,
    num_classes: int | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    fit_intercept: bool = True,
) -> TaskModels:
    """Fits a source and a few labelled target rows together. The target is task 1.

    This is :func:`fit_multitask_shared` with two tasks. It minimises ``(L_S + L_T) / 2 + lam *
    (|w_0|² + |v_S|² + |v_T|²) + agreement * mean_unlabelled |f_S - f_T|²``. With no intercept and
    no agreement, that is a fit on :func:`easy_adapt_features` whose summed loss has row weights
    ``1 / n_S`` and ``1 / n_T`` and penalty ``2 * lam``.

    Args:
        x_source: Shape ``(n_source, d)``.
        y_source: Values of shape ``(n_source,)`` or ``(n_source, k)``, or class ids.
        x_target: The labelled target rows, shape ``(n_target, d)``.
        y_target: Their values or class ids.
        lam: Acts on the features as they are given.
        x_unlabeled: Further target rows, where the two models' outputs, or logits, should agree.
        agreement: A large value gives one pooled model, if those rows span the features.
        num_classes: Given for classification.
        weights: Non-negative, over the source rows and then the target's.
        mask: Booleans, in the same order. False rows leave their domain, and may hold NaN.
        fit_intercept: As in :func:`fit_multitask_shared`.

    Returns:
        A model as from :func:`fit_multitask_shared`; ``predict(x, 1)`` is for the target.

    Example:
        >>> x = jnp.linspace(-1, 1, 50)
        >>> model = jaxtl.fit_easy_adapt(x, 2 * x, [0.0], [5.0], lam=1e-3)
        >>> round(model.predict([1.0], 1).item())  # Half the source's slope, at the target's level.
        6
    """
    strength = checks.setting("agreement", agreement)
    if x_unlabeled is None and (is_traced(strength) or strength > 0):
        raise ValueError(
            "agreement needs x_unlabeled; pass unlabelled target rows, or leave it out."
        )
    xs = {"x_source": x_source, "x_target": x_target}
    x, y, task = stack(xs, {"y_source": y_source, "y_target": y_target})
    for domain, name in enumerate(xs):
        if domain not in task:
            raise ValueError(f"{name} is empty; pass at least one row.")
    names = "x_source, followed by x_target,", "y_source, followed by y_target,"
    x = tables.with_columns(x, xs.values())
    table, data, static = fits.read(x, y, task, 2, num_classes, weights, mask, fit_intercept, names)
    table = table._replace(columns=tables.column_names(x_source) or tables.column_names(x_target))
    if x_unlabeled is not None:
        x_unlabeled = tables.read_like(
            "x_unlabeled", x_unlabeled, "x_source", table.origin, table.columns
        )
    model = fits.shared(
        data, checks.setting("lam", lam), None, x_unlabeled, strength, static=static
    )
    warn_if_unconverged("fit_easy_adapt", model.info, fits.FIX.format("lam"))
    return model._placed(table)
