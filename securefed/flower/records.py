"""How the parties' bytes lie in Flower's messages, and a node's end of the exchange."""

import logging
from collections.abc import Callable, Mapping

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from securefed.deploy.party import Participant
from securefed.errors import SecureFedError

RECORD, STATUS = "securefed", "securefed.status"
# All that a node can say when it does not answer.
PROBLEMS = {
    "wrong-study": "it approved another study than this one",
    "wrong-key": "its keys do not fit",
    "replayed": "it took the message for a replay",
    "cohort": "the cohort breaks the study's rules",
    "failed": "it could not answer, and its own log says why",
}
log = logging.getLogger("securefed.flower")


def answer(message: Message, name: str, make: Callable[[], Participant]) -> Message:
    """Answer at a node. Flower would send an exception's text, cell values and all, to the server; so none escapes."""
    status, answers = ConfigRecord({"party": name}), {}
    try:
        if name in (requests := unpacked(message)):
            answers[name] = (party := make()).respond(requests[name])
            if party.last_error is not None:
                log.warning("%r refused a question", name, exc_info=party.last_error)
    except Exception as error:
        log.exception("%r could not answer", name)
        status["problem"] = error.code if isinstance(error, SecureFedError) and error.code in PROBLEMS else "failed"
    return Message(RecordDict({STATUS: status, RECORD: packed(answers)}), reply_to=message)


def not_set_up(message: Message, error: SecureFedError) -> Message:
    """Answer at a node that cannot even say who it is."""
    log.error("this node cannot take part: %s", error)
    return Message(RecordDict({STATUS: ConfigRecord({"problem": "failed"})}), reply_to=message)


def packed(messages: Mapping[str, bytes]) -> ArrayRecord:
    # Flower moves large arrays five times as fast as bytes in a ConfigRecord.
    return ArrayRecord({name: Array(np.frombuffer(data, np.uint8)) for name, data in messages.items()})


def unpacked(message: Message, record: str = RECORD) -> dict[str, bytes]:
    return {name: array.numpy().tobytes() for name, array in message.content.array_records.get(record, {}).items()}
