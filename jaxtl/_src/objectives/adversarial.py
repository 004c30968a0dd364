"""Gradient reversal, which lets one loss train a domain classifier and defeat it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxtl._src.base.tracing import nan_unless
from jaxtl._src.inputs import checks, trees
from jaxtl._src.inputs.checks import ArrayLike


def reverse_gradient(x: Any, *, scale: ArrayLike = 1.0) -> Any:
    """Returns ``x`` as it is, but multiplies the gradient that flows back by ``-scale``.

    Put it between a trunk and a domain classifier (DANN). Minimising the classifier's loss then
    trains the classifier to tell the domains apart, and the trunk to make them alike. The result
    is not the gradient of any function, so do not use it with a line search.

    Args:
        x: An array, or a pytree of arrays.
        scale: How hard the trunk is pushed, 0 or more. The value does not depend on it, so its own
            gradient is zero.

    Example:
        >>> jax.value_and_grad(lambda x: 3 * jaxtl.reverse_gradient(x, scale=0.5))(2.0)[1].item()
        -1.5
    """
    scale = jnp.asarray(checks.setting("scale", scale))
    reversed_ = jax.tree.map(lambda v: _reverse(jnp.asarray(v), scale), trees.as_arrays("x", x))
    return nan_unless(~jnp.isnan(scale), reversed_)


@jax.custom_jvp
def _reverse(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x


_reverse.defjvps(lambda tangent, _, x, scale: -scale.astype(x.dtype) * tangent, None)
