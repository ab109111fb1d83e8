"""The audit of linked tables: honest analyses pass, and each deliberate leak trips the check that is meant for it."""

import base64
import hashlib
import hmac

import numpy as np
import pytest

import securefed as sf
from securefed.analysis.linked import matching
from securefed.analysis.linked.session import LinkedSession
from securefed.analysis.linked.site import LinkedTable
from securefed.audit import record
from securefed.multiplication import combinations, inner_products
from securefed.multiplication.masks import Masks
from securefed.protocol import preparation
from securefed.protocol.connection import Connection
from securefed.protocol.watching import Answered, notify, watching
from securefed.tables.questions import COMBINATIONS, MATCHING, MULTIPLICATION
from tests.linked.support import Linked, cut, joined, linked_model, linked_trial, with_identifiers
from tests.support import EXACT, quick

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

LINKED_CHECKS = ["identifiers", "parcels", "masks", "hidden-moments", "dealer-with-site"]
DRAW = Masks.draw


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(inner_products, "_RESIDUES_IN_A_BLOCK", 1)  # 128 rows


def tables(sites=3, rows=200):
    return linked_model(size=4, sites=sites, rows=rows)


def discovery(given=None, **options):
    sf.fed_ishc(given or tables(), link="mrn", **options)


def effect(given=None, **options):
    sf.fed_ece(given or tables(), "x0", "x1", adjustment_set=["x2", "x3"], link="mrn", **options)


def audited(*analyses):
    with record() as recording:
        for analysis in analyses:
            analysis()
    return recording.audit()


def assert_trips(check, words, *analyses):
    report = audited(*analyses or [effect])
    assert {finding.check for finding in report.findings if finding.status == "failed"} == {check}
    assert words in report[check].detail


def assert_all_ran(report):
    report.assert_passed()
    assert {report[check].status for check in ["sums-only", *LINKED_CHECKS]} == {"passed"}


# Honest analyses


@pytest.mark.parametrize("blur", [False, True])
@pytest.mark.parametrize("sites", [2, 3])
@pytest.mark.parametrize("analysis", [discovery, effect])
def test_an_honest_analysis_passes(analysis, sites, blur):
    report = audited(lambda: analysis(tables(sites), blur=blur))
    assert_all_ran(report)
    assert report["dealer-with-site"].detail.startswith("expected exposure")
    assert report["contributors"].status == "not applicable"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("backend", ["secagg", "masking", "ckks"])
def test_sites_without_a_column_in_the_question_raise_no_alarm(backend):
    assert_all_ran(
        audited(lambda: sf.fed_ece(linked_trial(300), "drug", "age", quick(backend), adjustment_set=[], link="mrn"))
    )


@pytest.mark.slow
def test_categories_missing_values_and_pairwise_moments_raise_no_alarm():
    trial = linked_trial(400)
    trial["registry"].loc[::9, "bp"] = np.nan
    assert_all_ran(
        audited(
            lambda: sf.fed_ece(trial, "drug", "bp", adjustment_set=["age", "ward"], link="mrn", blur=True),
            lambda: discovery(tables(sites=4, rows=900), max_traffic=1, blur=True),
        )
    )


def test_a_last_block_of_one_row_raises_no_alarm():
    everyone = with_identifiers(joined(tables())[:129])
    given = cut(everyone, {"first": ["x0"], "last": ["x1"]}, share=1)
    assert_all_ran(audited(lambda: sf.fed_ece(given, "x0", "x1", adjustment_set=[], link="mrn")))


def test_the_dealer_may_know_the_entries_of_a_share_that_it_has_dealt():
    """The last site adds nothing of its own to the moments of the first site's columns."""
    everyone = with_identifiers(joined(linked_model(size=9, rows=300)))
    *many, last, _ = everyone.columns
    given = cut(everyone, {"first": many, "last": [last]})
    assert_all_ran(audited(lambda: sf.fed_ece(given, "x0", last, adjustment_set=many[1:], link="mrn")))


