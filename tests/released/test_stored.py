"""What release 0.1 stored must open, go on, and guard as it did. See record.py for how the samples were made.

A study of arrays asks again for the sum that was under way. A study of tables is approved once more, and blurred.
"""

import json
from functools import partial

import numpy as np
import pytest

import securefed as sf
from securefed import deploy
from securefed.migrations import open_message
from tests.released.scenarios import (
    BACKENDS,
    COLUMNS,
    LIKE,
    SITES,
    BareParties,
    Folder,
    findings,
    made_up_tables,
    studies_with_options,
)
from tests.released.support import assert_result_opens_whole, assert_same, read_archive, run_command, unpack_sample

FILES = read_archive("samples.tar.xz")
STUDIES = json.loads(FILES["studies/expected.json"])
# The first sum has been uploaded and the second has not.
MID_ANALYSIS = "folder/discovery-shamir/07-asked"


def stops(prefix):
    return [name.removesuffix("/expected.json") for name in FILES if name.startswith(prefix) and "/expected." in name]


@pytest.fixture
def unpack(tmp_path):
    """Copy a sample to `tmp_path`, and return what the release said of it."""
    return partial(unpack_sample, FILES, folder=tmp_path)


def assert_near(found, expected):
    """Blurred findings are the exact ones, to within their standard errors."""
    assert (found["rows"], found.get("causal_order")) == (expected["rows"], expected.get("causal_order"))
    name, number = ("edges", "weight") if "edges" in expected else ("effects", "effect")
    for ours, theirs in zip(found[name], expected[name], strict=True):
        assert np.abs(ours[number] - theirs[number]) <= 3 * theirs["std_error"]


def assert_nothing_lost(folder, sample, expected):
    stored = FILES[f"{sample}/study.json"]
    assert (folder.study.earlier or folder.study).hash.hex() == expected["hash"]
    assert folder.study.to_json().encode() == stored == (folder.path / "study.json").read_bytes()
    for name, before in expected["books"].items():
        now, count = folder.book(name), len(before["entries"])
        assert now["entries"][:count] == before["entries"], name
        assert (now["approved"], now["may_change_cohort"]) == (folder.study.hash.hex(), before["may_change_cohort"])
        approvals = [entry for entry in now["entries"][count:] if entry["event"].startswith("approved")]
        assert len(approvals) == bool(folder.study.columns), name


def refusal_code(folder, analysis="discovery"):
    with pytest.raises(sf.RefusalError) as refusal:
        folder.finish(analysis)
    return refusal.value.code


@pytest.mark.parametrize("sample", stops("folder/values"))
def test_a_study_of_arrays_goes_on_to_the_answer_of_the_release(sample, unpack, tmp_path):
    expected, folder = unpack(sample), Folder(tmp_path)
    # Whoever's turn it is goes first. After "one-answered" that is left to the coordinator, so it asks again.
    if sample.endswith("-asked"):
        folder.serve()
    assert_same(findings(folder.finish(expected["analysis"])), expected["findings"])
    assert_nothing_lost(folder, sample, expected)
    assert {site: folder.ledger(site).read().history.spent[folder.study.hash] for site in SITES} == dict.fromkeys(
        SITES, 1
    )


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("sample", [name for name in stops("folder/") if "values" not in name])
def test_a_study_of_tables_goes_on_after_one_approval(sample, unpack, tmp_path):
    expected, folder = unpack(sample), Folder(tmp_path)
    before = folder.uploads()
    folder.approve()
    assert {site: folder.ledger(site).read().history.spent[folder.study.hash] for site in SITES} == before
    assert_near(findings(folder.finish(expected["analysis"])), expected["findings"])
    assert_nothing_lost(folder, sample, expected)


