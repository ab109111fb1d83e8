"""Checks what each party of an analysis of linked tables can see: the coordinator, the dealer and each site.

`linked_findings` lists the checks. The simple one is in this file, and the others in `linked_attacks/`.
"""

from collections.abc import Iterator, Sequence

from securefed.audit.findings import Finding, Outcome, outcome_of
from securefed.audit.linked_attacks.identifiers import check_identifiers
from securefed.audit.linked_attacks.masks import check_masks
from securefed.audit.linked_attacks.moments import check_moments
from securefed.audit.linked_attacks.unmasking import Unmasking, check_dealer_with_site
from securefed.audit.linked_attacks.views import LinkedAnalysis, Piece, sums_by_analysis
from securefed.audit.observing import ObservedSum
from securefed.errors import quoted
from securefed.tables.questions import MATCHING, MULTIPLICATION

_CLAIMS = {
    "identifiers": "no party sees another's identifiers, or can test a guess at one",
    "parcels": "the coordinator can open no parcel, and other parties only those that they need",
    "masks": "every value that is sent has a uniform mask of its own",
    "hidden-moments": "no moment and no coefficient reaches a site or the dealer",
    "dealer-with-site": "the audit recovers the rows where the stated trust is broken",
}


def linked_findings(sums: Sequence[ObservedSum]) -> list[Finding]:
    """Run every check. If no sum is about linked tables, there are no findings."""
    grouped = sums_by_analysis([observed for observed in sums if observed.linked_tables])
    if not grouped:
        return []
    outcomes = _outcomes([LinkedAnalysis(of_analysis) for of_analysis in grouped if _is_whole(of_analysis)])
    if not all(map(_is_whole, grouped)):
        for check, (status, _) in outcomes.items():
            if status != "failed":
                outcomes[check] = "not examined", "the matching or the multiplication of an analysis was not recorded"
    return [Finding(check, claim, *outcomes[check]) for check, claim in _CLAIMS.items()]


def _is_whole(sums: Sequence[ObservedSum]) -> bool:
    return [observed.statistic for observed in sums[:2]] in ([MATCHING], [MATCHING, MULTIPLICATION])


def _outcomes(analyses: Sequence[LinkedAnalysis]) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = dict.fromkeys(_CLAIMS, ("not applicable", "nothing was multiplied"))
    outcomes["identifiers"] = check_identifiers(analyses)
    outcomes["parcels"] = _check_parcels(analyses)
    if multiplied := [analysis for analysis in analyses if analysis.has_multiplied]:
        unmaskings = list(map(Unmasking, multiplied))
        outcomes["masks"] = check_masks(unmaskings)
        outcomes["hidden-moments"] = check_moments(multiplied)
        outcomes["dealer-with-site"] = check_dealer_with_site(unmaskings)
    return outcomes


def _check_parcels(analyses: Sequence[LinkedAnalysis]) -> Outcome:
    leaks: list[str] = []
    count = 0
    for analysis in analyses:
        for question in analysis.questions:
            count += len(question.parcels)
            for parcel in question.parcels:
                leaks += _wrong_readers(analysis, parcel, question.statistic)
    return outcome_of(leaks, f"every party's keys were tried on {count:,} parcels")


def _wrong_readers(analysis: LinkedAnalysis, parcel: Piece, statistic: str) -> Iterator[str]:
    """The dealer could unmask what the sites send each other, and a site could test identifiers against the tags."""
    sites = [party for party in parcel.readers if party in analysis.sites]
    is_tag_list = statistic == MATCHING and parcel.round == 1
    if analysis.coordinator in parcel.readers:
        yield f"the coordinator can open {parcel.name}"
    if analysis.dealer in parcel.readers and not is_tag_list:
        yield f"the dealer can open {parcel.name}"
    if sites and is_tag_list:
        yield f"{quoted(sites)} can open the tags in {parcel.name}"
    if len(sites) > 1 and parcel.sender == analysis.dealer:
        yield f"{quoted(sites)} can all open {parcel.name}, which is for one site"
