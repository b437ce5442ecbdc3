"""Calling shards that may be dead: those that answer now, or each until it is back."""

import logging
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from diskreplay.errors import DiskReplayError, ShardUnavailableError

from .shard import shard_folder

_log = logging.getLogger("diskreplay")

# For each shard to call, the arguments.
Requests = Mapping[int, tuple[Any, ...]]


class Calls:
    def __init__(self, root: Path, actors: list[Any], timeout: float | None, patience: float) -> None:
        self.root, self.actors, self.timeout, self.patience = root, actors, timeout, patience
        self.missing: set[int] = set()
        self._overdue: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, (self.root, self.actors, self.timeout, self.patience)

    def to_all(self, *arguments: Any) -> Requests:
        return dict.fromkeys(range(len(self.actors)), arguments)

    def insist(self, method: str, requests: Requests, *, at_least: float = 0) -> dict[int, Any]:
        """Every shard's answer. Ray sends a call again for as long as its shard keeps dying."""
        calls = {index: getattr(self.actors[index], method).remote(*args) for index, args in requests.items()}
        answers, timeout = {}, self.timeout and max(self.timeout, at_least)
        for index, call in calls.items():
            folder = shard_folder(self.root, index)
            try:
                answers[index] = _answer(call, timeout)
            except GetTimeoutError:
                raise ShardUnavailableError(
                    f"waited {timeout:g} s for {folder}, whose shard or node is down; "
                    f"if it comes back, it still carries out this {method}, once"
                ) from None
            except RayActorError as error:
                raise ShardUnavailableError(f"{folder} was closed, or cannot restart: {error}") from None
        return answers

    def ask(self, method: str, requests: Requests) -> dict[int, Any]:
        """The answers of the shards that are up. One that hangs is waited for once, then passed over."""
        with self._lock:
            self._overdue = {index: call for index, call in self._overdue.items() if not _is_done(call)}
            calls = {
                getattr(self.actors[index], method).options(max_task_retries=0).remote(*arguments): index
                for index, arguments in requests.items()
                if index not in self._overdue
            }
            done, late = ray.wait(list(calls), num_returns=len(calls), timeout=self.patience)
            self._overdue.update({calls[call]: call for call in late})
            answers = {}
            for call in done:
                try:
                    answers[calls[call]] = _answer(call, None)
                except (
                    RayActorError,
                    OutOfMemoryError,
                    ObjectLostError,
                ):  # the ways that Ray reports a death
                    continue
            for index in sorted(requests.keys() - answers.keys() - self.missing):
                _log.warning("%s does not answer; going on without it", shard_folder(self.root, index))
            self.missing = (self.missing | requests.keys()) - answers.keys()
            return answers


def _is_done(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])


def _answer(call: Any, timeout: float | None) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except RayTaskError as error:
        if isinstance(error.cause, DiskReplayError):
            raise error.cause from None
        raise
