"""One actor and one learner beside cpprb's MPPrioritizedReplayBuffer, and what one Ray shard can take."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import cpprb
import typer

import diskreplay as dr
from diskreplay.integrations.ray import ShardedBuffer, local_ray

from .contestants.cpprb import _columns, _env_dict
from .output import OUT, Out, Scratch, number, publish, scratch_folder, verdict
from .workload import ALPHA, ATARI, BETA, Case, episodes, history, live_steps, take, td_errors

TARGET = 2.0
BATCH, ROLLOUT, NODES = 256, 100, 100
FORK = multiprocessing.get_context("fork")

Call = Callable[[], object]


def rate(call: Call, seconds: float) -> float:
    """Calls a second."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(10):
            call()
        calls += 10
    return calls / elapsed


def side_by_side(case: Case, start_actor: Callable[[], Call], learn: Call, seconds: float) -> list[float]:
    """The steps added and sampled a second, while both sides run as fast as they can."""
    ready, added = FORK.Barrier(2), FORK.Value("d")

    def act() -> None:
        add = start_actor()
        add()
        ready.wait()
        added.value = rate(add, seconds) * case.envs

    actor = FORK.Process(target=act)
    learn()
    actor.start()
    ready.wait(timeout=300)
    sampled = rate(learn, seconds) * case.batch
    actor.join()
    if actor.exitcode:
        raise SystemExit("the actor failed")
    return [added.value, sampled]


def _learning(buffer: Any, case: Case, key: str) -> Call:
    errors = td_errors(case)
    return lambda: buffer.update_priorities(buffer.sample(case.batch, beta=BETA)[key], errors)


@contextmanager
def ours(case: Case, folder: Path) -> Iterator[tuple[Callable[[], Call], Call]]:
    def start_actor() -> Call:
        actor = dr.ReplayBuffer(folder, writer="actor")
        if case.envs > 1:
            steps = live_steps(case, lambda step: step)
            return lambda: actor.add_batch(**next(steps))
        steps = live_steps(case, partial(take, index=0))
        return lambda: actor.add(**next(steps))

    with dr.ReplayBuffer(folder, case.stored, sampler=dr.Prioritized(ALPHA)) as learner:
        with dr.ReplayBuffer(folder, writer="actor") as actor:
            for chunk in history(case):
                actor.extend(**chunk)
        yield start_actor, _learning(learner, case, "id")


@contextmanager
def theirs(case: Case, folder: Path) -> Iterator[tuple[Callable[[], Call], Call]]:
    def start_actor() -> Call:
        steps = live_steps(case, lambda step: _columns(step) if case.envs > 1 else take(_columns(step), 0))
        return lambda: buffer.add(**next(steps))

    env_dict = _env_dict(_columns(next(history(case))))
    buffer = cpprb.MPPrioritizedReplayBuffer(case.stored, env_dict, alpha=ALPHA, ctx=FORK)
    for chunk in history(case):
        buffer.add(**_columns(chunk))
    yield start_actor, _learning(buffer, case, "indexes")


def race(case: Case, folder: Path, seconds: float, rounds: int) -> list[list[str]]:
    results: dict[Any, list[list[float]]] = {ours: [], theirs: []}
    for index in range(rounds):
        for contestant, rates in results.items():
            with scratch_folder(folder, 0) as scratch, contestant(case, scratch / str(index)) as sides:
                rates.append(side_by_side(case, *sides, seconds))
    medians = [map(statistics.median, zip(*rates, strict=True)) for rates in results.values()]
    return [
        [case.title, side, number(our), number(their), f"{our / their:.1f}x", verdict(our >= TARGET * their)]
        for side, our, their in zip(("added", "sampled"), *medians, strict=True)
    ]


def shard_rates(case: Case, folder: Path, seconds: float) -> dict[str, float]:
    """Calls a second, from one caller that waits for each: the shard also idles while they travel."""
    rollout = episodes(case.space, ROLLOUT, 1)
    options = {"sampler": dr.Prioritized(ALPHA), "frame_stack": 4 if case.space is ATARI else None}
    with ShardedBuffer(folder, case.stored, shards=1, patience=300, **options) as buffer:
        for chunk in history(case):
            buffer.extend(**chunk)
        calls = {"extend": lambda: buffer.extend(**rollout), "learn": _learning(buffer, case, "id")}
        calls["learn"]()
        return {name: rate(call, seconds) for name, call in calls.items()}


def shard_row(case: Case, rates: dict[str, float]) -> list[str]:
    added, sampled = rates["extend"] * ROLLOUT, rates["learn"] * case.batch
    return [case.title, number(added), number(sampled), number(NODES * added / 2)]


def main(
    seconds: Annotated[float, typer.Option(min=0.01, help="Length of each timed stretch.")] = 3.0,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    stored: Annotated[
        int, typer.Option(min=5000, help="Capacity, which is full from the start.")
    ] = 1_000_000,
    with_ray: Annotated[bool, typer.Option("--ray/--no-ray")] = True,
    out: Out = OUT,
    scratch: Scratch = OUT,
) -> None:
    """Time one actor and one learner beside cpprb, and one Ray shard."""
    single = Case("single", "One step a call", stored=stored, batch=BATCH)
    vector = replace(single, name="vector", title="64 environments a call", envs=64)
    with scratch_folder(scratch, 4000 * stored) as folder:
        rows = [row for case in (single, vector) for row in race(case, folder, seconds, rounds)]
        header = ["The actor adds", "Steps a second", "diskreplay", "cpprb", "Ratio", f"Target {TARGET:g}x"]
        publish(out / "actors", header, rows, {"rows": rows})
        if not with_ray:
            return
        cases = [
            replace(single, name="floats", title="17 floats"),
            replace(single, name="atari", title="4x84x84 stacks", space=ATARI, stored=stored // 20),
        ]
        with local_ray():
            rates = {case.name: shard_rates(case, folder / case.name, seconds) for case in cases}
    header = [
        "Observations",
        f"Steps added a second, {ROLLOUT} a call",
        f"Steps sampled and updated a second, {BATCH} a call",
        f"Estimate: steps added a second on {NODES} nodes",
    ]
    publish(out / "shard", header, [shard_row(case, rates[case.name]) for case in cases], {"rates": rates})
    typer.echo(
        f"\nThe last column is only an ESTIMATE: {NODES} shards x one shard's adds a second / 2.\n"
        "It gives each node one shard and the actors that feed it, and leaves half of a shard's time to\n"
        "sampling. Shards never talk to each other, so adding scales with them. Sampling does not: a batch\n"
        "makes three calls to each shard that it touches, so one learner's rate falls as shards are added."
    )


if __name__ == "__main__":
    typer.run(main)
