"""Progress bars. They count separate calls from the host, so compiled code holds no callback."""

from typing import Any

import jax
from tqdm import tqdm

from jaxtl._src.inputs import checks

_QUIET_SECONDS = 2
_MOST_PARTS = 100
_PART_WORK = 2 * 10**8  # Enough to hide the cost of a call from the host.
_LEAST_STEP_WORK = 10**5


def check(progress: Any) -> bool | None:
    """Checks a ``progress`` argument: always, never, or ``None`` for a long run."""
    return None if progress is None else checks.flag("progress", progress)


def bar(total: int, unit: str, progress: bool | None) -> tqdm:
    """A bar on the first process. Unless asked for, it waits a moment to appear, and then goes."""
    return tqdm(
        total=total,
        unit=unit,
        delay=0 if progress else _QUIET_SECONDS,
        leave=bool(progress),
        disable=progress is False or jax.process_index() > 0,
    )


def split_steps(num_steps: int, size: int, progress: bool | None) -> list[int]:
    """The lengths of the parts in which to take steps that each touch ``size`` numbers."""
    work = num_steps * max(size, _LEAST_STEP_WORK)
    wanted = _MOST_PARTS if progress else work // _PART_WORK  # Without a bar too, for Ctrl-C.
    wanted = max(1, min(wanted, _MOST_PARTS, num_steps))
    # Equal parts share one compiled loop.
    count = next((n for n in range(wanted, wanted // 5, -1) if num_steps % n == 0), wanted)
    return [num_steps // count + (i < num_steps % count) for i in range(count)]
