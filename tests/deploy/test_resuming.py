"""A coordinator that stops and starts gets fresh totals, or one that it had not yet been given."""

import shutil
from contextlib import suppress
from functools import partial

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed import deploy
from tests.support import Calls, Deployment, connect, findings, undisturbed, with_data

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

effect = partial(sf.fed_ece, treatment="x", outcome="z", center="pooled")


@settings(max_examples=15)
@given(failures=st.lists(st.booleans(), max_size=10), restarts=st.booleans())
def test_a_loop_gets_each_rounds_total_whatever_fails(tmp_path_factory, failures, restarts):
    federation, rounds = Deployment(tmp_path_factory.mktemp("loop"), values=True), dict.fromkeys("abc", 0)

    def data(name):
        rounds[name] += 1
        return deploy.Data(values=rounds[name])

    transport = Calls(with_data(federation, data), failures)
    connection, means = connect(federation, transport), []
    while len(means) < 3:
        try:
            means.append(connection.sum(0).mean)
        except sf.WaitingError:
            if restarts:  # as a program that is run again from its start
                connection, means = connect(federation, transport), []
    assert means == [1, 2, 3]
    transport.failures.clear()
    assert connect(federation, transport).sum(0).mean == 4


def test_a_second_analysis_is_told_that_one_is_running(tmp_path):
    federation = Deployment(tmp_path)
    with federation.connection().analysis(), pytest.raises(sf.StudyError, match="running another analysis"):
        effect(federation.connection())
    assert federation.run(effect).rows == 600


def test_another_analysis_does_not_throw_away_an_unfinished_one(tmp_path):
    federation = Deployment(tmp_path)
    for _ in range(3):
        federation.step()
    with pytest.raises(sf.StudyError, match=r"another analysis is unfinished.*--restart") as error:
        effect(federation.connection())
    assert [option.name for option in error.value.options] == ["restart"]
    assert findings(federation.run()) == undisturbed(federation)
    assert [entry.event for entry in federation.ledger("a").read().entries].count("uploaded") == 6


@pytest.mark.parametrize("restored", ["a", "hub"])
def test_a_run_that_is_stuck_after_a_restored_ledger_says_to_restart(tmp_path, restored):
    federation = Deployment(tmp_path, "masking")
    if restored == "hub":
        federation.step()
    shutil.copytree(tmp_path / restored, tmp_path / "backup")
    for _ in range(1 if restored == "a" else 3):
        federation.step()
    shutil.rmtree(tmp_path / restored)
    shutil.copytree(tmp_path / "backup", tmp_path / restored)
    with pytest.raises(sf.ProtocolError, match=r"restored from a backup.*--restart"):
        federation.run()
    federation.connection().conclude()
    assert findings(federation.run()) == undisturbed(federation)


def test_changed_data_are_noticed_without_arrays(tmp_path):
    federation = Deployment(tmp_path, values=True, statistics=dict.fromkeys(["count", "total"], sf.Encoding()))
    ages = {name: [30, 40, 50] for name in "abc"}

    def data(name):
        return deploy.Data({"count": lambda _: len(ages[name]), "total": lambda _: sum(ages[name])})

    connection = connect(federation, Calls(with_data(federation, data)))
    assert connection.sum(0, "count").value == 9
    ages["b"].append(60)
    with pytest.raises(sf.RefusalError, match="site 'b' refused: its data have changed"):
        connection.sum(0, "total")
    assert [connection.sum(0, name).value for name in ("count", "total")] == [10, 420]


def test_a_serving_site_reads_its_file_again_when_it_changes(tmp_path):
    federation = Deployment(tmp_path)
    transport = Calls({name: federation.party(name) for name in "abc"})
    assert effect(connect(federation, transport)).rows == 600
    for path in federation.tables.values():
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:151]))
    assert effect(connect(federation, transport)).rows == 450


def test_deleted_requests_are_written_again_while_the_coordinator_waits(tmp_path, monkeypatch):
    federation, naps = Deployment(tmp_path), []

    def nap(seconds):
        naps.append(seconds)
        for path in federation.exchange.iterdir() if len(naps) == 1 else ():
            path.unlink()
        for name in "abc":
            deploy.serve_folder(federation.party(name), federation.exchange, timeout=0)

    monkeypatch.setattr("time.sleep", nap)
    assert effect(connect(federation, deploy.FolderTransport(federation.exchange, federation.study, 60))).rows == 600


