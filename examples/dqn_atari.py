"""DQN on Atari with priorities, n-step returns and frame stacks, in one file.

    pip install ".[gym,torch]" ale-py opencv-python-headless
    python examples/dqn_atari.py --env-id ALE/Pong-v5

Kill it at any time and run it again: it carries on with its buffer and its last saved network.
"""

import copy
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
import typer
from torch import nn

import diskreplay as dr
from diskreplay.integrations.torch import to_torch


def make_env(env_id: str) -> gym.Env:
    gym.register_envs(ale_py)
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id, frameskip=1))
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


def make_network(actions: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
        *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)),
    )


def main(
    env_id: str = "ALE/Pong-v5",
    folder: Path = Path("runs/dqn-atari"),
    steps: int = 10_000_000,
    capacity: int = 1_000_000,
    learning_starts: int = 80_000,
    batch_size: int = 32,
    target_period: int = 8_000,
    seed: int = 1,
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    env = make_env(env_id)
    network = make_network(env.action_space.n).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=6.25e-5, eps=1.5e-4)
    saved = folder / "network.pt"
    if saved.exists():
        for part, state in zip((network, optimizer), torch.load(saved, device), strict=True):
            part.load_state_dict(state)
    target = copy.deepcopy(network)

    buffer = dr.ReplayBuffer(
        folder / "buffer",
        capacity,
        frame_stack=4,
        sampler=dr.Prioritized(alpha=0.5),
        n_step=3,
        min_size=learning_starts,
        seed=seed,
    )
    first = buffer.stats()["added"]
    print(f"starting at step {first}")
    rng = np.random.default_rng([seed, first])
    obs, _ = env.reset(seed=seed + first)
    for step in range(first, steps):
        if rng.random() < max(0.01, 1 - step / (0.1 * steps)):
            action = int(rng.integers(env.action_space.n))
        else:
            with torch.no_grad():
                action = int(network(torch.as_tensor(obs[None], device=device) / 255).argmax())
        next_obs, reward, terminated, truncated, info = env.step(action)
        buffer.add(
            obs=obs,
            action=action,
            reward=np.sign(reward),
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
        )
        obs = next_obs
        if terminated or truncated:
            print(f"step {step}: return {info['episode']['r']}")
            obs, _ = env.reset()

        if step % 4 == 0 and buffer.can_sample(batch_size):
            batch = to_torch(buffer.sample(batch_size, beta=0.4 + 0.6 * step / steps), device)
            with torch.no_grad():
                later = batch["next_obs"] / 255
                best = network(later).argmax(1, keepdim=True)
                wanted = batch["reward"] + batch["discount"] * target(later).gather(1, best)[:, 0]
            values = network(batch["obs"] / 255).gather(1, batch["action"][:, None])[:, 0]
            losses = nn.functional.smooth_l1_loss(values, wanted, reduction="none")
            optimizer.zero_grad()
            (batch["weight"] * losses).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch["id"], (values - wanted).abs())

        if (step + 1) % target_period == 0:
            target.load_state_dict(network.state_dict())
            torch.save([network.state_dict(), optimizer.state_dict()], saved.with_suffix(".partial"))
            saved.with_suffix(".partial").replace(saved)
    print(buffer.stats())
    buffer.close()


if __name__ == "__main__":
    typer.run(main)
