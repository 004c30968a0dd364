"""What the two tables' features alone say: the ratio, and how far to trust it.

It all rests on a bounded sample of the rows, and on the features that are not rare indicators.
"""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxtl._src.base.rows import effective_size, evenly_spaced
from jaxtl._src.inputs.checks import host_rng
from jaxtl._src.ratios.diagnostics import shift_diagnostics
from jaxtl._src.ratios.tuned import TunedRatio, fit_ratio
from jaxtl._src.tables.reading.inputs import Side

_ROWS = 2048  # Of each table. The shift test's classifier then shares the ratio's programs.
_LARGEST_HEDGE = 0.8
# The share of the rows' effective number that a tempered ratio must keep.
_TO_TRAIN, _TO_VALIDATE = 0.1, 0.2


def some_rows(weights: np.ndarray, count: int) -> np.ndarray:
    """The places of at most so many rows that have weight, evenly spaced."""
    used = np.flatnonzero(weights)
    return used[evenly_spaced(len(used), count)]


def arguments(source: Side, target: Side) -> dict[str, Any]:
    """The keywords by which the lower floor takes both."""
    return {
        "x_source": source.x,
        "x_target": target.x,
        "source_weights": source.weights,
        "target_weights": target.weights,
        "groups": source.groups,
        "target_groups": target.groups,
    }


class Evidence(NamedTuple):
    """The density ratio.

    Attributes:
        model: ``None`` if there is no target.
        ratio: Its values at the source rows.
        auc: How well it tells the domains apart.
        explained: The share of the domains' entropy that it explains.
        unsupported: If they are apart, the share of the target that no source row is like.
    """

    model: TunedRatio | None
    ratio: np.ndarray
    auc: float = 0.5
    explained: float = 0.0
    unsupported: float = 0.0

    @classmethod
    def of(cls, source: Side, target: Side, key: jax.Array) -> Self:
        """Estimates the ratio with :func:`fit_ratio`."""
        if target is source:
            return cls(None, np.ones(len(source.x)))
        drawn = sampled(source, target, key)
        model = fit_ratio(**drawn, key=key)
        own, other = np.sort(model.weights), np.asarray(model.ratio(drawn["x_target"]))
        auc = np.mean([np.searchsorted(own, other, side) for side in ("left", "right")]) / len(own)
        ratio = np.concatenate(  # In parts of the sample's shape, which is compiled.
            [model.ratio(part) for part in np.array_split(source.x, -(-len(source.x) // _ROWS))]
        )
        explained = 1 - (np.log2(1 + own).mean() + np.log2(1 + 1 / other.clip(1e-9)).mean()) / 2
        found = cls(model._replace(weights=None), ratio.astype(float), float(auc), float(explained))
        if not found.separation:
            return found
        tables = {name: v for name, v in drawn.items() if not name.endswith("groups")}
        report = shift_diagnostics(**tables, weights=np.ones(len(own)))
        return found._replace(unsupported=float(report.unsupported))

    @property
    def shifted(self) -> bool:
        """Whether the ratio is other than uniform."""
        return bool(np.ptp(self.ratio) > 1e-3)

    @property
    def separation(self) -> float:
        """From 0 where the domains mingle, to 1 where a classifier parts them."""
        return float(np.clip(5 * (self.auc - 0.78), 0, 1))

    @property
    def hedge(self) -> float:
        """The share of a choice that held-out source rows are not trusted with."""
        return _LARGEST_HEDGE * self.separation

    def power(self, weights: np.ndarray, share: float = _TO_VALIDATE) -> float:
        """The highest power of the ratio that keeps a share of the rows' effective number."""
        least, powers = share * effective_size(weights), (1, 0.8, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
        return next((p for p in powers if effective_size(self.tilted(weights, p)) >= least), 0)

    def tilted(self, weights: np.ndarray, power: float) -> np.ndarray:
        """Weights of the source's rows and any after them, times that power of the ratio."""
        ratio = np.pad(self.ratio, (0, len(weights) - len(self.ratio)), constant_values=1)
        return weights * np.maximum(ratio, 1e-12) ** power

    def to_train(self, weights: np.ndarray) -> np.ndarray:
        """The weights that a weighted candidate trains with."""
        return self.tilted(weights, self.power(weights, _TO_TRAIN) * (1 - self.hedge**2))

    def to_calibrate(self, weights: np.ndarray) -> np.ndarray:
        """Where the domains are apart, the ratio finds the source's odd rows, not the target's."""
        return self.tilted(weights, self.power(weights) * (1 - self.separation))

    def to_validate(self, weights: np.ndarray) -> np.ndarray:
        """The weights of the held-out losses."""
        return self.tilted(weights, self.power(weights))


def sampled(source: Side, target: Side, key: jax.Array) -> dict[str, Any]:
    """The arguments for a bounded sample of both."""
    rng = host_rng(key)
    return arguments(source.sample(_ROWS, rng), target.sample(_ROWS, rng))
