"""Edits on a full disk, in a buffer of format 1, and where their files are gone."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
from crash_steps import Counting
from mounts import small_disk
from places import FIXTURES

import diskreplay as dr
from diskreplay.sampling.rowstate.overlays import Overlay
from diskreplay.storage.column import WatchedColumn


def add_episodes(buffer):
    steps = np.arange(3000)
    buffer.extend(
        obs=steps, next_obs=steps + 1, reward=0 * steps, memory=0 * steps, terminated=steps % 3 == 2
    )
    return buffer.ids()


def test_on_a_full_disk_an_edit_is_made_or_changes_nothing(tmp_path):
    options = {"sampler": Counting(), "fields": {"memory": dr.Field(mutable=True)}}
    with small_disk(tmp_path / "disk", 8) as disk, dr.ReplayBuffer(disk / "run", **options) as buffer:
        ids = add_episodes(buffer)
        buffer.update(ids, memory=np.ones(3000))
        buffer.episodes.label(0, first=True)
        buffer.sample(10)
        buffer.flush()
        with suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        for value in range(2, 7):
            buffer.update(ids, memory=np.full(3000, value))
            buffer.sample(3000)
        edits = [
            lambda: buffer.update(ids, memory=np.zeros(3000), reward=np.ones(3000)),
            lambda: buffer.episodes.label(range(200), text="x" * 100),
            lambda: buffer.episodes.drop(range(1, 900)),
        ]
        for edit in edits:
            with pytest.raises(dr.StorageError, match="No space"):
                edit()
        buffer.flush()
        steps = dr.ReplayBuffer(buffer.path, mode="r").get(ids)
        assert (steps["memory"] == 6).all() and not steps["reward"].any()
        assert list(buffer.episodes.labelled().values()) == [{"first": True}]
        (disk / "filler").unlink()
        for edit in edits:
            edit()
        assert len(buffer.episodes) == 101 and buffer.episodes[0]["reward"].all()
        buffer.close()
        assert not dr.verify(buffer.path)


def test_a_buffer_of_format_1_takes_every_edit(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-1.tar.gz", tmp_path, filter="data")
    path = tmp_path / "buffer"
    with dr.ReplayBuffer(path, mode="r") as reader:
        table = reader.episodes.table()
        with dr.ReplayBuffer(path, metadata={"env": "old"}) as buffer:
            buffer.episodes.label(-1, success=True)
            buffer.episodes.drop(table[:-2])
            buffer.add_field("value", dr.Field())
            ids = buffer.episodes.ids(-1)
            buffer.update(ids, action=np.full(len(ids), 7), value=np.full(len(ids), 8))
        assert reader.episodes.table()["id"].tolist() == table["id"][-2:].tolist()
        assert (reader.episodes.labels(-1), reader.metadata) == ({"success": True}, {"env": "old"})
        assert (reader.episodes[-1]["action"] == 7).all() and (reader.episodes[-1]["value"] == 8).all()
    assert not dr.verify(path)


@pytest.mark.parametrize("mode", ["a", "r"])
def test_lost_updates_are_not_passed_over_in_silence(tmp_path, mode):
    with dr.ReplayBuffer(tmp_path) as buffer:
        buffer.update(add_episodes(buffer), reward=np.ones(3000))
    shutil.rmtree(tmp_path / "data-0/sampling/updates.reward")
    with pytest.raises(dr.DamagedError, match=r"updates\.reward"):
        dr.ReplayBuffer(tmp_path, mode=mode)


def test_a_reader_sees_the_updates_behind_a_shard_that_a_power_cut_lost(tmp_path):
    run, cut = tmp_path / "run", tmp_path / "cut"
    with dr.ReplayBuffer(run, shard_bytes=1024, flush_interval=None) as buffer:
        ids = add_episodes(buffer)
        buffer.update(ids, reward=np.ones(3000))
        shutil.copytree(run, cut)
    for shard in (1, 2, 5):
        (cut / f"data-0/sampling/updates.reward/log-0/c.{shard}.0").unlink()
    with dr.ReplayBuffer(cut, mode="r") as reader:
        seen = reader.get(ids)["reward"]
        assert seen[0] == seen[-1] == 1 and not seen.all()
        with dr.ReplayBuffer(cut) as owner:
            np.testing.assert_array_equal(owner.get(ids)["reward"], seen)
            owner.update(ids, reward=np.full(3000, 2))
            assert (reader.get(ids)["reward"] == 2).all()


def test_a_reader_opens_while_a_restore_deletes_the_updates(tmp_path, monkeypatch):
    with dr.ReplayBuffer(tmp_path) as buffer:
        buffer.update(add_episodes(buffer), reward=np.ones(3000))
        buffer.checkpoint("ones")
        buffer.update(buffer.ids(), reward=np.full(3000, 2))
        open_copies = Overlay.open_copies

        def after_a_restore(overlay, count):
            monkeypatch.undo()
            buffer.restore("ones")
            open_copies(overlay, count)

        monkeypatch.setattr(Overlay, "open_copies", after_a_restore)
        with dr.ReplayBuffer(tmp_path, mode="r") as reader:
            assert (reader.sample(64)["reward"] == 1).all()


def test_a_draw_keeps_the_updates_that_a_restore_deletes_before_they_are_mapped(tmp_path, monkeypatch):
    with dr.ReplayBuffer(tmp_path, shard_bytes=4096) as buffer:
        buffer.update(add_episodes(buffer), reward=np.full(3000, -1))
        with dr.ReplayBuffer(tmp_path, mode="r") as reader, reader._handle.lock:
            reader.sample(1)
            add_episodes(buffer)
            buffer.update(buffer.ids(), reward=np.full(6000, -1))
            buffer.checkpoint("all")
            follow = WatchedColumn.follow

            def after_a_restore(column, start, stop):
                monkeypatch.undo()
                buffer.restore("all")
                return follow(column, start, stop)

            monkeypatch.setattr(WatchedColumn, "follow", after_a_restore)
            assert (reader.sample(256)["reward"] == -1).all()
            assert dr.UNDO in buffer.checkpoints
