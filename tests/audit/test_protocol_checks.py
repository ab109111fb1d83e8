from itertools import combinations, product
from math import comb

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.audit import audit_backend, protocol_checks
from securefed.audit.protocol_attacks import games
from securefed.audit.protocol_attacks.relations import Span
from securefed.audit.protocol_checks import _CHECKS, _BackendAudit
from tests.audit import deviation_leaks, unseen, unseen_deviations
from tests.audit import leaky_backends as leaky
from tests.support import quick


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masking", "secagg", "shamir", "paillier", "ckks"])
def test_the_secure_backends_pass(name):
    report = audit_backend(quick(name))
    report.assert_passed()
    skipped = [finding.check for finding in report.findings if finding.status != "passed"]
    assert skipped == (["enumeration"] if name in ("secagg", "paillier", "ckks") else [])


def run_check(name, backend, coalition=None):
    """One check takes seconds, and a whole audit ten times as long."""
    (check,) = (run for check, _, run in _CHECKS if check == name)
    assert sf.secure_sum([[1, 2], [3, 4], [5, -7.5]], backend, [1, 2, 3]).value.tolist() == [22, -12.5]
    return check(_BackendAudit(sf.load_backend(backend), 5, coalition and [coalition]))[0]


CAUGHT_BY = {
    "planted": [leaky.Chatty, leaky.LastBlockUnmasked, leaky.OnePositionUnmasked],
    "enumeration": [leaky.DegreeTooLow],
    "distinguisher": [
        leaky.ShortMasks,
        leaky.UnmaskedLimbs,
        leaky.WeightInClear,
        leaky.ZerosUnmasked,
        leaky.MasksDifferByALittle,
        leaky.EvenMasks,
        leaky.MasksNeverNegative,
        leaky.MasksFromFloats,
        leaky.BiasedLowBit,
        leaky.NarrowSumsGetByteMasks,
        leaky.ChecksumInTheNote,
        leaky.SizeInTheNote,
        unseen.ChecksummedShamir,
        unseen.FloatMasks,
    ],
    "relations": [
        leaky.SitesShareAMask,
        leaky.TwoMiddleSitesShareAMask,
        leaky.WeightReusesTheMask,
        leaky.MaskCountsUp,
        leaky.CongruentialMasks,
        leaky.MasksAddToZero,
        leaky.MasksTotalInTheNote,
        leaky.OneFieldMaskForAllEntries,
        leaky.OneSeedForTwoHolders,
        leaky.MasksOnlyWithNeighbours,
        unseen.RingMasking,
        unseen.OneSeedShamir,
    ],
    "entropy": [
        leaky.MaskRepeatsEachBlock,
        leaky.SometimesUnmasked,
        leaky.PaddedSeed,
        leaky.HashedShortSeed,
        leaky.SeedFromTheClock,
        leaky.ShortOwnSeed,
        unseen.BlockwiseMasking,
        unseen.OneRandomiserPaillier,
    ],
    "coalition": [leaky.DegreeTooLow, leaky.SeedInTheNote, leaky.KeyHolderGetsEachCiphertext, leaky.CommitteeOverrated],
    "partial-sums": [deviation_leaks.MasksWithinGroups, unseen_deviations.RegionalPads],
    "dropouts": [
        deviation_leaks.OpensEverySeedAfterADropout,
        deviation_leaks.ItemisesAfterADropout,
        unseen_deviations.TwoNeighbours,
    ],
    "late-upload": [deviation_leaks.NoOwnMask, unseen_deviations.EscrowedPairs],
    "deviation": [
        deviation_leaks.UnpaddedCKKS,
        deviation_leaks.OnlyOneSitePads,
        deviation_leaks.NoConfirmations,
        deviation_leaks.OverstatesItsColluders,
        deviation_leaks.SeedsFromTheNames,
        unseen_deviations.PadsOnlyForDropouts,
        unseen_deviations.MajorityIsEnough,
        unseen_deviations.ForgivingMasking,
    ],
    "freshness": [leaky.FixedSeed, leaky.GlobalGenerator, leaky.MaskFromTheInput, unseen.RepeatableUploads],
    "release": [leaky.UncarriedLimbs, leaky.Unrounded],
    "keys": [leaky.ContextWithSecret],
    "sizes": [leaky.VariableLength],
}


