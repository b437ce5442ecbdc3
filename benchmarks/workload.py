"""What a row of the benchmark does, and the steps that every contestant is given."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Literal

import numpy as np

from diskreplay.nested import Batch, flatten, map_leaves

ALPHA, BETA, GAMMA, EXTRA_GOALS = 0.6, 0.4, 0.99, 4
FASTEST = "fastest"
CHUNK_BYTES = 16 << 20
# An observation that an environment has just produced is in the CPU's cache, so adds reuse a few.
RECENT_STATES = 13


@dataclass(frozen=True)
class Space:
    """One environment's observations and actions."""

    obs: tuple[int, ...] | dict[str, tuple[int, ...]]
    dtype: str = "float32"
    actions: int | None = 6  # None: one discrete action
    stack_axis: Literal[0, -1] | None = None

    @property
    def stack(self) -> int:
        if self.stack_axis is None or isinstance(self.obs, dict):
            return 1
        return self.obs[self.stack_axis]

    @property
    def obs_bytes(self) -> int:
        shapes = flatten({"obs": self.obs}).values()
        return sum(map(math.prod, shapes)) * np.dtype(self.dtype).itemsize


VECTOR = Space((17,))
FETCH = Space({"observation": (25,), "achieved_goal": (3,), "desired_goal": (3,)}, actions=4)
FLAT_FETCH = Space((28,), actions=4)  # the same 25 numbers, which begin with the achieved goal, and the goal
GOAL_SLICES = {"achieved_goal": slice(0, 3), "desired_goal": slice(25, 28)}
ATARI = Space((4, 84, 84), "uint8", actions=None, stack_axis=0)


@dataclass(frozen=True)
class Case:
    """One row. A timed call adds a step if `adds`, and then draws a batch if `batch`."""

    name: str
    title: str
    space: Space = VECTOR
    stored: int = 1_000_000
    episode: int = 1_000
    envs: int = 1
    adds: bool = False
    batch: int = 0
    sampler: str = "uniform"  # any other one includes a priority update
    hindsight: str | None = None
    n_step: int = 1
    length: int = 0  # of sequences
    cross_episodes: bool = False
    peers: tuple[str, ...] | None = None  # None: each that has the feature
    targets: Mapping[str, float] = field(default_factory=lambda: {FASTEST: 1.0})

    @property
    def prioritized(self) -> bool:
        return self.sampler != "uniform"


def _random(shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> np.ndarray:
    if dtype == "uint8":
        return rng.integers(0, 256, shape, np.uint8)
    return rng.random(shape, np.float32)


def _states(space: Space, episodes: int, count: int, rng: np.random.Generator) -> Any:
    """Observations with axes (episodes, count). Stacks overlap, also from the last to the first."""

    def leaf(shape: tuple[int, ...]) -> np.ndarray:
        if space.stack_axis is None:
            return _random((episodes, count, *shape), space.dtype, rng)
        first = space.stack_axis == 0
        frames = _random((episodes, count, *(shape[1:] if first else shape[:-1])), space.dtype, rng)
        return np.stack([np.roll(frames, -age, axis=1) for age in range(space.stack)], 2 if first else -1)

    return map_leaves(leaf, space.obs)


def _other_fields(space: Space, truncated: np.ndarray, rng: np.random.Generator) -> Batch:
    rows = len(truncated)
    return {
        "action": rng.random((rows, space.actions), np.float32)
        if space.actions
        else rng.integers(0, 6, rows),
        "reward": (rng.random(rows) < 0.01).astype(np.float32),
        "terminated": np.zeros(rows, bool),
        "truncated": truncated,
    }


def episodes(space: Space, length: int, count: int) -> Batch:
    """Whole episodes, one after another: each `obs` is the `next_obs` before it."""
    rng = np.random.default_rng(0)
    states = _states(space, count, length + 1, rng)

    def rows(part: slice) -> Any:
        return map_leaves(lambda leaf: np.array(leaf[:, part]).reshape(-1, *leaf.shape[2:]), states)

    last = np.arange(count * length) % length == length - 1
    return {"obs": rows(slice(-1)), "next_obs": rows(slice(1, None)), **_other_fields(space, last, rng)}


def history(case: Case) -> Iterator[Batch]:
    """The `case.stored` steps that a buffer holds before timing starts, in chunks."""
    wanted = min(case.stored, CHUNK_BYTES // case.space.obs_bytes, 100_000)
    chunk = episodes(case.space, case.episode, max(1, wanted // case.episode))
    rows = len(chunk["reward"])
    for start in range(0, case.stored, rows):
        yield take(chunk, slice(case.stored - start))


def take(tree: Any, index: Any) -> Any:
    return map_leaves(lambda leaf: leaf[index], tree)


def live_steps[Step](case: Case, convert: Callable[[Batch], Step]) -> Iterator[Step]:
    """Endless chained steps to add, with a leading axis of environments.

    `convert` puts a step into the form that a library likes best. It runs before timing starts.
    """
    rng = np.random.default_rng(1)
    ring = _states(case.space, case.envs, RECENT_STATES, rng)
    states = [map_leaves(np.array, take(ring, (slice(None), i))) for i in range(RECENT_STATES)]

    def step(time: int, last: bool) -> Step:
        obs, next_obs = states[time % RECENT_STATES], states[(time + 1) % RECENT_STATES]
        others = _other_fields(case.space, np.full(case.envs, last), rng)
        return convert({"obs": obs, "next_obs": next_obs, **others})

    middle = [step(time, False) for time in range(RECENT_STATES)]
    episode = [middle[time % RECENT_STATES] for time in range(case.episode - 1)]
    return cycle([*episode, step(case.episode - 1, True)])


def td_errors(case: Case) -> np.ndarray:
    return np.random.default_rng(2).random(case.batch, np.float32) + 0.01


def compute_reward(achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any = None) -> np.ndarray:
    """The sparse reward of the Fetch tasks."""
    return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)
