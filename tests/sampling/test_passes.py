"""Scans and step numbers hold for the steps that were there at their start, whatever is added or goes."""

import pickle

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.calls.numbering import Numbering


def play(writers, rng, calls):
    for _ in range(calls):
        envs = rng.permutation(3)[: rng.integers(1, 4)]
        ends = rng.random(len(envs)) < 0.15
        writers[rng.integers(len(writers))].add_batch(action=envs, terminated=ends, env=envs)


@pytest.fixture(params=[1, 2], ids=["one writer", "two writers"])
def writers(request, tmp_path):
    with dr.ReplayBuffer(tmp_path, 150) as owner:
        opened = [owner, *(dr.ReplayBuffer(tmp_path, writer="actor") for _ in range(request.param - 1))]
        yield opened
        opened[-1].close()


def listed(buffer):
    return [buffer.episodes.ids(index).tolist() for index in range(len(buffer.episodes))]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("order", ["arrival", "episode"])
def test_a_scan_beside_writers_keeps_to_the_episodes_as_they_were(writers, order, seed):
    rng, buffer = np.random.default_rng(seed), writers[0]
    play(writers, rng, 40 * (seed + 1))
    expected = {
        step: (index, step == steps[-1]) for index, steps in enumerate(listed(buffer)) for step in steps
    }
    found = {}
    for piece in buffer.scan(order=order, batch_size=7):
        assert not found.keys() & set(piece["id"].tolist())
        found |= dict(zip(piece["id"], zip(piece["episode"], piece["episode_end"], strict=True), strict=True))
        play(writers, rng, 1)
    assert found.items() <= expected.items()
    assert found.keys() >= expected.keys() & set(buffer.ids().tolist())
    if order == "episode":
        assert list(found) == [step for step in expected if step in found]


@pytest.mark.parametrize("length", [1, 3])
def test_an_episode_that_is_chosen_twice_in_a_row_ends_twice(tmp_path, length):
    with dr.ReplayBuffer(tmp_path) as buffer:
        buffer.extend(terminated=(ends := np.arange(1, 3 * length + 1) % length == 0))
        [piece] = buffer.scan(order="episode", episodes=[1, 1, 2])
    assert piece["episode_end"].tolist() == ends.tolist()


def test_a_view_of_a_view_keeps_its_order_and_ends_with_a_restore(tmp_path):
    with dr.ReplayBuffer(tmp_path, 8) as owner:
        with dr.ReplayBuffer(tmp_path, writer="actor") as actor:
            actor.add(x=1), owner.add(x=1)
            view = owner.select([0, 1])
            for _ in range(20):  # the starts are evicted, which changes the buffer's own order
                owner.add(x=1), actor.add(x=1)
        assert np.array_equal(view.select([0, 1]).episodes.table(), view.episodes.table())
        steps, rows = Numbering(owner), owner.episodes.table()
        owner.checkpoint("now"), owner.restore("now")
        for call in (lambda: view.select(rows), lambda: steps[[0]]):
            with pytest.raises(dr.NotFoundError, match="restored"):
                call()


@pytest.mark.parametrize("seed", range(4))
def test_a_step_keeps_its_number_until_it_is_gone(writers, seed):
    rng, buffer = np.random.default_rng(seed), writers[0]
    play(writers, rng, 60 * (seed + 1))
    steps, episodes = Numbering(buffer), listed(buffer)
    expected = np.array(
        [(step, index, place) for index, ids in enumerate(episodes) for place, step in enumerate(ids)]
    )
    assert len(steps) == len(expected) and steps == Numbering(buffer)
    assert Numbering(buffer, [1])[[0, -1]].tolist() == [episodes[1][0], episodes[1][-1]]
    play(writers, rng, 30)
    is_live, *places = steps.locate_ids(expected[:, 0])
    assert is_live.tolist() == np.isin(expected[:, 0], buffer.ids()).tolist() and steps != Numbering(buffer)
    assert np.array_equal(np.transpose(places), expected[is_live, 1:])
    assert np.array_equal(pickle.loads(pickle.dumps(steps))[np.flatnonzero(is_live)], expected[is_live, 0])
    for number in np.flatnonzero(~is_live):
        with pytest.raises(dr.NotFoundError, match="evicted"):
            steps[number]
