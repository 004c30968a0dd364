"""Numerical solvers and their implicit gradients."""
