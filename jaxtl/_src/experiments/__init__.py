"""Sweeps and folds. Nothing here knows an estimator."""
