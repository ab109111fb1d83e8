"""A sum that was under way at the upgrade is asked again, at no second charge and with no new noise."""

import base64
import json
import tarfile
from pathlib import Path

import msgspec
import pytest

import securefed as sf
from securefed import deploy
from securefed.migrations import open_message
from securefed.protocol.confirmations import is_confirmation_needed
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Ask
from tests.formats.interrupted import ARCHIVE, SCENARIOS, STOPS, Federation, values_of

with tarfile.open(ARCHIVE) as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}


def unpack(path, kind, backend, stop):
    (path / "exchange").mkdir(parents=True)
    for name, content in FILES.items():
        if name.startswith(prefix := f"{kind} {backend}/{stop}/"):
            (file := path / name.removeprefix(prefix)).parent.mkdir(exist_ok=True)
            file.touch(0o600)
            file.write_bytes(content)
    return Federation(path, kind), json.loads(FILES[f"{kind} {backend}/expected.json"])


def spent(federation):
    return {name: federation.party(name)[2].read().budget.spent for name in [*federation.sites, "hub"]}


@pytest.mark.quick_cases(13)
@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize(("kind", "backend"), [one for one in SCENARIOS if one[0] in ("closed", "absent", "long")])
def test_an_exact_sum_gives_the_same_total_within_a_budget_of_one(kind, backend, stop, tmp_path):
    federation, expected = unpack(tmp_path, kind, backend, stop)
    exact = sum(values_of(site, kind) for site in federation.sites).tolist()
    assert federation.finish().value.tolist() == expected["found"] == exact
    assert spent(federation) == expected["spent"] == dict.fromkeys([*federation.sites, "hub"], 1)


def test_only_that_one_repeat_is_free_and_only_among_the_same_contributors(tmp_path):
    federation, _ = unpack(tmp_path / "once", "absent", "shamir", "all uploaded")
    federation.finish()
    with pytest.raises(sf.RefusalError, match="max_sums"):
        federation.finish()
    federation, _ = unpack(tmp_path / "others", "absent", "shamir", "one replied")
    federation.sites = federation.others = list("abcd")
    with pytest.raises(sf.CohortError, match=r"contributors differ.*'d'"):
        federation.finish()


@pytest.mark.parametrize("stop", ["all uploaded", "one replied"])
@pytest.mark.parametrize("backend", ["shamir", "secagg", "masking", "paillier"])
def test_a_private_sum_keeps_its_noise_wherever_a_site_can_read_its_upload(backend, stop, tmp_path):
    federation, expected = unpack(tmp_path, "private", backend, stop)
    found = federation.finish().value.tolist()
    unreadable = "abcd" if backend == "paillier" else "a" if (backend, stop) == ("masking", "one replied") else ""
    assert (found == expected["found"]) == (not unreadable)
    for site in "abcd":  # new noise is always paid for
        book = federation.party(site)[2].read()
        assert book.history.cost == pytest.approx(federation.study.privacy.share * (2 if site in unreadable else 1))


@pytest.mark.parametrize("stop", STOPS[2:])
def test_a_private_table_keeps_its_noise(stop, tmp_path):
    federation, expected = unpack(tmp_path, "private tables", "shamir", stop)
    assert federation.finish().to_frame().equals(sf.load_result(_saved(tmp_path, expected["found"])).to_frame())
    assert spent(federation) == expected["spent"]


def _saved(folder, result):
    (path := folder / "result.json").write_text(json.dumps(result))
    return path


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stop", STOPS)
def test_an_analysis_of_tables_is_not_charged_twice_for_the_sum_that_was_under_way(stop, tmp_path):
    federation, expected = unpack(tmp_path, "tables", "shamir", stop)
    federation.approve()
    assert federation.finish().rows == expected["found"]["rows"]
    # A site that has replied cannot tell the sum from a finished one.
    assert spent(federation) == expected["spent"] | ({"a": expected["spent"]["a"] + 1} if stop == "one replied" else {})


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_transcript_opens_and_shows_any_damage(version):
    stored = json.loads(Path(__file__).with_name(f"messages-{version}.json").read_text())
    study = sf.Study.from_json(json.dumps(stored["study"]))
    keys = {name: sf.PrivateKeys.from_json(json.dumps(own)) for name, own in stored["keys"].items()}
    ask, upload = (base64.b64decode(stored[kind]["a"]) for kind in ("asks", "uploads"))
    assert study.hash == base64.b64decode(stored["study_hash"])
    (asked,) = open_message(ask, study, keys["a"])
    assert (asked.kind, asked.body[0][1:3]) == ("ask", [1, "values"])
    for reader, readable in (("hub", [True, False, False]), ("b", [False, True, False])):
        envelopes = open_message(upload, study, keys[reader])
        assert [(one.kind, one.recipient) for one in envelopes] == [("upload", "hub"), ("share", "b"), ("share", "c")]
        assert [one.body is not None for one in envelopes] == readable
    for at in range(len(upload)):
        with pytest.raises(sf.MessageError):
            open_message(upload[:at] + bytes([upload[at] ^ 1]) + upload[at + 1 :], study, keys["hub"])
    with pytest.raises(sf.MessageError, match="send its requests again"):
        sf.Site(study, keys["a"]).receive(ask)


def test_a_study_that_claimed_too_many_colluders_opens_with_fewer_and_a_new_hash():
    keys = [sf.PrivateKeys.generate(str(name)).public for name in range(11)]
    safe = sf.Study(keys[:10], keys[10], backend=sf.load_backend("secagg", collusion=0.2), min_sites=4)
    stored = safe.to_json().replace('"collusion": 0.2', '"collusion": 0.3')
    study = sf.Study.from_json(stored)
    assert (study.colluders, study.to_json()) == (2, stored)
    assert len({study.hash, study.earlier.hash, safe.hash}) == 3


@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_free_repeat_cannot_be_opened_without_a_quorum(is_resumed, tmp_path):
    """The holders that had not replied before the upgrade know of no list, and must not open another by themselves."""
    federation, _ = unpack(tmp_path, "absent", "shamir", "one replied")
    study, keys, ledger = federation.party("hub")
    question = deploy.ResumableConnection(study, keys, None, ledger).coordinator.question
    question = msgspec.structs.replace(question, invited=tuple("bcd"), is_resumed=is_resumed)
    site = deploy.Participant(*federation.party("b"), lambda: deploy.Data(values=values_of("b", "absent")))
    answer = site.receive(Mailbox(study, keys).write("b", question.hash(), Ask(question)))
    assert Header.of(answer).kind == (Kind.UPLOAD if is_resumed else Kind.REFUSAL)
    assert is_confirmation_needed(study, question, tuple("bcd")) == is_resumed
