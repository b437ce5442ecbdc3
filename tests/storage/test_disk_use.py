"""What a buffer takes on the disk follows its live steps, and Zarr is told the truth about its arrays."""

import contextlib
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

import diskreplay as dr


def is_held(path):
    """Whether it is deleted already, and shown only because NFS or bindfs keeps an open file so."""
    return path.name.startswith((".nfs", ".fuse_hidden"))


def sizes(folder):
    """The apparent and the real bytes of a folder, as a copy without hard links would have them."""
    statuses = [path.stat() for path in folder.rglob("*") if path.is_file() and not is_held(path)]
    return sum(each.st_size for each in statuses), sum(512 * each.st_blocks for each in statuses)


def add_steps(buffer, start, stop, width=100):
    states = np.arange(start, stop + 1, dtype=np.float32)[:, None].repeat(width, 1)
    ends = np.arange(start, stop) % 50 == 49
    buffer.extend(obs=states[:-1], next_obs=states[1:], reward=states[:-1, 0], terminated=ends)


def arrays_of(folder):
    members = zarr.open_group(folder / "data-0/log-0", mode="r").members(max_depth=None)
    return {name: member for name, member in members if isinstance(member, zarr.Array)}


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized()], ids=["uniform", "prioritized"])
@pytest.mark.parametrize(("steps", "checkpoints"), [(3, 10), (1000, 0), (1000, 10), (70_000, 2)])
def test_a_closed_buffer_looks_no_larger_than_it_is(tmp_path, steps, checkpoints, sampler):
    with dr.ReplayBuffer(tmp_path / "run", 5000, sampler=sampler) as buffer:
        add_steps(buffer, 0, steps)
        buffer.sample(4)
        for number in range(checkpoints):
            buffer.checkpoint(str(number))
        buffer.fork(tmp_path / "fork").close()
    dr.pack(tmp_path / "run", tmp_path / "archive")
    dr.unpack(tmp_path / "archive", tmp_path / "unpacked")
    # An archive leaves out the evicted rows of a shard, which then are a hole in the unpacked one.
    for name in ["run", "fork"] + ["unpacked"] * (steps < 5000):
        apparent, real = sizes(tmp_path / name)
        assert apparent <= 2 * real + (2 << 20), name
        assert dr.verify(tmp_path / name) == []


def test_a_named_writers_rewritten_values_are_cut_short_under_a_reader(tmp_path):
    with dr.ReplayBuffer(tmp_path, writer="actor") as actor:
        add_steps(actor, 0, 100)
        with dr.ReplayBuffer(tmp_path, mode="r") as reader:
            for value, stop in [(-1, 20_000), (-2, 20_100), (-3, 40_000)]:
                with dr.ReplayBuffer(tmp_path) as owner:
                    owner.update(ids := owner.ids(), reward=np.full(len(ids), value))
                    assert (reader.get(ids)["reward"] == value).all()
                add_steps(actor, len(ids), stop)
                expected = [value] * len(ids) + list(range(len(ids), stop))
                assert reader.get(reader.ids())["reward"].tolist() == expected
    dr.ReplayBuffer(tmp_path).close()
    apparent, real = sizes(tmp_path / "data-0/sampling")
    assert apparent <= 2 * real + (2 << 20)
    assert dr.verify(tmp_path) == []


def test_zarr_reads_whole_arrays_of_the_exact_length_after_each_close(tmp_path):
    done = 0
    with dr.ReplayBuffer(tmp_path, shard_bytes=1 << 19) as buffer:
        add_steps(buffer, 0, 1)
    with dr.ReplayBuffer(tmp_path, mode="r") as reader:
        for done, stop in zip(
            [1, 2, 2, 100, 300, 2048, 2049], [2, 2, 100, 300, 2048, 2049, 9000], strict=True
        ):
            with dr.ReplayBuffer(tmp_path, sampler=dr.Prioritized()) as buffer:
                assert len(reader) == done
                add_steps(buffer, done, stop)
                assert reader.get(reader.ids())["next_obs"][:, -1].tolist() == list(range(1, stop + 1))
                assert (buffer.priorities(buffer.ids()) == 1).all()
                live = arrays_of(tmp_path)["fields/next_obs"]
                assert stop <= len(live[:]) <= stop + 2048
                assert live[:stop, 0].tolist() == list(range(1, stop + 1))
            arrays = arrays_of(tmp_path)
            assert arrays["fields/next_obs"][:][:, 0].tolist() == list(range(1, stop + 1))
            assert arrays["fields/reward"][:].tolist() == list(range(stop))
            assert len(arrays["episodes"][:]) == len(arrays["keyframes/next_obs"][:]) == len(reader.episodes)
            assert arrays["links"].metadata.dimension_names == ("step", "links_0")
            assert zarr.open_array(tmp_path / "data-0/sampling/priorities/log-0")[:].tolist() == [1] * stop
            assert dr.verify(tmp_path) == []


