"""Learning curves of Stable-Baselines3 with its own replay buffers and with diskreplay's, over three seeds.

python benchmarks/sb3_curves.py [--cache FOLDER] [--buffer NAME] [--figure PNG]
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from rich import print
from rich.table import Table
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

SEEDS = (0, 1, 2)
BUFFERS = ("Stable-Baselines3", "diskreplay")
BIT_FLIPPING = "DQN with hindsight, BitFlippingEnv (20 bits)"
PENDULUM = "SAC, Pendulum-v1"
STEPS = {BIT_FLIPPING: 30_000, PENDULUM: 7_000}
SCORES = {BIT_FLIPPING: "success rate", PENDULUM: "episode return"}
WINDOW = {BIT_FLIPPING: 100, PENDULUM: 5}  # episodes in the running mean


def make_model(task: str, buffer: str, seed: int, path: Path) -> OffPolicyAlgorithm:
    settings: dict[str, Any] = {"seed": seed, "device": "cpu", "buffer_size": 100_000, "batch_size": 128}
    if buffer == "diskreplay":
        from diskreplay.integrations.sb3 import DiskHerReplayBuffer, DiskReplayBuffer

        settings["replay_buffer_class"] = DiskHerReplayBuffer if task == BIT_FLIPPING else DiskReplayBuffer
        settings["replay_buffer_kwargs"] = {"path": path}
    elif task == BIT_FLIPPING:
        settings["replay_buffer_class"] = HerReplayBuffer
    if task == BIT_FLIPPING:
        return DQN(
            "MultiInputPolicy",
            BitFlippingEnv(n_bits=20),
            learning_rate=2e-3,
            gamma=0.9,
            target_update_interval=250,
            exploration_final_eps=0.02,
            policy_kwargs={"net_arch": [128]},
            **settings,
        )
    return SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=3e-3,
        gamma=0.98,
        tau=0.02,
        policy_kwargs={"net_arch": [64, 64]},
        **settings,
    )


def train(task: str, buffer: str, seed: int) -> dict[str, list[float]]:
    """The step at which each training episode ended, and its score."""
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(task, buffer, seed, Path(folder) / "replay").learn(STEPS[task])
        if buffer == "diskreplay":
            model.replay_buffer.close()
    [lengths] = model.env.env_method("get_episode_lengths")
    [scores] = model.env.env_method("get_episode_rewards")
    if task == BIT_FLIPPING:  # every step costs 1, except the one that reaches the goal
        scores = [float(score > -length) for score, length in zip(scores, lengths, strict=True)]
    return {"steps": np.cumsum(lengths).tolist(), "scores": scores}


def curve(task: str, buffer: str, seed: int, cache: Path) -> tuple[np.ndarray, np.ndarray]:
    result = cache / f"{task[:3]}-{buffer}-{seed}.json"
    if not result.exists():
        result.write_text(json.dumps(train(task, buffer, seed)))
    run = json.loads(result.read_text())
    window = WINDOW[task]
    return run["steps"][window - 1 :], np.convolve(run["scores"], np.full(window, 1 / window), "valid")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cache", type=Path, default=Path("runs/sb3-curves"), help="finished runs are reused"
    )
    parser.add_argument("--buffer", choices=BUFFERS, help="only this one")
    parser.add_argument("--figure", type=Path, default=Path("docs/images/sb3-learning-curves.png"))
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    table = Table("task", "buffer", *(f"seed {seed}" for seed in SEEDS), title="Final running mean")
    panels = dict(zip(STEPS, figure.subplots(1, len(STEPS)), strict=True))
    for task, buffer in itertools.product(STEPS, [options.buffer] if options.buffer else BUFFERS):
        curves = [curve(task, buffer, seed, options.cache) for seed in SEEDS]
        for steps, scores in curves:
            [line] = panels[task].plot(steps, scores, color=f"C{BUFFERS.index(buffer)}", linewidth=1)
        line.set_label(buffer)
        panels[task].set(title=task, xlabel="environment steps", ylabel=SCORES[task])
        panels[task].legend(loc="lower right")
        table.add_row(task, buffer, *(f"{scores[-1]:.2f}" for _, scores in curves))
    figure.savefig(options.figure, dpi=90)
    print(table)


if __name__ == "__main__":
    main()
