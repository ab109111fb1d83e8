"""A transport that passes messages as files in a shared, synced or hand-carried folder. No party opens a port.

A reader goes by a file's authenticated contents, and never by its name. So a file that is half copied, duplicated, out
of date or unrelated is simply skipped.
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
"""A file's size and time of modification, or None if the file is missing."""


class Folder:
    """One party's view of the exchange folder. It remembers which files the party has read and written."""

    def __init__(self, path: PathLike, study: BaseStudy, reader: str) -> None:
        self.path = Path(path)
        self._study = study
        self._reader = study.numbers[reader]
        self._seen: dict[Path, _FileState] = {}
        self._reported: dict[Path, str] = {}
        self._written: dict[Path, _FileState] = {}
        if not self.path.is_dir():
            raise StudyError(f"the folder {path} does not exist; make it, or check that it is mounted")

    def put(self, message: bytes, is_equivalent: Callable[[bytes], bool] = lambda found: False) -> Path:
        """Write a message to its file, and return the file's path.

        The file is left as it is if it already holds the message, or bytes that `is_equivalent` accepts. Rewriting it
        would only make a synced folder copy it again.
        """
        path = self.path / f"{Header.of(message).label}{_SUFFIX}"
        is_there = False
        with suppress(SecureFedError):
            if path.is_file():
                found = self._read(path)
                is_there = found == message or is_equivalent(found)
        if not is_there:
            write_atomically(path, message)
        self._written[path] = _state(path)
        return path

    def has_lost(self, path: Path) -> bool:
        """Say whether a file that this party wrote has since been deleted or changed."""
        return self.path.is_dir() and _state(path) != self._written[path]

    def arrivals(self, check: Callable[[bytes], object] = lambda message: None) -> Iterator[tuple[Path, bytes]]:
        """Yield each complete message for this party that passes `check`. A file is read again only if it changes."""
        for path, header in self._headers():
            is_for_another = header.recipient != self._reader and header.study == self._study.hash
            if is_for_another:
                continue
            state = _state(path)
            if self._seen.get(path) == state:
                continue
            try:
                # A file that cannot be read is not marked as seen, since repairing its permissions changes no state.
                message = self._read(path)
                self._seen[path] = state
                split(self._study, message)
                check(message)
            except SecureFedError as error:
                if error.code != "truncated":  # a truncated file is probably still being copied
                    self.pass_over(path, error.advice)
            else:
                yield path, message

    def remove_all_but(self, question: bytes) -> None:
        """Delete this study's message files, except those for the question with this hash."""
        for path, header in self._headers():
            if header.study == self._study.hash and header.question != question:
                with suppress(OSError):
                    path.unlink()

    def pass_over(self, path: Path, reason: str) -> None:
        """Warn that a file is skipped. Warn only once for each reason, and not if the file has been deleted since."""
        if self._reported.get(path) != reason and (path.exists() or path.is_symlink()):
            self._reported[path] = reason
            warn(f"{path.name} was passed over: " + reason)

    def _headers(self) -> Iterator[tuple[Path, Header]]:
        for path in self._listing():
            try:
                if not path.is_file():
                    self.pass_over(path, "it cannot be read, since it is not an ordinary file")
                    continue
                with path.open("rb") as file:
                    start = file.read(HEADER.size)
            except OSError as error:
                self.pass_over(path, f"it cannot be read ({error.strerror}); check its permissions")
                continue
            if not start.startswith(MAGIC[: len(start)]):
                self.pass_over(path, "it cannot be read as a securefed message; if it should be one, copy it again")
            elif len(start) == HEADER.size:
                yield path, Header.of(start)

    def _listing(self) -> list[Path]:
        try:
            # Hidden files are left out, since macOS writes a "._NAME" beside each file on a memory stick.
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
    """The coordinator's end of an exchange folder. It writes each request as a file, and waits for the answers' files.

    Args:
        timeout: How many seconds to wait for each round's answers. With 0, the folder is checked once.
        grace: Once enough parties have answered, wait only this many more seconds for the rest.
    """

    def __init__(
        self, folder: PathLike, study: BaseStudy, timeout: float = math.inf, grace: float | None = None
    ) -> None:
        self._path = folder
        self._study = study
        self._timeout = timeout
        self._grace = grace
        self._open()  # raises now if the folder does not exist

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        if not requests:
            return
        folder = self._open()
        awaited = Awaited(self._study)
        patience = Patience(requests, self._timeout, self._grace)
        paths: dict[str, Path] = {}

        # The transport has no key, so it can authenticate a message only through the coordinator's `Outbox`.
        check = requests.check if isinstance(requests, Outbox) else partial(split, self._study)

        def is_valid(message: bytes) -> bool:
            split(self._study, message)
            check(message)
            return True

        def send(party: str) -> bytes:
            request = requests[party]
            # Sealing gives other bytes each time, so a valid file of the same name and length is the same request.
            paths[party] = folder.put(request, lambda found: len(found) == len(request) and is_valid(found))
            return request

        for party in requests:
            request = send(party)
            awaited.expect(party, request)
        folder.remove_all_but(Header.of(request).question)
        while True:
            for _, message in folder.arrivals(check):
                if awaited.take(message):
                    yield message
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
