"""Linked tables between parties with ledgers."""

import itertools

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from securefed import deploy
from securefed.multiplication import inner_products
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Prepare
from tests.linked.support import POOLED, Linked, joined, linked_model, linked_trial
from tests.support import EXACT

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def effect(sites, **options):
    return sf.fed_ece(sites, "drug", "bp", adjustment_set=["age", "ward"], **options)


def numbers(result):
    return result.coefficients[["estimate", "std_error"]].to_numpy()


@pytest.fixture
def _small_blocks(monkeypatch):
    monkeypatch.setattr(inner_products, "_RESIDUES_IN_A_BLOCK", 1)


@pytest.mark.parametrize("backend", ["shamir", "secagg", "ckks"])
def test_an_exact_study_gives_the_pooled_effect(tmp_path, backend):
    tables = linked_trial(600)
    study = Linked(tmp_path, tables, backend=backend, rules=EXACT)
    assert numbers(effect(study.connection())) == pytest.approx(numbers(effect([joined(tables)], **POOLED)), rel=1e-6)


def test_a_blurred_study_is_near_the_pooled_effect_and_repeats_itself(tmp_path):
    tables = linked_trial(3000)
    study = Linked(tmp_path, tables)
    found, pooled = effect(study.connection()), effect([joined(tables)], **POOLED)
    distances = (numbers(found) - numbers(pooled)) / numbers(pooled)[:, 1:]
    assert 1e-3 < np.abs(distances).max() < 0.5

    study.tables = {site: table.iloc[::-1, ::-1] for site, table in tables.items()}
    assert np.array_equal(numbers(effect(study.connection(), link="MRN")), numbers(found))
    with pytest.raises(sf.StudyError, match="'link'"):
        effect(study.connection(), link="age")


def test_a_blurred_study_finds_the_pooled_graph(tmp_path):
    tables = linked_model(rows=5000, density=0.4)
    found = sf.fed_ishc(Linked(tmp_path, tables).connection())
    assert set(found.to_networkx().edges) == set(sf.fed_ishc([joined(tables)], **POOLED).to_networkx().edges)


@pytest.mark.usefixtures("_small_blocks")
def test_an_analysis_goes_on_through_a_folder_with_every_party_restarted_at_every_step(tmp_path):
    tables = linked_trial(350)
    study, folder = Linked(tmp_path, tables, rules=EXACT), tmp_path / "exchange"
    folder.mkdir()
    for step in itertools.count():
        assert step < 60
        transport = deploy.FolderTransport(folder, study.study, timeout=0)
        try:
            found = effect(deploy.ResumableConnection(study.study, study.keys["hub"], transport, study.ledger("hub")))
            break
        except sf.WaitingError:
            for name in [*tables, "dealer"]:
                deploy.serve_folder(study.party(name), folder, timeout=0)
    assert numbers(found) == pytest.approx(numbers(effect([joined(tables)], **POOLED)), rel=1e-6)
    assert study.ledger("lab").read().budget.spent == found.disclosure.budget.spent == 5
    assert not list(study.ledger("hub").read().payloads)


@pytest.mark.usefixtures("_small_blocks")
def test_lost_answers_are_sent_again_unchanged(tmp_path):
    tables = linked_trial(350)
    study, first_answers = Linked(tmp_path, tables, rules=EXACT), {}

    def lose_once(name, answer):
        label = Header.of(answer).label
        is_new = label not in first_answers
        assert first_answers.setdefault(label, answer) == answer
        return None if is_new and name == "lab" else answer

    study.tamper = lose_once
    for _ in range(60):
        try:
            found = effect(study.connection())
            break
        except sf.WaitingError:
            continue
    assert numbers(found) == pytest.approx(numbers(effect([joined(tables)], **POOLED)), rel=1e-6)


def stop_in_round(study, number):
    """Interrupt an analysis in this round of its multiplication, and return that round's request to the lab."""
    seen = []

    def stop(requests):
        mailbox = Mailbox(study.study, study.keys["lab"])
        if Header.of(requests["lab"]).kind == Kind.PREPARE:
            request = mailbox.open(mailbox.accept(requests["lab"])[0], Prepare)
            if (request.question.statistic, request.round) == ("multiplication", number):
                seen.append(request)
                return []
        return Linked.exchange(study, requests)

    study.exchange = lambda requests: stop(requests) if "lab" in requests else Linked.exchange(study, requests)
    with pytest.raises(sf.WaitingError):
        effect(study.connection())
    del study.exchange
    return seen[0]


