"""One module for each library. Its `setups(case, folder)` returns the ways in which it can run a case.

Where a library offers several, each is timed and the fastest counts. An empty dict means that it
lacks the feature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

OURS = "diskreplay"
# The name in options, and the distribution that it stands for.
PEERS = {
    "cpprb": "cpprb",
    "sb3": "stable-baselines3",
    "tianshou": "tianshou",
    "torchrl": "torchrl",
    "flashbax": "flashbax",
}


def nothing() -> None:
    pass


@dataclass(frozen=True)
class Setup:
    """A filled buffer, ready to be timed."""

    add: Callable[[], Any] = nothing
    sample: Callable[[], Any] = nothing
    begin: Callable[[], Any] = nothing  # not timed, at a turn's start
    wait: Callable[[], Any] = nothing  # timed, at a turn's end: work that calls have only queued
    settle: Callable[[], Any] = nothing  # not timed: leaves the machine quiet for the next contestant
    close: Callable[[], Any] = nothing
