"""Target error and ratio error with default settings. Most tables need ``JAXTL_DATA``."""

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits, load_wine

import jaxtl
from benchmarks import cases
from benchmarks.timing import describe_machine

BUNDLED = [cases.digits, cases.digits_reversed, cases.diabetes_unshifted]
FROM_FOLDER = [
    cases.airfoil,
    cases.abalone,
    cases.airfoil_unshifted,
    cases.abalone_unshifted,
    cases.california,
    cases.wine,
]
SHIFTS = [(0.5, 1.0), (1.0, 1.0), (0.0, 0.9), (0.0, 0.7), (0.0, 0.5)]


def adaptation():
    print("\n| case | adapted | unadapted | ratio |\n|---|---|---|---|")
    for draw in BUNDLED + FROM_FOLDER * cases.has_data():
        adapted, plain = cases.adaptation_errors(draw)
        print(
            f"| {draw.__name__} | {adapted:.4g} | {plain:.4g} | {adapted / plain:.3f} |", flush=True
        )
    if not cases.has_data():
        print(f"\nSkipped without JAXTL_DATA: {[draw.__name__ for draw in FROM_FOLDER]}")
    print(f"\nsinc, true ratio, 10 folds, 1,000 trials: target MSE {cases.sinc_error(1000):.4f}")


def ratios():
    print("\n| target | d = 1 | d = 5 | d = 20 |\n|---|---|---|---|")
    for shift, scale in SHIFTS:
        errors = (cases.relative_ratio_error(d, shift=shift, scale=scale) for d in (1, 5, 20))
        print(f"| shift {shift}, scale {scale} |", *(f"{error:.2f} |" for error in errors))


def default_logistic_ridge():
    """Held-out log loss of the default ridge, beside fixed ones, on standardised features."""
    ridges = None, 1e-5, 1e-4, 1e-3, 1e-2
    print("\n| table |", *(f"ridge {ridge} |" for ridge in ridges), "\n" + "|---" * 6 + "|")
    for load in (load_wine, load_breast_cancer, load_digits):
        x, y = load(return_X_y=True)
        x = (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-12)
        losses = np.zeros(len(ridges))
        for fold in np.asarray(jaxtl.kfold_masks(None, len(x), num_folds=5)):
            for i, ridge in enumerate(ridges):
                model = jaxtl.fit_logistic(x, y, num_classes=y.max() + 1, mask=fold, ridge=ridge)
                losses[i] += (
                    jaxtl.weighted_nll(model.logits(x), y, likelihood="categorical", mask=~fold) / 5
                )
        print(f"| {load.__name__.removeprefix('load_')} |", *(f"{loss:.3f} |" for loss in losses))


if __name__ == "__main__":
    print(describe_machine())
    adaptation()
    ratios()
    default_logistic_ridge()