def test_the_commands_go_on_with_a_study(unpack, tmp_path, monkeypatch):
    expected = unpack(MID_ANALYSIS)
    monkeypatch.chdir(tmp_path)
    through, status = ["--folder", "exchange", "--once"], 3
    assert run_command("discover", "--study", "study.json", "--key", "hub.key", *through)[0] == 2
    for party in [*SITES, "hub"]:
        assert run_command("approve", "study.json", "--key", f"{party}.key")[0] == 0
    while status == 3:
        for site in SITES:
            assert run_command("serve", "study.json", "--key", f"{site}.key", "--data", f"{site}.csv", *through)[0] == 0
        status, output = run_command("discover", "--study", "study.json", "--key", "hub.key", "--json", *through)
    assert_near(findings(json.loads(output)), expected["findings"])
    assert_nothing_lost(Folder(tmp_path), MID_ANALYSIS, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_messages_of_a_study_of_tables_can_still_be_opened(backend, unpack, tmp_path):
    unpack(f"folder/discovery-{backend}/02-one-answered")
    (upload,), folder = tmp_path.glob("exchange/*upload*"), Folder(tmp_path)
    envelope, *_ = open_message(upload.read_bytes(), folder.study, folder.keys("hub"))
    assert (envelope.kind, envelope.sender, len(envelope.body)) == ("upload", "north", 3)


def without_one_site(path, **approval):
    earlier = sf.Study.load(path / "study.json")
    parties = earlier.sites[:3], earlier.coordinator
    (deploy.causal_study(*parties, columns=COLUMNS) if earlier.columns else sf.Study(*parties)).save(path / "new.json")
    (folder := Folder(path, "new.json")).approve(**approval)
    return folder


@pytest.mark.parametrize("analysis", ["discovery", "values"])
def test_the_same_data_are_refused_to_fewer_sites(analysis, unpack, tmp_path):
    unpack(f"guards/four-sites-{analysis}")
    folder = without_one_site(tmp_path)
    before = folder.uploads()
    assert refusal_code(folder, analysis) == "other-cohort"
    assert folder.uploads() == before


def test_the_same_data_in_another_order_are_refused_to_fewer_sites(unpack, tmp_path):
    unpack("guards/four-sites-discovery")
    for site in SITES:
        header, *rows = [line.split(",") for line in (tmp_path / f"{site}.csv").read_text().splitlines()]
        (tmp_path / f"{site}.csv").write_text("\n".join(",".join(row[::-1]) for row in [header, *rows[::-1]]))
    folder = without_one_site(tmp_path)
    before = folder.uploads()
    assert refusal_code(folder) == "other-cohort"
    assert folder.uploads() == before


def test_fewer_sites_get_an_answer_once_a_new_cohort_is_approved(unpack, tmp_path):
    unpack("guards/four-sites-discovery")
    assert without_one_site(tmp_path, new_cohort=True).finish("discovery").causal_order == COLUMNS


def test_fewer_sites_need_approval_also_on_other_data(unpack, tmp_path):
    unpack("guards/four-sites-discovery")
    folder = without_one_site(tmp_path)
    folder.write_tables(made_up_tables(seed=1))
    assert refusal_code(folder) == "other-cohort"


@pytest.mark.parametrize(("sample", "max_sums"), [("no-sum-left", 2), ("one-sum-left", 3)])
def test_what_was_spent_of_the_budget_stays_spent(sample, max_sums, unpack, tmp_path):
    unpack(f"guards/{sample}")
    (folder := Folder(tmp_path)).approve()
    assert refusal_code(folder) == "budget"
    assert [folder.ledger(site).read().budget.spent for site in SITES] == [max_sums] * 3


def test_the_earlier_of_two_studies_needs_approval_again_and_is_still_spent(unpack, tmp_path):
    unpack("guards/two-studies")
    first = Folder(tmp_path, "first.json")
    with pytest.raises(sf.StudyError) as error:
        first.participant("north")
    assert error.value.code == "wrong-study"
    first.approve()
    first.write_tables(made_up_tables(first.sites, seed=1))
    before = first.uploads()
    assert refusal_code(first) == "budget"
    assert first.uploads() == before


@pytest.mark.parametrize("sample", stops("bare/"))
def test_saved_parties_finish_the_sum(sample, unpack, tmp_path):
    expected, bare = unpack(sample), BareParties(tmp_path)
    assert bare.study.hash.hex() == expected["hash"]
    bare.in_flight = list(bare.hub.requests.items())
    assert_same(findings(bare.finish()), expected["findings"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_saved_site_remembers_its_budget(backend, unpack, tmp_path):
    unpack(stops(f"bare/{backend}/")[-1])
    bare = BareParties(tmp_path)
    with pytest.raises(sf.MessageError) as replay:
        bare.parties["north"].receive(FILES[f"bare/{backend}/00/0-to-north.message"])
    assert replay.value.code == "version"
    bare.in_flight = list(bare.hub.requests.items())
    bare.finish()
    bare.parties["north"].offer(LIKE | {"steps": 99}, 1)
    bare.in_flight = list(bare.hub.ask(LIKE, weighted=True).items())
    with pytest.raises(sf.RefusalError) as refusal:
        bare.finish()
    assert (refusal.value.site, refusal.value.code) == ("north", "budget")


@pytest.mark.parametrize("name", STUDIES["studies"])
def test_a_study_keeps_its_hash_and_text_whether_opened_or_made_again(name):
    text = FILES[f"studies/{name}.json"].decode()
    public = {party: sf.PublicKeys.from_json(FILES[f"studies/{party}.pub"]) for party in STUDIES["keys"]}
    opened, made = sf.Study.from_json(text), studies_with_options(public)[name]()
    # A study of tables that is made now has the later rules, and so is another study.
    assert (made.columns, made.site_names, made.rules.min_rows) == (
        opened.columns,
        opened.site_names,
        opened.rules.min_rows,
    )
    assert (opened.earlier.hash.hex(), opened.to_json()) == (STUDIES["studies"][name]["hash"], text)
    # So is a study of values, but it knows the hash under which its budget was spent.
    assert opened.columns or made.earlier_hash == opened.hash


def built_again(study):
    return sf.Study(study.sites, study.coordinator, study.key_holder, backend=study.backend, max_sums=study.max_sums)


@pytest.mark.parametrize("sample", stops("folder/values"))
def test_a_program_that_builds_its_study_each_time_goes_on_after_one_approval(sample, unpack, tmp_path):
    expected, folder = unpack(sample), Folder(tmp_path)
    folder.study = built_again(folder.study)
    with pytest.raises(sf.StudyError, match="approve` once more"):
        folder.participant("north")
    folder.approve()
    assert_same(findings(folder.finish(expected["analysis"])), expected["findings"])
    assert {site: folder.ledger(site).read().history.spent[folder.study.hash] for site in SITES} == dict.fromkeys(
        SITES, 1
    )


def test_and_with_its_saved_states(unpack, tmp_path):
    expected = unpack(stops("bare/shamir")[3])
    path = tmp_path / "study.json"
    path.write_text(built_again(sf.Study.load(path)).to_json())
    bare = BareParties(tmp_path)
    bare.in_flight = list(bare.hub.requests.items())
    assert_same(findings(bare.finish()), expected["findings"])


@pytest.mark.parametrize("name", ["north", "vault"])
def test_keys_keep_their_fingerprint_and_text(name, unpack, tmp_path):
    unpack("studies")
    private, public = sf.PrivateKeys.load(tmp_path / f"{name}.key"), sf.PublicKeys.load(tmp_path / f"{name}.pub")
    assert (private.public, public.fingerprint) == (public, STUDIES["keys"][name])
    assert private.to_json().encode() == FILES[f"studies/{name}.key"]
    assert public.to_json().encode() == FILES[f"studies/{name}.pub"]


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("results/")])
def test_a_result_opens_whole(name, tmp_path):
    (path := tmp_path / "result.json").write_bytes(FILES[name])
    assert_result_opens_whole(path)
