"""Weighted models."""
