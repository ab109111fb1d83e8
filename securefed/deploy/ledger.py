"""A party's durable record: the study that it approved, all that it sent, and its protocol state."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from securefed.crypto.sealing import SIGNATURE_BYTES, fingerprint
from securefed.errors import StudyError
from securefed.federation.envelopes import Mailbox
from securefed.federation.keys import PrivateKeys, PublicKeys
from securefed.federation.study import Study
from securefed.files import PathLike, concerning, read_bytes, write_atomically

_MAGIC, _VERSION = b"securefed ledger\n", 1
_LOCK_SECONDS = 600


class Entry(msgspec.Struct, omit_defaults=True):
    event: str
    study: bytes
    statistic: str = ""
    numbers: int = 0
    cohort: tuple[str, ...] = ()
    """Who it was summed with; empty where the study leaves that open. Then any column that fewer sites hold."""
    run: bytes = b""
    data: bytes = b""
    """A keyed digest of the data behind the answer."""
    message: bytes = b""
    """SHA-256 of the bytes that were sent."""
    time: str = msgspec.field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


class Book(msgspec.Struct):
    """What a ledger file holds. States are sealed to the owner, and answers to their recipients."""

    owner: PublicKeys
    approved: bytes
    may_change_cohort: bool = False
    entries: list[Entry] = msgspec.field(default_factory=list)
    states: dict[bytes, bytes] = msgspec.field(default_factory=dict)
    """By study."""
    kept: dict[bytes, bytes] = msgspec.field(default_factory=dict)
    """By request: a holder's latest answers, or the sums that a coordinator's unfinished analysis has made."""


class Ledger:
    """One signed file, replaced atomically, and locked while it is in use."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def approve(self, study: Study, keys: PrivateKeys, *, new_cohort: bool = False) -> None:
        """Make this the one study that the party takes part in.

        With `new_cohort`, it may ask what was answered before, on the same data, among other sites. Whoever sees
        both totals can subtract them.
        """
        Mailbox(study, keys)
        with self._locked():
            book = self._read_own(keys) if self.path.exists() else Book(keys.public, b"")
            if book.approved != study.hash:
                book.kept.clear()
            book.approved, book.may_change_cohort = study.hash, new_cohort
            book.entries.append(Entry("approved, also for a new cohort" if new_cohort else "approved", study.hash))
            self._write(book, keys)

    def read(self) -> Book:
        if not self.path.exists():
            raise StudyError(
                f"there is no ledger at {self.path}, so no study is approved; run `securefed approve` first"
            )
        with concerning(self.path):
            data = read_bytes(self.path, 2**32)
            if not _MAGIC.startswith(data[: len(_MAGIC)]):
                raise StudyError("this is not a ledger, or is damaged; a ledger is the file NAME.ledger beside the key")
            if data[len(_MAGIC) :][:1] > bytes([_VERSION]):
                raise StudyError("the ledger is damaged, or of a later version; upgrade securefed")
            signed, signature = memoryview(data)[:-SIGNATURE_BYTES], data[-SIGNATURE_BYTES:]
            try:
                book = msgspec.msgpack.decode(signed[len(_MAGIC) + 1 :], type=Book)
            except (msgspec.MsgspecError, ValueError, RecursionError):
                book = None
            if book is None or not book.owner.verifier.signed(hashlib.sha256(signed).digest(), signature):
                raise StudyError("the ledger is damaged, so nothing will be sent; restore it from a backup")
            return book

    def check(self, study: Study, keys: PrivateKeys) -> Book:
        book = self._read_own(keys)
        if book.approved != study.hash:
            raise StudyError(
                f"{keys.name!r} approved the study {fingerprint(book.approved)}, but this is {study.fingerprint}: "
                "it is another study, or was edited; check it, and approve it if you agree",
                "wrong-study",
            )
        return book

    @contextmanager
    def editing(self, study: Study, keys: PrivateKeys) -> Iterator[Book]:
        """Yield the book, and put it on disk before the caller can send anything."""
        with self._locked():
            yield (book := self.check(study, keys))
            self._write(book, keys)

    def _read_own(self, keys: PrivateKeys) -> Book:
        if (book := self.read()).owner != keys.public:
            raise StudyError(f"{self.path} is the ledger of other keys than these of {keys.name!r}", "wrong-key")
        return book

    def _write(self, book: Book, keys: PrivateKeys) -> None:
        signed = _MAGIC + bytes([_VERSION]) + msgspec.msgpack.encode(book)
        write_atomically(self.path, signed + keys.signer.sign(hashlib.sha256(signed).digest()), private=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Two processes of one party could otherwise give two different answers to one question."""
        from filelock import FileLock

        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(f"{self.path}.lock", _LOCK_SECONDS))
            except OSError as error:
                raise StudyError(
                    f"{self.path} cannot be locked ({error}); stop any other process that uses it"
                ) from None
            yield


def ledger_of(key: PathLike) -> Ledger:
    """Return the ledger that lies beside a private key's file."""
    return Ledger(Path(key).with_suffix(".ledger"))