def held_but_deleted():
    """The bytes of the deleted files that this process still has mapped."""
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [line[0].split("-") for line in lines if line[-1] == "(deleted)" and "/data-0/" in line[-2]]
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def frames(env, step):
    return np.full(8192, (env * 7 + step) % 251, np.uint8)


@pytest.mark.parametrize(("envs", "length"), [(1, 10), (1, 1), (4, 10)])
def test_discarding_most_episodes_keeps_the_disk_bounded_and_every_live_step(tmp_path, envs, length):
    capacity, shard_bytes, kept, step = 200, 1 << 18, [], 0
    buffer = dr.ReplayBuffer(tmp_path, capacity, shard_bytes=shard_bytes, flush_interval=None)
    with buffer, contextlib.ExitStack() as later:
        for episode in range(5000 // length // envs):
            for _ in range(length):
                for env in range(envs):
                    buffer.add(obs=frames(env, step), next_obs=frames(env, step + 1), at=[env, step], env=env)
                step += 1
            for env in range(envs):
                if (episode * envs + env) % 33:
                    buffer.discard_episode(env)
                else:
                    buffer.end_episode(env)
                    kept += [[env, each] for each in range(step - length, step)]
            if episode == 20:
                buffer.checkpoint("early")
                early = buffer.get(buffer.ids())
                reader = later.enter_context(dr.ReplayBuffer(tmp_path, mode="r"))
        buffer.flush()
        wide = sum(sizes(tmp_path / "data-0/log-0" / group)[1] for group in ("fields", "keyframes"))
        assert wide < 3 * capacity * 8192 * (1 + 1 / length) + 9 * shard_bytes
        for handle in (buffer, reader):
            stored = handle.get(handle.ids())
            assert sorted(stored["at"].tolist()) == sorted(kept)
            assert (stored["obs"] == [frames(*at) for at in stored["at"]]).all()
            assert (stored["next_obs"] == [frames(env, step + 1) for env, step in stored["at"]]).all()
        buffer.restore("early")
        np.testing.assert_equal(buffer.get(buffer.ids()) | {"id": 0}, early | {"id": 0})
    assert dr.verify(tmp_path) == []


def test_an_endless_episode_does_not_keep_the_entries_of_later_ones(tmp_path):
    others = np.arange(1, 201)
    with dr.ReplayBuffer(tmp_path, 1000, shard_bytes=1 << 16, flush_interval=None) as buffer:
        for step in range(1000):
            buffer.add(obs=step, next_obs=step + 1, terminated=False)
            buffer.add_batch(obs=others, next_obs=-others, terminated=others > 0, env=others)
        expected = buffer.episodes.table()
    assert sizes(tmp_path / "data-0/log-0/episodes")[1] < 16 * 200_000 / 5
    with dr.ReplayBuffer(tmp_path) as buffer:
        assert buffer.episodes.table()["first_id"].tolist() == expected["first_id"].tolist()
        assert buffer.episodes[0]["obs"].tolist() == list(range(996, 1000))
        buffer.fork(tmp_path / "fork").close()
    assert sizes(tmp_path / "fork/data-0/log-0/episodes")[1] < 16 * 200_000 / 5
    assert dr.verify(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_idle_reader_lets_go_of_evicted_shards(tmp_path):
    with dr.ReplayBuffer(tmp_path, 1000, shard_bytes=1 << 16) as buffer:
        add_steps(buffer, 0, 1000)
        with dr.ReplayBuffer(tmp_path, mode="r") as reader:
            before = held_but_deleted()
            reader.sample(4)
            add_steps(buffer, 1000, 5000)
            buffer.flush()
            deadline = time.monotonic() + 60
            while held_but_deleted() > before and time.monotonic() < deadline:
                time.sleep(0.1)
            assert held_but_deleted() <= before
