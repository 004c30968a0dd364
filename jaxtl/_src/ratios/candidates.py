"""The kinds of feature that the default ratio chooses among."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, rows, shards
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import Sample, entry, standardized
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.centers import neighbor_means
from jaxtl._src.models.kernel_features import KernelFeatures, features_at
from jaxtl._src.running.branches import any_in_batch
from jaxtl._src.running.cores import core

_CENTERS = 64
_CENTERS_PER_FEATURE = 24
_BANDWIDTH_ROWS = 256
_MOST_COLUMNS = 3
_MOST_PAIRED = 512  # Of more columns, pairs are too many to hold, or to rise above chance.
_KNOT_ROWS = 512
_KNOT_SCORES = np.linspace(-2.6, 2.6, 17)
_KNOT_SHARES = np.array([NormalDist().cdf(score) for score in _KNOT_SCORES])
_KERNEL_WEIGHT = 10  # Beside polynomial features, for one ridge to suit both.
_LONG_TAIL = 6  # A kurtosis. The normal's is 3, and the exponential's 9.


class Kind(NamedTuple):
    """A kind of feature.

    Attributes:
        name: As ``fit_ratio`` reports it.
        form: Linear, quadratic or kernel features.
        ranked: Whether a column with a long tail is first replaced by its normal scores.
        kernel: Which of the basis's kernels it uses: of whole rows, or of the shifted columns.
        simplicity: Of kinds that do equally well, the one with the least wins.
    """

    name: str
    form: int
    ranked: bool
    kernel: int
    simplicity: int


LINEAR, QUADRATIC, KERNEL = range(3)
KINDS = (  # Saved results hold a kind's position here.
    Kind("linear", LINEAR, ranked=False, kernel=0, simplicity=0),
    Kind("quadratic", QUADRATIC, ranked=False, kernel=0, simplicity=2),
    Kind("kernel", KERNEL, ranked=True, kernel=0, simplicity=4),
    Kind("shifted columns", KERNEL, ranked=True, kernel=1, simplicity=5),
    Kind("linear in ranks", LINEAR, ranked=True, kernel=0, simplicity=1),
    Kind("quadratic in ranks", QUADRATIC, ranked=True, kernel=0, simplicity=3),
)
BY_FIELD: Any = Kind._make(map(np.array, zip(*KINDS, strict=True)))
POLYNOMIAL = BY_FIELD.form != KERNEL


class Basis(Result, tag="jaxtl/ratio-basis"):
    """The features of each kind.

    The linear and quadratic kinds use standardised columns. The others first replace each column
    that has a long tail by its normal scores. Kernel features are of whole rows, or of the few
    columns that differ most between the domains.
    """

    mean: jax.Array
    scale: jax.Array
    kernels: KernelFeatures  # A batch of those two.
    knots: jax.Array  # Each column's quantiles; all zero unless its tail is long.

    @property
    def width(self) -> int:
        """The number of features of the widest kind."""
        return max(2 * len(self.mean) + 1, self.kernels._centers.shape[1])

    @property
    def block(self) -> blocks.Size:
        """How many rows' features to hold at once."""
        return blocks.size(4 * self.width, blocks.ROWS)

    def features(self, kind: jax.Array, x: jax.Array) -> jax.Array:
        """One kind of feature, padded so that one solver fits all."""
        # From a list, since JAX may give a NumPy array the width that it had in an earlier trace.
        form, ranked, which = entry(jnp.array([kind[1:4] for kind in KINDS], jnp.int32), kind)
        centers, width, root = (entry(v, which) for v in self._kernel_parts)

        def padded(fn: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
            return jnp.pad(f := fn(z), ((0, 0), (0, self.width - f.shape[1])))

        z, ranked = standardized(x, self.mean, self.scale), (ranked > 0) & self.knots.any()
        z = jax.lax.cond(
            any_in_batch(ranked), lambda: jnp.where(ranked, _scores(x, z, self.knots), z), lambda: z
        )
        forms = (lambda z: z), _quadratic, lambda z: kernels.rbf(z, centers, width) @ root.T
        return jax.lax.switch(form, [partial(padded, fn) for fn in forms], z)

    @property
    def _kernel_parts(self) -> tuple[jax.Array, ...]:
        return self.kernels._centers, self.kernels.bandwidth, self.kernels._whitening

    def rich_features(self, x: jax.Array) -> jax.Array:
        """The quadratic features in ranks, and the kernel features of whole rows, side by side."""
        z, kernel = (
            _scores(x, standardized(x, self.mean, self.scale), self.knots),
            jax.tree.map(itemgetter(0), self.kernels),
        )
        return jnp.hstack([_quadratic(z), _KERNEL_WEIGHT * kernel._features(z)])

    def logits(self, x: jax.Array, kind: jax.Array, coef: jax.Array) -> jax.Array:
        """``features @ coef``, a block of rows at a time."""
        block = jax.checkpoint(lambda x: self.features(kind, x) @ coef)
        return blocks.map_rows(block, self.block, x)


@core
def create_basis(source: Sample, target: Sample, key: jax.Array) -> tuple[Basis, jax.Array]:
    """The basis for some rows of each domain, and which kinds are worth trying."""
    both, mean, scale = rows.pool(source, target), source.scales.pooled_mean, source.scales.scale
    z, shares = standardized(both.rows, mean, scale), both.shares
    few = Sample(both.rows, both.used).at_most(_KNOT_ROWS)
    ranks = _KNOT_SHARES.astype(z.dtype) * (few.keep.sum(dtype=float) - 1)
    quantiles = shards.take(
        jax.lax.sort(few.masked(few.rows, jnp.inf), 0), ranks.round().astype(jnp.int32)
    )
    long = shares @ z**4 > _LONG_TAIL
    knots = jnp.where(long, quantiles, 0).T
    both = both._replace(rows=_scores(both.rows, z, knots))

    whole = kernels.median_distance(both, _BANDWIDTH_ROWS) / 2
    chosen = _shifted_columns(both, shares, jnp.concatenate([-source.shares, target.shares]))
    # About half the median distance between normal rows with that many columns.
    narrow = jnp.where(chosen, jnp.sqrt(jnp.sum(chosen, dtype=float) / 2 - 0.27), jnp.inf)
    drawn = Sample(both.rows, both.used).at_most(
        min(_CENTERS, _CENTERS_PER_FEATURE * len(mean)), key
    )

    def features(width: jax.Array) -> KernelFeatures:
        return features_at(
            drawn._replace(rows=neighbor_means(drawn.rows, both.rows, shares > 0, width)), width
        )

    kernel = jax.vmap(features)(jnp.stack([whole + 0 * mean, narrow]))
    wanted = jnp.array([True, True, True, chosen.any(), *[long.any()] * 2])
    return Basis(mean=mean, scale=scale, kernels=kernel, knots=knots), wanted


def _scores(x: jax.Array, z: jax.Array, knots: jax.Array) -> jax.Array:
    """Normal scores, interpolated between the knots and logarithmic beyond; or ``z`` if none."""
    gaps, above = knots[:, 1:] - knots[:, :-1], x[..., None] - knots[:, :-1]
    # Where two knots coincide, this is a step, which is halfway up at the knots themselves.
    slopes, halves = divide_or_zero(1.0, gaps), (gaps == 0).astype(float) / 2
    climbed = jnp.sum((above * slopes).clip(0, 1) + halves * (1 + jnp.sign(above)), axis=-1)
    high = jnp.maximum(x - knots[:, -1], 0) * slopes[:, -1]
    low = jnp.maximum(-above[..., 0], 0) * slopes[:, 0]
    first, second = map(float, _KNOT_SCORES[:2])
    scores = first + (second - first) * (climbed + jnp.log((1 + high) / (1 + low)))
    return jnp.where(knots.any(axis=1), scores, z)


def _quadratic(z: jax.Array) -> jax.Array:
    squares = (z**2 - 1) / 2**0.5
    # With the sum, a change of spread that all features share costs one coefficient rather than d.
    return jnp.column_stack([z, squares, squares.sum(axis=1)])


def _shifted_columns(both: Sample, shares: jax.Array, signed: jax.Array) -> jax.Array:
    """Marks up to three columns whose distribution, alone or in a pair, differs between domains.

    The evidence is a z-score for the gap in the mean of a wave in one column, or of a product of
    two. Leave-one-out cannot see that the columns were picked on the same rows, so a score must
    pass what chance would reach among so many, about once in a hundred times.
    """
    d = both.rows.shape[1]
    paired = d if d <= _MOST_PAIRED else 0
    frequencies, phases = jnp.array([[1, 1, 2, 2, 3, 3], [0, math.pi / 2] * 3])

    def sums(z: jax.Array, signed: jax.Array, shares: jax.Array) -> jax.Array:
        waves = jnp.sin(z[:, :, None] * frequencies + phases)
        t = jnp.tanh(z)
        terms = (signed, waves, t), (shares, waves, t), (shares, waves**2, t**2)
        return jnp.stack(
            [jnp.hstack([jnp.tensordot(w, a, 1), b.T * w @ b[:, :paired]]) for w, a, b in terms]
        )

    size = blocks.size(12 * d, min(blocks.ROWS, blocks.size(d).cpu))
    gap, mean, square = blocks.sum_rows(
        sums, size, *jax.lax.stop_gradient((both.rows, signed, shares))
    )
    signed = both.by_group(signed)  # As if the rows of a group were all alike.
    scores = jnp.max(gap**2 / (jnp.maximum(square - mean**2, 1e-4) * (signed @ signed)), axis=1)
    chance = 2 * math.log(20 * (6 * d + d * paired / 2))
    best, columns = jax.lax.top_k(scores, min(d, _MOST_COLUMNS))
    return jnp.any(
        (jnp.arange(d, dtype=columns.dtype)[:, None] == columns) & (best > chance), axis=1
    )
