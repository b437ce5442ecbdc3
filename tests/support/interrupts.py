"""Raise KeyboardInterrupt at each line of each call, and carry on: python tests/interrupts.py"""

import gc
import linecache
import shutil
import sys
import tempfile
import threading
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import typer
from crash_contents import Content, check_folder, note_ids, serials_by_id
from crash_steps import open_buffer
from crash_workload import CALLS, Workload, any_sampler, warm_up

import diskreplay as dr

_PACKAGE = str(Path(dr.__file__).parent)
_CALLS_PER_BUFFER = 60
# Python delivers no signal on these lines, where it only sets up a handler or calls __exit__.
_SAFE_LINES = ("with ", "try:", "finally:", "except ")


class Interrupter:
    """Interrupts a call at the first line where it has not interrupted a call of that name before."""

    def __init__(self, share, seed):
        self.share, self.seed = share, seed
        self.visited, self.places = set(), []

    def run(self, name, function):
        """Returns the result, or the interrupt, whose traceback keeps the frames alive as a prompt would."""

        def trace(frame, event, _):
            file, line = frame.f_code.co_filename, frame.f_lineno
            if not file.startswith(_PACKAGE) or frame.f_code.co_name in ("__del__", "_forget"):
                return None
            place = f"{name} at {file.removeprefix(_PACKAGE)}:{line}"
            if event == "line" and place not in self.visited:
                self.visited.add(place)
                is_chosen = zlib.crc32(place.encode(), self.seed) < self.share * 2**32
                if is_chosen and not linecache.getline(file, line).lstrip().startswith(_SAFE_LINES):
                    self.places.append(place)
                    raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        gc.disable()  # an interrupt in another buffer's finalizer would be swallowed
        sys.settrace(trace)
        try:
            return function()
        except KeyboardInterrupt as interrupt:
            return interrupt
        finally:
            sys.settrace(before)
            gc.enable()


def _open(path, rng, interrupter):
    attempt = partial(open_buffer, path, any_sampler(rng), flush_interval=None)
    outcomes = []  # kept, and with them whatever an interrupted open still holds
    while len(outcomes) < 8:
        outcomes.append(interrupter.run("open", attempt))
        if not isinstance(outcomes[-1], KeyboardInterrupt):
            return outcomes[-1]
    return attempt()


def _use_one_buffer(path, rng, interrupter):
    buffer, known_ids = _open(path, rng, interrupter), {}
    workload = Workload(buffer, Content(), rng, 0)
    if rng.random() < 0.7:  # or else there may long be nothing to restore
        workload.make("extend", "checkpoint")
    for _ in range(_CALLS_PER_BUFFER):
        call = workload.plan(str(rng.choice([*CALLS, "close"])) if rng.random() < 0.6 else None)
        outcome = interrupter.run(call.name, call.run)
        if isinstance(outcome, KeyboardInterrupt) and call.name != "close":
            workload.resume_after(call)
            note_ids(known_ids, serials_by_id(buffer))
            other = threading.Thread(target=len, args=[buffer], daemon=True)
            other.start()
            other.join(60)
            assert not other.is_alive(), "the lock is still held"
        else:
            workload.content = call.contents[-1]
        if call.name == "close":
            buffer.close()
            check_folder(path, [workload.content], buffer.sampler, known_ids)
            buffer = _open(path, rng, interrupter)
            workload = Workload(buffer, workload.content, rng, workload.serial)
    buffer.close()
    check_folder(path, [workload.content], buffer.sampler, known_ids)


def interrupt_calls(folder, buffers, share, seed):
    """Interrupt at this share of the lines that are reached. Returns the places."""
    rng, interrupter = np.random.default_rng(seed), Interrupter(share, seed)
    warm_up(folder / "buffer")  # numba's compiler is not what is tested
    for number in range(buffers):
        try:
            _use_one_buffer(folder / str(number), rng, interrupter)
        except Exception as error:
            error.add_note(
                f"with buffer {number} of seed {seed}, after interrupts in {interrupter.places[-3:]}"
            )
            raise
        shutil.rmtree(folder / str(number))
    return interrupter.places


def main(buffers: int = 200, share: float = 1.0, seed: int = 0, scratch: Path | None = None):
    folder = Path(tempfile.mkdtemp(prefix="interrupts-", dir=scratch))
    places = interrupt_calls(folder, buffers, share, seed)
    shutil.rmtree(folder)
    print(f"Survived {len(places)} interrupts, each at another line or in another call")


if __name__ == "__main__":
    typer.run(main)
