"""Episodes as a LeRobot dataset of version 3.0."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.destination import record_export
from diskreplay.errors import InvalidInputError, require
from diskreplay.nested import KeyPath, label
from diskreplay.statistics.distribution import Distribution

from ... import annotations, pictures
from ...annotations import Labels
from ...columns import Rows, row_count
from ...transitions import EPISODE_END, episode_pieces
from .. import arrow
from .features import FEATURES_KEY, INDEX_FEATURES, STATS_KEY, TASK, Feature, episode_task, features_of
from .info import ANNOTATIONS, EPISODES, INFO, STATS, TASKS, fill
from .video import VideoWriter

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
FILES_A_CHUNK, DATA_MEGABYTES, VIDEO_MEGABYTES = 1000, 100, 200
VIDEO_SECONDS = 500  # LeRobot compares times to within 0.1 ms, some versions in float32
_PIXELS_A_SIDE = 100  # an image's statistics come from a grid of about this many, as LeRobot's own do
_EPISODES_A_GROUP = 256
# How pandas, with which LeRobot reads the tasks, marks a column as the index.
_TASKS_AS_INDEX = {
    "index_columns": ["task"],
    "columns": [
        {"name": "task_index", "pandas_type": "int64", "numpy_type": "int64", "metadata": None},
        {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None},
    ],
}


@dataclass(frozen=True)
class Settings:
    fps: float
    task: str | None  # for episodes that have none
    video: bool
    metadata: Mapping[str, Any]
    labels: Labels
    left_out: list[KeyPath]


def write_lerobot(folder: Path, blocks: Iterable[Rows], settings: Settings, notes: list[str]) -> None:
    pieces = episode_pieces(blocks)
    if first := next(pieces, None):
        examples = {path: rows for path, rows in first.items() if path not in settings.left_out}
        features = {
            name: _writable(name, feature, settings.video)
            for name, feature in features_of(examples, settings.metadata).items()
        }
        notes.extend(
            f"{label(feature.path)} is written as {name}, since LeRobot has a column of that name"
            for name, feature in features.items()
            if name == f"source_{feature.path[0]}"
        )
        if videos := [name for name, feature in features.items() if feature.dtype == "video"]:
            notes.append(
                f"encoded {', '.join(videos)} as H.264, which is lossy: --no-video keeps every pixel"
            )
        with closing(_Writer(folder, features | INDEX_FEATURES, settings)) as writer:
            for piece in chain([first], pieces):
                writer.add(piece)
            writer.finish()
        record_export(folder)


def _writable(name: str, feature: Feature, video: bool) -> Feature:
    if not re.fullmatch(r"\w[\w .+-]*", name):  # a camera's name becomes a folder's
        raise InvalidInputError(f"LeRobot cannot have a feature named {name!r}")
    if feature.dtype.startswith("complex") or (len(feature.shape) > 5 and not feature.is_camera):
        raise InvalidInputError(f"LeRobot cannot hold {name}, which is {feature.dtype} {feature.shape}")
    if not feature.is_camera:
        return feature
    height, width, channels = feature.shape
    fits_video = channels == 3 and not (feature.is_depth or height % 2 or width % 2)
    return replace(feature, dtype="video" if video and fits_video else "image")


def _numbered(number: int) -> dict[str, int]:
    return dict(zip(("chunk_index", "file_index"), divmod(number, FILES_A_CHUNK), strict=True))


class _Writer:
    """Episodes are joined in files, and a file that has grown large ends with its episode."""

    def __init__(self, folder: Path, features: dict[str, Feature], settings: Settings) -> None:
        self._arrow, self._parquet = require("pyarrow", "lerobot"), require("pyarrow.parquet", "lerobot")
        self._folder, self._features, self._settings = folder, features, settings
        self._cameras = [name for name, feature in features.items() if feature.dtype == "video"]
        self._open: dict[str, Any] = {}  # the writer of "data", of EPISODES and of each "videos/CAMERA"
        self._files = dict.fromkeys(["data", *(f"videos/{camera}" for camera in self._cameras)], 0)
        self._data_bytes = self._steps = self._episodes = self._episode_start = 0
        self._tasks: dict[str, int] = {}
        self._episode_tasks: dict[str, None] = {}  # an ordered set
        self._episode_rows: list[dict[str, Any]] = []
        self._overall, self._in_episode = self._distributions(), self._distributions()

    def close(self) -> None:
        with ExitStack() as stack:
            while self._open:
                stack.callback(self._open.popitem()[1].close)

    def _distributions(self) -> dict[str, Distribution]:
        return {
            name: Distribution(feature.shape[2] if feature.is_camera else math.prod(feature.shape))
            for name, feature in self._features.items()
            if feature.dtype != "string"
        }

    def add(self, piece: Rows) -> None:
        """Take steps of one episode."""
        columns, index_columns = {}, self._index_columns(piece)
        for name, feature in self._features.items():
            values = sample = index_columns[name] if name in index_columns else piece[feature.path]
            if feature.is_camera:
                values = feature.channels_last(values)
                stride = max(1, max(feature.shape) // _PIXELS_A_SIDE)
                sample = values[:, ::stride, ::stride]
            if name in self._overall:
                self._overall[name].add(sample)
                self._in_episode[name].add(sample)
            if feature.dtype == "video":
                self._add_frames(name, values)
            elif feature.dtype == "image":
                files = pictures.in_parallel(pictures.encode_exactly, values)
                kind = self._arrow.struct({"bytes": self._arrow.binary(), "path": self._arrow.string()})
                columns[name] = self._arrow.array([{"bytes": file} for file in files], kind)
            else:
                columns[name] = arrow.from_numpy(values.ravel() if feature.shape == (1,) else values)
        table = self._arrow.table(columns)
        self._write("data", fill(_DATA_PATH, _numbered(self._files["data"])), table)
        self._data_bytes += table.nbytes
        self._steps += row_count(piece)
        if piece[EPISODE_END][-1]:
            self._end_episode()

    def _index_columns(self, piece: Rows) -> dict[str, np.ndarray]:
        count, settings = row_count(piece), self._settings
        if TASK in piece and piece[TASK].dtype.hasobject:
            tasks = piece[TASK].tolist()
        elif (task := episode_task(settings.labels.get(self._episodes, {}), settings.task)) is not None:
            tasks = [task] * count
        else:
            raise InvalidInputError(
                f"LeRobot needs a task for episode {self._episodes}: pass --task (task=), or give the "
                "buffer a text field or labels of that name"
            )
        self._episode_tasks |= dict.fromkeys(tasks)
        index = self._steps + np.arange(count, dtype=np.int64)
        return {
            "timestamp": ((index - self._episode_start) / settings.fps).astype(np.float32),
            "frame_index": index - self._episode_start,
            "episode_index": np.full(count, self._episodes, np.int64),
            "index": index,
            "task_index": np.array(
                [self._tasks.setdefault(task, len(self._tasks)) for task in tasks], np.int64
            ),
        }

    def _add_frames(self, camera: str, images: np.ndarray) -> None:
        if (key := f"videos/{camera}") not in self._open:
            path = self._new_file(fill(_VIDEO_PATH, {"video_key": camera, **_numbered(self._files[key])}))
            self._open[key] = VideoWriter(path, self._settings.fps, images.shape[1:])
        for image in images:
            self._open[key].add(image)

    def _new_file(self, name: str) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def _write(self, key: str, name: str, table: Any) -> None:
        if key not in self._open:
            self._open[key] = self._parquet.ParquetWriter(self._new_file(name), table.schema)
        self._open[key].write_table(table)

    def _end_file(self, key: str) -> None:
        self._open.pop(key).close()
        self._files[key] += 1

    def _end_episode(self) -> None:
        length, fps = self._steps - self._episode_start, self._settings.fps
        row: dict[str, Any] = {
            "episode_index": self._episodes,
            "tasks": list(self._episode_tasks),
            "length": length,
            "dataset_from_index": self._episode_start,
            "dataset_to_index": self._steps,
        }
        for key, number in (*self._files.items(), (EPISODES, 0)):
            row |= {f"{key}/{name}": value for name, value in _numbered(number).items()}
        if self._data_bytes >= DATA_MEGABYTES << 20:
            self._end_file("data")
            self._data_bytes = 0
        for key in (f"videos/{camera}" for camera in self._cameras):
            video = self._open[key]
            row[f"{key}/from_timestamp"] = (video.frames - length) / fps
            row[f"{key}/to_timestamp"] = video.frames / fps
            if video.bytes >= VIDEO_MEGABYTES << 20 or video.frames >= VIDEO_SECONDS * fps:
                self._end_file(key)
        for name, values in self._statistics(self._in_episode, length).items():
            row |= {f"stats/{name}/{key}": value for key, value in values.items()}
        self._episode_rows.append(row)
        if len(self._episode_rows) == _EPISODES_A_GROUP:
            self._write_episode_rows()
        self._episodes, self._episode_start = self._episodes + 1, self._steps
        self._in_episode, self._episode_tasks = self._distributions(), {}

    def _write_episode_rows(self) -> None:
        if self._episode_rows:
            name = f"{EPISODES}/{fill(_FILE, _numbered(0))}.parquet"
            self._write(EPISODES, name, self._arrow.Table.from_pylist(self._episode_rows))
            self._episode_rows = []

    def _statistics(self, distributions: dict[str, Distribution], count: int) -> dict[str, dict[str, Any]]:
        statistics = {}
        for name, found in distributions.items():
            low, high = found.range
            values = {"min": low, "max": high, "mean": found.mean, "std": found.std}
            percents = (1, 10, 50, 90, 99)
            quantiles = found.quantiles(*(percent / 100 for percent in percents))
            values |= {f"q{percent:02d}": value for percent, value in zip(percents, quantiles, strict=True)}
            shaped = self._features[name].statistics(values, count)
            statistics[name] = {key: value.tolist() for key, value in shaped.items()}
        return statistics

    def finish(self) -> None:
        self._write_episode_rows()
        settings = self._settings
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        table = self._arrow.table(tasks, metadata={"pandas": json.dumps(_TASKS_AS_INDEX)})
        self._parquet.write_table(table, self._new_file(TASKS))
        features = {name: feature.description() for name, feature in self._features.items()}
        for camera in self._cameras:
            sizes = zip(("height", "width", "channels"), self._features[camera].shape, strict=True)
            encoding = {**dict(sizes), "codec": "h264", "pix_fmt": "yuv420p", "fps": settings.fps}
            features[camera]["info"] |= {f"video.{key}": value for key, value in encoding.items()}
            features[camera]["info"]["has_audio"] = False
        info = {
            "codebase_version": "v3.0",
            "robot_type": settings.metadata.get("robot_type"),
            "fps": settings.fps,
            "total_episodes": self._episodes,
            "total_frames": self._steps,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_A_CHUNK,
            "data_files_size_in_mb": DATA_MEGABYTES,
            "video_files_size_in_mb": VIDEO_MEGABYTES,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._cameras else None,
            "features": features,
        }
        documents = {INFO: info, STATS: self._statistics(self._overall, self._steps)}
        rewritten = (FEATURES_KEY, STATS_KEY, "fps", "robot_type")
        rest = {key: value for key, value in settings.metadata.items() if key not in rewritten}
        if rest or settings.labels:
            documents[ANNOTATIONS] = annotations.to_json(rest, settings.labels)
        for name, document in documents.items():
            self._new_file(name).write_text(json.dumps(document, indent=4), encoding="utf-8")
