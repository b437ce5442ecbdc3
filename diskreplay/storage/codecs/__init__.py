"""Turning one frame into fewer bytes and back: a file for each codec.

It hides the compression libraries, and may import only the package's plain modules, such as `errors`.
To add a codec, subclass `Codec` in a new file and list it in `_BY_NAME`.
"""

from diskreplay.errors import InvalidInputError

from .base import Codec
from .jpeg import Jpeg
from .zstd import Zstd

_BY_NAME: dict[str, type[Codec]] = {"none": Codec, "zstd": Zstd, "jpeg": Jpeg}

# How users and `Field.codec` name a codec: one without settings goes by its name.
Choice = str | Codec | None


def codec_for(choice: Choice) -> Codec:
    """The codec for None, a Codec, or a spelling such as "none", "zstd", "jpeg" and "jpeg:80"."""
    if isinstance(choice, Codec):
        return choice
    name, *settings = str(choice).strip().lower().split(":")
    try:
        return _BY_NAME[name](*map(int, settings))
    except InvalidInputError:
        raise
    except KeyError, TypeError, ValueError:
        raise InvalidInputError(
            f"compress: got {choice!r:.80}, expected one of {', '.join(_BY_NAME)} or jpeg:QUALITY"
        ) from None


def as_codec(choice: Choice) -> Choice:
    """The usual form of a choice: None, "zstd" or a `Jpeg`."""
    codec = codec_for(choice)
    return None if codec == Codec() else codec if vars(codec) else str(codec)
