"""Reads a ledger's file into memory, and adds each change to the file."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.ledger.journal import Journal
from securefed.deploy.ledger.records import Record
from securefed.errors import InputError, StudyError
from securefed.files import concerning, read_bytes
from securefed.migrations import ledgers as earlier_ledgers
from securefed.protocol.keys import PrivateKeys, PublicKeys

_MAGIC = b"securefed ledger\n"
_START = _MAGIC + bytes([3])  # the last byte is the version
_SIGNS_OF_DAMAGE = (msgspec.MsgspecError, ValueError, RecursionError)


@dataclass
class LedgerFile:
    """A ledger's contents, together with the journal to which their changes are appended."""

    contents: LedgerContents
    journal: Journal
    is_new: bool = False
    """Whether the file has yet to be made, or to be replaced because it has an earlier version."""
    converted: Record = field(default_factory=Record)
    """All that a file of an earlier version held. The file that replaces it starts with this record."""

    @classmethod
    def new(cls, path: Path, owner: PublicKeys) -> LedgerFile:
        """Return an empty ledger. Nothing is written to `path` until the first change is recorded."""
        return cls(_contents(path, owner, []), Journal(path.resolve(), _START), is_new=True)

    @classmethod
    def read(cls, path: Path) -> LedgerFile:
        """Read the whole file, and check its owner's signature. A file of an earlier version is converted in memory."""
        if not path.exists():
            raise StudyError(
                f"there is no ledger at {path}, so no study is approved; restore it from a backup if "
                "there was one, or else run `securefed approve`"
            )
        with concerning(path):
            try:
                start = _read_start(path)
                file = _read_version_1(path) if start == earlier_ledgers.VERSION_1 else _read_journal(path, start)
            except OSError as error:
                raise InputError(f"the ledger cannot be read ({error.strerror}); check the path", "io") from None
            if file is None:
                raise StudyError("the ledger is damaged, so nothing will be sent; restore it from a backup")
            return file

    def record_changes(self, keys: PrivateKeys) -> None:
        """Put the contents' changes on disk: first any new payloads, and then the signed record that names them."""
        if not self.contents.has_changes:
            return
        record = self.contents.changes()
        try:
            self.contents.payloads.write()
        except InputError as error:
            raise InputError(f"{self.journal.path} cannot be written, since {error}", "io") from None
        if self.is_new:
            record = self.converted.followed_by(record).followed_by(Record(owner=keys.public))
        self.journal.append(msgspec.msgpack.encode(record), keys.signer)
        self.contents.mark_recorded()
        self.is_new = False
        self.converted = Record()


def _read_start(path: Path) -> bytes:
    """Return the bytes that name the file's format and version. Raise unless this release can read that version."""
    with path.open("rb") as file:
        start = file.read(len(_START))
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise StudyError("this is not a ledger, or is damaged; a ledger is the file NAME.ledger beside the key file")
    if start > _START:
        raise StudyError("the ledger is damaged, or was written by a later release; upgrade securefed")
    return start


def _read_journal(path: Path, start: bytes) -> LedgerFile | None:
    """Read a ledger that is a journal of records. Return None if it is damaged."""
    journal = Journal(path.resolve(), start)
    try:
        if start == earlier_ledgers.VERSION_2:
            records = [_as_record(fields) for fields in earlier_ledgers.from_version_2(journal.read())]
        else:
            records = [msgspec.msgpack.decode(data, type=Record) for data in journal.read()]
    except _SIGNS_OF_DAMAGE:
        return None
    owner = records[0].owner if records else None
    if owner is None or not journal.is_signed_by(owner.verifier):
        return None
    if start == _START:
        return LedgerFile(_contents(path, owner, records), journal)
    return _converted(path, owner, records)


def _read_version_1(path: Path) -> LedgerFile | None:
    """Read a ledger that is one signed block, with its payloads inside. Return None if it is damaged."""
    data = read_bytes(path, 2**32)
    try:
        fields, payloads = earlier_ledgers.from_version_1(data)
        record = _as_record(fields)
    except _SIGNS_OF_DAMAGE:
        return None
    if record.owner is None or not earlier_ledgers.is_version_1_signed_by(data, record.owner.verifier):
        return None
    file = _converted(path, record.owner, [record])
    file.contents.payloads.update(payloads)
    return file


def _converted(path: Path, owner: PublicKeys, records: list[Record]) -> LedgerFile:
    """Return a ledger whose file will be replaced by one of the present version at the first change."""
    journal = Journal(path.resolve(), _START)
    return LedgerFile(_contents(path, owner, records), journal, True, reduce(Record.followed_by, records))


def _contents(path: Path, owner: PublicKeys, records: list[Record]) -> LedgerContents:
    contents = LedgerContents(owner, Path(f"{path.resolve()}.payloads"))
    for record in records:
        contents.apply(record)
    return contents


def _as_record(fields: dict[str, Any]) -> Record:
    return msgspec.convert(fields, Record, builtin_types=(bytes,))
