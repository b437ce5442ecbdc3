"""Copies, `verify` and `repair` on a buffer with every kind of value and edit."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from damaged_buffers import flip
from rich_buffers import CAPACITY, EPISODE, EPISODES, build, play, steps_of
from syncs import syncs_replaced

import diskreplay as dr

LOG = "data-0/log-0"


@pytest.fixture(autouse=True, scope="module")
def without_syncs():
    with syncs_replaced(lambda _: None):
        yield


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return build(tmp_path_factory.mktemp("values") / "original")


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "buffer")


@pytest.mark.parametrize("copy", ["checkpoint", "restore", "fork", "archive", "archive.zip"])
def test_a_copy_has_it_all_and_is_not_touched_by_later_edits(root, tmp_path, copy):
    before, path, options = steps_of(root), tmp_path / "copy", {}
    assert len(before) == CAPACITY - 2 * EPISODE
    assert all(step["labels"] == {"number": serial // EPISODE} for serial, step in before.items())
    with dr.ReplayBuffer(root) as buffer:
        buffer.checkpoint("then")
        if copy == "fork":
            buffer.fork(path).close()
        elif copy.startswith("archive"):
            dr.pack(buffer, tmp_path / copy)
            dr.unpack(tmp_path / copy, path)
        else:
            path, options = root, {"checkpoint": "then"} if copy == "checkpoint" else {}
        buffer.episodes.label(3, number="changed")
        buffer.episodes.drop(4)
        buffer.add_field("other", dr.Field((), "int8"))
        buffer.update(ids := buffer.ids(), reward=np.zeros(len(ids)), other=np.ones(len(ids)))
        play(buffer, EPISODES)
        if copy == "restore":
            buffer.restore("then")
            buffer.delete_checkpoint(dr.UNDO)
    assert steps_of(path, **options) == before
    assert dr.verify(path) == []
    if copy == "restore":
        assert sorted(name.partition("-")[0] for name in os.listdir(root)) == [
            "checkpoint",
            "control",
            "data",
            "zarr.json",
        ]
    if copy == "archive":
        assert dr.pack(root, tmp_path / copy).sent_bytes < dr.pack(root, tmp_path / "anew").sent_bytes
        dr.unpack(tmp_path / copy, path, overwrite=True)
        assert steps_of(path) == steps_of(root)


def blob_shards(root):
    return sorted((root / LOG / "blobs").glob("c.*"), key=lambda path: int(path.name.split(".")[1]))


def repaired(root, damaged):
    assert [Path(problem.path) for problem in dr.verify(root)] == [damaged]
    report = dr.repair(root)
    assert dr.verify(root) == []
    return report


@pytest.mark.parametrize(
    "damage", [lambda path: flip(path, 1601), Path.unlink, lambda path: os.truncate(path, 99)]
)
def test_a_damaged_blob_is_named_and_costs_only_the_steps_that_need_it(root, damage):
    before, path = steps_of(root), blob_shards(root)[-3]
    damage(path)
    with pytest.raises(dr.DamagedError, match="blobs"):
        steps_of(root)
    with pytest.raises(dr.DamagedError, match=path.name):
        dr.pack(root, root.with_name("archive"))
    report, after = repaired(root, path), steps_of(root)
    assert after.items() <= before.items()
    assert 0 < report.lost_steps == len(before) - len(after) <= 4 * EPISODE


@pytest.mark.parametrize("name", ["task", "points", "camera", "next_obs"])
def test_a_reference_to_an_oversized_blob_is_an_error_and_no_allocation(root, name):
    before, (path,) = steps_of(root), (root / LOG / "fields" / name).glob("c.*")
    with path.open("r+b") as file:
        file.seek(16 * 235 + 8)
        file.write(b"\xff\xff\xff\x7f")
    with dr.ReplayBuffer(root, mode="r") as buffer, pytest.raises(dr.DamagedError, match=LOG):
        buffer.get([235])
    report, after = repaired(root, path), steps_of(root)
    assert after.items() <= before.items()
    assert sorted(before.keys() - after.keys()) == ([235, 236, 237] if name == "next_obs" else [235])
    assert report.lost_steps == len(before) - len(after)


def test_a_damaged_file_of_labels_keeps_its_sound_lines(root):
    before, path = steps_of(root), root / "data-0/labels/log-0/0.jsonl"
    flip(path, path.read_bytes().index(b'"number": 20'))
    with pytest.raises(dr.DamagedError, match="jsonl"):
        steps_of(root)
    assert repaired(root, path).lost_steps == 0
    expected = {serial: step | ({"labels": {}} if serial >= 200 else {}) for serial, step in before.items()}
    assert steps_of(root) == expected


@pytest.mark.parametrize("name", ["updates-2.reward", "updates-2.score"])
def test_a_damaged_update_reads_as_the_one_before(root, name):
    before, field = steps_of(root), (name.partition(".")[2],)
    (path,) = (root / "data-0/sampling" / name / "log-0").glob("c.0*")
    flip(path, (12 if field == ("reward",) else 16) * 100 + 8)
    assert repaired(root, path).lost_steps == 0
    assert steps_of(root) == before | {100: before[100] | {field: before[101][field]}}


def test_the_loss_of_all_the_updates_of_a_field_is_not_silent(root):
    shutil.rmtree(folder := root / "data-0/sampling/updates-2.reward")
    assert repaired(root, folder / "zarr.json").lost_steps == 0
    assert {step["reward",] for step in steps_of(root).values()} == {-1}


@pytest.mark.parametrize("damage", [lambda path: flip(path, 3), Path.unlink])
def test_damage_to_the_last_drop_before_a_kill_does_not_bring_its_episodes_back(tmp_path, damage):
    before = steps_of(root := build(tmp_path / "buffer", killed=True))
    damage(path := root / LOG / "discards/c.0.0")
    for mode in ("r", "a"):
        with pytest.raises(dr.DamagedError, match="discards"):
            dr.ReplayBuffer(root, mode=mode)
    assert repaired(root, path).lost_steps == 0
    assert steps_of(root) == before


def test_a_rewrite_carries_edits_on_and_later_ones_win(root):
    before = steps_of(root)
    flip(path := root / LOG / "fields/serial/c.0", 8 * 123)
    assert repaired(root, path).lost_steps == 1
    assert steps_of(root) == {serial: step for serial, step in before.items() if serial != 123}
    assert not (root / "data-0").exists()
    with dr.ReplayBuffer(root) as buffer:
        buffer.update(ids := buffer.ids(), reward=np.full(len(ids), 9))
    assert {step["reward",] for step in steps_of(root).values()} == {9}


def test_the_compressed_values_of_a_lost_step_are_set_aside(root):
    with dr.ReplayBuffer(root, mode="r") as buffer:
        points = buffer.get([123])["points"]["values"].tobytes()
    flip(path := root / LOG / "fields/serial/c.0", 8 * 123)
    assert repaired(root, path).lost_steps == 1
    assert points in b"".join(shard.read_bytes() for shard in blob_shards(root / "set-aside/1"))


def test_a_damaged_file_of_labels_in_an_archive_is_named(root, tmp_path):
    dr.pack(root, tmp_path / "archive")
    flip(tmp_path / "archive/labels/log-0/0.jsonl", 50)
    with pytest.raises(dr.FormatError, match=r"damaged at labels/log-0/0\.jsonl"):
        dr.unpack(tmp_path / "archive", tmp_path / "copy")
