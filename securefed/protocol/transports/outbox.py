"""The requests that the coordinator hands to a transport for one round."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from securefed.arithmetic.integers import Buffer
from securefed.protocol import envelopes
from securefed.protocol.envelopes import Body, Kind
from securefed.protocol.mailbox import Mailbox

RequestContents = tuple[Body, Sequence[Buffer]]
"""A request's body, and the sealed envelopes that are relayed with it."""


class Outbox(Mapping[str, bytes]):
    """One round's requests, by recipient. Each is sealed only when it is read, so they are never all in memory.

    Args:
        question: The hash of the question.
        has_enough: Says whether the round could now be closed without the parties that have not answered.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        kind: Kind,
        question: bytes,
        contents: Mapping[str, RequestContents],
        has_enough: Callable[[], bool],
    ) -> None:
        self.kind = kind
        self.has_enough = has_enough
        self._mailbox = mailbox
        self._question = question
        self._contents = contents

    def __getitem__(self, name: str) -> bytes:
        body, relayed = self._contents[name]
        return self._mailbox.write(name, self._question, body, relayed)

    def __contains__(self, name: object) -> bool:
        return name in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def check(self, message: bytes) -> None:
        """Raise `MessageError` unless a message to or from the coordinator is whole and authentic."""
        self._mailbox.authenticate_whole(next(envelopes.iter_envelopes(self._mailbox.study, message)), message)
