"""Opens stored messages and saved states of versions 1 and 2. No party answers such a message any more.

version 1:  header ‖ HPKE(body) ‖ Ed25519(SHA-256(header ‖ sealed body))
version 2:  header ‖ length of what is relayed ‖ AES-GCM(body), under the key of its sender and recipient
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from securefed.crypto.sealing import SIGNATURE_BYTES, PublicIdentity, SecretIdentity
from securefed.errors import MessageError

_HEADER = struct.Struct(">4sBB32s32sHHI")
_RELAYED_LENGTH = 4  # the size in bytes of the field that version 2 adds to the header
_KINDS = dict(enumerate(("ask", "upload", "share", "collect", "reply", "refusal", "state", "lost", "secret"), start=1))


class Party(Protocol):
    """The attributes of `PublicKeys` that are used here. This package cannot import the protocol's classes."""

    @property
    def name(self) -> str: ...
    @property
    def identity(self) -> bytes: ...


class Roster(Protocol):
    """The attributes of a `Study` that are used here."""

    @property
    def parties(self) -> Sequence[Party]: ...
    @property
    def hash(self) -> bytes: ...
    @property
    def earlier_hash(self) -> bytes: ...


class Keys(Protocol):
    """The attributes of `PrivateKeys` that are used here."""

    @property
    def name(self) -> str: ...
    @property
    def signer(self) -> SecretIdentity: ...


class StoredEnvelope(NamedTuple):
    """One envelope of a stored message."""

    kind: str
    sender: str
    recipient: str
    question: bytes
    body: list[Any] | None
    """The body's fields, in the order of protocols/messages/README.md. None if the given keys cannot open it."""


def is_of_earlier_release(message: bytes) -> bool:
    return message[:5] in (b"SFED\x01", b"SFED\x02")


def open_message(message: bytes, study: Roster, keys: Keys) -> list[StoredEnvelope]:
    """Return the envelopes of a message from an earlier release, checked and opened as far as these keys allow."""
    envelopes: list[StoredEnvelope] = []
    rest = bytes(message)
    while rest or not envelopes:
        envelope, size = _open_first(rest, study, keys)
        envelopes.append(envelope)
        rest = rest[size:]
    if all(envelope.body is None for envelope in envelopes):
        raise MessageError(
            f"the keys of {keys.name!r} open no envelope of this message; use its recipient's keys", "misaddressed"
        )
    return envelopes


def open_state(saved: bytes, study: Roster, keys: Keys) -> list[Any]:
    """Return the fields of a state that an earlier release saved for the party with these keys."""
    state, *others = open_message(saved, study, keys)
    if others or state.body is None or (state.kind, state.sender, state.recipient) != ("state", keys.name, keys.name):
        raise MessageError(
            f"this is not the saved state of {keys.name!r}; pass what that party's save() returned", "unexpected"
        )
    return state.body


def _open_first(data: bytes, study: Roster, keys: Keys) -> tuple[StoredEnvelope, int]:
    """Return the first envelope in `data`, and how many bytes it takes."""
    if not is_of_earlier_release(data) or len(data) < _HEADER.size + _RELAYED_LENGTH:
        raise MessageError("the bytes are not a complete securefed message of version 1 or 2")
    _, version, kind, study_hash, question, sender_number, recipient_number, length = _HEADER.unpack_from(data)
    if study_hash != study.hash and study_hash != study.earlier_hash:
        raise MessageError("the message belongs to another study, with other parties, keys or settings", "wrong-study")
    if max(sender_number, recipient_number) >= len(study.parties) or kind not in _KINDS:
        raise MessageError("the message was altered: it names an unknown party or kind of message", "altered")
    sender, recipient = study.parties[sender_number], study.parties[recipient_number]
    open_envelope = _open_version_1 if version == 1 else _open_version_2
    plaintext, size = open_envelope(data, length, sender, recipient, keys)
    body = None if plaintext is None else msgspec.msgpack.decode(plaintext)
    return StoredEnvelope(_KINDS[kind], sender.name, recipient.name, question, body), size


def _open_version_1(
    data: bytes, length: int, sender: Party, recipient: Party, keys: Keys
) -> tuple[bytes | memoryview | None, int]:
    end = _HEADER.size + length
    size = end + SIGNATURE_BYTES
    if not PublicIdentity(sender.identity).signed(hashlib.sha256(data[:end]).digest(), data[end:size]):
        raise _altered(sender)
    if recipient.name != keys.name:
        return None, size
    return keys.signer.open(data[_HEADER.size : end], data[: _HEADER.size]), size


def _open_version_2(
    data: bytes, length: int, sender: Party, recipient: Party, keys: Keys
) -> tuple[bytes | memoryview | None, int]:
    start = _HEADER.size + _RELAYED_LENGTH
    end = start + length
    relayed = int.from_bytes(data[_HEADER.size : start])
    if len(data) < end + relayed:
        raise _altered(sender)
    if keys.name not in (sender.name, recipient.name):
        return None, end
    other = recipient if sender.name == keys.name else sender
    plaintext = keys.signer.pair_key(other.identity).open(data[start:end], data[:start], data[end : end + relayed])
    if plaintext is None:
        raise _altered(sender)
    return plaintext, end


def _altered(sender: Party) -> MessageError:
    return MessageError(f"the message from {sender.name!r} is not authentic: it was altered or cut short", "altered")
