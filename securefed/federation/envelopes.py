"""The wire format. A message is one envelope, followed by any that are relayed with it.

    envelope = header ‖ HPKE(body, info = header) ‖ Ed25519(SHA-256(header ‖ sealed body))

Anyone with the study can check an envelope, and only its recipient can open it.
"""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar, NamedTuple, TypeVar

import msgspec

from securefed.crypto.sealing import SEAL_OVERHEAD, SIGNATURE_BYTES
from securefed.errors import InputError, MessageError, StudyError, require
from securefed.federation.keys import PrivateKeys
from securefed.federation.study import MAX_MESSAGE_BYTES, Study

MAGIC = b"SFED"
VERSION = 1
HEADER = struct.Struct(">4sBB32s32sHHI")


class Header(NamedTuple):
    """An envelope's first bytes. Nothing in them is authentic until `split` has checked the signature."""

    magic: bytes
    version: int
    kind: int
    study: bytes
    question: bytes
    sender: int
    recipient: int
    sealed_length: int

    @classmethod
    def of(cls, data: bytes | memoryview) -> Header:
        return cls(*HEADER.unpack_from(data))


class Kind(IntEnum):
    ASK = 1
    UPLOAD = 2
    SHARE = 3
    COLLECT = 4
    REPLY = 5
    REFUSAL = 6
    STATE = 7


class Body(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    kind: ClassVar[Kind]


SomeBody = TypeVar("SomeBody", bound=Body)


@dataclass(frozen=True)
class Envelope:
    kind: Kind
    question: bytes
    sender: str
    recipient: str
    data: memoryview = field(repr=False)


def split(study: Study, message: bytes) -> list[Envelope]:
    """Cut a message into envelopes of this study, and check each one's signature."""
    if not isinstance(message, bytes | bytearray | memoryview):
        raise MessageError(f"a message is bytes, not {type(message).__name__}")
    if (size := memoryview(message).nbytes) > study.max_message_bytes:
        raise MessageError(
            f"the message is oversized: {size:,} bytes, where the study allows {study.max_message_bytes:,}",
            "oversized",
        )
    # A copy of a mutable buffer, so that it cannot change once checked.
    rest = memoryview(bytes(message))
    envelopes = [_first(study, rest)]
    while rest := rest[len(envelopes[-1].data) :]:
        if len(envelopes) > len(study.sites):
            raise MessageError("the message holds more envelopes than the study has sites")
        envelopes.append(_first(study, rest))
    return envelopes


def _first(study: Study, data: memoryview) -> Envelope:
    if data[: len(MAGIC)] != MAGIC[: len(data)]:
        raise MessageError("the bytes are not a securefed message, or were altered")
    if len(data) < HEADER.size:
        raise MessageError("the message is truncated; send it again", "truncated")
    _, version, kind, study_hash, question, sender, recipient, length = Header.of(data)
    if version != VERSION:
        raise MessageError(f"the message has version {version}, not {VERSION}; upgrade all parties", "version")
    if study_hash != study.hash:
        raise MessageError("the message is of another study: the roster, keys or rules differ", "wrong-study")
    if max(sender, recipient) >= len(study.parties) or not min(Kind) <= kind <= max(Kind):
        raise MessageError("the message was altered: it names an unknown party or kind", "altered")
    author, end = study.parties[sender], HEADER.size + length
    if len(data) < end + SIGNATURE_BYTES:
        raise MessageError(f"the message from {author.name!r} is truncated; send it again", "truncated")
    if not author.verifier.signed(hashlib.sha256(data[:end]).digest(), bytes(data[end:][:SIGNATURE_BYTES])):
        raise MessageError(
            f"the message from {author.name!r} fails its signature: it was altered, or signed with another key",
            "altered",
        )
    return Envelope(Kind(kind), question, author.name, study.parties[recipient].name, data[: end + SIGNATURE_BYTES])


class Mailbox:
    """Writes and reads envelopes as one party of a study."""

    def __init__(self, study: Study, keys: PrivateKeys) -> None:
        require("a party's study", study, Study)
        require("a party's keys", keys, PrivateKeys)
        if keys.name not in study.numbers:
            raise StudyError(f"{keys.name!r} is not a party of this study")
        if study.parties[study.numbers[keys.name]] != keys.public:
            raise StudyError(f"these are not the keys that the study lists for {keys.name!r}")
        self._study, self._keys = study, keys

    def seal(self, recipient: str, question: bytes, body: Body) -> bytes:
        study, plaintext = self._study, msgspec.msgpack.encode(body)
        # Saved state is never sent, so only the cipher's own limit applies to it.
        limit = MAX_MESSAGE_BYTES if body.kind == Kind.STATE else study.max_message_bytes
        _check_size(len(plaintext) + HEADER.size + SEAL_OVERHEAD + SIGNATURE_BYTES, limit)
        route = study.numbers[self._keys.name], study.numbers[recipient]
        header = HEADER.pack(MAGIC, VERSION, body.kind, study.hash, question, *route, len(plaintext) + SEAL_OVERHEAD)
        sealed = study.parties[route[1]].verifier.seal(plaintext, header)
        digest = hashlib.sha256(header)
        digest.update(sealed)
        return b"".join((header, sealed, self._keys.signer.sign(digest.digest())))

    def bundle(self, *envelopes: bytes | memoryview) -> bytes:
        _check_size(sum(map(len, envelopes)), self._study.max_message_bytes)
        return b"".join(envelopes)

    def accept(self, message: bytes) -> tuple[Envelope, list[Envelope]]:
        """Check a message for this party, and return its own envelope and the relayed ones."""
        first, *relayed = split(self._study, message)
        if first.recipient != self._keys.name:
            raise MessageError(
                f"the message from {first.sender!r} is addressed to {first.recipient!r}, not {self._keys.name!r}",
                "misaddressed",
            )
        return first, relayed

    def open(self, envelope: Envelope, schema: type[SomeBody]) -> SomeBody:
        if envelope.kind != schema.kind:
            raise MessageError(f"an unexpected {envelope.kind.name} came from {envelope.sender!r}", "unexpected")
        header, sealed = envelope.data[: HEADER.size], envelope.data[HEADER.size : -SIGNATURE_BYTES]
        try:
            return msgspec.msgpack.decode(self._keys.signer.open(sealed, bytes(header)), type=schema)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise MessageError(f"the {envelope.kind.name} from {envelope.sender!r} is malformed") from None

    def save(self, state: Body) -> bytes:
        """Seal a party's state to itself, which hides it and shows any damage."""
        return self.seal(self._keys.name, bytes(32), state)

    def restore(self, saved: bytes, schema: type[SomeBody]) -> SomeBody:
        require("state", saved, bytes)
        envelope = _first(self._study, memoryview(saved))
        if len(envelope.data) != len(saved) or {envelope.sender, envelope.recipient} != {self._keys.name}:
            raise MessageError(f"this is not the saved state of {self._keys.name!r}", "unexpected")
        return self.open(envelope, schema)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"a message of {size:,} bytes would pass the limit of {limit:,}; "
            "sum fewer values at a time, or narrow bound= and resolution=",
            "oversized",
        )
