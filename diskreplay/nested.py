"""Nested dicts of arrays, as observations and batches are."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from .errors import NotFoundError

KeyPath = tuple[str, ...]
Batch = dict[str, Any]


def label(path: KeyPath) -> str:
    """A leaf's name as people type and read it: `obs/image`."""
    return "/".join(path)


def flatten(tree: Mapping[str, Any], prefix: KeyPath = ()) -> dict[KeyPath, Any]:
    """The leaves of a nested dict, by their paths of keys."""
    leaves = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            leaves.update(flatten(value, (*prefix, key)))
        else:
            leaves[(*prefix, key)] = value
    return leaves


def leaf_at(tree: Mapping[str, Any], path: KeyPath) -> Any:
    return reduce(getitem, path, tree)


def select_leaves(fields: Mapping[str, Any], names: Iterable[str] | None = None) -> dict[KeyPath, Any]:
    """The leaves that `names` name, or that lie under them. None selects all."""
    leaves = flatten(fields)
    if names is None:
        return leaves
    selected = {}
    for name in [names] if isinstance(names, str) else names:
        found = {path: leaf for path, leaf in leaves.items() if f"{label(path)}/".startswith(f"{name}/")}
        if not found:
            known = ", ".join(map(label, leaves)) or "none yet"
            raise NotFoundError(f"there is no field {name!r}; the fields are: {known}")
        selected.update(found)
    return selected


def unflatten(leaves: Iterable[tuple[KeyPath, Any]]) -> Batch:
    """The nested dict that has these (path, leaf) pairs."""
    tree: Batch = {}
    for path, value in leaves:
        branch = tree
        if len(path) == 2 and path[0] in tree:  # the usual nesting, without the loop
            branch = tree[path[0]]
        elif len(path) > 1:
            for key in path[:-1]:
                branch = branch.setdefault(key, {})
        branch[path[-1]] = value
    return tree


def nester(paths: Sequence[KeyPath]) -> Callable[[list[Any]], Batch]:
    """`unflatten` for leaves that always come in this order, with the work on their paths done once."""
    if not paths or max(map(len, paths)) > 2:
        return lambda leaves: unflatten(zip(paths, leaves, strict=True))
    fields = unflatten(zip(paths, range(len(paths)), strict=True))
    plain = {name: 0 if isinstance(place, dict) else place for name, place in fields.items()}
    outer = list(plain.items())
    dicts = [(name, list(at.items())) for name, at in fields.items() if isinstance(at, dict)]

    def nest(leaves: list[Any]) -> Batch:
        tree = {name: leaves[place] for name, place in outer}
        for name, inner in dicts:
            tree[name] = {key: leaves[place] for key, place in inner}
        return tree

    return nest


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of `tree`, together with the same leaf of each of `others`."""
    if not isinstance(tree, dict):
        return function(tree, *others)
    if others:
        return {key: map_leaves(function, tree[key], *(other[key] for other in others)) for key in tree}
    return {  # every batch that becomes tensors comes through here, so a leaf is spared the call
        key: map_leaves(function, value) if isinstance(value, dict) else function(value)
        for key, value in tree.items()
    }
