"""Values as people read and type them. It loads quickly: NumPy is not needed."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


def plain(value: object) -> str:
    """One line that is shown as it is: control characters are spelled out."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_number(value: float | None) -> str:
    """A number as people read it: integers whole, the rest to four figures, and None as `-`."""
    if value is None:
        return "-"
    if isinstance(value, int) or 1000 <= abs(value) < 1e9:
        return f"{round(value):,}"
    return f"{value:.4g}"


def format_share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}".replace(".0%", "%")


def format_shape(shape: Sequence[int | None]) -> str:
    """`84x84x3`, with an `n` for an axis of varying length."""
    return "x".join("n" if size is None else str(size) for size in shape) or "scalar"


def format_labels(labels: Mapping[str, Any]) -> str:
    """As the `label` command takes them: `success=true note="slipped"`."""
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())


def typed_value(text: str) -> Any:
    """What someone has typed: JSON where it is that (also Python's True and False), or else text."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text, parse_constant=str)
    except ValueError, RecursionError:
        return text


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the names of fields as they are."""
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def returns_of(episodes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The return in a summary's episodes, or that of each part of the reward, by title and with timeline."""
    if episodes["return"]:
        return {"return": episodes["return"] | {"timeline": episodes["timeline"]}}
    return {f"return of {name}": part for name, part in episodes["return_parts"].items()}


def alarms_of(summary: Mapping[str, Any]) -> list[str]:
    """A sentence for each thing in a summary that looks wrong, NaNs in the order in which they began."""
    firsts = {name: field["first_bad"] for name, field in summary["fields"].items() if field["first_bad"]}
    alarms = []
    for name, first in sorted(firsts.items(), key=lambda pair: (pair[1]["time"], pair[1]["id"])):
        field = summary["fields"][name]
        alarms.append(
            f"{name} holds {field['nan']:,} NaN and {field['inf']:,} infinite values, "
            f"first at --episode {first['episode']} --step {first['step']} (--id {first['id']})."
        )
    return alarms + list(map(capitalised, summary["warnings"]))
