"""What a transition is made of, and which array stores each part of it."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from diskreplay.arguments import check_flag
from diskreplay.errors import InvalidInputError, require
from diskreplay.nested import KeyPath, flatten, label

from .codecs import Choice, Codec, as_codec, codec_for
from .codecs.base import Frame

MAX_AXES = 24
MAX_LEAVES = 4096
MAX_NESTING = 16
MAX_ROW_BYTES = 1 << 30
MAX_STACK = 1024
MAX_TEXT_BYTES = 1 << 20
MAX_VARYING_BYTES = 1 << 26

_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\.|$)")

FLAGS = ("terminated", "truncated", "has_next")
MEANINGFUL = ("obs", "next_obs", "reward", *FLAGS)
# Batch columns and the keywords of `extend`.
RESERVED = (
    *("id", "discount", "weight", "relabeled", "mask", "is_first", "source"),
    *("env", "priority", "episode_end"),
)
ONE_FLAG_EACH = "where agents or environments end apart, add each one's steps with an env= of its own"
DTYPES = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex(64|128)|str")


def bfloat16() -> np.dtype[Any]:
    return np.dtype(require("ml_dtypes", "bfloat16").bfloat16)


def _dtype_named(dtype: Any) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype == "bfloat16":  # NumPy knows the name once ml_dtypes is imported
        return bfloat16()
    try:
        known = np.dtype(dtype)
        name = "str" if known.kind in "OTU" else known.name
    except TypeError:
        name = repr(dtype)
    if not DTYPES.fullmatch(name):
        raise InvalidInputError(f"got dtype {name}, expected bool, integers, floats, complex numbers or str")
    return np.dtype(object if name == "str" else name)


@dataclass(frozen=True, init=False)
class Field:
    """The shape and dtype of one step's value, and how it is stored.

    Args:
        shape: Up to 24 sizes. The first may be None, for an axis whose length varies from step to step.
        dtype: Bool, integers, floats, "bfloat16" or complex numbers; or `str`, with shape (), for text.
        mutable: Declares that `update` will rewrite it, so that `compress=` leaves it raw.
        codec: None, "zstd" or a `Jpeg`.

    Raises:
        InvalidInputError: For any other shape, dtype or codec.
        MissingExtraError: For bfloat16 without the ml_dtypes package.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    mutable: bool
    codec: Choice = None

    def __init__(
        self,
        shape: int | Sequence[int | None] = (),
        dtype: DTypeLike = np.float32,
        mutable: bool = False,
        codec: Choice = None,
    ) -> None:
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        varying = (None,) * (isinstance(shape, Sequence) and bool(sizes) and sizes[0] is None)
        fixed: tuple[Any, ...] = sizes[len(varying) :]
        if len(sizes) > MAX_AXES or not all(
            isinstance(size, int | np.integer) and size > 0 for size in fixed
        ):
            raise InvalidInputError(
                f"got shape {shape!r:.80}, expected up to {MAX_AXES} positive sizes (or None first)"
            )
        object.__setattr__(self, "shape", (*varying, *map(int, fixed)))
        object.__setattr__(self, "dtype", _dtype_named(dtype))
        object.__setattr__(self, "mutable", check_flag("mutable", mutable))
        object.__setattr__(self, "codec", as_codec(codec))
        if self.nbytes > (limit := MAX_VARYING_BYTES if varying else MAX_ROW_BYTES):
            raise InvalidInputError(f"got {self.nbytes} bytes a step, and the limit is {limit}")
        if self.is_text and sizes:
            raise InvalidInputError(f"got shape {sizes} for text, expected (): one text a step")
        if self.mutable and self.is_blob:
            raise InvalidInputError("a mutable field has a fixed shape of numbers, and no codec")

    @property
    def is_text(self) -> bool:
        return self.dtype == object

    @property
    def is_varying(self) -> bool:
        return None in self.shape

    @property
    def is_blob(self) -> bool:
        """Whether its values take different numbers of bytes on disk."""
        return self.codec is not None or self.is_text or self.is_varying

    @property
    def nbytes(self) -> int:
        """Of a step's value in a batch or, if its length varies, of one item of it."""
        return math.prod(filter(None, self.shape)) * self.dtype.itemsize

    @property
    def dtype_name(self) -> str:
        return "str" if self.is_text else self.dtype.name

    def __str__(self) -> str:
        codec = f" as {self.codec}" if self.codec else ""
        return f"{'mutable ' * self.mutable}{self.dtype_name} {self.shape}{codec}"

    def to_json(self) -> dict[str, Any]:
        entry = {"shape": list(self.shape), "dtype": self.dtype_name, "mutable": self.mutable}
        return entry | {"codec": str(self.codec)} if self.codec else entry


