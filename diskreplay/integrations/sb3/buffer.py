"""The stand-in for Stable-Baselines3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`."""

import os
import pickle
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from diskreplay import Field, FrameStack, Jpeg, ReplayBuffer, Uniform
from diskreplay.arguments import check_flag, check_optional_whole, check_whole
from diskreplay.errors import InvalidInputError, LockedError, ReadOnlyError
from diskreplay.nested import Batch, map_leaves
from diskreplay.storage.codecs import as_codec

from .folder import Folder
from .stacking import boxes, detect_stack, stack_of_length
from .steps import batched_step, fields_of
from .transposed import TransposedImages

SAMPLED_FIELDS = ("obs", "action", "reward", "next_obs", "terminated")
# The open buffer has these built in, so it is opened anew when a program assigns one.
_SAMPLING_SETTINGS = {"sampler", "n_steps", "gamma", "strategy", "n_sampled_goal", "compute_terminated"}
_CPU = torch.device("cpu")


class DiskReplayBuffer(buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`, and its keyword-only arguments in `replay_buffer_kwargs`.

    path: the folder, created or resumed at the first `add`.
    n_steps, gamma: n-step returns. By default the model's own; without a model, 1 and 0.99.
    frame_stack: `VecFrameStack`'s length, or a `FrameStack`. Stacked images are recognised without it.
    sampler: any diskreplay sampler.
    compress, metadata: as for `diskreplay.ReplayBuffer`. The default `metadata` is the id of the model's
        Gymnasium environment, so that another environment's folder is refused.
    keep_checkpoints: how many of the checkpoints made by `save_replay_buffer` to keep. By default,
        each stays until its pickle is saved over.
    """

    # Older pickles lack these.
    compress: Any = None
    metadata: Mapping[str, Any] | None = None
    _added_before_reset = 0

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str],
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int | FrameStack | None = None,
        sampler: Any = None,
        compress: str | Jpeg | None = None,
        metadata: Mapping[str, Any] | None = None,
        keep_checkpoints: int | None = None,
    ) -> None:
        # The base classes' constructors would allocate the whole buffer in memory.
        self.buffer_size = max(int(buffer_size) // n_envs, 1)
        self.observation_space = observation_space
        self.action_space = action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.device = get_device(device)
        self.n_envs = n_envs
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = check_flag("handle_timeout_termination", handle_timeout_termination)
        if optimize_memory_usage:
            # A second learn() then sets a flag in `dones`. The folder needs none: it notices the reset.
            self.dones = {}  # type: ignore[assignment]
        self.n_steps = check_whole("n_steps", n_steps, 1)
        self.gamma = gamma
        self.frame_stack = (
            frame_stack
            if frame_stack is None or isinstance(frame_stack, FrameStack)
            else stack_of_length(frame_stack, observation_space)
        )
        self.sampler = Uniform() if sampler is None else sampler
        self.compress, self.metadata = as_codec(compress), metadata
        self.keep_checkpoints = check_optional_whole("keep_checkpoints", keep_checkpoints)
        self._folder = Folder(Path(path).expanduser().resolve())
        self._nothing_done = bytes(n_envs)
        self._images = [
            (key, TransposedImages()) for key, box in boxes(observation_space).items() if len(box.shape) == 3
        ]

        # Values are stored in the environment's shapes; samples have Stable-Baselines3's, where these differ.
        self._dict_obs = isinstance(observation_space, spaces.Dict)
        self._stored_obs = fields_of(observation_space)
        self._reshape_obs = map_leaves(lambda field: field.shape, self._stored_obs) != self.obs_shape
        self._reshape_action = action_space.shape != (self.action_dim,)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SAMPLING_SETTINGS and getattr(self, name, value) != value:
            self.close()
        super().__setattr__(name, value)

    @property
    def path(self) -> Path:
        """The folder. After `load_replay_buffer`, assign its new place, or a new path to branch into."""
        return self._folder.path

    @path.setter
    def path(self, path: str | os.PathLike[str]) -> None:
        self._folder.close()
        self._folder = self._folder.at(Path(path).expanduser().resolve())

    @property
    def buffer(self) -> ReplayBuffer:
        """The diskreplay buffer underneath: read-only until this object's first write."""
        if self._folder.writer is not None:
            return self._folder.writer
        return self._folder.read(**self._sampling_options())

    def open(self) -> ReplayBuffer:
        """Take the folder for writing, as the first `add` does, and return the buffer underneath."""
        if (writer := self._folder.writer) is not None:
            if writer.read_only:
                raise LockedError(
                    f"a newer model has taken over {self.path}, or this is a forked process; "
                    "give each run a path of its own"
                )
            return writer
        action = fields_of(self.action_space)
        action_dtype: Any = self._maybe_cast_dtype(action.dtype)
        return self._folder.write(
            self.buffer_size * self.n_envs,
            self.keep_checkpoints,
            fields={"obs": self._stored_obs, "action": Field(action.shape, action_dtype)},
            frame_stack=self.frame_stack,
            compress=self.compress,
            metadata=self.metadata,
            allow_cuts=self.n_steps == 1 and self._sampling_options().get("hindsight") is None,
            **self._sampling_options(),
        )

    def close(self) -> None:
        """Flush and release the folder. A later call opens it again."""
        self._folder.close()

    def _sampling_options(self) -> dict[str, Any]:
        gamma = {} if self.gamma is None else {"gamma": self.gamma}
        return {"sampler": self.sampler, "n_step": self.n_steps, **gamma}

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        **extra_fields: Any,
    ) -> None:
        """Store a step of each environment, from any values that Stable-Baselines3's own `add` takes."""
        buffer = self._folder.writer
        as_given = buffer is not None and type(done) is np.ndarray and done.size == self.n_envs
        if buffer is None or not as_given:
            obs, next_obs, action, reward, done = batched_step(self, obs, next_obs, action, reward, done)
            if buffer is None and self.frame_stack is None and self._folder.is_missing():
                self.frame_stack = detect_stack(self.observation_space, obs, next_obs)
            buffer = self.open()
        for key, images in self._images:
            if key is None:
                obs, next_obs = images.contiguous(obs, next_obs)
            else:
                obs, next_obs = {**obs}, {**next_obs}  # the caller keeps its dicts
                obs[key], next_obs[key] = images.contiguous(obs[key], next_obs[key])
        terminated = truncated = done
        if done.tobytes() != self._nothing_done:  # a tenth of the cost of done.any()
            timeouts = self.handle_timeout_termination and np.array(
                [info.get("TimeLimit.truncated", False) for info in infos]
            )
            truncated = np.logical_and(done, timeouts)
            terminated = np.where(truncated, False, done)  # a `done` such as 0.5 stays, and is refused
        # A call that unpacks a dict, even an empty one, takes a tenth of the whole time.
        add_batch: Any = partial(buffer.add_batch, **extra_fields) if extra_fields else buffer.add_batch
        try:
            add_batch(
                obs=obs,
                action=action,
                reward=reward,
                next_obs=next_obs,
                terminated=terminated,
                truncated=truncated,
            )
        except InvalidInputError, ReadOnlyError:
            if not as_given:
                raise
            # Nothing was stored. With `done` as a list, the values are reshaped or the error is explained.
            retried: Any = done.tolist()
            DiskReplayBuffer.add(self, obs, next_obs, action, reward, retried, infos, **extra_fields)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A batch as Stable-Baselines3's named tuple of tensors, normalised by `env` if it is given."""
        return self.to_samples(self.buffer.sample(batch_size, fields=SAMPLED_FIELDS), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        """The steps at these positions of the ring, each from a random environment."""
        size, positions = self.size(), np.asarray(batch_inds)
        if ((positions >= size) | (positions < -size)).any():
            raise InvalidInputError(f"batch_inds: got {positions}, expected positions below {size}")
        since_oldest = (positions - self.pos) % size
        offsets = since_oldest * self.n_envs + np.random.randint(self.n_envs, size=positions.shape)
        return self.to_samples(self.buffer.get(self.buffer.ids(offsets), n_step=True), env)

    def to_samples(self, batch: Batch, env: VecNormalize | None = None) -> Any:
        """A diskreplay batch as Stable-Baselines3's named tuple. On the CPU the tensors share its memory."""
        obs, next_obs, action = batch["obs"], batch["next_obs"], batch["action"]
        reward = batch["reward"][:, None]
        if self._reshape_obs:
            obs, next_obs = (map_leaves(_with_row_shape, part, self.obs_shape) for part in (obs, next_obs))
        if self._reshape_action:
            action = action.reshape(-1, self.action_dim)
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            is_plain_sum = self.n_steps > 1 and "relabeled" not in batch
            reward = (
                self._normalized_sums(batch, env) if is_plain_sum else self._normalize_reward(reward, env)
            )
        tensor: Any = torch.from_numpy if self.device == _CPU else partial(self.to_torch, copy=False)
        others = (
            tensor(batch["terminated"].astype(np.float32)[:, None]),
            tensor(reward),
            None if self.n_steps == 1 else tensor(batch["discount"][:, None]),
        )
        if self._dict_obs:
            obs = {key: tensor(value) for key, value in obs.items()}
            next_obs = {key: tensor(value) for key, value in next_obs.items()}
            return DictReplayBufferSamples(obs, tensor(action), next_obs, *others)
        return ReplayBufferSamples(tensor(obs), tensor(action), tensor(next_obs), *others)

    def _normalized_sums(self, batch: Batch, env: VecNormalize) -> np.ndarray:
        """n-step returns in which each reward is normalised and clipped by itself."""
        buffer, steps = self.buffer, np.arange(self.n_steps)
        window = buffer.get(batch["id"], fields=["reward"], offsets={"reward": steps}, fill="zeros")
        return (env.normalize_reward(window["reward"]) @ buffer.gamma ** steps[:, None]).astype(np.float32)

    def size(self) -> int:
        """The steps stored for each environment."""
        return len(self._folder) // self.n_envs

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self.size() >= self.buffer_size

    @property
    def pos(self) -> int:  # type: ignore[override]
        """Where a ring would put the next step."""
        if not self.full:
            return self.size()
        return (self.buffer.stats()["added"] - self._added_before_reset) // self.n_envs % self.buffer_size

    def reset(self) -> None:
        """Evict every step."""
        if not self._folder.is_missing():
            self.open().clear()
            self._added_before_reset = self.buffer.stats()["added"]

    def release_checkpoint(self, name: str) -> None:
        """Delete a checkpoint that no pickle refers to any more, if this object is writing to its folder."""
        writer = self._folder.writer
        if writer is not None and not writer.read_only and name in writer.checkpoints:
            writer.delete_checkpoint(name)

    def __getstate__(self) -> dict[str, Any]:
        """The settings and the name of a checkpoint: the data stays in the folder."""
        checkpoint = self._folder.checkpoint
        if checkpoint is None:
            buffer = self.open() if self._folder.is_missing() else self.buffer
            checkpoint = self._folder.save(buffer, self.keep_checkpoints)
        return vars(self) | {"_folder": Folder(self.path, checkpoint, self._folder.origin)}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Through cloudpickle, as a model is: failing on a lambda would leave the old pickle emptied."""
        return _unpickle, (type(self), cloudpickle.dumps(self.__getstate__()))


def _unpickle(cls: type[DiskReplayBuffer], pickled: bytes) -> DiskReplayBuffer:
    """Saved pickles name this function, so it stays here."""
    buffer = cls.__new__(cls)
    getattr(buffer, "__setstate__", vars(buffer).update)(pickle.loads(pickled))
    return buffer


def _with_row_shape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return array.reshape(len(array), *shape)
