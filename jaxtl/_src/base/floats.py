"""The working float type, and arithmetic that keeps gradients finite."""

import jax
import jax.numpy as jnp


def divide_or_zero(numerator: jax.Array | float, denominator: jax.Array) -> jax.Array:
    """Divides, giving zero, with a finite gradient, where the denominator is zero."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def sqrt_or_zero(x: jax.Array) -> jax.Array:
    """``sqrt``, with a gradient of zero rather than infinity at zero."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def epsilon() -> float:
    """The rounding unit of the working float type: float32, or float64 once enabled."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def default_tolerance() -> float:
    """Where iterative fits stop: about 7e-5 in float32 and 4e-10 in float64."""
    return epsilon() ** 0.6
