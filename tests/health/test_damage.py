"""Damage of every kind is an error that names the file, never a crash or a hang, and can be repaired."""

import subprocess
import sys

import damage_cases
import numpy as np
import pytest
from damaged_buffers import overwrite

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


@pytest.mark.parametrize(
    ("sampler", "name", "cell_bytes"),
    [(dr.Prioritized(), "priorities/log-0/c.0", 8), (dr.RewardBackprop(), "tokens/log-0/c.0.0", 16)],
)
def test_damaged_state_of_a_step_evicted_since_the_last_flush_does_no_harm(
    tmp_path, sampler, name, cell_bytes
):
    buffer = dr.ReplayBuffer(tmp_path, capacity=10, sampler=sampler, flush_interval=None)
    buffer.extend(serial=range(10), reward=np.ones(10))
    buffer.flush()
    buffer.extend(serial=range(10, 15), reward=np.ones(5))
    buffer._handle.batches.store.abandon()
    overwrite(tmp_path / "data-0/sampling" / name, 2 * cell_bytes, np.float64(np.nan).tobytes())
    assert dr.verify(tmp_path) == []
    for mode in ("r", "a"):
        with dr.ReplayBuffer(tmp_path, mode=mode, sampler=sampler) as buffer:
            assert set(buffer.sample(1000)["serial"]) == set(range(5, 15))
