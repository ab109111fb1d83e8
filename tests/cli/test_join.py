import io
import threading
from pathlib import Path

import pandas as pd
import pytest

import securefed as sf
from securefed import progress
from securefed.cli import terminal

SITES = ["north", "south", "east"]
ASK = "describe", "--study", "study.json", "--key", "hub.key", "--folder", "box"


@pytest.fixture
def study(run):
    Path("box").mkdir()
    run("demo", "--write", ".")
    for name in [*SITES, "hub"]:
        run("keygen", name)
    run("study", *(f"{site}.pub" for site in SITES), "--coordinator", "hub.pub", "--columns", "age,dose,bp")
    run("approve", "study.json", "--key", "hub.key")
    return sf.Study.load("study.json")


@pytest.fixture
def join(run, study, monkeypatch):
    def join_once(*options, site="north", typed="", folder="box", status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        files = "--key", f"{site}.key", "--data", f"{site}.csv", "--folder", folder
        return run("join", "study.json", *files, "--once", *options, status=status)

    return join_once


def test_a_site_needs_only_keygen_and_join(run, study, join):
    run(*ASK, "--once", status=3)
    first = join(typed="y\n")
    assert all(part in first.out for part in ("covariance (6 numbers)", "The table fits", study.fingerprint))
    assert "do you approve the study?" in first.err
    assert "north has answered 1 request" in first.out
    join("--yes", site="south")
    join("--fingerprint", study.fingerprint.upper().replace("-", " "), site="east")
    for _ in range(40):
        try:
            result = run(*ASK, "--once")
            break
        except AssertionError:
            assert all("?" not in join(site=site).err for site in SITES)
    rows = sum(len(pd.read_csv(f"{site}.csv")) for site in SITES)
    assert f"{rows:,}" in result.out
    assert [entry.event for entry in sf.deploy.Ledger("north.ledger").read().entries].count("approved") == 1


@pytest.mark.parametrize("typed", ["n\n", "\n", ""])
def test_without_a_yes_nothing_is_approved_or_sent(run, join, typed):
    run(*ASK, "--once", status=3)
    assert "was not approved, and nothing was sent" in join(typed=typed, status=2).err
    assert not Path("north.ledger").exists()
    assert list(Path("box").glob("*-to-0.sfm")) == []


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda table: table.drop(columns="bp"), "north.csv lacks 'bp', which the study needs"),
        (lambda table: table.assign(bp=table.bp.astype(str).where(table.index != 5, "high")), "'bp'"),
        (lambda table: table.assign(bp=table.bp.where(table.index % 10 == 0)), "would be refused"),
    ],
)
def test_a_table_that_does_not_fit_stops_before_the_question(join, spoil, message):
    spoil(pd.read_csv("north.csv")).to_csv("north.csv", index=False)
    said = join(typed="y\n", status=2).err
    assert message in said
    assert "do you approve" not in said
    assert not Path("north.ledger").exists()


def test_a_site_that_has_approved_may_take_part_with_many_missing_values(run, join):
    table = pd.read_csv("north.csv")
    table.assign(bp=table.bp.where(table.index % 10 == 0)).to_csv("north.csv", index=False)
    assert "first run `securefed approve`" in join("--yes", status=2).err
    run("approve", "study.json", "--key", "north.key")
    assert "warning: a question about all the columns would be refused" in join().err


def test_a_wrong_fingerprint_folder_or_role_stops_before_approving(run, study, join):
    assert f"fingerprint is {study.fingerprint}, not 1234" in join("--fingerprint", "1234", status=2).err
    assert "it is another study" in join("--fingerprint", "", status=2).err
    assert "the folder bocks does not exist" in join("--yes", folder="bocks", status=2).err
    assert "is a file, and not a folder" in join("--yes", folder="study.json", status=2).err
    assert "is the coordinator" in run("join", "study.json", "--key", "hub.key", "--folder", "box", status=2).err
    assert not Path("north.ledger").exists()


@pytest.mark.parametrize("lost", ["north.ledger", "north.ledger*"])
def test_a_lost_ledger_is_not_replaced_by_an_empty_one(run, join, lost):
    run(*ASK, "--once", status=3)
    assert "north.ledger will be made" in join("--yes").out
    for path in Path().glob(lost):
        path.rename(f"lost {path}")
    assert "has taken part before; restore the ledger" in join("--yes", status=2).err
    assert not Path("north.ledger").exists()


def test_a_restart_names_its_table_and_notices_a_twin(join):
    join("--yes")
    with sf.deploy.Ledger("north.ledger").lock(".serving.lock", 0):
        again = join()
    assert all(part in again.out for part in ("900 complete rows", "earlier", "answers from north.csv"))
    assert "another command is already answering for 'north'" in again.err
    assert join().err == ""


def test_an_edited_study_is_asked_about_again(study, join):
    join("--yes")
    Path("study.json").write_text(study.to_json().replace('"min_rows": 10', '"min_rows": 4'))
    assert "replaces the one approved before" in join(status=2).out
    assert sf.deploy.Ledger("north.ledger").read().approved == study.hash


def test_a_log_says_which_sum_is_waiting_for_whom(run, join):
    assert "sum 1 (flow), uploading: waiting for 'north', 'south', 'east'\n" in run(*ASK, "--timeout", 0, status=3).err


def test_a_report_that_stands_is_printed_and_a_passing_one_is_not(monkeypatch):
    printed, was_printed = [], threading.Event()
    monkeypatch.setattr(terminal, "say", lambda line, stderr: (printed.append(line), was_printed.set()))
    monkeypatch.setattr(terminal, "_SECONDS_BEFORE_A_LINE", 3600)
    with terminal.progress_bar(or_lines=True):
        progress.report("waiting for 'a', 'b'", 1, 3)
        monkeypatch.setattr(terminal, "_SECONDS_BEFORE_A_LINE", 0)
        progress.report("waiting for 'b'", 2, 3)
        was_printed.wait(60)
    assert printed == ["waiting for 'b'"]
