"""The working float type, and arithmetic that keeps gradients finite."""

import jax
import jax.numpy as jnp


def divide_or_zero(numerator: jax.Array | float, denominator: jax.Array) -> jax.Array:
    """Divides, giving zero, with a finite gradient, where the denominator is zero."""
    return numerator / jnp.where(denominator == 0, jnp.inf, denominator)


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


def one_if_zero(scale: jax.Array) -> jax.Array:
    """Makes a scale safe to divide by."""
    return jnp.where(scale == 0, 1, scale)


def unit_of(values: jax.Array, axis: int | None = None) -> jax.Array:
    """The largest magnitude, or 1 if that is zero, with no gradient.

    In that unit, squares neither overflow nor underflow.
    """
    return one_if_zero(jnp.abs(jax.lax.stop_gradient(values)).max(axis))
