"""Short runs of the kill, power-cut and Ctrl-C scripts, and forks that are cut short."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from crash_contents import Content, check_folder, read_content
from crash_steps import open_buffer
from crash_workload import Workload, warm_up
from interrupts import interrupt_calls
from mounts import small_disk
from places import SUPPORT
from power_cuts import cut_power, syncs_going_to
from processes import CAN_FORK
from simulated_disk import Disk

import diskreplay as dr
from diskreplay.storage.log import blob_array


@pytest.fixture
def memory(tmp_path):
    """These tests make thousands of files, and no real sync matters to them."""
    with small_disk(tmp_path / "memory", 200) as path:
        yield path


@pytest.fixture(params=["0", "1"], ids=["raw", "blobs"])
def either_kind(request, monkeypatch):
    monkeypatch.setenv("WORKLOAD_BLOBS", request.param)
    monkeypatch.setattr(blob_array, "WINDOW", blob_array.WINDOW)  # which the workload changes


def test_no_kill_loses_an_acknowledged_step(request, tmp_path, either_kind):
    scratch = request.getfixturevalue("memory") if sys.platform == "linux" else tmp_path
    kills = 80 if CAN_FORK else 12
    command = [sys.executable, SUPPORT / "torture.py", f"--kills={kills}", "--seed=1", f"--scratch={scratch}"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.stdout.startswith(f"Survived {kills} kills"), finished.stderr


def test_a_power_cut_leaves_the_last_flush_or_later(memory, either_kind):
    hits = cut_power(memory, cuts=100, seed=1)
    assert {"open", "flush", "close", "checkpoint", "restore"} <= set(+hits)


@pytest.mark.parametrize(
    "site",
    [
        "sync_rows:sync_files",
        "sync_rows:sync_folders",
        "LogWriter.commit:write_state",
        "replace_durably:sync_file",
        "sync_tree:sync_file",
        "sync_tree:sync_folder",
        "make_folder:sync_folder",
        "LogWriter.commit:sync_folders",
    ],
)
def test_power_cuts_notice_a_missing_sync(memory, site):
    with pytest.raises((AssertionError, dr.DiskReplayError)):
        cut_power(memory, cuts=300, seed=1, without=site)


def test_a_creation_that_a_power_cut_meets_can_be_repeated(memory):
    (memory / "disk").mkdir()
    disk, rng, roots = Disk(memory / "disk"), np.random.default_rng(0), []

    def on_sync(descriptor):
        for _ in range(4):
            roots.append(memory / str(len(roots)))
            disk.after_power_cut(roots[-1], rng).close()
        disk.sync(descriptor)

    with syncs_going_to(on_sync):
        open_buffer(disk.root / "buffer").close()
    disk.close()
    for root in roots:
        with open_buffer(root / "buffer") as buffer:
            assert read_content(buffer) == Content()


def test_a_fork_that_a_power_cut_meets_is_whole_or_absent(memory):
    (memory / "disk").mkdir()
    disk, rng, survivors = Disk(memory / "disk"), np.random.default_rng(0), []

    def cut():
        survivor = disk.after_power_cut(memory / str(len(survivors)), rng)
        survivor.close()
        survivors.append(survivor.root)

    def on_sync(descriptor):
        if (disk.root / "forks/one").exists() or ((disk.root / "forks").exists() and rng.random() < 0.1):
            cut()
        disk.sync(descriptor)

    with syncs_going_to(on_sync), open_buffer(disk.root / "buffer", dr.Prioritized()) as buffer:
        workload = Workload(buffer, Content(), rng, 0)
        workload.make(*["extend"] * 5, "update_priorities")
        with buffer.fork(disk.root / "forks/one"):
            cut()
            roots = list(survivors)
    disk.close()
    forks = [root / "forks/one" for root in roots]
    assert not forks[0].exists() and forks[-1].exists()
    for path in [*filter(Path.exists, forks), *(root / "buffer" for root in roots)]:
        check_folder(path, [workload.content], dr.Prioritized(), {})


def test_ctrl_c_at_any_line_leaves_a_usable_buffer(memory, either_kind):
    places = interrupt_calls(memory, buffers=8, share=0.08, seed=1)
    assert {place.split()[0] for place in places} >= {"open", "extend", "flush", "restore", "close"}


def test_ctrl_c_from_a_real_signal_leaves_a_usable_buffer(memory, either_kind):
    warm_up(memory / "b")
    rng, interrupts = np.random.default_rng(0), 0
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with open_buffer(memory / "b", dr.Prioritized(), flush_interval=0.005) as buffer:
            workload = Workload(buffer, Content(), rng, 0)
            while interrupts < 100:
                call = workload.plan(str(rng.choice(["extend", "add", "flush", "update_priorities"])))
                try:
                    signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5, -3))
                    call.run()
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    workload.content = call.contents[-1]
                except KeyboardInterrupt:
                    interrupts += 1
                    workload.resume_after(call)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    check_folder(memory / "b", [workload.content], dr.Prioritized(), {})