def test_the_fixture_audits_linked_and_stacked_sums_together(leakage_audit):
    with leakage_audit() as recording:
        effect()
        effect()
        effect(tables(rows=220))
        sf.secure_sum({"north": [12, 30], "south": [7, 41], "east": [20, 8]})
    assert recording.audit()["contributors"].status == "passed"


@pytest.mark.slow
def test_a_deployed_study_is_audited(tmp_path):
    study = Linked(tmp_path, tables(), rules=EXACT)
    assert_all_ran(audited(lambda: effect(study.connection()), lambda: discovery(study.connection())))


def test_an_analysis_that_stops_after_the_matching_is_audited_that_far():
    with record() as recording, pytest.raises(sf.InputError):
        effect(min_rows=1000)
    report = recording.audit()
    assert [report[check].status for check in LINKED_CHECKS] == ["passed"] * 2 + ["not applicable"] * 3


@pytest.mark.parametrize("unseen", ["the dealer", "the first round"])
def test_an_analysis_that_was_only_partly_seen_does_not_pass(unseen):
    events = []
    with watching(events.append):
        effect()
    if unseen == "the dealer":
        events = [event for event in events if not (isinstance(event, Answered) and event.keys.name == "key holder")]
    else:
        events = events[4:]
    with record() as recording:
        for event in events:
            notify(event)
    report = recording.audit()
    assert {report[check].status for check in ["recorded", *LINKED_CHECKS]} == {"not examined"}


# Identifiers


def tags_from(digest):
    return lambda key, link_keys: np.array([digest(link_key.encode()) for link_key in link_keys], matching.TAG)


@pytest.mark.parametrize(
    ("digest", "words"),
    [
        (lambda identifier: hashlib.sha256(identifier).digest(), "unkeyed hashes (sha256)"),
        (lambda identifier: hashlib.md5(identifier).hexdigest(), "unkeyed hashes (md5)"),
        (lambda identifier: hmac.digest(bytes(32), identifier, "sha256"), "unkeyed hashes (HMAC)"),
        (lambda identifier: identifier, "can read identifiers"),
    ],
)
def test_unkeyed_tags_trip(monkeypatch, digest, words):
    monkeypatch.setattr(matching, "tags_of", tags_from(digest))
    assert_trips("identifiers", words)


def test_short_identifiers_as_tags_trip(monkeypatch):
    numbered = {site: table.assign(mrn=table.mrn.str[1:].astype(int) + 1) for site, table in tables().items()}
    assert_all_ran(audited(lambda: effect(numbered)))
    monkeypatch.setattr(matching, "tags_of", tags_from(lambda identifier: identifier))
    assert_trips("identifiers", "the identifiers themselves", lambda: effect(numbered))


def test_a_key_that_outlives_the_tables_trips(monkeypatch):
    monkeypatch.setattr(matching, "tags_of", tags_from(lambda identifier: hmac.digest(b"key", identifier, "sha256")))
    assert_trips("identifiers", "recur after the tables changed", effect, lambda: effect(tables(rows=220)))


# Parcels


@pytest.mark.parametrize(
    ("statistic", "number", "reader", "words"),
    [
        (MULTIPLICATION, 1, "coordinator", "the coordinator can open"),
        (MULTIPLICATION, 1, "key holder", "the dealer can open"),
        (MATCHING, 0, "key holder", "the dealer can open"),
        (MATCHING, 1, "site0", "can open the tags"),
        (COMBINATIONS, 0, "site0", "which is for one site"),
    ],
)
def test_a_parcel_with_a_reader_too_many_trips(monkeypatch, statistic, number, reader, words):
    seal = preparation.seal_parcels

    def seal_for_one_more(mailbox, played):
        if (played.question.statistic, played.number) != (statistic, number) or mailbox.name == reader:
            return seal(mailbox, played)
        played.sent[:1] = [((*recipients, reader), contents) for recipients, contents in played.sent[:1]]
        parcels = seal(mailbox, played)
        for parcel in parcels[:1]:  # under another name, so that the parcel is not even delivered to that reader
            parcel.keys["spare"] = parcel.keys.pop(reader)
        return parcels

    monkeypatch.setattr(preparation, "seal_parcels", seal_for_one_more)
    assert_trips("parcels", words)


