"""Reading a buffer's small JSON files, which carry a checksum and are not trusted."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from diskreplay.errors import DamagedError
from diskreplay.system import files

MAX_DOCUMENT_BYTES = 64 << 20


def read_document(path: Path) -> bytes:
    with files.opened(path) as descriptor:
        size = os.fstat(descriptor).st_size
        if size > MAX_DOCUMENT_BYTES:
            raise DamagedError(path, f"it has {size} bytes, and the limit is {MAX_DOCUMENT_BYTES}")
        return files.read_at(descriptor, size, 0)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_document(path))
    except DamagedError:
        raise
    except (ValueError, RecursionError) as error:
        raise DamagedError(path, f"it is not valid JSON ({error})") from None


def patiently[Content](read: Callable[[], Content]) -> Content:
    """Read a document that a rename can replace. FUSE hides the old one first, so it is missing a moment."""
    for pause in (0.01, 0.1):
        try:
            return read()
        except DamagedError as error:
            if error.reason != "it is missing":
                raise
        time.sleep(pause)
    return read()


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def seal(content: dict[str, Any]) -> dict[str, Any]:
    return {**content, "checksum": _checksum(content)}


def unseal(sealed: Any, path: Path) -> dict[str, Any]:
    content = dict(sealed) if isinstance(sealed, dict) else {}
    if content.pop("checksum", None) != _checksum(content):
        raise DamagedError(path, "its checksum does not match")
    return content


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame `path` for whatever goes wrong while its content is interpreted."""
    try:
        yield
    except DamagedError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DamagedError(path, f"its content is not valid ({error})") from None


def whole(value: Any, low: int = 0, high: int = 1 << 44) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r:.40} is not a whole number from {low} to {high}")
    return value
