"""Weights, losses and penalties."""
