"""An episode's images as an animated GIF."""

from typing import Any

import numpy as np

from diskreplay.arguments import check_whole
from diskreplay.buffer import ReplayBuffer
from diskreplay.calls.numbering import Numbering
from diskreplay.destination import StrPath, staged
from diskreplay.errors import InvalidInputError, NotEnoughDataError, require
from diskreplay.progress import Progress

from .images import choose_image, read_frames

COMFORTABLE_SIDE = 420
LARGEST_SIDE = 4096
FASTEST_FPS = 50  # browsers slow a faster GIF down to 10


def render_episode(
    buffer: ReplayBuffer,
    episode: int,
    destination: StrPath,
    *,
    field: str | None = None,
    axes: str | None = None,
    fps: float = 20,
    scale: int | None = None,
    max_frames: int = 1000,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write `buffer.episodes[episode]` as a GIF, and return what was written.

    `field` defaults to the first image. `axes` names its axes where the guess is wrong: `"chw"`, `"hws"`.
    `scale` enlarges each pixel. An episode longer than `max_frames` is thinned evenly. `progress` is told
    (done, total) frames.

    Raises InvalidInputError if the field is no image or a setting is out of range, NotFoundError for an
    unknown episode or field, NotEnoughDataError for an empty buffer, AlreadyExistsError if `destination`
    exists and `overwrite` is false, and MissingExtraError without the `report` extra.
    """
    if not 0.1 <= fps <= FASTEST_FPS:
        raise InvalidInputError(f"fps is {fps}; a GIF plays from 0.1 to {FASTEST_FPS} frames a second")
    max_frames = check_whole("max_frames", max_frames, 1)
    if not len(buffer):
        raise NotEnoughDataError(f"{buffer.path} is empty")
    image = choose_image(buffer, field, axes)
    with staged(destination, overwrite=overwrite, sources=[buffer.path]) as draft:
        ids = Numbering(buffer, [episode])
        frames = read_frames(buffer, image, ids, max_frames)
        height, width = frames.shape[1:3]
        scale = max(1, COMFORTABLE_SIDE // max(height, width)) if scale is None else scale
        if scale != 1 and not 1 <= scale * max(height, width) <= LARGEST_SIDE:
            raise InvalidInputError(f"scale is {scale}; expected 1 or more, for up to {LARGEST_SIDE} pixels")

        def picture(index: int) -> Any:
            if progress:
                progress(index + 1, len(frames))
            indexed = as_picture(frames[index]).convert("RGB").quantize()  # before enlarging: fewer pixels
            return indexed.resize((width * scale, height * scale))

        pictures = map(picture, range(len(frames)))
        delay = 10 * round(100 / fps)  # a GIF counts hundredths of a second
        next(pictures).save(draft, "GIF", save_all=True, append_images=pictures, duration=delay, loop=0)
    return {
        "path": str(destination),
        "field": image.name,
        "axes": image.axes,
        "steps": len(ids),
        "frames": len(frames),
        "width": width * scale,
        "height": height * scale,
    }


def as_picture(frame: np.ndarray) -> Any:
    """A (height, width, 1 or 3) array of bytes as a Pillow image."""
    return require("PIL.Image", "report").fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)
