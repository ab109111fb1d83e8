"""The node's side of training: a Flower mod that turns the app's reply into an input to a secure sum."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode

from securefed.deploy.ledger import ledger_of
from securefed.deploy.party import Participant
from securefed.errors import InputError, SecureFedError, StudyError
from securefed.flower import numpy_client, rehearsal, scaling
from securefed.flower.records import RECORD, STATUS, WRONG_KIND, answer, log, not_set_up, packed, unpacked
from securefed.flower.reply_layout import FaultyReplyError, hash_of_arrays, hash_of_task, read_reply
from securefed.flower.training_transport import GREETING
from securefed.protocol import site_secret
from securefed.protocol.data import Update
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy
from securefed.tables.study import Study

EXPECTED_LAYOUT = "securefed.wanted"
"""The name of the record in which the server says what layout it expects the reply to have."""

# Keys in the node's state, which Flower keeps between messages.
_SAVED_REPLY = "securefed.kept."
_IS_NUMPY_CLIENT = "securefed.legacy"


def secure_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A Flower mod that lets a train or evaluate reply leave the node only as part of a secure sum.

    That holds whatever strategy the server runs. Put it first in the list: `ClientApp(mods=[secure_mod, ...])`. The
    node's config must give two paths, `securefed-study` and `securefed-key`. The ledger is the file beside the key that
    ends in .ledger. A node of Flower's simulation engine needs neither path, and only rehearses.
    """
    task = message.metadata.message_type.partition(".")[0]
    if task == "get_parameters":
        reason = "secure_mod never sends a node's parameters unprotected; give the initial model to strategy.start()"
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
    if task not in ("train", "evaluate"):
        return call_next(message, context)
    is_greeting = GREETING in message.content
    if not is_greeting and RECORD not in message.content:
        log.error("the server asked for an unprotected reply, and got none; it must run SecureStrategy or SecureFedAvg")

    is_simulated = "securefed-key" not in context.node_config and rehearsal.is_simulated(context)
    is_rehearsal = rehearsal.SETTINGS in message.content
    if is_simulated != is_rehearsal:
        kind = "simulated, but the server does not rehearse" if is_simulated else "real, and does not rehearse"
        return not_set_up(message, StudyError(f"this node is {kind}"), WRONG_KIND)
    try:
        node = _SimulatedNode(message, context) if is_simulated else _RealNode(context)
    except SecureFedError as error:
        return not_set_up(message, error)

    keys = node.keys
    training = _Training(message, context, call_next, keys)
    reply = answer(message, keys.name, lambda: node.party(training))
    reply.content.config_records[STATUS].update(training.status)
    if is_greeting:
        try:
            study = node.study()
            if scaling.is_needed(study) and keys.public in study.sites:
                reply.content[scaling.SECRET] = packed(site_secret.deal(study, keys))
        except SecureFedError as error:
            log.error("this node cannot take part: %s", error)
    return reply


class _RealNode:
    """A node whose config names its key and its study, and which keeps a ledger beside the key."""

    def __init__(self, context: Context) -> None:
        self._key_path = _configured(context, "securefed-key")
        self._study_path = _configured(context, "securefed-study")
        self.keys = PrivateKeys.load(self._key_path)

    def study(self) -> Study:
        return Study.load(self._study_path)

    def party(self, training: "_Training") -> Participant:
        ledger = ledger_of(self._key_path)
        return Participant(self.study(), self.keys, ledger, lambda: training, training.before_upload)


class _SimulatedNode:
    """A node of Flower's simulation engine, which derives its key and its study."""

    def __init__(self, message: Message, context: Context) -> None:
        self._settings = message.content.config_records[rehearsal.SETTINGS]
        self._context = context
        self.keys = rehearsal.keys_of_node(context)

    def study(self) -> Study:
        return rehearsal.study_in(self._settings)

    def party(self, training: "_Training") -> rehearsal.SimulatedSite:
        return rehearsal.SimulatedSite(self.study(), self.keys, self._context, training, training.before_upload)


