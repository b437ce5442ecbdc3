"""A fast writer fills evicted shards again, but never one that anybody else can see."""

import os
import time

import numpy as np
import pytest
from mounts import mounted, small_disk
from processes import needs_linux

import diskreplay as dr
from diskreplay.storage import flushing

pytestmark = needs_linux
SHARD_ROWS = 512
SERIALS = "data-0/log-0/fields/serial"


@pytest.fixture
def path(tmp_path):
    with small_disk(tmp_path / "memory", 50) as folder:
        yield folder / "b"


@pytest.fixture
def by_hand(monkeypatch):
    monkeypatch.setattr(flushing.FlushingStore, "_flush_in_background", lambda _: None)


def open_buffer(path):
    return dr.ReplayBuffer(path, capacity=SHARD_ROWS, shard_bytes=8 * SHARD_ROWS)


def add_shard(buffer):
    start = buffer.stats()["added"]
    buffer.extend(serial=np.arange(start, start + SHARD_ROWS), truncated=np.arange(SHARD_ROWS) % 8 == 7)


def turn_over(buffer, times=4):
    for _ in range(times):
        add_shard(buffer)
        buffer.flush()


def spare_files(path):
    return list(path.rglob("spare.*"))


def test_an_evicted_shard_is_filled_again(path, by_hand):
    with open_buffer(path) as buffer:
        add_shard(buffer)
        held = os.open(path / SERIALS / "c.0", os.O_PATH)  # keeps the inode, without opening the file
        turn_over(buffer, 2)
        assert os.fstat(held).st_nlink == 1 and not (path / SERIALS / "c.0").exists()
        assert os.readlink(f"/proc/self/fd/{held}").endswith(("c.2", "c.3"))
        os.close(held)
        turn_over(buffer)
        assert buffer.get(buffer.ids())["serial"].tolist() == list(range(6 * SHARD_ROWS, 7 * SHARD_ROWS))
    assert not spare_files(path) and not dr.verify(path)


def keep_open(file):
    descriptor = os.open(file, os.O_RDONLY)
    return lambda: os.pread(descriptor, 8 * SHARD_ROWS, 0)


def keep_linked(file):
    link = file.parents[4] / "link"
    os.link(file, link)
    return lambda: link.read_bytes()[: 8 * SHARD_ROWS]


def keep_mapped(file):
    """As a reader does, whose map has no descriptor."""
    reader = dr.ReplayBuffer(file.parents[4], mode="r")
    column = reader._handle.batches.store.logs[0].columns["fields/serial"]
    return lambda: (reader, column.read(0, SHARD_ROWS).tobytes())[1]


@pytest.mark.parametrize("keep", [keep_open, keep_linked, keep_mapped])
@pytest.mark.parametrize("overlaid", [False, True])
def test_a_shard_that_another_sees_never_changes(path, by_hand, tmp_path, keep, overlaid):
    layers = [tmp_path / name for name in ("lower", "upper", "work")]
    for layer in layers:
        layer.mkdir()
    options = "lowerdir={},upperdir={},workdir={},userxattr".format(*layers)
    with mounted(tmp_path / "overlay", "-t", "overlay", "-o", options, "none") as overlay:
        path = overlay / "b" if overlaid else path
        with open_buffer(path) as buffer:
            add_shard(buffer)
            read = keep(path / SERIALS / "c.0")
            turn_over(buffer)
            assert read() == np.arange(SHARD_ROWS).tobytes()


def test_a_checkpoint_outlives_the_reuse_of_its_shards(path, by_hand):
    with open_buffer(path) as buffer:
        turn_over(buffer)
        buffer.checkpoint("kept")
        turn_over(buffer)
        buffer.restore("kept")
        assert buffer.get(buffer.ids())["serial"].tolist() == list(range(3 * SHARD_ROWS, 4 * SHARD_ROWS))


def test_spares_go_with_clear_and_after_a_kill(path, by_hand):
    buffer = open_buffer(path)
    turn_over(buffer)
    assert spare_files(path)
    buffer.clear()
    assert not spare_files(path)
    turn_over(buffer)
    buffer._handle.batches.store.abandon()
    assert spare_files(path) and not dr.verify(path)
    open_buffer(path).close()
    assert not spare_files(path)


def test_spares_go_once_the_writer_rests(path, monkeypatch):
    monkeypatch.setattr(flushing, "SPARE_SECONDS", 0.3)
    with dr.ReplayBuffer(path, SHARD_ROWS, shard_bytes=8 * SHARD_ROWS, flush_interval=0.01) as buffer:
        deadline = time.monotonic() + 60
        while not spare_files(path):
            add_shard(buffer)
            assert time.monotonic() < deadline
        while spare_files(path):
            time.sleep(0.01)
            assert time.monotonic() < deadline


def test_repair_takes_no_leftover_row_for_a_lost_one(path, by_hand):
    with open_buffer(path) as buffer:
        turn_over(buffer)
        buffer.add(serial=-1, truncated=True)
    for file in (path / "data-0/log-0/cursor").iterdir():
        file.unlink()
    assert dr.repair(path).lost_steps == 0
