"""How a site checks what the coordinator claims that the opening sums found.

Each question carries the findings of the opening sum before it, and the disclosure rules rest on those findings. The
site has verified that sum's total, works the findings out again from it, and refuses a question that claims anything
else. The first sum rests on nothing, so by induction no rule depends on the coordinator's word.
"""

from itertools import compress

import msgspec
from msgspec.structs import replace

from securefed.analysis.screening.group_counts import GroupCounts
from securefed.analysis.screening.patient_flow import FlowCounts
from securefed.analysis.screening.rule_counts import Counts
from securefed.analysis.screening.tails import Tails
from securefed.disclosure import chosen_groups
from securefed.disclosure.extreme_values import needs_centre
from securefed.disclosure.rare_values import RareValues
from securefed.disclosure.rule import Proposal, TooRare
from securefed.disclosure.rules import Screened, unscreened
from securefed.disclosure.small_sites import SmallSites
from securefed.protocol.evidence import CheckedTotal
from securefed.protocol.question import Question, packed
from securefed.tables.coverage import Coverage
from securefed.tables.questions import CHECKS_GROUPS, COUNTS, FLOW, SCREENED, TRIMMED, columns_of, filter_of
from securefed.tables.study import Study


class ClaimChecker:
    """Checks the claims in one site's questions. Many questions rest on the same total, which it reads only once."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._latest: tuple[CheckedTotal, bytes] | None = None

    def check(self, question: Question, claimed: Screened, earlier: CheckedTotal | None) -> None:
        """Raise unless the claim is exactly what the earlier sum found, and that sum read the same rows."""
        if earlier is None or _rows_read(earlier.question) != _rows_read(question):
            raise unscreened()
        if self._latest is None or self._latest[0] is not earlier:
            self._latest = earlier, packed(_established_by(self._study, earlier))
        if packed(claimed) != self._latest[1]:
            raise unscreened()


def checked_groups(
    study: Study, question: Question, asked: FlowCounts, earlier: CheckedTotal | None
) -> chosen_groups.EarlierGroups:
    """Raise unless the question's groups were counted just before, and passed. Return what to remember of them."""
    if earlier is None or _rows_read(earlier.question) != _rows_read(question) or not is_of_groups(earlier.question):
        raise unscreened()
    group_counts = GroupCounts.from_params(earlier.question.params)
    groups, checked = group_counts.read(earlier.total, Coverage.of_question(study, question, partial_sites=True))
    if (asked.groups_checked, asked.plan.complete_in) != (checked, group_counts.complete_in):
        raise unscreened()
    return groups


def is_of_groups(question: Question) -> bool:
    return question.statistic == FLOW and CHECKS_GROUPS in question.params


def find_too_rare(screened: Screened, coverage: Coverage) -> TooRare:
    """Find, from the noisy counts of people, what is too rare for the sites that have it to be counted exactly.

    Raise if the analysis cannot do without such a column.
    """
    study, plan = coverage.study, screened.plan
    rare, small = screened.of(RareValues), screened.of(SmallSites)
    # A constant column is refused later, with its own message.
    varying = compress(coverage.variables, rare.differing)
    needed = tuple(name for name in varying if not plan.keeps_incomplete_rows or name in plan.strata_columns)
    objection = rare.objection(Proposal(coverage=coverage, plan=plan, columns=needed))
    if objection:
        raise objection
    has_few_at_small_sites = small.people_at_small_sites < min(study.rules.min_rows, study.rules.min_differing)
    return TooRare(
        tuple(place for place, people in enumerate(rare.differing) if 0 < people < study.rules.min_differing),
        has_few_at_small_sites and small.larger_sites >= study.min_contributors,
    )


def _established_by(study: Study, earlier: CheckedTotal) -> Screened:
    """Return what an honest coordinator would conclude from this opening sum. It mirrors `steps.screen`."""
    question, total = earlier
    if is_of_groups(question):
        raise unscreened()
    if question.statistic == FLOW:
        flow_counts = FlowCounts.from_params(question.params)
        coverage = Coverage.of_question(study, question, flow_counts.plan.partial_sites)
        flow = flow_counts.read(total.value, coverage)
        if flow.sites < min(study.min_contributors, coverage.sites_taking_part):
            raise unscreened()
        # Under blurring, what is too rare is not known until the next sum has counted people.
        return Screened(flow, replace(flow_counts.plan, tails=(), too_rare=None if study.is_blurred else TooRare()))
    if question.statistic == COUNTS:
        counts = Counts.from_params(question.params)
        coverage = Coverage.of_question(study, question, counts.plan.partial_sites)
        screened = counts.read(total, coverage)
        if counts.plan.too_rare is None:
            return Screened(counts.flow, replace(counts.plan, too_rare=find_too_rare(screened, coverage)))
        return screened
    tails = Tails.from_params(question.params)
    before = msgspec.convert(question.params[SCREENED], Screened)
    if tails.with_centres != needs_centre(before.plan):
        raise unscreened()
    coverage = Coverage.of_question(study, question, tails.partial_sites)
    return Screened(before.flow, replace(before.plan, tails=tails.read(total, coverage)))


def _rows_read(question: Question) -> tuple[tuple[str, ...], str, bool]:
    return columns_of(question), filter_of(question), TRIMMED in question.params
