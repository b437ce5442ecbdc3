"""A slow, obvious replay buffer in memory, for the real one to be compared with.

It is written from the documented behaviour and shares no code with the library. It makes no random
choices: it says which draws are allowed, and what a row must hold once it has been drawn.
"""

import copy
import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np


def same(left, right):
    if isinstance(left, dict):
        return all(same(left[key], right[key]) for key in left)
    return np.asarray(left).tobytes() == np.asarray(right).tobytes()


@dataclass(eq=False)
class Episode:
    env: int
    steps: list = field(default_factory=list, repr=False)  # evicted ones too
    ended: bool = False
    labels: dict = field(default_factory=dict)
    id: int | None = None  # copied from the real buffer when it is first seen there
    follower: Episode | None = field(default=None, repr=False)

    @property
    def live_steps(self):
        return [step for step in self.steps if step.live]


@dataclass(eq=False)
class Step:
    fields: dict = field(repr=False)
    episode: Episode
    number: int
    priority: float
    live: bool = True
    id: int | None = None  # ids are opaque, so the test copies them from the real buffer

    @property
    def previous(self):
        return self.episode.steps[self.number - 1] if self.number else None

    @property
    def rest_of_episode(self):
        return self.episode.steps[self.number :]

    @property
    def is_transition(self):
        return bool(self.fields.get("has_next", True) or self.fields["terminated"])


class UniformMasses:
    def added(self, step):
        pass

    def evicted(self, step):
        pass

    def drawn(self, steps):
        pass

    def rewarded_anew(self, episode):
        pass

    def mass(self, step):
        return 1.0


@dataclass
class PrioritizedMasses(UniformMasses):
    alpha: float
    epsilon: float

    def mass(self, step):
        return (step.priority + self.epsilon) ** self.alpha


@dataclass
class Token:
    origin: Step
    factor: float
    counter: int = 1


@dataclass
class TokenMasses(UniformMasses):
    """Reward back-propagation, windowed if there is a `window`."""

    boost: float
    decay: float
    accumulate: object = None
    initial: float = 0
    bias: float = 1
    window: int | None = None
    tokens: dict = field(default_factory=dict)  # by the step that holds each
    accumulated: dict = field(default_factory=dict)

    def added(self, step):
        reward = float(step.fields["reward"])
        if self.accumulate:
            before = self.accumulated[step.previous] if step.previous and step.previous.live else self.initial
            self.accumulated[step] = self.accumulate(before, reward)
        if reward:
            for holder, token in self.tokens.items():
                if holder.episode is step.episode and step.number - holder.number <= (self.window or 0):
                    token.counter += 1
            self.tokens[step] = Token(step, self.boost)

    def evicted(self, step):
        token = self.tokens.pop(step, None)
        if token and token.origin is not step:
            self.tokens[step.rest_of_episode[1]] = token

    def rewarded_anew(self, episode):
        self.tokens = {step: token for step, token in self.tokens.items() if step.episode is not episode}
        for step in episode.live_steps:
            self.added(step)

    def drawn(self, steps):
        for step in [step for step in set(steps) if step in self.tokens and self.tokens[step].factor > 1]:
            token = self.tokens.pop(step)
            if step.previous and step.previous.live and step.previous.fields["reward"] == 0:
                self.tokens[step.previous] = token
            else:
                token.factor = max(1, math.floor(token.factor / self.decay))
                self.tokens[token.origin] = token

    def mass(self, step):
        token = self.tokens.get(step)
        factor = token.factor if token else 1
        if self.window:
            return factor * (2 - 2 ** (1 - token.counter) if token else 1)
        return factor * (self.accumulated[step] + self.bias if self.accumulate else 1)


@dataclass
class Relabelling:
    """Hindsight settings, with the goals of one step read and written by `world`."""

    world: object
    strategies: tuple
    compute_terminated: object


