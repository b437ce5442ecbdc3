"""File systems that share blocks, or lack locks, shared maps or a way to reserve space."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from mounts import small_disk, xfs_disk
from processes import CHILDREN, needs_linux, needs_posix

import diskreplay as dr
from diskreplay.system import files, native

STEPS = 200_000


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


def fill(disk):
    assert shutil.disk_usage(disk).total < 400 << 20
    with open(disk / "filler", "ab", buffering=0) as filler:
        for size in (1 << 24, 1 << 18, 1 << 12):
            with suppress(OSError):
                while True:
                    filler.write(bytes(size))
            os.fsync(filler.fileno())


# In a process of its own, since the failure would be a SIGBUS.
UPDATE_ON_A_FULL_DISK = """
import sys, numpy as np, diskreplay as dr
with dr.ReplayBuffer(sys.argv[1], sampler=dr.Prioritized()) as buffer:
    buffer.sample(1)
    print("open", flush=True)
    input()
    buffer.update_priorities(buffer.ids(), 7.0)
    assert (buffer.priorities(buffer.sample(9)["id"]) == 7).all()
    try:
        buffer.add(step=0)
    except dr.StorageError:
        pass
"""


@needs_linux
@pytest.mark.parametrize("opened", ["original", "copy"])
def test_a_copy_that_shares_blocks_takes_updates_on_a_full_disk(tmp_path, opened):
    with xfs_disk(tmp_path / "disk") as disk:
        with dr.ReplayBuffer(disk / "original", sampler=dr.Prioritized()) as buffer:
            buffer.extend(step=np.arange(STEPS), priority=np.full(STEPS, 2.0))
            buffer.sample(1)
        subprocess.run(["cp", "-r", "--reflink=always", disk / "original", disk / "copy"], check=True)
        command = [sys.executable, "-c", UPDATE_ON_A_FULL_DISK, disk / opened]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as learner:
            assert learner.stdout.readline() == "open\n"
            fill(disk)
            learner.communicate("\n")
        assert learner.returncode == 0
        (disk / "filler").unlink()
        for name in ("original", "copy"):
            with dr.ReplayBuffer(disk / name, mode="r") as buffer:
                assert set(buffer.priorities(np.arange(STEPS))) == {7.0 if name == opened else 2.0}


@needs_linux
def test_a_full_disk_is_an_error_where_space_cannot_be_reserved_in_one_call(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", refusing(errno.EOPNOTSUPP))  # as on ZFS with musl
    with small_disk(tmp_path / "disk", 8) as disk, dr.ReplayBuffer(disk / "b") as buffer:
        with pytest.raises(dr.StorageError, match="No space"):
            for start in range(0, 10**6, 1000):
                buffer.extend(step=np.arange(start, start + 1000))
        assert buffer.get(buffer.ids())["step"].tolist() == list(range(start)) != []


@needs_posix
def test_a_link_to_a_read_only_file_is_copied_to_be_written(tmp_path):
    (original := tmp_path / "original").write_bytes(b"old")
    original.chmod(0o444)
    (tmp_path / "link").hardlink_to(original)
    tmp_path.chmod(0o777)

    def overwrite():
        os.chdir(tmp_path)
        if os.geteuid() == 0:  # root may write to any file
            os.setuid(65534)
        files.write_at(files.open_to_overwrite(b"link")[0], b"new")

    (child := CHILDREN.Process(target=overwrite)).start()
    child.join()
    assert (original.read_bytes(), (tmp_path / "link").read_bytes()) == (b"old", b"new")


def test_without_locks_a_writer_is_refused_and_a_reader_reads(tmp_path, monkeypatch):
    with dr.ReplayBuffer(tmp_path / "old") as buffer:
        buffer.extend(step=np.arange(5))
    with monkeypatch.context() as mount:
        mount.setattr(native, "lock", refusing(errno.ENOSYS))  # as on Lustre without -o flock
        for name in ("old", "new"):
            with pytest.raises(dr.StorageError, match=r"no locks.*local disk"):
                dr.ReplayBuffer(tmp_path / name)
        with dr.ReplayBuffer(tmp_path / "old", mode="r") as reader:
            assert len(reader) == dr.describe(tmp_path / "old")["length"] == 5
    dr.ReplayBuffer(tmp_path / "new").close()


@pytest.mark.parametrize("mode", ["a", "r"])
def test_without_shared_maps_opening_says_so(tmp_path, monkeypatch, mode):
    dr.ReplayBuffer(tmp_path).close()
    with monkeypatch.context() as mount:
        mount.setattr(native, "map_memory", refusing(errno.ENODEV))  # as on FUSE with direct I/O
        with pytest.raises(dr.StorageError, match=r"shared memory maps.*local disk"):
            dr.ReplayBuffer(tmp_path, mode=mode)
    dr.ReplayBuffer(tmp_path).close()
