"""The kinds of feature that the default ratio chooses among."""

import functools
import math
from collections.abc import Callable
from operator import itemgetter
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtl._src.base import blocks, reductions, rows, scaling
from jaxtl._src.base.floats import divide_or_zero
from jaxtl._src.base.reductions import total
from jaxtl._src.base.results import Result
from jaxtl._src.base.rows import Sample
from jaxtl._src.geometry import kernels
from jaxtl._src.geometry.centers import neighbor_means
from jaxtl._src.models.kernel_features import KernelFeatures, features_at
from jaxtl._src.running.branches import any_in_batch
from jaxtl._src.running.cores import core

_CENTERS = 64
_CENTERS_PER_FEATURE = 24
_BANDWIDTH_ROWS = 256
_BLOCK_ROWS = 4096
_MOST_COLUMNS = 3
_MOST_PAIRED = 512  # Of more columns, pairs are too many to hold, or to rise above chance.
_KNOT_ROWS = 512
_KNOT_SCORES = np.linspace(-2.6, 2.6, 17)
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
        return blocks.size(4 * self.width, _BLOCK_ROWS)

    def features(self, x: jax.Array, kind: jax.Array, narrow: bool = False) -> jax.Array:
        """One kind of feature, padded so that one solver fits all, or all the ``narrow`` ones."""
        fields = BY_FIELD.form, BY_FIELD.ranked, BY_FIELD.kernel
        # From lists, since JAX may give a NumPy array the width that it had in an earlier trace.
        form, ranked, which = (jnp.array(field.tolist())[kind] for field in fields)
        kernel = jax.tree.map(itemgetter(which), self.kernels)
        forms = ((lambda z: z), _quadratic, kernel._features)[: 3 - narrow]
        width = 2 * x.shape[1] + 1 if narrow else self.width

        def padded(fn: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
            return jnp.pad(f := fn(z), ((0, 0), (0, width - f.shape[1])))

        z = scaling.standardized(x, self.mean, self.scale)
        z = jax.lax.cond(
            any_in_batch(ranked & reductions.some(self.knots != 0)),
            lambda: jnp.where(ranked, _scores(x, z, self.knots), z),
            lambda: z,
        )
        return jax.lax.switch(form, [functools.partial(padded, fn) for fn in forms], z)

    def rich_features(self, x: jax.Array) -> jax.Array:
        """The quadratic features in ranks, and the kernel features of whole rows, side by side."""
        z, kernel = (
            _scores(x, scaling.standardized(x, self.mean, self.scale), self.knots),
            jax.tree.map(itemgetter(0), self.kernels),
        )
        return jnp.hstack([_quadratic(z), _KERNEL_WEIGHT * kernel._features(z)])

    def logits(self, x: jax.Array, kind: jax.Array, coef: jax.Array) -> jax.Array:
        """``features @ coef``, a block of rows at a time."""
        block = jax.checkpoint(lambda x: self.features(x, kind) @ coef)
        return blocks.map_rows(block, self.block, x)


@core
def create_basis(
    source: Sample, target: Sample, moments: Any, key: jax.Array
) -> tuple[Basis, jax.Array, jax.Array | None]:
    """The basis for some rows of each domain, which kinds are worth trying, and any groups."""
    both, (mean, scale) = (
        rows.pool(source, target),
        scaling.pooled_mean_and_scale(source, target, moments),
    )
    z = scaling.standardized(both.rows, mean, scale)
    few, real = rows.sample_rows(both.rows, both.counts, _KNOT_ROWS)
    ranks = jnp.asarray([NormalDist().cdf(score) for score in _KNOT_SCORES]) * (
        total(real.astype(float)) - 1
    )
    quantiles = jnp.sort(jnp.where(real[:, None], few, jnp.inf), axis=0)[ranks.round().astype(int)]
    long = both.shares @ z**4 > _LONG_TAIL
    knots = jnp.where(long, quantiles, 0).T
    both = both._replace(rows=_scores(both.rows, z, knots))

    whole = kernels.median_distance(both, size=_BANDWIDTH_ROWS) / 2
    signed = jnp.concatenate([-source.shares, target.shares])
    chosen = _shifted_columns(*jax.lax.stop_gradient((both, signed)))
    # About half the median distance between normal rows with that many columns.
    narrow = jnp.where(chosen, jnp.sqrt(jnp.sum(chosen, dtype=float) / 2 - 0.27), jnp.inf)
    count = min(_CENTERS, _CENTERS_PER_FEATURE * len(mean))
    drawn, real = rows.sample_rows(both.rows, both.counts, count, key)

    def features(width: jax.Array) -> KernelFeatures:
        return features_at(neighbor_means(drawn, both.rows, both.shares > 0, width), real, width)

    kernel = jax.vmap(features)(jnp.stack([whole + 0 * mean, narrow]))
    wanted = jnp.array([True, True, True, chosen.any(), long.any(), long.any()])
    return Basis(mean=mean, scale=scale, kernels=kernel, knots=knots), wanted, both.groups


def _scores(x: jax.Array, z: jax.Array, knots: jax.Array) -> jax.Array:
    """Normal scores, interpolated between the knots and logarithmic beyond; or ``z`` if none."""
    gaps, above = jnp.diff(knots), x[..., None] - knots[:, :-1]
    climbed = jnp.where(gaps > 0, divide_or_zero(above, gaps).clip(0, 1), (1 + jnp.sign(above)) / 2)
    high = divide_or_zero(jnp.maximum(x - knots[:, -1], 0), gaps[:, -1])
    low = divide_or_zero(jnp.maximum(knots[:, 0] - x, 0), gaps[:, 0])
    steps = climbed.sum(axis=-1) + jnp.log((1 + high) / (1 + low))
    first, second = map(float, _KNOT_SCORES[:2])
    return jnp.where(knots.any(axis=1), first + (second - first) * steps, z)


def _quadratic(z: jax.Array) -> jax.Array:
    squares = (z**2 - 1) / 2**0.5
    # With the sum, a change of spread that all features share costs one coefficient rather than d.
    return jnp.column_stack([z, squares, squares.sum(axis=1)])


def _shifted_columns(both: Sample, signed: jax.Array) -> jax.Array:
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

    size = blocks.size(12 * d, min(_BLOCK_ROWS, blocks.size(d).cpu))
    gap, mean, square = blocks.sum_rows(sums, size, both.rows, signed, both.shares)
    signed = both.by_group(signed)  # As if the rows of a group were all alike.
    scores = jnp.max(gap**2 / (jnp.maximum(square - mean**2, 1e-4) * (signed @ signed)), axis=1)
    chance = 2 * math.log(20 * (6 * d + d * paired / 2))
    best, columns = jax.lax.top_k(scores, min(d, _MOST_COLUMNS))
    return jnp.zeros(d, bool).at[columns].set(best > chance)
