"""Reads and writes whole files safely, and turns the system's errors into ones that say what to do."""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from securefed.errors import InputError, SecureFedError

MAX_FILE_BYTES = 2**30
_REPLACE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)  # seconds

PathLike = str | os.PathLike[str]


class WriteError(InputError):
    """A file could not be written. `cause` is the system's own error."""

    code = "io"
    cause: OSError


@contextmanager
def concerning(what: object) -> Iterator[None]:
    """Put `what` in front of the message of any securefed error in the block, as in `north.csv: it cannot be read`."""
    try:
        yield
    except SecureFedError as error:
        error.args = (f"{what}: " + error.advice,)
        raise


def read_bytes(path: PathLike, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read a whole file. Call it inside `concerning(path)`, because its errors do not name the file."""
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A pipe reports a size of 0. Reading one byte past the limit then shows whether it is too long.
            data = b"" if size > limit else file.read(size or limit + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"it cannot be read ({getattr(error, 'strerror', error)}); check the path") from None
    if max(size, len(data)) > limit:
        raise InputError(f"it is larger than the limit of {limit >> 20:,} MiB; export fewer rows or columns")
    return data


def write_atomically(path: PathLike, data: bytes, *, private: bool = False, replace: bool = True) -> None:
    """Write a file so that, even after a crash, it either has all the new data or is as it was.

    Args:
        private: Let only the owner read the file.
        replace: If False, refuse to overwrite an existing file.
    """
    path = Path(path)
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    mode = 0o600 if private else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            flush_to_disk(file)
        if not replace:
            path.touch(mode, exist_ok=False)  # claims the name, or fails if it is taken
        _replace(draft, path)
        _sync_folder(path.parent)
    except FileExistsError:
        raise InputError(f"{path} exists already and is never overwritten; choose another name") from None
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def unwritable(path: Path, error: OSError) -> WriteError:
    explained = WriteError(f"{path} cannot be written ({error.strerror}); check the folder and its free space")
    explained.cause = error
    return explained


def flush_to_disk(file: BinaryIO) -> None:
    """Wait until everything written to the file would survive a power cut."""
    file.flush()
    _sync(file.fileno())


def make_folder(path: Path, mode: int = 0o777) -> None:
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the folder {path} cannot be made ({error.strerror}); check the path") from None


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync leaves the data in the drive's own cache. Network drives refuse this stronger call.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _replace(draft: Path, path: Path) -> None:
    # Windows refuses while a reader, a virus scanner or a sync client has either file open, so retry for a while.
    if sys.platform == "win32":
        for pause in _REPLACE_PAUSES:
            with suppress(PermissionError):
                draft.replace(path)
                return
            time.sleep(pause)
    draft.replace(path)


def _sync_folder(folder: Path) -> None:
    """Make a rename in this folder survive a power cut."""
    with suppress(OSError):  # Windows and some shared folders cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
