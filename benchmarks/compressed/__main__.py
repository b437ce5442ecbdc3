"""Compressed Atari and camera frames: python -m benchmarks.compressed size | speed | long | jpeg | cold"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import simplejpeg
import typer
from rich.console import Console
from rich.table import Table

import diskreplay as dr

from ..cold.reading import cold_turn
from ..memory import total_memory
from ..output import OUT, Scratch, number, scratch_folder
from .atari import GAMES, STACK, recorded, transitions

app = typer.Typer(help=__doc__, add_completion=False)
Frames = Annotated[Path, typer.Option(help="Folder that keeps the recorded Atari frames between runs.")]
Games = Annotated[list[str] | None, typer.Option("--game", help="An ALE name; by default six games.")]
BATCH, ROUNDS = 32, 7


def compressed_buffer(path: Path, **options: Any) -> dr.ReplayBuffer:
    return dr.ReplayBuffer(path, frame_stack=STACK, compress="zstd", **options)


def race(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Each call's median microseconds, over rounds in which they take turns."""
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            rounds[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(times) for name, times in rounds.items()}


def fill(buffer: dr.ReplayBuffer, frames: np.ndarray, over: np.ndarray) -> None:
    for step in transitions(frames, over):
        buffer.add(**step)


@app.command()
def size(
    game: Games = None, steps: int = 100_000, frames: Frames = OUT / "atari", scratch: Scratch = OUT
) -> None:
    """The whole folder against one raw copy of each frame. Every stack is read back and compared."""
    table = Table("Game", "Folder, MB", "Bytes a step", "Smaller by", title=f"{steps:,} steps")
    for name in game or GAMES:
        screens, over = recorded(name, steps, frames)
        with scratch_folder(scratch, screens.nbytes) as folder:
            with compressed_buffer(folder / "buffer") as buffer:
                fill(buffer, screens, over)
                added = transitions(screens, over)
                for piece in buffer.scan(fields=["obs", "next_obs"]):
                    for obs, next_obs, step in zip(piece["obs"], piece["next_obs"], added, strict=False):
                        if (obs.tobytes(), next_obs.tobytes()) != (
                            step["obs"].tobytes(),
                            step["next_obs"].tobytes(),
                        ):
                            raise SystemExit(f"a stack of {name} came back changed")
            used = dr.describe(folder / "buffer")["bytes_on_disk"]
        table.add_row(name, number(used / 1e6), number(used / steps), f"{screens.nbytes / used:.1f}x")
    Console().print(table)


@app.command()
def speed(
    game: Games = None, steps: int = 100_000, frames: Frames = OUT / "atari", scratch: Scratch = OUT
) -> None:
    """Adding a step and sampling 32, beside sb3-extra-buffers at zstd's level 1."""
    table = Table("Game", "Call", "diskreplay, µs", "sb3-extra-buffers, µs", "Ratio")
    for name in game or GAMES:
        screens, over = recorded(name, steps, frames)
        with (
            scratch_folder(scratch, screens.nbytes) as folder,
            compressed_buffer(folder / "buffer") as buffer,
        ):
            for call, times in race_peer(buffer, screens, over).items():
                table.add_row(
                    name, call, *map(number, times.values()), f"{times['peer'] / times['ours']:.1f}x"
                )
    Console().print(table)


def race_peer(buffer: dr.ReplayBuffer, screens: np.ndarray, over: np.ndarray) -> dict[str, dict[str, float]]:
    """Both get the same steps, in turns, and are then sampled."""
    from gymnasium import spaces
    from sb3_extra_buffers.compressed import CompressedReplayBuffer

    count, stacks = len(screens), spaces.Box(0, 255, (STACK, 84, 84), np.uint8)
    peer = CompressedReplayBuffer(count, stacks, spaces.Discrete(4), "cpu", compression_method="zstd1")
    names = ("obs", "next_obs", "action", "reward", "terminated")
    times = {"ours": 0.0, "peer": 0.0}
    steps = transitions(screens, over)
    buffer.add(**next(steps))  # which loads the kernels
    while ours := list(itertools.islice(steps, 50)):  # few enough to be in the cache, as a fresh step is
        theirs = [[np.array([step[name]]) for name in names] for step in ours]
        start = time.perf_counter()
        for step in ours:
            buffer.add(**step)
        middle = time.perf_counter()
        for arrays in theirs:
            peer.add(*arrays, [{}])
        times["ours"] += (middle - start) / count * 1e6
        times["peer"] += (time.perf_counter() - middle) / count * 1e6
    samples = {"ours": lambda: buffer.sample(BATCH), "peer": lambda: peer.sample(BATCH)}
    return {"add": times, f"sample {BATCH}": race(samples, 40)}


