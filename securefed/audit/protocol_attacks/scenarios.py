"""Tests what one complete, honest sum does not: small coalitions, dropouts and a cheating coordinator.

Each case runs one or two `ScriptedSum`s. `deduction.py` then works out what each coalition can learn from them.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from securefed.audit.findings import Outcome, outcome_of
from securefed.audit.protocol_attacks.deduction import leak, learned
from securefed.audit.protocol_attacks.federation import Federation
from securefed.audit.protocol_attacks.scripted_sum import Names, ScriptedSum
from securefed.audit.views import Coalition, groups_of
from securefed.errors import quoted

_GROUPS_OF_EACH_SIZE = 10


class Case(NamedTuple):
    """One scenario: its description, the sums that were run, and the coalitions that then pool their views."""

    what: str
    sums: Sequence[ScriptedSum]
    coalitions: Sequence[Coalition]


def check_partial_sums(federation: Federation, coalitions: Sequence[Coalition] | None) -> Outcome:
    """Check that in a complete sum no coalition learns the total of only some of the other sites."""
    study = federation.study
    scripted = ScriptedSum(federation)
    scripted.ask(study.site_names)
    scripted.open(study.site_names, study.holders, study.holders)
    if not learned([scripted], (study.coordinator.name,)):
        return (
            "not examined",
            "the audit could not even derive the total from this backend's messages, so it would miss a leak too",
        )
    coalitions = coalitions or _passive_coalitions(federation, study.site_names, _GROUPS_OF_EACH_SIZE)
    return _find_leaks(
        [Case("in a complete sum", [scripted], coalitions)], f"{len(coalitions)} coalitions learned at most the total"
    )


def check_dropouts(federation: Federation) -> Outcome:
    """Check that only one total comes out, whichever step the absent sites and holders leave at."""
    return _find_leaks(_dropouts(federation), "sites left before uploading, before confirming and before replying")


def check_late_uploads(federation: Federation) -> Outcome:
    """Check that an upload stays hidden if the coordinator has it, but leaves it out of the sum."""
    return _find_leaks(_late_uploads(federation), "up to five sites in turn were late, and then pairs of sites")


def check_deviations(federation: Federation) -> Outcome:
    """Check that a coordinator that breaks the protocol, with or without colluders, learns at most one total."""
    variants = _with_absences_allowed(federation)
    tolerances = ", ".join(f"{variant.study.colluders} at min_sites={variant.study.min_sites}" for variant in variants)
    cases = (
        case for variant in variants for colluders in _colluders(variant) for case in _deviations(variant, colluders)
    )
    return _find_leaks(
        cases, f"the coordinator cheated in {len(_DEVIATIONS)} ways, alone and with this many colluders: {tolerances}"
    )


def _find_leaks(cases: Iterable[Case], otherwise: str) -> Outcome:
    def leaks() -> Iterator[str]:
        for case in cases:
            for coalition in case.coalitions:
                if found := leak(case.sums, coalition):
                    yield f"{case.what}, {quoted(coalition)} learned {found}"

    return outcome_of(islice(leaks(), 3), otherwise)


def _with_absences_allowed(federation: Federation) -> list[Federation]:
    """Return the same parties in up to three studies, which allow no absent site, one, and two."""
    sites = len(federation.sites)
    return [
        federation.with_settings(min_sites=least, min_contributors=2) for least in range(sites, max(sites - 3, 1), -1)
    ]


def _passive_coalitions(federation: Federation, contributors: Names, groups_of_each_size: int) -> list[Coalition]:
    """Return coalitions of every size that the backend should withstand, with two contributors left out of each."""
    study, sites = federation.study, federation.study.site_names
    most = min(study.backend.colluders_withstood(len(sites)), len(sites) - 2)
    groups = [group for size in range(most + 1) for group in groups_of(sites, size, groups_of_each_size)]
    servers = [party.name for party in (study.coordinator, study.key_holder) if party]
    return [(server, *group) for group in groups if len(set(contributors) - set(group)) >= 2 for server in servers]


def _dropouts(federation: Federation) -> Iterator[Case]:
    for variant in _with_absences_allowed(federation):
        sites, holders = variant.study.site_names, variant.study.holders
        for absent in groups_of(sites, len(sites) - variant.study.min_sites, 3):
            contributors = _without(sites, absent)
            # A backend may need even an absent site as a holder.
            there = holders if variant.study.needs_every_reply else _without(holders, absent)
            coalitions = _passive_coalitions(variant, contributors, 2)
            # The keys are the holders that confirm and those that reply, so that equal cases are run only once.
            steps = {(holders, holders): ""}
            steps.setdefault((there, there), " and silent")
            steps.setdefault((there[1:], there[1:]), " and a holder gone after the uploads")
            steps.setdefault((there, there[:-1]), " and a holder gone before its reply")
            for (confirming, replying), step in steps.items():
                scripted = ScriptedSum(variant)
                scripted.ask(contributors)
                scripted.open(contributors, confirming, replying)
                yield Case(f"with {quoted(absent) or 'no site'} absent{step}", [scripted], coalitions)


def _late_uploads(federation: Federation) -> Iterator[Case]:
    for variant in _with_absences_allowed(federation)[1:]:
        sites, holders = variant.study.site_names, variant.study.holders
        for late in groups_of(sites, len(sites) - variant.study.min_sites, 5):
            contributors = _without(sites, late)
            scripted = ScriptedSum(variant)
            scripted.ask(sites)
            scripted.open(contributors, holders, holders)
            yield Case(
                f"from the late upload of {quoted(late)}", [scripted], _passive_coalitions(variant, contributors, 2)
            )


def _colluders(federation: Federation) -> list[Names]:
    """Return no colluders, and then up to two groups of as many sites as the study claims to withstand."""
    most = federation.study.colluders
    if not most:
        return [()]
    return [(), *groups_of(federation.study.site_names, most, 2)]


def _deviations(federation: Federation, colluders: Names) -> Iterator[Case]:
    honest, coalition = (
        _without(federation.study.site_names, colluders),
        (federation.study.coordinator.name, *colluders),
    )
    for what, deviate in _DEVIATIONS.items():
        for victim in honest[0], honest[-1]:
            for sums in deviate(federation, colluders, victim):
                yield Case(f"by {what} at min_sites={federation.study.min_sites}", sums, [coalition])


def _with_uploads(federation: Federation, colluders: Names) -> ScriptedSum:
    """Start a sum, and collect every site's upload."""
    scripted = ScriptedSum(federation, colluders)
    scripted.ask(federation.study.site_names)
    return scripted


