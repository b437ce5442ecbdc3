"""What import, export, merge, filter and pack share."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diskreplay as dr
from diskreplay.destination import StrPath, staged
from diskreplay.errors import InvalidInputError, LockedError
from diskreplay.storage.format import manifest
from diskreplay.storage.format.settings import Manifest
from diskreplay.storage.format.state import read_state
from diskreplay.system import files

type BufferLike = StrPath | dr.ReplayBuffer


@dataclass(frozen=True)
class Transfer:
    """What was written. `notes` says what was left out or changed on the way."""

    path: Path
    format: str
    steps: int
    episodes: int
    notes: list[str] = field(default_factory=list)


def path_of(source: BufferLike) -> Path:
    if isinstance(source, dr.View):
        raise InvalidInputError("got a view, expected a whole buffer: copy its episodes with filter_episodes")
    return Path(source.path if isinstance(source, dr.ReplayBuffer) else source).expanduser()


class WriterAppearedError(LockedError):
    """A writer opened the buffer while it was being read in place."""


def check_unchanged(root: Path, settings: Manifest, serials: Mapping[Path, int]) -> None:
    """`serials` has each log's folder with the serial that its state had, which any new writer raises."""
    now = manifest.read(root)
    if (now.data, now.writers) != (settings.data, settings.writers) or any(
        read_state(folder).serial != serial for folder, serial in serials.items()
    ):
        raise WriterAppearedError(f"{root} was opened for writing while it was being read")


def in_place_or_on_copy[Result](attempt: Callable[..., Result]) -> Result:
    """A copy can take as much space as the buffer, so it is made only once a writer has interfered."""
    with suppress(WriterAppearedError):
        return attempt(copy=False)
    return attempt(copy=True)


def write_from(
    sources: Sequence[Path],
    destination: StrPath,
    write: Callable[..., Transfer],
    *,
    overwrite: bool,
    seed: int | None = None,
) -> Transfer:
    """Call `write` with a staged destination and a buffer for each source, which stays unchanged."""

    def attempt(*, copy: bool) -> Transfer:
        with staged(destination, overwrite=overwrite, sources=sources) as draft, ExitStack() as stack:
            buffers = [stack.enter_context(_snapshot(path, draft.parent, seed, copy)) for path in sources]
            return write(draft, *buffers)

    return in_place_or_on_copy(attempt)


@contextmanager
def _snapshot(path: Path, scratch: Path, seed: int | None, copy: bool) -> Iterator[dr.ReplayBuffer]:
    """The buffer itself or, beside a writer or if `copy`, a fork of it in the folder `scratch`."""
    with files.storage_errors(path):
        settings = manifest.read(path)
        folders = [settings.log_folder(path, index) for index in range(len(settings.writers))]
        serials = {folder: read_state(folder).serial for folder in folders}
    if copy or dr.describe(path)["writer_live"]:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            with dr.ReplayBuffer(path, mode="r") as live:
                live.fork(fork := Path(folder, "snapshot")).close()
            with dr.ReplayBuffer(fork, mode="r", seed=seed) as buffer:
                yield buffer
        return
    try:
        with dr.ReplayBuffer(path, mode="r", seed=seed) as buffer:
            yield buffer
    except Exception:
        check_unchanged(path, settings, serials)  # the writer may be the cause
        raise
    check_unchanged(path, settings, serials)


def new_buffer(
    path: Path, fields: Mapping[str, Any], frame_stack: Any, compress: Any, metadata: Mapping[str, Any]
) -> dr.ReplayBuffer:
    """One to be filled quickly. It flushes often, so that the disk works all along, not only at the end."""
    return dr.ReplayBuffer(
        path,
        mode="x",
        fields=fields,
        frame_stack=frame_stack,
        compress=compress,
        metadata=metadata,
        allow_cuts=True,
        flush_interval=0.02,
    )
