"""The transport of a training run. It learns who each node is before any gets the model, and who is there now."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from securefed.errors import MessageError, warn
from securefed.flower.records import RECORD, STATUS, log, packed, unpacked
from securefed.flower.scaling import SECRET, is_of
from securefed.flower.transport import POLL_SECONDS, FlowerTransport
from securefed.protocol.envelopes import Kind
from securefed.protocol.transports.outbox import Outbox
from securefed.protocol.transports.waiting import Patience
from securefed.tables.study import Study

HELLO = "securefed.hello"
_LEAST_GRACE, _HELLO_AGAIN = 5.0, 60.0  # seconds
_SLOWEST_SITE = 10  # times as slow as the quickest, which a round that needs it waits for on top of the timeout


class Roll(FlowerTransport):
    """Sends requests only to nodes that have given their names, and waits only for those that a round needs.

    Attributes:
        records: By site, what goes with the next request: the model and the config. Others are not sent that request.
        statuses, rejections, replies: What each party said in the latest sum, without the sealed bytes.
        secrets: By dealer and recipient, the sealed secrets that scale example counts.
    """

    def __init__(self, grid: Grid, study: Study, timeout: float, grace: float | None) -> None:
        super().__init__(grid, study, timeout, "train", grace)
        self.training_timeout = 3600.0
        self.records: Mapping[str, RecordDict] | None = None
        self.statuses: dict[str, ConfigRecord] = {}
        self.rejections: dict[str, MessageError] = {}
        self.secrets: dict[str, dict[str, bytes]] = {}
        self.replies: list[Message] = []
        self.is_enough: Callable[[Collection[str]], bool] = lambda present: False
        self._greeted: dict[int, float] = {}
        self._hellos: set[str] = set()
        self._late: set[int] = set()
        """Nodes that missed a round. They get no more work until they have answered a hello."""
        self._unfit: set[int] = set()
        """Nodes that lack the mod, a key or the app. Each is taken to be one of the parties that are missing."""

    @property
    def present(self) -> dict[str, int]:
        """The node of each party that is connected and free."""
        nodes = (node for node in self.grid.get_node_ids() if node in self.names and node not in self._late)
        return {self.names[node]: node for node in nodes if self.names[node] in self.study.numbers}

    def call(self, is_enough: Callable[[Collection[str]], bool], timeout: float) -> dict[str, int]:
        """Wait until enough parties are present, and briefly for new nodes. Return whoever is there by then."""
        start, is_first, enough_at, self.is_enough = time.monotonic(), not self._greeted, None, is_enough
        while True:
            connected = list(self.grid.get_node_ids())
            self._greet(node for node in connected if node in self._late)
            self._pull()
            present, now = self.present, time.monotonic()
            is_awaited = any(self._sent[name] not in self._late for name in self._hellos)
            missing = len(self.study.parties) - 1 - len(present) - len(self._unfit.intersection(connected))
            if is_enough(present):
                enough_at = enough_at or now
                is_done = not is_awaited and (missing <= 0 or not is_first)
                if is_done or now >= enough_at + self._grace_after(enough_at - start):
                    self._late.update(self._sent[name] for name in self._hellos)
                    return present
            elif now >= start + timeout or (missing <= 0 and not self._hellos):
                return present
            time.sleep(POLL_SECONDS)

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        earlier = set(self._sent)
        try:
            yield from super().exchange(requests)
        finally:
            if self.records is not None:
                self._late.update(late := {self._sent[name] for name in self._sent.keys() - earlier - self._hellos})
                self._greet(late)
            self.records = None

    def answers(self, replies: Iterable[Message]) -> Iterator[tuple[str, bytes]]:
        for reply in replies:
            status = None if reply.has_error() else reply.content.config_records.get(STATUS)
            if status is not None and (name := str(status.get("party"))) not in self.statuses:
                self.statuses[name] = status
                self.replies.append(bare := copy.copy(reply))
                bare.content = RecordDict({STATUS: status})
            yield from self._read(reply)

    def _read(self, reply: Message) -> Iterator[tuple[str, bytes]]:
        if not reply.has_error() and STATUS not in reply.content.config_records:
            self._lacks_the_mod(reply.metadata.src_node_id, "its reply came in clear, with any update in it")
        return super().answers([reply])

    def _greet(self, nodes: Iterable[int]) -> None:
        now = time.monotonic()
        due = [node for node in nodes if node not in self._greeted or now >= self._greeted[node] + _HELLO_AGAIN]
        # Of a type that the app has a handler for, since Flower would not call the mod otherwise.
        taken = self._push([Message(RecordDict({HELLO: ConfigRecord()}), node, self.message_type) for node in due])
        self._hellos.update(taken)
        self._greeted.update(dict.fromkeys(taken.values(), now))

    def _pull(self) -> list[tuple[str, int, Message]]:
        self._greet(node for node in self.grid.get_node_ids() if node not in self.names)
        pulled = super()._pull()
        hellos = self._hellos.intersection(name for name, _, _ in pulled)
        self._hellos -= hellos
        for name, node, reply in pulled:
            if name in hellos:
                self._take_hello(node, reply)
        return [(name, node, reply) for name, node, reply in pulled if name not in hellos]

    def _take_hello(self, node: int, reply: Message) -> None:
        if not reply.has_error():
            list(self._read(reply))
            if node not in self.names:
                self._unfit.add(node)
            else:
                self._late.discard(node)
                self._unfit.discard(node)
                self._greeted[node] = -_HELLO_AGAIN  # the next one need not wait
                self._hellos -= {name for name in self._hellos if self._sent[name] == node}  # those were lost
                if self.names[node] in self.study.site_names and is_of(self.study, dealt := unpacked(reply, SECRET)):
                    self.secrets.setdefault(self.names[node], dealt)
        elif reply.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION:
            self._lacks_the_mod(node, "its update would come in clear")
        elif self._is_permanent(reply):
            self._late.discard(node)
            self._unfit.add(node)
            self._report_failure(node, reply)
        else:
            self._late.add(node)
            self._greeted[node] = -_HELLO_AGAIN

    def _lacks_the_mod(self, node: int, consequence: str) -> None:
        self.names.pop(node, None)
        self._late.discard(node)
        if node not in self._unfit:
            self._unfit.add(node)
            problem = f"node {node} lacks secure_mod, so {consequence}; it is left out until its ClientApp has "
            log.warning(problem := problem + "mods=[secure_mod], first in the list")
            warn(problem)

    def _patience(self, requests: Mapping[str, bytes]) -> Patience:
        return _TrainingPatience(self, requests)

    def _grace_after(self, elapsed: float) -> float:
        return min(_LEAST_GRACE + elapsed, self.timeout) if self.grace is None else self.grace

    def _may_be(self, node: int, waiting: Collection[str]) -> bool:
        return self.names.get(node) in waiting and (self.records is None or self.names[node] in self.records)

    def _requests_for(self, nodes: list[int], requests: Mapping[str, bytes]) -> list[Message]:
        return [self.message(self.names[node], node, requests) for node in nodes]

    def message(self, name: str, node: int, requests: Mapping[str, bytes]) -> Message:
        records: Any = self.records[name] if self.records else {}
        return Message(RecordDict({**records, RECORD: packed({name: requests[name]})}), node, self.message_type)

    def _rejected(self, name: str, error: MessageError) -> None:
        log.warning("%s", error)
        self.rejections[name] = error


class _TrainingPatience(Patience):
    """Training takes as long as it takes, so the time that is left is measured by the sites that have finished."""

    def __init__(self, roll: Roll, requests: Mapping[str, bytes]) -> None:
        self._roll, self._requests, self._start = roll, requests, time.monotonic()
        self._is_training, self._earlier = roll.records is not None, set(roll._sent)
        self._is_for_inputs = isinstance(requests, Outbox) and requests.kind == Kind.ASK
        self._idle_since: float | None = None
        self._deadline = self._start + (roll.training_timeout if self._is_training else roll.timeout)

    @property
    def is_over(self) -> bool:
        roll, elapsed = self._roll, (now := time.monotonic()) - self._start
        if self._has_enough:
            # Any holders will do, but each further site is more data.
            wait = roll._grace_after(elapsed) if self._is_for_inputs else 0
            self._deadline = min(self._deadline, now + wait)
        elif self._is_training and roll.statuses:
            self._deadline = min(self._deadline, now + roll.timeout + _SLOWEST_SITE * elapsed)
        if not self._is_training or roll._sent.keys() - roll._hellos - self._earlier:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = now
        else:
            # No one is at work. If other sites could make the round, it is better tried again with them.
            wait = roll._grace_after(self._idle_since - self._start) if roll.is_enough(roll.present) else roll.timeout
            return now >= min(self._deadline, self._idle_since + wait)
        return now >= self._deadline
