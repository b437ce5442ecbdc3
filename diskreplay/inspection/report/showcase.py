"""A few episodes in detail: filmstrips of their images, and plots of their numbers."""

import base64
import io
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.calls.numbering import Numbering
from diskreplay.errors import NotFoundError
from diskreplay.inspection.episodes import episode_records
from diskreplay.inspection.gif import as_picture
from diskreplay.inspection.images import ImageField, evenly_spaced, find_images, read_frames
from diskreplay.nested import KeyPath, flatten, label, leaf_at
from diskreplay.statistics.distribution import as_real

from .charts import Line, line_chart

STRIP_FRAMES = 10
STRIP_FIELDS = 4
THUMBNAIL_SIDE = 224
TRACE_STEPS = 200
TRACE_LINES = 8
_STEPS_PER_READ = 1 << 16


def showcase(buffer: ReplayBuffer, notable: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """The records of a summary's notable episodes, each once, with a title, strips and traces."""
    titles = defaultdict(list)
    for title, rows in notable.items():
        titles[rows["index"].item()].append(title)
    images = find_images(buffer)
    plotted = [
        path
        for path, field in flatten(buffer.fields).items()
        if not (field.is_text or field.is_varying or any(path == image.path for image in images))
    ]
    shown = []
    for names in titles.values():
        [episode] = episode_records(notable[names[0]], buffer.writers)
        with suppress(NotFoundError):  # a live writer has evicted it since the pass
            ids = Numbering(buffer, notable[names[0]])
            strips = [_filmstrip(buffer, image, ids) for image in images[:STRIP_FIELDS]]
            traces = {
                name: _trace(
                    buffer, [path for path in plotted if path[0] == name], ids, episode["first_step"]
                )
                for name in ("obs", "action", "reward")
            }
            title = ", ".join(names).replace("latest, latest", "latest").capitalize()
            shown.append(episode | {"title": title, "strips": strips, "traces": traces})
    return shown


def _filmstrip(buffer: ReplayBuffer, image: ImageField, ids: Numbering) -> dict[str, Any]:
    frames = []
    for frame in read_frames(buffer, image, ids, STRIP_FRAMES):
        picture, png = as_picture(frame), io.BytesIO()
        picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        picture.save(png, "PNG")
        frames.append(base64.b64encode(png.getvalue()).decode())
    return {"name": image.name, "frames": frames, "is_tiny": max(picture.size) < 64}


def _trace(
    buffer: ReplayBuffer, paths: list[KeyPath], ids: Numbering, first_step: int
) -> dict[str, Any] | None:
    """The first few numbers of these leaves, step by step. A long episode is thinned."""
    if not paths:
        return None
    # Every reward is read, since thinning evenly would miss the sparse ones.
    count = len(ids) if paths[0][0] == "reward" else min(len(ids), 2 * TRACE_STEPS)
    lines = defaultdict(list)
    for start in range(0, count, _STEPS_PER_READ):
        steps = np.arange(start, min(start + _STEPS_PER_READ, count))
        steps = steps if count == len(ids) else evenly_spaced(len(ids), count)
        rows = buffer.get(ids[steps], fields=list(map(label, paths[:TRACE_LINES])))
        columns = {label(path): as_real(leaf_at(rows, path)) for path in paths[:TRACE_LINES]}
        numbers = (
            (f"{name}[{index}]" if column.ndim > 1 else name, values)
            for name, column in columns.items()
            for index, values in enumerate(column.reshape(len(steps), -1).T)
        )
        for name, values in islice(numbers, TRACE_LINES):
            lines[name].append(_extremes(first_step + steps, values, -(-TRACE_STEPS * len(steps) // count)))
    is_discrete = paths[0][0] == "action" and all(column.dtype.kind in "iu" for column in columns.values())
    return line_chart({name: np.hstack(parts) for name, parts in lines.items()}, dots=is_discrete)


def _extremes(steps: np.ndarray, values: np.ndarray, stretches: int) -> Line:
    """The line through the ends, the lowest and the highest point of each of so many stretches."""
    kept = {0, len(steps) - 1}
    for stretch in np.array_split(np.arange(len(steps)), min(stretches, len(steps))):
        low, high = stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]
        kept |= {stretch[0], low, high, stretch[-1]}
    return np.array([steps[sorted(kept)], values[sorted(kept)]], float)
