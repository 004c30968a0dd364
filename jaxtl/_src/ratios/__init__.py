"""Density-ratio estimators and diagnostics."""
