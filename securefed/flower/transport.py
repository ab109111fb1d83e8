"""A transport that carries the parties' sealed messages inside Flower's messages."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from securefed.errors import MessageError, quoted
from securefed.flower.records import PROBLEMS, RECORD, STATUS, WRONG_KIND, log, packed, unpacked
from securefed.protocol.transports.waiting import Patience
from securefed.tables.study import Study

POLL_SECONDS = 0.2
_MOST_TRIES = 3
# After these errors, sending the message again would not help.
_PERMANENT = {
    ErrorCode.LOAD_CLIENT_APP_EXCEPTION: "could not load the app",
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION: "raised an exception",
    ErrorCode.MOD_FAILED_PRECONDITION: "has a mod that refused the message",
    ErrorCode.INVALID_FAB: "rejected the app's bundle",
}
# These say only that a node was away or slow. So they use up no try, and the timeout alone ends the wait.
_ABSENCES = (ErrorCode.NODE_UNAVAILABLE, ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)


@dataclass
class _Exchange:
    """The progress of one call of `FlowerTransport.exchange`. Parties are names, and nodes are Flower's ids."""

    waiting: set[str]
    """The parties that have not answered yet."""
    asked: set[int] = field(default_factory=set)
    given_up: set[int] = field(default_factory=set)
    """The nodes from which no answer is expected any more."""
    failures: Counter[int] = field(default_factory=Counter)
    """How often each node has crashed on its message, or Flower has not taken that message."""
    message_ids: set[str] = field(default_factory=set)


