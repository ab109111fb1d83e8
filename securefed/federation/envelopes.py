"""The wire format. A message is one envelope, followed by any that are relayed with it.

    envelope = header ‖ HPKE(body, info = header) ‖ Ed25519(SHA-256(header ‖ sealed body))

Anyone with the study can check an envelope, and only its recipient can open it.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar, NamedTuple, TypeVar

import msgspec

from securefed.crypto.sealing import SEAL_OVERHEAD, SIGNATURE_BYTES
from securefed.errors import InputError, MessageError, StudyError, require
from securefed.federation.keys import PrivateKeys
from securefed.federation.study import MAX_MESSAGE_BYTES, Study
from securefed.integers import Buffer

MAGIC = b"SFED"
VERSION = 1
HEADER = struct.Struct(">4sBB32s32sHHI")


class Header(NamedTuple):
    """An envelope's first bytes. Nothing in them is authentic until the signature is checked."""

    magic: bytes
    version: int
    kind: int
    study: bytes
    question: bytes
    sender: int
    recipient: int
    sealed_length: int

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


_KINDS = frozenset(Kind)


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
    digest: bytes = field(repr=False)
    """What the sender signed."""

    @property
    def signature(self) -> bytes:
        return bytes(self.data[-SIGNATURE_BYTES:])

    @property
    def stamp(self) -> bytes:
        """The digest and its signature, which identify this very envelope."""
        return self.digest + self.signature


class Sealed(NamedTuple):
    """A new envelope, in pieces so that a message is copied together only once."""

    pieces: tuple[bytes, ...]
    stamp: bytes


class Relayed(NamedTuple):
    """An envelope that the coordinator keeps for another party."""

    data: memoryview
    stamp: bytes


def receipt_for(envelopes: Iterable[Envelope | Sealed | Relayed]) -> bytes:
    """Digest the envelopes' stamps, so that one signature can vouch for them all without hashing them again."""
    return hashlib.sha256(b"".join(envelope.stamp for envelope in envelopes)).digest()


def split(study: Study, message: bytes, verify: bool = True) -> list[Envelope]:
    """Cut a message into envelopes of this study, and check each one's signature unless that was done already."""
    return [_authentic(study, envelope) if verify else envelope for envelope in _cut(study, message)]


def _cut(study: Study, message: bytes) -> Iterator[Envelope]:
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
        yield (envelope := _first(study, rest))
        if not (rest := rest[len(envelope.data) :]):
            return
    raise MessageError("the message holds more envelopes than the study has sites")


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
    if max(sender, recipient) >= len(study.parties) or kind not in _KINDS:
        raise MessageError("the message was altered: it names an unknown party or kind", "altered")
    author, end = study.parties[sender].name, HEADER.size + length
    if len(data) < end + SIGNATURE_BYTES:
        raise MessageError(f"the message from {author!r} is truncated; send it again", "truncated")
    digest = hashlib.sha256(data[:end]).digest()
    return Envelope(Kind(kind), question, author, study.parties[recipient].name, data[: end + SIGNATURE_BYTES], digest)


def _authentic(study: Study, envelope: Envelope) -> Envelope:
    if not study.parties[study.numbers[envelope.sender]].verifier.signed(envelope.digest, envelope.signature):
        raise MessageError(
            f"the message from {envelope.sender!r} fails its signature: it was altered, or signed with another key",
            "altered",
        )
    return envelope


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

    def seal(self, recipient: str, question: bytes, body: Body) -> Sealed:
        study, plaintext = self._study, msgspec.msgpack.encode(body)
        # Saved state is never sent, so only the cipher's own limit applies to it.
        limit = MAX_MESSAGE_BYTES if body.kind == Kind.STATE else study.max_message_bytes
        _check_size(len(plaintext) + HEADER.size + SEAL_OVERHEAD + SIGNATURE_BYTES, limit)
        route = study.numbers[self._keys.name], study.numbers[recipient]
        header = HEADER.pack(MAGIC, VERSION, body.kind, study.hash, question, *route, len(plaintext) + SEAL_OVERHEAD)
        sealed = study.parties[route[1]].verifier.seal(plaintext, header)
        hashed = hashlib.sha256(header)
        hashed.update(sealed)
        signature = self._keys.signer.sign(digest := hashed.digest())
        return Sealed((header, sealed, signature), digest + signature)

    def write(self, recipient: str, question: bytes, body: Body, relayed: Iterable[Buffer] = ()) -> bytes:
        """Return a message: the body's envelope, then the relayed bytes."""
        return self.bundle([*self.seal(recipient, question, body).pieces, *relayed])

    def bundle(self, pieces: Sequence[Buffer]) -> bytes:
        _check_size(sum(map(len, pieces)), self._study.max_message_bytes)
        return b"".join(pieces)

    def accept(self, message: bytes) -> tuple[Envelope, list[Envelope]]:
        """Check a message for this party, and return its own envelope and the relayed ones.

        Envelopes that are only passing through are left for their recipients to authenticate.
        """
        study, name, envelopes = self._study, self._keys.name, _cut(self._study, message)
        if (first := _authentic(study, next(envelopes))).recipient != name:
            raise MessageError(
                f"the message from {first.sender!r} is addressed to {first.recipient!r}, not {name!r}", "misaddressed"
            )
        return first, [_authentic(study, other) if other.recipient == name else other for other in envelopes]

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
        return b"".join(self.seal(self._keys.name, bytes(32), state).pieces)

    def restore(self, saved: bytes, schema: type[SomeBody]) -> SomeBody:
        require("state", saved, bytes)
        envelope = _authentic(self._study, _first(self._study, memoryview(saved)))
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
