"""Plays what one complete, honest sum does not show: small coalitions, dropouts, and a coordinator that cheats."""

from collections.abc import Iterator, Sequence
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
    """Something that happened, and who then pools their views."""

    what: str
    plays: Sequence[ScriptedSum]
    coalitions: Sequence[Coalition]


def check_partial_sums(federation: Federation, coalitions: Sequence[Coalition] | None) -> Outcome:
    play, study = ScriptedSum(federation), federation.study
    play.ask(study.site_names)
    play.open(study.site_names, study.holders, study.holders)
    if not learned([play], (study.coordinator.name,)):
        return "not examined", "the coordinator's own total was not found, so nothing else would have been"
    coalitions = coalitions or _curious(federation, study.site_names, _GROUPS_OF_EACH_SIZE)
    return _judge([Case("in a complete sum", [play], coalitions)], f"none of {len(coalitions)} coalitions did")


def check_dropouts(federation: Federation) -> Outcome:
    return _judge(_dropouts(federation), "sites left before uploading, before confirming and before replying")


def check_late_uploads(federation: Federation) -> Outcome:
    return _judge(_late_uploads(federation), "up to five sites in turn were late, and then pairs of sites")


def check_deviations(federation: Federation) -> Outcome:
    stages = _stages(federation)
    tolerances = ", ".join(f"{one.study.colluders} at min_sites={one.study.min_sites}" for one in stages)
    cases = (case for one in stages for colluders in _colluders(one) for case in _deviations(one, colluders))
    return _judge(cases, f"it cheated in {len(_DEVIATIONS)} ways, alone and with colluders: {tolerances}")


def _judge(cases: Iterator[Case] | Sequence[Case], otherwise: str) -> Outcome:
    leaks = (
        f"{case.what}, {quoted(coalition)} learned {found}"
        for case in cases
        for coalition in case.coalitions
        if (found := leak(case.plays, coalition))
    )
    return outcome_of(islice(leaks, 3), otherwise)


def _stages(federation: Federation) -> list[Federation]:
    """Return the same parties in studies that let no site be absent, one, and two."""
    sites = len(federation.sites)
    return [
        federation.with_settings(min_sites=least, min_contributors=2) for least in range(sites, max(sites - 3, 1), -1)
    ]


def _curious(federation: Federation, contributors: Names, groups_of_each_size: int) -> list[Coalition]:
    """Return coalitions of every size that the backend should withstand, with two contributors left out of each."""
    study, sites = federation.study, federation.study.site_names
    most = min(study.backend.colluders_withstood(len(sites)), len(sites) - 2)
    groups = [group for size in range(most + 1) for group in groups_of(sites, size, groups_of_each_size)]
    servers = [party.name for party in (study.coordinator, study.key_holder) if party]
    return [(server, *group) for group in groups if len(set(contributors) - set(group)) >= 2 for server in servers]


def _dropouts(federation: Federation) -> Iterator[Case]:
    for one in _stages(federation):
        sites, holders = one.study.site_names, one.study.holders
        for absent in groups_of(sites, len(sites) - one.study.min_sites, 3):
            contributors = _without(sites, absent)
            # A backend may need even an absent site as a holder.
            there = holders if one.study.needs_every_reply else _without(holders, absent)
            coalitions = _curious(one, contributors, 2)
            # By the holders that confirm and those that reply, so that steps which come to the same are played once.
            steps = {(holders, holders): ""}
            steps.setdefault((there, there), " and silent")
            steps.setdefault((there[1:], there[1:]), " and a holder gone after the uploads")
            steps.setdefault((there, there[:-1]), " and a holder gone before its reply")
            for (confirming, replying), step in steps.items():
                play = ScriptedSum(one)
                play.ask(contributors)
                play.open(contributors, confirming, replying)
                yield Case(f"with {quoted(absent) or 'no site'} absent{step}", [play], coalitions)


def _late_uploads(federation: Federation) -> Iterator[Case]:
    for one in _stages(federation)[1:]:
        sites, holders = one.study.site_names, one.study.holders
        for late in groups_of(sites, len(sites) - one.study.min_sites, 5):
            play, contributors = ScriptedSum(one), _without(sites, late)
            play.ask(sites)
            play.open(contributors, holders, holders)
            yield Case(f"from the late upload of {quoted(late)}", [play], _curious(one, contributors, 2))


def _colluders(federation: Federation) -> list[Names]:
    most = federation.study.colluders
    return [(), *(groups_of(federation.study.site_names, most, 2) if most else ())]


def _deviations(federation: Federation, colluders: Names) -> Iterator[Case]:
    honest, coalition = (
        _without(federation.study.site_names, colluders),
        (federation.study.coordinator.name, *colluders),
    )
    for what, deviate in _DEVIATIONS.items():
        for victim in honest[0], honest[-1]:
            for plays in deviate(federation, colluders, victim):
                yield Case(f"by {what} at min_sites={federation.study.min_sites}", plays, [coalition])


def _asked(federation: Federation, colluders: Names) -> ScriptedSum:
    play = ScriptedSum(federation, colluders)
    play.ask(federation.study.site_names)
    return play


def _two_lists(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    """Give each list to some of the honest holders, and then try it on the rest too."""
    sites, holders = federation.study.site_names, federation.study.holders
    honest, other = _without(holders, colluders), _without(sites, (*colluders, victim))[0]
    half = len(honest) // 2
    for first in sites, _without(sites, (other,)):
        second = _without(sites, (victim,))
        for count in {half, len(honest) - half, federation.study.backend.replies_needed(len(sites)) - len(colluders)}:
            play = _asked(federation, colluders)
            play.open(first, (*honest[:count], *colluders), honest[:count])
            play.open(second, holders, honest)
            play.open(first, holders, honest)
            yield [play]


def _short_list(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    play, holders = _asked(federation, colluders), federation.study.holders
    play.open(federation.study.in_order((victim, *colluders)), holders, holders)
    yield [play]


def _own_summands(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    sites = federation.study.site_names
    for summands_of in (victim,), (victim,) * len(sites), (*sites, victim):
        play = _asked(federation, colluders)
        play.collect(federation.study.holders, sites, summands_of=summands_of)
        yield [play]


def _dropped_shares(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    sites = federation.study.site_names
    for summands_of in (victim,), sites:
        play = _asked(federation, colluders)
        play.collect(federation.study.holders, sites, summands_of=summands_of, shares_of=(victim,))
        yield [play]


def _replayed_shares(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    sites, holders = federation.study.site_names, federation.study.holders
    earlier, later = _asked(federation, colluders), _asked(federation, colluders)
    earlier.collect(holders, sites)
    later.collect(holders, sites, other_shares=earlier.sealed_shares_of(victim))
    later.collect(holders, sites, shares_of=sites[::-1])
    yield [earlier, later]


def _repeated_question(federation: Federation, colluders: Names, victim: str) -> Iterator[list[ScriptedSum]]:
    sites, holders, study = federation.study.site_names, federation.study.holders, federation.study
    for again in federation, federation.with_settings(min_sites=study.min_sites, min_contributors=2, max_sums=10**6):
        first = _asked(federation, colluders)
        second = ScriptedSum(again, colluders, first.question)
        second.ask(sites)
        for play in first, second:
            play.collect(holders, sites)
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
