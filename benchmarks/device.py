"""Times `DeviceLoader` beside a buffer that lies in the device's own memory, and beside the link's speed."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer

import diskreplay as dr
from diskreplay.integrations.torch import DeviceLoader, to_torch

from .output import OUT, Out, Scratch, number, publish, scratch_folder
from .race import seconds_per_call

_EPISODE = 500


class Work(NamedTuple):
    title: str
    batch: int
    stored: int
    frame: tuple[int, ...]
    dtype: str
    stack: int = 1


WORKS = [
    Work("256 x 17 floats", 256, 1_000_000, (17,), "float32"),
    Work("32,768 x 150 floats", 32_768, 1_000_000, (150,), "float32"),
    Work("256 stacks of 9x84x84", 256, 50_000, (3, 84, 84), "uint8", stack=3),
    Work("256 frames of 224x224x3", 256, 10_000, (224, 224, 3), "uint8"),
]


def filled(work: Work, folder: Path, episodes: int) -> tuple[dr.ReplayBuffer, dict[str, np.ndarray]]:
    """A buffer that has one episode many times over, and that episode."""
    frames = np.random.default_rng(0).integers(256, size=(_EPISODE + work.stack, *work.frame), dtype=np.uint8)
    states = np.concatenate([frames[age:][: _EPISODE + 1] for age in range(work.stack)], 1, dtype=work.dtype)
    episode = {
        "obs": states[:-1],
        "next_obs": states[1:],
        "action": np.zeros((_EPISODE, 6), np.float32),
        "reward": np.zeros(_EPISODE, np.float32),
        "terminated": np.arange(_EPISODE) == _EPISODE - 1,
    }
    buffer = dr.ReplayBuffer(
        folder, frame_stack=dr.FrameStack(work.stack, axis=0) if work.stack > 1 else None
    )
    for _ in range(episodes):
        buffer.extend(**episode)
    buffer.flush()
    return buffer, episode


def resident(episode: dict[str, np.ndarray], episodes: int, batch: int, device: str) -> Callable[[], Any]:
    """The fastest layout: each field whole in a tensor of its own, with no frames shared."""
    tensors = [torch.cat([tensor] * episodes) for tensor in to_torch(episode, device).values()]

    def sample() -> list[torch.Tensor]:
        rows = torch.randint(len(tensors[0]), (batch,), device=device)
        return [tensor.index_select(0, rows) for tensor in tensors]

    return sample


def race(work: Work, folder: Path, device: str, scale: float, seconds: float) -> dict[str, float]:
    """A batch's megabytes, and then the median microseconds of each way to get one."""
    episodes, is_cuda = max(int(work.stored * scale) // _EPISODE, 1), torch.device(device).type == "cuda"
    buffer, episode = filled(work, folder, episodes)
    draw, wait = partial(buffer.sample, work.batch), torch.cuda.synchronize if is_cuda else lambda: None
    size = sum(array.nbytes for array in draw().values())
    pinned = torch.ones(size, dtype=torch.uint8, pin_memory=is_cuda)
    target, in_memory = pinned.to(device, copy=True), resident(episode, episodes, work.batch, device)
    weights = torch.ones((4096 if is_cuda else 64,) * 2, device=device)

    def train(source: Callable[[], Any]) -> None:
        """A step that keeps the device busy, and that the caller waits for, as it does to log a loss."""
        source()
        (weights @ weights)[0, 0].item()

    with buffer, DeviceLoader(draw, device) as loader:
        calls = {
            "sample": draw,
            "sample and to_torch": lambda: to_torch(draw(), device),
            "DeviceLoader": loader.__next__,
            "The link alone": partial(target.copy_, pinned, non_blocking=True),
            "In the device's memory": in_memory,
            "Training, from the device's memory": partial(train, in_memory),
            "Training, from DeviceLoader": partial(train, loader.__next__),
        }
        rounds = [[seconds_per_call(call, seconds, wait) for call in calls.values()] for _ in range(6)]
    medians = (1e6 * statistics.median(times) for times in zip(*rounds[1:], strict=True))  # one warms up
    return {"MB": size / 1e6} | dict(zip(calls, medians, strict=True))


def main(
    device: str = "cuda",
    scale: Annotated[float, typer.Option(help="Of the number of stored steps.")] = 1.0,
    seconds: Annotated[float, typer.Option(help="Of each turn.")] = 0.25,
    out: Out = OUT,
    scratch: Scratch = OUT,
) -> None:
    """Time batches of transitions on their way to a device. It needs 8 GB of the device's memory."""
    with scratch_folder(scratch, 5e9 * scale) as folder:
        results = {work.title: race(work, folder / work.title, device, scale, seconds) for work in WORKS}
    rows = [[title, *map(number, figures.values())] for title, figures in results.items()]
    publish(out / "device", ["Batch, µs", *results[WORKS[0].title]], rows, {"results": results})


if __name__ == "__main__":
    typer.run(main)
