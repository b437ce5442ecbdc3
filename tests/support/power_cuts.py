"""Cut the power to a simulated disk again and again: python tests/power_cuts.py --cuts 1000

Each life of the writer starts from what the last one left. Some end in a kill instead, so that the next
cut meets a recovery from state that was never synced.
"""

import itertools
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import typer
from crash_contents import Content, check_folder, note_ids, serials_by_id
from crash_steps import open_buffer
from crash_workload import Call, Workload, any_sampler
from simulated_disk import Disk
from syncs import syncs_replaced

from diskreplay.storage.writing_store import WritableStore
from diskreplay.system.linux import spares

_LIVES_PER_BUFFER = 25
_SYNCING_CALLS = ["flush", "close", "resize", "checkpoint", "delete_checkpoint", "restore", "set_sampler"]
_SYNCING_CALLS += ["drop", "update", "add_field"]


@contextmanager
def syncs_going_to(on_sync):
    """No real syncs are made, and no background flushes: a run is the same each time."""
    import resource  # Windows lacks it, and can still run the other tests of crashes

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a Disk holds every file open
    with (
        syncs_replaced(on_sync),
        patch.object(spares, "is_open_elsewhere", lambda _: False),  # the Disk's descriptors do not count
        patch.object(WritableStore, "_flush_in_background", lambda _: None),
    ):
        yield


def sync_site():
    """Who asks for the present sync, as in "replace_durably:sync_file"."""
    frame = sys._getframe(2)
    plumbing = ("from_kernel", "call", "on_paths", "sync", "_failures")
    while frame.f_code.co_name in plumbing or frame.f_back.f_code.co_name == "_failures":
        frame = frame.f_back
    return f"{frame.f_back.f_code.co_qualname}:{frame.f_code.co_name}"


class Life:
    """One writer, from its open to a moment at which `end()` copies the disk."""

    def __init__(self, disk, allowed, known_ids, rng, without, end):
        self.disk, self.known_ids, self.rng, self.without, self._end = disk, known_ids, rng, without, end
        self.allowed = list(allowed)  # from the last flush on
        self.calls_left = 0 if rng.random() < 0.15 else rng.integers(1, 14)
        self.running, self.next_disk = "open", None

    def on_sync(self, descriptor):
        if self.next_disk is not None or (site := sync_site()) == self.without:
            return
        is_routine = site.startswith(("sync_tree", "sync_rows"))  # these come by the dozen
        if self.calls_left <= 0 and self.rng.random() < (0.005 if is_routine else 0.1):
            self.next_disk = self._end()
        else:
            self.disk.sync(descriptor)

    def run(self, content, first_serial):
        rng = self.rng
        with (
            syncs_going_to(self.on_sync),
            open_buffer(self.disk.root / "buffer", any_sampler(rng)) as buffer,
        ):
            workload = Workload(buffer, content, rng, first_serial)
            while True:
                seen = {} if buffer.closed else serials_by_id(buffer)
                if self.next_disk is not None:
                    return
                note_ids(self.known_ids, seen)
                self.calls_left -= 1
                if buffer.closed or (self.calls_left < 0 and rng.random() < 0.15):
                    self.running, self.next_disk = "between calls", self._end()
                else:
                    self._make_call(workload)

    def _make_call(self, workload):
        is_last = self.calls_left <= 0 and self.rng.random() < 0.7
        name = str(self.rng.choice(_SYNCING_CALLS)) if is_last else None
        if self.rng.random() < 0.2:
            flush = workload.buffer._handle.batches.store._flush
            call = Call(
                "background flush",
                lambda: flush(sync_states=False, keep_spares=True),
                [workload.content],
                True,
            )
        else:
            call = workload.plan(name)
        self.running = call.name
        self.allowed += call.contents
        if call.name == "delete_checkpoint":  # which is durable at once, without a flush of the rows
            kept = call.contents[-1].checkpoints
            self.allowed += [replace(content, checkpoints=kept) for content in self.allowed]
        call.run()
        workload.content = call.contents[-1]
        if call.flushes and self.next_disk is None:
            # These two make the steps durable, but not the values that `update` has written.
            older = self.allowed if call.name in ("background flush", "drop") else []
            edits = {id(content.edits): content.edits for content in [*older, workload.content]}
            self.allowed = [replace(workload.content, edits=each) for each in edits.values()]
        if self.next_disk is None and self.rng.random() < 0.1:
            self.disk.observe()


def cut_power(folder, cuts, seed, without=None):
    """Returns how many cuts hit each call. `without` names a `sync_site` whose syncs do nothing."""
    rng, hits, disk = np.random.default_rng(seed), Counter(), None
    try:
        for number in itertools.count():
            if hits.total() == cuts:
                return hits
            if number % _LIVES_PER_BUFFER == 0:
                _discard(disk)
                (folder / "new").mkdir()
                disk, content, known_ids = Disk(folder / "new"), Content(), {}
                allowed = [content]
            is_kill, root = rng.random() < 0.3, folder / str(number)
            end = partial(disk.after_kill, root) if is_kill else partial(disk.after_power_cut, root, rng)
            life = Life(disk, allowed, known_ids, rng, without, end)
            life.run(content, number * 10_000)
            _discard(disk)
            disk = life.next_disk
            content = check_folder(
                root / "buffer", life.allowed, any_sampler(rng), known_ids, with_priorities=False
            )
            allowed = life.allowed if is_kill else [content]
            hits[life.running] += not is_kill
    except Exception as error:
        error.add_note(f"in life {number} of seed {seed}, in {life.running}; the folder is {disk.root}")
        raise
    finally:
        disk.close()


def _discard(disk):
    if disk is not None:
        disk.close()
        shutil.rmtree(disk.root)


def main(cuts: int = 1000, seed: int = 0, without: str | None = None, scratch: Path | None = None):
    """--without leaves one sync out, to show that it is needed: try sync_rows:sync_files."""
    folder = Path(tempfile.mkdtemp(prefix="power-cuts-", dir=scratch))
    hits = cut_power(folder, cuts, seed, without)
    shutil.rmtree(folder)
    print(f"Survived {cuts} cuts:", ", ".join(f"{count} {name}" for name, count in hits.most_common()))


if __name__ == "__main__":
    typer.run(main)
