"""Worked numbers of the prioritized and reward back-propagation samplers."""

import operator
from functools import partial

import numpy as np
import pytest
from numbered_steps import add_episode, distinct, forced
from pytest import approx

import diskreplay as dr

SQUARES = [1, 4, 9, 16]


def with_priorities(path, priorities, **settings):
    buffer = dr.ReplayBuffer(path, sampler=dr.Prioritized(**settings), seed=0)
    buffer.extend(row=np.arange(len(priorities)), priority=priorities)
    return buffer


def test_the_exponent_is_applied_once(tmp_path):
    with with_priorities(tmp_path, SQUARES, alpha=0.5, epsilon=0) as buffer:
        assert buffer.masses(buffer.ids()) == approx([1, 2, 3, 4])
        assert buffer.priorities(buffer.ids()).tolist() == SQUARES


def test_a_draw_without_replacement_returns_each_row_once_with_its_weight(tmp_path):
    with with_priorities(tmp_path, SQUARES, alpha=0.5, epsilon=0, replace=False) as buffer:
        batch = buffer.sample(4, beta=1)
    assert sorted(batch["row"]) == [0, 1, 2, 3]
    assert batch["weight"][np.argsort(batch["row"])] == approx([1, 1 / 2, 1 / 3, 1 / 4])


def test_another_alpha_recomputes_the_masses_from_raw_priorities(tmp_path):
    with with_priorities(tmp_path, SQUARES, alpha=0.5, epsilon=0) as buffer:
        buffer.sampler = dr.Prioritized(alpha=1, epsilon=0)
        assert buffer.masses(buffer.ids()) == approx(SQUARES)
    with dr.ReplayBuffer(tmp_path, sampler=dr.Prioritized(alpha=0.5, epsilon=0)) as buffer:
        assert buffer.masses(buffer.ids()) == approx([1, 2, 3, 4])


def test_a_new_row_gets_the_largest_priority_so_far(tmp_path):
    sampler = dr.Prioritized(alpha=0.7, beta=0.5, epsilon=1e-5, normalize="buffer")
    with dr.ReplayBuffer(tmp_path, sampler=sampler, seed=0) as buffer:
        buffer.extend(row=np.arange(2))
        assert buffer.priorities(buffer.ids()).tolist() == [1, 1]
        buffer.update_priorities(buffer.ids(), [4, 1])
        buffer.add(row=2)
        assert buffer.masses(buffer.ids()) == approx([2.639, 1, 2.639], abs=5e-4)
        batch = buffer.sample(30)
    assert set(batch["row"]) == {0, 1, 2}
    assert batch["weight"] == approx(np.array([0.6156, 1, 0.6156])[batch["row"]], abs=5e-5)


def test_an_explicit_priority_counts_towards_the_maximum(tmp_path):
    with dr.ReplayBuffer(tmp_path, sampler=dr.Prioritized()) as buffer:
        for priority in (None, 7, 2, None):
            buffer.add(row=0, priority=priority)
        assert buffer.priorities(buffer.ids()).tolist() == [1, 7, 2, 7]


def test_the_smallest_mass_follows_updates_and_eviction(tmp_path):
    sampler, draw = forced(dr.Prioritized, alpha=1, beta=1, epsilon=0, normalize="buffer")
    with dr.ReplayBuffer(tmp_path, 4, sampler=sampler) as buffer:
        buffer.extend(row=np.arange(4), priority=[1, 2, 0, 8])
        ids = buffer.ids()
        draw[:] = ids[3:]
        assert buffer.sample(1)["weight"] == approx([1 / 8])
        buffer.update_priorities(ids[:1], [4])
        assert buffer.sample(1)["weight"] == approx([2 / 8])
        buffer.extend(row=np.arange(2), priority=[6, 7])
        assert buffer.sample(1)["weight"] == approx([6 / 8])


def test_a_tiny_priority_outside_the_batch_shrinks_no_weight_by_default(tmp_path):
    with with_priorities(tmp_path, [1e-30, 1, 4], alpha=1, beta=0.5, epsilon=0) as buffer:
        own, overridden = buffer.sample(20), buffer.sample(20, beta=1)
    assert distinct(own["row"], own["weight"]) == {(1, 1), (2, 0.5)}
    assert distinct(overridden["row"], overridden["weight"]) == {(1, 1), (2, 0.25)}


