"""Cores, and the runner that compiles each stage of a computation once."""
