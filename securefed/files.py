"""Reads and writes whole files, with errors that name them."""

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


@contextmanager
def concerning(what: object) -> Iterator[None]:
    """Start the message of any error with the file, site or column that it is about."""
    try:
        yield
    except SecureFedError as error:
        error.args = (f"{what}: " + error.advice,)
        raise


def read_bytes(path: PathLike, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with Path(path).open("rb") as file:
            # A pipe has no size to ask for.
            data = b"" if (size := os.fstat(file.fileno()).st_size) > limit else file.read(size or limit + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"it cannot be read ({getattr(error, 'strerror', error)}); check the path") from None
    if max(size, len(data)) > limit:
        raise InputError(f"it is larger than the limit of {limit >> 20:,} MiB; export less")
    return data


def write_atomically(path: PathLike, data: bytes, *, private: bool = False, replace: bool = True) -> None:
    """Write so that the file is, even after a crash, either whole or as it was."""
    path = Path(path)
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            file.write(data)
            flush_to_disk(file)
        if not replace:
            path.touch(0o600 if private else 0o666, exist_ok=False)  # claims the name, or fails
        _replace(draft, path)
        _sync_folder(path.parent)
    except FileExistsError:
        raise InputError(f"{path} exists already and is never overwritten; choose another name") from None
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} cannot be written ({error.strerror}); check the folder and its free space", "io")


def flush_to_disk(file: BinaryIO) -> None:
    """Return only when what was written would survive a power cut."""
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

        # There, fsync leaves the data in the drive's own cache. Network drives do not offer more.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _replace(draft: Path, path: Path) -> None:
    # Windows refuses while a reader, a virus scanner or a sync client has either file open.
    for pause in _REPLACE_PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(pause)
    draft.replace(path)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some shared folders cannot do it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
