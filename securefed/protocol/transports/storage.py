"""What an exchange folder needs from the place that keeps its files, and that place on a local or mounted disk."""

import errno
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from securefed.errors import InputError, StudyError
from securefed.files import PathLike, WriteError, read_bytes, write_atomically

Stamp = tuple[int, object] | None
"""A file's size, and its time or tag. A new stamp means new contents, but the same stamp proves nothing."""

# Waiting does not cure these. Other errors come and go with a network drive or a sync client.
_LASTING_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EISDIR)


class OutageError(StudyError):
    """The storage cannot be reached just now. A party waits for it as long as it would wait for a message."""

    code = "outage"


class Storage(ABC):
    """A flat set of named files. While the storage cannot be reached, `listing` and `write` raise `OutageError`."""

    shortest_pause: ClassVar[float]
    """The seconds between two listings while messages arrive."""
    longest_pause: ClassVar[float]
    """The seconds between two listings after a long silence."""
    stamp_trusted_for: ClassVar[float]
    """After how many seconds a file is first read again, although its stamp has not changed."""

    @abstractmethod
    def check(self) -> None:
        """Raise `StudyError` if the storage is given wrongly, such as by a mistyped path or wrong credentials."""

    @abstractmethod
    def listing(self) -> dict[str, Stamp]:
        """Return the stamp of every file, by its name."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes | None:
        """Return a file's bytes, or None if it is missing. Raise `InputError` if it is unreadable or past the limit."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> Stamp:
        """Write a whole file. Return its stamp if that is known to belong to these very bytes, and otherwise None."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, if it exists and may be deleted."""


class Directory(Storage):
    """A folder of the file system, which may be mounted over a network, synced or carried by hand."""

    shortest_pause = 0.05
    longest_pause = 2.0
    stamp_trusted_for = 1.0  # SFTP keeps times in whole seconds, and FAT in even ones

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)

    def __str__(self) -> str:
        return str(self._path)

    def check(self) -> None:
        if self._path.is_file():
            raise StudyError(f"{self} is a file, and not a folder; give the folder in which to exchange messages")
        if not self._path.is_dir():
            raise StudyError(f"the folder {self} does not exist; make it, or check that it is mounted")

    def listing(self) -> dict[str, Stamp]:
        try:
            with os.scandir(self._path) as entries:
                return {entry.name: _stamp_of(entry) for entry in entries}
        except OSError as error:
            raise self._outage(error) from None

    def read(self, name: str, limit: int) -> bytes | None:
        path = self._path / name
        try:
            if not os.path.isfile(path):  # noqa: PTH113  (unlike `Path.is_file`, this never raises)
                raise InputError("it cannot be read, since it is not an ordinary file")
            return read_bytes(path, limit)
        except InputError:
            if os.path.lexists(path):
                raise
            return None

    def write(self, name: str, data: bytes) -> Stamp:
        try:
            write_atomically(self._path / name, data)
        except WriteError as error:
            if error.cause.errno in _LASTING_ERRORS:
                raise
            raise self._outage(error.cause) from None
        return None  # the file may have been damaged before we could look at its stamp

    def delete(self, name: str) -> None:
        with suppress(OSError):
            (self._path / name).unlink()

    def _outage(self, error: OSError) -> OutageError:
        return OutageError(f"the folder {self} cannot be used ({error.strerror}); check that it is mounted")


def _stamp_of(entry: os.DirEntry[str]) -> Stamp:
    try:
        status = entry.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
