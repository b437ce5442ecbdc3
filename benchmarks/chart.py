"""The picture of a suite's results."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from .contestants import OURS, PEERS
from .race import Result

# Colours that stay distinct under colour blindness, each with a shape of its own.
_STYLES = {
    OURS: ("#000000", "o"),
    "cpprb": ("#E69F00", "s"),
    "sb3": ("#56B4E9", "^"),
    "tianshou": ("#009E73", "D"),
    "torchrl": ("#D55E00", "v"),
    "flashbax": ("#CC79A7", "P"),
}


def draw(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(10, 1.5 + 0.32 * max(len(results), 6)), layout="constrained")
    axes = figure.subplots()
    for name, (colour, marker) in _STYLES.items():
        points = [(result.medians[name], row) for row, result in enumerate(results) if name in result.medians]
        if points:
            times, rows = zip(*points, strict=True)
            layer = 4 if name == OURS else 3
            axes.scatter(
                times, rows, c=colour, marker=marker, s=45, label=PEERS.get(name, name), zorder=layer
            )
    axes.set(xscale="log", xlabel="Microseconds a call (less is better)", ylim=(len(results) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.set_yticks(range(len(results)), [result.case.title for result in results])
    axes.grid(color="0.9")
    ratios = axes.secondary_yaxis("right")
    labels = [f"{ratio:.1f}x" if (ratio := result.ratio()) else "" for result in results]
    ratios.set_yticks(range(len(results)), labels)
    ratios.set_ylabel("Speed against the fastest peer")
    figure.legend(loc="outside upper center", ncols=len(_STYLES), frameon=False)
    figure.savefig(path, dpi=130)
