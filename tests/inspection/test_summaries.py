"""What `summarize` and `find_episodes` say, against plain loops over the episodes."""

import json
import time

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.sampling import episodes as episodes_module
from diskreplay.sampling import walking


@pytest.fixture
def buffer(tmp_path):
    with dr.ReplayBuffer(tmp_path / "buffer") as opened:
        yield opened


def add_episodes(buffer, returns, length=2, **fields):
    rewards = np.zeros((len(returns), length), np.float32)
    rewards[:, 0] = returns
    buffer.extend(reward=rewards.ravel(), terminated=np.arange(rewards.size) % length == length - 1, **fields)


def curve(timeline):
    return [(point["steps"], point["mean"]) for point in timeline]


def test_placeholders_for_an_unknown_next_observation_do_not_count(buffer):
    buffer.extend(obs=[5.0, 6, 7], next_obs=[6.0, 7, 0], has_next=[True, True, False])
    for fields in (None, ["next_obs"]):
        spread = dr.summarize(buffer, fields=fields)["fields"]["next_obs"]
        assert (spread["count"], spread["min"], spread["mean"]) == (2, 6, 6.5)


def test_returns_that_are_not_finite_are_a_gap_in_the_timeline(buffer):
    add_episodes(buffer, [0, 1, np.nan, 3, np.inf, np.nan])
    timeline = dr.summarize(buffer)["episodes"]["timeline"]
    assert curve(timeline) == [(2, 0), (4, 1), (6, None), (8, 3), (10, None), (12, None)]


def test_the_timeline_counts_evicted_and_discarded_steps(buffer):
    buffer.resize(7)
    add_episodes(buffer, range(500))
    buffer.add(reward=9, terminated=False)
    buffer.discard_episode()
    add_episodes(buffer, [500])
    assert curve(dr.summarize(buffer)["episodes"]["timeline"])[-3:] == [(998, 498), (1000, 499), (1003, 500)]


def test_the_timeline_counts_the_steps_of_every_writer(buffer):
    with dr.ReplayBuffer(buffer.path, writer="actor") as actor:
        for index, writer in enumerate([buffer, actor, actor, buffer]):
            add_episodes(writer, [2 * index, 2 * index + 1])
            time.sleep(0.02)  # the clock that dates steps is coarse
    assert curve(dr.summarize(buffer)["episodes"]["timeline"]) == [(2 * n + 2, n) for n in range(8)]


def test_the_first_bad_step_is_the_earliest_and_not_that_of_the_first_episode(buffer):
    buffer.resize(10)
    for step in range(6):
        values = np.zeros((2, 3))
        values[:, 1] = [np.nan if step >= 4 else 0, np.inf if step >= 3 else 0]
        buffer.add_batch(action=values, reward=[0, 0])
    fields = dr.summarize(buffer)["fields"]
    first = fields["action"]["first_bad"]
    assert (first["episode"], first["step"], fields["reward"]["first_bad"]) == (1, 2, None)
    assert buffer.episodes.ids(1)[2] == first["id"]
    assert np.isinf(buffer.get([first["id"]])["action"]).any()


def test_each_part_of_a_vector_or_dict_reward_has_a_return(buffer):
    reward = {"speed": np.arange(8.0).reshape(4, 2), "cost": np.ones(4)}
    buffer.extend(reward=reward, terminated=[False, True, False, True])
    episodes = dr.summarize(buffer)["episodes"]
    curves = {name: curve(part["timeline"]) for name, part in episodes["return_parts"].items()}
    assert episodes["return"] is None
    assert curves == {
        "reward/speed[0]": [(2, 2), (4, 10)],
        "reward/speed[1]": [(2, 4), (4, 12)],
        "reward/cost": [(2, 2), (4, 2)],
    }


def test_the_look_for_autoreset_steps_takes_a_dict_reward(buffer):
    states, ends = np.arange(41), np.arange(40) % 2 == 1
    buffer.extend(obs=states[:-1], next_obs=states[1:], reward={"a": ends, "b": ~ends}, terminated=ends)
    assert dr.summarize(buffer)["warnings"] == []


