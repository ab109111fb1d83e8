"""A signed file that only grows, so that adding a record costs the same however many there are.

    file = start ‖ length ‖ SHA-256(records) ‖ Ed25519(SHA-256(all bytes before it)) ‖ records

A record counts once the head, which lies within one disk sector, has been overwritten to cover it. Bytes past
`length` are left over from a crash, and are ignored.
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

_EXTENT, _LENGTH = struct.Struct(">Q32s"), struct.Struct(">I")


@dataclass
class Journal:
    path: Path
    start: bytes
    """The bytes that name the format and its version."""
    _length: int = 0
    _hash: Any = field(default_factory=hashlib.sha256)
    _left_as: object = None

    def read(self) -> list[memoryview]:
        """Return the records, or raise ValueError if they are not what the head says. Then check `is_signed_by`."""
        with self.path.open("rb") as file:
            status, self._head = os.fstat(file.fileno()), file.read(self._head_size)
            if len(self._head) < self._head_size:
                raise ValueError("the head is cut short")
            self._length, digest = _EXTENT.unpack_from(self._head, len(self.start))
            data = file.read()[: self._length]
        self._hash, self._left_as = hashlib.sha256(data), _appearance(status, self._head)
        if self._hash.digest() != digest:
            raise ValueError("the records do not match their digest")
        return list(_records(memoryview(data)))

    def is_signed_by(self, owner: PublicIdentity) -> bool:
        return owner.signed(hashlib.sha256(self._head[:-SIGNATURE_BYTES]).digest(), self._head[-SIGNATURE_BYTES:])

    @property
    def is_untouched(self) -> bool:
        """Whether the file is still as this object read or wrote it."""
        try:
            return self._left_as == self._look()
        except OSError:
            return False

    def append(self, record: bytes, signer: SecretIdentity) -> None:
        """Put a record on disk. The first one makes the file, in place of any that is there."""
        framed, end, self._left_as = _LENGTH.pack(len(record)) + record, self._length, None
        self._hash.update(framed)
        self._length += len(framed)
        head = self.start + _EXTENT.pack(self._length, self._hash.digest())
        head += signer.sign(hashlib.sha256(head).digest())
        try:
            if end:
                self._extend(end, framed, head)
            else:
                write_atomically(self.path, head + framed, private=True)
            self._left_as = self._look()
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

    def _look(self) -> object:
        with self.path.open("rb", buffering=0) as file:
            return _appearance(os.fstat(file.fileno()), file.read(self._head_size))

    @property
    def _head_size(self) -> int:
        return len(self.start) + _EXTENT.size + SIGNATURE_BYTES


def _appearance(status: os.stat_result, head: bytes) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns, head


def _records(data: memoryview) -> Iterator[memoryview]:
    while data:
        end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size])
        yield data[_LENGTH.size : end]
        data = data[end:]
