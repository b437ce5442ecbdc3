"""What differs between systems stays inside system/, and the guarantees hold on each of them."""

import gc
import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from crash_contents import Content
from crash_steps import SAMPLERS, open_buffer
from crash_workload import Workload
from places import ROOT
from processes import needs_linux, needs_proc

import diskreplay as dr
from diskreplay.jit.compiling import kernel
from diskreplay.system import batched_calls, clock, files, locks
from diskreplay.system.linux.calls import linux_call

NOT_EVERYWHERE = re.compile(
    r"import (fcntl|resource|msvcrt|pwd|termios)\b|ctypes\.(CDLL|PyDLL|WinDLL)|mmap\.(MADV|MAP|PROT)_"
    r"|\bos\.(p(read|write)|fdatasync|posix_f|sendfile|sched_|sysconf|fork|register_at_fork|uname|get[ue]+id"
    r"|O_(NOFOLLOW|NONBLOCK|DIRECT|CLOEXEC))|st_blocks|signal\.SIGKILL|CLOCK_MONOTONIC"
)


def test_only_system_and_jit_name_what_some_system_lacks():
    sources = [
        path
        for path in ROOT.glob("diskreplay/**/*.py")
        if not {"system", "jit"} & {*path.relative_to(ROOT).parts}
    ]
    assert len(sources) > 50
    assert not [
        (path.name, found[0]) for path in sources if (found := NOT_EVERYWHERE.search(path.read_text("utf-8")))
    ]


_missing = linux_call("a_function_that_no_library_has")


@kernel
def call_what_is_missing():
    return _missing(1, 2)


@kernel
def read_clocks():
    return clock.monotonic_ns(), clock.time_ns()


def test_a_missing_function_fails_and_is_not_fatal():
    assert call_what_is_missing() == -1


def test_kernels_read_pythons_clocks():
    read_clocks()
    before, read, after = (
        (time.monotonic_ns(), time.time_ns()),
        read_clocks(),
        (time.monotonic_ns(), time.time_ns()),
    )
    tick = time.get_clock_info("time").resolution * 1e9
    assert all(low <= middle <= high + tick for low, middle, high in zip(before, read, after, strict=True))


WITH_AN_OLD_C_LIBRARY = """
import ctypes, sys, llvmlite.binding
find, abort = ctypes.CDLL.__getitem__, ctypes.cast(ctypes.CDLL(None).abort, ctypes.c_void_p).value
ctypes.CDLL.__getitem__ = lambda library, name: find(library, "missing" if name == "statx" else name)
llvmlite.binding.add_symbol("statx", abort)
import pytest
sys.exit(pytest.main(["-q", "tests/system/test_cold_reads.py", "-k", "direct_reads_skip_the_cache"]))
"""


@needs_linux
def test_direct_reads_need_nothing_newer_than_glibc_2_17():
    finished = subprocess.run(
        [sys.executable, "-c", WITH_AN_OLD_C_LIBRARY], cwd=ROOT, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout


def shards(path):
    return len(list(path.glob("data-0/log-0/fields/step/c.*")))


def add_and_flush(buffer, turns):
    for _ in range(turns):
        buffer.extend(step=np.arange(64), truncated=np.arange(64) % 8 == 7)
        buffer.flush()


def test_eviction_frees_the_disk_once_a_reader_lets_go(tmp_path):
    with dr.ReplayBuffer(tmp_path, 64, shard_bytes=512) as writer:
        add_and_flush(writer, 1)
        with dr.ReplayBuffer(tmp_path, mode="r") as reader:
            reader.sample(8)
            add_and_flush(writer, 10)
            assert reader.get(reader.ids())["step"].tolist() == list(range(64))
        add_and_flush(writer, 1)
        assert shards(tmp_path) <= 3


def test_a_shard_that_may_not_be_deleted_yet_goes_later(tmp_path, monkeypatch):
    with dr.ReplayBuffer(tmp_path, 64, shard_bytes=512) as writer:
        with monkeypatch.context() as in_use:
            in_use.setattr(writer._handle.batches.store.writer, "_reuses_files", False)
            in_use.setattr(batched_calls, "delete", list)
            add_and_flush(writer, 10)
            assert shards(tmp_path) >= 10
        writer.flush()
        assert shards(tmp_path) <= 3


def test_a_small_buffer_takes_little_space(tmp_path):
    with dr.ReplayBuffer(tmp_path, sampler=dr.Prioritized()) as buffer:
        add_and_flush(buffer, 1)
        buffer.sample(1)
        buffer.checkpoint("copy")
    assert dr.describe(tmp_path)["bytes_on_disk"] < 4 << 20


@pytest.mark.parametrize("compress", [None, "zstd"])
def test_a_closed_buffer_holds_none_of_its_files(tmp_path, compress):
    """Windows and NFS could not delete its folder otherwise."""
    frames, path = np.zeros((9, 64, 64), np.uint8), tmp_path / "b"
    gc.disable()
    try:
        with dr.ReplayBuffer(path, sampler=dr.Prioritized(), compress=compress) as writer:
            writer.extend(obs=frames[:-1], next_obs=frames[1:], truncated=np.arange(8) == 7)
            writer.checkpoint("then")
            writer.restore("then")
            with dr.ReplayBuffer(path, mode="r", sampler=dr.Prioritized()) as reader:
                for buffer in (writer, reader):
                    buffer.update_priorities(buffer.sample(4)["id"], 2.0)
                    buffer.sample_sequences(2, 2)
                    assert len(buffer.episodes[0]["id"]) == len(next(buffer.epoch(8))["id"]) == 8
        if sys.platform == "linux":
            assert str(path) not in Path("/proc/self/maps").read_text()
        shutil.rmtree(path)
    finally:
        gc.enable()


def test_the_command_line_prints_to_a_pipe_that_lacks_some_characters(tmp_path):
    with dr.ReplayBuffer(tmp_path) as buffer:
        buffer.add(**{"報酬": 1.0})
    command = [sys.executable, "-m", "diskreplay.cli", "info", tmp_path]
    narrow = {"PYTHONIOENCODING": "cp1252"}
    finished = subprocess.run(command, env=os.environ | narrow, capture_output=True)
    assert finished.returncode == 0 and b"float" in finished.stdout, finished.stderr


def test_a_folder_is_held_by_one_at_a_time(tmp_path):
    with locks.folder_locked(tmp_path) as first, locks.folder_locked(tmp_path) as second:
        files.replace_durably(tmp_path / "file", b"a\nb\r\n\x1a", tmp_path / "draft")
        assert first and not second
    with locks.folder_locked(tmp_path) as third:
        assert third and (tmp_path / "file").read_bytes() == b"a\nb\r\n\x1a"


@needs_proc
def test_a_change_of_sampler_unmaps_the_files_that_it_replaces(tmp_path):
    """Windows cannot delete them until then, so it must not be left to the garbage collector."""
    with open_buffer(tmp_path, flush_interval=None) as buffer:
        workload = Workload(buffer, Content(), np.random.default_rng(0), 0)
        gc.disable()
        try:
            for before, after in itertools.permutations(SAMPLERS, 2):
                buffer.sampler = before
                workload.make("extend", "sample", "update")
                buffer.select([0]).sample(2)
                buffer.flush()
                buffer.sampler = after
                maps = Path("/proc/self/maps").read_text().splitlines()
                assert not [
                    line
                    for line in maps
                    if re.search(r"/(tree|tokens)/.*deleted", line) and str(tmp_path) in line
                ]
        finally:
            gc.enable()
