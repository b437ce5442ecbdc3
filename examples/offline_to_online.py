"""Offline-to-online DQN on CartPole: half of each batch is from a dataset, and half from the run itself.

    pip install ".[gym,torch]"
    python examples/offline_to_online.py

The dataset is recorded from a noisy scripted controller, unless --dataset holds a buffer already
(`diskreplay import` makes one from other formats). Any number of runs can share it.
"""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import typer
from torch import nn

import diskreplay as dr
from diskreplay.integrations.torch import to_torch


def play(env: gym.Env, policy, buffer: dr.ReplayBuffer, steps: int, seed: int):
    """Store steps, and after each yield the episode's return if it has ended."""
    (obs, _), total = env.reset(seed=seed), 0.0
    for _ in range(steps):
        action = policy(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        flags = {"terminated": terminated, "truncated": truncated}
        buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, **flags)
        obs, total = next_obs, total + reward
        yield total if terminated or truncated else None
        if terminated or truncated:
            (obs, _), total = env.reset(), 0.0


def main(
    dataset: Path = Path("runs/cartpole-dataset"),
    folder: Path = Path("runs/cartpole-online"),
    dataset_steps: int = 20_000,
    offline_updates: int = 3_000,
    online_steps: int = 10_000,
    seed: int = 1,
) -> None:
    torch.manual_seed(seed)
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)

    def noisy(policy, noise: float):
        return lambda obs: int(rng.integers(2) if rng.random() < noise else policy(obs))

    if not dataset.exists():
        with dr.ReplayBuffer(dataset) as recording:
            scripted = noisy(lambda obs: obs[2] + obs[3] > 0, 0.7)
            returns = [total for total in play(env, scripted, recording, dataset_steps, seed) if total]
        print(f"recorded {len(returns)} episodes with a mean return of {np.mean(returns):.0f}")

    network = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=5e-4)
    offline, online = dr.ReplayBuffer(dataset, mode="r", n_step=3), dr.ReplayBuffer(folder, 100_000, n_step=3)
    both = dr.mix([offline, online], weights=[1, 0])

    def update() -> None:
        batch = to_torch(both.sample(128))
        with torch.no_grad():
            best = network(batch["next_obs"]).argmax(1, keepdim=True)
            wanted = batch["reward"] + batch["discount"] * target(batch["next_obs"]).gather(1, best)[:, 0]
            for slow, fast in zip(target.parameters(), network.parameters(), strict=True):
                slow.lerp_(fast, 0.01)
        values = network(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.mse_loss(values, wanted).backward()
        optimizer.step()

    for _ in range(offline_updates):
        update()
    both.weights = [0.5, 0.5]
    learned = noisy(lambda obs: network(torch.from_numpy(obs)).argmax(), 0.02)
    for step, total in enumerate(play(env, learned, online, online_steps, seed)):
        if both.can_sample(128):
            update()
        if total:
            print(f"online step {step}: return {total:.0f}")
    print(f"sampled {offline.stats()['sampled']} offline and {online.stats()['sampled']} online steps")
    online.close()


if __name__ == "__main__":
    typer.run(main)
