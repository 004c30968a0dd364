"""A plain network, as a list of layers."""

import itertools

import jax
import jax.numpy as jnp


def init(key, sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(key, (a, b)) * (2 / a) ** 0.5, jnp.zeros(b))
        for key, (a, b) in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def apply(layers, x):
    for i, (w, b) in enumerate(layers):
        x = (jax.nn.relu(x) if i else x) @ w + b[None]
    return x
