"""What the user has changed on the way in: dtypes, image sizes, codecs and the choice of episodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from diskreplay.arguments import check_whole
from diskreplay.errors import InvalidInputError, NotEnoughDataError
from diskreplay.nested import KeyPath, label
from diskreplay.storage.codecs import Choice, Codec, Jpeg, codec_for

from .. import pictures
from ..columns import Column, Rows, episode_mask
from ..keys import as_obs, meaning, parse, within
from ..transitions import EPISODE_END, discontinuities

_MAX_SIDE = 1 << 14
_MAX_CHOICE = 1 << 24


@dataclass
class Adjustments:
    """`cast` gives a field, or a group of them, its dtype. `size` is the height and width of every image.

    `compress` is the user's choice, or None to store as JPEG what was stored with loss. `stacked` says that
    observations are stacks, whose frames only the buffer can tell apart.
    """

    cast: dict[KeyPath, np.dtype[Any]]
    size: tuple[int, int] | None
    compress: Codec | None
    stacked: bool

    @classmethod
    def checked(cls, cast: Mapping[str, Any], resize: Any, compress: Choice, stacked: bool) -> Adjustments:
        dtypes = {meaning(parse(name)): _number_type(name, dtype) for name, dtype in cast.items()}
        codec = None if compress is None else codec_for(compress)
        if resize is None:
            return cls(dtypes, None, codec, stacked)
        sides = [check_whole("resize", side, 1, _MAX_SIDE) for side in np.ravel(resize).tolist()]
        if len(sides) not in (1, 2):
            raise InvalidInputError(f"resize: got {resize!r}, expected (height, width), or one size for both")
        return cls(dtypes, (sides[0], sides[-1]), codec, stacked)

    def apply(self, columns: dict[KeyPath, Column]) -> dict[KeyPath, Column]:
        columns = dict(columns)
        for group, dtype in sorted(self.cast.items(), key=lambda item: len(item[0])):
            names = [name for name in columns if within(name, group) or within(as_obs(name), group)]
            if not names:
                raise InvalidInputError(
                    f"--cast: there is no field {label(group)!r} among {', '.join(map(label, columns))}"
                )
            columns |= {name: _cast(name, columns[name], dtype) for name in names}
        if self.size:
            images = [name for name, column in columns.items() if pictures.image_axes(column)]
            if not images:
                raise InvalidInputError("--resize: no field is an image")
            columns |= {name: pictures.resized(columns[name], self.size) for name in images}
        return {name: self._encoded(column) for name, column in columns.items()}

    def _encoded(self, column: Column) -> Column:
        """Images that are decoded on every core are encoded there too, and JPEG files are kept."""
        source, codec = column.pictures, self.compress
        if codec is None and source and source.lossy:
            codec = Jpeg()
        is_image = source and column.dtype == np.uint8 and (column.shape[3:] in ((), (1,), (3,)))
        if is_image and isinstance(codec, Jpeg) and not self.stacked:
            return pictures.as_jpeg(column, codec)
        return column


def _number_type(name: str, dtype: Any) -> np.dtype[Any]:
    try:
        if np.dtype(dtype).kind in "biuf":
            return np.dtype(dtype)
    except TypeError, ValueError, SyntaxError:
        pass
    raise InvalidInputError(f"cast: got {dtype!r} for {name}, expected a dtype such as uint8 or float32")


def _cast(name: KeyPath, column: Column, dtype: np.dtype[Any]) -> Column:
    if column.dtype.kind not in "biuf":
        raise InvalidInputError(f"--cast: {label(name)!r} holds no real numbers")

    def convert(block: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            result = block.astype(dtype)
            # The way back misses a sign that wrapped. Comparing as floats misses a large integer's end.
            changed = (result != block) | (result.astype(block.dtype) != block)
        changed &= (result == result) | (block == block)  # NaN stays NaN
        if changed.any():
            raise InvalidInputError(
                f"--cast: {label(name)!r} holds {block[changed][0]}, which {dtype} cannot hold exactly"
            )
        return result

    return column if column.dtype == dtype else column.mapped(convert, column.shape[1:], dtype)


def _numbered(blocks: Iterable[Rows]) -> Iterator[tuple[Rows, np.ndarray]]:
    """Each block, with every cut marked in it, and the number that a buffer would give each row's episode."""
    number = 0
    for rows, following in pairwise(chain(blocks, [{}])):
        ends = rows[EPISODE_END] | discontinuities(rows, following)
        yield rows | {EPISODE_END: ends}, number + np.cumsum(ends) - ends
        number += int(ends.sum())


def only_episodes(
    read: Callable[[], Iterator[Rows]], episodes: slice | Sequence[int], kept: list[int]
) -> Iterator[Rows]:
    """The rows of the chosen episodes, whose numbers are added to `kept`. Reading stops after the last."""
    if isinstance(episodes, slice):
        from_start = (episodes.start or 0) >= 0 and (episodes.step or 1) > 0 and episodes.stop is not None
        count = episodes.stop if from_start else -1
    else:
        count = max(episodes, default=0) + 1 if min(episodes, default=0) >= 0 else -1
    if not 0 <= count <= _MAX_CHOICE:  # only the rows tell how many episodes there are
        count = max((numbers[-1] + 1 for _, numbers in _numbered(read())), default=0)
    chosen, count = np.append(episode_mask(count, episodes), False), 0
    for rows, numbers in _numbered(read()):
        if numbers[0] >= len(chosen) - 1:
            return
        count, keep = int(numbers[-1]) + 1, chosen.take(numbers, mode="clip")
        kept.extend(numbers[keep & rows[EPISODE_END]].tolist())
        if keep.any():
            yield {key: array[keep] for key, array in rows.items()}
    chosen_episodes(count, episodes)  # which refuses an index past the end


def chosen_episodes(count: int, episodes: slice | Sequence[int] | None) -> list[int]:
    chosen = episode_mask(count, episodes)
    if count and not chosen.any():
        raise NotEnoughDataError(f"--episodes chooses none of the dataset's {count:,} episodes")
    return np.flatnonzero(chosen).tolist()