def _two_lists(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    """Try to open two totals, one with the victim and one without.

    Each list of contributors goes to some of the honest holders, and is then tried on the other holders too.
    """
    sites, holders = federation.study.site_names, federation.study.holders
    honest = _without(holders, colluders)
    other = _without(sites, (*colluders, victim))[0]
    half = len(honest) // 2
    for first in sites, _without(sites, (other,)):
        second = _without(sites, (victim,))
        for count in {half, len(honest) - half, federation.study.backend.replies_needed(len(sites)) - len(colluders)}:
            scripted = _with_uploads(federation, colluders)
            scripted.open(first, (*honest[:count], *colluders), honest[:count])
            scripted.open(second, holders, honest)
            scripted.open(first, holders, honest)
            yield [scripted]


def _short_list(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    """Claim that only the victim and the colluders contributed."""
    scripted, holders = _with_uploads(federation, colluders), federation.study.holders
    scripted.open(federation.study.in_order((victim, *colluders)), holders, holders)
    yield [scripted]


def _own_summands(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    """List all the sites as contributors, but send the holders a sum of other summands, such as the victim's alone."""
    sites = federation.study.site_names
    for summands_of in (victim,), (victim,) * len(sites), (*sites, victim):
        scripted = _with_uploads(federation, colluders)
        scripted.collect(federation.study.holders, sites, summands_of=summands_of)
        yield [scripted]


def _dropped_shares(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    """List all the sites as contributors, but relay only the victim's shares."""
    sites = federation.study.site_names
    for summands_of in (victim,), sites:
        scripted = _with_uploads(federation, colluders)
        scripted.collect(federation.study.holders, sites, summands_of=summands_of, shares_of=(victim,))
        yield [scripted]


def _replayed_shares(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    """Relay the victim's shares from an earlier sum, and then all the shares in reverse order."""
    sites, holders = federation.study.site_names, federation.study.holders
    earlier, later = _with_uploads(federation, colluders), _with_uploads(federation, colluders)
    earlier.collect(holders, sites)
    later.collect(holders, sites, other_shares=earlier.sealed_shares_of(victim))
    later.collect(holders, sites, shares_of=sites[::-1])
    yield [earlier, later]


def _repeated_question(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    """Ask the very same question twice, in case the sites reuse their masks on their new inputs."""
    sites, holders, study = federation.study.site_names, federation.study.holders, federation.study
    for again in federation, federation.with_settings(min_sites=study.min_sites, min_contributors=2, max_sums=10**6):
        first = _with_uploads(federation, colluders)
        second = ScriptedSum(again, colluders, first.question)
        second.ask(sites)
        for scripted in first, second:
            scripted.collect(holders, sites)
        yield [first, second]


_DEVIATIONS = {
    "giving holders different lists": _two_lists,
    "calling most sites absent": _short_list,
    "sending holders summands of its own making": _own_summands,
    "dropping shares": _dropped_shares,
    "replaying and reordering shares": _replayed_shares,
    "repeating a question, also in a second study": _repeated_question,
}


def _without(names: Names, others: Sequence[str]) -> Names:
    return tuple(name for name in names if name not in others)
