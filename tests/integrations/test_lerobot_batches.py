"""Batches in LeRobot's form. tests/real_lerobot compares them with LeRobot's own."""

import numpy as np
import pytest
import torch
from striped_frames import frames, numbers_in

import diskreplay as dr
from diskreplay.calls.numbering import Numbering
from diskreplay.errors import InvalidInputError, NotFoundError
from diskreplay.integrations.lerobot import BufferDataset

CAMERA = "observation.images.top"


def record(buffer, steps):
    """Two environments side by side. A step's number is 10 * env + step."""
    for step in steps:
        number = np.array([step, 10 + step])
        obs = {"state": np.stack([number, -number], 1) / 2, "images": {"top": frames(number)}}
        buffer.add_batch(
            obs=obs, action=number[:, None] * [1, 1], reward=number, truncated=[step % 3 == 2] * 2
        )


@pytest.fixture
def buffer(tmp_path):
    with dr.ReplayBuffer(tmp_path / "buffer", metadata={"fps": 10}) as buffer:
        record(buffer, range(3))
        yield buffer


def test_a_recording_is_counted_episode_after_episode(buffer):
    buffer.episodes.label(1, task="wipe")
    windows = {CAMERA: [-0.1, 0], "action": [0, 0.1, 0.2]}
    batch = BufferDataset(buffer, windows, task="idle", return_uint8=True).get([1, 3])
    assert numbers_in(batch[CAMERA].movedim(-3, -1).numpy()) == [[0, 1], [10, 10]]
    assert batch["action"][..., 0].tolist() == [[1, 2, 2], [10, 11, 12]]
    assert (batch["action_is_pad"].tolist(), batch[f"{CAMERA}_is_pad"][:, 0].tolist()) == (
        [[0, 0, 1], [0, 0, 0]],
        [0, 1],
    )
    columns = [list(batch[name]) for name in ("index", "episode_index", "frame_index", "task_index", "task")]
    assert columns == [[1, 3], [0, 1], [1, 0], [0, 1], ["idle", "wipe"]]
    assert (batch["timestamp"].tolist(), batch["observation.state"].dtype) == (
        pytest.approx([0.1, 0]),
        torch.float32,
    )


def test_an_epoch_has_every_step_once_also_of_a_view_or_a_buffer_that_grew(buffer):
    def rewards_by_index(dataset):
        batches = list(dataset.epoch(4, seed=1))
        index, reward = (torch.cat([batch[name] for batch in batches]) for name in ("index", "next.reward"))
        return reward[index.argsort()].tolist()

    dataset = BufferDataset(buffer)
    assert rewards_by_index(BufferDataset(buffer.select([1]))) == [10, 11, 12]
    record(buffer, [3])
    assert rewards_by_index(dataset) == [0, 1, 2, 10, 11, 12, 3, 13]


def test_a_step_that_is_evicted_just_after_its_draw_is_passed_over(buffer):
    dataset, drawn = BufferDataset(buffer), buffer.get(buffer.ids())
    buffer.resize(3)
    batch = dataset._located(drawn)
    assert (batch["index"].tolist(), batch["next.reward"].tolist()) == ([4, 2, 5], [11, 2, 12])
    with pytest.raises(NotFoundError, match="evicted"):
        dataset[0]


def test_tasks_stay_with_their_episodes_when_one_goes_during_the_numbering(buffer):
    buffer.episodes.label(1, task="wipe")
    dataset, steps = BufferDataset(buffer), Numbering(buffer)
    buffer.episodes.drop(0)
    dataset._number(steps)
    assert dataset[3]["task"] == "wipe"


def test_policies_get_features_and_statistics_in_their_shapes(buffer):
    dataset = BufferDataset(buffer, features=[CAMERA, "next.reward"])
    images = next(iter(torch.utils.data.DataLoader(dataset, batch_size=6)))[CAMERA]
    assert (dataset.meta.camera_keys, dataset.meta.features[CAMERA]["shape"]) == ([CAMERA], (64, 96, 3))
    np.testing.assert_allclose(
        dataset.meta.stats[CAMERA]["mean"], images.mean((0, 2, 3))[:, None, None], 1e-5
    )
    assert dataset.meta.stats["next.reward"]["max"].tolist() == [12]
    assert "action" not in dataset[0]


def test_mistakes_are_named(buffer):
    with pytest.raises(InvalidInputError, match="multiples of 1/10"):
        BufferDataset(buffer, {"action": [0.15]})
    with pytest.raises(InvalidInputError, match=r"\['obs'\], expected some of"):
        BufferDataset(buffer, {"obs": [0]})
    with pytest.raises(NotFoundError, match="indices"):
        BufferDataset(buffer)[6]
    with (
        dr.ReplayBuffer(buffer.path, mode="r", n_step=2) as reader,
        pytest.raises(InvalidInputError, match="n_step"),
    ):
        BufferDataset(reader)
