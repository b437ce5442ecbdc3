"""Objects that live in other processes, under any Python interpreter.

Each library gets a process of its own, so that none shares threads, an allocator or a version of PyTorch.
"""

import pkgutil
import signal
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parent.parent


class WorkerError(RuntimeError):
    pass


class Worker:
    """Holds `factory(*arguments)` in a new process, and calls its methods.

    A factory that only the other interpreter can import is given as "module:name". With `checkout`, the
    process imports diskreplay from there.
    """

    def __init__(
        self,
        name: str,
        factory: Any,
        *arguments: Any,
        python: Path | None = None,
        checkout: Path | None = None,
    ) -> None:
        self.name = name
        self._connection, theirs = Pipe()
        with theirs:
            command = [
                str(python.absolute() if python else sys.executable),
                "-m",
                __name__,
                str(theirs.fileno()),
                *([str(checkout.resolve())] if checkout else []),
            ]
            self._process = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])
        self._connection.send((factory, arguments))

    def start(self, method: str, *arguments: Any) -> None:
        """Begin a call, whose answer `result` returns."""
        try:
            self._connection.send((method, arguments))
        except ConnectionError:
            raise self._failure() from None

    def result(self) -> Any:
        try:
            return self._connection.recv()
        except EOFError, ConnectionError:
            raise self._failure() from None

    def call(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.result()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _failure(self) -> WorkerError:
        return WorkerError(f"The {self.name} process ended with status {self._process.wait()}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:
            self.kill()
        self._connection.close()
        self._process.wait()


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends its workers
    factory, arguments = connection.recv()
    target = (pkgutil.resolve_name(factory) if isinstance(factory, str) else factory)(*arguments)
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        connection.send(getattr(target, method)(*arguments))


if __name__ == "__main__":
    sys.path[:0] = sys.argv[2:]
    _serve(Connection(int(sys.argv[1])))
