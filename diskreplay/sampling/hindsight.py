"""Hindsight's settings, and what a new goal does to a transition."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.arguments import check_number, check_whole
from diskreplay.errors import InvalidInputError
from diskreplay.nested import Batch, KeyPath, flatten, label, map_leaves
from diskreplay.storage.encodings.inputs import as_array, cast

from .batches.goals import GoalChooser, check_strategy

GoalFunction = Callable[[np.ndarray, np.ndarray, Batch], Any]


class Hindsight:
    """Relabel steps with goals that were reached (Andrychowicz et al. 2017).

    Args:
        compute_reward: A batched function `(achieved, goal, info)` that returns a reward for each step.
        strategy: "future", "final", "episode", "geometric", "random", or a dict of their shares.
        k: A step is relabelled with probability k / (k + 1), and with `math.inf` always.
        compute_terminated: A function like `compute_reward`, "keep" if endings do not depend on the goal, or
            "never" to always bootstrap. Without it, a draw is refused if it would leave an ending in doubt.
        achieved_goal: A key of obs, a slice of it, or a function of it.
        desired_goal: A key of obs, a slice of it, or the name of a field of its own.
        info: The names of the stored fields that the functions get, as a dict.

    Raises:
        InvalidInputError: A setting is none of these.
    """

    def __init__(
        self,
        compute_reward: GoalFunction,
        strategy: str | Mapping[str, float] = "future",
        k: float = 4,
        compute_terminated: GoalFunction | str | None = None,
        *,
        achieved_goal: str | slice | Callable[[Any], Any] = "achieved_goal",
        desired_goal: str | slice = "desired_goal",
        info: Sequence[str] = (),
    ) -> None:
        check_strategy("strategy", strategy)
        if not callable(compute_reward):
            raise InvalidInputError(f"compute_reward: got {compute_reward!r}, expected a function")
        if not callable(compute_terminated) and compute_terminated not in (None, "keep", "never"):
            raise InvalidInputError(
                f"compute_terminated: got {compute_terminated!r}, expected a function, 'keep' or 'never'"
            )
        if not isinstance(desired_goal, str | slice) or not (
            isinstance(achieved_goal, str | slice) or callable(achieved_goal)
        ):
            raise InvalidInputError(
                "achieved_goal must be a key, a slice or a function; desired_goal a key or a slice"
            )
        self.compute_reward, self.compute_terminated = compute_reward, compute_terminated
        self.strategy, self.k = strategy, k if k == math.inf else check_number("k", k)
        self.achieved_goal, self.desired_goal = achieved_goal, desired_goal
        self.info = (info,) if isinstance(info, str) else tuple(info)

    def find(self, paths: Iterable[KeyPath]) -> tuple[tuple[KeyPath, ...], tuple[KeyPath, ...]]:
        """Among a step's leaves: those that the achieved goal is made from, and those that hold the goal."""
        paths = tuple(paths)
        achieved: tuple[KeyPath, ...] = tuple(path for path in paths if path[0] == "next_obs")
        if not callable(self.achieved_goal):
            key = (self.achieved_goal,) if isinstance(self.achieved_goal, str) else ()
            achieved = tuple(path for path in achieved if path[1:] == key)
        key = (self.desired_goal,) if isinstance(self.desired_goal, str) else ()
        desired = tuple(path for path in paths if path in (("obs", *key), ("next_obs", *key)))
        desired = desired or tuple(path for path in paths if path == key)
        missing = [name for name in self.info if not any(path[0] == name for path in paths)]
        for name, found in (("achieved_goal", achieved), ("desired_goal", desired), ("info", not missing)):
            if not found:
                raise InvalidInputError(
                    f"hindsight: {name}={getattr(self, name)!r} fits none of the fields "
                    f"{', '.join(map(label, paths))} (a key needs a dict next_obs, and a slice a flat one)"
                )
        return achieved, desired

    def achieved(self, obs: Any) -> np.ndarray:
        where = self.achieved_goal
        if isinstance(where, str):
            return obs[where]
        return obs[:, where] if isinstance(where, slice) else as_array("achieved_goal", where(obs))

    def desired(self, steps: Batch, path: KeyPath) -> np.ndarray:
        """A view of the goals at one of the paths that `find` gave."""
        array = steps[path[0]] if len(path) == 1 else steps[path[0]][path[1]]
        return array[:, self.desired_goal] if isinstance(self.desired_goal, slice) else array

    def set_goals(
        self, steps: Batch, paths: Iterable[KeyPath], rows: np.ndarray, new_goals: np.ndarray
    ) -> None:
        for path in paths:
            target = self.desired(steps, path)
            if new_goals.shape[1:] != target.shape[1:]:
                if not new_goals[:1].size == target[:1].size == 1:
                    raise InvalidInputError(
                        f"hindsight: achieved goals have shape {new_goals.shape[1:]}, "
                        f"but desired ones {target.shape[1:]}"
                    )
                new_goals = new_goals.reshape(-1, *target.shape[1:])
            if new_goals.dtype != target.dtype:
                new_goals = cast("goal", new_goals, target.dtype)
            target[rows] = new_goals

    def judge(
        self, steps: Batch, goal_path: KeyPath, rows: np.ndarray, pairs: np.ndarray | None = None
    ) -> None:
        """Compute the rewards of these rows of a batch, and the flags of those that are `relabeled`.

        `pairs` has the rows' achieved and desired goals, if the caller has them at hand.
        """
        relabeled, choice = steps["relabeled"], self.compute_terminated
        if "reward" not in steps:
            steps["reward"] = np.zeros(len(relabeled), np.float32)
        if "terminated" not in steps and choice not in (None, "keep"):
            steps["terminated"] = np.zeros(len(relabeled), bool)
        if not len(rows):
            return
        if pairs is None:
            achieved = self.achieved(steps["next_obs"]).take(rows, 0)
            wanted = self.desired(steps, goal_path).take(rows, 0)
        else:
            achieved, wanted = pairs[0], pairs[1]
        if achieved.shape != wanted.shape and achieved.size == wanted.size:
            wanted = wanted.reshape(achieved.shape)
        info = {name: map_leaves(lambda array: array.take(rows, 0), steps[name]) for name in self.info}
        rewards = _one_each("compute_reward", self.compute_reward(achieved, wanted, info), len(rows))
        stored = steps["reward"]
        if stored.dtype.kind != "f":
            rewards = cast("compute_reward", rewards, stored.dtype)
        stored.put(rows, rewards)
        ended = steps.get("terminated")
        if choice == "keep" or ended is None:
            return
        if callable(choice):
            ends = _one_each("compute_terminated", choice(achieved, wanted, info), len(rows))
            ended.put(rows, np.where(relabeled[rows], ends, ended.take(rows)))
        elif choice == "never":
            ended.put(rows[relabeled[rows]], False)
        elif len(ended.nonzero()[0]):
            doubtful = ended.take(rows).astype(bool) & relabeled[rows]
            if not np.array_equal(achieved[doubtful].astype(wanted.dtype), wanted[doubtful], equal_nan=True):
                raise InvalidInputError(
                    "hindsight gave a terminated step a goal that it did not reach, so whether it still ends "
                    "is unknown. Pass compute_terminated: a batched function, 'keep' if endings do not "
                    "depend on the goal, or 'never' to always bootstrap."
                )

    def relabel_episode(
        self,
        episode: Batch,
        rng: np.random.Generator,
        *,
        gamma: float = 0.99,
        random_states: Callable[[int], Any] | None = None,
    ) -> Batch:
        """An episode's T steps, then k relabelled blocks of T copies (one block for "final").

        Args:
            episode: Its fields, each with a leading axis of time.
            rng: Chooses the goals.
            gamma: The discount, for the "geometric" strategy.
            random_states: For the "random" strategy, a function that gives n observations.

        Returns:
            New arrays for the same fields, with `reward` and `relabeled`.

        Raises:
            InvalidInputError: The goals are not among the fields, `k` is not a whole number, or
                `random_states` is needed and missing.
        """
        leaves = flatten(episode)
        _, desired = self.find(leaves)
        length = len(next(iter(leaves.values())))
        # A last step without its final observation neither gives a goal nor can be judged.
        usable = length - (length > 0 and "has_next" in episode and not episode["has_next"][-1])
        copies = usable * (1 if self.strategy == "final" else check_whole("k", self.k))
        order = np.concatenate([np.arange(length), np.arange(copies) % max(usable, 1)])
        steps = map_leaves(lambda array: np.asarray(array).take(order, 0), episode)
        chooser = GoalChooser(0, check_strategy("strategy", self.strategy), gamma)
        chosen = chooser.choose_in_memory(usable, copies, rng)
        new_goals = self.achieved(steps["next_obs"])[chosen]
        if count := np.count_nonzero(chosen < 0):
            if random_states is None:
                raise InvalidInputError("the 'random' strategy needs random_states to relabel an episode")
            new_goals[chosen < 0] = self.achieved(random_states(int(count)))
        steps["relabeled"] = np.arange(len(order)) >= length
        self.set_goals(steps, desired, np.arange(length, len(order)), new_goals)
        first_judged = length if "reward" in steps else 0  # without a reward, the real steps need one too
        self.judge(steps, desired[0], np.arange(first_judged, len(order)))
        return steps


def _one_each(name: str, result: Any, count: int) -> np.ndarray:
    array = result if type(result) is np.ndarray else as_array(name, result)
    if array.shape != (count,) and array.shape != (count, 1):
        raise InvalidInputError(
            f"{name} returned shape {array.shape} for {count} steps, expected ({count},) or ({count}, 1): "
            "it must be batched"
        )
    return array if array.ndim == 1 else array[:, 0]
