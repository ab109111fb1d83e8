"""Files as each version of a format stored them. They are never regenerated, and their keys protect nothing."""

import json
import shutil
from pathlib import Path

import pytest

import securefed as sf
from securefed import deploy

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["discovery-1.json", "effects-1.json"])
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
