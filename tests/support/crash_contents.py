"""What a buffer must hold during the crash tests' workload, and checks that it does."""

from dataclasses import dataclass, field, replace

import numpy as np
from crash_steps import CAPACITY, blob_edits, check_rows, open_buffer, with_blobs

import diskreplay as dr


@dataclass(frozen=True)
class Content:
    serials: tuple = ()
    capacity: int = CAPACITY
    checkpoints: dict = field(default_factory=dict)
    priorities: dict = field(default_factory=dict, compare=False)  # by serial, where one was given
    # The last value that an edit gave, by its kind and its step's serial. The buffer's own have the serial 0.
    edits: dict = field(default_factory=dict, compare=False)

    def keeping(self, serials):
        serials = tuple(serials)[-self.capacity :]
        priorities = {serial: self.priorities[serial] for serial in serials if serial in self.priorities}
        edits = {key: value for key, value in self.edits.items() if key[1] in (0, *serials)}
        return replace(self, serials=serials, priorities=priorities, edits=edits)

    def edited(self, kinds, serials, value):
        return replace(
            self, edits=self.edits | {(kind, serial): value for kind in kinds for serial in serials}
        )

    def with_checkpoint(self, name):
        return replace(self, checkpoints=self.checkpoints | {name: replace(self, checkpoints={})})


def serials_by_id(buffer):
    ids = buffer.ids()
    serials = buffer.get(ids)["history"][:, -1] if len(ids) else ids
    return dict(zip(ids.tolist(), serials.tolist(), strict=True))


def note_ids(known, seen):
    for identifier, serial in seen.items():
        assert known.setdefault(identifier, serial) == serial, f"id {identifier} was given out twice"


def read_content(buffer, *, with_checkpoints=True):
    """What a buffer holds, after checking each row, each episode and a draw."""
    checkpoints = {}
    for name in buffer.checkpoints if with_checkpoints else ():
        with dr.ReplayBuffer(buffer.path, mode="r", checkpoint=name) as kept:
            checkpoints[name] = read_content(kept)
    ids = buffer.ids()
    assert len(ids) == len(buffer)
    if not len(ids):
        return Content((), buffer.capacity, checkpoints, edits=read_edits(buffer, ids))
    rows = buffer.get(ids)
    check_rows(rows)
    serials = rows["history"][:, -1].tolist()
    steps = next(buffer.scan(order="episode", fields=["history"]))
    assert sorted(steps["id"]) == ids.tolist()
    assert len(buffer.episodes) == steps["episode_end"].sum()
    follows = steps["history"][1:, -2] == steps["history"][:-1, -1]
    assert (follows == ~steps["episode_end"][:-1]).all(), "episodes were joined or split"
    priorities, masses = buffer.priorities(ids), buffer.masses(ids)
    assert ((priorities > 0) & (priorities < 10) & (masses > 0) & (masses < np.inf)).all()
    if isinstance(buffer.sampler, dr.Prioritized):
        np.testing.assert_allclose(masses, (priorities + 1e-6) ** buffer.sampler.alpha, rtol=1e-6)
    batch = buffer.sample(16)
    check_rows(batch)
    assert np.isin(batch["id"], ids).all()
    priorities = dict(zip(serials, priorities, strict=True))
    return Content(tuple(serials), buffer.capacity, checkpoints, priorities, read_edits(buffer, ids))


def read_edits(buffer, ids):
    edits = {("metadata", 0): len(buffer.metadata)} if buffer.metadata else {}
    if "extra" in buffer.fields:
        edits["field", 0] = 1
    if len(ids):
        rows = buffer.get(ids)
        serials = rows["history"][:, -1].tolist()
        values = {"memory": -rows["memory"][:, 0], "reward": rows["reward"]}
        values |= {"extra": rows["extra"][:, 0]} if "extra" in rows else {}
        values |= blob_edits(rows) if with_blobs() else {}
        for kind, column in values.items():
            edits |= {
                (kind, serial): int(value) for serial, value in zip(serials, column, strict=True) if value > 1
            }
        for labels in buffer.episodes.labelled().values():
            edits |= {
                ("label", int(serial)): value for serial, value in labels.items() if int(serial) in serials
            }
    return edits


def check_edits(found, allowed):
    """Each edited value is as in one of the allowed contents that have its step."""
    for key in set(found.edits).union(*(content.edits for content in allowed)):
        if key[1] in (0, *found.serials):
            values = [content.edits.get(key) for content in allowed if key[1] in (0, *content.serials)]
            assert found.edits.get(key) in values, f"{key} is {found.edits.get(key)}, and none of {values}"
    for name, kept in found.checkpoints.items():
        check_edits(kept, [content.checkpoints[name] for content in allowed if name in content.checkpoints])


def check_content(found, allowed, *, with_priorities=True):
    """`found` is one of the allowed contents. Each priority that they all have is from one of them."""
    assert found in allowed, f"it holds\n{found}\nand nothing from\n{allowed[0]}\nto\n{allowed[-1]}"
    check_edits(found, allowed)
    if with_priorities:
        matching = [content for content in allowed if content == found]
        for serial in set(allowed[0].priorities).intersection(*(each.priorities for each in matching)):
            assert found.priorities[serial] in [each.priorities[serial] for each in matching], serial


def check_folder(path, allowed, sampler, known_ids, *, with_priorities=True):
    """Check a folder that has no writer, without changing it, and return what it holds."""
    if not (path / "zarr.json").exists():
        assert allowed[0] == Content(), "the buffer is gone"
        return Content()
    with open_buffer(path, sampler, mode="r") as buffer:
        found = read_content(buffer)
        note_ids(known_ids, serials_by_id(buffer))
    check_content(found, allowed, with_priorities=with_priorities)
    problems = dr.verify(path)
    assert not problems, problems
    return found
