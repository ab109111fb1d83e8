"""The wire format. A message is one envelope, followed by any that are relayed with it.

    envelope = header ‖ nonce ‖ AES-GCM(body), under the key of its sender and recipient

The tag of a message's first envelope covers the whole message.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import ClassVar, NamedTuple

import msgspec

from securefed.arithmetic.integers import Buffer
from securefed.crypto.pairs import NONCE_BYTES, TAG_BYTES
from securefed.errors import MessageError
from securefed.protocol.study import BaseStudy

MAGIC, VERSION = b"SFED", 3
HEADER = struct.Struct(">4sBB32s32sHHII")
_ARRAY, _BINARY = 0x90, b"\xc6"  # MessagePack's marks for an array of up to 15, and for bytes with a 32-bit length
_LONG_PAYLOAD = 1 << 16


class Header(NamedTuple):
    """An envelope's first bytes. Nothing in them is authentic until the envelope is checked."""

    magic: bytes
    version: int
    kind: int
    study: bytes
    question: bytes
    sender: int
    recipient: int
    sealed_length: int
    relayed_length: int

    @classmethod
    def of(cls, data: Buffer) -> Header:
        return cls(*HEADER.unpack_from(data))

    @property
    def label(self) -> str:
        """A name that no other message of the study has, for a file or a log."""
        route = f"{Kind(self.kind).name.lower()}-{self.sender}-to-{self.recipient}"
        return f"{self.study.hex()[:8]}-{self.question.hex()[:12]}-{route}"


class Kind(IntEnum):
    ASK = 1
    UPLOAD = 2
    SHARE = 3
    COLLECT = 4
    REPLY = 5
    REFUSAL = 6
    STATE = 7
    LOST = 8
    SECRET = 9
    CONFIRM = 10
    CONFIRMED = 11


_KINDS = {int(kind): kind for kind in Kind}


class Body(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    kind: ClassVar[Kind]

    def encoded(self) -> list[Buffer]:
        """Return its MessagePack form, in pieces."""
        return [msgspec.msgpack.encode(self)]


class BodyWithPayloads(Body):
    """A body whose first field is a short list of payloads. Long ones go to the cipher without being copied."""

    def encoded(self) -> list[Buffer]:
        payloads, *rest = msgspec.structs.astuple(self)
        if sum(map(len, payloads)) < _LONG_PAYLOAD:
            return [msgspec.msgpack.encode(self)]
        pieces: list[Buffer] = [bytes([_ARRAY + 1 + len(rest), _ARRAY + len(payloads)])]
        for payload in payloads:
            pieces += [_BINARY + len(payload).to_bytes(4), payload]
        return pieces + [msgspec.msgpack.encode(field) for field in rest]


class Envelope(msgspec.Struct, gc=False):
    kind: Kind
    question: bytes
    sender: str
    recipient: str
    data: memoryview
    following: Buffer = b""
    """The relayed bytes that its tag covers."""
    plaintext: bytes | None = None
    """Set once it has been opened."""

    @property
    def stamp(self) -> bytes:
        """What identifies this very envelope: its nonce and its tag."""
        return b"".join([self.data[HEADER.size :][:NONCE_BYTES], self.data[-TAG_BYTES:]])


class Sealed(NamedTuple):
    """A new envelope, in pieces so that a message is copied together only once."""

    pieces: tuple[bytes, ...]
    stamp: bytes


def split(study: BaseStudy, message: bytes) -> list[Envelope]:
    """Cut a message into envelopes of this study. None of them is authenticated yet."""
    return list(cut(study, message))


def cut(study: BaseStudy, message: bytes) -> Iterator[Envelope]:
    if not isinstance(message, bytes | bytearray | memoryview):
        raise MessageError(f"a message is bytes, not {type(message).__name__}")
    if (size := memoryview(message).nbytes) > study.max_message_bytes:
        raise MessageError(
            f"the message is oversized: {size:,} bytes, where the study allows {study.max_message_bytes:,}",
            "oversized",
        )
    # A copy of a mutable buffer, so that it cannot change once checked.
    rest = memoryview(bytes(message))
    for _ in range(len(study.sites) + 1):
        yield (envelope := first_of(study, rest))
        if not (rest := rest[len(envelope.data) :]):
            return
    raise MessageError("the message holds more envelopes than the study has sites")


def first_of(study: BaseStudy, data: memoryview) -> Envelope:
    if len(data) < HEADER.size and data[: len(MAGIC)] == MAGIC[: len(data)]:
        raise MessageError("the message is truncated; send it again", "truncated")
    if data[: len(MAGIC)] != MAGIC:
        raise MessageError("the bytes are not a securefed message, or were altered")
    _, version, kind, study_hash, question, sender, recipient, length, relayed = HEADER.unpack_from(data)
    if version != VERSION:
        raise MessageError(
            f"the message has version {version}, not {VERSION}; upgrade all parties, and have the coordinator send its "
            "requests again",
            "version",
        )
    if study_hash != study.hash:
        raise MessageError("the message is of another study: the roster, keys or rules differ", "wrong-study")
    parties, end = study.parties, HEADER.size + length
    if sender >= len(parties) or recipient >= len(parties) or kind not in _KINDS:
        raise MessageError("the message was altered: it names an unknown party or kind", "altered")
    if len(data) < end + relayed:
        raise MessageError(f"the message from {parties[sender].name!r} is truncated; send it again", "truncated")
    following = data[end : end + relayed] if relayed else b""
    return Envelope(_KINDS[kind], question, parties[sender].name, parties[recipient].name, data[:end], following)
