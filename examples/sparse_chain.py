"""How many updates each sampler needs to learn a chain with one reward at its end.

    python examples/sparse_chain.py [--lengths 4 6 8 10] [--seeds 10] [--plot sparse-chain.png]

In each state one action moves on and the other ends the episode. The buffer holds the episodes of
all 2^length sequences of actions, so exactly one of its steps is rewarded. Tabular Q-learning
replays one step for each update, until its values are right. The plot needs matplotlib.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from rich.console import Console
from rich.progress import track
from rich.table import Table

import diskreplay as dr

LEARNING_RATE = 0.25
TOLERANCE = 1e-3  # of the mean squared error of the values
STOP, ADVANCE = 0, 1
SAMPLERS: dict[str, Callable[[], dr.Sampler]] = {
    "Uniform()": dr.Uniform,
    "Prioritized()": dr.Prioritized,
    "RewardBackprop()": dr.RewardBackprop,
    "RewardBackprop(boost=100, decay=1)": lambda: dr.RewardBackprop(boost=100, decay=1),
}


def add_all_episodes(buffer: dr.ReplayBuffer, length: int, rng: np.random.Generator) -> None:
    for sequence in rng.permutation(2**length):
        for state in range(length):
            action = sequence >> state & 1
            won = action == ADVANCE and state == length - 1
            ended = won or action == STOP
            buffer.add(obs=state, action=action, reward=won, next_obs=state + 1, terminated=ended)
            if ended:
                break


def updates_to_learn(sampler: dr.Sampler, length: int, seed: int) -> int:
    rng = np.random.default_rng(seed)
    gamma = 1 - 1 / length
    true_values = np.zeros((length, 2))
    true_values[:, ADVANCE] = gamma ** np.arange(length)[::-1]
    values = rng.normal(0, 0.1, (length + 1, 2))
    with (
        tempfile.TemporaryDirectory() as path,
        dr.ReplayBuffer(path, sampler=sampler, gamma=gamma, seed=seed) as buffer,
    ):
        add_all_episodes(buffer, length, rng)
        updates = 0
        while np.mean((values[:length] - true_values) ** 2) > TOLERANCE:
            batch = buffer.sample(1)
            taken = batch["obs"], batch["action"]
            error = batch["reward"] + batch["discount"] * values[batch["next_obs"]].max() - values[taken]
            values[taken] += LEARNING_RATE * error
            if isinstance(sampler, dr.Prioritized):
                buffer.update_priorities(batch["id"], abs(error))
            updates += 1
        return updates


def print_medians(results: dict[str, np.ndarray], lengths: list[int]) -> None:
    table = Table("Sampler", *(f"{length} states" for length in lengths), title="Median updates")
    for name, updates in results.items():
        table.add_row(name, *(f"{median:,.0f}" for median in np.median(updates, axis=1)))
    Console().print(table)


def plot(results: dict[str, np.ndarray], lengths: list[int], seeds: int, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for (name, updates), marker in zip(results.items(), "os^D", strict=True):
        axes.plot(lengths, np.median(updates, axis=1), marker=marker, label=name)
        axes.fill_between(lengths, updates.min(axis=1), updates.max(axis=1), alpha=0.15)
    axes.set(xlabel="States in the chain", ylabel="Updates until the values are right", xticks=lengths)
    axes.set(yscale="log", title=f"A chain with one reward: median and range of {seeds} seeds")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4, 6, 8, 10])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", type=Path, default=Path("sparse-chain.png"))
    arguments = parser.parse_args()
    lengths, seeds = arguments.lengths, range(arguments.seeds)

    results = {
        name: np.array([[updates_to_learn(make(), length, seed) for seed in seeds] for length in lengths])
        for name, make in track(SAMPLERS.items(), description="Learning", transient=True)
    }
    print_medians(results, lengths)
    plot(results, lengths, arguments.seeds, arguments.plot)


if __name__ == "__main__":
    main()