def private_megabytes() -> float:
    """The process's own memory. The file pages that it maps are the system's to drop."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1e3


@app.command()
def long(
    game: str = "seaquest",
    steps: int = 1_000_000,
    recorded_steps: int = 100_000,
    frames: Frames = OUT / "atari",
    scratch: Scratch = OUT,
) -> None:
    """Memory, disk and a batch's time as a buffer grows. The recorded frames are played again and again."""
    screens, over = recorded(game, recorded_steps, frames)
    table = Table("Steps", "Private memory, MB", "Folder, MB", f"Sample {BATCH}, µs", title=game)
    with scratch_folder(scratch, 1000 * steps) as folder, compressed_buffer(folder / "buffer") as buffer:
        while len(buffer) < steps:
            fill(buffer, screens, over)
            took = race({"ours": lambda: buffer.sample(BATCH)}, 20)["ours"]
            used = dr.describe(buffer.path)["bytes_on_disk"] / 1e6
            table.add_row(f"{len(buffer):,}", *map(number, (private_megabytes(), used, took)))
    Console().print(table)


@app.command()
def jpeg(video: Path, steps: int = 100, scratch: Scratch = OUT) -> None:
    """Sampling 32 frames of a video as JPEG, beside libjpeg-turbo decoding as many into a used array."""
    import cv2

    source = cv2.VideoCapture(str(video))
    screens = [screen[..., ::-1] for found, screen in (source.read() for _ in range(steps)) if found]
    table = Table("Image", "Sample, µs a frame", "Processor time", "Decoding alone, one core", "Smaller by")
    for height, width in (96, 96), (224, 224), (480, 640):
        images = np.stack(
            [cv2.resize(each, (width, height), interpolation=cv2.INTER_AREA) for each in screens]
        )
        with scratch_folder(scratch, images.nbytes) as folder:
            table.add_row(f"{height}x{width}", *map(number, race_decoder(folder / "buffer", images)))
    Console().print(table)


def race_decoder(path: Path, images: np.ndarray) -> tuple[float, float, float, float]:
    blobs, target = [dr.Jpeg().encode(image) for image in images], np.empty_like(images[0])
    chosen = np.random.default_rng(0).permutation(len(images))[:BATCH]  # distinct, so that each is decoded
    with dr.ReplayBuffer(path, compress=dr.Jpeg()) as buffer:
        buffer.extend(image=images)
        ids = buffer.ids()[chosen]
        calls = {
            "ours": lambda: buffer.get(ids),
            "alone": lambda: [simplejpeg.decode_jpeg(blobs[index], buffer=target) for index in chosen],
        }
        times, start = race(calls, 3), time.process_time()
        for _ in range(10):
            buffer.get(ids)
        used = (time.process_time() - start) / 10 * 1e6
    return *(each / len(ids) for each in (times["ours"], used, times["alone"])), images.nbytes / sum(
        map(len, blobs)
    )


@app.command()
def cold(gigabytes: float = 1.5 * total_memory() / 1e9, side: int = 224, scratch: Scratch = OUT) -> None:
    """Batches of noisy JPEG images from the disk, as the buffer grows tenfold to be larger than memory."""
    rng = np.random.default_rng(0)
    images = [dr.Jpeg().encode(rng.integers(64, size=(side, side, 3), dtype=np.uint8)) for _ in range(500)]
    table = Table("Folder, GB", "Cold, µs", "kB read", "Cached, µs", "Private memory, MB")
    table.title = f"{BATCH} images of {statistics.mean(map(len, images)) / 1e3:.1f} kB"
    fields = {"image": dr.Field((side, side, 3), "uint8", codec=dr.Jpeg())}
    with (
        scratch_folder(scratch, 1.1e9 * gigabytes) as folder,
        dr.ReplayBuffer(folder / "buffer", fields=fields) as buffer,
    ):
        for size in (gigabytes / 10, gigabytes):
            while len(buffer) / len(images) * sum(map(len, images)) < size * 1e9:
                buffer.extend(image=images)
            buffer.flush()
            shards = list(folder.rglob("blobs/c.*"))
            turns = [cold_turn(partial(buffer.sample, BATCH), shards, 1) for _ in range(ROUNDS)]
            turn = sorted(turns, key=lambda each: each.seconds)[ROUNDS // 2]
            cached = race({"ours": partial(buffer.get, buffer.sample(BATCH)["id"])}, 20)["ours"]
            figures = (size, turn.seconds * 1e6, turn.bytes_read / 1e3, cached, private_megabytes())
            table.add_row(*map(number, figures))
    Console().print(table)


if __name__ == "__main__":
    app()