class _Training(Update):
    """A site's source of values: it runs the Flower app, but only after the study and the ledger allow the question."""

    def __init__(self, message: Message, context: Context, app: ClientAppCallable, keys: PrivateKeys) -> None:
        self._message = message
        self._context = context
        self._app = app
        self._keys = keys
        self._task, _, self._action = message.metadata.message_type.partition(".")
        self.status: dict[str, Any] = {}
        """What the server is told in clear: the reply's layout, or why the reply cannot be averaged."""

    def train(self, study: BaseStudy, question: Question) -> tuple[Any, Any]:
        content, params = self._message.content, question.params
        expected: Any = content.config_records[EXPECTED_LAYOUT]
        weight_key = str(params["weight"])
        # A server could otherwise give all sites but one a learning rate of 0, and read that site's update.
        is_same_handler = (params.get("task"), params.get("action", "")) == (self._task, self._action)
        if not is_same_handler or params.get("model") != hash_of_task(content):
            raise InputError(
                "the action, model or config that this node was sent does not match the question, so other sites may "
                "have been sent another; the server must send all sites the same",
                "other-model",
            )
        factor = 1.0
        if scaling.is_needed(study):
            sealed = unpacked(self._message, scaling.SECRET).get(self._keys.name, b"")
            factor = scaling.factor(study, self._keys, params.get("dealer"), sealed, question.run)

        this_round = [expected["token"], params["model"], self._message.metadata.message_type]
        round_id = hashlib.sha256(ascii(this_round).encode()).hexdigest()
        prefix = _SAVED_REPLY + round_id
        reply = self._pop_saved_reply(prefix) or self._call_app(weight_key)
        try:
            layout, values, weight = read_reply(reply, self._task, params["metrics"], weight_key)
        except FaultyReplyError as error:
            self.status["fault"] = error.fault
            raise
        self.status["form"] = msgspec.json.encode(layout)
        if expected.get("form", b"") != layout.outline:
            # The server will ask again with the right layout. Save the reply, so that the app does not train twice.
            self._context.state.update({prefix + name: record for name, record in reply.items()})

        self.digest = hash_of_arrays(reply).encode() if self._task == "train" and weight else b""
        if not scaling.is_needed(study):
            return values, weight
        values["arrays"] = {name: scaling.dithered(array) for name, array in values["arrays"].items()}
        return values, weight * factor

    def before_upload(self, description: str) -> bool:
        """Allow the upload, and forget any saved reply, so that the server cannot have it added to a second sum."""
        self._pop_saved_reply(_SAVED_REPLY)
        return True

    def _pop_saved_reply(self, prefix: str) -> RecordDict:
        """Remove all saved replies from the node's state. Return the one under this prefix, or an empty record."""
        state = self._context.state
        saved = {name: state.pop(name) for name in list(state) if name.startswith(_SAVED_REPLY)}
        return RecordDict({name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)})

    def _call_app(self, weight_key: str) -> RecordDict:
        """Run the app on the message without securefed's records, and return the app's reply."""
        message, state, task = self._message, self._context.state, self._task
        asked = RecordDict({name: record for name, record in message.content.items() if not name.startswith(RECORD)})
        message.content = numpy_client.to_instruction(asked, task) if _IS_NUMPY_CLIENT in state else asked
        try:
            reply = self._app(message, self._context)
        except KeyError as error:
            if _IS_NUMPY_CLIENT in state or not numpy_client.is_raised_by_numpy_client(error, task):
                raise
            # The app is a NumPyClient. Remember that, and call it again with the records that it expects.
            state[_IS_NUMPY_CLIENT] = ConfigRecord()
            message.content = asked
            return self._call_app(weight_key)
        if reply.has_error():
            raise InputError(f"the app replied with an error: {reply.error.reason}", "failed")
        return numpy_client.from_result(reply.content, asked, task, weight_key)


def _configured(context: Context, setting: str) -> Path:
    if setting not in context.node_config:
        raise StudyError(f"the node's config has no {setting}; add it with --node-config")
    return Path(str(context.node_config[setting]))
