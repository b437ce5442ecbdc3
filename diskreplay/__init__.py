"""A replay buffer for reinforcement learning that lives on disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    AlreadyExistsError,
    ClosedError,
    DamagedError,
    DiskReplayError,
    FormatError,
    InvalidInputError,
    LockedError,
    MissingExtraError,
    NotABufferError,
    NotEnoughDataError,
    NotFoundError,
    RateLimitError,
    ReadOnlyError,
    StorageError,
)

if TYPE_CHECKING:
    from .buffer import ReplayBuffer
    from .limiter import RateLimit
    from .sampling.hindsight import Hindsight
    from .sampling.rows import Rows
    from .sampling.samplers import Prioritized, RewardBackprop, Sampler, Uniform, WindowedRewardBackprop
    from .storage.schema import Field, FrameStack
    from .storage.snapshot import UNDO
    from .storage.summary import describe

# Names are imported when first used: loading numba takes longer than all of `diskreplay info`.
_EXPORTS = {
    ".buffer": ["ReplayBuffer"],
    ".limiter": ["RateLimit"],
    ".sampling.hindsight": ["Hindsight"],
    ".sampling.rows": ["Rows"],
    ".sampling.samplers": ["Prioritized", "RewardBackprop", "Sampler", "Uniform", "WindowedRewardBackprop"],
    ".storage.schema": ["Field", "FrameStack"],
    ".storage.snapshot": ["UNDO"],
    ".storage.summary": ["describe"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'diskreplay' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
