"""Passes real bytes between parties in one process."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.holder import Holder
from securefed.protocol.transports.waiting import is_for_a_holder


@dataclass(frozen=True)
class RecordedMessage:
    """One message, as it was carried."""

    sender: str
    recipient: str
    data: bytes = field(repr=False)

    @property
    def kind(self) -> str:
        """Such as "ask", "upload", "refusal", "collect" or "reply". protocols/messages lists them all."""
        return Kind(Header.of(self.data).kind).name.lower()


class MemoryTransport:
    """Delivers each message by a call.

    Attributes:
        transcript: Every message so far, if `record` is set.
        offline: Parties that get no message.
        dropouts: Parties that upload, and are then gone.
    """

    def __init__(self, parties: Iterable[Holder], record: bool = False) -> None:
        parties = list(parties.values() if isinstance(parties, Mapping) else parties)
        self.parties = {party.name: party for party in parties}
        self.record = record
        self.transcript: list[RecordedMessage] = []
        self.offline: set[str] = set()
        self.dropouts: set[str] = set()

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        for name in requests:
            if name in self.offline or name not in self.parties:
                continue
            party = self.parties[name]
            request = RecordedMessage(party.study.coordinator.name, name, requests[name])
            if name in self.dropouts and is_for_a_holder(request.data):
                continue
            self._note(request)
            answer = party.receive(request.data)
            self._note(RecordedMessage(name, request.sender, answer))
            yield answer

    def _note(self, record: RecordedMessage) -> None:
        if self.record:
            self.transcript.append(record)
