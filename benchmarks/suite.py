"""Times every family of methods on the backend that JAX finds, beside each installed peer."""

import argparse
import importlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

from benchmarks import first_calls, timing
from benchmarks.work import Unavailable, relative_error

FAMILIES = (
    "covariate_shift",
    "ratios",
    "evaluation",
    "few_labels",
    "several_tasks",
    "representations",
)
WORKLOADS = {
    line.__name__: line
    for family in FAMILIES
    for line in importlib.import_module(f"benchmarks.{family}.speed").LINES
}
SCALES = {"small": 1, "large": 10}
CLOSE_ENOUGH = 1e-3  # A peer runs at its loosest tolerance that comes this near to float64.
COLUMNS = "work", "size", "compile", "warm", "peak memory", "error", "of ceiling", "speed over peer"


def measure(name, scale, ceilings):
    try:
        work = WORKLOADS[name](scale)
    except Unavailable as reason:
        return {"skipped": str(reason)}
    if work is None:
        return None
    warm, compiling, result = timing.time_jaxtl(work.run)
    memory, numbers = timing.peak_memory_mib(), np.asarray(work.numbers(result))
    flops, traffic = work.cost(result)
    shares = {
        "products": flops / ceilings["flops"] / warm,
        "memory": traffic / ceilings["bytes_per_second"] / warm,
    }
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = np.asarray(work.numbers((work.tight or work.run)()))
    peers = work.peers if scale == 1 else {}  # Most would take hours on the large size.
    return {
        "shape": work.shape,
        "compile_seconds": compiling,
        "warm_seconds": warm,
        "peak_memory_mib": memory,
        "error": relative_error(numbers, exact),
        "truth_error": None if work.truth is None else truth_error(numbers, work.truth),
        "ceiling": max(shares, key=shares.get),
        "share_of_ceiling": float(max(shares.values())),
        "peers": {peer: race(prepare, exact, warm) for peer, prepare in peers.items()},
    }


def truth_error(weights, ratio):
    return float(np.linalg.norm(weights - ratio) / np.linalg.norm(1 - ratio))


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


def in_fresh_process(fn, *args):
    """So that nothing is compiled yet, the peak memory is its own, and the device is free."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def table_row(row):
    if "skipped" in row:
        return row["work"], f"skipped: {row['skipped']}", *[""] * 6

    def versus(name, peer):
        if "skipped" in peer:
            return f"skipped {name}: {peer['skipped']}"
        error = "" if peer["error"] is None else f" (error {peer['error']:.0e})"
        return f"{peer['ratio']:.3g}x {name}{error}"

    return (
        row["work"],
        row["shape"],
        f"{row['compile_seconds']:.1f} s",
        f"{row['warm_seconds']:.3g} s",
        f"{row['peak_memory_mib']:.0f} MiB",
        f"{row['error']:.0e}",
        f"{row['share_of_ceiling']:.0%} {row['ceiling']}",
        "; ".join(versus(*item) for item in row["peers"].items()),
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sizes", nargs="+", choices=SCALES, default=list(SCALES))
    parser.add_argument("--output", type=Path, default=Path("benchmarks.json"))
    parser.add_argument(
        "--against", type=Path, help="another checkout, to compare first calls with"
    )
    options = parser.parse_args()
    report = {
        "machine": in_fresh_process(timing.describe_machine),
        "ceilings": (ceilings := in_fresh_process(timing.ceilings)),
        "results": [],
    }
    print(report["machine"])
    print("Ceilings: {flops:.3g} FLOP/s and {bytes_per_second:.3g} bytes/s\n".format(**ceilings))
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for name in options.only:
        for size in options.sizes:
            if row := in_fresh_process(measure, name, SCALES[size], ceilings):
                report["results"].append(row := {"work": name, "size": size} | row)
                print("|", " | ".join(table_row(row)), "|", flush=True)
                options.output.write_text(json.dumps(report, indent=1))
    if options.only == list(WORKLOADS):
        print()
        first_calls.report(first_calls.JOBS, options.against)
    print(f"\nWrote {options.output}")