def test_scanning_priorities_stores_none(tmp_path):
    with dr.ReplayBuffer(tmp_path) as buffer:
        buffer.extend(row=np.arange(3))
        assert next(buffer.scan(fields="priority"))["priority"].tolist() == [1, 1, 1]
        assert not buffer.has_priorities


def test_sampling_changes_no_priority(tmp_path):
    with with_priorities(tmp_path, SQUARES) as buffer:
        buffer.sample(100)
        assert buffer.priorities(buffer.ids()).tolist() == SQUARES


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_an_update_lets_the_last_duplicate_win_and_leaves_its_arguments_alone(tmp_path, dtype, shape):
    with with_priorities(tmp_path, SQUARES) as buffer:
        ids, priorities = buffer.ids()[[2, 0, 2]].reshape(shape), np.array([5, 6, 3], dtype).reshape(shape)
        given = ids.tolist(), priorities.tolist()
        buffer.update_priorities(ids, priorities)
        assert buffer.priorities(buffer.ids()).tolist() == [6, 4, 3, 16]
    assert (ids.tolist(), priorities.tolist()) == given


SUM_PLUS_ONE = {"accumulate": operator.add}
WALKS = {
    "one reward": (
        [0, 0, 0, 0, 1],
        {},
        [
            ([], [1, 1, 1, 1, 10]),
            ([4], [1, 1, 1, 10, 1]),
            ([3, 2, 1], [10, 1, 1, 1, 1]),
            ([0], [1, 1, 1, 1, 3]),
            ([4, 3, 2, 1, 0], [1, 1, 1, 1, 1]),
            ([4], [1, 1, 1, 1, 1]),
        ],
    ),
    "two rewards": (
        [0, 1, 0, 1],
        {},
        [
            ([], [1, 10, 1, 10]),
            ([3], [1, 10, 10, 1]),
            ([2], [1, 10, 1, 3]),
            ([1], [10, 1, 1, 3]),
            ([0], [1, 3, 1, 3]),
        ],
    ),
    "a one-step lap": ([1, 1], {}, [([], [10, 10]), ([1], [10, 3])]),
    "accumulated bases": (
        [0, 0, 0, 0, 1],
        SUM_PLUS_ONE,
        [([], [1, 1, 1, 1, 20]), ([4], [1, 1, 1, 10, 2]), ([3, 2, 1, 0], [1, 1, 1, 1, 6])],
    ),
    "a negative reward": ([0, -1], {}, [([], [1, 10]), ([1], [10, 1])]),
    "a row without a token": ([0, 0, 1], {}, [([0, 1], [1, 1, 10])]),
}


def draw_steps(buffer, draw, ids):
    draw[:] = ids
    assert buffer.sample(len(draw))["weight"].tolist() == [1] * len(draw)


@pytest.mark.parametrize("reopen", [False, True])
@pytest.mark.parametrize("walk", WALKS)
def test_a_token_walks_back_through_its_episode(tmp_path, walk, reopen):
    rewards, settings, stages = WALKS[walk]
    sampler, draw = forced(dr.RewardBackprop, **settings)
    open_buffer = partial(dr.ReplayBuffer, tmp_path, sampler=sampler)
    buffer = open_buffer()
    ids = add_episode(buffer, rewards)
    for steps, masses in stages:
        for step in steps:
            draw_steps(buffer, draw, [ids[step]])
        if reopen:
            buffer.close()
            buffer = open_buffer()
        assert buffer.masses(ids).tolist() == masses
    buffer.close()


@pytest.mark.parametrize("steps", [[4, 4], [4, 3], [3, 4], [4, 3, 2, 1, 0]])
def test_a_token_moves_once_in_a_batch(tmp_path, steps):
    sampler, draw = forced(dr.RewardBackprop)
    with dr.ReplayBuffer(tmp_path, sampler=sampler) as buffer:
        ids = add_episode(buffer, [0, 0, 0, 0, 1])
        draw_steps(buffer, draw, ids[steps])
        assert buffer.masses(ids).tolist() == [1, 1, 1, 10, 1]


