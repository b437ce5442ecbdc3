"""The Ape-X example starts its own Ray, trains, and leaves ordinary buffers behind."""

import subprocess
import sys
from pathlib import Path

import diskreplay as dr

EXAMPLE = Path(__file__).parent.parent / "examples/apex.py"


def test_a_short_run_fills_both_shards(tmp_path):
    command = [sys.executable, EXAMPLE, "--path", tmp_path, "--shards", "2", "--updates", "20"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "update 20:" in finished.stdout
    shards = [dr.describe(tmp_path / f"shard-{index}") for index in range(2)]
    assert all(shard["length"] and not shard["writer_live"] for shard in shards)
    assert sum(shard["sampled"] for shard in shards) == 20 * 256
