"""What results of one kind have in common, for annotations and ``isinstance``."""

from typing import Any, Protocol, runtime_checkable

import jax


class _ByInstance(type(Protocol)):  # type: ignore[misc]
    """Asks the result rather than its class, which may serve regression and classes alike."""

    def __instancecheck__(cls, result: Any) -> bool:
        return all(hasattr(result, name) for name in dir(cls) if not name.startswith("_"))


@runtime_checkable
class Ratio(Protocol):
    """A density ratio, target over source, that extends to new rows."""

    @property
    def weights(self) -> jax.Array:
        """The ratio at the source rows."""

    def ratio(self, x: Any) -> jax.Array:
        """The ratio at new rows, shape ``(n,)``."""


@runtime_checkable
class Regressor(Protocol):
    """A model that predicts from rows."""

    def predict(self, x: Any) -> Any:
        """A prediction for each row."""


@runtime_checkable
class Classifier(Regressor, Protocol, metaclass=_ByInstance):
    """A model that also gives class probabilities."""

    def predict_proba(self, x: Any) -> Any:
        """Class probabilities of shape ``(n, C)``."""


@runtime_checkable
class Alignment(Protocol):
    """A map for each domain into a common space."""

    def transform_source(self, x: Any) -> jax.Array:
        """Maps source rows."""

    def transform_target(self, x: Any) -> jax.Array:
        """Maps target rows."""
