"""The node's side of training: a mod that lets a reply out only inside a secure sum."""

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
from securefed.flower import numpy_client, scaling
from securefed.flower.records import RECORD, STATUS, answer, log, not_set_up, packed, unpacked
from securefed.flower.reply_layout import FaultyReplyError, hash_of, hash_of_task, read_reply
from securefed.flower.training_transport import HELLO
from securefed.protocol import site_secret
from securefed.protocol.data import Update
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy
from securefed.tables.study import Study

WANTED = "securefed.wanted"
_KEPT, _IS_LEGACY = "securefed.kept.", "securefed.legacy"


def secure_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Lets a train or evaluate reply out only inside a secure sum, whatever strategy the server runs.

    The node's config names its files: securefed-study and securefed-key. The ledger is the key's path with .ledger.
    """
    task = message.metadata.message_type.partition(".")[0]
    if task == "get_parameters":
        reason = "secure_mod lets no parameters out in clear; give the strategy its initial arrays"
        return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)
    if task not in ("train", "evaluate"):
        return call_next(message, context)
    try:
        key_path, study_path = _configured(context, "securefed-key"), _configured(context, "securefed-study")
        keys = PrivateKeys.load(key_path)
    except SecureFedError as error:
        return not_set_up(message, error)

    training = _Training(message, context, call_next, keys)
    is_hello = HELLO in message.content
    if not is_hello and RECORD not in message.content:
        log.error("the server asked for a reply in clear; it must run SecureStrategy or SecureFedAvg")

    def participant() -> Participant:
        return Participant(Study.load(study_path), keys, ledger_of(key_path), lambda: training, training.release)

    reply = answer(message, keys.name, participant)
    reply.content.config_records[STATUS].update(training.said)
    if is_hello:
        try:
            if scaling.is_needed(study := Study.load(study_path)) and keys.public in study.sites:
                reply.content[scaling.SECRET] = packed(site_secret.deal(study, keys))
        except SecureFedError as error:
            log.error("this node cannot take part: %s", error)
    return reply


class _Training(Update):
    """Calls the app, once the study and the ledger have allowed the question."""

    def __init__(self, message: Message, context: Context, app: ClientAppCallable, keys: PrivateKeys) -> None:
        self._message, self._context, self._app, self._keys = message, context, app, keys
        self._task = message.metadata.message_type.partition(".")[0]
        self.said: dict[str, Any] = {}
        """What the server is told of the reply, beside the sum."""

    def train(self, study: BaseStudy, question: Question) -> tuple[Any, Any]:
        content, params = self._message.content, question.params
        wanted: Any = content.config_records[WANTED]
        metrics, weight_key = params["metrics"], str(params["weight"])
        # Given different models or configs, all sites but one could be made to add nothing new.
        if (params.get("task"), params.get("model")) != (self._task, hash_of_task(content)):
            raise InputError("the model or config is not the one whose hash is in the question", "other-model")
        factor = 1.0
        if scaling.is_needed(study):
            sealed = unpacked(self._message, scaling.SECRET).get(self._keys.name, b"")
            factor = scaling.factor(study, self._keys, params.get("dealer"), sealed, question.run)
        token = _KEPT + hashlib.sha256(ascii([wanted["token"], params["model"], self._task]).encode()).hexdigest()
        reply = self._take_kept(token) or self._call_app(weight_key)
        try:
            form, values, weight = read_reply(reply, self._task, metrics, weight_key)
        except FaultyReplyError as error:
            self.said["fault"] = error.fault
            raise
        self.said["form"] = msgspec.json.encode(form)
        if wanted.get("form", b"") != form.outline:
            # The server will ask again in this form, and the app must not train twice.
            self._context.state.update({token + name: record for name, record in reply.items()})
        self.digest = hash_of(reply).encode() if self._task == "train" and weight else b""
        if not scaling.is_needed(study):
            return values, weight
        values["arrays"] = {name: scaling.dithered(array) for name, array in values["arrays"].items()}
        return values, weight * factor

    def release(self, description: str) -> bool:
        """A reply that goes into a sum is kept for no other."""
        self._take_kept(_KEPT)
        return True

    def _take_kept(self, token: str) -> RecordDict:
        state = self._context.state
        kept = {name: state.pop(name) for name in list(state) if name.startswith(_KEPT)}
        return RecordDict({name.removeprefix(token): record for name, record in kept.items() if name.startswith(token)})

    def _call_app(self, weight_key: str) -> RecordDict:
        message, state, task = self._message, self._context.state, self._task
        asked = RecordDict({name: record for name, record in message.content.items() if not name.startswith(RECORD)})
        message.content = numpy_client.instruction(asked, task) if _IS_LEGACY in state else asked
        try:
            reply = self._app(message, self._context)
        except KeyError as error:
            if _IS_LEGACY in state or not numpy_client.is_wanted(error, task):
                raise
            state[_IS_LEGACY], message.content = ConfigRecord(), asked
            return self._call_app(weight_key)
        if reply.has_error():
            raise InputError(f"the app replied with an error: {reply.error.reason}", "failed")
        return numpy_client.result(reply.content, asked, task, weight_key)


def _configured(context: Context, setting: str) -> Path:
    if setting not in context.node_config:
        raise StudyError(f"the node's config has no {setting}; add it with --node-config")
    return Path(str(context.node_config[setting]))
