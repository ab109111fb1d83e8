"""One party's end of the wire: it seals bodies into envelopes, and authenticates and opens those that it gets."""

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


class Mailbox:
    """Writes and reads envelopes as one party of a study."""

    def __init__(self, study: BaseStudy, keys: PrivateKeys) -> None:
        if not isinstance(study, BaseStudy):
            raise StudyError(f"a party's study must be of type Study, not {type(study).__name__}; use Study.load(path)")
        require("a party's keys", keys, PrivateKeys)
        if keys.name not in study.numbers:
            raise StudyError(f"{keys.name!r} is not a party of this study")
        if study.parties[study.numbers[keys.name]] != keys.public:
            raise StudyError(f"these are not the keys that the study lists for {keys.name!r}")
        self.study, self.name, self._keys = study, keys.name, keys

    def pair_key(self, other: str) -> PairKey:
        return self._keys.signer.pair_key(self.study.parties[self.study.numbers[other]].identity)

    def seal(self, recipient: str, question: bytes, body: Body, relayed: Sequence[Buffer] = ()) -> Sealed:
        study, encoded = self.study, body.encoded()
        lengths = NONCE_BYTES + sum(map(len, encoded)) + TAG_BYTES, sum(map(len, relayed))
        # Saved state is never sent, so only the cipher's own limit applies to it.
        _check_size(
            HEADER.size + sum(lengths), MAX_MESSAGE_BYTES if body.kind == Kind.STATE else study.max_message_bytes
        )
        route = study.numbers[self.name], study.numbers[recipient]
        header = HEADER.pack(MAGIC, VERSION, body.kind, study.hash, question, *route, *lengths)
        pieces = self.pair_key(recipient).seal(encoded, header, relayed)
        return Sealed((header, *pieces), pieces[0] + pieces[-1][-TAG_BYTES:])

    def write(self, recipient: str, question: bytes, body: Body, relayed: Sequence[Buffer] = ()) -> bytes:
        """Return a message: the body's envelope, then the relayed bytes."""
        return b"".join([*self.seal(recipient, question, body, relayed).pieces, *relayed])

    def accept(self, message: bytes) -> tuple[Envelope, list[Envelope]]:
        """Check a message for this party, and return its own envelope and the relayed ones.

        Each relayed envelope's own sender is authenticated by its recipient, on opening it.
        """
        rest = envelopes.cut(self.study, message)
        first = next(rest)
        if self.name in (first.sender, first.recipient):
            self.authenticate(first)
        if first.recipient != self.name:
            raise MessageError(
                f"the message from {first.sender!r} is addressed to {first.recipient!r}, not {self.name!r}",
                "misaddressed",
            )
        if len(first.data) + len(first.following) != memoryview(message).nbytes:
            raise MessageError(f"the message from {first.sender!r} was altered: bytes were added to it", "altered")
        return first, list(rest)

    def authenticate(self, envelope: Envelope) -> bytes:
        """Check an envelope that this party sent or was sent, and return its plaintext."""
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

    def open(self, envelope: Envelope, schema: type[SomeBody]) -> SomeBody:
        if envelope.kind != schema.kind:
            raise MessageError(f"an unexpected {envelope.kind.name} came from {envelope.sender!r}", "unexpected")
        return _decode(self.authenticate(envelope), schema, envelope.sender)

    def save(self, state: Body) -> bytes:
        """Seal a party's state to itself, which hides it and shows any damage."""
        return self.write(self.name, bytes(32), state)

    def restore(self, saved: bytes, schema: type[SomeBody], upgrade: Callable[[Any], Any] = list) -> SomeBody:
        """Open a saved state. If an earlier release saved it, `upgrade` puts its contents into today's layout."""
        require("state", saved, bytes)
        if earlier_messages.is_of_earlier_release(saved):
            contents = upgrade(earlier_messages.open_state(saved, self.study, self._keys))
            return _decode(msgspec.msgpack.encode(contents), schema, self.name)
        envelope = envelopes.first_of(self.study, memoryview(saved))
        if len(envelope.data) != len(saved) or {envelope.sender, envelope.recipient} != {self.name}:
            raise MessageError(f"this is not the saved state of {self.name!r}", "unexpected")
        return self.open(envelope, schema)


def _decode(plaintext: bytes, schema: type[SomeBody], sender: str) -> SomeBody:
    try:
        return msgspec.msgpack.decode(plaintext, type=schema)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise MessageError(f"the {schema.kind.name} from {sender!r} is malformed") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"a message of {size:,} bytes would pass the limit of {limit:,}; "
            "sum fewer values at a time, or narrow bound= and resolution=",
            "oversized",
        )