@pytest.mark.parametrize("ending, env", [("truncated", 0), ("terminated", 0), (None, 1)])
def test_a_token_stays_out_of_other_episodes_and_environments(tmp_path, ending, env):
    sampler, draw = forced(dr.RewardBackprop)
    with dr.ReplayBuffer(tmp_path, sampler=sampler) as buffer:
        add_episode(buffer, [0, 0], ending=ending)
        draw_steps(buffer, draw, add_episode(buffer, [1], start=2, env=env))
        assert buffer.masses(buffer.ids()).tolist() == [1, 1, 3]


def test_an_evicted_token_moves_on_until_it_is_evicted_at_its_origin(tmp_path):
    sampler, draw = forced(dr.RewardBackprop)
    with dr.ReplayBuffer(tmp_path, 3, sampler=sampler) as buffer:
        ids = add_episode(buffer, [0, 0, 1])
        draw_steps(buffer, draw, ids[2:])
        draw_steps(buffer, draw, ids[1:2])
        for masses in ([10, 1, 1], [10, 1, 1], [1, 1, 1]):
            add_episode(buffer, [0])
            assert buffer.masses(buffer.ids()).tolist() == masses


def test_a_lap_ends_at_the_oldest_live_row(tmp_path):
    sampler, draw = forced(dr.RewardBackprop)
    with dr.ReplayBuffer(tmp_path, 2, sampler=sampler) as buffer:
        ids = add_episode(buffer, [0, 0, 0, 1])
        draw_steps(buffer, draw, ids[1:])
        draw_steps(buffer, draw, ids[:1])
        assert buffer.masses(ids).tolist() == [1, 3]


def test_the_accumulated_value_starts_each_episode_afresh(tmp_path):
    with dr.ReplayBuffer(tmp_path, sampler=dr.RewardBackprop(initial=2, bias=0.5, **SUM_PLUS_ONE)) as buffer:
        add_episode(buffer, [1, 0])
        add_episode(buffer, [0, 3])
        assert buffer.masses(buffer.ids()).tolist() == [35, 3.5, 2.5, 55]


@pytest.mark.parametrize(
    "window, masses", [(1, [10, 1, 10, 1, 10]), (3, [15, 1, 15, 1, 10]), (4, [17.5, 1, 15, 1, 10])]
)
def test_a_reward_counts_more_when_others_follow_within_the_window(tmp_path, window, masses):
    with dr.ReplayBuffer(tmp_path, sampler=dr.WindowedRewardBackprop(window)) as buffer:
        assert buffer.masses(add_episode(buffer, [1, 0, 1, 0, 1])).tolist() == masses


def test_the_counter_travels_with_its_token(tmp_path):
    sampler, draw = forced(dr.WindowedRewardBackprop, window=2)
    with dr.ReplayBuffer(tmp_path, sampler=sampler) as buffer:
        ids = add_episode(buffer, [0, 1, 1])
        draw_steps(buffer, draw, ids[1:2])
        assert buffer.masses(ids).tolist() == [15, 1, 10]
        draw_steps(buffer, draw, ids[:1])
        assert buffer.masses(ids).tolist() == [1, 4.5, 10]


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
@pytest.mark.parametrize("stride", [1, 2])
def test_priorities_of_any_precision_and_layout_are_taken_exactly(tmp_path, dtype, stride):
    given = np.linspace(0.1, 9, 4 * stride, dtype=dtype)[::stride]
    with dr.ReplayBuffer(tmp_path, sampler=dr.Prioritized(alpha=1, epsilon=0)) as buffer:
        buffer.extend(action=range(4))
        buffer.update_priorities(ids := buffer.ids(), given)
        expected, given[2] = given.tolist(), np.nan
        with pytest.raises(dr.InvalidInputError, match="nan at 2"):
            buffer.update_priorities(ids[::-1], given)
        assert buffer.priorities(ids).tolist() == buffer.masses(ids).tolist() == expected
