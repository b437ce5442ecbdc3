"""Episodes' labels, in files of JSON lines that any writer appends to and readers read without a lock.

A file serves 256 consecutive episodes of one log, so no call reads more than that, and eviction deletes
whole files. Its first line says how many of its bytes are known to be durable. Each other line has all the
labels of one episode, which replace those of earlier lines, and the CRC-32 of the file from the second line
up to there. Past the durable bytes, the first line that fails its check is where a crash cut the file off.
"""

import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import DamagedError
from diskreplay.system import files, locks

from .format import documents
from .format.arrays import METADATA
from .format.json_values import as_json
from .format.manifest import CONTROL_SPEC
from .format.ownership import LABEL_FILE, LABELS
from .format.records import LAST_SHIFT, SERIAL_BITS, SERIAL_MASK
from .log.view import Log

MAX_LABEL_BYTES = 1 << 16  # for all the labels of one episode
FILE_SHIFT = 8
_MOST_LINES = 2 << FILE_SHIFT  # a file with this many is written anew, without the replaced ones
_HEADER, _ENDING = b'{"durable":%20d}\n', b',"crc":"%08x"}\n'
_HEADER_BYTES, _ENDING_BYTES = len(_HEADER % 0), len(_ENDING % 0)

Labels = dict[str, Any]


def _valid_end(content: bytes) -> int:
    """Where the last line that passes its check ends."""
    if content.endswith(_ENDING % zlib.crc32(content[_HEADER_BYTES:-_ENDING_BYTES])):
        return len(content)
    end, crc = _HEADER_BYTES, 0
    while (stop := content.find(b"\n", end) + 1) > end + _ENDING_BYTES:
        if not content.endswith(_ENDING % zlib.crc32(content[end : stop - _ENDING_BYTES], crc), end, stop):
            break
        end, crc = stop, zlib.crc32(content[end:stop], crc)
    return end


def _read(path: Path) -> bytes:
    """The valid part of a file, which need not exist."""
    for _ in range(3):  # a writer can flush more lines, or evict the file, while it is being read
        with suppress(DamagedError):
            return _read_once(path)
    return _read_once(path)


def _read_once(path: Path) -> bytes:
    content = documents.read_document(path) if os.path.lexists(path) else b""
    end, header = _valid_end(content), content[:_HEADER_BYTES]
    if len(header) < _HEADER_BYTES or not header.strip(b"\0"):  # a crash came before its first flush
        return _HEADER % 0
    with documents.parsing(path):
        durable = documents.whole(json.loads(header)["durable"])
    if end < durable or header != _HEADER % durable:
        raise DamagedError(path, f"the checksum of its line at byte {end} does not match")
    return content[:end]


def _decode(lines: bytes, path: Path) -> dict[int, Labels]:
    with documents.parsing(path):
        entries = json.loads(b"[%b]" % lines.rstrip(b"\n").replace(b"\n", b","))
        return {documents.whole(entry["episode"], 0, 1 << 63): {**entry["labels"]} for entry in entries}


def _labels_in(content: bytes, episode: int, path: Path) -> Labels:
    start = content.rfind(b'\n{"episode":%d,' % episode) + 1
    line = content[start : content.find(b"\n", start) + 1] if start else b""
    return _decode(line, path).get(episode, {})


def _lines(before: bytes, labelled: dict[int, Labels]) -> bytes:
    """The lines to write after the content `before`."""
    lines, crc = [], zlib.crc32(before[_HEADER_BYTES:])
    for episode, labels in labelled.items():
        line = b'{"episode":%d,"labels":%b' % (episode, json.dumps(labels).encode())
        lines.append(line + _ENDING % zlib.crc32(line, crc))
        crc = zlib.crc32(lines[-1], crc)
    return b"".join(lines)


def read_file(path: Path) -> dict[int, Labels]:
    """The labels in a file, by episode id. Raises DamagedError unless all that was durable is whole."""
    return _decode(_read(path)[_HEADER_BYTES:], path)


def salvage(path: Path) -> dict[int, Labels]:
    """What can still be read of a damaged file: its lines up to the first that is wrong."""
    try:
        content = documents.read_document(path)
        return _decode(content[_HEADER_BYTES : _valid_end(content)], path)
    except DamagedError:
        return {}


def encode_file(labelled: dict[int, Labels]) -> bytes:
    """A file with these labels, for a caller that makes it durable before it counts."""
    lines = _lines(b"", labelled)
    return _HEADER % (_HEADER_BYTES + len(lines)) + lines


def label_files(data: Path, log: int) -> dict[int, Path]:
    """A log's files in a data folder, by their numbers in order."""
    folder = files.subfolder(data, f"{LABELS}/log-{log}")
    names = filter(LABEL_FILE.fullmatch, os.listdir(folder) if folder.exists() else ())
    return {number: folder / f"{number}.jsonl" for number in sorted(int(name[:-6]) for name in names)}


def path_of(data: Path, key: int) -> Path:
    """The file of an episode. Its key is its log's index above its number."""
    folder = files.subfolder(data, f"{LABELS}/log-{key >> SERIAL_BITS}")
    return folder / f"{(key & SERIAL_MASK) >> FILE_SHIFT}.jsonl"


def create_folder(data: Path, log: int) -> None:
    """The files lie inside an array's folder, where Zarr does not look for members."""
    CONTROL_SPEC.describe(files.subfolder(data, LABELS))
    files.subfolder(data, f"{LABELS}/log-{log}").mkdir(exist_ok=True)