def test_success_is_any_step_of_a_field_so_named_unless_told_otherwise(buffer):
    add_episodes(buffer, [0, 0, 0, 0], info={"is_success": np.array([0, 0, 1, 0, 0, 1, 1, 1], bool)})
    success = dr.summarize(buffer)["episodes"]["success"]
    assert (success["rule"], success["rate"]) == ("max(info/is_success) > 0", 0.75)
    assert curve(success["timeline"]) == [(2, 0), (4, 1), (6, 1), (8, 1)]
    assert dr.summarize(buffer, success="last(info/is_success)")["episodes"]["success"]["rate"] == 0.5


def test_a_label_makes_an_open_episode_count_only_where_labels_decide_success(buffer):
    buffer.extend(height=[1.0, 1, 0, 0], terminated=[False, True, False, False])
    buffer.episodes.label(1, success=True)
    assert dr.summarize(buffer)["episodes"]["success"]["count"] == 1
    by_height = dr.summarize(buffer, success="max(height) > 0")["episodes"]["success"]
    assert (by_height["count"], by_height["rate"]) == (1, 1)


@pytest.mark.parametrize("seed", range(3))
def test_groups_and_pieces_of_any_size_give_what_a_plain_loop_gives(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    with dr.ReplayBuffer(tmp_path / "buffer", capacity=150) as buffer:
        for _ in range(70):
            values = rng.integers(-3, 4, size=(3, 2)).astype(np.float32) / 10
            ends = rng.random(3) < 0.2
            buffer.add_batch(value=values, reward=rng.integers(3, size=3), success=ends, terminated=ends)
            if rng.random() < 0.1:
                (buffer.end_episode if rng.random() < 0.5 else buffer.discard_episode)(0)
        whole = dr.summarize(buffer)
        monkeypatch.setattr(walking, "GROUP_EPISODES", 4)
        monkeypatch.setattr(episodes_module, "_SCAN_BYTES", 250)
        assert dr.summarize(buffer)["episodes"] == whole["episodes"]
        json.dumps(whole, allow_nan=False)
        tests = {
            "last(value[1]) = 0.1": lambda steps: steps["value"][-1, 1] == np.float32(0.1),
            "first(value[0])<=-0.1": lambda steps: steps["value"][0, 0] <= np.float32(-0.1),
            "max(value) != 0.3": lambda steps: steps["value"].max() != np.float32(0.3),
            "min(value[1]) > -0.3": lambda steps: steps["value"][:, 1].min() > np.float32(-0.3),
            "sum(reward) >= 4": lambda steps: steps["reward"].sum() >= 4,
            "last(terminated) = false": lambda steps: not steps["terminated"][-1],
        }
        for where, test in tests.items():
            expected = [index for index, steps in enumerate(buffer.episodes) if test(steps)]
            assert dr.find_episodes(buffer, where=where).tolist() == expected, where


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        ({"where": "reward > 0"}, "max.success"),
        ({"where": "max(rewards) > 0"}, "no field 'rewards'"),
        ({"where": "max(reward) > many"}, "expected a number"),
        ({"where": "last(info/position) > 0"}, r"position\[0\]"),
        ({"where": "max(info/position[2]) > 0"}, "shape"),
        ({"where": "max(info) > 0"}, "name one of"),
        ({"label": "success"}, "no episode has the label"),
        ({"label": {"success": True}}, "as text"),
        ({"task": "lift"}, "no tasks"),
        ({"ending": "won"}, "truncated"),
    ],
)
def test_a_condition_without_meaning_is_refused(buffer, conditions, cause):
    add_episodes(buffer, [1], info={"position": np.zeros((2, 2)), "speed": np.zeros(2)})
    with pytest.raises(dr.DiskReplayError, match=cause):
        dr.find_episodes(buffer, **conditions)
