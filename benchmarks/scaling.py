"""Times each call and command on an input and on one ten times as large, and notes the memory that it takes.

Memory is the peak of what Python and NumPy allocate in the call. Tracing it is slow, so it has its own run.
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer.testing import CliRunner

import diskreplay as dr
from diskreplay.cli.main import app
from diskreplay.integrations.lerobot import BufferDataset
from diskreplay.integrations.torch import DeviceLoader

from .output import OUT, Out, Scratch, choose, number, publish, scratch_folder

Calls = Iterator[tuple[str, Callable[[], Any]]]
BATCH, DRAWS, STEPS = 256, 100, 2_000_000
CHUNKS = {"obs": [-1, 0], "action": range(16)}


def repeated(call: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], None]:
    def run() -> None:
        for _ in range(DRAWS):
            call(*arguments, **options)

    return run


def command(folder: Path, line: str) -> tuple[str, Callable[[], None]]:
    """A word that starts with @ is a path in the folder."""

    def run() -> None:
        words = [str(folder / word[1:]) if word[0] == "@" else word for word in line.split()]
        if (result := CliRunner().invoke(app, words, catch_exceptions=False)).exit_code:
            raise RuntimeError(result.output)

    return line.replace("@", ""), run


def small_steps(folder: Path, scale: float, episode: int | None) -> Calls:
    steps, rng = int(STEPS * scale), np.random.default_rng(0)
    states = rng.standard_normal((steps + 1, 8), np.float32)
    ends = np.arange(1, steps + 1) % (episode or steps) == 0
    fields = {"obs": states[:-1], "next_obs": states[1:], "action": states[1:, :2], "reward": states[1:, 0]}
    with dr.ReplayBuffer(folder / "run", metadata={"fps": 30}) as buffer:
        yield "extend", partial(buffer.extend, **fields, truncated=ends)
        buffer.flush()
        yield from draws(buffer)
        yield from edits(buffer)
    yield "open and close", lambda: dr.ReplayBuffer(folder / "run").close()
    for line in (
        "stats @run",
        "episodes @run --label success",
        "episodes @run --where max(reward)>0",
        "report @run @report.html",
        "label @run seen=true --episode 0",
        "verify @run",
        "filter @run @filtered --label success",
        "merge @run @merged --compress zstd",
        "compare @run @merged",
        "export @run @flat.zarr",
        "pack @run @archive",
        "info @archive",
        "drop @run --episode 0 --yes",
    ):
        yield command(folder, line)
    if episode != 2:  # LeRobot has statistics for each episode, which take a millisecond or two
        yield command(folder, "export @merged @robot --format lerobot --task walk")
        yield command(folder, "import @robot @imported")


def draws(buffer: Any) -> Calls:
    sample, count = partial(repeated, buffer.sample, BATCH), len(buffer.episodes)
    yield "100 draws, 1 offset", sample(offsets={"action": [1]})
    yield "100 draws, 16 offsets", sample(offsets=CHUNKS)
    yield "100 draws, 1,000 offsets", sample(offsets={"action": range(1000)})
    yield (
        "100 draws with goals",
        sample(goals={"value": {"geometric": 0.7, "random": 0.3}, "actor": "future"}),
    )
    yield "100 draws into out", sample(out=buffer.sample(BATCH))
    yield "a whole epoch", lambda: sum(1 for _ in buffer.epoch(BATCH, offsets=CHUNKS))
    yield "first batch of an epoch with skip_last", lambda: next(buffer.epoch(BATCH, skip_last=1))
    if count > 1:
        yield "split", partial(buffer.split, 0.1)
    yield "select three episodes", partial(buffer.select, three := sorted({0, count // 2, count - 1}))
    view = buffer.select(three)
    yield "100 draws from them", repeated(view.sample, BATCH, offsets=CHUNKS)
    yield "100 draws from a mix with them", repeated(dr.mix([buffer, view], [0.5, 0.5]).sample, BATCH)
    yield "their statistics", view.statistics
    yield "statistics", buffer.statistics
    buffer.sampler = dr.Recent(1000)
    yield "100 draws by Recent", sample()
    buffer.sampler = dr.Uniform()
    with DeviceLoader(partial(buffer.sample, BATCH), "cpu") as loader:
        yield "100 draws through DeviceLoader", repeated(next, loader)
    yield "make a BufferDataset", (dataset := partial(BufferDataset, buffer, {"action": [0, 1 / 30]}))
    yield "100 draws from it", repeated(dataset().__getitems__, list(range(0, 1024, 4)))


def edits(buffer: Any) -> Calls:
    ids, episodes = buffer.ids(), buffer.episodes
    yield "label a tenth of the episodes", partial(episodes.label, range(0, len(episodes), 10), success=True)
    yield "100 labels, one at a time", repeated(episodes.label, -1, note="again")
    yield "read every label", episodes.labelled
    yield "add_field", partial(buffer.add_field, "value", dr.Field())
    yield "update every step", partial(buffer.update, ids, reward=np.ones(len(ids)), value=np.ones(len(ids)))
    yield "100 updates", repeated(buffer.update, ids[:: len(ids) // BATCH][:BATCH], value=np.ones(BATCH))
    yield "100 draws after them", repeated(buffer.sample, BATCH)
    yield "drop a tenth of the episodes", partial(episodes.drop, range(1, len(episodes), 10))
    yield "100 draws after that", repeated(buffer.sample, BATCH, offsets=CHUNKS)


def tiny_blobs(folder: Path, scale: float) -> Calls:
    steps = np.arange(int(STEPS * scale) // 4)
    points = {"values": np.ones((len(steps), 3, 2), np.float32), "length": steps % 4}
    with dr.ReplayBuffer(folder / "run", fields={"points": dr.Field((None, 2), "float32")}) as buffer:
        yield "extend", partial(buffer.extend, task=np.char.mod("task %d", steps), points=points)
        yield "100 draws", repeated(buffer.sample, BATCH)
        yield "scan", lambda: sum(1 for _ in buffer.scan())
        yield "update every text", partial(buffer.update, buffer.ids(), task="another")
        yield "100 draws after that", repeated(buffer.sample, BATCH)
    yield from (command(folder, line) for line in ("verify @run", "stats @run", "merge @run @merged"))


def huge_blobs(folder: Path, scale: float) -> Calls:
    cloud = np.random.default_rng(0).integers(9, size=(int(1_000_000 * scale), 3)).astype(np.float32)
    with dr.ReplayBuffer(
        folder / "run", fields={"cloud": dr.Field((None, 3), "float32", codec="zstd")}
    ) as buffer:
        yield "10 adds of up to 12 MB", lambda: [buffer.add(cloud=cloud + step) for step in range(10)]
        yield "a draw of 8", partial(buffer.sample, 8)
    yield from (command(folder, line) for line in ("verify @run", "merge @run @merged"))


def many_environments(folder: Path, scale: float, compress: Any) -> Calls:
    count = int(4096 * scale)
    frames = np.random.default_rng(0).integers(256, size=(21, count, 4, 4, 3), dtype=np.uint8)
    frames = frames.repeat(8, 2).repeat(8, 3)
    with dr.ReplayBuffer(folder / "run", compress=compress) as buffer:
        yield (
            "20 add_batch",
            lambda: [buffer.add_batch(obs=frames[t], next_obs=frames[t + 1]) for t in range(20)],
        )
        yield "100 draws", repeated(buffer.sample, 32, offsets={"obs": [-1, 0]})


WORKLOADS = {
    "one-episode": partial(small_steps, episode=None),
    "demonstrations": partial(small_steps, episode=500),
    "short-episodes": partial(small_steps, episode=2),
    "tiny-blobs": tiny_blobs,
    "huge-blobs": huge_blobs,
    "environments-zstd": partial(many_environments, compress="zstd"),
    "environments-jpeg": partial(many_environments, compress=dr.Jpeg()),
}


def milliseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def megabytes(call: Callable[[], Any]) -> float:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def measured(name: str, scale: float, measure: Callable[[Any], float], scratch: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        return {title: measure(call) for title, call in WORKLOADS[name](Path(folder), scale)}


def main(
    workload: Annotated[list[str] | None, typer.Option(help=f"Only these of {', '.join(WORKLOADS)}.")] = None,
    memory: Annotated[bool, typer.Option(help="Measure the memory instead of the time.")] = False,
    size: Annotated[float, typer.Option(help="Multiplies both inputs.")] = 1.0,
    out: Out = OUT,
    scratch: Scratch = OUT,
) -> None:
    """The large inputs are 2 million steps, 500,000 texts, blobs of 12 MB and 4,096 environments."""
    measure, unit, rows = megabytes if memory else milliseconds, "MB" if memory else "ms", []
    with scratch_folder(scratch, 3e9 * size) as folder:
        for name in choose(workload, list(WORKLOADS), "--workload"):
            measured(name, 0.002, milliseconds, folder)  # compiles
            small, large = (measured(name, scale, measure, folder) for scale in (size / 10, size))
            rows += [
                [name, title, number(small[title]), number(figure), f"{figure / small[title]:.1f}x"]
                for title, figure in large.items()
            ]
    publish(
        out / f"scaling-{unit}", ["Input", "Call", f"A tenth, {unit}", f"Whole, {unit}", "Ratio"], rows, {}
    )


if __name__ == "__main__":
    typer.run(main)
