"""The right answer is that of Flower's own strategy on clear replies, and so is the right rejection."""

from functools import partial

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import strategy as flower
from flwr.serverapp.exception import InconsistentMessageReplies

import securefed as sf
from securefed import audit
from securefed.flower import SecureFedAvg, SecureStrategy, secure_mod
from tests.flower.training import Training, arrays, plain, usual

TEN = {"num-examples": 10}
FEDAVG = partial(flower.FedAvg, fraction_evaluate=0)


def assert_same_model(found, expected):
    assert list(found.arrays) == list(expected.arrays)
    for name, array in expected.arrays.items():
        np.testing.assert_allclose(found.arrays[name].numpy(), array.numpy(), rtol=1e-6, atol=1e-7, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        partial(flower.FedAvgM, server_momentum=0.9),
        partial(flower.FedProx, proximal_mu=0.1),
        flower.FedAdam,
        flower.FedYogi,
        flower.FedAdagrad,
    ],
)
def test_strategies_that_need_only_the_mean(tmp_path, make):
    expected, training = plain(make()), Training(tmp_path, models=True, min_sites=3)
    found = training.run(make(), train_metrics=["loss"], evaluate_metrics="loss")
    assert_same_model(found, expected)
    for metrics in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert getattr(found, metrics)[3]["loss"] == pytest.approx(getattr(expected, metrics)[3]["loss"], 1e-12)


