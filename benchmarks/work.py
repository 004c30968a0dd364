"""What a timed line consists of.

Inputs are NumPy arrays in float32, so a timed call includes input checks and transfers.
Peers are imported where they are used, so that one can be skipped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import cases, timing

CLOSE_ENOUGH = 1e-3  # A peer runs at its loosest tolerance that comes this near to float64.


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

    def in_float64(self):
        """The numbers, from a CPU."""
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            return np.asarray(self.numbers((self.tight or self.run)()))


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


def race(prepare, exact, warm):
    try:
        rival = prepare()
        for tol in rival.tolerances:
            found = rival.run(tol)
            error = None if rival.part is None else relative_error(found, exact[rival.part])
            if error is None or error <= CLOSE_ENOUGH:
                break
        taken = rival.factor * timing.time_peer(lambda: rival.run(tol))
    except ModuleNotFoundError as missing:
        return {"skipped": f"{missing.name} is not installed"}
    return {"seconds": taken, "ratio": taken / warm, "error": error, "tolerance": tol}


def versus(name, peer):
    """The outcome of a :func:`race`, in words."""
    if "skipped" in peer:
        return f"skipped {name}: {peer['skipped']}"
    error = "" if peer["error"] is None else f" (error {peer['error']:.0e})"
    return f"{peer['ratio']:.3g}x {name}{error}"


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
