"""Alignment and the training of networks."""
