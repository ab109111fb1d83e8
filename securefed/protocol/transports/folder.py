"""Messages as files in a shared, synced or hand-carried folder, for sites that may open no port.

A file's name means nothing to its reader, who goes by the authenticated contents. So half-copied, duplicated, stale and
stray files are simply passed over.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from securefed.errors import SecureFedError, StudyError, warn
from securefed.files import PathLike, read_bytes, write_atomically
from securefed.protocol.envelopes import HEADER, MAGIC, Header, split
from securefed.protocol.study import BaseStudy
from securefed.protocol.transports.outbox import Outbox
from securefed.protocol.transports.waiting import Awaited, Patience

POLL_SECONDS = 0.1
_SUFFIX = ".sfm"

_FileState = tuple[int, int] | None


class Folder:
    """One party's view of the folder."""

    def __init__(self, path: PathLike, study: BaseStudy, reader: str) -> None:
        self.path, self._study, self._reader = Path(path), study, study.numbers[reader]
        self._seen: dict[Path, _FileState] = {}
        self._reported: dict[Path, str] = {}
        self._written: dict[Path, _FileState] = {}
        if not self.path.is_dir():
            raise StudyError(f"the folder {path} does not exist; make it, or check that it is mounted")

    def put(self, message: bytes, will_do: Callable[[bytes], bool] = lambda found: False) -> Path:
        """Write a message, unless its file holds it already, or holds other bytes that `will_do`."""
        path, is_there = self.path / f"{Header.of(message).label}{_SUFFIX}", False
        with suppress(SecureFedError):
            is_there = path.is_file() and ((found := self._read(path)) == message or will_do(found))
        if not is_there:  # writing it again would only make a synced folder copy it again
            write_atomically(path, message)
        self._written[path] = _state(path)
        return path

    def has_lost(self, path: Path) -> bool:
        """Say whether a file that was put here has since been deleted or changed."""
        return self.path.is_dir() and _state(path) != self._written[path]

    def arrivals(self, check: Callable[[bytes], object] = lambda message: None) -> Iterator[tuple[Path, bytes]]:
        """Yield each whole message for the reader that passes the check, once for each state of its file."""
        for path, header in self._headers():
            is_for_another = header.recipient != self._reader and header.study == self._study.hash
            if is_for_another or self._seen.get(path) == (state := _state(path)):
                continue
            try:
                message = self._read(path)  # if this fails it is tried again, since a repair leaves the state as it is
                self._seen[path] = state
                split(self._study, message)
                check(message)
            except SecureFedError as error:
                if error.code != "truncated":  # else it is still on its way
                    self.pass_over(path, error.advice)
            else:
                yield path, message

    def remove_all_but(self, question: bytes) -> None:
        """Delete the study's files of every other sum."""
        for path, header in self._headers():
            if header.study == self._study.hash and header.question != question:
                with suppress(OSError):
                    path.unlink()

    def pass_over(self, path: Path, reason: str) -> None:
        """Warn of a file, once for each reason, unless it was tidied away in the meantime."""
        if self._reported.get(path) != reason and (path.exists() or path.is_symlink()):
            self._reported[path] = reason
            warn(f"{path.name} was passed over: " + reason)

    def _headers(self) -> Iterator[tuple[Path, Header]]:
        for path in self._listing():
            try:
                if not path.is_file():
                    self.pass_over(path, "it cannot be read, since it is no ordinary file")
                    continue
                with path.open("rb") as file:
                    start = file.read(HEADER.size)
            except OSError as error:
                self.pass_over(path, f"it cannot be read ({error.strerror}); check its permissions")
                continue
            if not start.startswith(MAGIC[: len(start)]):
                self.pass_over(path, "it cannot be read as a message; if it should be one, copy it again")
            elif len(start) == HEADER.size:
                yield path, Header.of(start)

    def _listing(self) -> list[Path]:
        try:
            # A Mac leaves a hidden twin of each file on a memory stick.
            listed = sorted(path for path in self.path.iterdir() if path.suffix == _SUFFIX and path.name[0] != ".")
        except OSError as error:
            if self.path not in self._reported:
                self._reported[self.path] = ""
                warn(f"the folder {self.path} cannot be read ({error.strerror}); check that it is mounted")
            return []
        self._reported.pop(self.path, None)
        self._seen = {path: self._seen[path] for path in listed if path in self._seen}
        return listed

    def _read(self, path: Path) -> bytes:
        return read_bytes(path, self._study.max_message_bytes)


class FolderTransport:
    """The coordinator's end.

    Args:
        timeout: The seconds to wait for each exchange; 0 takes one look.
        grace: Once enough parties have answered, wait only so many seconds for the rest.
    """

    def __init__(
        self, folder: PathLike, study: BaseStudy, timeout: float = math.inf, grace: float | None = None
    ) -> None:
        self._path, self._study, self._timeout, self._grace = folder, study, timeout, grace
        self._open()

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        if not requests:
            return
        folder, awaited, patience = self._open(), Awaited(self._study), Patience(requests, self._timeout, self._grace)
        paths: dict[str, Path] = {}

        # The transport has no key of its own.
        check = requests.check if isinstance(requests, Outbox) else partial(split, self._study)

        def is_sound(message: bytes) -> bool:
            split(self._study, message)
            check(message)
            return True

        def send(party: str) -> bytes:
            request = requests[party]
            # A request is sealed anew each time, so any sound file of its length is as good.
            paths[party] = folder.put(request, lambda found: len(found) == len(request) and is_sound(found))
            return request

        for party in requests:
            awaited.expect(party, request := send(party))
        folder.remove_all_but(Header.of(request).question)
        while True:
            yield from (message for _, message in folder.arrivals(check) if awaited.take(message))
            if not awaited.parties or patience.is_over:
                return
            time.sleep(POLL_SECONDS)
            for party in awaited.parties:
                if folder.has_lost(paths[party]):
                    send(party)

    def _open(self) -> Folder:
        return Folder(self._path, self._study, self._study.coordinator.name)


def _state(path: Path) -> _FileState:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
