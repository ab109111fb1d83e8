"""The results, studies, keys, saved states and messages that release 0.2 stored. record_0_2.py made the samples.

Its ledgers and exchange folders are tested in tests/formats/.
"""

import json

import pytest

import securefed as sf
from securefed.migrations import open_message
from tests.released.scenarios import BACKENDS, BareParties, findings
from tests.released.support import assert_result_opens_whole, assert_same, read_archive, unpack_sample

FILES = read_archive("samples-0.2.tar.xz")
STUDY_HASHES = json.loads(FILES["studies/expected.json"])
STOPS = [name.removesuffix("/expected.json") for name in FILES if name.startswith("bare/") and "/expected." in name]


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("results/")])
def test_a_result_opens_whole(name, tmp_path):
    path = tmp_path / "result.json"
    path.write_bytes(FILES[name])
    assert_result_opens_whole(path)


@pytest.mark.parametrize("name", STUDY_HASHES)
def test_a_study_keeps_its_text_and_knows_its_hash(name):
    text = FILES[f"studies/{name}.json"].decode()
    study = sf.Study.from_json(text)
    assert study.to_json() == text
    assert (study.earlier or study).hash.hex() == STUDY_HASHES[name]


@pytest.mark.parametrize("name", ["shamir/00/north", "paillier/00/vault", "ckks/00/vault"])
def test_keys_keep_their_text(name):
    text = FILES[f"bare/{name}.key"].decode()
    assert sf.PrivateKeys.from_json(text).to_json() == text


@pytest.mark.parametrize("sample", STOPS)
def test_saved_parties_finish_the_sum(sample, tmp_path):
    expected = unpack_sample(FILES, sample, tmp_path)
    bare = BareParties(tmp_path)
    assert bare.study.hash.hex() == expected["hash"]
    bare.in_flight = list(bare.hub.requests.items())
    assert_same(findings(bare.finish()), expected["findings"])


@pytest.mark.parametrize("backend", [*BACKENDS, "secagg"])
def test_every_message_of_a_sum_can_still_be_opened(backend):
    folder = f"bare/{backend}/"
    study = sf.Study.from_json(FILES[f"{folder}00/study.json"])
    messages = {data: name for name, data in FILES.items() if name.startswith(folder) and name.endswith(".message")}
    assert len(messages) >= 6
    for data, name in messages.items():
        recipient = name.removesuffix(".message").rpartition("-")[2]
        keys = sf.PrivateKeys.from_json(FILES[f"{folder}00/{recipient}.key"])
        assert any(envelope.body is not None for envelope in open_message(data, study, keys)), name
