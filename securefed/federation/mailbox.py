"""One party's end of the wire: it seals bodies into envelopes, and authenticates and opens those that it gets."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from securefed.crypto.pairs import NONCE_BYTES, TAG_BYTES, PairKey
from securefed.crypto.sealing import SEAL_OVERHEAD, SIGNATURE_BYTES
from securefed.errors import InputError, MessageError, StudyError, require
from securefed.federation import envelopes
from securefed.federation.envelopes import HEADER, HEADER_2, MAGIC, Body, Envelope, Header, Kind, Sealed
from securefed.federation.keys import PrivateKeys
from securefed.federation.study import MAX_MESSAGE_BYTES, Study
from securefed.integers import Buffer

SomeBody = TypeVar("SomeBody", bound=Body)


class Mailbox:
    """Writes and reads envelopes as one party of a study."""

    def __init__(self, study: Study, keys: PrivateKeys, saved: bytes | None = None) -> None:
        require("a party's study", study, Study)
        require("a party's keys", keys, PrivateKeys)
        if keys.name not in study.numbers:
            raise StudyError(f"{keys.name!r} is not a party of this study")
        if study.parties[study.numbers[keys.name]] != keys.public:
            raise StudyError(f"these are not the keys that the study lists for {keys.name!r}")
        if isinstance(saved, bytes) and len(saved) >= HEADER.size:
            study = study.as_stored(Header.of(saved).study)
        self.study, self._keys, self._number = study, keys, study.numbers[keys.name]

    def pair_key(self, other: str) -> PairKey:
        return self._keys.signer.pair_key(self.study.parties[self.study.numbers[other]].identity)

    def seal(self, recipient: str, question: bytes, body: Body, relayed: Sequence[Buffer] = ()) -> Sealed:
        study = self.study
        start = MAGIC, study.messages, body.kind, study.hash, question, self._number, study.numbers[recipient]
        # Saved state is never sent, so only the cipher's own limit applies to it.
        limit = MAX_MESSAGE_BYTES if body.kind == Kind.STATE else study.max_message_bytes
        if study.messages == 1:
            plaintext = msgspec.msgpack.encode(body.in_version_1())
            _check_size(HEADER.size + len(plaintext) + SEAL_OVERHEAD + SIGNATURE_BYTES, limit)
            return self._sign(recipient, HEADER.pack(*start, len(plaintext) + SEAL_OVERHEAD), plaintext)
        lengths = NONCE_BYTES + sum(map(len, encoded := body.encoded())) + TAG_BYTES, sum(map(len, relayed))
        _check_size(HEADER_2.size + sum(lengths), limit)
        header = HEADER_2.pack(*start, *lengths)
        pieces = self.pair_key(recipient).seal(encoded, header, relayed)
        return Sealed((header, *pieces), pieces[0] + pieces[-1][-TAG_BYTES:])

    def write(self, recipient: str, question: bytes, body: Body, relayed: Sequence[Buffer] = ()) -> bytes:
        """Return a message: the body's envelope, then the relayed bytes."""
        return self.bundle([*self.seal(recipient, question, body, relayed).pieces, *relayed])

    def bundle(self, pieces: Sequence[Buffer]) -> bytes:
        _check_size(sum(map(len, pieces)), self.study.max_message_bytes)
        return b"".join(pieces)

    def accept(self, message: bytes) -> tuple[Envelope, list[Envelope]]:
        """Check a message for this party, and return its own envelope and the relayed ones.

        Each relayed envelope's own sender is authenticated by its recipient, at the latest on opening it.
        """
        name, rest = self._keys.name, envelopes.cut(self.study, message)
        if (first := next(rest)).digest or name in (first.sender, first.recipient):
            self.authenticate(first)
        if first.recipient != name:
            raise MessageError(
                f"the message from {first.sender!r} is addressed to {first.recipient!r}, not {name!r}", "misaddressed"
            )
        if first.digest:
            return first, [self.authenticate(other) if other.recipient == name else other for other in rest]
        if len(first.data) + len(first.following) != memoryview(message).nbytes:
            raise MessageError(f"the message from {first.sender!r} was altered: bytes were added to it", "altered")
        return first, list(rest)

    def authenticate(self, envelope: Envelope) -> Envelope:
        """Check an envelope that this party sent or was sent."""
        if envelope.digest:
            return envelopes.signed(self.study, envelope)
        key = self.pair_key(envelope.recipient if envelope.sender == self._keys.name else envelope.sender)
        data, start = envelope.data, HEADER_2.size
        envelope.plaintext = key.open(data[start:], data[:start], envelope.following)
        if envelope.plaintext is None:
            raise MessageError(
                f"the message from {envelope.sender!r} is not authentic: it was altered, or sealed with another key",
                "altered",
            )
        return envelope

    def plaintext(self, envelope: Envelope) -> bytes:
        if envelope.plaintext is None and envelope.digest:
            header, sealed = envelope.data[: HEADER.size], envelope.data[HEADER.size : -SIGNATURE_BYTES]
            envelope.plaintext = self._keys.signer.open(sealed, bytes(header))
        return envelope.plaintext or self.authenticate(envelope).plaintext or b""

    def open(self, envelope: Envelope, schema: type[SomeBody]) -> SomeBody:
        if envelope.kind != schema.kind:
            raise MessageError(f"an unexpected {envelope.kind.name} came from {envelope.sender!r}", "unexpected")
        plaintext = self.plaintext(envelope)
        try:
            return msgspec.msgpack.decode(plaintext, type=schema)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise MessageError(f"the {envelope.kind.name} from {envelope.sender!r} is malformed") from None

    def save(self, state: Body) -> bytes:
        """Seal a party's state to itself, which hides it and shows any damage."""
        return b"".join(self.seal(self._keys.name, bytes(32), state).pieces)

    def restore(self, saved: bytes, schema: type[SomeBody]) -> SomeBody:
        require("state", saved, bytes)
        if (
            len(saved) >= HEADER.size
            and (before := self.study.for_saved_state(Header.of(saved).study)) is not self.study
        ):
            return Mailbox(before, self._keys).restore(saved, schema)
        envelope = envelopes.first_of(self.study, memoryview(saved))
        if len(envelope.data) != len(saved) or {envelope.sender, envelope.recipient} != {self._keys.name}:
            raise MessageError(f"this is not the saved state of {self._keys.name!r}", "unexpected")
        return self.open(self.authenticate(envelope), schema)

    def _sign(self, recipient: str, header: bytes, plaintext: bytes) -> Sealed:
        sealed = self.study.parties[self.study.numbers[recipient]].verifier.seal(plaintext, header)
        hashed = hashlib.sha256(header)
        hashed.update(sealed)
        signature = self._keys.signer.sign(digest := hashed.digest())
        return Sealed((header, sealed, signature), digest + signature)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"a message of {size:,} bytes would pass the limit of {limit:,}; "
            "sum fewer values at a time, or narrow bound= and resolution=",
            "oversized",
        )
