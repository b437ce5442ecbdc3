"""An archive behind an fsspec URL. Passing failures are retried, and no message holds a credential."""

import errno
import ftplib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from threading import Lock
from typing import IO, Any
from urllib.parse import quote, unquote

from diskreplay.errors import InvalidInputError, StorageError, require
from diskreplay.system.files import DRAFT

_ATTEMPTS = 6
_FIRST_PAUSE_SECONDS = 0.25  # and twice as long each time
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, so that aiohttp and paramiko need not be installed.
_PASSING_ERRORS = {"ClientConnectionError", "ClientPayloadError", "SSHException"}
_USER_AND_PASSWORD = re.compile(r"(?<=://)([^/@\s]*|[^/]*:.*)@")
_QUERY = re.compile(r"\?.*")
_SECRET_OPTION = re.compile("pass|secret|token|key|auth|credential|cookie|connection_string", re.IGNORECASE)


def without_credentials(url: str) -> str:
    """A URL that may be shown: without its user, its password and its query, which can hold a token."""
    return _QUERY.sub("", _USER_AND_PASSWORD.sub("", url)) if "://" in url else url


def _secrets(url: str, options: Mapping[str, Any]) -> Iterator[str]:
    for login in _USER_AND_PASSWORD.findall(url):
        password = login.partition(":")[2] or login
        # A library that splits the URL at one of these characters may quote either side.
        yield from (login, password, unquote(password), *re.split("[/?#@]", password))
    for query in _QUERY.findall(url):
        yield from (pair.partition("=")[2] or pair for pair in query[1:].split("&"))
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets("", value)
        elif _SECRET_OPTION.search(str(name)):
            yield str(value)


def _may_pass(error: BaseException) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return (
        getattr(error, "status", None) in _PASSING_STATUSES
        or isinstance(error, ConnectionError | TimeoutError | EOFError | ftplib.error_temp)
        or str(error) == "Socket is closed"  # paramiko's, in a plain OSError
        or bool(kinds & _PASSING_ERRORS and not kinds & {"AuthenticationException", "BadHostKeyException"})
    )


def _raise_if_passing(error: OSError) -> None:
    if _may_pass(error):
        raise error


class Remote:
    """A folder or, under the key "", a file of an fsspec file system."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self.name, self._url, self._options = without_credentials(url), url, dict(options or {})
        self._fsspec, tenacity = require("fsspec", "remote"), require("tenacity", "remote")
        self._retrying = tenacity.retry(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=tenacity.wait_exponential(_FIRST_PAUSE_SECONDS),
            reraise=True,
        )
        self.is_web = url.lower().startswith(("http://", "https://"))
        try:
            self._system, root = self._retrying(self._connect)()
        except (ImportError, ValueError, TypeError) as error:
            raise InvalidInputError(f"cannot open {self.name}: {self._scrubbed(error)}") from None
        except Exception as error:
            raise self._failure(error) from None
        self._root, mark, query = root.partition("?") if self.is_web else (root, "", "")
        self._root, self._query = self._root.rstrip("/"), mark + query
        # Object stores have no folders to make, replace a file in one step, and take calls from many threads.
        # The others, such as SFTP and FTP, have one connection, on which calls must take turns.
        self._has_folders = not self._system.async_impl
        self._turn: AbstractContextManager[Any] = Lock() if self._has_folders else nullcontext()
        self._is_cut_off, self._folders = False, {""}

    def _connect(self) -> tuple[Any, str]:
        options = {"skip_instance_cache": True} if self.is_web else {}
        system, root = self._fsspec.url_to_fs(self._url, **options | self._options)
        if self.is_web:  # its own retries would multiply ours
            system.retries = self._options.get("retries", 0)
        return system, root

    def _scrubbed(self, error: Exception) -> str:
        text = re.sub(r"\S+://\S+", lambda match: without_credentials(match[0]), str(error))
        for secret in sorted(_secrets(self._url, self._options), key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text) if secret else text
        return text

    def _failure(self, error: Exception) -> StorageError:
        """Raise it `from None`: a traceback would print the cause, and any credential in it."""
        code = error.errno if isinstance(error, OSError) else None
        return StorageError(code or errno.EIO, f"{type(error).__name__}: {self._scrubbed(error)}", self.name)

    def _path(self, key: str) -> str:
        # An array's name may be percent-encoded, and a web server decodes once.
        name = quote(key) if self.is_web else key
        return (f"{self._root}/{name}" if key else self._root) + self._query

    def _call[Result](self, action: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            with self._turn:
                if self._is_cut_off:
                    self._system.clear_instance_cache()
                    self._system, self._is_cut_off = self._connect()[0], False
                try:
                    return action()
                except Exception as error:
                    self._is_cut_off = self._has_folders and _may_pass(error)
                    raise

        try:
            return self._retrying(attempt)()
        except Exception as error:  # each backend has errors of its own
            raise self._failure(error) from None

    def read(self, key: str, limit: int) -> bytes | None:
        def action() -> bytes | None:
            try:
                return bytes(self._system.cat_file(self._path(key), start=0, end=limit)[:limit])
            except FileNotFoundError:
                return None

        return self._call(action)

    def with_file[Result](self, use: Callable[[IO[bytes]], Result]) -> Result:
        """Call `use` with the file opened for reading."""

        def action() -> Result:
            with self._system.open(self._path(""), "rb", block_size=1 << 16) as file:
                return use(file)

        return self._call(action)

    def download(self, target: Path) -> None:
        self._call(lambda: self._system.get_file(self._path(""), str(target)))

    def upload(self, source: Path) -> None:
        self._call(lambda: self._publish("", lambda path: self._system.put_file(str(source), path)))

    def write(self, key: str, content: bytes) -> None:
        self._call(lambda: self._publish(key, lambda path: self._system.pipe_file(path, content)))

    def _publish(self, key: str, put: Callable[[str], object]) -> None:
        path = self._path(key)
        if self._has_folders:
            if (folder := path.rpartition("/")[0]) not in self._folders:
                self._system.makedirs(folder, exist_ok=True)
                self._folders.add(folder)
            put(path + DRAFT)
            self._system.mv(path + DRAFT, path)
        else:
            put(path)

    def sizes(self) -> dict[str, int]:
        def action() -> dict[str, Any]:
            self._system.invalidate_cache()
            # By default, a folder whose listing fails passes for an empty one.
            checks = {"on_error": _raise_if_passing} if self._has_folders else {}
            found: dict[str, Any] = self._system.find(self._root, detail=True, **checks)
            return found

        if self.is_web:
            raise InvalidInputError(f"{self.name} can only be read: pack to a folder, and upload that")
        return {
            path[len(self._root) + 1 :]: entry.get("size", 0)
            for path, entry in self._call(action).items()
            if entry.get("type") != "directory" and not path.endswith("/")  # a console's marker of a folder
        }

    def move(self, source: str, key: str) -> None:
        if self._has_folders:
            self._call(lambda: self._system.mv(self._path(source), self._path(key)))
        else:
            self._call(lambda: self._system.cp_file(self._path(source), self._path(key)))
            self.remove(source)

    def remove(self, key: str) -> None:
        self._call(lambda: self._system.rm_file(self._path(key)))
