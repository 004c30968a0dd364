"""The optax loop, its parameters and its batches."""
