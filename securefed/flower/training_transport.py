"""The transport of a training run, in which nodes may come and go between rounds.

A node without `secure_mod` would answer a training message with its update in clear. So no node gets the model until it
has answered a greeting: an empty message, to which the mod replies with the party's name. A node that misses a round is
greeted again before it gets more work.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from flwr.app import DEFAULT_TTL, ConfigRecord, Message, Metadata, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from securefed.errors import MessageError, warn
from securefed.flower.records import RECORD, STATUS, WRONG_KIND, log, packed, unpacked
from securefed.flower.scaling import SECRET, is_dealt_for
from securefed.flower.transport import POLL_SECONDS, FlowerTransport
from securefed.protocol.envelopes import Kind
from securefed.protocol.transports.outbox import Outbox
from securefed.protocol.transports.waiting import Patience
from securefed.tables.study import Study

GREETING = "securefed.hello"
_NO_SUCH_HANDLER = "function registered with name"  # in Flower's error, which has no code of its own
_LEAST_GRACE_SECONDS = 5.0
_GREET_AGAIN_SECONDS = 60.0
# A round that needs a slow site waits this many times as long as the quickest site took, plus the timeout.
_SLOWEST_SITE_FACTOR = 10


class TrainingTransport(FlowerTransport):
    """Sends requests only to nodes that have given their names, and waits only for those that a round needs.

    Attributes:
        training_timeout: The longest wait for local training. `timeout` applies to all other waits.
        records: By site, the model and config to send with the next request. A site without an entry is not sent that
            request. It is None for requests that need no training.
        statuses: By party, the unsealed status that it sent in the latest sum.
        rejections: By party, why it rejected a request in the latest sum.
        replies: The replies in the latest sum, without their sealed uploads.
        secrets: By dealer and then by recipient, the sealed secrets from which sites scale their example counts.
        is_enough: Says whether a round could finish with the given parties.
        metadata: By site, the metadata of the strategy's message in this round, whose ttl and group_id we keep.
        find_message_type: Returns the type of the strategy's messages. It is called if a node has no function for
            the type with which it was greeted.
        in_every_message: The records that go with every request and greeting.
        has_wrong_kind_of_node: Whether a node is simulated although this is no rehearsal, or the other way round.
    """

    def __init__(self, grid: Grid, study: Study, timeout: float, grace: float | None) -> None:
        super().__init__(grid, study, timeout, "train", grace)
        self.metadata: Mapping[str, Metadata] = {}
        self.find_message_type: Callable[[], str] = lambda: self.message_type
        self.in_every_message: dict[str, ConfigRecord] = {}
        self.has_wrong_kind_of_node = False
        self.training_timeout = 3600.0
        self.records: Mapping[str, RecordDict] | None = None
        self.statuses: dict[str, ConfigRecord] = {}
        self.rejections: dict[str, MessageError] = {}
        self.secrets: dict[str, dict[str, bytes]] = {}
        self.replies: list[Message] = []
        self.is_enough: Callable[[Collection[str]], bool] = lambda present: False
        self._greeted: dict[int, float] = {}
        """When each node was last sent a greeting."""
        self._greeted_with: dict[int, str] = {}
        """The type of that greeting."""
        self._greetings: set[str] = set()
        """The ids of the greetings that have had no reply yet."""
        self._late: set[int] = set()
        """Nodes that missed a round. They get no more work until they have answered a greeting."""
        self._unfit: set[int] = set()
        """Nodes that lack the mod, a key or the app. Each is assumed to be one of the missing parties."""

    @property
    def present(self) -> dict[str, int]:
        """The node of each party that is connected, and is not still busy with an earlier round."""
        nodes = (node for node in self.grid.get_node_ids() if node in self.names and node not in self._late)
        return {self.names[node]: node for node in nodes if self.names[node] in self.study.numbers}

    def wait_for_parties(self, is_enough: Callable[[Collection[str]], bool], timeout: float) -> dict[str, int]:
        """Wait until enough parties are present, and then briefly for the others. Return each present party's node.

        This also returns with too few parties: after the timeout, or once no further party can be expected.
        """
        self.is_enough = is_enough
        start = time.monotonic()
        is_first_round = not self._greeted
        enough_since = None
        while True:
            connected = list(self.grid.get_node_ids())
            self._greet(node for node in connected if node in self._late)
            self._pull()
            present = self.present
            now = time.monotonic()
            other_parties = len(self.study.parties) - 1
            may_more_connect = len(present) + len(self._unfit.intersection(connected)) < other_parties
            if is_enough(present):
                enough_since = enough_since or now
                awaits_new_node = any(self._sent[greeting] not in self._late for greeting in self._greetings)
                # Only the first round waits for nodes that have not connected, since they may still be starting.
                is_worth_waiting = awaits_new_node or (is_first_round and may_more_connect)
                if not is_worth_waiting or now >= enough_since + self._grace_after(enough_since - start):
                    self._late.update(self._sent[greeting] for greeting in self._greetings)
                    return present
            elif now >= start + timeout or not (may_more_connect or self._greetings):
                return present
            time.sleep(POLL_SECONDS)

    def greet_all_again(self) -> None:
        """Send no more work to any node until it has answered a greeting of the present type of message."""
        self._late.update(self.names)
        self._unfit.clear()
        self._greeted.clear()

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        """Exchange as usual. If the requests carried the model, mark the nodes that did not answer as late."""
        sent_before = set(self._sent)
        try:
            yield from super().exchange(requests)
        finally:
            if self.records is not None:
                unanswered = self._sent.keys() - sent_before - self._greetings
                late = {self._sent[message_id] for message_id in unanswered}
                self._late.update(late)
                self._greet(late)
            self.records = None

    def answers(self, replies: Iterable[Message]) -> Iterator[tuple[str, bytes]]:
        for reply in replies:
            if not reply.has_error() and STATUS in reply.content.config_records:
                self._note_status(reply)
            yield from self._read(reply)

    def _note_status(self, reply: Message) -> None:
        """Keep a party's first status in this sum, and a copy of its reply without the large sealed upload."""
        status = reply.content.config_records[STATUS]
        party = str(status.get("party"))
        if party not in self.statuses:
            self.statuses[party] = status
            stripped = copy.copy(reply)
            stripped.content = RecordDict({STATUS: status})
            self.replies.append(stripped)

    def _read(self, reply: Message) -> Iterator[tuple[str, bytes]]:
        if not reply.has_error() and STATUS not in reply.content.config_records:
            self._lacks_the_mod(reply.metadata.src_node_id, "its reply came in clear, with any update in it")
        return super().answers([reply])

    def _greet(self, nodes: Iterable[int]) -> None:
        """Ask these nodes who they are, unless they were asked a short while ago."""
        now = time.monotonic()
        due = [node for node in nodes if now >= self._greeted.get(node, -math.inf) + _GREET_AGAIN_SECONDS]
        # A greeting has the type of a training message, since Flower calls the mod only if the app has a handler.
        records = {GREETING: ConfigRecord(), **self.in_every_message}
        accepted = self._push([Message(RecordDict(dict(records)), node, self.message_type) for node in due])
        self._greeted_with.update(dict.fromkeys(accepted.values(), self.message_type))
        self._greetings.update(accepted)
        self._greeted.update(dict.fromkeys(accepted.values(), now))

    def _pull(self) -> list[tuple[str, int, Message]]:
        """Greet new nodes and handle the replies to greetings. Return the other replies."""
        self._greet(node for node in self.grid.get_node_ids() if node not in self.names)
        pulled = super()._pull()
        answered = self._greetings.intersection(message_id for message_id, _, _ in pulled)
        self._greetings -= answered
        others = []
        for message_id, node, reply in pulled:
            if message_id not in answered:
                others.append((message_id, node, reply))
            elif reply.has_error():
                self._take_failed_greeting(node, reply)
            else:
                self._take_greeting(node, reply)
        return others

    def _take_greeting(self, node: int, reply: Message) -> None:
        list(self._read(reply))  # notes the node's name
        if node not in self.names:
            status = reply.content.config_records.get(STATUS, ConfigRecord())
            self.has_wrong_kind_of_node |= status.get("problem") == WRONG_KIND
            self._unfit.add(node)
            return
        self._late.discard(node)
        self._unfit.discard(node)
        self._greeted[node] = -math.inf  # the node may be greeted again at once
        lost = {greeting for greeting in self._greetings if self._sent[greeting] == node}
        self._greetings -= lost
        party = self.names[node]
        if party in self.study.site_names:
            dealt = unpacked(reply, SECRET)
            if is_dealt_for(self.study, dealt):
                self.secrets.setdefault(party, dealt)

    def _take_failed_greeting(self, node: int, reply: Message) -> None:
        if _NO_SUCH_HANDLER in (reply.error.reason or ""):
            self._lacks_the_handler(node)
        elif reply.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION:
            # The mod answers a greeting itself. Without the mod, the app gets a message with no model, and raises.
            self._lacks_the_mod(node, "its update would come in clear")
        elif self._is_permanent(reply):
            self._late.discard(node)
            self._unfit.add(node)
            self._report_failure(node, reply)
        else:
            self._late.add(node)
            self._greeted[node] = -math.inf

    def _lacks_the_handler(self, node: int) -> None:
        """Greet the node again if the strategy names an action, such as "train.finetune". Otherwise leave it out."""
        self.message_type = self.find_message_type()
        if self._greeted_with[node] != self.message_type:
            self._greeted[node] = -math.inf
            self._greet([node])
        elif self._leave_out(node):
            log.warning("node %d is left out, since its ClientApp has no function for %r", node, self.message_type)

    def _leave_out(self, node: int) -> bool:
        """Give a node no more work. Return False if it had already been left out, and so has been reported."""
        is_news = node not in self._unfit
        self.names.pop(node, None)
        self._late.discard(node)
        self._unfit.add(node)
        return is_news

    def _lacks_the_mod(self, node: int, consequence: str) -> None:
        if self._leave_out(node):
            problem = (
                f"node {node} lacks secure_mod, so {consequence}; it is left out until its ClientApp has "
                "mods=[secure_mod], first in the list"
            )
            log.warning(problem)
            warn(problem)

    def _patience(self, requests: Mapping[str, bytes]) -> Patience:
        return _TrainingPatience(self, requests)

    def _grace_after(self, elapsed: float) -> float:
        """Return how long to wait for the remaining sites, if enough have answered after `elapsed` seconds."""
        return min(_LEAST_GRACE_SECONDS + elapsed, self.timeout) if self.grace is None else self.grace

    def _may_be(self, node: int, waiting: Collection[str]) -> bool:
        return self.names.get(node) in waiting and (self.records is None or self.names[node] in self.records)

    def _messages_for(self, nodes: list[int], requests: Mapping[str, bytes]) -> list[Message]:
        return [self.message(self.names[node], node, requests) for node in nodes]

    def message(self, name: str, node: int, requests: Mapping[str, bytes]) -> Message:
        """Make the Flower message for one party: its sealed request, with the model and config if it is to train."""
        records: Any = self.records[name] if self.records else {}
        content = RecordDict({**records, **self.in_every_message, RECORD: packed({name: requests[name]})})
        original = self._metadata_for(name)
        return Message(content, node, self.message_type, ttl=original.ttl, group_id=original.group_id)

    def _metadata_for(self, party: str) -> Metadata:
        """A holder that the strategy did not sample gets the metadata of the first sampled site."""
        return self.metadata.get(party) or next(iter(self.metadata.values()))

    def _is_permanent(self, reply: Message) -> bool:
        # To send an expired message again would undo a time limit that the strategy has set.
        has_time_limit = any(original.ttl != DEFAULT_TTL for original in self.metadata.values())
        has_expired = reply.error.code == ErrorCode.MESSAGE_UNAVAILABLE
        return super()._is_permanent(reply) or (has_time_limit and has_expired)

    def _rejected(self, name: str, error: MessageError) -> None:
        log.warning("%s", error)
        self.rejections[name] = error


