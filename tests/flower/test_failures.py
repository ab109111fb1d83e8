"""Nodes that raise, hang, die, come back, or were set up wrongly."""

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp.strategy import FedAvg

import securefed as sf
from securefed.flower import FlowerTransport
from securefed.flower.mod import EXPECTED_LAYOUT
from tests.flower.training import Training, app_of, arrays, round_of, usual


def expected(cohorts):
    w = np.array([1.0, -2.0])
    for sites in cohorts.values():
        numbers = ["abcdef".index(site) for site in sites]
        w = w / 2 + np.average(numbers, weights=[10 + number for number in numbers])
    return pytest.approx(w, 1e-12)


def check(training, cohorts, **options):
    result = training.run(rounds=max(cohorts), **options)
    assert training.cohorts == cohorts
    assert result.arrays["w"].numpy() == expected(cohorts)


def failing(*when, how=None):
    """A step that raises, or returns `how`, for each (site, round); one listed twice fails twice."""
    left = list(when)

    def step(site, number, w):
        if (site, number) not in left:
            return usual(site, number, w)
        left.remove((site, number))
        if how is None:
            raise MemoryError
        return how

    return step


@pytest.mark.parametrize("how", [None, ({"w": [np.nan, 0]}, {"num-examples": 5, "loss": 1.0})])
def test_a_site_that_raises_or_diverges_is_left_out_of_one_round(tmp_path, caplog, how):
    check(Training(tmp_path, failing((1, 2), how=how), min_sites=3), {1: "abcd", 2: "acd", 3: "abcd"})
    assert "'b' is left out of round 2: site 'b' refused" in caplog.text


@pytest.mark.parametrize("fault", ["lose", ErrorCode.CLIENT_APP_CRASHED, ErrorCode.LOAD_CLIENT_APP_EXCEPTION, "drop"])
def test_a_node_that_is_killed_while_training_rejoins(tmp_path, caplog, fault):
    training = Training(tmp_path, min_sites=3)
    training.grid.fault = lambda site, message: fault if (site, round_of(message)) == (3, 2) else None
    check(training, {1: "abcd", 2: "abc", 3: "abcd"}, grace=0.1)
    assert "patient" not in caplog.text


def test_one_that_is_killed_after_its_upload_still_counts(tmp_path):
    training, seen = Training(tmp_path, min_sites=3), []

    def fault(site, message):
        seen.extend([message] * (site == 0))
        return "lose" if site == 0 and len(seen) > 2 else None

    training.grid.fault = fault
    check(training, {1: "abcd", 2: "bcd", 3: "bcd"})
    assert sum(map(bool, map(round_of, seen))) == 2  # once it is late, it is greeted and not sent the model


def test_an_absent_node_joins_when_it_comes(tmp_path):
    def step(site, number, w):
        training.grid.offline = {0} if number < 2 else set()
        return usual(site, number, w)

    training = Training(tmp_path, step, min_sites=3)
    training.grid.offline = {0}
    check(training, {1: "bcd", 2: "bcd", 3: "abcd"})


def test_a_needed_node_gets_its_request_again_when_it_is_back(tmp_path):
    training, faults = Training(tmp_path), [ErrorCode.NODE_UNAVAILABLE]
    training.grid.fault = lambda site, message: faults.pop() if faults and round_of(message) == 2 else None
    check(training, dict.fromkeys((1, 2), "abcd"), retries=0, grace=1e9)


def test_below_min_sites_a_round_is_tried_again_and_then_skipped(tmp_path):
    training = Training(tmp_path, failing(*[(0, 1)] * 2, *[(0, 2)] * 3))
    with pytest.warns(sf.SecureFedWarning, match="round 2 was skipped, and the last model is kept: site 'a' refused"):
        check(training, {1: "abcd", 3: "abcd"})


def test_the_last_model_is_kept_when_sites_leave_for_good(tmp_path):
    def step(site, number, w):
        training.grid.offline = {0, 1} if number == 2 else set()
        return usual(site, number, w)

    training = Training(tmp_path, step, backend="plaintext", min_sites=3)
    with pytest.warns(sf.SecureFedWarning, match="no input from 'a', 'b'"):
        assert training.run(rounds=50).arrays["w"].numpy() == expected({1: "abcd", 2: "abcd"})


def test_a_site_with_an_earlier_study_does_not_deal_the_secret(tmp_path):
    training = Training(tmp_path, min_sites=3)
    earlier = training.federation.file("a", "json").read_text()
    training.federation.agree("abcd", values=True, backend="secagg", min_sites=3, max_sums=99)
    training.federation.file("a", "json").write_text(earlier)
    check(training, {1: "bcd", 2: "bcd"})


def test_a_lost_greeting_does_not_leave_a_site_out_for_good(tmp_path, monkeypatch):
    monkeypatch.setattr("securefed.flower.training_transport._GREET_AGAIN_SECONDS", 0)
    training, faults = Training(tmp_path, min_sites=3), ["lose"] * 2
    training.grid.fault = lambda site, message: faults.pop() if faults and site == 3 else None
    training.run(rounds=5)
    assert [training.cohorts[number] for number in (1, 4, 5)] == ["abc", "abcd", "abcd"]


def test_a_needed_site_may_come_back_as_another_node(tmp_path):
    def move(site, message):
        if (site, round_of(message)) == (0, 2) and 1 in training.grid.contexts:
            training.grid.contexts[9] = training.grid.contexts.pop(1)
            return ErrorCode.NODE_UNAVAILABLE
        return None

    training = Training(tmp_path)
    training.grid.fault = move
    check(training, dict.fromkeys((1, 2, 3), "abcd"), timeout=1e9, grace=1e9, retries=0)


