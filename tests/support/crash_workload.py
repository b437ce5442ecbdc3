"""Random calls on a small buffer, each with its outcome, for the tests that break in on them."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from crash_contents import Content, check_content, check_folder, read_content
from crash_steps import (
    CAPACITY,
    ENVS,
    SAMPLERS,
    STACK,
    check_rows,
    open_buffer,
    points_of,
    steps_of,
    task_of,
    with_blobs,
)

import diskreplay as dr

# How often each call is made.
CALLS = {
    "add": 8,
    "add_batch": 6,
    "extend": 12,
    "end_episode": 1,
    "discard_episode": 2,
    "sample": 4,
    "update_priorities": 3,
    "update": 6,
    "add_field": 0.5,
    "add_metadata": 0.3,
    "label": 3,
    "drop": 2,
    "set_sampler": 1,
    "flush": 3,
    "resize": 1,
    "clear": 0.3,
    "checkpoint": 1.5,
    "delete_checkpoint": 1,
    "restore": 1,
}


@dataclass
class Call:
    name: str
    run: Callable
    contents: list  # the last is the outcome; a power cut can also leave one of the others
    flushes: bool = False


class Workload:
    """Plans calls on one open buffer. Whoever runs a plan keeps `content` up to date."""

    def __init__(self, buffer, content, rng, first_serial):
        self.buffer, self.content, self.rng, self.serial = buffer, content, rng, first_serial
        self.episodes = {}  # the serials of each environment's open episode

    def plan(self, name=None):
        if name is None:
            weights = np.array(list(CALLS.values()))
            name = str(self.rng.choice(list(CALLS), p=weights / weights.sum()))
        planned = getattr(self, f"_{name}")()
        return Call(name, *planned) if planned else self.plan("extend")

    def make(self, *names):
        for name in names:
            call = self.plan(name)
            call.run()
            self.content = call.contents[-1]

    def resume_after(self, call):
        """Check that an interrupted call took effect wholly or not at all, and go on from there."""
        has_checkpoints = "checkpoint" in call.name or call.name == "restore"
        found = read_content(self.buffer, with_checkpoints=has_checkpoints)
        if not has_checkpoints:
            found = replace(found, checkpoints=self.content.checkpoints)
        check_content(found, [self.content, call.contents[-1]])
        for env in range(ENVS):
            self.buffer.end_episode(env)
        self.content, self.episodes = found, {}

    def _next_history(self, env):
        self.serial += 1
        episode = self.episodes.setdefault(env, [])
        episode.append(self.serial)
        if self.serial % 13 == 0:
            del self.episodes[env]
        return ([-episode[0]] * STACK + episode)[-STACK - 1 :]

    def _adding(self, method, envs, pick=slice(None), **arguments):
        history = np.array([self._next_history(env) for env in envs])
        serials, content, contents = history[:, -1].tolist(), self.content, []
        if self.rng.random() < 0.3:
            priorities = self.rng.uniform(0.1, 9, len(envs))
            arguments["priority"] = priorities[pick]
            given = dict(zip(serials, priorities, strict=True))
            content = replace(content, priorities=content.priorities | given)
        for count in range(len(serials)):
            contents.append(content.keeping([*content.serials, *serials[: count + 1]]))
        return partial(method, **steps_of(history[pick]), **arguments), contents

    def _env(self):
        return int(self.rng.integers(ENVS))

    def _add(self):
        env = self._env()
        return self._adding(self.buffer.add, [env], 0, env=env)

    def _add_batch(self):
        return self._adding(self.buffer.add_batch, range(ENVS))

    def _extend(self):
        env = self._env()
        return self._adding(self.buffer.extend, [env] * self.rng.integers(1, 40), env=env)

    def _end_episode(self):
        env = self._env()
        self.episodes.pop(env, None)
        return partial(self.buffer.end_episode, env), [self.content]

    def _discard_episode(self):
        if not self.episodes:
            return None
        env = int(self.rng.choice(list(self.episodes)))
        dropped = self.episodes.pop(env, [])
        kept = self.content.keeping(serial for serial in self.content.serials if serial not in dropped)
        return partial(self.buffer.discard_episode, env), [kept]

    def _sample(self):
        def run():
            for batch in self.buffer.sample(16), self.buffer.sample_sequences(4, 1):
                check_rows(batch)
                assert set(batch["history"][..., -1].flat) <= set(self.content.serials)

        return self.content.serials and (run, [self.content])

    def _some_rows(self):
        offsets = self.rng.permutation(len(self.content.serials))[:8]
        return self.buffer.ids()[offsets], np.array(self.content.serials, int)[offsets]

    def _update_priorities(self):
        ids, serials = self._some_rows()
        values = self.rng.uniform(0.1, 9, len(ids))
        priorities = self.content.priorities | dict(zip(serials.tolist(), values, strict=True))
        outcome = replace(self.content, priorities=priorities)
        return len(ids) and (partial(self.buffer.update_priorities, ids, values), [outcome])

    def _new_value(self):
        return int(self.rng.integers(2, 1 << 20))

    def _update(self):
        (ids, serials), value = self._some_rows(), self._new_value()
        fields = {"memory": np.full((len(ids), 5), -value), "reward": np.full(len(ids), value)}
        if ("field", 0) in self.content.edits:
            fields["extra"] = np.full((len(ids), 3), value)
        if with_blobs() and len(ids):
            fields |= {"task": task_of(serials, value), "points": points_of(serials, value)}
        fields = {
            kind: values for kind, values in fields.items() if kind == "memory" or self.rng.random() < 0.5
        }
        outcome = self.content.edited(fields, serials.tolist(), value)
        return len(ids) and (partial(self.buffer.update, ids, **fields), [outcome])

    def _add_field(self):
        run = partial(self.buffer.add_field, "extra", dr.Field((3,), np.int32))
        return self.content.serials and (run, [self.content.edited(["field"], [0], 1)])

    def _add_metadata(self):
        count = self.content.edits.get(("metadata", 0), 0) + 1
        run = partial(self.buffer.add_metadata, **{str(count): count})
        return run, [self.content.edited(["metadata"], [0], count)]

    def _serials_of(self, episode):
        return self.buffer.episodes.get(episode, ["history"])["history"][:, -1].tolist()

    def _label(self):
        """A label is named after one of its episode's steps."""
        if not self.content.serials:
            return None
        index, value = self.rng.integers(len(self.buffer.episodes)), self._new_value()
        serial = self._serials_of(index)[-1]
        run = partial(self.buffer.episodes.label, index, **{str(serial): value})
        return run, [self.content.edited(["label"], [serial], value)]

    def _drop(self):
        ended = self.rng.permutation(np.flatnonzero(self.buffer.episodes.table()["ended"]))[:2]
        dropped = [serial for index in ended for serial in self._serials_of(index)]
        kept = self.content.keeping(serial for serial in self.content.serials if serial not in dropped)
        return dropped and (partial(self.buffer.episodes.drop, ended), [kept], True)

    def _set_sampler(self):
        return partial(setattr, self.buffer, "sampler", any_sampler(self.rng)), [self.content]

    def _flush(self):
        return self.buffer.flush, [self.content], True

    def _close(self):
        return self.buffer.close, [self.content], True

    def _resize(self):
        capacity = int(self.rng.integers(20, 2 * CAPACITY))
        outcome = replace(self.content, capacity=capacity).keeping(self.content.serials)
        return partial(self.buffer.resize, capacity), [outcome], True

    def _clear(self):
        return self.buffer.clear, [self.content.keeping(())], True

    def _checkpoint(self):
        name = str(self.rng.choice(["odd", "even"]))
        run = partial(self.buffer.checkpoint, name, overwrite=True)
        return run, [self.content.with_checkpoint(name)], True

    def _delete_checkpoint(self):
        if not self.content.checkpoints:
            return None
        checkpoints = dict(self.content.checkpoints)
        del checkpoints[name := str(self.rng.choice(list(checkpoints)))]
        return partial(self.buffer.delete_checkpoint, name), [replace(self.content, checkpoints=checkpoints)]

    def _restore(self):
        if not self.content.checkpoints:
            return None
        name = str(self.rng.choice(list(self.content.checkpoints)))
        kept = self.content.with_checkpoint(dr.UNDO).checkpoints
        self.episodes.clear()
        outcome = replace(self.content.checkpoints[name], checkpoints=kept)
        edits = {key: value for key, value in outcome.edits.items() if key[0] != "metadata"}
        edits |= {key: value for key, value in self.content.edits.items() if key[0] == "metadata"}
        outcome = replace(outcome, edits=edits)
        if len(outcome.serials) <= self.content.capacity:
            outcome = replace(outcome, capacity=self.content.capacity)
        return partial(self.buffer.restore, name), [outcome], True


def any_sampler(rng):
    return SAMPLERS[rng.integers(len(SAMPLERS))]


def warm_up(path):
    """Load every kernel, so that what follows spends its time in the library."""
    rng = np.random.default_rng(0)
    for sampler in SAMPLERS:
        with open_buffer(path, sampler) as buffer:
            workload = Workload(buffer, Content(), rng, 0)
            workload.make(
                "extend", "sample", "update", "update_priorities", "discard_episode", "extend", "flush"
            )
            workload.make("add_field", "update", "label", "drop", "extend")
            read_content(buffer)
        check_folder(path, [workload.content], sampler, {})
        shutil.rmtree(path)
