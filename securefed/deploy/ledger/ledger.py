"""A party's durable record: the study that it approved, all that it sent, and its protocol state."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from securefed.crypto.sealing import SIGNATURE_BYTES, fingerprint
from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.ledger.journal import Journal
from securefed.deploy.ledger.records import CARRIED_OVER, Approval, Entry, Record
from securefed.errors import InputError, StudyError
from securefed.files import PathLike, concerning, read_bytes
from securefed.migrations import ledgers as earlier_ledgers
from securefed.option_text import Advice, Option
from securefed.privacy.guarantee import Privacy
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.study import BaseStudy

_MAGIC = b"securefed ledger\n"
_VERSION_1, _VERSION_2, _NEWEST = (_MAGIC + bytes([version]) for version in (1, 2, 3))
_LOCK_SECONDS = 600


@dataclass
class _Opened:
    book: LedgerContents
    journal: Journal
    is_new: bool = False
    """The file has yet to be made, or to be replaced by one of the present version."""
    converted: Record = field(default_factory=Record)
    """All that a file of an earlier version holds. The new file starts with it."""


@lru_cache(maxsize=256)
def _last_opened(path: Path) -> list[_Opened]:
    """Return the place in which this process keeps a ledger, so that it reads the file once and not for each answer."""
    return []


class Ledger:
    """One signed file, to which each step is added before anything is sent. Payloads lie in a folder beside it."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def approve(
        self, study: BaseStudy, keys: PrivateKeys, *, new_cohort: bool = False, new_budget: bool = False
    ) -> None:
        """Make this the one study that the party takes part in.

        With `new_cohort`, it may ask what was answered before, on the same data, among other sites or with
        another weight. Whoever sees both totals can subtract them. With `new_budget`, it may pass the privacy
        budget under which the party has answered so far: by a larger one, by fewer colluders, or by exact sums.
        """
        Mailbox(study, keys)
        with self._changing(keys, may_be_new=True) as book:
            if book.approved != study.hash:
                if not new_budget:
                    _check_privacy(book, study)
                book.payloads.clear()
            _carry_over(book, study)
            promise = book.approval.privacy, book.approval.colluders
            if study.privacy:
                promise = (study.privacy.epsilon, study.privacy.delta), study.privacy.colluders or 0
            book.approve(Approval(study.hash, new_cohort, study.max_sums, *promise))
            book.add(Entry(event="approved, also for a new cohort" if new_cohort else "approved", study=study.hash))

    def read(self) -> LedgerContents:
        """Read the whole file, and check its signature."""
        return self._open().book

    def check(self, study: BaseStudy, keys: PrivateKeys) -> LedgerContents:
        """Raise unless these keys have approved this study."""
        return _approving(study, self._own(keys).book)

    @contextmanager
    def editing(self, study: BaseStudy, keys: PrivateKeys) -> Iterator[LedgerContents]:
        """Yield the book, and put its changes on disk before the caller can send anything."""
        with self._changing(keys) as book:
            if _approving(study, book).approval.max_sums != study.max_sums:  # version 1 did not record it
                book.approve(msgspec.structs.replace(book.approval, max_sums=study.max_sums))
            yield book

    @contextmanager
    def _changing(self, keys: PrivateKeys, may_be_new: bool = False) -> Iterator[LedgerContents]:
        # Two processes of one party could otherwise give two different answers to one question.
        busy = f"{self.path} cannot be locked; stop any other process that uses it"
        with holding(FileLock(f"{self.path}.lock", _LOCK_SECONDS), busy):
            if may_be_new and not self.path.exists():
                opened = _Opened(LedgerContents(keys.public, self._payload_folder), self._journal(), is_new=True)
            else:
                opened = self._own(keys)
            # Until the changes are on disk, no one else may be handed this book.
            (place := _last_opened(self.path.absolute())).clear()
            try:
                yield opened.book
                self._record(opened, keys)
            finally:
                if opened.book.changes() == Record():
                    place[:] = [opened]

    def _record(self, opened: _Opened, keys: PrivateKeys) -> None:
        if (record := opened.book.changes()) == Record():
            return
        try:
            opened.book.payloads.write()
        except InputError as error:
            raise InputError(f"{self.path} cannot be written, since {error}", "io") from None
        if opened.is_new:
            record = opened.converted.followed_by(record).followed_by(Record(owner=keys.public))
        opened.journal.append(msgspec.msgpack.encode(record), keys.signer)
        opened.book.mark_recorded()
        opened.is_new, opened.converted = False, Record()

    def _own(self, keys: PrivateKeys) -> _Opened:
        place = _last_opened(self.path.absolute())
        if (opened := next((opened for opened in place if opened.journal.is_untouched), None)) is None:
            place[:] = [opened := self._open()]
        if opened.book.owner != keys.public:
            raise StudyError(f"{self.path} is the ledger of other keys than these of {keys.name!r}", "wrong-key")
        return opened

    def _open(self) -> _Opened:
        if not self.path.exists():
            raise StudyError(
                f"there is no ledger at {self.path}, so no study is approved; restore it from a backup if "
                "there was one, or else run `securefed approve`"
            )
        with concerning(self.path):
            try:
                with self.path.open("rb") as file:
                    start = file.read(len(_NEWEST))
                if not _MAGIC.startswith(start[: len(_MAGIC)]):
                    raise StudyError(
                        "this is not a ledger, or is damaged; a ledger is the file NAME.ledger beside the key"
                    )
                if start > _NEWEST:
                    raise StudyError("the ledger is damaged, or of a later version; upgrade securefed")
                if opened := self._open_version_1() if start == _VERSION_1 else self._open_journal(start):
                    return opened
            except OSError as error:
                raise InputError(f"it cannot be read ({error.strerror}); check the path", "io") from None
            raise StudyError("the ledger is damaged, so nothing will be sent; restore it from a backup")

    def _open_journal(self, start: bytes) -> _Opened | None:
        journal = Journal(self.path.absolute(), start)
        try:
            if start == _VERSION_2:
                converted = [earlier_ledgers.from_version_2(data) for data in journal.read()]
                records = list(map(_as_record, earlier_ledgers.mark_interrupted(converted)))
            else:
                records = [msgspec.msgpack.decode(data, type=Record) for data in journal.read()]
            first, *_ = records
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return None
        if first.owner is None or not journal.is_signed_by(first.owner.verifier):
            return None
        book = LedgerContents(first.owner, self._payload_folder)
        for record in records:
            book.replay(record)
        if start == _NEWEST:
            return _Opened(book, journal)
        return _Opened(book, self._journal(), is_new=True, converted=reduce(Record.followed_by, records))

    def _open_version_1(self) -> _Opened | None:
        data = read_bytes(self.path, 2**32)
        signed, signature = memoryview(data)[:-SIGNATURE_BYTES], data[-SIGNATURE_BYTES:]
        try:
            contents, payloads = earlier_ledgers.from_version_1(signed[len(_VERSION_1) :])
            (record,) = map(_as_record, earlier_ledgers.mark_interrupted([contents]))
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return None
        if record.owner is None or not record.owner.verifier.signed(hashlib.sha256(signed).digest(), signature):
            return None
        book = LedgerContents(record.owner, self._payload_folder)
        book.replay(record)
        book.payloads.update(payloads)
        return _Opened(book, self._journal(), is_new=True, converted=record)

    def _journal(self) -> Journal:
        return Journal(self.path.absolute(), _NEWEST)

    @property
    def _payload_folder(self) -> Path:
        return Path(f"{self.path.absolute()}.payloads")


