"""Carries the parties' bytes in Flower's messages."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from securefed.errors import MessageError, quoted
from securefed.flower.records import PROBLEMS, RECORD, STATUS, log, packed, unpacked
from securefed.protocol.transports.waiting import Patience
from securefed.tables.study import Study

POLL_SECONDS = 0.2
_MOST_TRIES = 3
# Sending the message again would end the same way.
_PERMANENT = {
    ErrorCode.LOAD_CLIENT_APP_EXCEPTION: "could not load the app",
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION: "raised an exception",
    ErrorCode.MOD_FAILED_PRECONDITION: "has a mod that refused the message",
    ErrorCode.INVALID_FAB: "rejected the app's bundle",
}


class FlowerTransport:
    """The coordinator's end, inside a ServerApp.

    Args:
        timeout: The seconds to wait in each round.
        grace: Once enough parties have answered, wait only so many seconds for the rest.
    """

    def __init__(
        self, grid: Grid, study: Study, timeout: float = 3600, message_type: str = "query", grace: float | None = None
    ) -> None:
        self.grid, self.study, self.timeout, self.message_type, self.grace = grid, study, timeout, message_type, grace
        self.names: dict[int, str] = {}
        """Who has answered from which node. It only saves traffic: every message is sealed."""
        self._sent: dict[str, int] = {}
        """The node of each message that has had no reply."""

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        patience, waiting = self._patience(requests), dict.fromkeys(requests)
        asked, given_up, tries, mine = set[int](), set[int](), Counter[int](), set[str]()
        while True:
            nodes = [node for node in self.grid.get_node_ids() if node not in asked and self._may_be(node, waiting)]
            # If Flower did not take a batch, which is how it treats one that is too large, each goes alone.
            for batch in [[node] for node in nodes] if any(tries[node] for node in nodes) else [nodes]:
                taken = self._push(self._requests_for(batch, requests))
                mine.update(taken)
                tries.update(batch)
                asked.update(taken.values())
                for node in (node for node in batch if node not in asked and tries[node] >= _MOST_TRIES):
                    log.warning("Flower did not take the message for %s; it may be too large", self._called(node))
                    asked.add(node)
                    given_up.add(node)
            for name, node, reply in self._pull():
                if name not in mine:  # it is late for an earlier exchange
                    continue
                if not reply.has_error():
                    for party, answer in self.answers([reply]):
                        if party in waiting:
                            del waiting[party]
                            yield answer
                elif not self._is_permanent(reply) and tries[node] < _MOST_TRIES:
                    asked.discard(node)  # it was killed, and gets the request again when it is back
                    continue
                else:
                    self._report_failure(node, reply)
                if reply.has_error() or node not in self.names or self.names[node] in waiting:
                    given_up.add(node)
            # A node that failed before it gave its name is taken to be one of the parties that are missing.
            hopeless = {self.names.get(node, node) for node in given_up if self._may_be(node, waiting)}
            if len(hopeless) >= len(waiting) or patience.is_over:
                return
            time.sleep(POLL_SECONDS)

    def wait_for_nodes(self, count: int) -> list[int]:
        deadline = time.monotonic() + self.timeout
        while len(nodes := list(self.grid.get_node_ids())) < count and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return nodes

    def messages(
        self, requests: Mapping[str, bytes], nodes: Iterable[int], **records: ArrayRecord | ConfigRecord
    ) -> list[Message]:
        """Address each node its own request. One that has not yet said who it is gets those of all unknown parties."""
        known = set(self.names.values())

        def own(node: int) -> dict[str, bytes]:
            names = [self.names[node]] if node in self.names else [name for name in requests if name not in known]
            return {name: requests[name] for name in names if name in requests}

        return [Message(RecordDict({**records, RECORD: packed(own(node))}), node, self.message_type) for node in nodes]

    def answers(self, replies: Iterable[Message]) -> Iterator[tuple[str, bytes]]:
        for reply in replies:
            if reply.has_error() or STATUS not in reply.content.config_records:
                continue
            status = reply.content.config_records[STATUS]
            if "party" not in status:
                # It may be no party of this study, so the sum goes on without it.
                log.warning("node %d could not load its key, and its own log says why", reply.metadata.src_node_id)
                continue
            name = self.names[reply.metadata.src_node_id] = str(status["party"])
            if "problem" in status and name in self.study.numbers:
                code = str(status["problem"])
                reason = PROBLEMS.get(code, PROBLEMS["failed"])
                self._rejected(name, MessageError(f"{quoted([name])} rejected the request: {reason}", code))
            if name in (answers := unpacked(reply)):
                yield name, answers[name]

    def _patience(self, requests: Mapping[str, bytes]) -> Patience:
        return Patience(requests, self.timeout, self.grace)

    def _requests_for(self, nodes: list[int], requests: Mapping[str, bytes]) -> list[Message]:
        return self.messages(requests, nodes)

    def _rejected(self, name: str, error: MessageError) -> None:
        raise error

    @staticmethod
    def _is_permanent(reply: Message) -> bool:
        return reply.error.code in _PERMANENT

    def _report_failure(self, node: int, reply: Message) -> None:
        # The reason that Flower passes on is an exception's text, which is not repeated since it can hold a cell.
        cause = _PERMANENT.get(reply.error.code, "ended several times while it answered")
        log.warning("%s %s, and its own log says why", self._called(node), cause)

    def _push(self, messages: list[Message]) -> dict[str, int]:
        """Return the node of each message that Flower took."""
        names = list(self.grid.push_messages(messages)) if messages else []
        nodes = [message.metadata.dst_node_id for message in messages] if len(names) == len(messages) else []
        self._sent.update(taken := {name: node for name, node in zip(names, nodes, strict=False) if name})
        return taken

    def _pull(self) -> list[tuple[str, int, Message]]:
        """Return each new reply, after the name of its message and its node."""
        replies = self.grid.pull_messages(list(self._sent)) if self._sent else ()
        named = ((reply.metadata.reply_to_message_id, reply) for reply in replies)
        return [(name, self._sent.pop(name), reply) for name, reply in named if name in self._sent]

    def _may_be(self, node: int, waiting: Collection[str]) -> bool:
        return node not in self.names or self.names[node] in waiting

    def _called(self, node: int) -> str:
        return quoted([self.names[node]]) if node in self.names else f"node {node}"