class FlowerTransport:
    """The coordinator's end of the transport, for use inside a Flower ServerApp.

    Flower knows nodes only by numeric ids, and the study knows parties by name. The transport learns which node is
    which party from the nodes' replies.

    Args:
        timeout: How many seconds to wait in each round.
        message_type: The ClientApp's handler to which the messages go.
        grace: Once enough parties have answered, wait only this many seconds for the rest.
    """

    def __init__(
        self, grid: Grid, study: Study, timeout: float = 3600, message_type: str = "query", grace: float | None = None
    ) -> None:
        self.grid = grid
        self.study = study
        self.timeout = timeout
        self.message_type = message_type
        self.grace = grace
        self.names: dict[int, str] = {}
        """The party that each node says it is. A false name gains nothing, because every request is sealed."""
        self._sent: dict[str, int] = {}
        """The node of each message that has had no reply yet, by the message's id."""

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        """Send each party its request, and yield the answers as they come, until no more can come or time is up."""
        patience = self._patience(requests)
        state = _Exchange(waiting=set(requests))
        while True:
            self._send_requests(requests, state)
            for message_id, node, reply in self._pull():
                if message_id in state.message_ids:  # otherwise the reply is late for an earlier exchange
                    yield from self._take_reply(node, reply, state)
            # A node that failed before it gave its name is assumed to be one of the missing parties.
            hopeless = {self.names.get(node, node) for node in state.given_up if self._may_be(node, state.waiting)}
            if len(hopeless) >= len(state.waiting) or patience.is_over:
                return
            time.sleep(POLL_SECONDS)

    def _send_requests(self, requests: Mapping[str, bytes], state: _Exchange) -> None:
        """Send a request to each connected node that has none yet, and may be a party that has not answered."""
        connected = self.grid.get_node_ids()
        nodes = [node for node in connected if node not in state.asked and self._may_be(node, state.waiting)]
        # Flower drops a whole batch that is too large. So on a second try, each message goes alone.
        is_retry = any(state.failures[node] for node in nodes)
        batches = [[node] for node in nodes] if is_retry else [nodes]
        for batch in batches:
            accepted = self._push(self._messages_for(batch, requests))
            state.message_ids.update(accepted)
            state.asked.update(accepted.values())
            for node in set(batch) - state.asked:
                state.failures[node] += 1
                if state.failures[node] >= _MOST_TRIES:
                    log.warning("Flower did not take the message for %s; it may be too large", self._label(node))
                    state.asked.add(node)
                    state.given_up.add(node)

    def _take_reply(self, node: int, reply: Message, state: _Exchange) -> Iterator[bytes]:
        if reply.has_error():
            if reply.error.code not in _ABSENCES:
                state.failures[node] += 1
            if self._is_permanent(reply) or state.failures[node] >= _MOST_TRIES:
                self._report_failure(node, reply)
                state.given_up.add(node)
            else:
                state.asked.discard(node)  # the node gets the request again when it is back
            return
        for party, answer in self.answers([reply]):
            if party in state.waiting:
                state.waiting.remove(party)
                yield answer
        if node not in self.names or self.names[node] in state.waiting:  # the node replied without an answer
            state.given_up.add(node)

    def answers(self, replies: Iterable[Message]) -> Iterator[tuple[str, bytes]]:
        """Yield each party's name and sealed answer from the nodes' replies, and note which node is which party."""
        for reply in replies:
            if reply.has_error() or STATUS not in reply.content.config_records:
                continue
            status = reply.content.config_records[STATUS]
            if "party" not in status:
                # The node may not belong to this study at all, so the sum goes on without it.
                if status.get("problem") != WRONG_KIND:
                    log.warning("node %d could not load its key, and its own log says why", reply.metadata.src_node_id)
                continue
            name = self.names[reply.metadata.src_node_id] = str(status["party"])
            if "problem" in status and name in self.study.numbers:
                code = str(status["problem"])
                reason = PROBLEMS.get(code, PROBLEMS["failed"])
                self._rejected(name, MessageError(f"{quoted([name])} rejected the request: {reason}", code))
            answers = unpacked(reply)
            if name in answers:
                yield name, answers[name]

    def _patience(self, requests: Mapping[str, bytes]) -> Patience:
        return Patience(requests, self.timeout, self.grace)

    def _messages_for(self, nodes: list[int], requests: Mapping[str, bytes]) -> list[Message]:
        """Address each node its own request. A node that has not said who it is gets those of all unknown parties."""
        unknown_parties = [party for party in requests if party not in self.names.values()]
        messages = []
        for node in nodes:
            parties = [self.names[node]] if node in self.names else unknown_parties
            own_requests = {party: requests[party] for party in parties if party in requests}
            messages.append(Message(RecordDict({RECORD: packed(own_requests)}), node, self.message_type))
        return messages

    def _rejected(self, name: str, error: MessageError) -> None:
        raise error

    def _is_permanent(self, reply: Message) -> bool:
        return reply.error.code in _PERMANENT

    def _report_failure(self, node: int, reply: Message) -> None:
        # Flower's own reason is an exception's text. It is not logged here, because it can quote a site's data.
        cause = _PERMANENT.get(reply.error.code, "ended several times while it answered")
        if reply.error.code in _ABSENCES:
            cause = "did not answer before its message expired"
        log.warning("%s %s, and its own log says why", self._label(node), cause)

    def _push(self, messages: list[Message]) -> dict[str, int]:
        """Hand messages to Flower. Return the node of each message that Flower accepted, by the message's id."""
        if not messages:
            return {}
        message_ids = list(self.grid.push_messages(messages))
        if len(message_ids) != len(messages):
            return {}
        pairs = zip(message_ids, messages, strict=True)
        accepted = {message_id: message.metadata.dst_node_id for message_id, message in pairs if message_id}
        self._sent.update(accepted)
        return accepted

    def _pull(self) -> list[tuple[str, int, Message]]:
        """Fetch the new replies. Return each with the id of the message that it answers, and with its node."""
        if not self._sent:
            return []
        pulled = []
        for reply in self.grid.pull_messages(list(self._sent)):
            message_id = reply.metadata.reply_to_message_id
            if message_id in self._sent:
                pulled.append((message_id, self._sent.pop(message_id), reply))
        return pulled

    def _may_be(self, node: int, waiting: Collection[str]) -> bool:
        """Say whether the node is one of these parties, or could be because it has not given its name."""
        return node not in self.names or self.names[node] in waiting

    def _label(self, node: int) -> str:
        return quoted([self.names[node]]) if node in self.names else f"node {node}"