MASK = np.triu(np.full((2, 2), -np.inf, np.float32), 1)
ACCEPTED = {
    "some layers, and a new one": (lambda site, _, w: ({"new": [[site]], "w": w + site}, TEN), {"w": [1.0], "x": [7]}),
    "another dtype": (lambda site, _, w: ({"w": np.float32(w + site)}, TEN), {"w": [1]}),
    "a shape that grows": (lambda site, _, w: ({"w": np.r_[w, site]}, TEN), {"w": [1.0]}),
    "a mask": (lambda site, _, w: ({"w": w + site, "mask": MASK}, TEN), {"w": [1.0], "mask": MASK}),
    "a running minimum": (lambda site, _, w: ({"w": np.minimum(w, site)}, TEN), {"w": [np.inf]}),
    "the same update again": (lambda site, _, w: ({"w": [site + 0.5]}, TEN), {"w": [1.0]}),
    "no examples": (lambda site, _, w: ({"w": w + site}, {"num-examples": 2.5 * site}), {"w": [1.0]}),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_what_fedavg_accepts_and_each_site_trains_once_a_round(tmp_path, name):
    (step, first), calls = ACCEPTED[name], []
    training = Training(tmp_path, lambda *given: calls.append(given[:2]) or step(*given), min_sites=3)
    assert_same_model(training.run(first=first), plain(FEDAVG(), step, first))
    assert len(calls) == len(set(calls)) == 12


def test_metrics_that_are_lists_or_not_finite(tmp_path):
    def step(site, number, w):
        return {"w": w}, {"num-examples": 1 + site, "recall": [site / 2, 1.0], "auc": 0.5 if site else float("nan")}

    found = Training(tmp_path, step).run(train_metrics=["recall", "auc"]).train_metrics_clientapp[3]
    assert (found["recall"], np.isnan(found["auc"])) == ([1.0, 1.0], True)


REJECTED = {
    "a second model": lambda site, _, w: ({"w": w}, TEN, {"variates": arrays(w=w)} if site else {}),
    "a second record of metrics": lambda site, _, w: ({"w": w}, TEN, {"more": MetricRecord({"x": 1})}),
    "other arrays at one site": lambda site, _, w: ({"w": w} | ({"v": w} if site == 3 else {}), TEN),
    "other metrics at one site": lambda site, _, w: ({"w": w}, TEN | ({"x": 1} if site == 3 else {})),
    "no weight": lambda site, _, w: ({"w": w}, {"n": 1}),
    "a list as weight": lambda site, _, w: ({"w": w}, {"num-examples": [1]}),
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_fedavg_rejects(tmp_path, name):
    with pytest.raises(InconsistentMessageReplies):
        plain(FEDAVG(), REJECTED[name])
    with pytest.raises(sf.RefusalError, match="other shapes or keys than FedAvg can average"):
        Training(tmp_path, REJECTED[name], min_sites=3).run()


class Median(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return arrays(w=np.median([reply.content["arrays"]["w"].numpy() for reply in replies], axis=0)), None


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (flower.FedMedian, "FedMedian needs each site's own update"),
        (flower.Krum, "own update"),
        (partial(flower.QFedAvg, 0.1), "own update"),
        (Median, "Median reads each site's own reply"),
        (LegacyFedAvg, "flwr.serverapp.strategy"),
        (partial(flower.FedAvg, train_metrics_aggr_fn=max), "train_metrics="),
        (lambda: flower.DifferentialPrivacyServerSideFixedClipping(FEDAVG(), 1, 1, 4), "would run blind"),
        (lambda: flower.DifferentialPrivacyClientSideAdaptiveClipping(FEDAVG(), 0.1, 4), "would run blind"),
        (partial(flower.FedAvg, fraction_train=0.5), "samples 2 of 4 sites"),
        (partial(flower.FedAvg, min_available_nodes=5), "waits for 5 nodes"),
    ],
)
def test_others_are_refused_with_the_reason(tmp_path, make, reason):
    with pytest.raises(sf.StudyError, match=reason):
        Training(tmp_path, min_sites=3).run(make())


@pytest.mark.parametrize("side", ["Server", "Client"])
def test_a_privacy_wrapper_around_it_is_refused_too(tmp_path, side):
    training = Training(tmp_path)
    secure = SecureFedAvg(training.federation.study, training.federation.keys["hub"])
    with pytest.raises(sf.StudyError, match="would run blind"):
        getattr(flower, f"DifferentialPrivacy{side}SideFixedClipping")(secure, 1, 1, 4).start(
            training.grid, arrays(w=[0.0])
        )
    assert not training.grid.delivered


def test_a_subclass_configures_once_a_round_and_sees_each_mean(tmp_path):
    class Decaying(flower.FedAvg):
        def configure_train(self, server_round, model, config, grid):
            config["lr"] = config.get("lr", 16) / 2
            return super().configure_train(server_round, model, config, grid)

        def aggregate_train(self, server_round, replies):
            self.saved = len(replies := list(replies)), (result := super().aggregate_train(server_round, replies))
            return result

    inner, training = Decaying(), Training(tmp_path)
    result = training.run(inner)
    assert inner.saved == (4, (result.arrays, None))
    assert [sent["config"]["lr"] for site, sent in training.grid.delivered if site == 0 and "config" in sent] == [
        8,
        4,
        2,
    ]


def test_a_loop_of_ones_own(tmp_path):
    training, model = Training(tmp_path), arrays(w=[1.0, -2.0])
    strategy = SecureStrategy(FEDAVG(), training.federation.study, training.federation.keys["hub"])
    for number in (1, 2, 3):
        messages = strategy.configure_train(number, model, ConfigRecord(), training.grid)
        model, _ = strategy.aggregate_train(number, training.grid.send_and_receive(messages))
    assert model["w"].numpy() == pytest.approx(plain(FEDAVG()).arrays["w"].numpy(), 1e-14)


@pytest.mark.parametrize("backend", ["secagg", "shamir", "ckks"])
def test_only_the_sampled_sites_get_the_model(tmp_path, backend):
    training = Training(tmp_path, lambda site, _, w: ({"w": w + 2**site}, TEN), 6, backend, min_sites=3)
    found = training.run(FEDAVG(fraction_train=0.5), {"w": [0.0]}, rounds=4).arrays["w"].numpy()
    trained = {number: set() for number in range(1, 5)}
    for site, sent in training.grid.delivered:
        if "arrays" in sent:
            trained[sent["config"]["server-round"]].add("abcdefv"[site])
    assert {number: set(sites) for number, sites in training.cohorts.items()} == trained
    assert {len(sites) for sites in trained.values()} == {3}
    assert found == pytest.approx(sum(2 ** "abcdef".index(site) / 3 for sites in trained.values() for site in sites))


def test_a_site_joins_between_two_seeded_runs(tmp_path):
    training = Training(tmp_path, sites=4)
    for sites in ("abc", "abcd", "abcd"):
        training.federation.agree(sites, values=True, backend="secagg")
        training.grid.offline = set(range(len(sites), 4))
        assert_same_model(training.run(), plain(FEDAVG(), sites=len(sites)))


def test_a_numpy_client(tmp_path):
    class Site(NumPyClient):
        def __init__(self, site):
            self.site = site

        def get_parameters(self, config):
            return [np.array([4711.0])]

        def fit(self, parameters, config):
            new, metrics = usual(self.site, config["server-round"], parameters[0])
            return [new["w"]], metrics.pop("num-examples"), metrics | {"device": "cpu"}

        def evaluate(self, parameters, config):
            return float(self.site), 1, {}

    training = Training(tmp_path)
    training.grid.app = ClientApp(lambda context: Site(context.node_config["site"]).to_client(), [secure_mod])
    found = training.run(train_metrics=["loss"], evaluate_metrics=["loss"])
    assert_same_model(found, plain(FEDAVG()))
    assert found.evaluate_metrics_clientapp[3]["loss"] == 1.5
    assert training.grid.send_and_receive([Message(RecordDict(), 1, "get_parameters")])[0].has_error()


def test_a_site_refuses_a_model_that_the_question_does_not_name(tmp_path):
    def swap(site, message):
        if site == 1 and "arrays" in message.content:
            message.content["arrays"] = arrays(w=[0.0, 0.0])

    training = Training(tmp_path)
    training.grid.fault = swap
    with pytest.raises(sf.RefusalError, match="'b' refused: the action, model or config that it was sent"):
        training.run(rounds=1, retries=0)


def test_a_dropout_does_not_show_its_count_of_examples(tmp_path):
    def step(site, number, w):
        if (site, number % 2) == (0, 0):
            raise MemoryError
        return {"w": w + site}, {"num-examples": 1000 + site}

    with audit.record() as recording:
        found = Training(tmp_path, step, min_sites=3).run(rounds=6)
    assert_same_model(found, plain(FEDAVG(), step, rounds=6))
    factors = [observed.total.weight / (4006, 3006)[at % 2] for at, observed in enumerate(recording.sums)]
    assert len({round(factor, 9) for factor in factors}) == 6
    assert all(1 / 256 <= factor <= 1 for factor in factors)


def test_nor_does_the_denominator_of_a_float32_mean(tmp_path):
    counts = [1237, 4410, 902, 2718]

    def step(site, number, w):
        return {"w": np.random.default_rng(site).uniform(1, 2, 200).astype(np.float32)}, {"num-examples": counts[site]}

    with audit.record() as recording:
        assert_same_model(
            Training(tmp_path, step, min_sites=3).run(first={"w": np.zeros(200)}, rounds=1), plain(FEDAVG(), step)
        )
    # Undithered, the mean times the total count is a whole number of spacings.
    spacings = recording.sums[0].total.mean["arrays"]["w"] * sum(counts) * 2**23
    assert np.abs(spacings - np.rint(spacings)).mean() > 0.15


def test_a_site_that_repeats_its_update_tells_its_operator(tmp_path, caplog):
    Training(tmp_path, lambda site, number, w: ({"w": [site or number]}, TEN), min_sites=3).run(
        first={"w": [0]}, rounds=2
    )
    assert [f"'{site}' sends the same update" in caplog.text for site in "abcd"] == [False, True, True, True]


def test_evaluation_alone(tmp_path):
    training, app = Training(tmp_path), ClientApp(mods=[secure_mod])
    app.evaluate()(lambda message, _: Message(RecordDict({"m": MetricRecord(TEN | {"loss": 2})}), reply_to=message))
    training.grid.app, inner = app, flower.FedAvg(fraction_train=0)
    assert training.run(inner, evaluate_metrics=["loss"]).evaluate_metrics_clientapp[3]["loss"] == 2
    training.grid.offline = {0}
    with pytest.raises(sf.CohortError, match="no input from 'a'"):
        training.run(inner, evaluate_metrics=["loss"], timeout=0.05)


def test_a_model_goes_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("securefed.flower.strategy._PART_BYTES", 1)
    first, training = {"w": np.arange(3000.0)}, Training(tmp_path, min_sites=3)
    assert_same_model(training.run(first=first, rounds=2), plain(FEDAVG(), first=first, rounds=2))
    assert ["arrays" in sent for site, sent in training.grid.delivered if site == 0] == [0, *[1, 0, 0, 0] * 2]
