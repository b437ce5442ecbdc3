"""Time a checkpoint, a fork and a restore of a buffer of images: python -m benchmarks.checkpoints"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

import diskreplay as dr

IMAGE = (84, 84, 3)
EPISODE_STEPS = 250
ROUNDS = 3


def fill(buffer: dr.ReplayBuffer, episodes: int) -> None:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(EPISODE_STEPS + 1, *IMAGE), dtype=np.uint8)
    for _ in track(range(episodes), "Filling", transient=True):
        buffer.extend(
            obs=images[:-1],
            next_obs=images[1:],
            action=rng.integers(18, size=EPISODE_STEPS),
            reward=rng.random(EPISODE_STEPS),
            terminated=np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1,
            priority=rng.random(EPISODE_STEPS),
        )
    buffer.flush()


def bytes_by_inode(folder: Path) -> dict[int, int]:
    statuses = (path.stat() for path in folder.rglob("*"))
    return {status.st_ino: 512 * status.st_blocks for status in statuses}


def measure(call: Callable[[], object], folder: Path) -> tuple[float, int]:
    """The seconds that a call takes, and the bytes in the files that it makes."""
    before = bytes_by_inode(folder)
    os.sync()
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return seconds, sum(size for inode, size in bytes_by_inode(folder).items() if inode not in before)


def main(gigabytes: float = 10.0, scratch: Path = Path(".")) -> None:
    """Build a prioritized buffer of this size under --scratch, time the calls, and delete it."""
    scratch.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(scratch).free < (gigabytes + 2) * 1e9:
        raise typer.BadParameter(f"this run needs {gigabytes + 2:g} GB free in {scratch}")
    episodes = max(round(gigabytes * 1e9 / np.prod(IMAGE) / EPISODE_STEPS), 1)
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        with dr.ReplayBuffer(folder / "buffer", sampler=dr.Prioritized()) as buffer:
            fill(buffer, episodes)
            size = dr.describe(buffer.path)["bytes_on_disk"]
            table = Table("Call", "Seconds, each round", "MB copied", title=f"{size / 1e9:.2f} GB of images")
            forks: list[dr.ReplayBuffer] = []
            calls = {
                "checkpoint": lambda: buffer.checkpoint(str(len(buffer.checkpoints))),
                "fork and open": lambda: forks.append(buffer.fork(folder / f"fork-{len(forks)}")),
                "restore": lambda: buffer.restore("0"),
            }
            for label, call in calls.items():
                seconds, copied = zip(*(measure(call, folder) for _ in range(ROUNDS)), strict=True)
                table.add_row(label, " ".join(f"{each:.3f}" for each in seconds), f"{max(copied) / 1e6:.1f}")
            for fork in forks:
                fork.close()
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
