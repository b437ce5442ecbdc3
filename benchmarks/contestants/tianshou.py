"""Tianshou. Stacked frames are stored singly, as in its Atari examples."""

from pathlib import Path
from typing import Any

import numpy as np
from tianshou import data

from diskreplay.nested import Batch, map_leaves

from ..workload import ALPHA, BETA, EXTRA_GOALS, Case, compute_reward, history, live_steps, take, td_errors
from . import Setup


def _renamed(steps: Batch) -> Batch:
    names = {"action": "act", "reward": "rew", "next_obs": "obs_next"}
    return {names.get(name, name): value for name, value in steps.items()}


def _create(case: Case) -> Any:
    if case.hindsight:
        # It relabels a share of 1 - 1 / future_k.
        return data.HERReplayBuffer(case.stored, compute_reward, case.episode, future_k=EXTRA_GOALS + 1)
    if case.prioritized:
        return data.PrioritizedReplayBuffer(case.stored, ALPHA, BETA)
    if case.envs > 1:
        return data.VectorReplayBuffer(case.stored, case.envs)
    if case.space.stack_axis == 0:
        return data.ReplayBuffer(case.stored, case.space.stack, ignore_obs_next=True, save_only_last_obs=True)
    return data.ReplayBuffer(case.stored)


def _fill(buffer: Any, case: Case) -> None:
    def stored(chunk: Batch) -> Batch:
        steps = {**_renamed(chunk), "done": chunk["truncated"]}
        if case.space.stack_axis == 0:
            del steps["obs_next"]
            steps["obs"] = steps["obs"][:, -1]
        return steps

    rows = map_leaves(lambda *parts: np.concatenate(parts), *map(stored, history(case)))
    if buffer.maxsize != case.stored:  # a vector buffer rounds its size up
        rows = take(rows, np.arange(buffer.maxsize) % case.stored)
    buffer.set_batch(data.Batch(rows))
    if case.envs == 1:
        buffer._size = case.stored  # as its own `from_data` does, which takes no options
        buffer.last_index[0] = case.stored - 1
    if case.prioritized:
        buffer.init_weight(np.arange(case.stored))


def setups(case: Case, folder: Path) -> dict[str, Setup]:
    if case.length or case.n_step > 1 or (case.hindsight and case.prioritized):
        return {}
    buffer = _create(case)
    _fill(buffer, case)
    steps = live_steps(case, lambda step: data.Batch(_renamed(take(step, 0) if case.envs == 1 else step)))
    errors = td_errors(case)

    def batch_and_update() -> Any:
        batch, indices = buffer.sample(case.batch)
        buffer.update_weight(indices, errors)
        return batch

    sample = batch_and_update if case.prioritized else lambda: buffer.sample(case.batch)
    return {type(buffer).__name__: Setup(lambda: buffer.add(next(steps)), sample)}
