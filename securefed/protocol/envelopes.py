"""The wire format. A message is one envelope, followed by any envelopes that are relayed with it.

    envelope = header ‖ nonce ‖ AES-GCM(body), under the key that its sender and recipient share

Sites have no direct link to each other. So a site's shares for the holders travel as envelopes behind its upload, and
the coordinator passes them on without being able to read them. The authentication tag of a message's first envelope
covers the whole message, so no one in between can drop or swap a relayed envelope.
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
_ARRAY = 0x90  # in MessagePack, this byte plus n starts an array of n items, for n up to 15
_BINARY = b"\xc6"  # and this byte starts a byte string with a 32-bit length
_LONG_PAYLOAD = 1 << 16


class Header(NamedTuple):
    """The unencrypted start of an envelope. Do not trust any field until the envelope has been authenticated."""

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
        """A name for this message in a folder or a log, made from its study, question, kind, sender and recipient."""
        route = f"{Kind(self.kind).name.lower()}-{self.sender}-to-{self.recipient}"
        return f"{self.study.hex()[:8]}-{self.question.hex()[:12]}-{route}"


class Kind(IntEnum):
    """What an envelope holds. `messages.py` describes the bodies."""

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
    PREPARE = 12
    PREPARED = 13


_KINDS = {int(kind): kind for kind in Kind}


class Body(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """The contents of an envelope. Fields are stored by position, so their order is part of the wire format."""

    kind: ClassVar[Kind]

    def serialized(self) -> list[Buffer]:
        """Return the body's MessagePack form, as pieces that are to be joined."""
        return [msgspec.msgpack.encode(self)]


class BodyWithPayloads(Body):
    """A body whose first field is a short list of payloads. Long payloads go to the cipher without being copied."""

    def serialized(self) -> list[Buffer]:
        payloads, *rest = msgspec.structs.astuple(self)
        if sum(map(len, payloads)) < _LONG_PAYLOAD:
            return [msgspec.msgpack.encode(self)]
        # Write the MessagePack framing by hand: an array of the fields, which starts with an array of the payloads.
        pieces: list[Buffer] = [bytes([_ARRAY + 1 + len(rest), _ARRAY + len(payloads)])]
        for payload in payloads:
            pieces += [_BINARY + len(payload).to_bytes(4), payload]
        return pieces + [msgspec.msgpack.encode(field) for field in rest]


class Envelope(msgspec.Struct, gc=False):
    """A received envelope, with its header read. `Mailbox` authenticates and opens it."""

    kind: Kind
    question: bytes
    """The hash of the question."""
    sender: str
    recipient: str
    data: memoryview
    """The whole envelope, including its header."""
    following: Buffer = b""
    """The envelopes that are relayed behind this one, which its tag also covers."""
    plaintext: Buffer | None = None
    """Set once the envelope has been authenticated and decrypted."""

    @property
    def stamp(self) -> bytes:
        """The envelope's nonce and tag. They tell it from any other envelope, even one with the same body."""
        return b"".join([self.data[HEADER.size :][:NONCE_BYTES], self.data[-TAG_BYTES:]])


class Sealed(NamedTuple):
    """A newly sealed envelope. It is kept in pieces, so that a long message is copied only once, when it is joined."""

    pieces: tuple[bytes, ...]
    stamp: bytes


def split(study: BaseStudy, message: bytes) -> list[Envelope]:
    """Cut a message into its envelopes, which must belong to this study. None of them is authenticated yet."""
    return list(iter_envelopes(study, message))


def iter_envelopes(study: BaseStudy, message: bytes) -> Iterator[Envelope]:
    """Do as `split` does, but one envelope at a time."""
    if not isinstance(message, bytes | bytearray | memoryview):
        raise MessageError(f"a message must be bytes, not {type(message).__name__}")
    size = memoryview(message).nbytes
    if size > study.max_message_bytes:
        raise MessageError(
            f"the message is oversized: {size:,} bytes, where the study's max_message_bytes is "
            f"{study.max_message_bytes:,}",
            "oversized",
        )
    # This copies a mutable buffer, so that the message cannot change after it has been checked.
    rest = memoryview(bytes(message))
    for _ in range(len(study.sites) + 1):
        envelope = first_of(study, rest)
        yield envelope
        rest = rest[len(envelope.data) :]
        if not rest:
            return
    raise MessageError("the message is malformed: it relays more envelopes than the study has sites")


def first_of(study: BaseStudy, data: memoryview) -> Envelope:
    """Read the header of the first envelope in `data`, and check that header against the study."""
    if len(data) < HEADER.size and data[: len(MAGIC)] == MAGIC[: len(data)]:
        raise MessageError("the message is truncated; send it again", "truncated")
    if data[: len(MAGIC)] != MAGIC:
        raise MessageError("the bytes are not a securefed message, or were altered")
    _, version, kind, study_hash, question, sender, recipient, length, relayed = HEADER.unpack_from(data)
    if version != VERSION:
        raise MessageError(
            f"the message has version {version} of the wire format, not {VERSION}; upgrade securefed at all parties, "
            "and have the coordinator send its requests again",
            "version",
        )
    if study_hash != study.hash:
        raise MessageError(
            "the message belongs to another study, with other parties, keys or settings; check that all parties use "
            "the same study file",
            "wrong-study",
        )
    parties = study.parties
    end = HEADER.size + length
    if sender >= len(parties) or recipient >= len(parties) or kind not in _KINDS:
        raise MessageError("the message was altered: it names an unknown party or kind of message", "altered")
    if len(data) < end + relayed:
        raise MessageError(f"the message from {parties[sender].name!r} is truncated; send it again", "truncated")
    following = data[end : end + relayed] if relayed else b""
    return Envelope(_KINDS[kind], question, parties[sender].name, parties[recipient].name, data[:end], following)
