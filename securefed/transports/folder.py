"""Messages as files in a shared, synced or hand-carried folder, for sites that may open no port.

A file's name means nothing to its reader, who goes by the signed contents. So half-copied, duplicated, stale and
stray files are simply passed over.
"""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from securefed import progress
from securefed.errors import CohortError, MessageError, ProtocolError, SecureFedError, StudyError, quoted, warn
from securefed.federation.envelopes import HEADER, MAGIC, Envelope, Header, Kind, split
from securefed.federation.study import Study
from securefed.files import PathLike, read_bytes, write_atomically

_POLL_SECONDS = 0.1
_SUFFIX = ".sfm"
_ANSWERS = {Kind.ASK: (Kind.UPLOAD, Kind.REFUSAL), Kind.COLLECT: (Kind.REPLY,)}


class _Folder:
    def __init__(self, path: PathLike, study: Study, reader: str) -> None:
        self.path, self._study, self._reader = Path(path), study, study.numbers[reader]
        self._seen: set[tuple[Path, int, int]] = set()
        if not self.path.is_dir():
            raise StudyError(f"the folder {path} does not exist; make it, or check that it is mounted")

    def put(self, message: bytes) -> Path:
        header = Header.of(message)
        route = f"{Kind(header.kind).name.lower()}-{header.sender}-to-{header.recipient}"
        path = self.path / f"{header.study.hex()[:8]}-{header.question.hex()[:12]}-{route}{_SUFFIX}"
        # A request is sealed anew each time, and rewriting it would only make a synced folder copy it again.
        with suppress(SecureFedError):
            if path.is_file() and (kept := self._read(path)) and split(self._study, kept) and len(kept) == len(message):
                return path
        write_atomically(path, message)
        return path

    def arrivals(self) -> Iterator[tuple[Path, list[Envelope], bytes]]:
        """Yield each authentic message for the reader, once for each state of its file."""
        for path, header in self.headers():
            with suppress(OSError):  # it went away while we looked
                status = path.stat()
                if (state := (path, status.st_size, status.st_mtime_ns)) in self._seen:
                    continue
                self._seen.add(state)
                if header.recipient != self._reader and header.study == self._study.hash:
                    continue
                try:
                    envelopes = split(self._study, message := self._read(path))
                except SecureFedError as error:
                    _pass_over(path, error)
                else:
                    yield path, envelopes, message

    def headers(self) -> Iterator[tuple[Path, Header]]:
        for path in sorted(self.path.glob(f"*{_SUFFIX}")):
            with suppress(OSError):
                if path.is_file():
                    with path.open("rb") as file:
                        start = file.read(HEADER.size)
                    if start.startswith(MAGIC) and len(start) == HEADER.size:
                        yield path, Header.of(start)

    def _read(self, path: Path) -> bytes:
        return read_bytes(path, self._study.max_message_bytes)


class FolderTransport:
    """The coordinator's end. `timeout` is the seconds to wait in each round; 0 takes one look."""

    def __init__(self, folder: PathLike, study: Study, timeout: float = math.inf) -> None:
        self._path, self._study, self._timeout = folder, study, timeout
        _Folder(folder, study, study.coordinator.name)

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        if not requests:
            return
        folder, deadline = (
            _Folder(self._path, self._study, self._study.coordinator.name),
            time.monotonic() + self._timeout,
        )
        for name in requests:
            asked = Header.of(request := requests[name])
            folder.put(request)
        for path, header in folder.headers():
            if header.study == self._study.hash and header.question != asked.question:
                with suppress(OSError):
                    path.unlink()  # of an earlier sum
        waiting = set(requests)
        while True:
            for _, (envelope, *shares), message in folder.arrivals():
                is_answer = envelope.question == asked.question and envelope.kind in _ANSWERS[Kind(asked.kind)]
                if is_answer and envelope.sender in waiting and _is_whole(self._study, envelope, shares):
                    waiting.remove(envelope.sender)
                    yield message
                    if envelope.kind == Kind.REFUSAL and self._study.min_sites == len(self._study.sites):
                        return  # the sum is over, so the others need not be waited for
            if not waiting or time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS)


def _pass_over(path: Path, error: SecureFedError) -> None:
    if error.code != "truncated" and path.exists():  # else it is still on its way, or was tidied away
        warn(f"{path.name} was passed over: {error}")


def _is_whole(study: Study, first: Envelope, shares: list[Envelope]) -> bool:
    """A copy that stopped between two envelopes has only good signatures."""
    return first.kind != Kind.UPLOAD or len(shares) == len(set(study.holders) - {first.sender})


def serve_folder(participant: Any, folder: PathLike, timeout: float = math.inf) -> int:
    """Answer the coordinator until nothing has come for `timeout` seconds; 0 takes one step. Return how often."""
    files, answered, deadline = _Folder(folder, participant.study, participant.name), set(), time.monotonic() + timeout
    sent: dict[Path, tuple[Path, bytes]] = {}
    while True:
        sent = {request: answer for request, answer in sent.items() if request.exists()}
        for lost in (answer for path, answer in sent.values() if not path.exists()):
            files.put(lost)
        progress.report(f"waiting for {quoted([participant.study.coordinator.name])}")
        for path, (envelope, *_), message in files.arrivals():
            if envelope.kind not in _ANSWERS:
                continue
            try:
                answer = participant.receive(message)
            except (MessageError, CohortError, ProtocolError) as error:
                _pass_over(path, error)
                continue
            if participant.last_error is not None:
                warn(f"{participant.name!r} refused a question: {participant.last_error}")
            sent[path] = files.put(answer), answer
            answered.add(hashlib.sha256(answer).digest())
            deadline = time.monotonic() + timeout
        if time.monotonic() >= deadline:
            return len(answered)
        time.sleep(_POLL_SECONDS)
