"""The coordinator's side of the screening: it makes the opening sums in order, and refuses data that cannot be used."""

import dataclasses
from itertools import compress

import numpy as np
from msgspec.structs import replace

from securefed.analysis.profile import Profile
from securefed.analysis.protection import checks_groups
from securefed.analysis.questioner import Questioner
from securefed.analysis.registry import check_version
from securefed.analysis.screening.claims import find_too_rare
from securefed.analysis.screening.group_counts import GroupCounts
from securefed.analysis.screening.needs import FEW_OUTLIERS, Needs, Range
from securefed.analysis.screening.patient_flow import FlowCounts, sites_without_rows
from securefed.analysis.screening.rule_counts import Counts
from securefed.analysis.screening.scales import check_enough_rows, constant_columns
from securefed.analysis.screening.tails import Tails
from securefed.disclosure.blurring import CUMULANT_VARIANCE
from securefed.disclosure.contributors import Contributors
from securefed.disclosure.extreme_values import ExtremeValues, needs_centre
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Moment, TooRare
from securefed.disclosure.small_sites import how_to_get_more_rows
from securefed.disclosure.subgroups import Split
from securefed.errors import InputError, quoted
from securefed.option_text import option, setting
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.syntax import MERGE_LEVELS, name_text
from securefed.tables.tensor_cells import cells


def screen(questioner: Questioner, needs: Needs) -> Profile:
    """Run the screening. Each sum is made only if the sums before it have shown that it is safe."""
    study = questioner.study
    all_sites = questioner.coverage
    coverage = _checked_coverage(all_sites, needs)
    questioner.trims = needs.trims
    groups_checked = None
    if checks_groups(all_sites, questioner.in_one_process):
        group_counts = GroupCounts(complete_in=needs.complete_in)
        _, groups_checked = group_counts.read(questioner.ask(group_counts), all_sites)
    questioner.coverage = coverage
    plan = _plan(needs, checks_extreme_values=study.rules.max_row_share < 1)

    flow = _count_patients(questioner, FlowCounts(plan, groups_checked))
    if 0 < flow.trimmed < needs.fewest_trimmed:
        raise InputError("totals with and without so few outliers would reveal their rows; keep them", FEW_OUTLIERS)
    for kind in needs.statistics:
        kind.check_repeats(flow)
    too_rare = TooRare()
    if study.is_blurred:
        # People are counted first, with noise. For a rare value, an exact count of sites would be a count of people.
        people = Counts(flow, plan)
        too_rare = find_too_rare(people.read(questioner.ask(people), questioner.coverage), questioner.coverage)
    counts = Counts(flow, replace(plan, too_rare=too_rare), tuple(needs.ranges), needs.finds_discrete, needs.interval)
    profile = _count_for_rules(questioner, counts, needs)
    _measure_tails(questioner, counts)

    if needs.scales is None:
        return profile
    questioner.enforce(needs.scales)
    scales = needs.scales.read(questioner.ask(needs.scales), questioner.coverage)
    return dataclasses.replace(profile, known_scales=scales)


def _checked_coverage(all_sites: Coverage, needs: Needs) -> Coverage:
    """Return which sites will add to each column, and refuse whatever the study alone rules out."""
    study = all_sites.study
    coverage = all_sites.for_sites(needs.partial_sites)
    for kind in needs.statistics:
        study.check_allows(kind.name)
        coverage.check_readable(check_version(study, kind).name, (), kind.kinds)
    if needs.complete_in is None:
        # Check with the partial sites first, because that message names only the columns that are really lacking.
        all_sites.check_pairs()
        coverage.check_pairs()
    return coverage


def _plan(needs: Needs, checks_extreme_values: bool) -> AnalysisPlan:
    moments: tuple[Moment, ...] = ()
    if needs.moments and checks_extreme_values:
        moments = tuple(dict.fromkeys([Moment(2), *needs.moments]))
    return AnalysisPlan(
        partial_sites=needs.partial_sites,
        complete_in=needs.complete_in,
        moments=moments,
        has_cumulants=any(kind.sums_cumulants for kind in needs.statistics),
        is_pooled=needs.scales is not None and needs.scales.pooled,
        split=needs.split,
        outcomes=needs.outcomes,
    )


def _count_patients(questioner: Questioner, asked: FlowCounts) -> PatientFlow:
    coverage = questioner.coverage
    flow = asked.read(questioner.ask(asked).value, coverage)
    least, lacking = questioner.study.min_contributors, sites_without_rows(flow, coverage)
    if lacking and flow.sites < least:
        raise InputError(
            f"rule of contributors per cell: {lacking} of {quoted(coverage.variables)}, which leaves fewer than "
            f"{least} sites; {how_to_get_more_rows(coverage)}, or lower "
            + setting("min_rows" if flow.sitting_out else "min_contributors"),
            "too-few-rows",
        )
    if any(flow.varying):
        raise InputError(
            f"{coverage.names(np.greater(flow.varying, 0))} differs between the rows of one patient, and a baseline "
            "table describes each patient once; leave that column out with "
            + option("exclude")
            + ", or select each patient's baseline row with "
            + option("where")
        )
    questioner.flow = flow
    return flow


