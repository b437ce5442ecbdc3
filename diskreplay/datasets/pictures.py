"""Columns of images. Decoding and resizing them takes most of an import's time, so it runs on every core."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import simplejpeg

from diskreplay.errors import FormatError, require
from diskreplay.storage.codecs import Jpeg
from diskreplay.system.machine import usable_cores

from .columns import BLOCK_BYTES, MAX_STEP_BYTES, Column, Pictures

JPEG_START = b"\xff\xd8\xff"
_MIN_SIDE = 16  # smaller matrices are hardly images
_JOB_VALUES, _MOST_PER_JOB = 1 << 18, 16
_cores = cache(usable_cores)


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `map`, on every core. It takes only a few items ahead."""
    with ThreadPoolExecutor(_cores()) as pool:
        yield from pool.map(function, items, buffersize=2 * _cores())


def _blocks(
    pictures: Pictures, join: Callable[[list[Any]], np.ndarray], rows: int, per_job: int = 1
) -> Iterator[np.ndarray]:
    jobs = batched(pictures.items(), per_job, strict=False)
    rendered = chain.from_iterable(in_parallel(lambda job: list(map(pictures.render, job)), jobs))
    while part := list(islice(rendered, rows)):
        yield join(part)


def picture_column(shape: tuple[int, ...], dtype: Any, pictures: Pictures) -> Column:
    # Handing a small image to a thread costs as much as decoding it. Their sources may be far larger.
    per_job = min(max(_JOB_VALUES // math.prod(shape[1:]), 1), _MOST_PER_JOB)
    blocks = partial(_blocks, pictures, np.stack, per_job=per_job)
    return Column(shape, np.dtype(dtype), blocks, pictures=pictures)


def rows_of(column: Column) -> Iterator[Any]:
    # A row that is an object is an encoded image, of a size that the column does not know.
    rows = 16 if column.dtype.hasobject else max(1, BLOCK_BYTES // max(1, column.row_bytes))
    return chain.from_iterable(column.blocks(rows))


def decode(data: Any, size: Sequence[int] | None = None) -> np.ndarray:
    """A JPEG, PNG or TIFF as (height, width, channels). It must be of `size`, if that is given."""
    # Pillow takes longer to read a small JPEG's header than this to decode it, but forgives more.
    if size is not None and 4 * math.prod(size) <= MAX_STEP_BYTES:
        with suppress(ValueError):
            if (header := simplejpeg.decode_jpeg_header(data))[:2] == tuple(size):
                return simplejpeg.decode_jpeg(data, "GRAY" if header[2] == "Gray" else "RGB")
    image = require("PIL.Image", "lerobot").open(io.BytesIO(data), formats=["JPEG", "PNG", "TIFF"])
    if size is not None and (image.height, image.width) != tuple(size):
        raise FormatError(f"an image is {image.height} by {image.width}, not {size[0]} by {size[1]}")
    if 4 * image.height * image.width > MAX_STEP_BYTES:
        raise FormatError(f"an image is {image.height} by {image.width}, which is over the limit")
    pixels = np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK", "YCbCr") else image)
    return pixels.reshape(image.height, image.width, -1)


def encode_exactly(pixels: np.ndarray) -> bytes:
    """(height, width, channels) as a PNG or, for depths, as a TIFF."""
    pillow, file = require("PIL.Image", "lerobot"), io.BytesIO()
    image = pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(file, "PNG" if pixels.dtype == np.uint8 else "TIFF")
    return file.getvalue()


def decoded(encoded: Column, shape: tuple[int, ...] | None = None, first: Any = None) -> Column:
    """The images whose files a column holds. Without `shape`, all are like `first`."""
    example = np.empty(0, np.uint8) if shape else decode(first)
    row_shape = shape or example.shape
    are_jpeg = shape is not None or bytes(first[:3]) == JPEG_START

    def render(data: Any) -> np.ndarray:
        pixels = decode(data, row_shape[:2])
        if pixels.size != math.prod(row_shape) or pixels.dtype != example.dtype:
            raise FormatError(f"an image is {pixels.dtype} {pixels.shape}, not {example.dtype} {row_shape}")
        return pixels.reshape(row_shape)

    pictures = Pictures(lambda: rows_of(encoded), render, are_jpeg=are_jpeg)
    return picture_column((encoded.rows, *row_shape), example.dtype, pictures)


def rendered_as(column: Column, change: Callable[[np.ndarray], Any], shape: tuple[int, ...]) -> Column:
    """The column with each image changed, into one of this shape."""
    source = column.pictures or Pictures(lambda: rows_of(column), lambda row: row)
    pictures = Pictures(source.items, lambda item: change(source.render(item)), lossy=source.lossy)
    return picture_column((column.rows, *shape), column.dtype, pictures)


def image_axes(column: Column) -> tuple[int, int] | None:
    """The axes of a row that are an image's height and width, or None if it is no image."""
    shape = column.shape[1:]
    if (column.pictures and shape[-1] <= 4) or (
        len(shape) == 2 and column.dtype == np.uint8 and min(shape) >= _MIN_SIDE
    ):
        return 0, 1
    if len(shape) == 3 and column.dtype.kind in "biuf":
        for axes, channels in (((0, 1), shape[2]), ((1, 2), shape[0])):
            fits = channels < _MIN_SIDE if column.dtype == np.uint8 else channels in (1, 3)
            if fits and min(shape[axis] for axis in axes) >= _MIN_SIDE:
                return axes
    return None


def resized(column: Column, size: tuple[int, int]) -> Column:
    """Bytes are filtered. Other dtypes take the nearest pixel, since a mean of depths or classes is false."""
    axes, shape = image_axes(column), list(column.shape[1:])
    assert axes is not None
    if (shape[axes[0]], shape[axes[1]]) == size:
        return column
    pillow = require("PIL.Image", "lerobot")
    rows, columns = (
        ((np.arange(new) + 0.5) * shape[axis] / new).astype(int) for axis, new in zip(axes, size, strict=True)
    )
    shape[axes[0]], shape[axes[1]] = size

    def filtered(pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim == 3 and pixels.shape[2] != 3:
            return np.stack([filtered(pixels[..., channel]) for channel in range(pixels.shape[2])], axis=2)
        return np.asarray(pillow.fromarray(pixels).resize(size[::-1], pillow.Resampling.BILINEAR))

    def resize(image: np.ndarray) -> np.ndarray:
        pixels = np.moveaxis(image, axes, (0, 1))
        pixels = filtered(pixels) if column.dtype == np.uint8 else pixels[np.ix_(rows, columns)]
        return np.moveaxis(pixels, (0, 1), axes)

    return rendered_as(column, resize, tuple(shape))


def as_jpeg(column: Column, codec: Jpeg) -> Column:
    """The column with blocks of JPEG files, which a buffer stores as they are. Those it has are kept."""
    source = column.pictures or Pictures(lambda: rows_of(column), lambda row: row)

    def encode(item: Any) -> bytes:
        pixels = source.render(item)  # also shows now, and not in training, if a file is damaged
        return bytes(item) if source.are_jpeg and bytes(item[:3]) == JPEG_START else codec.encode(pixels)

    blocks = partial(_blocks, Pictures(source.items, encode), lambda files: np.array(files, object))
    return replace(column, blocks=blocks, pictures=None, codec=codec)
