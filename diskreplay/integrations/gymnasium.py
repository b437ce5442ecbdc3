"""Gymnasium wrappers that store every transition that passes through them.

They change nothing that the agent sees, and leave closing the buffer to its owner.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import InvalidInputError, require
from diskreplay.nested import map_leaves
from diskreplay.storage.encodings.inputs import as_array, on_cpu
from diskreplay.storage.schema import MEANINGFUL, RESERVED

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = require("gymnasium", "gym")

Info = dict[str, Any]
Copier = Callable[[Any], Any]
AutoresetMode = gym.vector.AutoresetMode

_ARRAY_SPACES = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiBinary, gym.spaces.MultiDiscrete)
_RESERVED_NAMES = {*RESERVED, *MEANINGFUL, "action"}
_described: weakref.WeakSet[Any] = weakref.WeakSet()


class _Recording:
    """What both wrappers keep: the buffer, how to copy values for it, and the latest observation."""

    def _attach(
        self, buffer: ReplayBuffer, observations: gym.Space, actions: gym.Space, info: Sequence[str]
    ) -> None:
        self.buffer = buffer
        self._info_keys = (info,) if isinstance(info, str) else tuple(info)
        if taken := _RESERVED_NAMES.intersection(self._info_keys):
            raise InvalidInputError(
                f"info names {sorted(taken)}, which the recorder or the buffer uses itself"
            )
        self._copy_obs, self._copy_action = _copier(observations, "obs"), _copier(actions, "action")
        self._obs: Any = None

    def _latest_obs(self) -> Any:
        if self._obs is None:
            raise InvalidInputError("call reset() on the recorder before step(): it has no first observation")
        return self._obs


class Recorder(_Recording, gym.Wrapper):
    """Stores the steps of one environment in `buffer`, as its environment number `env_index`.

    `info` names entries of the step's info dict to store as fields of their own. `metadata` goes into the
    buffer's, and by default is the environment's id as "env".

    Raises InvalidInputError for a space that cannot be stored, or a buffer that holds another environment.
    """

    def __init__(
        self,
        env: gym.Env,
        buffer: ReplayBuffer,
        *,
        env_index: int = 0,
        info: Sequence[str] = (),
        metadata: Info | None = None,
    ) -> None:
        if isinstance(env, gym.vector.VectorEnv):
            raise InvalidInputError("this is a vector environment: wrap it in VectorRecorder")
        super().__init__(env)
        self._attach(buffer, env.observation_space, env.action_space, info)
        self._env_index, self._autoresets = env_index, _has_autoreset(env)
        self._next_only_resets = False
        _describe(buffer, env, metadata)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self.buffer.end_episode(self._env_index)
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._next_only_resets = self._copy_obs(obs), False
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        obs, only_resets = self._latest_obs(), self._next_only_resets
        taken = self._copy_action(action)
        next_obs, reward, terminated, truncated, info = self.env.step(action)
        # Before the add: if that fails, the next step must still start from the true observation.
        self._obs = self._copy_obs(next_obs)
        self._next_only_resets = self._autoresets and bool(terminated or truncated)
        if not only_resets:
            self.buffer.add(
                obs=obs,
                action=taken,
                reward=reward,
                next_obs=self._obs,
                terminated=terminated,
                truncated=truncated,
                env=self._env_index,
                **{key: _info_entry(info, key) for key in self._info_keys},
            )
        return next_obs, reward, terminated, truncated, info

    def close(self) -> None:
        if not self.buffer.closed:
            self.buffer.end_episode(self._env_index)
        super().close()


class VectorRecorder(_Recording, gym.vector.VectorWrapper):
    """Stores the steps of a vector environment in `buffer`, under any autoreset mode.

    Its environments are the buffer's numbers from `env_index` up.
    The other arguments and the errors are `Recorder`'s.
    """

    def __init__(
        self,
        env: gym.vector.VectorEnv,
        buffer: ReplayBuffer,
        *,
        env_index: int = 0,
        info: Sequence[str] = (),
        metadata: Info | None = None,
    ) -> None:
        if not isinstance(env, gym.vector.VectorEnv):
            raise InvalidInputError(
                f"{type(env).__name__} is not a Gymnasium vector environment: wrap a single one in Recorder"
            )
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise InvalidInputError(
                "this environment returns only some of its members at each step (batch_size < num_envs): "
                "store them with buffer.add_batch(..., env=info['env_id'])"
            )
        super().__init__(env)
        self._attach(buffer, env.single_observation_space, env.single_action_space, info)
        self._env_indices = env_index + np.arange(env.num_envs)
        self._mode = _autoreset_mode(env)
        # Without shared memory, AsyncVectorEnv's workers autoreset even after an explicit reset.
        self._reset_cancels_autoreset = getattr(env.unwrapped, "shared_memory", True)
        self._next_only_resets = np.zeros(env.num_envs, dtype=bool)
        _describe(buffer, env, metadata)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        chosen = (options or {}).get("reset_mask", slice(None))  # read first: Gymnasium pops it
        obs, infos = self.env.reset(seed=seed, options=options)
        self._obs = self._copy_obs(obs)
        if self._reset_cancels_autoreset:
            self._next_only_resets[chosen] = False
        self._end_episodes(self._env_indices[chosen])
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        obs, is_real = self._latest_obs(), ~self._next_only_resets
        taken = self._copy_action(actions)
        next_obs, rewards, terminated, truncated, infos = self.env.step(actions)
        ended = np.logical_or(as_array("terminated", terminated), as_array("truncated", truncated))
        # Before the add: if that fails, the next step must still start from the true observation.
        self._obs = self._copy_obs(next_obs)
        self._next_only_resets = ended & (self._mode is AutoresetMode.NEXT_STEP)
        was_reset = ended & (self._mode is AutoresetMode.SAME_STEP)
        if is_real.any():
            step = {
                "obs": obs,
                "action": taken,
                "reward": rewards,
                "next_obs": self._true_next_obs(infos, was_reset),
                "terminated": terminated,
                "truncated": truncated,
                "env": self._env_indices,
                **{key: _true_info_column(infos, key, is_real, was_reset) for key in self._info_keys},
            }
            if not is_real.all():
                step = map_leaves(lambda column: np.asarray(on_cpu(column))[is_real], step)
            self.buffer.add_batch(**step)
        return next_obs, rewards, terminated, truncated, infos

    def close(self, **kwargs: Any) -> None:
        if not self.buffer.closed:
            self._end_episodes(self._env_indices)
        super().close(**kwargs)

    def _end_episodes(self, env_indices: np.ndarray) -> None:
        for env_index in env_indices.tolist():
            self.buffer.end_episode(env_index)

    def _true_next_obs(self, infos: Info, was_reset: np.ndarray) -> Any:
        """The latest observations, with the final one in place of each same-step reset."""
        if not was_reset.any():
            return self._obs
        next_obs = map_leaves(np.copy, self._obs)
        final = _info_entry(infos, "final_obs")
        for row in np.flatnonzero(was_reset):
            rows = map_leaves(lambda column, row=row: column[row, ...], next_obs)
            map_leaves(np.copyto, rows, self._copy_obs(final[row]))
        return next_obs


def _describe(buffer: ReplayBuffer, env: Any, metadata: Info | None) -> None:
    """Only an open buffer's first recorder names its environment: a program that adds others means to."""
    if metadata is None:
        members = [] if buffer in _described else getattr(env.unwrapped, "envs", [env])
        specs = [env.unwrapped.spec or member.unwrapped.spec for member in members]
        ids = {spec and spec.id for spec in specs}
        metadata = {"env": ids.pop()} if len(ids) == 1 and None not in ids else {}
    if metadata:
        buffer.add_metadata(**metadata)
    _described.add(buffer)