@pytest.mark.usefixtures("_small_blocks")
def test_a_table_that_changes_during_the_multiplication_stops_it(tmp_path):
    study = Linked(tmp_path, linked_trial(350))
    stop_in_round(study, 1)
    study.tables["registry"] = study.tables["registry"].assign(bp=lambda table: table["bp"] + (table.index == 3))
    with pytest.raises(sf.RefusalError, match="'registry' refused: its table has changed"):
        effect(study.connection())
    assert effect(study.connection()).rows == len(joined(study.tables))


@pytest.mark.usefixtures("_small_blocks")
def test_a_site_plays_no_round_twice_out_of_order_or_with_other_parcels(tmp_path):
    study = Linked(tmp_path, linked_trial(350))
    request = stop_in_round(study, 2)
    hub = Mailbox(study.study, study.keys["hub"])

    def send(changed):
        return study.party("lab").receive(hub.write("lab", changed.hash(), changed))

    first, *others = request.parcels
    altered = type(first)(first.sender, first.keys, first.sealed[:-1] + bytes([first.sealed[-1] ^ 1]))
    with pytest.raises(sf.MessageError, match="parcel that was altered"):
        send(Prepare(request.question, 2, [altered, *others]))
    for number in (0, 1, 3):
        with pytest.raises(sf.MessageError, match="replayed"):
            send(Prepare(request.question, number, request.parcels))
    assert effect(study.connection()).rows == len(joined(study.tables))


def test_a_bad_identifier_is_named_only_at_its_site(tmp_path):
    study = Linked(tmp_path, linked_trial(350))
    study.tables["lab"] = pd.concat([study.tables["lab"], study.tables["lab"][:1]], ignore_index=True)
    with pytest.raises(sf.RefusalError, match="'lab' refused: an identifier in its table is missing, repeated"):
        effect(study.connection())
    with pytest.raises(sf.InputError, match="'mrn' of row 0 is repeated"):
        deploy.check(study.study, study.keys["lab"], study.tables["lab"])


def test_a_site_that_declines_or_has_no_budget_sends_nothing(tmp_path):
    study, kinds = Linked(tmp_path, linked_trial(350), max_sums=5), []
    party = study.party
    study.party = lambda name: party(name, confirm=lambda description: name != "lab")
    study.tamper = lambda name, answer: kinds.append((name, Header.of(answer).kind)) or answer
    with pytest.raises(sf.RefusalError, match="declined"):
        effect(study.connection())
    assert [kind for name, kind in kinds if name == "lab"] == [Kind.REFUSAL]

    study.party = party
    effect(study.connection())
    kinds.clear()
    with pytest.raises(sf.RefusalError, match="max_sums"):
        effect(study.connection())
    assert [kind for name, kind in kinds if name == "lab"] == [Kind.REFUSAL]


def test_check_tells_every_party_whom_it_must_trust(tmp_path):
    study = Linked(tmp_path, linked_trial(350))
    loaded = sf.Study.from_json(study.study.to_json())
    assert (loaded.hash, loaded.link) == (study.study.hash, "mrn")
    for name in study.keys:
        text = " ".join(deploy.check(loaded, study.keys[name], study.tables.get(name)))
        for words in ("which of its patients", "any one site it would learn every row", "must follow the protocol"):
            assert words in text


def test_a_study_needs_a_dealer_and_a_coordinator_without_a_table(tmp_path):
    study = Linked(tmp_path, linked_trial(350))
    public = {name: keys.public for name, keys in study.keys.items()}
    sites, settings = [public["lab"], public["hospital"]], {"columns": {"lab": ["a"], "hospital": ["b"]}, "link": "id"}
    with pytest.raises(sf.StudyError, match="needs a key holder"):
        deploy.causal_study(sites, public["hub"], **settings)
    for coordinator, dealer in (("lab", "dealer"), ("hub", "lab")):
        with pytest.raises(sf.StudyError, match="two parties"):
            deploy.causal_study(sites, public[coordinator], public[dealer], **settings)
    with pytest.raises(sf.StudyError, match="'entropy' is not for linked"):
        deploy.causal_study(sites, public["hub"], public["dealer"], methods=["entropy"], **settings)
    with pytest.raises(sf.InputError, match="not possible with link="):
        sf.fed_describe(study.connection())
