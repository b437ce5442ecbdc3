"""A buffer's steps in the form of LeRobot's batches. It needs PyTorch, but not LeRobot."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from diskreplay.arguments import check_flag
from diskreplay.buffer import ReplayBuffer
from diskreplay.calls.numbering import Numbering
from diskreplay.calls.view import View
from diskreplay.datasets.formats.lerobot import features as lerobot
from diskreplay.datasets.formats.lerobot.features import INDEX_FEATURES, TASK, Feature
from diskreplay.errors import InvalidInputError, NotEnoughDataError, require
from diskreplay.nested import Batch, flatten, label, map_leaves

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

_TOLERANCE_SECONDS = 1e-4  # LeRobot's


class Metadata:
    """What LeRobot's `make_policy` and its processors read of `LeRobotDataset.meta`."""

    def __init__(
        self, buffer: ReplayBuffer | View, features: dict[str, Feature], fps: float, stored_stats: bool
    ) -> None:
        self._buffer, self._features, self._stored_stats = buffer, features, stored_stats
        self.fps, self.robot_type = fps, buffer.metadata.get("robot_type")
        self.total_frames, self.total_episodes = len(buffer), len(buffer.episodes)
        self.features = {name: each.description() for name, each in (INDEX_FEATURES | features).items()}
        self.camera_keys = [name for name, each in features.items() if each.is_camera]
        self.depth_keys = [name for name, each in features.items() if each.is_depth]

    @cached_property
    def stats(self) -> dict[str, dict[str, np.ndarray]]:
        """For each feature of numbers. What an imported dataset did not bring is computed at first use."""
        numbers = {name: each for name, each in self._features.items() if each.dtype != "string"}
        stored = self._buffer.metadata.get(lerobot.STATS_KEY, {}) if self._stored_stats else {}
        stats = {name: stored[name] for name in numbers if name in stored}
        if missing := {name: each for name, each in numbers.items() if name not in stats}:
            found = flatten(self._buffer.statistics([label(each.path) for each in missing.values()]))
            for name, each in missing.items():
                values = {key[-1]: value for key, value in found.items() if key[:-1] == each.path}
                stats[name] = each.statistics(values, len(self._buffer))
        for name in (name for name, each in numbers.items() if each.depth_unit == "m"):
            stats[name] = lerobot.in_millimetres(stats[name])
        return {name: {key: np.atleast_1d(v) for key, v in values.items()} for name, values in stats.items()}


