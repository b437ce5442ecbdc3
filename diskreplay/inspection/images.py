"""Find the images in a buffer, and turn stored arrays of any common layout into frames."""

from dataclasses import dataclass

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.calls.numbering import Numbering
from diskreplay.errors import InvalidInputError
from diskreplay.nested import KeyPath, flatten, label, select_leaves
from diskreplay.statistics.fields import picture_start

LARGEST_LABEL = 16  # bytes that stay this low are labels of a grid world, and would look black
ROWS_PER_READ = 32


@dataclass(frozen=True)
class ImageField:
    """A field, and one letter for each of its axes: height, width, colour or stack."""

    path: KeyPath
    axes: str

    @property
    def name(self) -> str:
        return label(self.path)


def find_images(buffer: ReplayBuffer) -> list[ImageField]:
    """The fields shaped like images, observations first. `next_obs` only repeats `obs`, and is left out."""
    leaves = sorted(flatten(buffer.fields).items(), key=lambda leaf: leaf[0][0] != "obs")
    return [
        ImageField(path, axes)
        for path, field in leaves
        if path[0] != "next_obs" and (axes := _guess_axes(field.shape, _stack_length(buffer, path)))
    ]


def choose_image(buffer: ReplayBuffer, name: str | None, axes: str | None) -> ImageField:
    """The image field that the user means. Either the name or the axes may be left to a guess."""
    leaves = select_leaves(buffer.fields, name)
    if name is None or len(leaves) > 1:
        found = [image.path for image in find_images(buffer) if image.path in leaves]
        if not found:
            shapes = ", ".join(f"{label(path)} {field.shape}" for path, field in leaves.items())
            raise InvalidInputError(f"no field is shaped like an image ({shapes}): pass --field and --axes")
        leaves = {found[0]: leaves[found[0]]}
    [(path, field)] = leaves.items()
    described = f"{label(path)} has shape {field.shape}"
    if field.is_varying:
        raise InvalidInputError(f"{described}, whose length varies: expected one image a step")
    axes = axes.lower() if axes else _guess_axes(field.shape, _stack_length(buffer, path))
    if axes is None:
        raise InvalidInputError(f"{described}, which is not clearly an image: pass --axes, such as hwc")
    if len(axes) != len(field.shape) or sorted(axes.replace("s", "")) not in (["h", "w"], ["c", "h", "w"]):
        raise InvalidInputError(
            f"{described}, so axes {axes!r} do not fit: give one letter for each axis, "
            "with one h (height), one w (width), at most one c (colour) and s for stacks"
        )
    return ImageField(path, axes)


def read_frames(buffer: ReplayBuffer, image: ImageField, ids: Numbering, limit: int) -> np.ndarray:
    """Up to `limit` evenly spaced frames of the steps `ids`, as (n, height, width, 1 or 3) bytes.

    An observation's frames end with the one that the last step led to, where that is known.
    """
    last_step = buffer.get(ids[[-1]], fields=buffer.fields.keys() & {"next_obs", "has_next"})
    final = flatten(last_step).get(("next_obs", *image.path[1:]))
    has_final = image.path[0] == "obs" and final is not None and bool(np.all(last_step.get("has_next", True)))
    places = evenly_spaced(len(ids) + has_final, limit)
    chosen = ids[places[places < len(ids)]]
    parts = []
    for start in range(0, len(chosen), ROWS_PER_READ):
        rows = buffer.get(chosen[start : start + ROWS_PER_READ], fields=[image.name])
        parts.append(_newest_frame(flatten(rows)[image.path], image.axes))
    if final is not None and places[-1] == len(ids):
        parts.append(_newest_frame(final, image.axes))
    return _as_bytes(_visible_channels(np.concatenate(parts)))


def evenly_spaced(count: int, limit: int) -> np.ndarray:
    """At most `limit` of the numbers below `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64)


def _stack_length(buffer: ReplayBuffer, path: KeyPath) -> int | None:
    """How many frames this field stacks, if it is one of the buffer's frame stacks."""
    if buffer.frame_stack is None or path[0] not in ("obs", "next_obs"):
        return None
    parts = flatten({"obs": buffer.fields["obs"]})
    shapes = {label(key[1:]): part.shape for key, part in parts.items() if not part.is_varying}
    stacks = buffer.frame_stack.find_axes(shapes)
    return buffer.frame_stack.length if label(path[1:]) in stacks else None


def _guess_axes(shape: tuple[int, ...], stack_length: int | None) -> str | None:
    """The largest two neighbouring axes are the picture; the others are colour or stacks."""
    start = None if None in shape else picture_start(shape)
    if start is None:
        return None
    others = [axis for axis in range(len(shape)) if axis not in (start, start + 1)]
    letters = ["s"] * len(shape)
    letters[start : start + 2] = "hw"
    if len(others) == 2:
        colour = [axis for axis in others if shape[axis] in (1, 3)][-1:]
    else:  # channels first are rarely RGBA; channels last are told from a stack by their values
        colour = [axis for axis in others if shape[axis] != stack_length and (axis or shape[axis] % 3 == 0)]
    for axis in colour:
        letters[axis] = "c"
    return "".join(letters)


def _newest_frame(rows: np.ndarray, axes: str) -> np.ndarray:
    """Rows of a field as (n, height, width, channels), keeping the last frame of each stack."""
    rows = rows[(slice(None), *(-1 if letter == "s" else slice(None) for letter in axes))]
    axes = axes.replace("s", "")
    if "c" not in axes:
        rows, axes = rows[..., None], axes + "c"
    return rows.transpose(0, *(1 + axes.index(letter) for letter in "hwc")).copy()


def _visible_channels(frames: np.ndarray) -> np.ndarray:
    channels = frames.shape[-1]
    if channels % 3 == 0:  # RGB, or RGB frames side by side with the newest last
        return frames[..., -3:]
    if channels == 4 and frames[..., 3].min() == frames[..., 3].max():  # RGBA
        return frames[..., :3]
    if frames.dtype == bool:  # one plane for each kind of object, as in MinAtar
        return (frames * np.arange(1, channels + 1)).max(axis=-1, keepdims=True)
    return frames[..., -1:]


def _as_bytes(frames: np.ndarray) -> np.ndarray:
    """Pixels as they are, floats in [0, 1] as shares of white, anything else stretched to be visible."""
    if frames.dtype == np.uint8 and frames.max() > LARGEST_LABEL:
        return frames
    values = frames.real.astype(np.float32)
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    if low >= 0 and high <= 1:
        low, high = np.float32(0), np.float32(1)
    values[~finite] = low
    return ((values - low) * (255 / (high - low or 1))).round().astype(np.uint8)
