"""Sweeps, folds and progress bars. Nothing here knows an estimator."""
