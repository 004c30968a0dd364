"""Reads raw tables, labels and predictions."""
