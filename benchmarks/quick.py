"""For an accelerator: checks each family against float64, and times three large sweeps.

Each sweep also runs on the machine's CPU. With no accelerator, they run once, scaled down.
"""

import json
import os
import time
from functools import partial

import jax
import numpy as np

import jaxtl
from benchmarks import timing
from benchmarks.covariate_shift.speed import RIDGES, TAUS
from benchmarks.work import CLOSE_ENOUGH, Rival, Work, gaussians, race, relative_error, versus
from examples import paper_table

CHECKED = (
    *("first_call", "regression_grid", "classification_grid", "logistic_ratio", "kmm", "rulsif"),
    *("risk", "propagation", "many_tasks", "coral", "transport", "training"),
)
COLUMNS = "work", "size", "compile", "warm", "of ceiling", "on the CPU", "gap", "speed over peer"


def ridge_grid(full):
    def fit(x, y, ratio, *, tau, ridge):
        return jaxtl.fit_iwls(x, y, weights=jaxtl.flattened_weights(ratio, tau=tau), ridge=ridge)

    def one_ridge():
        from sklearn.linear_model import Ridge

        model, part = Ridge(n * RIDGES[25]), slice(n // 10)
        return Rival(
            lambda _: model.fit(x[part], y[part], ratio[part]).coef_, part=None, factor=10_500
        )

    n, d = (1_000_000, 256) if full else (50_000, 64)
    x, y, _, ratio = gaussians(n, d)
    return Work(
        f"{n:,} x {d}, 21 x 50",
        partial(jaxtl.sweep(fit, {"tau": TAUS, "ridge": RIDGES}), *jax.device_put((x, y, ratio))),
        lambda result: result.value.coef,
        lambda _: (21 * n * (d + 2) ** 2, x.nbytes),
        {"a loop of Ridge": one_ridge},
    )


def paper_seeds(full):
    def loop():
        from benchmarks import paper_loop

        run = partial(paper_loop.table, 5, sizes=[100], weightings=paper_loop.WEIGHTS[:1])
        return Rival(lambda _: run(), part=None, factor=count / 5)

    count = 10_000 if full else 100
    trial = partial(paper_table.trial, weights=paper_table.WEIGHTS["flattened"], n=100)
    grid = {name: paper_table.grid[name] for name in ("estimator", "seed", "strength", "fold")}
    grid["seed"] = jax.random.split(jax.random.key(0), count)
    return Work(
        f"{count:,} seeds, 3 x 6 x 5",
        jaxtl.sweep(trial, grid, chunk={"seed": 2500}, progress=False),
        lambda result: result.value["test"],
        lambda _: (0, count * 4 * (300**2 + 4 * 100 * 300)),  # Each distance, once.
        {"the NumPy loop": loop},
    )


def dense_kmm(full):
    source, _, target, _ = gaussians(n := 20_000 if full else 4000, 10)
    return Work(
        f"{n:,} + {n:,} x 10",
        partial(jaxtl.fit_kmm, *jax.device_put((source, target)), bandwidth=4.5, tol=1e-3),
        lambda fit: fit.weights,
        lambda fit: (0, 4 * n**2 * int(fit.info.num_steps)),
    )


def error_of(line):
    work = line(1)
    return relative_error(work.numbers(work.run()), work.in_float64())


def measure(line, full, with_peers, platform=None):
    jax.config.update("jax_platforms", platform or jax.config.jax_platforms)
    work = line(full)
    warm, compiling, result = timing.time_jaxtl(work.run)
    return {
        "shape": work.shape,
        "compile_seconds": compiling,
        "warm_seconds": warm,
        "cost": work.cost(result),
        "numbers": np.asarray(work.numbers(result)),
        "peers": {k: race(v, None, warm) for k, v in work.peers.items() if with_peers},
    }


def timed(line, accelerated, ceilings):
    row = timing.in_fresh_process(measure, line, accelerated, True)
    row |= timing.share_of_ceiling(row.pop("cost"), row["warm_seconds"], ceilings)
    numbers = row.pop("numbers")
    if accelerated:
        host = timing.in_fresh_process(measure, line, True, False, "cpu")
        row |= {
            "cpu_seconds": host["warm_seconds"],
            "gap": relative_error(numbers, host["numbers"]),
        }
    return {"work": line.__name__} | row


def table_row(row):
    return (
        row["work"],
        row["shape"],
        f"{row['compile_seconds']:.1f} s",
        f"{row['warm_seconds']:.3g} s",
        f"{row['share_of_ceiling']:.0%} {row['ceiling']}",
        *((f"{row['cpu_seconds']:.3g} s", f"{row['gap']:.0e}") if "gap" in row else ("", "")),
        "; ".join(versus(*item) for item in row["peers"].items()),
    )


def main(workloads, output):
    """Returns what went wrong, if anything did."""
    start = time.perf_counter()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The checks share the device.
    machine, ceilings = map(timing.in_fresh_process, (timing.describe_machine, timing.ceilings))
    print(
        machine,
        "\nCeilings: {flops:.3g} FLOP/s and {bytes_per_second:.3g} bytes/s\n".format(**ceilings),
    )

    report = {"machine": machine, "ceilings": ceilings, "errors": {}, "results": []}
    with timing.fresh_processes(min(os.cpu_count(), 6)) as pool:  # They are not timed.
        for name, error in zip(
            CHECKED, pool.map(error_of, map(workloads.get, CHECKED)), strict=True
        ):
            report["errors"][name] = error
            print(f"{name}: {error:.0e} from float64", flush=True)

    print("\n|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for line in (ridge_grid, dense_kmm, paper_seeds):
        report["results"].append(row := timed(line, machine["backend"] != "cpu", ceilings))
        print("|", " | ".join(table_row(row)), "|", flush=True)
        output.write_text(json.dumps(report, indent=1))
    print(f"\nWrote {output} after {time.perf_counter() - start:.0f} s")
    wrong = [name for name, error in report["errors"].items() if not error <= CLOSE_ENOUGH]
    return f"Too far from float64: {wrong}" if wrong else None
