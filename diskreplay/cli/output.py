"""What every command prints with: text, tables, JSON, progress bars and errors.

Reports go to stdout; progress and errors go to stderr. Names come from other people's files, so all
text passes through `plain` and none of it is read as markup. rich is imported on use, to start quickly.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from itertools import zip_longest
from typing import Any

import typer

import diskreplay as dr
from diskreplay.inspection.wording import counted, plain


def say(message: object = "") -> None:
    """Print one line to stdout."""
    typer.echo(plain(message))


def print_error(message: object) -> None:
    """Print one line to stderr. Commands raise instead; the application calls this."""
    typer.echo("error: " + plain(" ".join(str(message).splitlines())), err=True)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    """Print strict JSON. NumPy values and paths are converted; NaN and infinities become null."""
    text = json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))
    # The encoder has no hook for NaN and infinities, but the decoder has.
    typer.echo(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent))


def print_result(as_json: bool, result: Any, *lines: str) -> None:
    """Print what a command has done: `result` for --json, or else the lines."""
    if as_json:
        return print_json(result)
    for line in lines:
        say(line)


def print_transfer(as_json: bool, result: dr.Transfer | dr.Packed, sentence: str, *more: str) -> None:
    """Print what was written, with its notes. `sentence` may have {size}, and the result's own fields."""
    facts, notes = asdict(result), (f"note: {note}" for note in result.notes)
    size = steps_in_episodes(result.steps, result.episodes)
    print_result(as_json, facts, sentence.format(size=size, **facts), *more, *notes)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> None:
    """Print aligned columns, those named in `right` flush right. Empty names print no header."""
    from rich.cells import cell_len
    from rich.console import Console

    lines = [[plain(cell) for cell in row] for row in [*[columns] * any(columns), *rows]]
    widths = [max(map(cell_len, cells)) for cells in zip_longest(*lines, fillvalue="")]
    console = Console()
    if console.is_terminal and sum(widths) + 2 * len(widths) > console.width:
        return _print_folded(console, lines, [name in right for name in columns])
    # In a pipe a row stays one line, for grep and awk. rich would take a millisecond over each.
    for line in lines:
        cells = []
        for name, width, cell in zip(columns, widths, line, strict=False):
            room = " " * (width - cell_len(cell))
            cells.append(room + cell if name in right else cell + room)
        typer.echo("  ".join(cells).rstrip())


def _print_folded(console: Any, lines: list[list[str]], flush_right: list[bool]) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="right" if is_right else "left", overflow="fold") for is_right in flush_right)
    table = Table(*columns, box=None, pad_edge=False, show_header=False)
    for line in lines:
        table.add_row(*map(Text, line))
    console.print(table)


def print_facts(facts: Mapping[str, object]) -> None:
    """Print one `name  value` line for each entry."""
    print_table(["", ""], facts.items())


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """A progress bar on stderr, on a terminal only. Yields `report(done, total)`; total may be None."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task(escape(plain(description)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def steps_in_episodes(steps: int, episodes: int) -> str:
    return f"{counted(steps, 'step')} in {counted(episodes, 'episode')}"


def format_time(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds).strftime("%Y-%m-%d %H:%M:%S")
