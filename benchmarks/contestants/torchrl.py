"""TorchRL with in-memory tensor storage, given ready-made TensorDicts."""

import logging
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data

from diskreplay.nested import Batch

from ..workload import ALPHA, BETA, EXTRA_GOALS, Case, history, live_steps, td_errors
from . import Setup
from .torch_threads import thread_counts

logging.getLogger("torchrl").setLevel(logging.WARNING)


def _tensordict(steps: Batch) -> TensorDict:
    def observation(obs: Any) -> Batch:
        return obs if isinstance(obs, dict) else {"observation": obs}

    outcome = {name: steps[name][:, None] for name in ("reward", "terminated", "truncated")}
    following = {**observation(steps["next_obs"]), **outcome, "done": outcome["truncated"]}
    rows = {**observation(steps["obs"]), "action": steps["action"], "next": following}
    return TensorDict(rows, batch_size=[len(steps["reward"])])


def _reward(steps: TensorDict) -> torch.Tensor:
    distance = (steps["next", "achieved_goal"] - steps["desired_goal"]).norm(dim=-1, keepdim=True)
    return -(distance > 0.05).float()


def _create(case: Case) -> Any:
    options: dict[str, Any] = {"storage": data.LazyTensorStorage(case.stored)}
    if case.prioritized:
        options["sampler"] = data.PrioritizedSampler(case.stored, ALPHA, BETA)
    if case.length:
        options["sampler"] = data.SliceSampler(
            slice_len=case.length, end_key=("next", "done"), cache_values=True
        )
    if case.hindsight:
        strategy = case.hindsight if case.hindsight in ("final", "episode", "random") else "future"
        return data.HERReplayBuffer(
            _reward, her_ratio=EXTRA_GOALS / (EXTRA_GOALS + 1), strategy=strategy, **options
        )
    # Faster than TensorDictReplayBuffer, which also writes the indices into each batch.
    return data.ReplayBuffer(**options)


def setups(case: Case, folder: Path) -> dict[str, Setup]:
    if case.n_step > 1:  # computed on the way in, so sampling is that of the uniform row
        return {}
    buffer = _create(case)
    for chunk in history(case):
        buffer.extend(_tensordict(chunk))
    single = case.envs == 1
    steps = live_steps(case, lambda step: _tensordict(step)[0] if single else _tensordict(step))
    write = buffer.add if single else buffer.extend
    errors, rows = torch.from_numpy(td_errors(case)), case.batch * (case.length or 1)

    def batch_and_update() -> Any:
        batch, info = buffer.sample(rows, return_info=True)
        buffer.update_priority(info["index"], errors)
        return batch

    sample = batch_and_update if case.prioritized else lambda: buffer.sample(rows)
    return thread_counts(type(buffer).__name__, Setup(lambda: write(next(steps)), sample))
