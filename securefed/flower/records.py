"""Packs securefed's messages into the records of a Flower message, and answers such a message at a node."""

import logging
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from securefed.errors import SecureFedError

RECORD = "securefed"
"""The name of the record with the sealed messages. All our other records' names start with it."""
STATUS = "securefed.status"
"""The name of the unsealed record in which a node says which party it is, and any problem."""

# The only reasons that a node gives the server for not answering.
PROBLEMS = {
    "wrong-study": "it has approved a different study; run `securefed approve` there with this one",
    "wrong-key": "its keys are not those that the study lists for it",
    "replayed": "it has seen this request or a later one before, and took it for a replay",
    "cohort": "the set of sites in this sum breaks the study's rules",
    "failed": "it could not answer, and its own log says why",
}
WRONG_KIND = "wrong-kind"
"""The problem of a simulated node in a deployment, and of a real node in a rehearsal."""
log = logging.getLogger("securefed.flower")


class Party(Protocol):
    """What answers a request at a node, such as a `Participant`."""

    last_error: Exception | None

    def respond(self, message: bytes) -> bytes: ...


def answer(message: Message, name: str, make_party: Callable[[], Party]) -> Message:
    """Answer the request that a Flower message holds for the party `name`, if it holds one.

    No exception may escape. Flower would send its text to the server, and that text can quote a value from the site's
    table. So the error goes to the node's own log, and the server gets only a code from `PROBLEMS`.
    """
    status = ConfigRecord({"party": name})
    answers = {}
    try:
        requests = unpacked(message)
        if name in requests:
            party = make_party()
            answers[name] = party.respond(requests[name])
            if party.last_error is not None:
                log.warning("%r refused a question", name, exc_info=party.last_error)
    except Exception as error:
        log.exception("%r could not answer", name)
        status["problem"] = error.code if isinstance(error, SecureFedError) and error.code in PROBLEMS else "failed"
    return Message(RecordDict({STATUS: status, RECORD: packed(answers)}), reply_to=message)


def not_set_up(message: Message, error: SecureFedError, problem: str = "failed") -> Message:
    """Answer at a node that has no key to use, and so cannot say which party it is."""
    log.error("this node cannot take part: %s", error)
    return Message(RecordDict({STATUS: ConfigRecord({"problem": problem})}), reply_to=message)


def packed(messages: Mapping[str, bytes]) -> ArrayRecord:
    """Put sealed messages into one record, under their recipients' names."""
    # Flower moves large arrays five times as fast as bytes in a ConfigRecord.
    return ArrayRecord({name: Array(np.frombuffer(data, np.uint8)) for name, data in messages.items()})


def unpacked(message: Message, record: str = RECORD) -> dict[str, bytes]:
    """Return the sealed messages that `packed` put into a record. A missing record gives none."""
    return {name: array.numpy().tobytes() for name, array in message.content.array_records.get(record, {}).items()}
