"""Refuses a sweep that would not fit in memory, and finds a ``chunk`` that would."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxtl._src.sweeps.layout import Layout

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_ADVISED_SHARE = 0.5  # Of the memory. The process holds more than the program's own arrays.


class Need(NamedTuple):
    """Bytes on each device: for the inputs and outputs, and for the work between them."""

    kept: float
    working: float


def capacity(devices: list[Any]) -> float:
    """The bytes that each device has. CPU devices share the machine's, or its container's."""
    if devices[0].platform != "cpu":
        return min((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in devices)
    if os.name != "posix":
        return math.inf
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *_container_limits()]) / len(devices)


def _container_limits() -> Iterator[int]:
    """The limits on this process's control group and on each above it, in either version."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            file = _CGROUPS / controllers / folder / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


def require_room(layout: Layout, sizes: list[int], need_of: Callable[[Layout], Need]) -> None:
    """Raises unless the sweep fits. Any advice has been compiled and measured, not guessed."""
    limit, need = capacity(layout.local_devices()), need_of(layout)
    if sum(need) <= limit:
        return
    problem = f"The sweep needs {_gib(sum(need))} but the device has {_gib(limit)}"
    if need.kept > limit:
        raise ValueError(
            f"{problem}, and no chunk would help: its data and results alone take "
            f"{_gib(need.kept)}; return less from fn, or pass a smaller grid."
        )
    room = _ADVISED_SHARE * (limit - need.kept)
    widths = [min(layout.share(i, n), layout.chunks[i] or n) for i, n in enumerate(sizes)]
    for i in sorted(range(len(sizes)), key=lambda i: -widths[i]):
        if widths[i] == 1 or need.working <= room:
            break
        chunk = max(1, int(widths[i] * 0.9 * room / need.working))
        trial = layout._replace(chunks=(*layout.chunks[:i], chunk, *layout.chunks[i + 1 :]))
        # The large arrays may not depend on this axis, and then chunks would only repeat work.
        if (less := need_of(trial)).working <= 0.9 * need.working:
            layout, need = trial, less
    if sum(need) > limit:
        layout = layout._replace(chunks=(1,) * len(sizes))
        need = need_of(layout)
    if sum(need) > limit:
        raise ValueError(
            f"{problem}, and no chunk would help: one cell at a time takes {_gib(sum(need))}; "
            "pass fewer rows, or use a method that is linear in them."
        )
    chunks = {name: n for name, n in zip(layout.names, layout.chunks, strict=True) if n}
    raise ValueError(f"{problem}; pass chunk={chunks}, which needs {_gib(sum(need))}.")


def _gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"
