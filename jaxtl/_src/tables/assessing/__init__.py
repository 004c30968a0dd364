"""Measures a model on the target, and corrects it."""
