"""``adapt``'s time beside its two peers', and its time and memory on many rows."""

import time

import numpy as np
import pandas as pd

import jaxtl
from benchmarks import timing
from benchmarks.tables import peers
from benchmarks.timing import in_fresh_process
from benchmarks.work import gaussians


def beside_peers():
    x, y, target, _ = gaussians(1000, 10)
    x, target = (pd.DataFrame(v).add_prefix("x") for v in (x, target))
    warm, compiling, _ = timing.time_jaxtl(
        lambda: jaxtl.adapt(x, y, target, progress=False).predict(target)
    )
    others = timing.time_peer(lambda: peers.predictions(x, np.float64(y), target))
    return f"{warm + compiling:.1f} s cold, {warm:.2f} s warm, {warm / others:.1f} times the peers"


def many_rows(n):
    (x, y, target, _), start = gaussians(n, 20), time.perf_counter()
    jaxtl.adapt(x, y, target, progress=False).predict(target)
    return (
        f"{n:,} x 20: {time.perf_counter() - start:.0f} s cold, {timing.peak_memory_mib():,.0f} MiB"
    )


if __name__ == "__main__":
    print(in_fresh_process(beside_peers), flush=True)
    for n in (100_000, 1_000_000):
        print(in_fresh_process(many_rows, n), flush=True)
