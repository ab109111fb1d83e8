"""Seals the messages that one party sends, and authenticates and opens the messages that it receives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from securefed.arithmetic.integers import Buffer
from securefed.crypto.pairs import NONCE_BYTES, TAG_BYTES, PairKey
from securefed.errors import InputError, MessageError, StudyError, require
from securefed.migrations import messages as earlier_messages
from securefed.protocol import envelopes
from securefed.protocol.envelopes import HEADER, MAGIC, VERSION, Body, Envelope, Kind, Sealed
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.study import MAX_MESSAGE_BYTES, BaseStudy

SomeBody = TypeVar("SomeBody", bound=Body)


def check_party(study: BaseStudy, keys: PrivateKeys) -> None:
    """Raise unless these are the private keys of one of the study's parties."""
    if not isinstance(study, BaseStudy):
        raise StudyError(f"a party's study must be of type Study, not {type(study).__name__}; use Study.load(path)")
    require("a party's keys", keys, PrivateKeys)
    if keys.name not in study.numbers:
        raise StudyError(f"{keys.name!r} is not a party of this study; check the study file and the key file")
    if study.parties[study.numbers[keys.name]] != keys.public:
        raise StudyError(
            f"these are not the keys that the study lists for {keys.name!r}; use the private keys whose "
            "public half went into the study"
        )


class Mailbox:
    """Writes and reads envelopes with one party's keys."""

    def __init__(self, study: BaseStudy, keys: PrivateKeys) -> None:
        check_party(study, keys)
        self.study, self.name, self._keys = study, keys.name, keys

    def pair_key(self, other: str) -> PairKey:
        """Return the key that only this party and the other party have."""
        return self._keys.signer.pair_key(self.study.parties[self.study.numbers[other]].identity)

    def seal(self, recipient: str, question: bytes, body: Body, relayed: Sequence[Buffer] = ()) -> Sealed:
        """Encrypt a body into an envelope, whose tag also covers the `relayed` bytes that will follow it."""
        study, plaintext = self.study, body.serialized()
        sealed_length = NONCE_BYTES + sum(map(len, plaintext)) + TAG_BYTES
        relayed_length = sum(map(len, relayed))
        # A saved state is never sent, so only the cipher's own limit applies to it.
        limit = MAX_MESSAGE_BYTES if body.kind == Kind.STATE else study.max_message_bytes
        _check_size(HEADER.size + sealed_length + relayed_length, limit)
        route = study.numbers[self.name], study.numbers[recipient]
        header = HEADER.pack(MAGIC, VERSION, body.kind, study.hash, question, *route, sealed_length, relayed_length)
        pieces = self.pair_key(recipient).seal(plaintext, header, relayed)
        nonce, tag = pieces[0], pieces[-1][-TAG_BYTES:]
        return Sealed((header, *pieces), stamp=nonce + tag)

    def write(self, recipient: str, question: bytes, body: Body, relayed: Sequence[Buffer] = ()) -> bytes:
        """Return a message: the body's envelope, then the relayed bytes."""
        return b"".join([*self.seal(recipient, question, body, relayed).pieces, *relayed])

    def accept(self, message: bytes) -> tuple[Envelope, list[Envelope]]:
        """Authenticate a message to this party, and return its first envelope and the envelopes relayed with it.

        This proves that the first envelope's sender attached the relayed envelopes. Who wrote a relayed envelope is
        checked only when its own recipient opens it.
        """
        rest = envelopes.iter_envelopes(self.study, message)
        first = next(rest)
        if self.name in (first.sender, first.recipient):
            self.authenticate_whole(first, message)
        if first.recipient != self.name:
            raise MessageError(
                f"the message from {first.sender!r} is addressed to {first.recipient!r}, not {self.name!r}",
                "misaddressed",
            )
        return first, list(rest)

    def authenticate_whole(self, first: Envelope, message: bytes) -> None:
        """Check the tag of a message's first envelope, and that the tag covers all of the message."""
        self.authenticate(first)
        if len(first.data) + len(first.following) != memoryview(message).nbytes:
            raise MessageError(f"the message from {first.sender!r} was altered: bytes were added to it", "altered")

    def authenticate(self, envelope: Envelope) -> Buffer:
        """Check the tag of an envelope that this party sent or received, and return its plaintext."""
        if envelope.plaintext is None:
            key = self.pair_key(envelope.recipient if envelope.sender == self.name else envelope.sender)
            envelope.plaintext = key.open(
                envelope.data[HEADER.size :], envelope.data[: HEADER.size], envelope.following
            )
        if envelope.plaintext is None:
            raise MessageError(
                f"the message from {envelope.sender!r} is not authentic: it was altered, or sealed with another key",
                "altered",
            )
        return envelope.plaintext

    def open(self, envelope: Envelope, body_type: type[SomeBody]) -> SomeBody:
        """Authenticate an envelope, and return its body, which must be of the given type."""
        if envelope.kind != body_type.kind:
            raise MessageError(
                f"an unexpected {envelope.kind.name} message came from {envelope.sender!r}", "unexpected"
            )
        return _decode(self.authenticate(envelope), body_type, envelope.sender)

    def save(self, state: Body) -> bytes:
        """Seal a state as a message from this party to itself. No one else can read it, and any damage is detected."""
        return self.write(self.name, bytes(32), state)

    def restore(
        self, saved: bytes, body_type: type[SomeBody], convert_earlier: Callable[[Any], Any] = list
    ) -> SomeBody:
        """Open a saved state. If an earlier release saved it, `convert_earlier` gives it today's layout."""
        require("state", saved, bytes)
        if earlier_messages.is_of_earlier_release(saved):
            contents = convert_earlier(earlier_messages.open_state(saved, self.study, self._keys))
            return _decode(msgspec.msgpack.encode(contents), body_type, self.name)
        envelope = envelopes.first_of(self.study, memoryview(saved))
        if len(envelope.data) != len(saved) or {envelope.sender, envelope.recipient} != {self.name}:
            raise MessageError(
                f"this is not the saved state of {self.name!r}; pass what that party's save() returned", "unexpected"
            )
        return self.open(envelope, body_type)


def _decode(plaintext: Buffer, body_type: type[SomeBody], sender: str) -> SomeBody:
    try:
        return msgspec.msgpack.decode(plaintext, type=body_type)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise MessageError(
            f"the {body_type.kind.name} message from {sender!r} is authentic, but its body is malformed"
        ) from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"a message of {size:,} bytes would pass the limit of {limit:,}; "
            "sum fewer values at a time, or use fewer bits for each: lower bound= or raise resolution=",
            "oversized",
        )
