"""Work past a limit is refused at once. It runs in a process with capped memory and time."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxtl

MEMORY_CAP, SECONDS_CAP = 4 * 2**30, 120
TALL, WIDE, Y = np.arange(1e6), np.ones((5, 10**5)), np.arange(5) % 2
BOTH = np.broadcast_to(np.float32(1), (6000, 6000))
LONG = BOTH[:5000, :2000]
SITES = np.arange(999)
C = {"num_classes": 2}


def chain(n):
    return jaxtl.Graph.from_edges([0], [1], [1.0], num_nodes=n)


# fmt: off
PAST = [
    (lambda: jaxtl.fit_kmm(TALL, Y), "1,000,000 rows.*25,000.*rank=128"),
    (lambda: jaxtl.fit_kmm(TALL, Y, rank=10**5), "rank has 100,000 centres.*fewer"),
    (lambda: jaxtl.fit_kde_ratio(TALL, Y), "pairs .*fit_ratio"),
    (lambda: jaxtl.fit_rulsif(TALL, TALL, centers=10**4), "centers has 10,000 .*fewer"),
    (lambda: jaxtl.fit_kliep(TALL, TALL, centers=TALL), "centers has 1,000,000 .*fewer"),
    (lambda: jaxtl.gaussian_graph(TALL, bandwidth=1), "1,000,000 rows.*15,000.*knn_graph"),
    (lambda: jaxtl.rbf_kernel(TALL, TALL, bandwidth=1), "entries.*fit_kernel_features"),
    (lambda: jaxtl.squared_mmd(TALL, TALL), "pairs .*subsample"),
    (lambda: jaxtl.kde_log_density(TALL, TALL), "pairs .*subsample"),
    (lambda: jaxtl.density_weights(TALL, TALL), "pairs .*subsample"),
    (lambda: jaxtl.fit_kernel_features(TALL, num_features=10**5), "num_features has .*fewer"),
    (lambda: jaxtl.fit_tca(TALL, Y, num_components=1, kernel_features=10**5), "centres.*fewer"),
    (lambda: jaxtl.easy_adapt_features(TALL, 0, num_tasks=10**4), "entries.*fit_multitask_shared"),
    (lambda: chain(10**5).to_dense(), "entries.*the Graph itself"),
    (lambda: jaxtl.fit_multitask_graph(Y, Y, Y, chain(10**5), lam=1), "tasks.*multitask_shared"),
    (lambda: jaxtl.sweep(max, {"a": TALL, "b": TALL}), "grid has .* cells.*at random"),
    (lambda: jaxtl.sweep(max, {"a": TALL}, static="a"), "1,000,000 static combinations.*10,000"),
    (lambda: jaxtl.adapt(WIDE, Y + 0.5 * Y.cumsum(), WIDE), "x_source has 100,000 columns.*5,000"),
    (lambda: jaxtl.adapt(SITES, SITES % 7, Y, source_domains=SITES), "999 sites.*100"),
    (lambda: jaxtl.fit_transport(TALL, TALL), "x_source, with x_target, has .* pairs"),
    (lambda: jaxtl.estimate_risk(BOTH, TALL[:6000], BOTH[:9]), "6,000 features"),
    (lambda: jaxtl.shift_test(BOTH, BOTH[:9]), "6,000 features"),
    (lambda: jaxtl.fit_ratio(BOTH, BOTH[:9]), "6,000 features.*fit_kmm"),
    (lambda: jaxtl.fit_covariate_shift(BOTH, TALL[:6000], BOTH[:9]), "6,000 features"),
    (lambda: jaxtl.fit_logistic(LONG, TALL[:5000] % 999, num_classes=999), "2,000 features"),
    *(
        (call, "100,000 features.*fit_kernel_features")
        for call in (
            lambda: jaxtl.fit_coral(WIDE, WIDE),
            lambda: jaxtl.fit_linear_transport(WIDE, WIDE),
            lambda: jaxtl.fit_entropy_balancing(WIDE, WIDE),
            lambda: jaxtl.fit_self_training(WIDE, Y, Y < 2, **C),
            lambda: jaxtl.fit_gaussian_mixture(WIDE, Y, Y < 2, **C),
        )
    ),
]
# fmt: on


def print_refusals():
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    for call, _ in PAST:
        with pytest.raises(ValueError) as refusal:
            call()
        print(json.dumps(str(refusal.value)))


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
def test_refusals_name_the_scalable_option_before_any_large_allocation():
    script = "from tests.inputs.test_limits import print_refusals; print_refusals()"
    options = {"cwd": Path(__file__).parents[2], "timeout": SECONDS_CAP, "text": True}
    lines = subprocess.check_output([sys.executable, "-c", script], **options).splitlines()
    for line, (_, message) in zip(lines, PAST, strict=True):
        assert re.search(message, line), (message, line)
