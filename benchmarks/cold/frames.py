"""A pool of real Atari episodes, which fills a buffer of any size by repetition."""

from pathlib import Path

import numpy as np

GAMES = ("pong", "breakout", "seaquest", "space_invaders")
EPISODE, STACK, FRAME = 500, 4, (84, 84)
FRAME_BYTES = FRAME[0] * FRAME[1]


def record(path: Path) -> None:
    """Save random play with axes (game, time, stack, height, width)."""
    from ale_py.vector_env import AtariVectorEnv  # TorchRL's environment reads the pool without it

    frames = np.empty((len(GAMES), EPISODE + STACK, *FRAME), np.uint8)
    for game, recording in zip(GAMES, frames, strict=True):
        env = AtariVectorEnv(game, 1)
        env.reset(seed=0)
        env.action_space.seed(0)
        for frame in recording:
            frame[:] = env.step(env.action_space.sample())[0][0, -1]
        env.close()
    np.save(path, np.stack([frames[:, age : age + EPISODE + 1] for age in range(STACK)], axis=2))


def load(path: Path) -> np.ndarray:
    """Mapped, so that the pool does not count as the process's own memory."""
    return np.asarray(np.load(path, mmap_mode="r"))


def other_fields() -> dict[str, np.ndarray]:
    return {
        "action": np.zeros(EPISODE, np.int64),
        "reward": np.zeros(EPISODE, np.float32),
        "terminated": np.zeros(EPISODE, bool),
        "truncated": np.arange(EPISODE) == EPISODE - 1,
    }