def ledger_of(key: PathLike) -> Ledger:
    """Return the ledger that lies beside a private key's file."""
    return Ledger(Path(key).with_suffix(".ledger"))


@contextmanager
def holding(lock: BaseFileLock, if_busy: str) -> Iterator[None]:
    try:
        lock.acquire()
    except Timeout:
        raise StudyError(if_busy, "busy") from None
    except OSError as error:
        raise StudyError(f"{lock.lock_file} cannot be locked ({error.strerror}); check its folder") from None
    try:
        yield
    finally:
        lock.release()


def _as_record(contents: dict[str, Any]) -> Record:
    return msgspec.convert(contents, Record, builtin_types=(bytes,))


def _carry_over(book: LedgerContents, study: BaseStudy) -> None:
    """A study that an earlier release knew by another hash gets no new budget."""
    earlier = study.earlier_hash
    if (spent := book.history.spent[earlier]) and not book.history.spent[study.hash]:
        book.add(Entry(event=CARRIED_OVER, study=study.hash, sums=spent, carried_from=earlier))


def _check_privacy(book: LedgerContents, study: BaseStudy) -> None:
    """A promise to the patients must not end by a routine approval."""
    if not (book.approval.privacy and book.history.cost):
        return
    if (privacy := study.privacy) is None:
        change = "releases exact sums"
    elif not Privacy(*book.approval.privacy).allows(privacy.cost):
        change = f"raises the limit to ε = {privacy.epsilon:g} at δ = {privacy.delta:g}"
    elif (privacy.colluders or 0) < book.approval.colluders:
        change = f"allows for {privacy.colluders} colluders, in place of {book.approval.colluders}"
    else:
        return
    raise StudyError(
        f"{book.owner.name!r} has answered under a privacy budget ({book.privacy_budget}), and this study {change}; "
        "to allow that, approve it with " + Advice("new_budget=True", "--new-budget", (Option("new_budget"),)),
        "privacy-budget",
    )


def _approving(study: BaseStudy, book: LedgerContents) -> LedgerContents:
    if book.approved == study.hash:
        return book
    if book.approved == study.earlier_hash:
        raise StudyError(
            f"{book.owner.name!r} approved this study under an earlier release, and today's rules and protocol give it "
            "another fingerprint; read `securefed check`, and run `securefed approve` once more. What was spent of the "
            "budget is carried over",
            "wrong-study",
        )
    raise StudyError(
        f"{book.owner.name!r} approved the study {fingerprint(book.approved)}, but this is {study.fingerprint}: "
        "it is another study, or was edited; check it, and approve it if you agree",
        "wrong-study",
    )
