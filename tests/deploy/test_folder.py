import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import securefed as sf
from securefed import deploy
from securefed.protocol.envelopes import split
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Refusal
from tests.support import Deployment, findings, undisturbed, with_data

lenient = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


@pytest.fixture
def federation(tmp_path):
    return Deployment(tmp_path, sites="abcd")


def answers(federation):
    return {path.name: path.read_bytes() for path in federation.exchange.glob("*-to-0.sfm")}


def ask(federation):
    with pytest.raises(sf.WaitingError, match=r"no answer yet from 'a', 'b', 'c', 'd'.*resume"):
        sf.fed_ishc(federation.connection())


def serve(federation, name, **options):
    return deploy.serve_folder(federation.party(name, **options), federation.exchange, timeout=0)


@lenient
def test_half_copied_duplicated_stale_and_stray_files_do_no_harm(federation):
    folder, earlier, result = federation.exchange, {}, None
    (folder / "notes.sfm").write_text("hello")
    (folder / "folder.sfm").mkdir()
    (folder / "empty.sfm").touch()
    while not (result := federation.step()):
        earlier |= {path.name: path.read_bytes() for path in folder.glob("*-to-?.sfm") if len(path.name) > 30}
        for number, data in enumerate(earlier.values()):
            first = len(split(federation.study, data)[0].data)
            for kind, copy in {"again": data, "half": data[:150], "cut": data[:first], "bad": data[:-1] + b"?"}.items():
                (folder / f"0 {number} {kind}.sfm").write_bytes(copy)
    assert findings(result) == undisturbed(federation)
    assert [entry.event for entry in federation.ledger("a").read().entries] == [
        "approved",
        *["uploaded", "replied"] * 6,
    ]


def test_a_retry_resends_the_same_bytes(federation):
    federation.step()
    first = answers(federation)
    for path in federation.exchange.iterdir():
        path.unlink()
    federation.step()
    assert len(first) == 4
    assert answers(federation) == first


def test_a_timeout_names_who_is_missing_and_shamir_finishes_without_a_holder(federation):
    ask(federation)
    for name in "abc":
        serve(federation, name)
    with pytest.raises(sf.WaitingError, match="no answer yet from 'd';"):
        sf.fed_ishc(federation.connection())
    serve(federation, "d")
    ask(federation)
    for name in "abc":
        serve(federation, name)
    ask(federation)
    assert [entry.statistic for entry in federation.ledger("hub").read().entries] == ["", "flow", "counts"]