class _TrainingPatience(Patience):
    """Decides when a round of training has waited long enough.

    Nobody knows beforehand how long local training takes. So the deadline starts far off, and moves closer once the
    first sites have finished and shown how long it takes.
    """

    def __init__(self, transport: TrainingTransport, requests: Mapping[str, bytes]) -> None:
        self._transport = transport
        self._requests = requests
        self._start = time.monotonic()
        self._is_training = transport.records is not None
        self._is_for_inputs = isinstance(requests, Outbox) and requests.kind == Kind.ASK
        self._sent_before = set(transport._sent)
        self._idle_since: float | None = None
        self._deadline = self._start + (transport.training_timeout if self._is_training else transport.timeout)

    @property
    def is_over(self) -> bool:
        now = time.monotonic()
        self._move_deadline(now)
        if self._is_training and self._has_idled_too_long(now):
            return True
        return now >= self._deadline

    def _move_deadline(self, now: float) -> None:
        transport = self._transport
        elapsed = now - self._start
        if self.has_enough:
            # A further site's input is more data, and worth a wait. A further holder's reply adds nothing.
            wait = transport._grace_after(elapsed) if self._is_for_inputs else 0
            self._deadline = min(self._deadline, now + wait)
        elif self._is_training and transport.statuses:
            self._deadline = min(self._deadline, now + transport.timeout + _SLOWEST_SITE_FACTOR * elapsed)

    def _has_idled_too_long(self, now: float) -> bool:
        """Say whether no node has been working on this round for too long, as when a sampled site has died."""
        transport = self._transport
        being_worked_on = transport._sent.keys() - transport._greetings - self._sent_before
        if being_worked_on:
            self._idle_since = None
            return False
        if self._idle_since is None:
            self._idle_since = now
            return False
        # If the sites that are present could finish the round, it is better to stop soon and retry with them.
        if transport.is_enough(transport.present):
            wait = transport._grace_after(self._idle_since - self._start)
        else:
            wait = transport.timeout
        return now >= self._idle_since + wait
