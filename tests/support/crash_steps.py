"""The steps of the crash tests' workload, and the buffer that holds them.

Every value of a step follows from its serial number and those before it, so any row can be checked alone.
With WORKLOAD_BLOBS=1 in the environment, steps also have compressed frames, text and varying lengths,
and `update` rewrites the last two as well.
"""

import operator
import os

import numpy as np

import diskreplay as dr
from diskreplay.storage.log import blob_array


class Counting(dr.Sampler):
    row_state = dr.RowState("draws", mass=lambda draws: 1 / (1 + draws))

    def draw(self, rows, n, beta):
        ids = rows.proportional(n)
        rows.set_state(ids, rows.state(ids) + 1)
        return ids, None


SAMPLERS = (
    dr.Uniform(),
    dr.Prioritized(),
    dr.Prioritized(alpha=1, normalize="buffer"),
    dr.RewardBackprop(),
    dr.RewardBackprop(accumulate=operator.add),
    dr.WindowedRewardBackprop(3),
    dr.Recent(20),
    Counting(),
)
CAPACITY, ENVS, STACK = 60, 3, 3
BLOB_FIELDS = {
    "obs": {"screen": dr.Field((STACK, 200), np.uint8, codec="zstd")},
    "photo": dr.Field((8, 8), np.uint8, codec=dr.Jpeg(100)),  # which keeps a plain grey exactly
    "points": dr.Field((None, 2), np.int64),
    "half": dr.Field((), "bfloat16"),
}
_BACKGROUND = np.random.default_rng(0).integers(256, size=200, dtype=np.uint8)  # worth a dictionary


def with_blobs():
    if wanted := os.environ.get("WORKLOAD_BLOBS") == "1":
        blob_array.WINDOW = 100  # cells, so that texts and dictionaries are stored again and evicted
    return wanted


def task_of(serial, edit=0):
    """A step's text, or the one that an update with the value `edit` gives it."""
    rewritten = np.char.multiply(np.char.mod("%d ", edit), 1 + edit % 9)
    return np.where(edit, rewritten, np.char.multiply("é", serial % 7))


def points_of(serial, edit=0):
    """Like `task_of`. A rewritten point starts with a negative number."""
    length = np.where(edit, 1 + edit % 9, serial % 4)
    first = np.where(edit, -edit, serial)
    column = np.where(np.arange(length.max()) < length[..., None], first[..., None], 0)
    return {"values": column[..., None] * [1, -1], "length": length}


def blob_edits(batch):
    """The value of the update that each row's task and points come from, or 0."""
    number_in = np.vectorize(lambda text: int(text.split()[0]) if " " in text else 0)
    first = batch["points"]["values"][..., :1, 0].sum(axis=-1)
    return {"task": number_in(batch["task"]), "points": np.maximum(-first, 0)}


def blob_values(serial):
    return {
        "photo": np.broadcast_to((serial % 256).astype(np.uint8)[..., None, None], (*serial.shape, 8, 8)),
        "points": points_of(serial),
        "task": task_of(serial),
        "half": (serial % 256).astype(BLOB_FIELDS["half"].dtype),
    }


def observe(history):
    frames = (history[..., None] * 31 + np.arange(40) * (history[..., None] % 7 + 1)) % 255 + 1
    obs = {"frames": frames.astype(np.uint8), "state": history[..., -1]}
    if with_blobs():
        screen = _BACKGROUND ^ np.pad(obs["frames"][..., :4], [(0, 0)] * history.ndim + [(0, 196)])
        obs |= {"screen": screen, "mission": np.char.mod("room %d", history[..., -1] // 20)}
    return obs


def steps_of(history):
    """The fields of steps, from each one's serial number and the STACK before it in its episode."""
    serial = history[..., -1]
    return {
        "history": history,
        "obs": observe(history[..., :-1]),
        "next_obs": observe(history[..., 1:]),
        "reward": (serial % 5 == 0).astype(np.float32),
        "terminated": serial % 13 == 0,
        "memory": np.stack([serial] * 5, axis=-1),
    } | (blob_values(serial) if with_blobs() else {})


def check_rows(batch):
    """Each row is one that was added. A rewritten value is whole, and one that `update` may have given."""
    expected = steps_of(batch["history"])
    assert (expected["memory"] > 0).all(), "a row is blank"
    expected["memory"] = np.where(batch["memory"][..., :1] < 0, batch["memory"][..., :1], expected["memory"])
    expected["reward"] = np.where(batch["reward"] > 1, batch["reward"], expected["reward"])
    if "extra" in batch:
        expected["extra"] = batch["extra"][..., :1].repeat(3, axis=-1)
    if with_blobs():
        serial, edits = batch["history"][..., -1], blob_edits(batch)
        expected |= {"task": task_of(serial, edits["task"]), "points": points_of(serial, edits["points"])}
    for name, values in expected.items():
        np.testing.assert_equal(batch[name], values, err_msg=f"{name} is torn")


def open_buffer(path, sampler=SAMPLERS[0], **options):
    if options.get("mode") != "r" and not (path / "zarr.json").exists():
        options["capacity"] = CAPACITY
    return dr.ReplayBuffer(
        path,
        fields={"memory": dr.Field((5,), np.int64, mutable=True)} | (BLOB_FIELDS if with_blobs() else {}),
        frame_stack=dr.FrameStack(STACK, axis=0, keys=["frames", "screen"] if with_blobs() else ["frames"]),
        sampler=sampler,
        **{"shard_bytes": 1024} | options,
    )
