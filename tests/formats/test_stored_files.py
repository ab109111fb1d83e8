"""Files as each version of a format stored them. They are never regenerated, and their keys protect nothing."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import securefed as sf
from securefed import deploy
from securefed.protocol.envelopes import Header
from tests.released.scenarios import Folder
from tests.released.support import assert_result_opens_whole

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "name",
    [
        "discovery-1.json",
        "effects-1.json",
        "version-2/result.json",
        *(f"{study}/{result}.json" for study in ("private", "trial-2") for result in ("baseline", "effect")),
    ],
)
def test_results_open_whole(name):
    assert_result_opens_whole(HERE / name)


def test_a_ledger_of_version_1_is_converted_with_its_entries_and_its_last_answer(tmp_path):
    study, keys = sf.Study.load(HERE / "study-1.json"), sf.PrivateKeys.load(HERE / "private-keys-1.json")
    assert keys.public == sf.PublicKeys.load(HERE / "public-keys-1.json")
    ledger = deploy.Ledger(shutil.copy(HERE / "ledger-1.bin", tmp_path))
    assert list(ledger.read().payloads.values()) == [(HERE / "upload-1.sfm").read_bytes()]
    assert Header.of((HERE / "ask-1.sfm").read_bytes()).study == study.earlier.hash
    ledger.approve(study, keys)
    assert [(entry.event, entry.statistic, entry.sums) for entry in ledger.read().entries] == [
        ("approved", "", 0),
        ("uploaded", "screening", 1),
        ("carried over", "", 1),
        ("approved", "", 0),
    ]


def reopened(name, path):
    shutil.copytree(HERE / name, path, dirs_exist_ok=True)
    (path / "exchange").mkdir()
    folder = Folder(path)
    assert folder.study.to_json() == (path / "study.json").read_text()
    return folder


def finished(folder, analysis, *arguments, **options):
    while True:
        transport = deploy.FolderTransport(folder.path / "exchange", folder.study, timeout=0)
        connection = deploy.ResumableConnection(folder.study, folder.keys("hub"), transport, folder.ledger("hub"))
        with suppress(sf.WaitingError):
            return analysis(connection, *arguments, **options)
        folder.serve()


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_study_of_version_2_goes_on_with_every_patient(tmp_path):
    folder = reopened("version-2", tmp_path)
    folder.approve()
    (tmp_path / "a.csv").write_text("".join((tmp_path / "a.csv").read_text().splitlines(keepends=True)[:-1]))
    result = finished(folder, sf.fed_ece, "x", "y", adjustment_set=[])
    assert (result.rows, result.disclosure.budget.spent) == (119, 4)


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_trial_of_version_2_needs_one_approval_and_keeps_all_that_happened(tmp_path):
    """86c14f2 wrote it: two results, a refusal, and a discovery that was left unfinished."""
    folder, expected = reopened("trial-2", tmp_path), json.loads((HERE / "trial-2/expected.json").read_bytes())
    assert folder.study.rules == sf.Rules(min_differing=8, max_row_share=0.8)
    assert folder.study.earlier.hash.hex() == expected["hash"] != folder.study.hash.hex()
    assert "stored by an earlier release" in " ".join(deploy.check(folder.study, folder.keys("a"), tmp_path / "a.csv"))
    with pytest.raises(sf.StudyError, match="approve` once more"):
        folder.participant("a")
    folder.approve()
    folder.approve()
    for name, entries in expected["entries"].items():
        book = folder.ledger(name).read()
        kept = [[one.event, one.statistic, one.sums, one.time, one.message.hex()] for one in book.entries]
        assert (kept[: len(entries)], book.budget.spent) == (entries, expected["spent"][name])
        assert book.history.numbers[folder.study.hash, "regression"].total() > 0
    assert "refused (declined)" in [event for event, *_ in expected["entries"]["a"]]
    assert (tmp_path / "a.ledger").stat().st_size < (HERE / "trial-2/a.ledger").stat().st_size

    now = finished(folder, sf.fed_ece, "drug", "bp", adjustment_set=["age", "ward"])
    before = sf.load_result(tmp_path / "effect.json").effects.iloc[0]
    assert now.effects["effect"][0] == pytest.approx(before["effect"], abs=0.15 * before["std_error"])
    assert finished(folder, sf.fed_describe, "drug").arms == sf.load_result(tmp_path / "baseline.json").arms
    state = (tmp_path / "hub.state").read_bytes()
    assert sf.Coordinator(folder.study, folder.keys("hub"), state=state).run.hex() == expected["run"]


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_ledger_of_version_2_keeps_its_cohort(tmp_path):
    stored = reopened("trial-2", tmp_path).study
    deploy.causal_study(stored.sites[:3], stored.coordinator, columns=["age", "bp"]).save(tmp_path / "fewer.json")
    (folder := Folder(tmp_path, "fewer.json")).approve()
    with pytest.raises(sf.RefusalError, match="another cohort"):
        finished(folder, sf.fed_ishc)


@pytest.mark.parametrize("sample", ["study-1.json", "trial-2/study.json"])
def test_a_converted_study_allows_what_a_new_one_does(sample):
    stored = sf.Study.load(HERE / sample)
    methods = ["tensor", "score", *(["vote"] if "edge votes" in stored.statistics else [])]
    made = deploy.causal_study(stored.sites, stored.coordinator, columns=stored.columns, methods=methods)
    added_since = "baseline bins", "log-rank", "life table"  # the sites never approved these
    expected = {name: encoding for name, encoding in made.statistics.items() if name not in added_since}
    assert (dict(stored.statistics), stored.is_blurred) == (expected, True)


def test_private_ledgers_remember_their_noisy_answers_and_what_those_cost(tmp_path):
    folder = reopened("private", tmp_path)
    again = finished(folder, sf.fed_describe, privacy=sf.Privacy(4, 1e-6))
    stored = sf.load_result(tmp_path / "baseline.json")
    assert again.to_frame().drop(columns="std_noise").equals(stored.to_frame().drop(columns="std_noise"))
    assert folder.ledger("a").read().privacy_budget.spent == pytest.approx(6.7, abs=0.05)
