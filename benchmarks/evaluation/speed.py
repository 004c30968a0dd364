"""This family's timed lines. Each takes 1 for the usual size, or 10."""

from functools import partial

import numpy as np

import jaxtl
from benchmarks.work import Work, gaussians


def line(n, run, numbers, width):
    return Work(f"{n:,} + {n:,} x 20", run, numbers, lambda _: (2 * n * width, 160 * n))


def risk(scale):
    x, y, target, ratio = gaussians(n := 10_000 * scale, 20)
    return line(
        n, partial(jaxtl.estimate_risk, x, y**2, target, ratio=ratio), lambda r: r.high, 5 * 107**2
    )


def conformal(scale):
    _, y, _, ratio = gaussians(n := 10_000 * scale, 20)
    run = partial(jaxtl.conformal_threshold, abs(y), coverage=0.9, weights=ratio, new_weights=ratio)
    return line(n, run, lambda thresholds: thresholds, 20)


def shift_test(scale):
    x, _, target, _ = gaussians(n := 10_000 * scale, 20)
    return line(n, partial(jaxtl.shift_test, x, target), lambda test: test.column_gaps, 2000 * 144)


def label_shift(scale):
    x, _, target, _ = gaussians(n := 10_000 * scale, 20)
    y, other = np.arange(n) % 20, np.arange(n) % 30 % 20
    logits = [
        3 * (v + 3 * np.eye(20, dtype=np.float32)[ids]) for v, ids in ((x, y), (target, other))
    ]
    return line(
        n, partial(jaxtl.fit_label_shift, logits[0], y, logits[1]), lambda f: f.prior, 20 * 400
    )


def balancing(scale):
    x, _, target, _ = gaussians(n := 10_000 * scale, 20)
    return line(n, partial(jaxtl.fit_entropy_balancing, x, target), lambda f: f.weights, 5 * 400)


LINES = risk, conformal, shift_test, label_shift, balancing
