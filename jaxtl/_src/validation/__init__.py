"""Folds, and how a fit chooses its own penalties."""
