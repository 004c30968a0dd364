"""The benchmark command runs and reports. No time is judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import suite


@pytest.mark.slow
def test_the_command_prints_a_table_and_writes_json(tmp_path):
    options = "--only", "mixture", "--sizes", "small", "--output", tmp_path / "report.json"
    command = sys.executable, "-m", "benchmarks", *options
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
    report = json.loads((tmp_path / "report.json").read_text())
    (row,) = report["results"]
    assert "| mixture | 10,000 x 20" in printed and "jax" in report["machine"]["versions"]
    assert 0 < row["error"] < 1e-3 and row["peak_memory_mib"] > 0


def test_a_missing_peer_is_reported():
    outcome = suite.race(lambda: __import__("no_such_peer"), None, 1.0)
    assert outcome == {"skipped": "no_such_peer is not installed"}
