"""The FedAvg example, on a Grid that calls the nodes in this process."""

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import securefed as sf
from benchmarks.flower_grid import Grid
from examples.fedavg import app as fedavg
from securefed.flower import SecureFedAvg, secure_mod
from tests.support import Deployment


def secure_grid(federation, app):
    files = [
        {"securefed-study": str(federation.file(name, "json")), "securefed-key": str(federation.file(name, "key"))}
        for name in federation.others
    ]
    return Grid(app, [{"seed": seed, **config} for seed, config in enumerate(files)])


def start(strategy, grid, rounds=1):
    return strategy.start(grid, ArrayRecord({"weights": Array(np.zeros(3))}), num_rounds=rounds)


@pytest.mark.quick_cases(1)
def test_it_matches_plain_fedavg(tmp_path, backend):
    federation, plain_app = Deployment(tmp_path, backend.name, values=True), ClientApp()
    plain_app.train()(fedavg.train)
    plain = start(FedAvg(fraction_evaluate=0), Grid(plain_app, [{"seed": seed} for seed in range(3)]), 2)
    strategy, grid = (
        SecureFedAvg(federation.study, federation.keys["hub"], train_metrics=["loss"]),
        secure_grid(federation, fedavg.client),
    )
    secure = start(strategy, grid, 2)
    expected, found = (result.arrays["weights"].numpy() for result in (plain, secure))
    assert expected[0] > 100
    # Plain FedAvg rounds a few times, on values of this size.
    assert np.abs(found - expected).max() <= strategy.error_bound + 4 * np.spacing(expected[0])
    assert secure.train_metrics_clientapp[2]["loss"] == pytest.approx(
        plain.train_metrics_clientapp[2]["loss"], rel=1e-12
    )
    assert all(set(reply.content) == {"securefed", "securefed.status"} for reply in grid.replies.values())


def test_the_examples_server_and_secure_evaluation(tmp_path, capsys):
    federation, app = Deployment(tmp_path, "masking", values=True), ClientApp(mods=[secure_mod])
    config = {"study": str(federation.file("hub", "json")), "key": str(federation.file("hub", "key"))}
    fedavg.server(secure_grid(federation, fedavg.client), Context(1, 0, {}, RecordDict(), config))
    assert "weights: [ 1.198" in capsys.readouterr().out

    app.train()(fedavg.train)

    @app.evaluate()
    def evaluate(message, context):
        seed = context.node_config["seed"]
        return Message(
            RecordDict({"m": MetricRecord({"num-examples": 10**seed, "accuracy": seed / 4})}), reply_to=message
        )

    strategy = SecureFedAvg(federation.study, federation.keys["hub"], evaluate_metrics=["accuracy"])
    assert start(strategy, secure_grid(federation, app)).evaluate_metrics_clientapp[1]["accuracy"] == 52.5 / 111


def test_a_plain_strategy_gets_no_update(tmp_path):
    grid = secure_grid(Deployment(tmp_path, values=True), fedavg.client)
    messages = FedAvg().configure_train(1, ArrayRecord({"weights": Array(np.zeros(3))}), ConfigRecord(), grid)
    assert [
        len(reply.content["securefed"]) + len(reply.content.metric_records) for reply in grid.send_and_receive(messages)
    ] == [0] * 3


def test_a_wrong_key_path_and_a_misspelt_metric_are_named(tmp_path, caplog):
    federation = Deployment(tmp_path, values=True)
    strategy = SecureFedAvg(federation.study, federation.keys["hub"], train_metrics=["train_loss"])
    with pytest.raises(sf.RefusalError, match="other shapes or keys"):
        start(strategy, secure_grid(federation, fedavg.client))
    assert "has no metric 'train_loss', only 'num-examples', 'loss'" in caplog.text
    federation.file("c", "key").unlink()
    with pytest.raises(sf.CohortError, match="no input from 'c'"):
        start(SecureFedAvg(federation.study, federation.keys["hub"]), secure_grid(federation, fedavg.client))
    assert "c.key: it cannot be read" in caplog.text
    assert "node 3 could not load its key" in caplog.text


def test_no_exception_text_leaves_a_node(tmp_path):
    federation, app = Deployment(tmp_path, values=True), ClientApp(mods=[secure_mod])

    @app.train()
    def train(message, context):
        raise ValueError("patient-4711")

    grid = secure_grid(federation, app)
    with pytest.raises(
        sf.RefusalError, match=r"site 'a' refused: it could not compute the statistic; .* at that site$"
    ):
        start(SecureFedAvg(federation.study, federation.keys["hub"]), grid)
    federation.file("a", "ledger").write_text("patient-4711")
    with pytest.raises(sf.MessageError, match="'a' rejected the request: it could not answer"):
        start(SecureFedAvg(federation.study, federation.keys["hub"]), grid)
    assert not any("patient" in str(reply.content) for reply in grid.replies.values())