class Twin:
    def __init__(self, capacity, masses, *, n_step=1, gamma=0.99, relabelling=None):
        self.capacity = capacity
        self.masses = masses
        self.n_step = n_step
        self.gamma = gamma
        self.relabelling = relabelling
        self.steps = []  # the live ones, oldest first
        self.latest_episode = {}  # by environment
        self.max_priority = 1.0
        self.counts = Counter()

    def write(self, rows):
        """Add steps, each a dict of the arguments of `add`. Eviction follows the whole write."""
        for row in rows:
            self._append(**row)
        self._evict_down_to(self.capacity)

    def end_episode(self, env):
        if episode := self._open_episode(env):
            episode.ended = True
            self.counts["cut"] += 1

    def discard_episode(self, env):
        if episode := self._open_episode(env):
            self.drop(episode)

    def drop(self, episode):
        for step in episode.live_steps:
            step.live = False
            self.steps.remove(step)
            self.counts["discarded"] += 1

    def resize(self, capacity):
        self.capacity = capacity
        self._evict_down_to(capacity)

    def clear(self):
        self._evict_down_to(0)
        self.max_priority = 1.0

    def reopen(self):
        for env in self.latest_episode:
            self.end_episode(env)
        self.latest_episode = {}

    def update_priorities(self, steps, priorities):
        for step, priority in zip(steps, priorities, strict=True):
            if step.live:
                step.priority = float(priority)
                self.max_priority = max(self.max_priority, step.priority)
            else:
                self.counts["stale_updates"] += 1

    def episodes(self):
        return list(dict.fromkeys(step.episode for step in self.steps))

    def drawable(self):
        return [step for step in self._eligible() if step.is_transition]

    def sequences(self, length, *, cross_episodes=False, pad=False):
        """Every sequence that may be drawn, by its first step."""
        found = {}
        for start in self._eligible():
            steps, episode = start.rest_of_episode, start.episode.follower
            while cross_episodes and episode and episode.live_steps and len(steps) < length:
                steps, episode = steps + episode.steps, episode.follower
            if pad or len(steps) >= length:
                found[start] = steps[:length]
        return found

    def goal_steps(self, step):
        """The steps whose next state may become the goal of `step`."""
        choices = {
            "future": step.rest_of_episode,
            "geometric": step.rest_of_episode,
            "final": step.episode.steps[-1:],
            "episode": step.episode.live_steps,
            "random": self.steps,
        }
        return [choice for strategy in self.relabelling.strategies for choice in choices[strategy]]

    def window(self, step, offsets, name):
        """For each offset of a field: the nearest step that has it, or None, and whether that is padding."""
        steps = [each for each in step.episode.live_steps if name != "next_obs" or each.is_transition]
        nearest = [
            min(steps, key=lambda each: abs(each.number - step.number - offset), default=None)
            for offset in offsets
        ]
        return [
            (near, not near or near.number != step.number + offset)
            for near, offset in zip(nearest, offsets, strict=True)
        ]

    def states_ahead(self, step):
        """The observation of `step`, and all that follow it in its episode."""
        later = [
            each.fields["next_obs"] for each in step.rest_of_episode if each.fields.get("has_next", True)
        ]
        return [step.fields["obs"], *later]

    def row(self, step, goal=None):
        """What a batch holds for `step`, relabelled with `goal` if there is one."""
        row = self._seen_with(step, goal)
        total, discount = 0.0, 1.0
        for later in step.rest_of_episode[: self.n_step]:
            if later is not step and not later.is_transition:
                break
            last = self._seen_with(later, goal)
            total += discount * float(last["reward"])
            discount *= self.gamma
            if last["terminated"]:
                discount = 0.0
                break
        row |= {
            name: last[name] for name in last.keys() & {"next_obs", "has_next", "terminated", "truncated"}
        }
        row |= {"reward": np.float32(total), "discount": np.float32(discount), "id": np.int64(step.id)}
        if self.relabelling:
            row["relabeled"] = np.bool_(goal is not None)
        return row

    def _append(self, env, priority, episode_end=False, **fields):
        episode = self._open_episode(env)
        if episode and not same(fields["obs"], episode.steps[-1].fields["next_obs"]):
            self.end_episode(env)
        episode = self._open_episode(env) or self._start_episode(env)

        priority = self.max_priority if priority is None else float(priority)
        self.max_priority = max(self.max_priority, priority)
        step = Step(copy.deepcopy(fields), episode, len(episode.steps), priority)
        episode.steps.append(step)
        episode.ended = bool(fields["terminated"] or fields["truncated"] or not fields.get("has_next", True))
        self.steps.append(step)
        self.masses.added(step)
        self.counts["added"] += 1
        if episode_end:
            self.end_episode(env)

    def _seen_with(self, step, goal):
        if goal is None:
            return dict(step.fields)
        world, compute_terminated = self.relabelling.world, self.relabelling.compute_terminated
        fields = world.with_goal(step.fields, goal)
        arguments = (world.achieved_goal(fields["next_obs"]), goal, {"bonus": fields["bonus"]})
        fields["reward"] = world.compute_reward(*arguments)
        if compute_terminated == "never":
            fields["terminated"] = np.False_
        elif compute_terminated != "keep":
            fields["terminated"] = compute_terminated(*arguments)
        return fields

    def _eligible(self):
        return [step for step in self.steps if step.episode.ended or not self.relabelling]

    def _open_episode(self, env):
        episode = self.latest_episode.get(env)
        return episode if episode and not episode.ended and episode.steps[-1].live else None

    def _start_episode(self, env):
        episode = Episode(env)
        if env in self.latest_episode:
            self.latest_episode[env].follower = episode
        self.latest_episode[env] = episode
        return episode

    def _evict_down_to(self, length):
        while length is not None and len(self.steps) > length:
            step = self.steps.pop(0)
            step.live = False
            self.masses.evicted(step)
            self.counts["evicted"] += 1