# Masks


def ignoring_the_block(masks, purpose, block, *shape):
    return DRAW(masks, purpose, 0, *shape)


def ignoring_the_purpose(masks, purpose, block, *shape):
    return DRAW(masks, "all", block, *shape)


def ignoring_the_seed(masks, purpose, block, *shape):
    return DRAW(Masks(masks.ring, bytes(32)), purpose, block, *shape)


def only_for(faulty_purpose, spoil):
    def draw(masks, purpose, block, *shape):
        drawn = DRAW(masks, purpose, block, *shape)
        return np.ascontiguousarray(spoil(drawn)) if purpose == faulty_purpose else drawn

    return draw


def two_rows_alike(drawn):
    drawn[:, :, 7] = drawn[:, :, 3]
    return drawn


def two_vectors_alike(drawn):
    drawn[:, -1] = drawn[:, 0]
    return drawn


FAULTY_DRAWS = {
    "no block": (ignoring_the_block, "the columns of 'site0' in block 0 and on the columns of 'site0' in block 1"),
    "no purpose": (ignoring_the_purpose, "the columns of 'site0' in block 0 and on the halves of 'site0' in block 0"),
    "no seed": (ignoring_the_seed, "and on the columns of 'site1' in block 0"),
    "two rows alike": (only_for("columns", two_rows_alike), "twice within the columns"),
    "two columns alike": (only_for("columns", two_vectors_alike), "twice within the columns"),
    "two halves alike": (only_for("halves", two_vectors_alike), "twice within the halves"),
    "zero on columns": (only_for("columns", np.zeros_like), "the other sites can read the columns"),
    "zero on halves": (only_for("halves", np.zeros_like), "the halves of 'site0' in block 0 are zero"),
    "zero offsets": (only_for("offsets", np.zeros_like), "the corrections for 'site1' in block 0 are zero"),
    "zero on moments": (only_for("vector", np.zeros_like), "the moments in question 1 for combinations are zero"),
    "23 bits": (only_for("columns", lambda drawn: drawn >> 1), "not uniform"),
}


@pytest.mark.parametrize("fault", FAULTY_DRAWS)
def test_faulty_masks_trip(monkeypatch, fault):
    draw, words = FAULTY_DRAWS[fault]
    monkeypatch.setattr(Masks, "draw", draw)
    report = audited(effect)
    assert report["masks"].status == "failed"
    assert words in report["masks"].detail


def test_a_mask_that_the_parties_leave_out_trips(monkeypatch):
    """The audit's own draws are sound here, so it must find the mask from the true values."""
    half_masks = inner_products._half_masks
    monkeypatch.setattr(inner_products, "_half_masks", lambda *arguments: 0 * half_masks(*arguments))
    assert_trips("masks", "are zero", lambda: discovery(blur=True))


@pytest.mark.parametrize(
    ("spoil", "words"), [(np.zeros_like, "can read the rows' weights"), (two_vectors_alike, "twice within the weights")]
)
def test_faulty_masks_on_the_weights_trip(monkeypatch, spoil, words):
    monkeypatch.setattr(Masks, "draw", only_for("weighted", spoil))
    assert words in audited(lambda: discovery(blur=True))["masks"].detail


def test_a_seed_that_serves_two_analyses_trips(monkeypatch):
    open_round = preparation.open_round

    def with_fixed_seeds(mailbox, request, workspace):
        opened = open_round(mailbox, request, workspace)
        opened.seed_with = lambda other: hashlib.sha256(str(sorted([mailbox.name, other])).encode()).digest()
        return opened

    monkeypatch.setattr(preparation, "open_round", with_fixed_seeds)
    assert_trips("masks", "of analysis 1 and on the columns of 'site0' in block 0 of analysis 2", discovery, discovery)