def copy(data: Path, target: Path, log: int) -> None:
    """Copy a log's labels to another data folder, which the caller syncs. Writers need not pause."""
    for path in label_files(data, log).values():
        create_folder(target, log)
        try:
            content = _read(path)
            content = _HEADER % len(content) + content[_HEADER_BYTES:]
        except DamagedError:
            if not os.path.lexists(path):
                continue  # its episodes have been evicted since the listing
            content = documents.read_document(path)  # the copy is as damaged as the original, and says so
        files.write_new(target / path.relative_to(data), content)


def read(data: Path, key: int, episode: int) -> Labels:
    path = path_of(data, key)
    return _labels_in(_read(path), episode, path)


def exist(data: Path) -> bool:
    """Whether any episode has ever been labelled."""
    return os.path.lexists(data / LABELS)


def read_around(data: Path, keys: np.ndarray) -> dict[int, Labels]:
    """The labels, by episode id, in the files of these episodes."""
    found: dict[int, Labels] = {}
    if exist(data):
        for number in np.unique(keys >> FILE_SHIFT).tolist():
            found |= read_file(path_of(data, number << FILE_SHIFT))
    return found


def evicted_files(log: Log) -> Iterator[Path]:
    """The files whose episodes all lie below the log's floor."""
    record = log.record
    for number, path in label_files(log.folder.parent, log.index).items():
        start, stop = max(number << FILE_SHIFT, record.episode_floor), (number + 1) << FILE_SHIFT
        if stop > record.episodes:
            return
        if start < stop:  # one endless episode keeps the floor of episodes down, but only its own file
            first_rows, states = log.columns["episodes"].read(start, stop).T
            if first_rows[0] >= record.floor:
                return
            if (states >> LAST_SHIFT).max() >= record.floor:
                continue
        yield path


class LabelWriter:
    """One handle's writing of labels. `write` needs the buffer's lock, and `sync` needs none."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self.unsynced: set[Path] = set()
        self._looked_at = (-1, -1)

    def evicted(self, log: Log) -> list[Path]:
        """The log's `evicted_files`, but only whenever another file's worth of episodes has come or gone."""
        ends = (log.record.episode_floor >> FILE_SHIFT, log.record.episodes >> FILE_SHIFT)
        if ends == self._looked_at:
            return []
        self._looked_at = ends
        return list(evicted_files(log))

    def write(self, episodes: Iterable[tuple[int, int]], labels: Labels) -> None:
        """Add labels to the episodes with these keys and ids."""
        by_file = defaultdict(list)
        for key, episode in episodes:
            by_file[key >> FILE_SHIFT].append(episode)
        for log in {number >> (SERIAL_BITS - FILE_SHIFT) for number in by_file}:
            if not files.subfolder(self._data, f"{LABELS}/log-{log}").exists():
                self._create_folder(log)
        with locks.FileLock(files.subfolder(self._data, LABELS) / "lock"):
            changes = {}
            for number, ids in by_file.items():  # all are checked before any is written
                content = _read(path := path_of(self._data, number << FILE_SHIFT))
                earlier = {episode: _labels_in(content, episode, path) for episode in ids}
                changes[path] = {
                    episode: as_json("labels", old | labels, MAX_LABEL_BYTES) if old else labels
                    for episode, old in earlier.items()
                }
            for path, labelled in changes.items():
                self.unsynced.add(path)
                self._append(path, labelled)

    def _create_folder(self, log: int) -> None:
        files.subfolder(self._data, LABELS).mkdir(exist_ok=True)
        with locks.FileLock(self._data / LABELS / "lock"):
            CONTROL_SPEC.describe(self._data / LABELS)
            files.sync_file(self._data / LABELS / METADATA)  # first, since a log's folder stands for all this
            for folder in (self._data / LABELS, self._data):
                files.sync_folder(folder)
            create_folder(self._data, log)

    def _append(self, path: Path, labelled: dict[int, Labels]) -> None:
        content = _read(path)
        if content.count(b"\n") + len(labelled) > _MOST_LINES:
            whole = encode_file(_decode(content[_HEADER_BYTES:], path) | labelled)
            files.replace_durably(path, whole, path.with_name(files.DRAFT))
            return
        if os.path.lexists(path):
            files.unshare(path)
        with files.opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
            start = len(content) if len(content) > _HEADER_BYTES else 0
            if os.fstat(descriptor).st_size > start:
                os.ftruncate(descriptor, start)
            try:
                files.write_at(descriptor, content[start:] + _lines(content, labelled), start)
            except OSError:
                os.ftruncate(descriptor, start)  # on a full disk, some of the lines may have fitted
                raise

    def adopt(self, logs: int) -> None:
        """After a crash: take on the files that the last writer may have left unsynced."""
        self.unsynced.update(path for log in range(logs) for path in label_files(self._data, log).values())

    def sync(self) -> None:
        """Make the labels written so far durable, and say so in their files."""
        paths = set(self.unsynced)
        if not paths:
            return
        self.unsynced -= paths
        try:
            lock = locks.FileLock(files.subfolder(self._data, LABELS) / "lock")
            with lock:
                for folder in (*{path.parent for path in paths}, self._data / LABELS):
                    files.sync_folder(folder)
            for path in paths:
                with lock:  # for one file at a time, or a `label` would wait for thousands of syncs
                    _sync(path)
        except BaseException:
            self.unsynced |= paths
            raise


def _sync(path: Path) -> None:
    try:
        content = _read(path)
        header = _HEADER % len(content)
        if len(content) > _HEADER_BYTES and not content.startswith(header):
            files.unshare(path)
            with files.opened(path, os.O_RDWR) as descriptor:
                files.sync(descriptor)
                files.write_at(descriptor, header)
    except DamagedError:
        pass  # it was evicted just now, or reading it says what is wrong; the steps are flushed regardless
