"""What the coordinator hands a transport for one round."""

from collections.abc import Callable, Iterator, Mapping

from securefed.federation import envelopes
from securefed.federation.envelopes import Body
from securefed.federation.mailbox import Mailbox


class Outbox(Mapping[str, bytes]):
    """A round's messages by recipient. Each is sealed when it is read, so that they are never all in memory.

    Args:
        contents: Each recipient's request, and the shares that go with it.
        has_enough: Says whether the round could now be closed without those who are silent.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        question: bytes,
        contents: Mapping[str, tuple[Body, list[memoryview]]],
        has_enough: Callable[[], bool],
    ) -> None:
        self._mailbox, self._question, self._contents = mailbox, question, contents
        self.study, self.has_enough = mailbox.study, has_enough

    def __getitem__(self, name: str) -> bytes:
        return self._mailbox.write(name, self._question, *self._contents[name])

    def __contains__(self, name: object) -> bool:
        return name in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    @property
    def asks_for_inputs(self) -> bool:
        return any(body.kind == envelopes.Kind.ASK for body, _ in self._contents.values())

    def check(self, message: bytes) -> None:
        """Raise `MessageError` unless a message to or from the coordinator is whole and authentic."""
        self._mailbox.authenticate(next(envelopes.cut(self.study, message)))
