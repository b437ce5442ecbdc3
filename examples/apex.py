"""Ape-X on CartPole: Ray actors explore, shards store, and one learner samples by priority.

    python examples/apex.py [--path runs/apex] [--actors 2] [--updates 2000]
    python examples/apex.py --address HOST:PORT --path /scratch/apex --actors 64

Without --address it starts a Ray of its own, on loopback. A second run resumes the shards' steps.
It needs the ray and gym extras. After Horgan et al. 2018, with a small NumPy network.
"""

import argparse
import time
from itertools import pairwise

import gymnasium as gym
import numpy as np
import ray

import diskreplay as dr
from diskreplay.integrations.ray import ShardedBuffer, local_ray

LAYERS = (4, 64, 64, 2)
GAMMA, N_STEP, BATCH, LEARNING_RATE = 0.99, 3, 256, 1e-3
ROLLOUT = 100  # steps that an actor takes, and sends at once, for each copy of the weights
TARGET_PERIOD, REPORT_PERIOD = 50, 500

Weights = list[np.ndarray]  # for each layer, a matrix whose last row is the bias


def activations(weights: Weights, obs: np.ndarray) -> list[np.ndarray]:
    layers = [obs]
    for matrix in weights:
        layers.append(layers[-1] @ matrix[:-1] + matrix[-1])
        if matrix is not weights[-1]:
            np.maximum(layers[-1], 0, out=layers[-1])
    return layers


def q_values(weights: Weights, obs: np.ndarray) -> np.ndarray:
    return activations(weights, obs)[-1]


def td_errors(weights: Weights, target: Weights, batch: dict, discount: np.ndarray) -> np.ndarray:
    """Of double Q-learning."""
    rows, best = np.arange(len(discount)), q_values(weights, batch["next_obs"]).argmax(1)
    returns = batch["reward"] + discount * q_values(target, batch["next_obs"])[rows, best]
    return q_values(weights, batch["obs"])[rows, batch["action"]] - returns


class Learner:
    def __init__(self, rng: np.random.Generator) -> None:
        self.weights = [
            np.vstack([rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs)])
            for inputs, outputs in pairwise(LAYERS)
        ]
        self.squares = [np.zeros_like(matrix) for matrix in self.weights]
        self.updates = 0

    def update(self, batch: dict) -> np.ndarray:
        """One step of RMSProp on the weighted Huber loss. Returns the errors."""
        if self.updates % TARGET_PERIOD == 0:
            self.target = [matrix.copy() for matrix in self.weights]
        self.updates += 1
        errors = td_errors(self.weights, self.target, batch, batch["discount"])
        layers = activations(self.weights, batch["obs"])
        slope = np.eye(LAYERS[-1])[batch["action"]] * (batch["weight"] * errors.clip(-1, 1))[:, None]
        for matrix, square, inputs in reversed(list(zip(self.weights, self.squares, layers, strict=False))):
            gradient = np.vstack([inputs.T @ slope, slope.sum(0)])
            slope = slope @ matrix[:-1].T * (inputs > 0)
            square += (gradient**2 - square) / min(self.updates, 100)
            matrix -= LEARNING_RATE * gradient / (np.sqrt(square) + 1e-8)
        return errors


@ray.remote(num_cpus=1)
class Actor:
    def __init__(self, buffer: ShardedBuffer, epsilon: float, seed: int) -> None:
        self.buffer, self.epsilon, self.rng = buffer, epsilon, np.random.default_rng(seed)
        self.env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), buffer_length=10)
        self.obs, _ = self.env.reset(seed=seed)

    def rollout(self, weights: Weights) -> list[float]:
        """Add some steps, with their errors as priorities. Returns the latest episodes' returns."""
        steps = []
        for _ in range(ROLLOUT):
            explores = self.rng.random() < self.epsilon
            action = self.rng.integers(LAYERS[-1]) if explores else q_values(weights, self.obs).argmax()
            next_obs, reward, terminated, truncated, _ = self.env.step(action)
            steps.append((self.obs, action, reward, next_obs, terminated, truncated))
            self.obs = self.env.reset()[0] if terminated or truncated else next_obs
        names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
        batch = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
        errors = td_errors(weights, weights, batch, GAMMA * ~batch["terminated"])
        self.buffer.extend(**batch, priority=np.abs(errors))
        return list(self.env.return_queue)


def train(buffer: ShardedBuffer, actor_count: int, updates: int) -> None:
    learner = Learner(np.random.default_rng(0))
    epsilons = 0.4 ** np.linspace(1, 8, actor_count)
    actors = [Actor.remote(buffer, epsilon, seed) for seed, epsilon in enumerate(epsilons)]
    running = {actor.rollout.remote(learner.weights): actor for actor in actors}
    returns: dict[object, list[float]] = {}
    while not buffer.can_sample(BATCH):
        keep_acting(running, learner.weights, returns)
        time.sleep(0.01)
    while learner.updates < updates:
        keep_acting(running, learner.weights, returns)
        batch = buffer.sample(BATCH)
        buffer.update_priorities(batch["id"], np.abs(learner.update(batch)))
        if learner.updates % REPORT_PERIOD == 0 or learner.updates == updates:
            best = max((np.mean(latest) for latest in returns.values() if latest), default=0)
            print(f"update {learner.updates}: {len(buffer)} steps stored, best actor's return {best:.0f}")
    ray.get(list(running))


def keep_acting(running: dict, weights: Weights, returns: dict) -> None:
    """Hand the newest weights to each actor that has finished its rollout."""
    for finished in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
        actor = running.pop(finished)
        returns[actor] = ray.get(finished)
        running[actor.rollout.remote(weights)] = actor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--address", help="of a running Ray cluster to join")
    parser.add_argument("--path", default="runs/apex", help="the folder for the shards, on each node")
    parser.add_argument("--shards", type=int, help="by default, one for each node")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--updates", type=int, default=2000)
    arguments = parser.parse_args()
    with (
        ray.init(arguments.address) if arguments.address else local_ray(num_cpus=arguments.actors),
        ShardedBuffer(
            arguments.path,
            capacity_per_shard=200_000,
            shards=arguments.shards,
            sampler=dr.Prioritized(),
            n_step=N_STEP,
            gamma=GAMMA,
            min_size=1000,
        ) as buffer,
    ):
        train(buffer, arguments.actors, arguments.updates)


if __name__ == "__main__":
    main()
