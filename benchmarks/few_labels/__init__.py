"""Graphs and semi-supervised learning."""
