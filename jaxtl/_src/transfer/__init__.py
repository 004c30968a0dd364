"""Whole adaptation methods, built from the other layers."""
