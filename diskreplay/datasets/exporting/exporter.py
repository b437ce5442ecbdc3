"""`export_dataset`: a buffer's episodes in another format."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

import diskreplay as dr
from diskreplay.arguments import check_flag
from diskreplay.destination import StrPath
from diskreplay.errors import InvalidInputError, NotEnoughDataError, require
from diskreplay.nested import KeyPath, flatten, label
from diskreplay.progress import Progress, silent

from .. import annotations
from ..columns import Rows, row_count
from ..formats import hdf5
from ..formats.lerobot.features import added_flags, frame_rate
from ..formats.lerobot.writing import Settings, write_lerobot
from ..formats.minari_write import bootstrappable, write_minari
from ..formats.npz import write_npz
from ..formats.zarr_groups import write_flat
from ..keys import meaning
from ..transfer import BufferLike, Transfer, path_of, write_from
from ..transitions import DONE, EPISODE_END, with_cuts_truncated
from .plain_arrays import plain_blocks, without_nul
from .relabelling import relabelled

FORMATS = ("minari", "lerobot", "d4rl", "npz", "zarr")
_SUFFIXES = {".hdf5": "d4rl", ".h5": "d4rl", ".npz": "npz", ".zarr": "zarr"}
_D4RL_NAMES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def export_dataset(
    source: BufferLike,
    destination: StrPath,
    *,
    format: str | None = None,
    env_id: str | None = None,
    fps: float | None = None,
    task: str | None = None,
    video: bool = True,
    hindsight: dr.Hindsight | None = None,
    gamma: float = 0.99,
    seed: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Transfer:
    """Stream a buffer's episodes into a dataset, which appears only once it is whole.

    Args:
        source: A buffer or its folder.
        destination: The new file or folder.
        format: minari, lerobot, d4rl, npz or zarr. By default the suffix decides: .hdf5, .h5, .npz or .zarr.
        env_id: For Minari, the Gymnasium environment that gives the dataset its spaces.
        fps: For LeRobot, the steps in a second, if the buffer's metadata has no "fps".
        task: For LeRobot, the task of episodes that have neither a text field nor a label of that name.
        video: For LeRobot, encode images as video. If False they are written without loss, as PNG.
        hindsight: Follow each episode by its relabelled copies.
        gamma: For hindsight's geometric strategy.
        seed: For hindsight's draws.
        overwrite: Replace an earlier result at `destination`.
        progress: Called with the steps done and the total.

    Returns:
        What was written, with notes on whatever the format has no place for.

    Raises:
        InvalidInputError: An argument is wrong, or the format cannot hold the buffer.
        NotEnoughDataError: The buffer has no steps to write.
        AlreadyExistsError: The destination exists.
    """
    path, target = path_of(source), Path(destination)
    layout = format.lower() if format else _SUFFIXES.get(target.suffix.lower())
    if layout not in FORMATS:
        came = f"format is {format!r}" if format else f"the name {target.name!r} does not tell the format"
        raise InvalidInputError(f"{came}: pass --format with one of {', '.join(FORMATS)}")
    if env_id and layout != "minari":
        raise InvalidInputError(f"only Minari datasets record an environment, not {layout}")
    video = check_flag("video", video)
    if layout != "lerobot" and (fps is not None or task is not None or not video):
        raise InvalidInputError(f"fps, task and video are for LeRobot datasets, not {layout}")
    if task is not None and not isinstance(task, str):
        raise InvalidInputError(f"task: got {task!r:.80}, expected text")

    def write(draft: Path, buffer: dr.ReplayBuffer) -> Transfer:
        notes: list[str] = []
        if not len(buffer):
            raise NotEnoughDataError(f"{path} is empty")
        needed = ["obs", "next_obs", "action", "reward"] if layout in ("minari", "d4rl") else []
        if missing := [n for n in needed if n not in buffer.fields and not (hindsight and n == "reward")]:
            raise InvalidInputError(f"{layout} needs {', '.join(missing)}, which {path} lacks: export to npz")
        blocks, unknown = plain_blocks(buffer, notes, progress or silent), _unknown_endings(buffer)
        metadata, labels, tally = buffer.metadata, annotations.labels_of(buffer), _Tally()
        if layout not in ("lerobot", "zarr"):
            blocks = without_nul(blocks, layout)
            if lost := [name for name, held in (("the metadata", metadata), ("the labels", labels)) if held]:
                notes.append(f"left out {' and '.join(lost)}, which zarr, lerobot and pack keep")
        elif hindsight and labels:
            labels = {}
            notes.append("left out the labels, since relabelling makes other episodes")
        if hindsight:
            if any(field.is_varying for field in flatten(buffer.fields).values()):
                raise InvalidInputError("fields whose length varies cannot be exported with hindsight")
            blocks = relabelled(blocks, buffer, hindsight, gamma, np.random.default_rng(seed))
            if unknown:
                notes.append(f"left out {unknown:,} last steps whose final observation is unknown")
                unknown = 0
        blocks = map(tally.count, bootstrappable(blocks, notes) if layout == "minari" else blocks)
        if layout == "minari":
            write_minari(draft, target, blocks, env_id)
        elif layout == "lerobot":
            settings = Settings(frame_rate(fps, metadata), task, video, metadata, labels, added_flags(buffer))
            write_lerobot(draft, blocks, settings, notes)
            if "next_obs" in buffer.fields and (finals := tally.episodes - unknown):
                notes.append(f"left out {finals:,} final observations, for which LeRobot has no row")
        elif layout == "zarr":
            write_flat(draft, _unmistakable(blocks, notes), annotations.to_json(metadata, labels))
        elif layout == "npz":
            write_npz(draft, _unmistakable(blocks, notes))
        else:
            _write_d4rl(draft, _unmistakable(blocks, notes), unknown > 0, notes)
        if not tally.steps:
            raise NotEnoughDataError(f"{path} has no step whose next observation is known")
        return Transfer(target, layout, tally.steps, tally.episodes, notes)

    return write_from([path], target, write, overwrite=overwrite, seed=seed)


class _Tally:
    """Counts the steps and episodes that pass through."""

    steps = episodes = 0

    def count(self, rows: Rows) -> Rows:
        self.steps += row_count(rows)
        self.episodes += int(rows[EPISODE_END].sum())
        return rows


def _unknown_endings(buffer: dr.ReplayBuffer) -> int:
    if "has_next" not in buffer.fields:
        return 0
    return sum(int((~batch["has_next"]).sum()) for batch in buffer.scan(fields=["has_next"]))


def _unmistakable(blocks: Iterable[Rows], notes: list[str]) -> Iterator[Rows]:
    """Rename the extra fields, such as robomimic's `dones`, that a reader would take for a standard one."""
    names: dict[KeyPath, KeyPath] = {}
    for rows in blocks:
        if not names:
            names = {key: _plain_name(key, rows.keys()) for key in rows}
            notes.extend(
                f"{label(key)} is written as {label(name)}, since its own name has a meaning"
                for key, name in names.items()
                if name != key
            )
        yield {names[key]: array for key, array in rows.items()}


def _plain_name(key: KeyPath, stored: Collection[KeyPath]) -> KeyPath:
    if meaning(key) == key and key[:1] != DONE:
        return key
    if not any(other[:2] in (("infos",), ("infos", key[0])) for other in stored):
        return ("infos", *key)
    name = key[0]
    while any(other[0] == name for other in stored):
        name = f"source_{name}"
    return (name, *key[1:])


def _write_d4rl(path: Path, blocks: Iterable[Rows], without_next: bool, notes: list[str]) -> None:
    left_out = {"episode_end", "has_next"}
    if without_next:  # D4RL's own way to say that: its readers would bootstrap from a placeholder
        left_out.add("next_obs")
        notes.append("left out next_observations, since some episodes have no final observation")
    with require("h5py", "hdf5").File(path, "w") as file:
        for rows in map(with_cuts_truncated, blocks):
            hdf5.append(
                file, {_d4rl_key(key): array for key, array in rows.items() if key[0] not in left_out}
            )


def _d4rl_key(key: KeyPath) -> KeyPath:
    return (_D4RL_NAMES.get(key[0], key[0]), *key[1:])
