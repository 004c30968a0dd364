"""How a user's value appears in a message."""

import reprlib
from typing import Any

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60


def shown(value: Any) -> str:
    """Gives a value's repr, with the middle cut out of a long one."""
    return _BRIEF.repr(value)
