"""Taking frame stacks apart and putting them together, whichever axis they are stacked on."""

from diskreplay.jit.compiling import helper, subroutine
from diskreplay.jit.operations import compare, copy, int32s, octets, prefetch, words
from diskreplay.storage.format.records import NEXT_KEY, OBS_KEY, LeafRecord
from diskreplay.structs import Address

_LINE = 64
_MAX_FETCHED_BYTES = 1 << 16  # for larger frames, memcpy keeps the memory as busy


@helper
def differ(left: Address, right: Address, size: int) -> bool:
    return left != right and compare(left, right, size) != 0  # obs and next_obs are often views of one array


@subroutine
def copy_strided(
    target: Address, target_stride: int, source: Address, stride: int, size: int, count: int
) -> None:
    # Sizes that the compiler knows become single instructions instead of calls.
    if size == 1:
        for index in range(count):
            copy(target + index * target_stride, source + index * stride, 1)
    elif size == 4:
        for index in range(count):
            copy(target + index * target_stride, source + index * stride, 4)
    else:
        for index in range(count):
            copy(target + index * target_stride, source + index * stride, size)


@subroutine
def store_frames(leaf: LeafRecord, stack: Address, first: int, target: Address) -> None:
    """Write a stack's frames from `first` on, one after another."""
    for index in range(first, leaf.depth):
        frame = target + (index - first) * leaf.frame_bytes
        if leaf.outer > 1 and leaf.depth == 4 and leaf.inner == 1:  # Atari's: a pixel's history is one word
            for pixel in range(leaf.outer):
                octets(frame)[pixel] = int32s(stack)[pixel] >> (8 * index)
        else:
            inner = leaf.inner
            copy_strided(frame, inner, stack + index * inner, inner * leaf.depth, inner, leaf.outer)


@helper
def _copy_fetching(target: Address, source: Address, size: int, ahead: Address, pace: int) -> None:
    """Copy, and for each cache line fetch `pace` bytes from `ahead`, so that the memory never rests."""
    prefetch(ahead)
    copy(target, source, _LINE)
    for offset in range(-target & (_LINE - 1), size - _LINE, _LINE):
        copy(target + offset, source + offset, _LINE)
        ahead += pace
        prefetch(ahead)
    copy(target + size - _LINE, source + size - _LINE, _LINE)
    prefetch(ahead + pace)


@subroutine
def join_frames(leaf: LeafRecord, frames: Address, stack: Address, ahead: Address, only_newest: bool) -> None:
    """`ahead`, unless 0, lists the frames to be joined next. All of them are fetched, or only the newest."""
    sources, depth, size = words(frames), leaf.depth, leaf.frame_bytes
    if leaf.outer > 1 and depth == 4 and leaf.inner == 1:
        a, b, c, d = octets(sources[0]), octets(sources[1]), octets(sources[2]), octets(sources[3])
        pixels = int32s(stack)
        step = 4 * _LINE if ahead else size
        for start in range(0, size, step):
            for pixel in range(start, min(start + step, size)):
                pixels[pixel] = a[pixel] | b[pixel] << 8 | c[pixel] << 16 | d[pixel] << 24
            if ahead:
                for index in range(3 * only_newest, 4):
                    for line in range(4):
                        prefetch(words(ahead)[index] + start + line * _LINE)
        return
    for index in range(depth):
        if leaf.outer > 1:
            inner = leaf.inner
            copy_strided(stack + index * inner, inner * depth, sources[index], inner, inner, leaf.outer)
        elif ahead and _LINE <= size <= _MAX_FETCHED_BYTES:
            newest = words(ahead)[depth - 1] + index * size // depth
            wanted, pace = (newest, _LINE // depth) if only_newest else (words(ahead)[index], _LINE)
            _copy_fetching(stack + index * size, sources[index], size, wanted, pace)
        else:
            copy(stack + index * size, sources[index], size)


@subroutine
def compare_stack(
    leaf: LeafRecord, obs: Address, next_obs: Address, frames: Address, scratch: Address
) -> int:
    """OBS_KEY if `obs` is not these frames (0: any), and NEXT_KEY if `next_obs` is not `obs` moved on."""
    depth, outer, inner, flags = leaf.depth, leaf.outer, leaf.inner, 0
    if outer == 1:
        for index in range(depth):  # both at once, while the frame is in the nearest cache
            frame = obs + index * inner
            if frames and differ(frame, words(frames)[index], inner):
                flags |= OBS_KEY
            if index and differ(frame, next_obs + (index - 1) * inner, inner):
                flags |= NEXT_KEY
        return flags
    if frames:
        join_frames(leaf, frames, scratch, 0, False)
        flags = OBS_KEY * differ(obs, scratch, depth * leaf.frame_bytes)
    changed = 0
    if depth == 4 and inner == 1:
        for pixel in range(outer):
            changed |= ((int32s(obs)[pixel] >> 8) ^ int32s(next_obs)[pixel]) & 0xFFFFFF
    else:
        for start in range(0, depth * leaf.frame_bytes, depth * inner):
            changed |= differ(obs + start + inner, next_obs + start, (depth - 1) * inner)
    return flags | NEXT_KEY * (changed != 0)
