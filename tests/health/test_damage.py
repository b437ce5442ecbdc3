"""Damage of every kind is an error that names the file, never a crash or a hang, and can be repaired."""

import subprocess
import sys

import damage_cases
import pytest

import diskreplay as dr


@pytest.mark.parametrize(
    "arguments",
    [["bytes"], ["impostors"], ["absurd"]]
    + [[f"random{values}{kill}", "0", "8"] for values in ("", "-values") for kill in ("", "-after-kill")],
    ids=lambda arguments: arguments[0],
)
def test_damage(tmp_path, arguments):
    child = subprocess.run(
        [sys.executable, damage_cases.__file__, tmp_path, *arguments], capture_output=True, text=True
    )
    assert child.returncode == 0, f"{child.stdout}\n{child.stderr}"
    assert len(child.stdout.splitlines()) >= 8


@pytest.mark.parametrize("row", [3, 5])
def test_a_damaged_step_number_under_a_replayed_discard_is_an_error(tmp_path, row):
    """Unchecked, it would send the eviction past the end of the log, or make the length negative."""
    buffer = dr.ReplayBuffer(tmp_path, capacity=100, flush_interval=None)
    buffer.extend(serial=range(6), truncated=[0, 0, 1, 0, 0, 0])
    buffer.flush()
    buffer.discard_episode()
    buffer._handle.batches.store.abandon()
    with open(tmp_path / "data-0/log-0/links/c.0.0", "r+b") as links:
        links.seek(32 * row + 8)
        links.write((1 << 30).to_bytes(4, "little"))
    for mode in ("r", "a"):
        with pytest.raises(dr.DamagedError, match="links"):
            dr.ReplayBuffer(tmp_path, mode=mode)
    assert dr.verify(tmp_path)