def _count_for_rules(questioner: Questioner, counts: Counts, needs: Needs) -> Profile:
    coverage, plan, flow = questioner.coverage, counts.plan, counts.flow
    total = questioner.ask(counts)
    questioner.screened = counts.read(total, coverage)

    ranges = {}
    for (name, check), found in zip(needs.ranges.items(), total.value["ranges"], strict=True):
        ranges[name] = Range(*(found > 0).tolist())
        if check:
            check(ranges[name])
    if needs.interval and total.value["interval"]["out of order"].any():
        start, stop = needs.interval
        raise InputError(
            f"in some rows the start {start!r} is not before the time {stop!r}, so they are never at risk; both must "
            "count from the same origin. Correct those rows, or leave them out with "
            + option("where", f"{name_text(start)} < {name_text(stop)}")
        )
    profile = Profile(
        coverage=coverage,
        rows=flow.rows,
        patients=flow.patients,
        sites_without_rows=coverage.sites_taking_part - flow.sites,
        flow=flow,
        trimmed=flow.trimmed if needs.trims else None,
        known_site_counts=questioner.screened.of(Contributors),
        ranges=ranges,
    )
    if needs.finds_discrete:
        holders = profile.contributors(cells(len(coverage.variables), 1))
        at_most_sites = 2 * total.value["discrete"] > holders
        profile = dataclasses.replace(profile, discrete=frozenset(compress(coverage.variables, at_most_sites)))

    if plan.split:
        _check_fittable(coverage, plan.split, profile.site_counts)
    if not plan.keeps_incomplete_rows:
        _check_columns_vary(profile, plan)
        check_enough_rows(coverage, flow.rows, plan.is_pooled)
        if questioner.study.rules.min_differing:
            # Only the counts of people who differ are equations in the rows. The other counts are of sites.
            questioner.numbers_released += len(coverage.variables)
        questioner.enforce(None)
    return profile


def _check_columns_vary(profile: Profile, plan: AnalysisPlan) -> None:
    """Refuse a column that is constant within every site.

    A pooled analysis could use such a column if it differs between the sites. But no one in it differs from the rest of
    their site, so that is allowed only if the rule of rare values is lifted.
    """
    is_constant = np.equal(profile.site_counts.varying, 0)
    is_allowed = plan.is_pooled and not profile.study.rules.min_differing
    if is_constant.any() and not is_allowed:
        raise constant_columns(profile.coverage, is_constant, " within every site")


def _check_fittable(coverage: Coverage, split: Split, site_counts: Contributors) -> None:
    """Refuse a model that too few sites can contribute to, before any budget is spent on it."""
    least = 1 if split.each_site == "adds" else coverage.study.min_contributors
    for where, (treatment, outcome), sites in site_counts.fits(coverage, split):
        if sites >= least:
            continue
        if split.each_site == "adds":
            message = (
                f"no events or no overlap: {where}{treatment!r} and {outcome!r} both vary within {sites} sites; check "
                "their coding"
            )
        elif split.each_site == "fits alone":
            message = (
                f"{where}only {sites} sites could fit {outcome!r} on {treatment!r} alone, and {least} must; let the "
                "sites fit one model together, without " + option("one_sum") + " or voting"
            )
        else:
            message = (
                f"no overlap: {where}only {sites} sites have patients at every level of {treatment!r}, and {least} "
                f"must; {MERGE_LEVELS}, or use a linear model"
            )
        raise InputError(message, "few-varying")


def _measure_tails(questioner: Questioner, counts: Counts) -> None:
    """If a value is extreme at its own site, find out whether it is also extreme among all the sites' rows."""
    assert questioner.screened is not None
    coverage, plan = questioner.coverage, counts.plan
    suspects = questioner.screened.of(ExtremeValues).columns_needing_tails(
        CUMULANT_VARIANCE if plan.has_cumulants else 0
    )

    def tails_of(names: list[str]) -> Tails:
        return Tails(tuple(names), plan.partial_sites, needs_centre(plan))

    names = [coverage.variables[at] for at in suspects]
    allowed = [name for name in names if not questioner.objection(tails_of([name]))]
    if not allowed:
        return
    asked = tails_of(allowed)
    tails = asked.read(questioner.ask(asked), coverage)
    # The sites count again, and now compare their extreme values with these totals.
    recount = replace(counts, plan=replace(plan, tails=tails))
    questioner.screened = recount.read(questioner.ask(recount), coverage)
