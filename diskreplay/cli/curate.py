"""Commands that change which episodes a buffer has, or what it says about them: label and drop."""

from typing import Annotated, Any

import typer

import diskreplay as dr
from diskreplay.errors import DiskReplayError
from diskreplay.inspection.wording import counted, format_labels, shortened

from .options import BufferPath, Json, examples, parse_pairs
from .output import print_result, progress, say, steps_in_episodes
from .selecting import print_episodes, selects_episodes

app = typer.Typer()

EPISODES_SHOWN = 20


@app.command(
    epilog=examples(
        "label data/demos success=false note='dropped the cup' --episode 12",
        "label data/demos success=true --where 'last(reward)>0'",
    )
)
@selects_episodes
def label(
    path: BufferPath,
    pairs: Annotated[
        list[str], typer.Argument(metavar="NAME=VALUE...", help="A value is JSON, or else taken as text.")
    ],
    conditions: dict[str, Any],
    json: Json = False,
) -> None:
    """Give labels to the episodes that meet every condition."""
    labels = parse_pairs(pairs, "NAME=VALUE, such as success=true")
    with dr.ReplayBuffer(path, mode="r") as buffer:
        chosen, _ = _choose(buffer, conditions)
    if len(chosen):
        with dr.ReplayBuffer(path) as buffer:
            buffer.episodes.label(chosen, **labels)
    sentence = f"Labelled {counted(len(chosen), 'episode')}: {shortened(format_labels(labels))}"
    print_result(json, {"episodes": len(chosen), "labels": labels}, sentence)


@app.command(epilog=examples("drop data/demos --episodes 3,7", "drop data/demos --label success=false --yes"))
@selects_episodes
def drop(
    path: BufferPath,
    conditions: dict[str, Any],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be dropped.")] = False,
    json: Json = False,
) -> None:
    """Drop the episodes that meet every condition, in place. Lists them and asks first."""
    if json and not (yes or dry_run):
        raise typer.BadParameter("--json cannot ask: add --yes or --dry-run")
    with dr.ReplayBuffer(path, mode="r") as buffer:
        chosen, records = _choose(buffer, conditions)
        steps = int(chosen["length"].sum())
        size, total = steps_in_episodes(steps, len(chosen)), len(buffer.episodes)
        if records and not json:
            print_episodes(buffer, records)
            say(f"{'The first of' if len(records) < len(chosen) else 'That is'} {size}, out of {total:,}.")
    if records and not dry_run:
        if not (yes or _agrees()):
            raise DiskReplayError("nothing was dropped: answer y, or pass --yes")
        with dr.ReplayBuffer(path) as buffer:
            buffer.episodes.drop(chosen)
    result = {"dry_run": dry_run, "episodes": len(chosen), "steps": steps}
    print_result(json, result, "Nothing was changed." if dry_run else f"Dropped {size}.")


def _agrees() -> bool:
    try:
        return typer.confirm("Drop them? Only an earlier checkpoint can bring them back.")
    except typer.Abort:  # nobody is there to answer
        return False


def _choose(buffer: dr.ReplayBuffer, conditions: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
    """The chosen episodes, and the records of the first few.

    They are rows of a table and not indices, which a writer could shift before they are used.
    """
    import numpy as np

    from diskreplay.inspection.selection import Selection

    if not conditions:
        raise typer.BadParameter("choose the episodes, as with --episodes 3,7 (--episodes : is all of them)")
    columns = np.dtype([("last_id", np.int64), ("length", np.int64)])
    chosen, records = [np.empty(0, columns)], list[dict[str, Any]]()
    with progress("Reading") as report:
        for table in Selection(**conditions).tables(buffer, report):
            chosen.append(table[["last_id", "length"]].astype(columns))
            records += dr.episode_records(table[: EPISODES_SHOWN - len(records)], buffer.writers)
    return np.concatenate(chosen), records
