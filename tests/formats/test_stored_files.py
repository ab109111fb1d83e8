"""Files as each version of a format stored them. They are never regenerated, and their keys protect nothing."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import securefed as sf
from securefed import deploy
from tests.released.scenarios import Folder

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "name",
    ["discovery-1.json", "effects-1.json", "version-2/result.json", "private/baseline.json", "private/effect.json"],
)
def test_results_open_whole(name):
    assert sf.load_result(HERE / name).to_dict() == json.loads((HERE / name).read_bytes())


def test_a_stored_site_resends_its_stored_answer(tmp_path):
    study, keys = sf.Study.load(HERE / "study-1.json"), sf.PrivateKeys.load(HERE / "private-keys-1.json")
    assert keys.public == sf.PublicKeys.load(HERE / "public-keys-1.json")
    ledger = deploy.Ledger(shutil.copy(HERE / "ledger-1.bin", tmp_path))
    assert [(entry.event, entry.statistic) for entry in ledger.read().entries] == [
        ("approved", ""),
        ("uploaded", "screening"),
    ]
    answer = deploy.Participant(study, keys, ledger).receive((HERE / "ask-1.sfm").read_bytes())
    assert answer == (HERE / "upload-1.sfm").read_bytes()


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
def test_ledgers_of_version_2_remember_their_study_budget_and_people(tmp_path):
    folder = reopened("version-2", tmp_path)
    (tmp_path / "a.csv").write_text("".join((tmp_path / "a.csv").read_text().splitlines(keepends=True)[:-1]))
    result = finished(folder, sf.fed_ece, "x", "y", adjustment_set=[])
    assert (result.rows, result.disclosure.budget.spent) == (110, 4)


def test_private_ledgers_remember_their_noisy_answers_and_what_those_cost(tmp_path):
    folder = reopened("private", tmp_path)
    again = finished(folder, sf.fed_describe, privacy=sf.Privacy(4, 1e-6))
    stored = sf.load_result(tmp_path / "baseline.json")
    assert again.to_frame().drop(columns="std_noise").equals(stored.to_frame().drop(columns="std_noise"))
    assert folder.ledger("a").read().privacy_budget.spent == pytest.approx(6.7, abs=0.05)
