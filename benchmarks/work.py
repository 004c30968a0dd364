"""What a timed line consists of.

Inputs are NumPy arrays in float32, so a timed call includes input checks and transfers.
Peers are imported where they are used, so that one can be skipped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import cases


class Unavailable(Exception):
    pass


class Work(NamedTuple):
    """A call to time.

    Attributes:
        shape: The size, in words.
        run: The call.
        numbers: From its result, the array to compare with float64 and with peers.
        cost: From its result, the operations and the bytes that the algorithm's main step needs.
        peers: Functions that prepare a ``Rival``.
        truth: The true ratio, if the numbers estimate it.
        tight: What to run in float64, if ``run`` has a loose tolerance.
    """

    shape: str
    run: Callable
    numbers: Callable
    cost: Callable
    peers: dict = {}  # noqa: RUF012
    truth: np.ndarray | None = None
    tight: Callable | None = None


class Rival(NamedTuple):
    """A peer's call.

    Attributes:
        run: Takes a tolerance, and returns the numbers.
        tolerances: To try, loosest first.
        part: Indexes the matching numbers of jaxtl; ``None`` if it computes something else.
        factor: The whole job's time over that of ``run``.
    """

    run: Callable
    tolerances: Any = (None,)
    part: Any = ...
    factor: float = 1


def gaussians(n, d):
    """Source rows, their targets, target rows and the true ratio."""
    rng = np.random.default_rng(0)
    source, target = rng.standard_normal((2, n, d), np.float32)
    target += d**-0.5
    u = source.sum(axis=1) / d**0.5
    return source, u + u**2 / 2 + 0.3 * rng.standard_normal(n, np.float32), target, np.exp(u - 0.5)


def table(name):
    if not cases.has_data():
        raise Unavailable("JAXTL_DATA is not set")
    return cases.load(name)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