def test_an_unreadable_request_is_reported_and_replaced(tmp_path):
    federation = Deployment(tmp_path)
    with pytest.raises(sf.WaitingError):
        effect(federation.connection())
    (request := next(federation.exchange.glob("*-to-1.sfm"))).write_bytes(b"<html>virus scanner</html>" * 9)
    with pytest.warns(sf.SecureFedWarning, match=f"{request.name} was passed over: .* not a securefed message"):
        assert deploy.serve_folder(federation.party("a"), federation.exchange, timeout=0) == 0
    assert federation.run(effect).rows == 600


@pytest.mark.slow
def test_asking_again_is_free_and_results_show_the_budget(tmp_path):
    federation = Deployment(tmp_path, max_sums=6)
    assert [federation.run(analysis).disclosure.budget.left for analysis in (sf.fed_ishc, effect) * 2] == [3, 0, 0, 0]
    assert "0 of 6 sums are left" in str(federation.run().disclosure)
    assert {federation.ledger(name).read().budget.spent for name in ["a", "hub"]} == {6}
    federation.tables["a"].write_text("".join(federation.tables["a"].read_text().splitlines(keepends=True)[:151]))
    with pytest.raises(sf.RefusalError, match=r"site 'a' refused.*max_sums"):
        federation.run()


def test_a_step_that_is_tried_again_gets_that_days_totals(tmp_path):
    federation, today = Deployment(tmp_path, "plaintext", values=True), [0]
    transport = Calls(with_data(federation, lambda _: deploy.Data(values=today[0])), [False] * 5 + [True])
    connection, days = connect(federation, transport), []
    while len(days) < 5:
        today[0] = len(days) + 1
        with suppress(sf.WaitingError):
            days.append([connection.sum(0, params={"of": what}).mean for what in ("admitted", "discharged")])
    assert days == [[day, day] for day in range(1, 6)]


def test_a_shorter_analysis_is_not_answered_from_an_unfinished_one(tmp_path):
    federation = Deployment(tmp_path, "plaintext", values=True)
    transport = Calls(with_data(federation, lambda _: deploy.Data(values=1)), [False, True])

    def analyse(*steps):
        with (connection := connect(federation, transport)).analysis():
            return [connection.sum(0, params={"step": step}) for step in steps]

    with pytest.raises(sf.WaitingError):
        analyse(1, 2)
    with pytest.raises(sf.StudyError, match="another analysis is unfinished"):
        analyse(1)
    assert "was resumed, and holds sums from 20" in str(analyse(1, 2)[0].disclosure)


def test_a_program_of_two_analyses_can_be_run_again(tmp_path):
    federation = Deployment(tmp_path, "plaintext")
    transport = Calls({name: federation.party(name) for name in "abc"})
    sf.fed_ishc(connection := connect(federation, transport))
    transport.failures = [True]
    with pytest.raises(sf.WaitingError):
        effect(connection)
    with pytest.warns(sf.SecureFedWarning, match="an unfinished analysis was given up"):
        sf.fed_ishc(connection := connect(federation, transport))
    assert effect(connection).rows == 600

    def both(connection):
        with connection.analysis():
            return sf.fed_ishc(connection), effect(connection)

    assert [result.rows for result in federation.run(both)] == [600, 600]


def test_a_restart_gives_nothing_up_for_a_question_that_is_mistyped(tmp_path):
    (federation := Deployment(tmp_path)).step()
    connection = deploy.ResumableConnection(
        federation.study, federation.keys["hub"], Calls({}), federation.ledger("hub"), restart=True
    )
    with pytest.raises(sf.InputError, match="unknown variable"):
        effect(connection, outcome="zz")
    assert federation.connection().coordinator.question is not None


def test_a_frame_that_is_edited_in_place_is_read_again(tmp_path):
    federation = Deployment(tmp_path)
    federation.tables = {name: pd.read_csv(path) for name, path in federation.tables.items()}
    transport = Calls({name: federation.party(name) for name in "abc"})
    effect(connect(federation, transport))
    federation.tables["a"].loc[:49, "x"] = None
    assert effect(connect(federation, transport)).rows == 550
