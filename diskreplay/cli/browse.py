"""Commands that list episodes and print their steps."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

import diskreplay as dr
from diskreplay.errors import NotEnoughDataError, NotFoundError
from diskreplay.inspection.wording import counted, format_labels, format_shape, shortened

from .options import BufferPath, Fields, Json, examples
from .output import print_facts, print_json, print_table, progress, say
from .selecting import print_episodes, selects_episodes

app = typer.Typer()

Limit = Annotated[int, typer.Option("--limit", "-n", min=0, help="Print at most this many rows; 0 for all.")]
SortKey = Literal["index", "return", "length", "time"]

VALUES_IN_A_ROW = 8
VALUES_IN_A_STEP = 64
CHARACTERS_IN_A_VALUE = 6
STEPS_PER_READ = 64


@app.command(
    epilog=examples(
        "episodes runs/pong --sort return --reverse --limit 5",
        "episodes runs/pong --ending terminated --min-length 100 --limit 0 --json",
        "episodes data/demos --task 'open the drawer' --where 'max(success)>0'",
    )
)
@selects_episodes
def episodes(
    path: BufferPath,
    conditions: dict[str, Any],
    sort: Annotated[SortKey, typer.Option(case_sensitive=False, help="Smallest first.")] = "index",
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="Largest first.")] = False,
    limit: Limit = 20,
    json: Json = False,
) -> None:
    """List the episodes that meet every condition."""
    from diskreplay.inspection.selection import Selection

    with dr.ReplayBuffer(path, mode="r") as buffer:
        with progress("Reading") as report:
            matching, records = Selection(**conditions).listing(buffer, report, sort, reverse, limit or None)
        total = len(buffer.episodes)
        if json:
            return print_json({"total": total, "matching": matching, "episodes": records})
        if records:
            print_episodes(buffer, records)
    if len(records) < matching:
        say(f"Showing {len(records):,} of {matching:,}; --limit 0 shows all.")
    elif not records:
        say(f"None of {counted(total, 'episode')} match." if total else "No episodes.")


@app.command(
    epilog=examples(
        "show runs/cartpole --episode 3",
        "show runs/cartpole --episode 3 --step -1",
        "show runs/cartpole --id 1042 --field obs --json",
    )
)
def show(
    path: BufferPath,
    episode: Annotated[
        int | None, typer.Option("--episode", "-e", help="Its index; negative from the end. [default: -1]")
    ] = None,
    step: Annotated[int | None, typer.Option("--step", "-s", help="One step of the episode.")] = None,
    step_id: Annotated[
        int | None, typer.Option("--id", min=0, max=2**63 - 1, help="One step, by the id that batches carry.")
    ] = None,
    fields: Fields = None,
    limit: Limit = 20,
    json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with every value of the rows that --limit allows.")
    ] = False,
) -> None:
    """Print an episode's steps, or one step in full."""
    import numpy as np

    from diskreplay.calls.numbering import Numbering

    if step_id is not None and (episode, step) != (None, None):
        raise typer.BadParameter("--id names a step by itself: leave out --episode and --step")
    with dr.ReplayBuffer(path, mode="r") as buffer:
        if not len(buffer):
            raise NotEnoughDataError(f"{path} is empty")
        if step_id is not None:
            return _show_step(buffer, np.array([step_id]), fields, json)
        index = -1 if episode is None else episode
        ids = Numbering(buffer, [index])
        if step is None:
            return _show_episode(buffer, ids, buffer.episodes.labels(index), fields, limit, json)
        if not -len(ids) <= step < len(ids):
            raise NotFoundError(f"there is no step {step}: the episode has {counted(len(ids), 'step')}")
        _show_step(buffer, ids[[step]], fields, json)


def _read_steps(buffer: dr.ReplayBuffer, ids: Any, fields: list[str] | None) -> Iterator[dict[str, Any]]:
    """Each step's values by name, those of varying length without their padding."""
    for start in range(0, len(ids), STEPS_PER_READ):
        part = ids[start : start + STEPS_PER_READ]
        columns = {"id": part, **dr.read_fields(buffer, part, fields)}
        for row in range(len(part)):
            yield {
                name: rows["values"][row, : rows["length"][row]] if isinstance(rows, dict) else rows[row]
                for name, rows in columns.items()
            }


def _show_step(buffer: dr.ReplayBuffer, ids: Any, fields: list[str] | None, json: bool) -> None:
    [values] = _read_steps(buffer, ids, fields)
    if buffer.has_priorities:
        values["priority"] = buffer.priorities(ids)[0]
    if json:
        return print_json(values)
    print_facts({name: _format_value(value, VALUES_IN_A_STEP) for name, value in values.items()})


def _show_episode(
    buffer: dr.ReplayBuffer,
    ids: Any,
    labels: dict[str, Any],
    fields: list[str] | None,
    limit: int,
    json: bool,
) -> None:
    """Prints the start and the end of an episode that is longer than `limit`."""
    head, hidden = (limit + 1) // 2, max(0, len(ids) - limit) if limit else 0
    steps = [*range(head), *range(head + hidden, len(ids))] if hidden else list(range(len(ids)))
    if fields is None and not json:  # next_obs repeats the next row
        fields = [name for name in buffer.fields if name != "next_obs"]
    rows = zip(steps, _read_steps(buffer, ids[steps], fields), strict=True)
    if json:
        return print_json(
            {"length": len(ids), "labels": labels, "steps": [{"step": step, **row} for step, row in rows]},
            indent=None,
        )
    position = "#" if "step" in buffer.fields else "step"
    cells = [
        {position: step} | {name: _format_value(value, VALUES_IN_A_ROW) for name, value in row.items()}
        for step, row in rows
    ]
    lines = [list(row.values()) for row in cells]
    if hidden:
        lines.insert(head, ["..."])
    print_table(list(cells[0]), lines, right=[position, "id", "reward"])
    if labels:
        say(f"Labels: {format_labels(labels)}")
    if hidden:
        say(f"Showing {len(cells):,} of {len(ids):,} steps; --limit 0 shows all.")


def _format_value(value: Any, most: int) -> str:
    """Text, a scalar, a short array in full, or the shape and range of a long one."""
    if isinstance(value, str):
        return shortened(value, CHARACTERS_IN_A_VALUE * most)
    if value.ndim == 0:
        return str(value) if value.dtype.kind in "biu" else f"{value.item():.4g}"
    if value.size <= most:
        return "[" + " ".join(_format_value(item, most) for item in value) + "]"
    low, high = (_format_value(bound, 1) for bound in (value.min(), value.max()))
    return f"<{format_shape(value.shape)}: {low} to {high}>"
