"""LeRobot's features and a buffer's fields: their names, and what a buffer's metadata remembers of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.calls.drawing import Drawing
from diskreplay.errors import InvalidInputError
from diskreplay.nested import KeyPath, label
from diskreplay.sampling.walking import Walk

from ... import pictures
from ...columns import Column
from .info import INDEX_COLUMNS

# Keys of a buffer's metadata. A feature there also has "field", the path of the field that holds it.
FEATURES_KEY, STATS_KEY = "lerobot_features", "lerobot_stats"
TASK = ("task",)
_FLAGS = ("terminated", "truncated")
_NOT_FEATURES = ("next_obs", "has_next", "episode_end")


@dataclass(frozen=True)
class Feature:
    """A field as LeRobot sees it. An image's `shape` is (height, width, channels), however it is stored."""

    path: KeyPath
    dtype: str  # LeRobot's name for it: "video", "image", "string" or NumPy's
    shape: tuple[int, ...]
    names: Any = None
    channel_axis: int | None = None  # in the buffer, counted from the end
    is_depth: bool = False
    depth_unit: str | None = None

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")

    def channels_last(self, images: np.ndarray) -> np.ndarray:
        """A view of stored images, with any leading axes, that has this feature's shape."""
        if self.channel_axis is None:
            return images[..., None]
        return np.moveaxis(images, self.channel_axis, -1)

    def description(self) -> dict[str, Any]:
        """Its entry in info.json."""
        if not self.is_camera:
            return {"dtype": self.dtype, "shape": self.shape or (1,), "names": self.names}
        depth = {"is_depth_map": self.is_depth} | ({"depth_unit": self.depth_unit} if self.depth_unit else {})
        return {
            "dtype": self.dtype,
            "shape": self.shape,
            "names": ["height", "width", "channels"],
            "info": depth,
        }

    def statistics(self, values: Mapping[str, Any], count: int) -> dict[str, np.ndarray]:
        """Statistics by dimension or channel, in the shapes and on the scale that policies expect."""
        shape = (-1, 1, 1) if self.is_camera else self.shape or (1,)
        scale = 255 if self.is_camera and not self.is_depth else 1
        shaped = {key: np.asarray(value, float).reshape(shape) / scale for key, value in values.items()}
        return shaped | {"count": np.array([count])}


INDEX_FEATURES = {
    name: Feature((name,), "float32" if name == "timestamp" else "int64", ()) for name in INDEX_COLUMNS
}


def features_of(examples: Mapping[KeyPath, np.ndarray], metadata: Mapping[str, Any]) -> dict[str, Feature]:
    """The features of the fields that have these arrays of steps, under the names of the imported dataset.

    The task is no feature, and the index columns are among them only if they were imported.
    """
    known = _remembered(metadata)
    features: dict[str, Feature] = {}
    for path, example in sorted(examples.items(), key=lambda item: item[0] not in known):
        if path[0] in _NOT_FEATURES or (path == TASK and example.dtype.hasobject):
            continue
        name, remembered = known.get(path, (None, {}))
        feature = _feature(path, example, remembered)
        name = name or _usual_name(feature)
        if name in features and path[0] not in _FLAGS:
            raise InvalidInputError(f"{label(features[name].path)} and {label(path)} would both be {name}")
        features.setdefault(name, feature)  # an imported next.terminated is where the flag came from
    return features


def added_flags(buffer: Drawing) -> list[KeyPath]:
    """The flags that an import added to a dataset that had none, and that no episode has set."""
    known = _remembered(buffer.metadata)
    added = [flag for flag in _FLAGS if known and (flag,) not in known]
    for group in Walk(buffer.episodes) if added else ():
        added = [flag for flag in added if not group.table[flag].any()]
    return [(flag,) for flag in added]


def _remembered(metadata: Mapping[str, Any]) -> dict[KeyPath, tuple[str, Mapping[str, Any]]]:
    try:
        return {tuple(each["field"]): (name, each) for name, each in metadata.get(FEATURES_KEY, {}).items()}
    except AttributeError, KeyError, TypeError:
        raise InvalidInputError(f"the metadata's {FEATURES_KEY} is not as an import writes it") from None


def _feature(path: KeyPath, example: np.ndarray, remembered: Mapping[str, Any]) -> Feature:
    shape, is_depth = example.shape[1:], "depth_unit" in remembered
    is_camera = remembered.get("dtype") in ("video", "image")
    axes = (0, 1) if is_camera else pictures.image_axes(Column.of(example))
    if axes and len(shape) in (2, 3) and (is_depth or example.dtype == np.uint8):
        channel_axis = None if len(shape) == 2 else -3 if axes[0] else -1
        channels = shape[channel_axis] if channel_axis else 1
        if channels in (1, 3):
            dtype = "image" if remembered.get("dtype") == "image" else "video"
            size = (shape[axes[0]], shape[axes[1]], channels)
            return Feature(path, dtype, size, None, channel_axis, is_depth, remembered.get("depth_unit"))
    return Feature(
        path, "string" if example.dtype.hasobject else example.dtype.name, shape, remembered.get("names")
    )


def _usual_name(feature: Feature) -> str:
    first, *rest = feature.path
    if first == "obs":
        return ".".join(["observation", *(rest or ["image" if feature.is_camera else "state"])])
    if not rest and first in (*INDEX_COLUMNS, "task"):
        return f"source_{first}"
    return ".".join(("next", *feature.path) if first in ("reward", *_FLAGS) else feature.path)


def keys_of(names: Collection[str]) -> dict[str, KeyPath]:
    """Each name split at its dots, but not where that would put an array inside another."""
    keys = {}
    for name in names:
        parts = [part for part in name.replace("/", ".").split(".") if part] or ["_"]
        depth = next((i for i in range(1, len(parts)) if ".".join(parts[:i]) in names), len(parts))
        keys[name] = (*parts[: depth - 1], ".".join(parts[depth - 1 :]))
    return keys | ({"next.reward": ("reward",)} if "next.reward" in names and "reward" not in names else {})


def episode_task(labels: Mapping[str, Any], default: str | None) -> str | None:
    """For a buffer without a field of tasks, the episode's label "task", or else the default."""
    task = labels.get("task")
    return task if isinstance(task, str) else default


def frame_rate(fps: Any, metadata: Mapping[str, Any]) -> int | float:
    fps = metadata.get("fps") if fps is None else fps
    if isinstance(fps, bool) or not (isinstance(fps, int | float) and 0.001 <= fps <= 10_000):
        raise InvalidInputError(
            f"fps: got {fps!r:.40}, but LeRobot needs the steps in a second: pass fps= (--fps), or give the "
            "buffer the metadata fps"
        )
    return fps if fps % 1 else int(fps)


def in_millimetres(statistics: Mapping[str, Any]) -> dict[str, Any]:
    """Statistics of depths in metres."""
    return {key: v if key == "count" else np.multiply(v, 1000).tolist() for key, v in statistics.items()}


def settings_of(feature: Mapping[str, Any]) -> dict[str, Any]:
    """A camera's settings in info.json, which older datasets keep under another key."""
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def is_depth(feature: Mapping[str, Any]) -> bool:
    settings = settings_of(feature)
    return bool(settings.get("is_depth_map") or settings.get("video.is_depth_map"))
