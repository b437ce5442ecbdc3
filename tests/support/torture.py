"""Kill a writer again and again, and check the folder each time.

python tests/support/torture.py --kills 1000
"""

import multiprocessing
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import typer
from crash_contents import Content, check_folder, note_ids, serials_by_id
from crash_steps import open_buffer
from crash_workload import Workload, any_sampler, warm_up
from processes import CHILDREN, KILLED

_KILLS_PER_BUFFER = 40  # so that creation and the first write are hit too
_SERIALS_PER_LIFE = 1_000_000
_PATIENCE = 120


def write_until_killed(path, content, seed, life, parent):
    """Announce each call with its outcome, and acknowledge it with the ids once it has returned."""
    rng, serial = np.random.default_rng([seed, life]), life * _SERIALS_PER_LIFE
    while True:
        parent.send(("open", content))
        buffer = open_buffer(path, any_sampler(rng), flush_interval=rng.choice([0.002, 0.05, 2]))
        parent.send((None, serials_by_id(buffer)))
        workload = Workload(buffer, content, rng, serial)
        while not buffer.closed:
            call = workload.plan("close" if rng.random() < 0.03 else None)
            parent.send((call.name, call.contents[-1]))
            call.run()
            workload.content = content = call.contents[-1]
            parent.send((None, {} if buffer.closed else serials_by_id(buffer)))
        serial = workload.serial


def kill_one(path, content, seed, life, rng, known_ids):
    """Returns the contents that the kill may leave, and the call that it broke into."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    arguments = (path, content, seed, life, sender)
    child = CHILDREN.Process(target=write_until_killed, args=arguments)
    child.start()
    sender.close()
    allowed, running = [content], None
    calls_left = 0 if rng.random() < 0.25 else rng.integers(1, 25)  # the first call is the recovery
    try:
        while True:
            try:
                assert receiver.poll(_PATIENCE), f"the writer hangs in {running}"
                running, news = receiver.recv()
            except EOFError, OSError:  # on Windows, polling a dead child's pipe raises too
                break
            if running is None:
                allowed = allowed[-1:]
                note_ids(known_ids, news)
                continue
            allowed.append(news)
            if calls_left == 0:
                time.sleep(10 ** rng.uniform(-4, -1.3))
                child.kill()
            calls_left -= 1
    finally:
        child.join(1)
        child.kill()
        child.join()
    assert child.exitcode == KILLED, f"the writer failed by itself in {running}"
    return allowed, running or "between calls"


def torture(folder, kills, seed):
    """Returns how many kills hit each call."""
    path, rng, hits = folder / "buffer", np.random.default_rng(seed), Counter()
    warm_up(path)
    for life in range(kills):
        if life % _KILLS_PER_BUFFER == 0:
            shutil.rmtree(path, ignore_errors=True)
            content, known_ids = Content(), {}
        allowed, running = kill_one(path, content, seed, life, rng, known_ids)
        hits[running] += 1
        try:
            content = check_folder(path, allowed, any_sampler(rng), known_ids)
        except Exception as error:
            error.add_note(f"after kill {life} of seed {seed}, in {running}; the folder is {path}")
            raise
    return hits


def main(kills: int = 1000, seed: int = 0, scratch: Path | None = None):
    """The seed fixes the calls. Where a kill lands also depends on timing."""
    folder = Path(tempfile.mkdtemp(prefix="torture-", dir=scratch))
    hits = torture(folder, kills, seed)
    shutil.rmtree(folder)
    print(f"Survived {kills} kills:", ", ".join(f"{count} {name}" for name, count in hits.most_common()))


if __name__ == "__main__":
    typer.run(main)
