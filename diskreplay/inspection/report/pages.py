"""The report on one buffer, and the one that compares several. They have no scripts, and fetch nothing."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from diskreplay.buffer import ReplayBuffer
from diskreplay.destination import StrPath, staged
from diskreplay.errors import require
from diskreplay.inspection import wording
from diskreplay.inspection.comparison import SUCCESS_TITLE, comparison_rows, timelines_by_title
from diskreplay.inspection.summary import summarize_with_episodes
from diskreplay.progress import Progress
from diskreplay.storage.format.summary import describe

from .charts import bars, timeline_chart
from .showcase import showcase


def write_report(
    buffer: ReplayBuffer,
    destination: StrPath,
    *,
    alpha: float = 0.6,
    success: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write an HTML page with returns and successes over time, distributions and a few notable episodes.

    `alpha`, `success` and `progress` are as in `summarize`, and so are its errors. Raises AlreadyExistsError
    if `destination` exists and `overwrite` is false, and MissingExtraError without the `report` extra.
    """
    page = Page("buffer.html")
    require("PIL.Image", "report")  # now, not after the long pass
    with staged(destination, overwrite=overwrite, sources=[buffer.path]) as draft:
        summary, notable = summarize_with_episodes(buffer, None, alpha, success, progress)
        returns, successes = wording.returns_of(summary["episodes"]), summary["episodes"]["success"]
        page.write(
            draft,
            name=Path(buffer.path).resolve().name,
            about=describe(buffer.path),
            metadata=buffer.metadata,
            summary=summary,
            alarms=wording.alarms_of(summary),
            returns=timeline_chart({name: each["timeline"] for name, each in returns.items()}),
            successes=successes and timeline_chart({"success": successes["timeline"]}, share=True),
            showcase=showcase(buffer, notable),
        )


def comparison_content(runs: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """What `comparison.html` shows of runs, by their names. Each chart has a line for each run."""
    charts = {
        title: timeline_chart(timelines, share=title == SUCCESS_TITLE)
        for title, timelines in timelines_by_title(runs).items()
    }
    rows = comparison_rows(list(runs.values()))
    return {"name": f"{len(runs)} buffers compared", "runs": list(runs), "charts": charts, "rows": rows}


class Page:
    """A template. Whatever it is given stays text: markup is escaped, and control characters spelled out."""

    def __init__(self, template: str) -> None:
        jinja2 = require("jinja2", "report")
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, ""),
            autoescape=True,
            finalize=lambda value: value if hasattr(value, "__html__") else wording.plain(value),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters.update(
            number=wording.format_number,
            share=wording.format_share,
            shape=wording.format_shape,
            labels=wording.format_labels,
            short=wording.shortened,
            bytes=decimal,
            bars=bars,
        )
        self._template = templates.get_template(template)

    def write(self, path: Path, **content: Any) -> None:
        path.write_text(self._template.render(written=time.strftime("%Y-%m-%d %H:%M %Z"), **content), "utf-8")
