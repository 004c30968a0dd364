"""The warnings that jaxtl issues."""

import contextvars
import inspect
import warnings

import jax


class ConvergenceWarning(UserWarning):
    """A solver stopped short of its tolerance; the result's ``info.converged`` is False."""


class OverlapWarning(UserWarning):
    """The target lies where the source has few rows or none, so weighting cannot be trusted."""


class UnreachedWarning(UserWarning):
    """No path in the graph joins some rows to a label; the result's ``reached`` marks them."""


# What the current call holds back. Python's own filters are shared by all threads.
muted = contextvars.ContextVar[type[Warning] | None]("muted", default=None)


def warn(message: str, category: type[Warning]) -> None:
    """Warns at the line that called into jaxtl."""
    if category is muted.get():
        return
    if jax.default_backend() == "tpu":  # It has no float64 of its own.
        message = message.replace("enable float64", "run it in float64 on a CPU")
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("jaxtl."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