def test_another_site_stands_in_for_a_sampled_one_that_dies(tmp_path):
    def die(site, message):
        if round_of(message) == 1 and not training.grid.offline:
            training.grid.offline = {site}
            return ErrorCode.NODE_UNAVAILABLE
        return None

    training = Training(tmp_path, sites=6, min_sites=3)
    training.grid.fault = die
    training.run(FedAvg(fraction_train=0.5), rounds=1, timeout=1e9)
    assert len(set(training.cohorts[1]) - {"abcdef"[site] for site in training.grid.offline}) == 3


def test_a_retry_keeps_a_subclasses_choice_of_sites(tmp_path):
    class HoldingOut(FedAvg):
        def configure_train(self, *given):
            return [message for message in super().configure_train(*given) if message.metadata.dst_node_id != 4]

    check(Training(tmp_path, failing((0, 1)), min_sites=3), {1: "abc"}, inner=HoldingOut())


def test_a_spent_budget_keeps_the_last_model(tmp_path):
    with pytest.warns(sf.SecureFedWarning, match="max_sums"):
        assert Training(tmp_path, max_sums=2).run().arrays["w"].numpy() == expected({1: "abcd", 2: "abcd"})


def test_a_round_with_examples_at_too_few_sites_releases_nothing(tmp_path):
    def step(site, number, w):
        return (
            ({"w": w * np.nan}, {"num-examples": 0, "loss": 0}) if number == 2 and site > 1 else usual(site, number, w)
        )

    training = Training(tmp_path, step)
    with pytest.warns(sf.SecureFedWarning, match="had examples in an earlier round and has none now"):
        check(training, {1: "abcd", 3: "abcd"}, retries=0)
    assert len([sent for site, sent in training.grid.delivered if site == 0]) == 1 + 2 + 1 + 2


def test_a_node_without_the_mod_is_named_and_left_out(tmp_path):
    careless = ClientApp()
    careless.train()(
        lambda message, _: Message(RecordDict({"a": arrays(w=[1]), "m": MetricRecord()}), reply_to=message)
    )
    training = Training(tmp_path, min_sites=3)
    for app, said in [(app_of(usual, []), "would come in clear"), (careless, "came in clear")]:
        training.grid.apps[2] = app
        with pytest.warns(sf.SecureFedWarning, match=f"node 3 lacks secure_mod, so .* {said}"):
            check(training, {1: "abd", 2: "abd"})
    assert not any("arrays" in sent for site, sent in training.grid.delivered if site == 2)


@pytest.mark.parametrize(
    ("fault", "tries"), [(ErrorCode.INVALID_FAB, 1), (ErrorCode.CLIENT_APP_CRASHED, 3), ("drop", 3)]
)
def test_the_transport_does_not_wait_for_a_node_that_cannot_answer(tmp_path, fault, tries):
    training, pushed = Training(tmp_path), []
    training.grid.fault = lambda site, message: pushed.append(site) or fault if site == 0 else None
    study = training.federation.study
    transport = FlowerTransport(training.grid, study, timeout=float("inf"), message_type="train")
    requests = sf.Coordinator(study, training.federation.keys["hub"]).ask(0)
    assert (len(list(transport.exchange(requests))), len(pushed)) == (3, tries)


@pytest.mark.parametrize(
    "absence", [ErrorCode.NODE_UNAVAILABLE, ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE]
)
def test_an_infinite_wait_outlasts_any_number_of_absences(tmp_path, absence):
    training, faults = Training(tmp_path), [absence] * 12 + [ErrorCode.CLIENT_APP_CRASHED]
    training.grid.fault = lambda site, message: faults.pop(0) if faults and site == 0 else None
    study = training.federation.study
    transport = FlowerTransport(training.grid, study, timeout=float("inf"), message_type="train")
    requests = sf.Coordinator(study, training.federation.keys["hub"]).ask(0)
    assert (len(list(transport.exchange(requests))), faults) == (4, [])


def test_a_server_cannot_have_all_sites_but_one_skip_their_training(tmp_path):
    class Unfair(FedAvg):
        def configure_train(self, number, model, config, grid):
            messages = super().configure_train(number, model, config, grid)
            for place, message in enumerate(messages):
                message.content = RecordDict(
                    {"arrays": model, "config": ConfigRecord({**config, "lr": 1 * (not place)})}
                )
            return messages

    def stop_learning(site, message):
        if site and "config" in message.content:
            message.content["config"]["lr"] = 0

    training = Training(tmp_path)
    with pytest.raises(sf.StudyError, match="different models or configs"):
        training.run(Unfair(fraction_evaluate=0))
    training.grid.fault = stop_learning
    with pytest.raises(sf.RefusalError, match="model or config"):
        training.run(retries=0)


def test_a_server_cannot_have_a_reply_given_again(tmp_path):
    trained = []

    def ask_to_keep(site, message):
        if EXPECTED_LAYOUT in message.content:
            message.content[EXPECTED_LAYOUT] = ConfigRecord({"token": b"the same", "form": b"another"})

    training = Training(tmp_path, lambda site, number, w: trained.append(site) or usual(site, number, w))
    training.grid.fault = ask_to_keep
    for _ in range(2):
        training.run(rounds=1)
    assert sorted(trained) == [0, 0, 1, 1, 2, 2, 3, 3]
