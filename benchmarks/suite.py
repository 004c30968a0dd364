"""Times every family of methods on the backend that JAX finds, beside each installed peer."""

import argparse
import importlib
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks import first_calls, quick, timing
from benchmarks.timing import in_fresh_process
from benchmarks.work import Unavailable, race, relative_error, versus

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
    exact = work.in_float64()
    peers = work.peers if scale == 1 else {}  # Most would take hours on the large size.
    return {
        "shape": work.shape,
        "compile_seconds": compiling,
        "warm_seconds": warm,
        "peak_memory_mib": memory,
        "error": relative_error(numbers, exact),
        "truth_error": None if work.truth is None else truth_error(numbers, work.truth),
        **timing.share_of_ceiling(work.cost(result), warm, ceilings),
        "peers": {peer: race(prepare, exact, warm) for peer, prepare in peers.items()},
    }


def truth_error(weights, ratio):
    return float(np.linalg.norm(weights - ratio) / np.linalg.norm(1 - ratio))


def table_row(row):
    if "skipped" in row:
        return row["work"], f"skipped: {row['skipped']}", *[""] * 6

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
    parser.add_argument("--quick", action="store_true", help=quick.__doc__.splitlines()[0])
    options = parser.parse_args()
    if options.quick:
        sys.exit(quick.main(WORKLOADS, options.output))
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