class BufferDataset(torch.utils.data.Dataset[Batch]):
    """Stands in for `LeRobotDataset`. Index i is the i-th step, counted episode after episode.

    A batch has the features, `FEATURE_is_pad` for those with `delta_timestamps`, the five index columns and
    `task`. Images have their channels first, as a view of memory in which they come last. Depth is in
    millimetres.

    Args:
        buffer: A buffer, or a view of some of its episodes.
        delta_timestamps: For some features, the times at which to read them, in seconds from the step.
        features: The names of the features to read. The default is all.
        fps: Steps in a second, if the buffer's metadata has no "fps".
        task: The task of episodes that have neither a text field nor a label of that name.
        return_uint8: Give images as bytes, instead of floats from 0 to 1.
        stats: "stored" gives an imported dataset's own statistics, with which checkpoints were trained.
            "computed" takes them from the steps as they are now.

    Raises:
        InvalidInputError: For an unknown feature, or a time that is no whole number of steps.
        NotEnoughDataError: The buffer is empty.
    """

    def __init__(
        self,
        buffer: ReplayBuffer | View,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        *,
        features: Iterable[str] | None = None,
        fps: float | None = None,
        task: str = "",
        return_uint8: bool = False,
        stats: Literal["stored", "computed"] = "stored",
    ) -> None:
        if stats not in ("stored", "computed"):
            raise InvalidInputError(f"stats: got {stats!r}, expected 'stored' or 'computed'")
        if not len(buffer):
            raise NotEnoughDataError(f"{buffer.path} is empty")
        if buffer.n_step > 1 or buffer.hindsight:
            raise InvalidInputError(
                "LeRobot's batches hold steps as stored: open without n_step and hindsight"
            )
        self.buffer, self.fps = buffer, lerobot.frame_rate(fps, buffer.metadata)
        self._default_task, self._return_uint8 = task, check_flag("return_uint8", return_uint8)
        fields = flatten(buffer.fields)
        added = lerobot.added_flags(buffer)
        examples = {
            path: np.empty((0, *(size or 0 for size in each.shape)), each.dtype)
            for path, each in fields.items()
            if path not in added
        }
        known = lerobot.features_of(examples, buffer.metadata)
        chosen = known.keys() if features is None else {*features, *known.keys() & INDEX_FEATURES}
        self._features = {name: each for name, each in known.items() if name in chosen}
        deltas = delta_timestamps or {}
        if unknown := {*chosen, *deltas} - self._features.keys():
            raise InvalidInputError(f"got the features {sorted(unknown)}, expected some of {list(known)}")
        if varying := [name for name, each in self._features.items() if fields[each.path].is_varying]:
            raise InvalidInputError(f"LeRobot has no varying lengths: leave {varying} out with features=")
        self._has_tasks = TASK in fields and fields[TASK].is_text
        self._offsets = {name: self._in_steps(name, seconds) for name, seconds in deltas.items()}
        self._reading: dict[str, Any] = {
            "fields": [label(each.path) for each in self._features.values()] + ["task"] * self._has_tasks,
            "offsets": {label(self._features[name].path): steps for name, steps in self._offsets.items()}
            or None,
        }
        self.meta = Metadata(buffer, self._features, self.fps, stats == "stored")
        self.features = self.meta.features
        self._number(Numbering(buffer))

    def _in_steps(self, name: str, seconds: Sequence[float]) -> list[int]:
        exact = np.asarray(seconds, float) * self.fps
        if not (np.abs(exact - np.rint(exact)) <= _TOLERANCE_SECONDS * self.fps).all():
            raise InvalidInputError(
                f"delta_timestamps[{name!r}]: got {seconds}, expected multiples of 1/{self.fps}"
            )
        return np.rint(exact).astype(int).tolist()

    def _number(self, steps: Numbering) -> None:
        """Give each live step its index, and each task its number."""
        self._steps, tasks = steps, dict[str | None, None]()
        if self._has_tasks:
            for piece in self.buffer.scan(fields=["task"], order="episode"):
                tasks |= dict.fromkeys(piece["task"].tolist())
        else:
            self._episode_tasks: list[str | None] = [self._default_task] * len(steps.starts)
            for index, _, labels in self.buffer.episodes._each_labelled(steps.keys):
                self._episode_tasks[index] = lerobot.episode_task(labels, self._default_task)
        self._task_numbers = {task: i for i, task in enumerate(tasks or dict.fromkeys(self._episode_tasks))}

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """PyTorch's `DataLoader` calls this for a batch, and then joins the items again."""
        batch = self.get(indices)
        return [{name: values[row] for name, values in batch.items()} for row in range(len(indices))]

    def get(self, indices: Any) -> Batch:
        """One batch of the steps with these indices. Raises NotFoundError for one that is out of range."""
        episode, frame = self._steps.locate(indices)
        return self._translated(
            self.buffer.get(self._steps.ids(episode, frame), **self._reading), episode, frame
        )

    def epoch(self, batch_size: int, **options: Any) -> Iterator[Batch]:
        """Batches of every step once, shuffled. `seed`, `start`, `part` and `skip_last` are the buffer's."""
        batches = self.buffer.epoch(batch_size, **self._reading, **options)
        if (steps := Numbering(self.buffer)) != self._steps:
            self._number(steps)
        return filter(None, map(self._located, batches))

    def _located(self, drawn: Batch) -> Batch | None:
        """A step that a writer has evicted since the draw has no index any more, and is passed over."""
        is_live, episode, frame = self._steps.locate_ids(drawn["id"])
        if not is_live.all():
            drawn = map_leaves(lambda values: values[is_live], drawn)
        return self._translated(drawn, episode, frame) if len(episode) else None

    def _translated(self, drawn: Batch, episode: np.ndarray, frame: np.ndarray) -> Batch:
        leaves, batch = flatten(drawn), {}
        tasks = drawn["task"].tolist() if self._has_tasks else [self._episode_tasks[each] for each in episode]
        if not INDEX_FEATURES.keys() <= self._features.keys():
            numbers = np.array(
                [self._task_numbers.setdefault(task, len(self._task_numbers)) for task in tasks]
            )
            columns = (frame / self.fps, frame, episode, self._steps.starts[episode] + frame, numbers)
            batch = {name: _numbers(values) for name, values in zip(INDEX_FEATURES, columns, strict=True)}
        for name, feature in self._features.items():
            values = leaves[feature.path]
            if feature.is_camera:
                # LeRobot drops the time axis of a video that is read at a single time.
                single = feature.dtype == "video" and len(self._offsets.get(name, ())) == 1
                batch[name] = self._images(feature, values[:, 0] if single else values)
            elif feature.dtype == "string":
                batch[name] = values.tolist()
            else:
                batch[name] = _numbers(values[..., 0] if feature.shape == (1,) else values)
        for name in self._offsets:
            batch[f"{name}_is_pad"] = torch.from_numpy(drawn["is_pad"][label(self._features[name].path)])
        return batch | {"task": tasks}

    def _images(self, feature: Feature, values: np.ndarray) -> torch.Tensor:
        pixels = np.moveaxis(feature.channels_last(values), -1, -3)
        if feature.is_depth:
            return torch.from_numpy(pixels.astype(np.float32) * (1000 if feature.depth_unit == "m" else 1))
        images = torch.from_numpy(pixels)
        return images if self._return_uint8 else images.float().div_(255)


def _numbers(values: np.ndarray) -> torch.Tensor:
    """LeRobot makes its tensors of Python's numbers, which gives float32, int64 or bool."""
    dtype = {"b": bool, "i": np.int64, "u": np.int64, "c": np.complex64}.get(values.dtype.kind, np.float32)
    return torch.from_numpy(values.astype(dtype, copy=False))
