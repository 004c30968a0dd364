"""The density-ratio estimators."""
