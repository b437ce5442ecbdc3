"""One copy of a sharded buffer as a writer: the shard that it adds to, and the order of its calls."""

import threading
import uuid
from typing import Any

from diskreplay.errors import DiskReplayError, ShardUnavailableError
from diskreplay.nested import Batch, map_leaves
from diskreplay.storage.encodings.inputs import on_cpu

from .calls import Calls, StillWaitingError


class Writer:
    """Adds to one shard. Without `shard`, the first write takes the one whose turn it is.

    Ray does not order the calls that it sends again, so a later one could overtake one that timed out.
    Each call therefore waits until the one before it is answered.
    """

    def __init__(self, calls: Calls, shard: int | None) -> None:
        self._calls, self._name, self._writes = calls, uuid.uuid4().hex, 0
        self._shard: Any = shard
        self._unanswered: Any = None
        self._lock = threading.RLock()

    def write(self, method: str, env: int | list[int], arguments: Batch) -> None:
        """Call `add`, `add_batch` or `extend` on the shard's buffer."""
        with self._lock:
            if self._shard is None:
                turns = self._calls.ask_all("next_turn")
                self._shard = sorted(turns)[turns[min(turns)] % len(turns)]
            self._writes += 1
            self._call("write", self._writes, method, env, map_leaves(on_cpu, arguments))

    def end_episodes(self, env: int | None) -> None:
        """End the open episode of one of this writer's environments, or of all."""
        with self._lock:
            if self._writes:
                self._call("end_episodes", env)

    def _call(self, method: str, *arguments: Any) -> None:
        self.finish_earlier_call()
        self._unanswered = self._calls.send(self._shard, method, (self._name, *arguments))
        self._await_answer("if it comes back while this process runs, it still carries out this call, once")

    def finish_earlier_call(self) -> None:
        """Wait for a call that timed out, if there is one."""
        try:
            with self._lock:
                self._await_answer("an earlier call still waits for it, so this one was not carried out")
        except StillWaitingError:
            raise
        except DiskReplayError as error:
            message = f"neither this call nor the earlier one that timed out was carried out: {error}"
            raise ShardUnavailableError(message) from error

    def _await_answer(self, if_late: str) -> None:
        call, self._unanswered = self._unanswered, None
        try:
            if call is not None:
                self._calls.await_answer(self._shard, call, if_late)
        except StillWaitingError, KeyboardInterrupt:
            self._unanswered = call
            raise
