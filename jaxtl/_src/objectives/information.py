"""The penalty that makes predictions on unlabelled rows confident, and spread over the classes."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jaxtl._src.base import rows
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.boundary import public
from jaxtl._src.inputs.call import Call
from jaxtl._src.inputs.checks import ArrayLike
from jaxtl._src.objectives.losses import read_outputs


def _read_prior(name: str, value: ArrayLike, call: Call) -> jax.Array:
    return checks.class_shares(name, value, call["logits"].shape[1])


def _require_classes(call: Call) -> None:
    if call["logits"].shape[1] < 2:
        raise ValueError("logits has one column; pass a logit for each class, shape (n, C).")


@public(check=_require_classes, shardable=True, logits=read_outputs, prior=_read_prior)
def information_penalty(
    logits: ArrayLike, *, prior: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The rows' mean entropy less the entropy of their mean prediction (Liang et al. 2020).

    It is least where each row is sure of its class, and the classes have equal shares.

    Args:
        logits: Shape ``(n, C)``.
        prior: The class shares to aim for, shape ``(C,)``. The second term is then
            ``+ KL(mean prediction | prior)``. A share of zero counts as ``exp(-30)``.
        mask: Booleans. False rows are left out, and may hold NaN.

    Example:
        >>> round(jaxtl.information_penalty([[50.0, 0.0], [0.0, 50.0]]).item(), 4)
        -0.6931
    """
    logs, shares = jax.nn.log_softmax(logits), rows.row_shares(logits, mask)
    entropy, mean = -shares @ jnp.vecdot(jnp.exp(logs), logs), shares @ jnp.exp(logs)
    log_prior = 0 if prior is None else jnp.log(prior + math.exp(-30))
    return entropy + mean @ (jnp.log(mean + math.exp(-30)) - log_prior)