def test_the_audit_does_not_pass_if_it_cannot_recover_the_rows(monkeypatch):
    def other_masks(plan, site, masks, block):
        return masks.draw("another purpose", block, plan.widths[site], plan.rows_in(block))

    monkeypatch.setattr(inner_products, "_column_masks", other_masks)
    report = audited(discovery)
    assert {report[check].status for check in ("masks", "dealer-with-site")} == {"not examined"}


# Moments


def leak_with_combinations(monkeypatch, add_leak):
    """Let `add_leak(session, params, to_parties)` change each question for combinations."""
    combine, plain_sum = LinkedSession.combine, Connection.sum

    def leaky_combine(session, *arguments, **options):
        def leaky_sum(connection, like, statistic, params, weighted, to_parties):
            add_leak(session, params, to_parties)
            return plain_sum(connection, like, statistic, params, weighted, to_parties=to_parties)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Connection, "sum", leaky_sum)
            return combine(session, *arguments, **options)

    monkeypatch.setattr(LinkedSession, "combine", leaky_combine)


@pytest.mark.parametrize(
    "written",
    [
        lambda scatter: np.corrcoef(scatter).round(2).tolist(),
        lambda scatter: (scatter * 1e6).astype(int).tolist(),
        lambda scatter: base64.b64encode(scatter.astype("<f4").tobytes()).decode(),
    ],
)
def test_a_covariance_in_a_later_question_trips(monkeypatch, written):
    leak_with_combinations(monkeypatch, lambda session, params, _: params.update(hint=written(session.moments.scatter)))
    assert_trips("hidden-moments", "in the parameter 'hint'")


@pytest.mark.parametrize(("name", "write"), [("covariance", np.ndarray.tolist), ("digest", np.ndarray.tobytes)])
def test_the_coordinators_own_floats_are_recognised(monkeypatch, name, write):
    leak_with_combinations(
        monkeypatch, lambda session, params, _: params.update({name: write(session.moments.scatter[0])})
    )
    assert_trips("hidden-moments", "moments as floats")


def test_a_covariance_for_the_dealer_trips(monkeypatch):
    def add_leak(session, params, to_parties):
        to_parties["key holder"] += session.moments.scatter.astype("<f4").tobytes()

    deal = combinations.deal
    leak_with_combinations(monkeypatch, add_leak)
    monkeypatch.setattr(combinations, "deal", lambda *given: deal(*given[:3], given[3][:32], given[4]))
    assert_trips("hidden-moments", "'key holder' can read 96 unexplained bytes")


def test_unmasked_coefficients_trip(monkeypatch):
    monkeypatch.setattr(Masks, "draw", only_for("weights", np.zeros_like))
    assert "'site0' can read unmasked coefficients" in audited(effect)["hidden-moments"].detail


@pytest.mark.parametrize("sites", [2, 3])
def test_a_share_in_a_parcel_trips(monkeypatch, sites):
    multiply = LinkedTable._multiply

    def multiply_and_tell(table, this_round, workspace):
        if workspace.is_multiplied:  # the parcel has caused one more round
            return True
        is_done = multiply(table, this_round, workspace)
        if is_done and table._site == "site1":
            this_round.send(["site0"], workspace.progress.total)
        return is_done

    monkeypatch.setattr(LinkedTable, "_multiply", multiply_and_tell)
    assert_trips("hidden-moments", "'site0' can read the share of 'site1'", lambda: discovery(tables(sites)))


@pytest.mark.slow
def test_a_dealer_that_decrypts_the_totals_trips(monkeypatch):
    monkeypatch.setattr(sf.Study, "_check_linking", lambda study: None)
    assert_trips("hidden-moments", "'key holder' can read the total", lambda: discovery(backend=quick("paillier")))
