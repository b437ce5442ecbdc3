"""The options that choose episodes, which several commands share, and the table that lists them."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

import diskreplay as dr
from diskreplay.inspection.wording import format_labels, format_number, shortened

from .options import parse_slice
from .output import format_time, print_table

Ending = Literal["terminated", "truncated", "cut", "open"]


def _conditions(
    episodes: Annotated[
        str | None,
        typer.Option(
            "--episodes", "--episode", "-e", metavar="LIST", help="Only these indices and slices: 3,7,10:20."
        ),
    ] = None,
    min_return: Annotated[float | None, typer.Option(help="Only returns of at least this.")] = None,
    max_return: Annotated[float | None, typer.Option(help="Only returns of at most this.")] = None,
    min_length: Annotated[int | None, typer.Option(help="Only at least this many steps.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Only at most this many steps.")] = None,
    ending: Annotated[Ending | None, typer.Option(case_sensitive=False, help="Only this ending.")] = None,
    env: Annotated[int | None, typer.Option(help="Only this environment.")] = None,
    task: Annotated[str | None, typer.Option(help="Only this task.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="TEST", help="Only with such a label: success, 'quality>=3'. Repeatable."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEST",
            help="Only with such a first, last, min, max or sum of a field: 'max(success)>0'. Repeatable.",
        ),
    ] = None,
) -> None:
    """Its parameters are the shared options."""


def selects_episodes(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `conditions` by the shared options. It gets a dict of those given."""
    shared = inspect.signature(_conditions).parameters

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        conditions = {name: value for name in shared if (value := arguments.pop(name)) not in (None, [])}
        if "episodes" in conditions:
            conditions["episodes"] = list(map(_index_or_slice, conditions["episodes"].split(",")))
        command(conditions=conditions, **arguments)

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for each in (shared.values() if own.name == "conditions" else [own])
    ]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def _index_or_slice(text: str) -> int | slice:
    return int(text) if re.fullmatch(r"\s*-?\d+\s*", text) else parse_slice(text)


def print_episodes(buffer: dr.ReplayBuffer, records: list[dict[str, Any]]) -> None:
    has_returns, has_writers = dr.has_returns(buffer), len(buffer.writers) > 1
    measures = [name for name in records[0] if name.endswith(")")]  # those that --where names
    rows = []
    for record in records:
        cells = {
            "episode": record["index"],
            "writer": record["writer"] or "-" if has_writers else None,
            "env": record["env"],
            "length": f"{record['length']:,}",
            "return": format_number(record["return"]) if has_returns else None,
            "success": {True: "yes", False: "no", None: "-"}[record["success"]]
            if "success" in record
            else None,
            **{name: _cell(record[name]) for name in measures},
            "ending": record["ending"] + (", start evicted" if record["first_step"] else ""),
            "first id": record["first_id"],
            "last step at": format_time(record["time"]),
            "task": _cell(record["task"]) if "task" in record else None,
            "labels": shortened(format_labels(record["labels"])) if "labels" in record else None,
        }
        rows.append({name: cell for name, cell in cells.items() if cell is not None})
    right = ["episode", "env", "length", "return", "first id", *measures]
    print_table(list(rows[0]), (list(row.values()) for row in rows), right=right)


def _cell(value: str | float | None) -> str:
    return shortened(value) if isinstance(value, str) else format_number(value)
