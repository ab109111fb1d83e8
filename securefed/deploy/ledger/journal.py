"""A signed, append-only file. Adding a record takes the same time however many records the file has.

    file = head ‖ records
    head = start ‖ length of the records ‖ SHA-256(records) ‖ Ed25519(SHA-256(the head up to here))

A record is added in two steps: it is appended, and then the head is overwritten to cover it. The head lies within one
disk sector, so a crash leaves either the old head or the new one. Bytes past the head's length are left over from such
a crash, and are ignored.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from securefed.crypto.sealing import SIGNATURE_BYTES, PublicIdentity, SecretIdentity
from securefed.files import flush_to_disk, unwritable, write_atomically

_EXTENT = struct.Struct(">Q32s")  # in the head: the length and the digest of all records
_LENGTH = struct.Struct(">I")  # before each record


@dataclass
class Journal:
    """One journal file. Call `read` before `append`, unless the file is to be made anew."""

    path: Path
    start: bytes
    """The bytes that name the format and its version."""
    _length: int = 0
    _hash: Any = field(default_factory=hashlib.sha256)
    _last_seen: object = None
    """The file's `_appearance` when this object last read or wrote it."""

    def read(self) -> list[memoryview]:
        """Return the records, or raise ValueError if they do not match the head. Check `is_signed_by` afterwards."""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            self._head = file.read(self._head_size)
            if len(self._head) < self._head_size:
                raise ValueError("the ledger's file ends within its head")
            self._length, digest = _EXTENT.unpack_from(self._head, len(self.start))
            data = file.read()[: self._length]
        self._hash = hashlib.sha256(data)
        self._last_seen = _appearance(status, self._head)
        if self._hash.digest() != digest:
            raise ValueError("the ledger's records do not match the digest in its head")
        return list(_records(memoryview(data)))

    def is_signed_by(self, owner: PublicIdentity) -> bool:
        signed, signature = self._head[:-SIGNATURE_BYTES], self._head[-SIGNATURE_BYTES:]
        return owner.signed(hashlib.sha256(signed).digest(), signature)

    @property
    def is_untouched(self) -> bool:
        """Whether the file is still as this object read or wrote it."""
        try:
            return self._last_seen == self._present_appearance()
        except OSError:
            return False

    def append(self, record: bytes, signer: SecretIdentity) -> None:
        """Put a record on disk. The first record makes a new file, which replaces any file that is at the path."""
        self._last_seen = None  # if writing fails, the file must be read again
        framed = _LENGTH.pack(len(record)) + record
        end = self._length
        self._hash.update(framed)
        self._length += len(framed)
        head = self.start + _EXTENT.pack(self._length, self._hash.digest())
        head += signer.sign(hashlib.sha256(head).digest())
        try:
            if end:
                self._extend(end, framed, head)
            else:
                write_atomically(self.path, head + framed, private=True)
            self._last_seen = self._present_appearance()
        except OSError as error:
            raise unwritable(self.path, error) from None

    def _extend(self, end: int, framed: bytes, head: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(len(head) + end)
            file.write(framed)
            file.truncate()
            flush_to_disk(file)
            file.seek(0)
            file.write(head)
            flush_to_disk(file)

    def _present_appearance(self) -> object:
        with self.path.open("rb", buffering=0) as file:
            return _appearance(os.fstat(file.fileno()), file.read(self._head_size))

    @property
    def _head_size(self) -> int:
        return len(self.start) + _EXTENT.size + SIGNATURE_BYTES


def _appearance(status: os.stat_result, head: bytes) -> object:
    """Return facts about a file that are quick to get, and that change whenever a record is added."""
    return status.st_ino, status.st_size, status.st_mtime_ns, head


def _records(data: memoryview) -> Iterator[memoryview]:
    while data:
        end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size])
        yield data[_LENGTH.size : end]
        data = data[end:]
