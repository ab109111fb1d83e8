"""A transport for parties that are all in one process. It carries the same bytes as any other transport."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from securefed import threads
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.holder import Holder
from securefed.protocol.transports.waiting import is_for_a_holder


@dataclass(frozen=True)
class RecordedMessage:
    """One message in a transcript: who sent it to whom, and its sealed bytes."""

    sender: str
    recipient: str
    data: bytes = field(repr=False)

    @property
    def kind(self) -> str:
        """The kind of message, such as "ask", "upload" or "reply". protocols/messages/README.md lists all kinds."""
        return Kind(Header.of(self.data).kind).name.lower()


class MemoryTransport:
    """Delivers each request by calling its recipient's `receive`. It can also simulate parties that fail.

    Attributes:
        transcript: Every message so far, if `record` is set.
        offline: The names of parties that get no request at all.
        dropouts: The names of parties that upload their input, and then answer nothing more.
        side_by_side: Whether the parties work at the same time, on threads. Their answers keep the same order.
    """

    def __init__(self, parties: Iterable[Holder], record: bool = False) -> None:
        parties = list(parties.values() if isinstance(parties, Mapping) else parties)
        self.parties = {party.name: party for party in parties}
        self.record = record
        self.transcript: list[RecordedMessage] = []
        self.offline: set[str] = set()
        self.dropouts: set[str] = set()
        self.side_by_side = False

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        def deliver(name: str) -> tuple[RecordedMessage, ...]:
            party = self.parties[name]
            request = RecordedMessage(party.study.coordinator.name, name, requests[name])
            if name in self.dropouts and is_for_a_holder(request.data):
                return ()
            return request, RecordedMessage(name, request.sender, party.receive(request.data))

        present = [name for name in requests if name in self.parties and name not in self.offline]
        each = threads.in_order if self.side_by_side else map
        for messages in each(deliver, present):
            if self.record:
                self.transcript += messages
            if messages:
                yield messages[-1].data
