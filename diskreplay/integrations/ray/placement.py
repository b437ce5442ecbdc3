"""Tying each shard to the node whose disk holds it, through a Ray resource."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray

from diskreplay.errors import InvalidInputError
from diskreplay.sampling.samplers import check_whole

from .shard import shard_folder

MAX_SHARDS = 512


def on_node(resource: str) -> dict[str, Any]:
    return {"num_cpus": 0, "resources": {resource: 0.001}}


def _folders_in(root: Path) -> set[Path]:
    return set(root.glob("shard-*[0-9]"))


def place(root: Path, shards: int | Sequence[str] | None) -> list[str]:
    """A resource for each shard. Unless they are named, shards go where their folders are, or in turn."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    if isinstance(shards, Sequence) and not isinstance(shards, str):
        check_whole("the number of shards", len(shards), 1, MAX_SHARDS)
        for resource in shards:
            if not any(resource in node["Resources"] for node in alive):
                raise InvalidInputError(f"shards: got {resource!r}, which is no live node's resource")
        return list(shards)
    # Unlike its id, a node's address outlasts a reboot.
    nodes = sorted({f"node:{node['NodeManagerAddress']}" for node in alive})
    listings = [ray.remote(_folders_in).options(**on_node(node)).remote(root) for node in nodes]
    held = dict(zip(nodes, ray.get(listings), strict=True))
    existing = set().union(*held.values())
    count = check_whole("shards", (len(existing) or len(nodes)) if shards is None else shards, 1, MAX_SHARDS)
    folders = [shard_folder(root, index) for index in range(count)]
    if left_out := sorted(existing - set(folders)):
        raise InvalidInputError(
            f"shards: {count} would leave out {left_out[-1]}; is a node missing, or is the number too small?"
        )
    choices = ([node for node in nodes if folder in held[node]] or nodes for folder in folders)
    return [candidates[index % len(candidates)] for index, candidates in enumerate(choices)]
