"""A small buffer with every kind of value and edit, and ways to read and to use it."""

import shutil
from types import SimpleNamespace

import numpy as np
import simplejpeg

import diskreplay as dr
from diskreplay.nested import flatten

EPISODE, EPISODES, CAPACITY = 10, 24, 150


def play(buffer, episode):
    random = np.random.default_rng(episode)
    frames = random.integers(4, size=(EPISODE + 2, 24, 24), dtype=np.uint8)
    for step in range(EPISODE):
        buffer.add(
            obs=frames[step : step + 2],
            next_obs=frames[step + 1 : step + 3],
            camera=random.integers(256, size=(8, 8, 3), dtype=np.uint8),
            task=f"open drawer {episode // 4}",
            points=random.random((step % 4, 3), np.float32),
            half=np.float32(step),
            reward=np.float32(step),
            serial=episode * EPISODE + step,
            terminated=step == EPISODE - 1,
            priority=episode + 1.0,
        )


def build(path, *, killed=False):
    fields = {
        "obs": dr.Field((2, 24, 24), "uint8", codec="zstd"),
        "camera": dr.Field((8, 8, 3), "uint8", codec=dr.Jpeg(80)),
        "points": dr.Field((None, 3), "float32"),
        "half": dr.Field((), "bfloat16"),
    }
    options = {"fields": fields, "frame_stack": 2, "shard_bytes": 4096, "metadata": {"env": "Maze"}}
    with dr.ReplayBuffer(path, CAPACITY, sampler=dr.Prioritized(), flush_interval=None, **options) as buffer:
        for episode in range(EPISODES):
            play(buffer, episode)
            buffer.episodes.label(len(buffer.episodes) - 1, number=episode)
        buffer.add_field("score", dr.Field((2,), "float32"))
        for value in (1, 2):  # the second time needs a second copy of the values
            ids = buffer.ids()[::value]
            buffer.update(ids, reward=np.full(len(ids), -value), score=np.full((len(ids), 2), value))
        buffer.update(ids[:9], task=["rewritten"] * 9, points=np.ones((9, 2, 3), np.float32))
        buffer.episodes.drop([2, 5])
        if killed:
            play(buffer, EPISODES)
            return shutil.copytree(path, path.with_name(f"{path.name}-killed"))
    return path


def steps_of(path, **options):
    """Each step's values, priority and labels, by its serial."""
    with dr.ReplayBuffer(path, mode="r", **options) as buffer:
        assert buffer.metadata == {"env": "Maze"}
        steps = {}
        for index in range(len(buffer.episodes)):
            ids = buffer.episodes.ids(index)
            batch = flatten(buffer.get(ids) | {"priority": buffer.priorities(ids)})
            del batch["id",]
            for row, serial in enumerate(batch["serial",].tolist()):
                step = {key: values[row : row + 1].tolist()[0] for key, values in batch.items()}
                step["points", "values"] = step["points", "values"][: step["points", "length"]]
                steps[serial] = step | {"labels": buffer.episodes.labels(index)}
        return steps


def contents(path):
    """The steps, after checking that each value is one that was added or that an edit gave."""
    steps, added = steps_of(path), {}
    for episode in {serial // EPISODE for serial in steps}:
        play(SimpleNamespace(add=lambda **step: added.update({step["serial"]: step})), episode)
    for serial, step in steps.items():
        true = added[serial]
        for name in ("obs", "next_obs", "half", "terminated"):
            assert step[name,] == np.asarray(true[name]).tolist(), name
        assert step["camera",] == simplejpeg.decode_jpeg(dr.Jpeg(80).encode(true["camera"])).tolist()
        assert step["task",] in (true["task"], "rewritten")
        assert step["points", "values"] in (true["points"].tolist(), [[1, 1, 1]] * 2)
        assert step["reward",] in (true["reward"], -1, -2)
        assert step["score",] in ([0, 0], [1, 1], [2, 2])
        assert step["labels"] in ({}, {"number": serial // EPISODE})
    return steps


def uses(path):
    """Calls that between them decode and change every kind of value."""

    def read():
        with dr.ReplayBuffer(path, mode="r", n_step=2) as buffer:
            buffer.sample(64)
            buffer.sample_sequences(8, 3, pad=True)
            list(buffer.scan())
            buffer.episodes.labelled()

    def edit():
        with dr.ReplayBuffer(path, sampler=dr.Prioritized(), flush_interval=None) as buffer:
            buffer.update(ids := buffer.sample(8)["id"], reward=np.zeros(8), task=["again"] * len(ids))
            play(buffer, EPISODES + 1)
            buffer.episodes.label(0, seen=True)
            buffer.episodes.drop(0)
            buffer.checkpoint("late")

    return [lambda: dr.describe(path), read, edit]
