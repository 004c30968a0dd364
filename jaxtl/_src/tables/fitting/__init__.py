"""Chooses folds, fits the candidates and mixes them."""