@pytest.mark.slow
@pytest.mark.parametrize(("check", "kind"), [(check, kind) for check, kinds in CAUGHT_BY.items() for kind in kinds])
def test_each_leaky_backend_trips_its_check(check, kind):
    assert run_check(check, kind()) == "failed"


@pytest.mark.slow
def test_too_many_holders_of_packed_shares_learn_an_input():
    coalitions = [[f"site {k}" for k in range(1, size + 1)] for size in (4, 5)]
    assert _BackendAudit(sf.load_backend("shamir", packing=2), 7, coalitions).recovery()[0] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("kind", [leaky.SaltedHashInTheNote, leaky.SeedFromACounter])
@pytest.mark.xfail(strict=True, reason="docs/reference/audit-checks.md lists the kinds that the audit cannot see")
def test_leaks_that_look_random(kind):
    assert not audit_backend(kind()).passed


@pytest.mark.slow
@pytest.mark.parametrize("kind", [leaky.Split, *unseen.SOUND_BACKENDS, *unseen_deviations.SOUND_BACKENDS])
def test_other_sound_backends_pass(kind):
    assert {finding.status for finding in audit_backend(kind()).findings} == {"passed", "not applicable"}


@pytest.mark.parametrize(
    ("backend", "coalition"),
    [
        ("shamir", ["site 1", "site 3", "site 5"]),
        ("ckks", ["coordinator", "key holder"]),
        (quick("paillier"), ["coordinator", "key holder"]),
    ],
    ids=str,
)
def test_too_large_a_coalition_recovers_an_input(backend, coalition):
    assert run_check("coalition", backend, coalition) == "failed"


@given(
    st.sampled_from([2, 8, 9, 7]), st.lists(st.lists(st.integers(0, 8), min_size=3, max_size=3), min_size=1, max_size=3)
)
@settings(max_examples=25)
def test_a_span_holds_exactly_the_combinations_of_its_rows(modulus, rows):
    rows = np.array(rows) % modulus
    combinations = {tuple(multiples @ rows % modulus) for multiples in product(range(modulus), repeat=len(rows))}
    span = Span(rows.tolist(), modulus)
    assert {row for row in product(range(modulus), repeat=3) if row in span} == combinations


@pytest.mark.parametrize(("rare_events", "is_alarm"), [(0, True), (3, True), (4, False)])
def test_a_few_rare_events_on_the_usual_input_do_not_hide_a_leak(rare_events, is_alarm):
    assert games.separates(float, lambda run: run < rare_events, lambda run: True) == is_alarm


def test_the_stated_share_of_all_orders_is_a_false_alarm(monkeypatch):
    monkeypatch.setattr(games, "ROUNDS", 7)
    alarms = 0
    for usual in combinations(range(14), 7):
        other = [score for score in range(14) if score not in usual]
        alarms += games.separates(float, usual.__getitem__, other.__getitem__)
    assert alarms == comb(7 + games.EXCEPTIONS, games.EXCEPTIONS)


def test_a_report_with_a_check_that_could_not_run_does_not_pass(monkeypatch):
    def stops(audit):
        raise sf.ProtocolError("too wide")

    monkeypatch.setattr(protocol_checks, "_CHECKS", [("sizes", "", _BackendAudit.sizes), ("stops", "", stops)])
    report = audit_backend("masking")
    assert ([finding.status for finding in report.findings], report.passed) == (["passed", "not examined"], False)
    with pytest.raises(AssertionError, match="too wide"):
        report.assert_passed()


def test_a_coalition_must_be_made_of_parties():
    with pytest.raises(sf.InputError, match="list of names from 'coordinator', 'site 1'"):
        audit_backend("shamir", coalitions=[["key holder"]])
