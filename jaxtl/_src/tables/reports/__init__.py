"""Puts what was found into words."""
