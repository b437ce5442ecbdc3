"""Python's two clocks, for kernels. They agree with those of `time` on every system, and need no GIL."""

from collections.abc import Callable

from numba import types

from diskreplay.jit.compiling import helper
from diskreplay.jit.operations import external, local, words


def _clock(name: str) -> Callable[[], int]:
    read = external(name, types.int32)

    @helper
    def nanoseconds() -> int:
        moment = local()
        read(moment)
        return words(moment)[0]

    return nanoseconds


monotonic_ns, time_ns = _clock("PyTime_MonotonicRaw"), _clock("PyTime_TimeRaw")