@dataclass(frozen=True)
class FrameStack:
    """Observations are the last `length` frames, joined along their first (0) or last (-1) axis.

    Without `axis`, the stacks are the arrays with such an axis of exactly that size. With it, the size
    may be a multiple. In a dict observation, `keys` names the stacks, or `axis` maps each to its axis.
    """

    length: int
    axis: int | Mapping[str, int] | None = None
    keys: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.length, int | np.integer) or not 1 <= self.length <= MAX_STACK:
            raise InvalidInputError(
                f"frame_stack: got {self.length!r}, expected a length from 1 to {MAX_STACK}"
            )
        axes = self.axis.values() if isinstance(self.axis, Mapping) else [self.axis or 0]
        if any(axis not in (0, -1) for axis in axes):
            raise InvalidInputError(f"frame_stack: got axis {self.axis!r}, expected 0 or -1")
        object.__setattr__(self, "length", int(self.length))
        if self.keys is not None:
            object.__setattr__(self, "keys", (self.keys,) if isinstance(self.keys, str) else tuple(self.keys))

    @property
    def is_explicit(self) -> bool:
        return self.keys is not None or isinstance(self.axis, Mapping)

    def find_axes(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
        """The stack axis of each part of an observation that is a stack."""
        keys = list(self.axis) if isinstance(self.axis, Mapping) else self.keys
        axes = {}
        for key in shapes if keys is None else keys:
            shape = shapes.get(key, ())
            axis = self.axis[key] if isinstance(self.axis, Mapping) else self.axis
            if shape and axis is not None and shape[axis] % self.length == 0:
                axes[key] = axis
            elif shape and axis is None and self.length in (shape[0], shape[-1]):
                axes[key] = 0 if shape[0] == self.length else -1
        if keys is None:  # beside a stack of images, a vector that happens to fit is hardly one
            axes = {key: axis for key, axis in axes.items() if len(shapes[key]) > 1} or axes
        if not axes or (keys is not None and len(axes) < len(keys)):
            raise InvalidInputError(
                f"frame_stack: obs has shape {shapes.get('', shapes)}, expected a first or last axis of "
                f"{self.length}{f' in {list(keys)}' if keys else ''}; for frames joined on channels, "
                f"pass FrameStack({self.length}, axis=0 or -1)"
            )
        return axes


@dataclass(frozen=True)
class Leaf:
    """One stored array. A shared one holds part of `next_obs`, and serves `obs` too."""

    path: KeyPath
    field: Field
    shared: bool = False
    depth: int = 1
    axis: int = 0
    mark: str = dataclasses.field(default="", compare=False)  # see `_with_portable_names`

    @cached_property
    def name(self) -> str:
        """A folder name that any keys map to safely, and no other keys do."""
        first, *others = (re.sub(r"[^A-Za-z0-9_-]|^_|^zarr$", _escape, key) for key in self.path)
        return ".".join([first + self.mark, *others])

    @cached_property
    def paths(self) -> tuple[KeyPath, ...]:
        """The fields that it serves."""
        return (("obs", *self.path[1:]), self.path) if self.shared else (self.path,)

    @cached_property
    def codec(self) -> Codec:
        return codec_for(self.field.codec)

    @cached_property
    def frame(self) -> Frame:
        """One frame of the value, as its user sees it."""
        field = self.field
        if field.is_text or field.is_varying:
            return Frame(None, field.dtype, MAX_TEXT_BYTES if field.is_text else MAX_VARYING_BYTES)
        shape = list(field.shape)
        if self.depth > 1:
            shape[self.axis] //= self.depth
        return Frame(tuple(shape), field.dtype, field.nbytes // self.depth)

    @property
    def value_outer(self) -> int:
        """How many pieces of each frame lie interleaved with the other frames' in a stack."""
        return math.prod(self.field.shape[:-1]) if self.depth > 1 and self.axis else 1

    @cached_property
    def blob_limit(self) -> int:
        """No blob is longer, whatever it holds beside the frame: tables, a header or a camera's metadata."""
        return 2 * self.frame.nbytes + (1 << 20)

    # The rest describes the rows. Those of a blob leaf hold a reference, two words, in each frame's place.

    @cached_property
    def stored(self) -> Field:
        return (
            Field((self.depth, 2) if self.depth > 1 else (2,), np.int64) if self.field.is_blob else self.field
        )

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return (2,) if self.field.is_blob else self.frame.shape or ()

    @property
    def dtype(self) -> str:
        """As Zarr names it. It has no bfloat16, so those bits are stored as integers."""
        return self.stored.dtype.name.replace("bfloat16", "uint16")

    @property
    def frame_bytes(self) -> int:
        return self.stored.nbytes // self.depth

    @property
    def outer(self) -> int:
        return 1 if self.field.is_blob else self.value_outer


def _escape(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def _with_portable_names(leaves: list[Leaf], existing: Container[str]) -> list[Leaf]:
    """Mark each name that Windows reserves, or that differs from an earlier one only in letter case."""
    uses, named = Counter(["zarr.json"]), []
    for leaf in leaves:
        folded = leaf.name.lower()
        if (uses[folded] or _DEVICE.match(folded)) and f"fields/{leaf.name}" not in existing:
            leaf = replace(leaf, mark=f"%FF{uses[folded]}")  # no key's UTF-8 has the byte FF
        uses[folded] += 1
        named.append(leaf)
    return named


class Schema:
    def __init__(
        self, fields: dict[KeyPath, Field], frame_stack: FrameStack | None, existing: Container[str] = ()
    ) -> None:
        """The `existing` arrays of a buffer (the keys of `Manifest.shifts`) keep their names."""
        check_fields(fields)
        self.fields, self.frame_stack = fields, frame_stack
        self.has_blobs = any(field.is_blob for field in fields.values())
        self.names = tuple(dict.fromkeys(path[0] for path in fields))
        obs, next_obs = (
            {path[1:]: field for path, field in fields.items() if path[0] == name}
            for name in ("obs", "next_obs")
        )
        shared = bool(obs and next_obs)
        if shared and obs != next_obs:
            raise InvalidInputError(f"next_obs: got {_outline(next_obs)}, expected {_outline(obs)} as in obs")
        depth, axes = 1, {}
        if frame_stack and frame_stack.length > 1:
            if not shared:
                raise InvalidInputError("frame_stack needs both obs and next_obs")
            depth = frame_stack.length
            shapes = {label(path): () if field.is_varying else field.shape for path, field in obs.items()}
            axes = frame_stack.find_axes(shapes)
        self.leaves = []
        for path, field in fields.items():
            if not shared or path[0] not in ("obs", "next_obs"):
                self.leaves.append(Leaf(path, field))
            elif path[0] == "next_obs":
                key = label(path[1:])
                self.leaves.append(Leaf(path, field, True, depth if key in axes else 1, axes.get(key, 0)))
        self.leaves = _with_portable_names(self.leaves, existing)
        self.leaf_index = {leaf.path: index for index, leaf in enumerate(self.leaves)}
        if shared:
            self.leaf_index |= {("obs", *path): self.leaf_index[("next_obs", *path)] for path in obs}
        for leaf in self.leaves:
            if len(leaf.name) - len(leaf.mark) > 200:
                raise InvalidInputError(f"{label(leaf.path):.60}...: the name is too long to be a folder's")
            try:
                leaf.codec.check(leaf.frame)
            except ValueError as error:
                raise InvalidInputError(f"{label(leaf.paths[0])}: got {leaf.field}, but {error}") from None

    @cached_property
    def stored(self) -> Schema:
        """The schema of the rows, in which blobs are references."""
        if not self.has_blobs:
            return self
        stacks = {
            label(leaf.path[1:]): leaf.axis * (not leaf.field.is_blob)
            for leaf in self.leaves
            if leaf.depth > 1
        }
        fields = {path: self.leaves[self.leaf_index[path]].stored for path in self.fields}
        return Schema(fields, FrameStack(max(leaf.depth for leaf in self.leaves), stacks))


def compressed(schema: Schema, compress: Choice) -> Schema:
    """The schema with this codec on each field that it suits and that has none."""
    codec, fields = codec_for(compress), dict(schema.fields)
    suited = [leaf for leaf in schema.leaves if codec.suits(leaf.frame) and leaf.path[0] != "reward"]
    if codec.is_lossy and not suited:
        raise InvalidInputError(
            f"compress: got {codec}, but none of the fields is an image that it takes ({_outline(fields)}); "
            "stacked frames need frame_stack="
        )
    for leaf in suited:
        if leaf.field.codec is None and not leaf.field.mutable:
            fields |= dict.fromkeys(leaf.paths, replace(leaf.field, codec=codec))
    return Schema(fields, schema.frame_stack)


def _outline(fields: dict[KeyPath, Field]) -> str:
    return ", ".join(f"{label(path)} {field}".strip() for path, field in fields.items())


def check_fields(fields: dict[KeyPath, Field]) -> None:
    if len(fields) > MAX_LEAVES:
        raise InvalidInputError(f"got {len(fields)} arrays a step, and the limit is {MAX_LEAVES}")
    branches = {path[:length] for path in fields for length in range(min(len(path), MAX_NESTING))}
    for path, field in fields.items():
        if not 0 < len(path) <= MAX_NESTING or not all(isinstance(key, str) and key for key in path):
            raise InvalidInputError(f"got keys {path!r:.200}, expected 1 to {MAX_NESTING} non-empty strings")
        name = path[0]
        if path in branches:
            raise InvalidInputError(f"{label(path)}: got both an array and a dict")
        if name in RESERVED:
            raise InvalidInputError(f"{name}: batches or calls use this name themselves; pick another")
        if field.mutable and name in MEANINGFUL:
            raise InvalidInputError(f"{name}: only extra fields can be mutable")
        if field.is_blob and name == "reward":
            raise InvalidInputError(
                f"{label(path)}: got {field}, expected numbers of a fixed shape, and no codec"
            )
        if name in FLAGS and (len(path) > 1 or field != Field((), bool)):
            raise InvalidInputError(f"{label(path)}: got {field}, expected one bool a step; {ONE_FLAG_EACH}")


def declare(fields: Mapping[str, Any]) -> dict[KeyPath, Field]:
    """Read a `fields=` argument, whose leaves are Fields or (shape, dtype) pairs."""
    declared = {}
    for path, value in flatten(fields).items():
        if not isinstance(value, Field) and not (isinstance(value, tuple | list) and len(value) == 2):
            raise InvalidInputError(f"fields: got {value!r} for {path}, expected a Field or (shape, dtype)")
        declared[path] = value if isinstance(value, Field) else Field(*value)
    for path, field in list(declared.items()):
        if path[0] == "obs":
            declared.setdefault(("next_obs", *path[1:]), field)
    check_fields(declared)
    return declared


def earlier_run(root: object) -> str:
    return f"{root} holds an earlier run, which fixed its fields: to start another, give it a path of its own"
