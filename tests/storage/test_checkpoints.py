"""Checkpoints, restores and forks."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from crash_contents import Content, check_content, note_ids, read_content, serials_by_id
from crash_steps import SAMPLERS, open_buffer
from crash_workload import Workload
from mounts import small_disk
from numbered_steps import files_under
from places import ROOT
from processes import CAN_FORK, needs_posix

import diskreplay as dr


@pytest.fixture
def run(tmp_path):
    """A prioritized buffer that has evicted, with open episodes and uneven priorities."""
    with open_buffer(tmp_path / "b", dr.Prioritized(), seed=1, flush_interval=None) as buffer:
        workload = Workload(buffer, Content(), np.random.default_rng(0), 0)
        move_on(workload)
        yield workload


def move_on(workload):
    workload.make(*["extend", "add_batch"] * 8, "update_priorities", "update", "flush")


def everything(buffer):
    ids = buffer.ids()
    return buffer.get(ids) | {"priority": buffer.priorities(ids), "mass": buffer.masses(ids)}


def draws(buffer):
    return [buffer.sample(8)["id"].tolist() for _ in range(3)]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
def test_a_restore_brings_back_rows_priorities_and_draws_after_eviction(run, sampler):
    buffer = run.buffer
    buffer.sampler = sampler
    run.make("extend", "sample", "sample")
    buffer.checkpoint("then")
    kept, largest, drawn = everything(buffer), buffer.max_priority, draws(buffer)
    move_on(run)
    buffer.update_priorities(buffer.ids(), 99.0)
    assert not np.isin(kept["id"], buffer.ids()).any()
    for _ in range(2):
        buffer.restore("then")
        np.testing.assert_equal(everything(buffer), kept)
        assert (buffer.max_priority, draws(buffer)) == (largest, drawn)
    assert dr.verify(buffer.path) == []


def test_a_restore_can_be_undone_and_so_can_that(run):
    buffer = run.buffer
    buffer.checkpoint("then")
    then = everything(buffer)
    buffer.resize(100)
    run.content = read_content(buffer)
    move_on(run)
    now = everything(buffer)
    for name, state in [("then", then), (dr.UNDO, now), (dr.UNDO, then)]:
        buffer.restore(name)
        np.testing.assert_equal(everything(buffer), state)
        assert (buffer.capacity, buffer.checkpoints) == (100, ["then", dr.UNDO])


def test_the_capacity_in_force_outlasts_a_restore_and_never_evicts_a_checkpoints_steps(tmp_path):
    with dr.ReplayBuffer(path := tmp_path / "b", 10) as buffer:
        buffer.extend(x=np.arange(10))
        buffer.checkpoint("ten")
    with dr.ReplayBuffer(path, capacity=1000) as buffer:
        buffer.restore("ten")
        buffer.extend(x=np.arange(50))
        assert (buffer.capacity, len(buffer)) == (1000, 60)
        with buffer.fork(tmp_path / "fork", checkpoint="ten") as fork:
            assert (fork.capacity, len(fork)) == (1000, 10)
        buffer.resize(4)
        buffer.restore("ten")
        assert (buffer.capacity, len(buffer)) == (10, 10)
        buffer.clear()
    with dr.ReplayBuffer(path, capacity=4) as buffer:
        with pytest.raises(dr.InvalidInputError, match=r"has 10 steps.*capacity=4"):
            buffer.restore("ten")
        assert (buffer.capacity, len(buffer)) == (4, 0)


def test_declared_fields_outlast_the_restore_of_an_empty_checkpoint(tmp_path):
    with dr.ReplayBuffer(tmp_path) as buffer:
        buffer.checkpoint("empty")
    with dr.ReplayBuffer(tmp_path, fields={"x": dr.Field((), "int8")}) as buffer:
        buffer.restore("empty")
        buffer.add(x=1)
        assert buffer.sample(1)["x"].dtype == np.int8


def test_no_id_is_given_out_again_and_old_ones_update_nothing(run):
    buffer, known = run.buffer, {}
    buffer.checkpoint("then")
    for name in ("then", dr.UNDO, "then", "then"):
        run.make("add_batch")
        note_ids(known, serials_by_id(buffer))
        abandoned = buffer.ids()[-3:]
        buffer.restore(name)
        run.episodes.clear()
        run.make("add_batch")
        note_ids(known, serials_by_id(buffer))
        buffer.update_priorities(abandoned, 77.0)
        assert 77.0 not in buffer.priorities(buffer.ids())


def test_a_checkpoint_leaves_episodes_open_and_a_restore_ends_them(tmp_path):
    with dr.ReplayBuffer(tmp_path / "b") as buffer:
        buffer.add(obs=0, next_obs=1)
        buffer.checkpoint("mid-episode")
        buffer.add(obs=1, next_obs=2)
        assert len(buffer.episodes) == 1
        buffer.restore("mid-episode")
        buffer.add(obs=1, next_obs=2)
        assert len(buffer.episodes) == 2


def test_a_checkpoint_from_before_the_first_write_frees_the_fields(tmp_path):
    with dr.ReplayBuffer(tmp_path / "b") as buffer:
        buffer.checkpoint("empty")
        buffer.add(x=1)
        first = buffer.ids()[0]
        buffer.restore("empty")
        assert (len(buffer), buffer.fields) == (0, {})
        buffer.add(y=np.zeros(3))
        assert buffer.ids()[0] > first
        buffer.restore(dr.UNDO)
        assert buffer.sample(1)["x"] == 1


def test_names_are_any_text_and_are_listed_oldest_first(tmp_path):
    names = ["step 10", "../outside", "Step 10", "zarr.json", "名前\n\0"]
    with dr.ReplayBuffer(tmp_path / "b") as buffer:
        for name in names:
            buffer.add(x=1)
            buffer.checkpoint(name)
        with pytest.raises(dr.AlreadyExistsError, match="overwrite=True"):
            buffer.checkpoint("step 10")
        buffer.checkpoint("step 10", overwrite=True)
        assert buffer.checkpoints == [*names[1:], "step 10"]
    assert [entry["length"] for entry in dr.describe(tmp_path / "b")["checkpoints"]] == [2, 3, 4, 5, 5]
    assert os.listdir(tmp_path) == ["b"]


def test_an_unknown_name_is_refused_with_the_known_ones(run, tmp_path):
    buffer = run.buffer
    buffer.checkpoint("then")
    for call in (
        buffer.restore,
        buffer.delete_checkpoint,
        lambda name: buffer.fork(tmp_path / "f", checkpoint=name),
    ):
        with pytest.raises(dr.NotFoundError, match="'then'"):
            call("never")
    assert buffer.checkpoints == ["then"]
    move_on(run)
    assert read_content(buffer).serials == run.content.serials


def test_deleting_a_checkpoint_frees_what_only_it_held(run):
    buffer = run.buffer
    buffer.checkpoint("then")
    move_on(run)
    size, state = dr.describe(buffer.path)["bytes_on_disk"], everything(buffer)
    buffer.delete_checkpoint("then")
    assert dr.describe(buffer.path)["bytes_on_disk"] < 0.85 * size
    np.testing.assert_equal(everything(buffer), state)


def test_nothing_done_later_changes_a_byte_of_a_checkpoint_or_a_fork(run, tmp_path):
    buffer = run.buffer
    buffer.checkpoint("then")
    buffer.fork(tmp_path / "fork").close()
    folders = [*buffer.path.glob("checkpoint-*"), tmp_path / "fork"]
    before = [files_under(folder) for folder in folders]
    for _ in range(2):
        run.make("update_priorities", "update", "discard_episode", "add_batch", "sample")
        move_on(run)
        buffer.restore("then")
        run.content, run.episodes = read_content(buffer), {}
    assert [files_under(folder) for folder in folders] == before


def test_a_fork_starts_equal_and_never_touches_its_parent(run, tmp_path):
    parent = run.buffer
    parent.checkpoint("then")
    with parent.fork(tmp_path / "one") as one, parent.fork(tmp_path / "two") as two:
        np.testing.assert_equal(everything(one), everything(parent))
        assert (one.sampler, one.capacity, one.checkpoints) == (parent.sampler, parent.capacity, [])
        assert draws(one) != draws(two) != draws(parent)
        parent.close()
        before = files_under(parent.path)
        forked = Workload(one, run.content, run.rng, run.serial)
        forked.make("update_priorities", "update", "add_batch", "discard_episode")
        move_on(forked)
        assert files_under(parent.path) == before
        shutil.rmtree(parent.path, ignore_errors=not CAN_FORK)  # Windows keeps what the forks have mapped
        assert read_content(two).serials == run.content.serials
    assert dr.verify(tmp_path / "one") == dr.verify(tmp_path / "two") == []


def test_forks_of_a_checkpoint_with_one_seed_draw_alike(run, tmp_path):
    run.buffer.checkpoint("then")
    then = everything(run.buffer)
    move_on(run)
    one, two = (run.buffer.fork(tmp_path / name, checkpoint="then", seed=5) for name in ("one", "two"))
    with one, two:
        np.testing.assert_equal(everything(one), then)
        assert draws(one) == draws(two)


def test_a_fork_overwrites_nothing(run, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes").write_text("mine")
    for target in (tmp_path / "taken", tmp_path / "taken/notes", run.buffer.path):
        with pytest.raises(dr.AlreadyExistsError):
            run.buffer.fork(target)
    assert files_under(tmp_path / "taken") == {tmp_path / "taken/notes": b"mine"}


def test_a_fork_with_a_refused_seed_is_not_made(run, tmp_path):
    with pytest.raises(dr.InvalidInputError, match="seed"):
        run.buffer.fork(tmp_path / "fork", seed=-1)
    assert not (tmp_path / "fork").exists()


def test_a_reader_checkpoints_and_forks_the_unflushed_rows_of_a_live_writer(run, tmp_path):
    run.make("extend", "add_batch", "discard_episode", "add_batch")
    with dr.ReplayBuffer(run.buffer.path, mode="r") as reader:
        reader.checkpoint("by a reader")
        with reader.fork(tmp_path / "fork") as fork:
            check_content(read_content(fork), [run.content])
        with pytest.raises(dr.ReadOnlyError):
            reader.restore("by a reader")
    then = run.content
    move_on(run)
    run.buffer.restore("by a reader")
    check_content(read_content(run.buffer, with_checkpoints=False), [then])


def linked(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_nlink > 1]


def test_a_fork_to_another_file_system_is_a_copy(run, tmp_path):
    with small_disk(tmp_path / "disk", 8) as disk, run.buffer.fork(disk / "far") as far:
        np.testing.assert_equal(everything(far), everything(run.buffer))
        assert not linked(far.path)
    with run.buffer.fork(tmp_path / "near") as near:
        assert linked(near.path)


def test_checkpoints_work_on_a_file_system_without_hard_links(run, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    run.buffer.checkpoint("then")
    then = everything(run.buffer)
    move_on(run)
    run.buffer.restore("then")
    np.testing.assert_equal(everything(run.buffer), then)


@needs_posix
def test_the_benchmark_runs_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "benchmarks.checkpoints", "--gigabytes=0.01", f"--scratch={tmp_path}"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "restore" in finished.stdout
    assert not any(tmp_path.iterdir())
