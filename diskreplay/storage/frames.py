"""Taking frame stacks apart and putting them together, whichever axis they are stacked on."""

from .native import compare, copy, helper, int32s, octets, subroutine, words
from .records import Address, LeafRecord


@helper
def differ(left: Address, right: Address, size: int) -> bool:
    if not 16 <= size <= 128:
        return compare(left, right, size) != 0
    difference, offset = 0, 0
    while offset < size:  # short rows are compared in less time than a call takes
        start = min(offset, size - 16)
        difference |= (words(left + start)[0] ^ words(right + start)[0]) | (
            words(left + start)[1] ^ words(right + start)[1]
        )
        offset += 16
    return difference != 0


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
def frame_in(leaf: LeafRecord, stack: Address, index: int, scratch: Address) -> Address:
    """The address of one frame of a stack, which is copied to `scratch` unless it is contiguous."""
    if leaf.outer == 1:
        return stack + index * leaf.frame_bytes
    if leaf.depth == 4 and leaf.inner == 1:  # Atari's layout: a pixel's history is one word
        pixels, frame = int32s(stack), octets(scratch)
        for pixel in range(leaf.outer):
            frame[pixel] = pixels[pixel] >> (8 * index)
    else:
        inner = leaf.inner
        copy_strided(scratch, inner, stack + index * inner, inner * leaf.depth, inner, leaf.outer)
    return scratch


@subroutine
def store_frames(leaf: LeafRecord, stack: Address, first: int, target: Address) -> None:
    """Write a stack's frames from `first` on, one after another."""
    for index in range(first, leaf.depth):
        frame = frame_in(leaf, stack, index, target)
        if frame != target:
            copy(target, frame, leaf.frame_bytes)
        target += leaf.frame_bytes


@subroutine
def join_frames(leaf: LeafRecord, frames: Address, stack: Address) -> None:
    sources = words(frames)
    if leaf.outer > 1 and leaf.depth == 4 and leaf.inner == 1:
        a, b, c, d = octets(sources[0]), octets(sources[1]), octets(sources[2]), octets(sources[3])
        pixels = int32s(stack)
        for pixel in range(leaf.outer):
            pixels[pixel] = a[pixel] | b[pixel] << 8 | c[pixel] << 16 | d[pixel] << 24
    elif leaf.outer == 1:
        first = 0
        for index in range(1, leaf.depth + 1):  # adjacent frames go in one copy
            if index == leaf.depth or sources[index] != sources[index - 1] + leaf.frame_bytes:
                copy(stack + first * leaf.frame_bytes, sources[first], (index - first) * leaf.frame_bytes)
                first = index
    else:
        inner = leaf.inner
        for index in range(leaf.depth):
            copy_strided(stack + index * inner, inner * leaf.depth, sources[index], inner, inner, leaf.outer)
