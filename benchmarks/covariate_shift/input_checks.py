"""The share of the main benchmark's warm time that goes to reading and checking its input."""

from benchmarks.covariate_shift.speed import regression_grid
from benchmarks.timing import describe_machine, time_jaxtl
from jaxtl._src.inputs import checks
from jaxtl._src.inputs.domains import read_domains
from jaxtl._src.inputs.groups import distinct
from jaxtl._src.inputs.targets import read_targets


def read(x, y, target, *, ratio, taus, ridges):
    """What ``fit_covariate_shift`` does before it computes, centring and narrowing included."""
    source, target = distinct(*read_domains(x, target)[:2])[:2]
    y = read_targets("y_source", y, len(x), None)
    grid = checks.setting_grid("taus", taus, 1), checks.setting_grid("ridges", ridges)
    return source, target, y, grid, checks.weights("ratio", ratio, len(x), None)


if __name__ == "__main__":
    print(describe_machine())
    run = regression_grid(1).run
    whole, part = time_jaxtl(run)[0], time_jaxtl(lambda: read(*run.args, **run.keywords))[0]
    print(f"{1e3 * part:.1f} ms of {1e3 * whole:.0f} ms, which adds {part / (whole - part):.1%}")