def _copier(space: gym.Space, name: str) -> Copier:
    """A function that copies a value of `space`, or a batch of them, into nested dicts of arrays.

    Copies, because environments reuse observation arrays and clip actions in place.
    """
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
        copiers: list[tuple[Any, Copier]] = [(key, _copier(part, f"{name}/{key}")) for key, part in parts]
        return lambda value: {str(key): copy(value[key]) for key, copy in copiers}
    if space.dtype is not None and space.dtype.kind == "U":  # Text, and others such as MiniGrid's missions
        return partial(np.array, dtype=object)
    if not isinstance(space, _ARRAY_SPACES):
        raise InvalidInputError(
            f"{name} is a {type(space).__name__} space, which has no fixed shape: "
            "filter it out or encode it as an array in a wrapper under the recorder"
        )
    return partial(_copy_array, name, np.dtype(space.dtype))


def _copy_array(name: str, dtype: np.dtype, value: Any) -> np.ndarray:
    """A copy in the space's dtype: the first write fixes a field's, and [0, 0] must not make it integer.

    An observation that is finer than its space declares keeps its own dtype, and so all its bits.
    """
    array = as_array(name, value)
    if array.dtype == dtype:
        return array.copy()
    is_continuous = dtype.kind == "f" and (name.startswith("action") or array.dtype.kind in "biu")
    return array.astype(dtype if is_continuous or np.can_cast(array.dtype, dtype) else array.dtype, order="C")


def _has_autoreset(env: gym.Env) -> bool:
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.Autoreset):
        env = env.env
    return isinstance(env, gym.wrappers.Autoreset)


def _autoreset_mode(env: gym.vector.VectorEnv) -> gym.vector.AutoresetMode:
    # The attribute first: ale-py writes the mode into a metadata dict that all its instances share.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise InvalidInputError(
            f"{env} does not say when it resets: set its metadata['autoreset_mode'] to an AutoresetMode"
        )
    return AutoresetMode(mode)


def _info_entry(info: Mapping[str, Any], key: str) -> Any:
    if key not in info:
        raise InvalidInputError(f"this step's info has no {key!r}, only {list(info)}")
    return info[key]


def _true_info_column(infos: Info, key: str, is_real: np.ndarray, was_reset: np.ndarray) -> np.ndarray:
    """One info entry of every environment, taken from before the reset where the step included one."""
    if not was_reset.any():
        return _info_column(infos, key, is_real)
    final = _info_column(_info_entry(infos, "final_info"), key, was_reset)
    if was_reset.all():
        return final
    running = _info_column(infos, key, ~was_reset)
    return np.where(was_reset.reshape(-1, *[1] * (final.ndim - 1)), final, running)


def _info_column(infos: Info, key: str, needed: np.ndarray) -> np.ndarray:
    column = _info_entry(infos, key)
    if isinstance(column, Mapping):
        raise InvalidInputError(f"info entry {key!r} is a dict: the recorder stores numbers, arrays and text")
    # Gymnasium fills in zeros for the environments that did not report a key.
    missing = needed & ~np.asarray(on_cpu(infos.get(f"_{key}", True)))
    if missing.any():
        raise InvalidInputError(f"this step's info has no {key!r} for environments {np.flatnonzero(missing)}")
    return np.asarray(on_cpu(column))
