"""What the coordinator hands a transport for one round."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from securefed.arithmetic.integers import Buffer
from securefed.protocol import envelopes
from securefed.protocol.envelopes import Body, Kind
from securefed.protocol.mailbox import Mailbox


class Outbox(Mapping[str, bytes]):
    """A round's messages by recipient. Each is sealed when it is read, so that they are never all in memory.

    Args:
        contents: Each recipient's request, and the envelopes that go with it.
        has_enough: Says whether the round could now be closed without those who are silent.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        kind: Kind,
        question: bytes,
        contents: Mapping[str, tuple[Body, Sequence[Buffer]]],
        has_enough: Callable[[], bool],
    ) -> None:
        self._mailbox, self._question, self._contents = mailbox, question, contents
        self.kind, self.has_enough = kind, has_enough

    def __getitem__(self, name: str) -> bytes:
        return self._mailbox.write(name, self._question, *self._contents[name])

    def __contains__(self, name: object) -> bool:
        return name in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def check(self, message: bytes) -> None:
        """Raise `MessageError` unless a message to or from the coordinator is whole and authentic."""
        self._mailbox.authenticate(next(envelopes.cut(self._mailbox.study, message)))