def test_a_full_disk_stops_the_site_from_sending(federation, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    ask(federation)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(sf.SecureFedError, match=r"a\.ledger cannot be written.*No space"):
            serve(federation, "a")
    assert answers(federation) == {}
    assert federation.run().rows == 800


def test_any_damage_to_the_ledger_stops_the_site_from_sending(federation):
    ask(federation)
    party, path = federation.party("a"), federation.file("a", "ledger")
    good = path.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(sf.StudyError, match="damaged"):
                deploy.serve_folder(party, federation.exchange, timeout=0)
    shutil.copy(federation.file("b", "ledger"), path)
    with pytest.raises(sf.StudyError, match="ledger of other keys"):
        serve(federation, "a")
    path.unlink()
    with pytest.raises(sf.StudyError, match="no study is approved"):
        serve(federation, "a")
    assert answers(federation) == {}


@lenient
def test_the_same_question_with_another_cohort_needs_approval(federation):
    assert findings(federation.run()) == findings(federation.run())
    lines = federation.tables["a"].read_text().splitlines(keepends=True)
    federation.tables["a"].write_text("".join([lines[0], *reversed(lines[1:])]))
    federation.agree("abc")
    for name in "bc":
        federation.ledger(name).approve(federation.study, federation.keys[name], new_cohort=True)
    with pytest.raises(sf.RefusalError, match=r"site 'a' refused.*another cohort"):
        federation.run()
    federation.ledger("a").approve(federation.study, federation.keys["a"], new_cohort=True)
    assert federation.run().rows == 600


@lenient
def test_the_budget_holds_across_restarts(tmp_path):
    federation = Deployment(tmp_path, max_sums=3)
    federation.run()
    with pytest.raises(sf.RefusalError, match="max_sums"):
        federation.run(lambda connection: sf.fed_ece(connection, "x", "z", center="pooled"))


@lenient
def test_an_operator_can_decline(federation):
    ask(federation)
    shown = []
    serve(federation, "c", confirm=shown.append)
    assert shown == ["182 numbers of 'flow', to be summed over 'a', 'b', 'c', 'd'"]
    with pytest.raises(sf.RefusalError, match="site 'c' refused: its operator declined"):
        sf.fed_ishc(federation.connection())


def test_strangers_swapped_keys_and_edited_studies_are_refused_by_name(federation):
    study, ledger, table = federation.study, federation.ledger("a"), federation.tables["a"]
    with pytest.raises(sf.StudyError, match="'e' is not a party"):
        deploy.participant(study, sf.PrivateKeys.generate("e"), ledger, table)
    with pytest.raises(sf.StudyError, match="not the keys that the study lists for 'a'"):
        deploy.participant(study, sf.PrivateKeys.generate("a"), ledger, table)
    edited = sf.Study.from_json(study.to_json().replace('"min_rows": 10', '"min_rows": 4'))
    with pytest.raises(sf.StudyError, match=f"'a' approved the study {study.fingerprint}.*edited"):
        deploy.participant(edited, federation.keys["a"], ledger, table)

    federation.ledger("hub").approve(edited, federation.keys["hub"])
    federation.study = edited
    ask(federation)
    federation.study = study
    with pytest.warns(sf.SecureFedWarning, match="another study"):
        assert serve(federation, "a") == 0


def test_a_replayed_request_is_refused_by_name(federation):
    ask(federation)
    replayed = next(federation.exchange.glob("*-ask-0-to-1.sfm")).read_bytes()
    federation.run()
    with pytest.raises(sf.MessageError, match="replayed: 'a' is past sum 1"):
        federation.party("a").receive(replayed)


def test_a_statistic_that_is_not_allowed_is_refused_at_both_ends(tmp_path, monkeypatch):
    federation = Deployment(tmp_path, methods=["score"])
    with pytest.raises(sf.StudyError, match="does not allow the statistic 'cumulants'"):
        sf.fed_ishc(federation.connection())
    assert list(federation.exchange.iterdir()) == []
    hub = sf.Coordinator(federation.study, federation.keys["hub"])
    with monkeypatch.context() as patch:
        patch.setattr(sf.Study, "encoding", lambda study, name: sf.Encoding())
        request = hub.ask(0, "cumulants")["a"]
    with pytest.raises(sf.RefusalError, match="site 'a' refused: the study does not allow that statistic"):
        hub.receive(federation.party("a").receive(request))


def test_a_cell_that_makes_a_site_fail_stays_there(federation):
    with federation.tables["b"].open("a") as table:
        table.write("1,patient-4711,2\n")
    with pytest.warns(sf.SecureFedWarning, match="patient-4711"):
        federation.step()
    (refusal,) = (data for name, data in answers(federation).items() if "refusal" in name)
    opened = Mailbox(federation.study, federation.keys["hub"]).open(split(federation.study, refusal)[0], Refusal)
    with pytest.raises(sf.RefusalError, match=r"site 'b' refused: its data cannot be used; .* at that site$"):
        sf.fed_ishc(federation.connection())
    assert opened.padded_code.strip() == "bad-input"
    assert not any(
        b"4711" in path.read_bytes() for path in [*federation.exchange.iterdir(), federation.file("hub", "ledger")]
    )


@lenient
def test_a_site_that_drops_a_column_changes_the_cohort(federation):
    federation.run()
    federation.agree("abcd", columns={site: list("xy" if site == "d" else "xyz") for site in "abcd"})
    with pytest.raises(sf.RefusalError, match="another cohort"):
        federation.run()


@lenient
def test_a_table_that_changes_during_an_analysis_ends_it(federation):
    federation.step()
    federation.step()
    lines = federation.tables["a"].read_text().splitlines(keepends=True)
    federation.tables["a"].write_text("".join(lines[:101]))
    with pytest.raises(sf.RefusalError, match="site 'a' refused: its table has changed"):
        federation.run()
    assert federation.run().rows == 700


def test_a_coordinator_restored_from_a_backup_starts_afresh(federation):
    backup = federation.file("hub", "ledger").read_bytes()
    for _ in range(2):
        assert federation.run().rows == 800
        federation.file("hub", "ledger").write_bytes(backup)


def test_an_unmounted_folder_loses_nothing(federation):
    for _ in range(3):
        federation.step()
    connection, away = federation.connection(), federation.exchange.rename(federation.root / "away")
    with pytest.raises(sf.StudyError, match="check that it is mounted"):
        sf.fed_ishc(connection)
    away.rename(federation.exchange)
    federation.run()
    assert [entry.event for entry in federation.ledger("a").read().entries].count("uploaded") == 6


def test_a_waiting_site_replaces_a_lost_answer(federation, monkeypatch):
    ask(federation)
    seen = []

    def lose_the_answer(seconds):
        seen.append(answers(federation))
        if len(seen) == 2:
            raise KeyboardInterrupt
        for name in seen[0]:
            (federation.exchange / name).unlink()

    monkeypatch.setattr("time.sleep", lose_the_answer)
    with pytest.raises(KeyboardInterrupt):
        deploy.serve_folder(federation.party("a"), federation.exchange)
    assert seen[0] == seen[1] != {}


def test_with_a_grace_period_an_absent_site_is_not_waited_for(tmp_path):
    federation = Deployment(tmp_path, "secagg", "abcd", values=True, min_sites=3)
    parties = with_data(federation, lambda site: deploy.Data(values=2))
    transport = deploy.FolderTransport(federation.exchange, federation.study, grace=0)
    with ThreadPoolExecutor(1) as pool:
        summing = pool.submit(sf.Connection(sf.Coordinator(federation.study, federation.keys["hub"]), transport).sum, 0)
        while not summing.done():
            for name in "abc":
                deploy.serve_folder(parties[name], federation.exchange, timeout=0)
    assert (summing.result().value, summing.result().contributors) == (6, tuple("abc"))


@pytest.mark.parametrize("name", ["shamir", "secagg"])
def test_with_a_site_absent_newly_started_holders_confirm_the_list_in_one_more_trip(tmp_path, name):
    federation = Deployment(tmp_path, name, "abcde", values=True, min_sites=4)
    parties, trips = with_data(federation, lambda site: deploy.Data(values=10 ** "abcde".index(site))), 0
    while True:
        try:
            total = federation.connection().sum(0)
            break
        except sf.WaitingError:
            trips += 1
            for site in "abcd" if trips < 3 else "abc":
                deploy.serve_folder(parties[site], federation.exchange, timeout=0)
    assert (total.value, total.contributors, trips) == (1111, tuple("abcd"), 3)
    assert [entry.event for entry in federation.ledger("a").read().entries[1:]] == ["uploaded", "confirmed", "replied"]
