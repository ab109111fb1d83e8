"""Versioned JSON for everything that users store."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import msgspec

from securefed.errors import SecureFedError, StudyError
from securefed.files import PathLike, concerning, read_bytes, write_atomically

Content = TypeVar("Content")


class Stored(ABC):
    """Gives a document its file."""

    _is_private: ClassVar[bool] = False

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
    document = {"format": f"securefed {kind}", "version": version, **msgspec.to_builtins(content)}
    return msgspec.json.format(msgspec.json.encode(document), indent=2).decode() + "\n"


def read_document(kind: str, newest: int, text: str | bytes, schema: type[Content]) -> Content:
    return read_with(kind, newest, text, lambda version, document: msgspec.convert(document, schema))


def read_with(kind: str, newest: int, text: str | bytes, convert: Callable[[int, dict[str, Any]], Content]) -> Content:
    """Hand `convert` the document's version and the rest of its contents."""
    if not isinstance(text, str | bytes):
        raise StudyError(f"expected the text of a {kind} file, not a {type(text).__name__}; read the file first")
    try:
        # Given bytes, json also reads the UTF-16 and byte order marks that Windows tools write.
        document = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text)
        found = document.pop("format", None) if isinstance(document, dict) else None
        if found != f"securefed {kind}":
            other = f" but a {found} file" if isinstance(found, str) and found.startswith("securefed ") else ""
            raise StudyError(f"this is not a securefed {kind} file{other}")
        if (written := document.pop("version", None)) not in range(1, newest + 1):
            raise StudyError(
                f"this {kind} file has version {written!r}, and the latest known is {newest}; upgrade securefed"
            )
        return convert(written, document)
    except SecureFedError:
        raise
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise StudyError(f"this is no {kind} file, or is damaged: {error}") from None
