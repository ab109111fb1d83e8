"""Flower's own simulation engine, with a backend that calls the nodes directly. Ray is never started."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce.backend import Backend
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg
from flwr.simulation.run_simulation import run_simulation

import securefed as sf
from examples.fedavg import app as fedavg
from securefed.flower import SecureFedAvg, SecureStrategy, secure_mod
from tests.flower.training import FailingGrid, Training, app_of, arrays, usual
from tests.support import Deployment

ENGINE = sys.modules[run_simulation.__module__]


@pytest.fixture
def simulate(monkeypatch):
    """Return a function that runs two apps, and returns all the nodes' replies."""
    replies = []

    class DirectCalls(Backend):
        """Copies all that goes in and out, as a backend with processes would."""

        num_workers = 2

        def build(self, app_fn):
            self.app_fn = app_fn

        def is_worker_idle(self):
            return True

        def terminate(self):
            del self.app_fn

        def process_message(self, message, context):
            context = copy.deepcopy(context)
            context.node_config["site"] = context.node_config["partition-id"]
            reply = self.app_fn()(copy.deepcopy(message), context)
            replies.append(reply)
            return copy.deepcopy((reply, context))

    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, f"{Backend.__module__[:-8]}.raybackend", SimpleNamespace(RayBackend=DirectCalls))

    def run(server, client, nodes):
        ENGINE._run_simulation(nodes, ENGINE.EventType.PYTHON_API_RUN_SIMULATION_LEAVE, client, server, "direct")
        return replies

    return run


def starting(strategy, results=None, rounds=2):
    server = ServerApp()

    @server.main()
    def main(grid, context):
        result = strategy.start(grid, arrays(w=[1.0, -2.0]), num_rounds=rounds)
        if results is not None:
            results.append(result)

    return server


def test_the_example_runs_as_it_is_and_says_that_it_is_a_rehearsal(simulate, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(sf.SecureFedWarning, match=r"only a rehearsal.*nothing is protected") as said:
        replies = simulate(fedavg.server, fedavg.client, 3)
    assert "weights: [ 1.198" in capsys.readouterr().out
    assert sum(warning.category is sf.SecureFedWarning for warning in said) == 1
    assert all(name.startswith("securefed") for reply in replies for name in reply.content)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_rehearsal_equals_the_plain_simulation(simulate):
    results = []
    simulate(starting(FedAdam(min_train_nodes=5, fraction_evaluate=0), results), app_of(usual, []), 5)
    secure = SecureStrategy(FedAdam(), train_metrics=["loss"], evaluate_metrics=["loss"])
    with pytest.warns(sf.SecureFedWarning, match="rehearsal"):
        simulate(starting(secure, results), app_of(usual), 5)
    plain, rehearsed = results
    assert rehearsed.arrays["w"].numpy() == pytest.approx(plain.arrays["w"].numpy(), 1e-9)
    assert rehearsed.evaluate_metrics_clientapp[2]["loss"] == pytest.approx(plain.train_metrics_clientapp[2]["loss"])
    assert secure.is_rehearsal


def test_a_rehearsal_keeps_the_strategys_sampling(simulate):
    results, secure = [], SecureStrategy(FedAvg(fraction_train=0.25))
    with pytest.warns(sf.SecureFedWarning, match="rehearsal"):
        simulate(starting(secure, results, rounds=1), app_of(usual), 16)
    sampled = np.array([int(site.split()[1]) for site in secure.contributors[1]])
    assert len(sampled) == 4
    assert results[0].arrays["w"].numpy() == pytest.approx(
        np.array([0.5, -1]) + np.average(sampled, weights=10 + sampled)
    )


def test_simulated_nodes_with_a_real_study_are_named_as_such(simulate, tmp_path):
    federation = Deployment(tmp_path, values=True)
    strategy = SecureFedAvg(federation.file("hub", "json"), str(federation.file("hub", "key")))
    with pytest.raises(sf.StudyError, match=r"the nodes are simulated.*give the strategy no study"):
        simulate(starting(strategy), app_of(usual), 3)


def test_two_simulated_nodes_are_too_few(simulate):
    with pytest.raises(sf.StudyError, match="at least 3 simulated nodes and not 2"):
        simulate(starting(SecureFedAvg()), ClientApp(mods=[secure_mod]), 2)


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_server_cannot_make_a_real_node_rehearse(tmp_path, has_keys):
    """Real nodes are often started with the same two settings that simulated nodes have."""
    trained = []
    grid = Training(tmp_path).grid if has_keys else FailingGrid(None, [{"site": site} for site in range(4)])
    grid.app = app_of(lambda *given: trained.append(given))
    for node, context in grid.contexts.items():
        context.node_config.update({"partition-id": node - 1, "num-partitions": 4})
    with pytest.warns(sf.SecureFedWarning), pytest.raises(sf.StudyError, match="the nodes are real"):
        SecureFedAvg("", "").start(grid, arrays(w=[1.0]))
    assert trained == []


def test_a_study_without_keys_is_no_rehearsal(tmp_path):
    with pytest.raises(sf.StudyError, match="both the study and the coordinator's keys"):
        SecureFedAvg(Deployment(tmp_path, values=True).study, "")
