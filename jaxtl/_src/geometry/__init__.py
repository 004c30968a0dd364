"""Kernels, densities, neighbours and graphs."""
