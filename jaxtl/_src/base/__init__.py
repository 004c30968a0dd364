"""Compiling, workarounds for JAX versions, results, row blocks and scaling."""
