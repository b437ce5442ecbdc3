"""Rewriting the fields of stored steps, and adding fields to them."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInputError, ReadOnlyError
from diskreplay.nested import KeyPath, label, unflatten
from diskreplay.storage.blobs import forms
from diskreplay.storage.encodings.inputs import as_array, conform_value
from diskreplay.storage.format import manifest
from diskreplay.storage.schema import Field, Leaf, Schema, check_fields
from diskreplay.storage.writing_store import WritableStore

from .rowstate.follower import RowStates
from .rowstate.overlays import Overlay
from .rowstate.updates import check_rewritable, is_unsized, unsized_rows

Values = dict[KeyPath, np.ndarray]  # for each field, a row for each step


def _by_field(
    given: Mapping[str, Any], fields: Collection[KeyPath], prefix: KeyPath = ()
) -> dict[KeyPath, Any]:
    """Like `flatten`, but it opens only the dicts that lead to these fields: a varying value is one too."""
    leaves: dict[KeyPath, Any] = {}
    for key, value in given.items():
        path = (*prefix, key)
        if (
            isinstance(value, Mapping)
            and path not in fields
            and any(each[: len(path)] == path for each in fields)
        ):
            leaves |= _by_field(value, fields, path)
        else:
            leaves[path] = value
    return leaves


def _rows(leaf: Leaf, value: Any, lead: tuple[int, ...]) -> np.ndarray:
    name, field = label(leaf.path), leaf.field
    if not is_unsized(field):
        return conform_value(name, as_array(name, value), field, lead).reshape(-1, *field.shape)
    if isinstance(value, str) and field.is_text:  # one text stands for all
        return _rows(leaf, [value], (1,)).repeat(math.prod(lead), axis=0)
    if field.is_varying and len(lead) > 1:
        if not isinstance(value, Mapping) or any(
            np.shape(part)[: len(lead)] != lead for part in value.values()
        ):
            raise InvalidInputError(f"{name}: expected 'values' and 'length' with the leading axes {lead}")
        count = math.prod(lead)
        value = {key: np.reshape(part, (count, *np.shape(part)[len(lead) :])) for key, part in value.items()}
        lead = (count,)
    return unsized_rows(name, [frames[0] for frames in forms.conformed(name, value, leaf, lead)])


def conformed(schema: Schema, given: Mapping[str, Any], lead: tuple[int, ...]) -> Values:
    """A caller's values as they are written. `lead` is the shape of the ids."""
    values = {}
    for path, value in _by_field(given, schema.fields).items():
        if path not in schema.fields:
            raise InvalidInputError(
                f"{'/'.join(map(str, path))}: there is no such field among "
                f"{list(map(label, schema.fields))!s:.2000}; add_field makes one"
            )
        check_rewritable(leaf := schema.leaves[schema.leaf_index[path]], label(path))
        values[path] = _rows(leaf, value, lead)
    if not values:
        raise InvalidInputError("got no fields, expected some such as reward=...")
    return values


def overlays_for(states: RowStates, values: Values) -> dict[KeyPath, Overlay]:
    """The overlay to write each of these to, which is made if need be."""
    return {
        path: states.field_overlay(path, rows.nbytes // len(rows))
        for path, rows in values.items()
        if len(rows)
    }


def rewrite(states: RowStates, ids: np.ndarray, values: Values) -> None:
    """Whatever can be refused comes before the first value is written."""
    overlays = overlays_for(states, values)
    plans = {path: overlay.plan(ids) for path, overlay in overlays.items()}
    afterwards = [states.plan_rewards(ids, values[path]) for path in overlays if path == ("reward",)]
    for path, overlay in overlays.items():
        rows = values[path]
        if missing := overlay.size.value_bytes - rows.nbytes // len(rows):
            rows = np.pad(rows, [(0, 0), (0, missing)])
        overlay.write(ids, plans[path][0], rows)
    for step in afterwards:
        step()
    states.tally.stale_updates += max((stale for _, stale in plans.values()), default=0)


def add_fields(store: WritableStore, fields: dict[KeyPath, Field], check: Callable[[Schema], None]) -> None:
    """`check` refuses fields that the handle's settings cannot work with."""
    store.check_in_place()
    with manifest.changing(store.root) as settings:
        known = (settings.schema.fields if settings.schema else settings.declared) | settings.added
        for path, field in fields.items():
            if known.get(path, field) != field:
                raise InvalidInputError(f"{label(path)}: got {field}, but the buffer has it as {known[path]}")
            if path not in known:
                check_rewritable(Leaf(path, field))
                if field.codec:
                    raise InvalidInputError(f"{label(path)}: got {field}, but an added field has no codec")
                settings.added[path] = field
        check_fields(known | settings.added)
        Schema(settings.added | {("obs",): Field()}, None)  # which refuses a name that no folder can have
        if schema := settings.whole_schema():
            check(schema)
    store.refresh()


def split_added(
    store: WritableStore, values: Mapping[str, Any], has_axis: bool
) -> tuple[dict[str, Any], Values]:
    """The values of a call to `add` that go to the log, and those of added fields."""
    added = store.manifest.added
    given = _by_field(values, added)
    if not (paths := given.keys() & added.keys()):
        return dict(values), {}
    if store.name is not None:
        raise ReadOnlyError(
            f"{label(min(paths))}: only the handle opened without a writer= name gives values to an added "
            "field; leave it out here, and call update there"
        )
    logged = unflatten((path, value) for path, value in given.items() if path not in added)
    lead = (forms.count_steps(logged),) if has_axis else ()
    return logged, {path: _rows(Leaf(path, added[path]), given[path], lead) for path in paths}
