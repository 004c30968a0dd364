"""Benchmarks, a folder for each family of methods. The tests share their cases and peers.

In each, ``speed`` holds lines of ``python -m benchmarks``, ``peers`` independent solutions, and
``accuracy`` a table to run, as with ``python -m benchmarks.ratios.accuracy``.
"""
