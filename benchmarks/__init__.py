"""Benchmarks; run each as ``python -m benchmarks.NAME``. The tests share their cases and peers."""
