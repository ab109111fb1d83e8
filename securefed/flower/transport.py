"""Carries the parties' bytes in Flower's messages."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from securefed.deploy.party import Participant
from securefed.errors import MessageError, SecureFedError, quoted
from securefed.federation.study import Study

RECORD, STATUS = "securefed", "securefed.status"
_POLL_SECONDS = 0.5
# All that a node can say when it does not answer.
_PROBLEMS = {
    "wrong-study": "it approved another study than this one",
    "wrong-key": "its keys do not fit",
    "replayed": "it took the message for a replay",
    "cohort": "the cohort breaks the study's rules",
    "failed": "it could not answer, and its own log says why",
}
_log = logging.getLogger("securefed.flower")


class FlowerTransport:
    """The coordinator's end, inside a ServerApp. `timeout` is the seconds to wait in each round."""

    def __init__(self, grid: Grid, study: Study, timeout: float = 3600, message_type: str = "query") -> None:
        self.grid, self.study, self.timeout, self.message_type = grid, study, timeout, message_type
        self.names: dict[int, str] = {}
        """Who has answered from which node. It only saves traffic: every message is sealed and signed."""

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        waiting, deadline = dict(requests), time.monotonic() + self.timeout
        sent: dict[str, int] = {}
        asked: set[int] = set()
        while waiting:
            nodes = [node for node in self.grid.get_node_ids() if node not in asked and self._may_be(node, waiting)]
            if nodes:
                sent.update(zip(self.grid.push_messages(self.messages(waiting, nodes)), nodes, strict=True))
                asked.update(nodes)
            for reply in self.grid.pull_messages(list(sent)) if sent else ():
                node = sent.pop(reply.metadata.reply_to_message_id)
                if reply.has_error():
                    asked.discard(node)  # it was killed, and gets the request again when it is back
                for name, answer in self.answers([reply]):
                    if waiting.pop(name, None) is not None:
                        yield answer
            if time.monotonic() >= deadline:
                return
            time.sleep(_POLL_SECONDS * bool(waiting))

    def wait_for_nodes(self, count: int) -> list[int]:
        deadline = time.monotonic() + self.timeout
        while len(nodes := list(self.grid.get_node_ids())) < count and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return nodes

    def messages(
        self, requests: Mapping[str, bytes], nodes: Iterable[int], **records: ArrayRecord | ConfigRecord
    ) -> list[Message]:
        """Address each node its own request. One that has not yet said who it is gets those of all unknown parties."""
        unknown = [name for name in requests if name not in self.names.values()]
        return [
            Message(
                RecordDict(
                    {
                        **records,
                        RECORD: _packed(
                            {
                                name: requests[name]
                                for name in ([self.names[node]] if node in self.names else unknown)
                                if name in requests
                            }
                        ),
                    }
                ),
                node,
                self.message_type,
            )
            for node in nodes
        ]

    def answers(self, replies: Iterable[Message]) -> Iterator[tuple[str, bytes]]:
        for reply in replies:
            if reply.has_error() or STATUS not in reply.content.config_records:
                continue
            status = reply.content.config_records[STATUS]
            if "party" not in status:
                # It may be no party of this study, so the sum goes on without it.
                _log.warning("node %d could not load its key, and its own log says why", reply.metadata.src_node_id)
                continue
            name = self.names[reply.metadata.src_node_id] = str(status["party"])
            if "problem" in status and name in self.study.numbers:
                code = str(status["problem"])
                raise MessageError(
                    f"{quoted([name])} rejected the request: {_PROBLEMS.get(code, _PROBLEMS['failed'])}", code
                )
            if name in (answers := _unpacked(reply)):
                yield name, answers[name]

    def _may_be(self, node: int, waiting: Mapping[str, bytes]) -> bool:
        return node not in self.names or self.names[node] in waiting


def answer(message: Message, name: str, make: Callable[[], Participant]) -> Message:
    """Answer at a node. Flower would send an exception's text, cell values and all, to the server; so none escapes."""
    status, answers = ConfigRecord({"party": name}), {}
    try:
        if name in (requests := _unpacked(message)):
            answers[name] = (party := make()).respond(requests[name])
            if party.last_error is not None:
                _log.warning("%r refused a question", name, exc_info=party.last_error)
    except Exception as error:
        _log.exception("%r could not answer", name)
        status["problem"] = error.code if isinstance(error, SecureFedError) and error.code in _PROBLEMS else "failed"
    return Message(RecordDict({STATUS: status, RECORD: _packed(answers)}), reply_to=message)


def not_set_up(message: Message, error: SecureFedError) -> Message:
    """Answer at a node that cannot even say who it is."""
    _log.error("this node cannot take part: %s", error)
    return Message(RecordDict({STATUS: ConfigRecord({"problem": "failed"})}), reply_to=message)


def _packed(messages: Mapping[str, bytes]) -> ArrayRecord:
    # Flower moves large arrays five times as fast as bytes in a ConfigRecord.
    return ArrayRecord({name: Array(np.frombuffer(data, np.uint8)) for name, data in messages.items()})


def _unpacked(message: Message) -> dict[str, bytes]:
    return {name: array.numpy().tobytes() for name, array in message.content.array_records.get(RECORD, {}).items()}
