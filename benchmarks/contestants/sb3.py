"""Stable-Baselines3 on the CPU. Images use `optimize_memory_usage`, as its Atari settings do."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.her import HerReplayBuffer

from diskreplay.nested import Batch, map_leaves

from ..workload import EXTRA_GOALS, GAMMA, Case, Space, compute_reward, history, live_steps
from . import Setup
from .torch_threads import thread_counts


class _Env(gym.Env):
    """The buffers read their spaces, and hindsight its reward, from an environment."""

    compute_reward = staticmethod(compute_reward)

    def __init__(self, space: Space) -> None:
        dtype = np.dtype(space.dtype).type
        boxes = map_leaves(lambda shape: gym.spaces.Box(0, 255, shape or (1,), dtype), space.obs)
        self.observation_space = gym.spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        discrete = space.actions is None
        self.action_space = (
            gym.spaces.Discrete(6) if discrete else gym.spaces.Box(0, 1, (space.actions or 0,))
        )


def _create(case: Case) -> Any:
    env = _Env(case.space)
    shared = (case.stored, env.observation_space, env.action_space)
    options: dict[str, Any] = {"device": "cpu", "n_envs": case.envs}
    if case.hindsight:
        strategy = case.hindsight if case.hindsight in ("final", "episode") else "future"
        options.update(n_sampled_goal=EXTRA_GOALS, goal_selection_strategy=strategy)
        return HerReplayBuffer(*shared, DummyVecEnv([lambda: env]), **options)  # type: ignore[arg-type]
    if case.n_step > 1:
        return NStepReplayBuffer(*shared, n_steps=case.n_step, gamma=GAMMA, **options)
    if isinstance(case.space.obs, dict):
        return DictReplayBuffer(*shared, **options)  # type: ignore[arg-type]
    if case.space.dtype == "uint8":
        options.update(optimize_memory_usage=True, handle_timeout_termination=False)
    return ReplayBuffer(*shared, **options)


def _fill(buffer: Any, case: Case) -> None:
    """It has no bulk write, and a million `add` calls would take longer than the row itself."""
    arrays = {
        "obs": buffer.observations,
        "next_obs": buffer.observations if buffer.optimize_memory_usage else buffer.next_observations,
        "action": buffer.actions,
        "reward": buffer.rewards,
        "terminated": buffer.dones,
        "truncated": buffer.timeouts,
    }
    start = 0

    def write(array: np.ndarray, values: np.ndarray) -> None:
        rows = array.reshape(buffer.buffer_size * case.envs, -1)[start : start + len(values)]
        rows[:] = values.reshape(len(values), -1)[: len(rows)]

    for chunk in history(case):
        map_leaves(write, arrays, chunk)
        start += len(chunk["reward"])
    buffer.full = True
    if case.hindsight:
        buffer.ep_start[:, 0] = np.arange(case.stored) // case.episode * case.episode
        buffer.ep_length[:] = case.episode


def _arguments(step: Batch) -> tuple[Any, ...]:
    infos = [{"TimeLimit.truncated": truncated} for truncated in step["truncated"].tolist()]
    return step["obs"], step["next_obs"], step["action"], step["reward"], step["truncated"], infos


def setups(case: Case, folder: Path) -> dict[str, Setup]:
    if case.prioritized or case.length:
        return {}
    buffer = _create(case)
    _fill(buffer, case)
    steps = live_steps(case, _arguments)
    setup = Setup(lambda: buffer.add(*next(steps)), lambda: buffer.sample(case.batch))
    return thread_counts(type(buffer).__name__, setup)
