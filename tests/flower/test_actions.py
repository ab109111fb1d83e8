"""Strategies that name an action, such as "train.finetune", or give their messages a ttl and a group_id."""

import pytest

pytest.importorskip("flwr")

from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp.strategy import FedAvg

import securefed as sf
from securefed.flower import secure_mod
from tests.flower.training import Training, arrays, round_of


class Addressing(FedAvg):
    """Sends each round's messages with the type `message_type(round, node)`, and with these further metadata."""

    def __init__(self, message_type, **metadata):
        super().__init__()
        self.message_type, self.metadata, self.rounds = message_type, metadata, []

    def configure_train(self, number, model, config, grid):
        self.rounds.append(number)
        return self._addressed(number, super().configure_train(number, model, config, grid))

    def configure_evaluate(self, number, model, config, grid):
        messages = super().configure_evaluate(number, model, config, grid)
        return [Message(message.content, message.metadata.dst_node_id, "evaluate.held_out") for message in messages]

    def _addressed(self, number, messages):
        nodes = [message.metadata.dst_node_id for message in messages]
        return [Message(messages[0].content, node, self.message_type(number, node), **self.metadata) for node in nodes]


def adding(step):
    def handle(message, context):
        new = arrays(w=message.content["arrays"]["w"].numpy() + step)
        return Message(RecordDict({"a": new, "m": MetricRecord({"num-examples": 1, "loss": step})}), reply_to=message)

    return handle


def app_with(**steps):
    app = ClientApp(mods=[secure_mod])
    for action, step in steps.items():
        app.train(action)(adding(step))
    app.evaluate("held_out")(adding(7))
    return app


def test_an_app_with_only_named_actions_trains_and_evaluates(tmp_path, caplog):
    training, inner = Training(tmp_path), Addressing(lambda number, node: "train.finetune")
    training.grid.app = app_with(finetune=10)
    result = training.run(inner, rounds=2, evaluate_metrics=["loss"])
    assert result.arrays["w"].numpy().tolist() == [21, 18]
    assert result.evaluate_metrics_clientapp[2]["loss"] == 7
    assert inner.rounds == [1, 2]
    assert "left out" not in caplog.text


def test_the_action_may_change_from_round_to_round(tmp_path):
    training = Training(tmp_path)
    training.grid.app = app_with(default=1, finetune=10)
    inner = Addressing(lambda number, node: "train.finetune" if number == 2 else "train")
    assert training.run(inner).arrays["w"].numpy().tolist() == [13, 10]


def test_a_named_function_without_the_mod_gets_no_model(tmp_path):
    careless = ClientApp()
    careless.train(mods=[secure_mod])(adding(1))
    careless.train("finetune")(adding(10))
    training = Training(tmp_path, min_sites=3)
    training.grid.app, training.grid.apps[1] = app_with(default=1, finetune=10), careless
    with pytest.warns(sf.SecureFedWarning, match="node 2 lacks secure_mod"):
        training.run(Addressing(lambda number, node: "train.finetune"), rounds=1)
    assert training.cohorts == {1: "acd"}
    assert not any("arrays" in sent for site, sent in training.grid.delivered if site == 1)


def test_a_missing_function_is_named_as_such(tmp_path, caplog):
    training = Training(tmp_path)
    training.grid.app = app_with(finetune=10)
    with pytest.raises(sf.CohortError):
        training.run(Addressing(lambda number, node: "train.fine_tune"), timeout=1e9)
    assert "node 1 is left out, since its ClientApp has no function for 'train.fine_tune'" in caplog.text
    assert "lacks secure_mod" not in caplog.text


def test_a_server_cannot_send_all_sites_but_one_an_action_that_does_nothing(tmp_path):
    def switch(site, message):
        if site and round_of(message):
            message.metadata.message_type = "train.skip"

    training = Training(tmp_path)
    training.grid.app = app_with(default=1, skip=0)
    with pytest.raises(sf.StudyError, match="different actions"):
        training.run(Addressing(lambda number, node: "train" if node == 1 else "train.skip"))
    training.grid.fault = switch
    with pytest.raises(sf.RefusalError, match="the action, model or config"):
        training.run(retries=0)


def test_every_message_of_a_round_has_the_strategys_ttl_and_group(tmp_path):
    training, seen = Training(tmp_path), []

    def note(site, message):
        if "securefed" in message.content:
            seen.append((message.metadata.ttl, message.metadata.group_id))

    training.grid.fault = note
    training.run(Addressing(lambda number, node: "train", ttl=90, group_id="night"), rounds=1)
    assert seen == [(90, "night")] * 8


def test_a_message_past_the_strategys_ttl_is_not_sent_again(tmp_path, caplog):
    training, expired = Training(tmp_path, min_sites=3), []

    def expire(site, message):
        if (site, round_of(message)) == (3, 1):
            expired.append(message)
            return ErrorCode.MESSAGE_UNAVAILABLE
        return None

    training.grid.fault = expire
    training.run(Addressing(lambda number, node: "train", ttl=90), rounds=2, grace=1e9)
    assert (training.cohorts, len(expired)) == ({1: "abc", 2: "abcd"}, 1)
    assert "'d' did not answer before its message expired" in caplog.text
