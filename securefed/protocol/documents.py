"""The JSON files in which users store studies, keys and results. Each file names its format and its version."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import msgspec

from securefed.errors import SecureFedError, StudyError
from securefed.files import PathLike, concerning, read_bytes, write_atomically

Content = TypeVar("Content")


class Stored(ABC):
    """A base class that adds `save` and `load` to any class that has `to_json` and `from_json`."""

    _is_private: ClassVar[bool] = False
    """Whether only the file's owner may read it."""

    @abstractmethod
    def to_json(self) -> str: ...

    @classmethod
    @abstractmethod
    def from_json(cls, text: str | bytes) -> Self: ...

    def save(self, path: PathLike) -> None:
        """Write a new file. An existing one is never overwritten."""
        write_atomically(path, self.to_json().encode(), private=self._is_private, replace=False)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with concerning(path):
            return cls.from_json(read_bytes(path, 1 << 26))


def write_document(kind: str, version: int, content: Any) -> str:
    """Return the JSON text of a file of this kind, such as "study", with the fields of `content`."""
    document = {"format": f"securefed {kind}", "version": version, **msgspec.to_builtins(content)}
    return msgspec.json.format(msgspec.json.encode(document), indent=2).decode() + "\n"


def read_document(kind: str, newest: int, text: str | bytes, content_type: type[Content]) -> Content:
    """Read a file of this kind, of any version up to `newest`, whose fields are those of `content_type`."""
    return read_with(kind, newest, text, lambda version, document: msgspec.convert(document, content_type))


def read_with(kind: str, newest: int, text: str | bytes, convert: Callable[[int, dict[str, Any]], Content]) -> Content:
    """Check a file's kind and version, and return what `convert` makes of that version and the other fields."""
    if not isinstance(text, str | bytes):
        raise StudyError(f"expected the text of a {kind} file, not a {type(text).__name__}; read the file first")
    try:
        # Given bytes, json also reads the UTF-16 and byte order marks that Windows tools write.
        document = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text)
        _check_format(kind, document.pop("format", None) if isinstance(document, dict) else None)
        version = document.pop("version", None)
        if version not in range(1, newest + 1):
            raise StudyError(
                f"this {kind} file has version {version!r}, and the latest known is {newest}; upgrade securefed"
            )
        return convert(version, document)
    except SecureFedError:
        raise
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise StudyError(f"this is not a {kind} file, or it is damaged: {error}") from None


def _check_format(kind: str, found: object) -> None:
    if found == f"securefed {kind}":
        return
    if isinstance(found, str) and found.startswith("securefed "):
        raise StudyError(f"this is not a securefed {kind} file but a {found} file")
    raise StudyError(f"this is not a securefed {kind} file")
