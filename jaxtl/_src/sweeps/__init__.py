"""Sweeps, their results and checkpoints, and progress bars. Nothing here knows an estimator."""
