"""Input checks, result types, row utilities and kernels."""
