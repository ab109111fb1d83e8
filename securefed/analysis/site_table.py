"""A site's side of an analysis: it takes the rows for a question, applies the rules, and computes the statistic."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np

from securefed.analysis.protection import checks_groups, is_enforced
from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.row_selection import RowSelector
from securefed.analysis.screening.claims import ClaimChecker, checked_groups, is_of_groups
from securefed.analysis.screening.group_counts import GroupCounts
from securefed.analysis.screening.patient_flow import FlowCounts, Selection
from securefed.analysis.screening.rule_counts import Counts
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.nested import size_of
from securefed.array_types import Flags
from securefed.disclosure import chosen_groups, filter_counts
from securefed.disclosure.blurring import CountNoise, SecretBlur
from securefed.disclosure.cohorts import cohort_of
from securefed.disclosure.exact_numbers import ExactNumbers
from securefed.disclosure.extreme_values import ExtremeValues
from securefed.disclosure.isolated_people import IsolatedPeople
from securefed.disclosure.patient_flow import CheckedGroups, PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Proposal
from securefed.disclosure.rules import RULES, Screened, objections, unscreened
from securefed.disclosure.table_history import EarlierAnswers
from securefed.disclosure.table_secret import TableSecret
from securefed.errors import InputError, quoted
from securefed.forking import cached_property
from securefed.names import key
from securefed.option_text import option
from securefed.protocol.data import AnswerContext
from securefed.protocol.policy import DataDigests
from securefed.protocol.question import Question
from securefed.tables.cell_contributors import check_holders
from securefed.tables.coverage import Coverage
from securefed.tables.questions import OTHER_IDENTIFIER, PATIENT, SCREENED, TRIMMED, Columns
from securefed.tables.rows import CountOffset, Rows
from securefed.tables.study import Study
from securefed.tables.table import Table


class SiteTable:
    """Answers questions from one site's table.

    Args:
        private_key: The secret from which the rows' weights are derived.
        label: The table's name in warnings about missing values. Without a label there are no such warnings.
        max_dropped: The largest share of the rows that missing values may cost before the site refuses.
        statistics: Classes to use in place of the installed ones, for an analysis in one process.
        in_one_process: Whether the caller holds every site's table. See `is_enforced`.

    Attributes:
        latest: The last question's statistic and rows, for the audit.
        selector: Picks each question's rows.
    """

    def __init__(
        self,
        study: Study,
        site: str,
        table: Table,
        private_key: bytes,
        label: str | None = None,
        max_dropped: float = 0.5,
        statistics: Iterable[type[Statistic]] = (),
        in_one_process: bool = False,
    ) -> None:
        differing = set(table.columns) ^ set(study.columns[site])
        if differing:
            raise InputError(
                f"the table of site {site!r} and the study disagree on the columns {quoted(sorted(differing))}; the "
                "table must have exactly the columns that the study lists for this site"
            )
        self._study, self._site, self._table = study, site, table
        self._secret: TableSecret | None = None
        if study.is_blurred:
            self._table = table.sorted()  # so that the same rows in another order give the same blurred numbers
            self._secret = TableSecret(private_key, self._table)
        self.selector = RowSelector(site, self._table, label, max_dropped)
        self._statistics = {kind.name: kind for kind in statistics}
        self._in_one_process = in_one_process
        self._enforced_rules = [rule for rule in RULES if is_enforced(rule, study, in_one_process)]
        self._claims = ClaimChecker(study)
        self.latest: tuple[Statistic, Rows] | None = None

        # The questions of one analysis read the same rows, so what was worked out for the last question is kept.
        self._kept_table: Table | None = None
        self._kept_rows: Rows | None = None
        self._blurred_for: tuple[PatientFlow, AnalysisPlan, float] | None = None

    def digests(self, question: Question) -> DataDigests:
        return self._digests

    def answer(self, question: Question, context: AnswerContext) -> tuple[Any, None]:
        self.latest = None
        earlier = EarlierAnswers(context)
        if is_of_groups(question):
            return self._count_groups(question, earlier), None
        kind = self._statistics.get(question.statistic) or load_statistic(question.statistic)
        statistic = check_version(self._study, kind).from_params(question.params)
        coverage = checked_coverage(self._study, question, statistic)

        plan, screened = _screened(question, statistic)
        if screened is not None:
            self._claims.check(question, screened, context.checked_total)
            if not coverage.is_same(coverage.for_sites(plan.partial_sites)):
                raise unscreened()
            statistic.check_repeats(screened.flow)
        elif checks_groups(coverage, self._in_one_process):
            assert isinstance(statistic, FlowCounts)
            earlier.remember_groups(checked_groups(self._study, question, statistic, context.checked_total))
        elif statistic != FlowCounts(plan):
            raise unscreened()
        check_identifier(self._table, question)
        counted = screened if screened and screened.totals else None  # None until the rules' counts are summed
        exact_numbers = self._exact_numbers(coverage, plan.complete_in, earlier, counted)

        selection = self.selector.select(coverage, plan, TRIMMED in question.params)
        selection, offset = self._with_noise(coverage, selection, _groups_checked(statistic, screened), exact_numbers)
        rows = self._rows(coverage, plan, selection, screened, offset)

        proposal = _proposal(question, statistic, rows, plan, screened, earlier)
        for _, objection in objections(proposal, counted, self._enforced_rules):
            raise objection

        if isinstance(rows.blur, SecretBlur):
            rows.blur.exact_numbers = exact_numbers
        if isinstance(statistic, FlowCounts):
            answer = statistic.of_site(rows, selection, self._secret, exact_numbers)
            if self._secret and not selection.is_hidden:
                earlier.remember_sides(filter_counts.sides(self._secret, coverage))
        elif len(rows):
            answer = statistic.compute(rows)
        else:
            answer = statistic.shape(coverage)
        earlier.remember(cohort_of(proposal), exact_numbers.new_records if exact_numbers else ())
        if len(rows):
            self.latest = statistic, rows
        return answer, None

    @property
    def table(self) -> Table:
        return self._table

    def _count_groups(self, question: Question, earlier: EarlierAnswers) -> dict[str, Any]:
        statistic = GroupCounts.from_params(question.params)
        coverage = checked_coverage(self._study, question, statistic)
        check_identifier(self._table, question)
        seen = self.selector.seen_by(coverage)
        rows = self._as_rows(coverage, seen.table, seen.is_selected)
        if self._secret:
            rows.use_blur(CountNoise(self._secret, share=1 / len(self._study.sites)))
        counts: dict[str, Any] = {"chosen": chosen_groups.count(self._table, rows, earlier.groups())}
        exact_numbers = self._exact_numbers(coverage, statistic.complete_in, earlier, None)
        if self._secret and exact_numbers and coverage.row_filter:
            counts |= statistic.before_filter(self._whole(coverage, statistic.complete_in), self._secret, exact_numbers)
            counts["moved"] = filter_counts.count_moved(self._secret, coverage, earlier.sides())
        self.latest = statistic, rows
        return counts

    def _exact_numbers(
        self, coverage: Coverage, complete_in: Columns | None, earlier: EarlierAnswers, counted: Screened | None
    ) -> ExactNumbers | None:
        if self._secret is None:
            return None
        cleared = counted.of(IsolatedPeople).cleared if counted else []
        whole = cache(partial(self._whole, coverage, complete_in))
        return ExactNumbers(self._secret, earlier.exact_numbers, cleared, whole)

    def _with_noise(
        self, coverage: Coverage, selection: Selection, groups: CheckedGroups | None, exact_numbers: ExactNumbers | None
    ) -> tuple[Selection, CountOffset]:
        """Decide whether the counts of a filter's rows are blurred, and return the noise for them."""
        if not (coverage.row_filter and groups and groups.unfiltered and self._secret and exact_numbers):
            return selection, CountOffset()
        is_hidden = groups.blurs_counts or not exact_numbers.allow_filter(
            groups.unfiltered, coverage.row_filter.columns
        )
        if not (is_hidden or groups.blurs_missing):
            return selection, CountOffset()
        offset = filter_counts.offset(self._secret, coverage, groups, selection.seen, selection.used, is_hidden)
        return replace(selection, is_hidden=is_hidden), offset

    def _whole(self, coverage: Coverage, complete_in: Columns | None) -> Rows:
        """Return the rows before the question's filter."""
        whole = filter_counts.whole_coverage(coverage)
        assert whole is not None
        return self._as_rows(
            whole, self._table, filter_counts.before_filter(self._table, coverage, self._site, complete_in)
        )

    def _as_rows(self, coverage: Coverage, table: Table, used: Flags) -> Rows:
        return Rows(coverage, self._site, table, used, partial(check_holders, self._study))

    def _rows(
        self,
        coverage: Coverage,
        plan: AnalysisPlan,
        selection: Selection,
        screened: Screened | None,
        offset: CountOffset,
    ) -> Rows:
        """Return the chosen rows, with their secret weights if totals are blurred."""
        seen, used = selection.seen.table, selection.used
        table = seen.filled_within_patients if plan.keeps_incomplete_rows else seen
        rows = self._kept_rows if table is self._kept_table else None
        if rows is None or not (
            rows.coverage.is_same(coverage) and np.array_equal(rows.used, used) and rows.offset == offset
        ):
            rows = self._as_rows(coverage, table, used)
            rows.offset = offset
            self._kept_table, self._kept_rows, self._blurred_for = table, rows, None
        if self._secret is None or screened is None or not len(rows):
            return rows
        variance = max(screened.of(ExtremeValues).variances, default=0) if screened.totals else 0
        blurred_for = screened.flow, screened.plan, variance
        if blurred_for != self._blurred_for:
            rows.use_blur(SecretBlur(rows, seen, self._secret, *blurred_for))
            self._blurred_for = blurred_for
        return rows

    @cached_property
    def _digests(self) -> DataDigests:
        return DataDigests((self._table if self._study.is_blurred else self._table.sorted()).digest)


def checked_coverage(study: Study, question: Question, statistic: Statistic) -> Coverage:
    """Return the question's columns and their holders, or raise if the study does not allow them for this statistic."""
    coverage = Coverage.of_question(study, question, statistic.takes_partial_sites())
    coverage.check_readable(statistic.name, statistic.columns(), statistic.kinds)
    check_holders(study, coverage.held.sum(axis=0))
    return coverage


def check_identifier(table: Table, question: Question) -> None:
    """Raise if the question expects the rows to be grouped by another column than the site's own identifier.

    The coordinator can only check the identifier. If it could choose one, it could have the rules count visits.
    """
    expected = question.params.get(PATIENT)
    if expected is not None and key(expected) != key(table.identifier or ""):
        raise InputError(
            f"the question expects the patients' identifier to be {expected!r:.100}, but here it is "
            f"{table.identifier or ''!r}; if the question is right, read the table with " + option("patient"),
            OTHER_IDENTIFIER,
        )


def _groups_checked(statistic: Statistic, screened: Screened | None) -> CheckedGroups | None:
    """Return what the check of the groups found, unless the filter's counts are already known to be exact."""
    if isinstance(statistic, FlowCounts):
        return statistic.groups_checked
    if screened and screened.flow.groups and screened.flow.is_count_blurred:
        return screened.flow.groups
    return None


def _screened(question: Question, statistic: Statistic) -> tuple[AnalysisPlan, Screened | None]:
    """Return the plan that the coordinator announced, and what it claims that the earlier opening sums found."""
    if isinstance(statistic, FlowCounts):
        return statistic.plan, None
    if isinstance(statistic, Counts):
        return statistic.plan, Screened(statistic.flow, statistic.plan)
    try:
        screened = msgspec.convert(question.params.get(SCREENED), Screened)
    except msgspec.ValidationError:
        raise unscreened() from None
    if not (screened.totals and statistic.is_announced_by(screened.plan)):
        raise unscreened()
    return screened.plan, screened


def _proposal(
    question: Question,
    statistic: Statistic,
    rows: Rows,
    plan: AnalysisPlan,
    screened: Screened | None,
    earlier: EarlierAnswers,
) -> Proposal:
    """Describe the sum to the rules, with what only the site knows: its rows, and its earlier answers."""
    return replace(
        statistic.proposal(rows.coverage, plan),
        numbers=size_of(question.layout) if statistic.gives_equations() else 0,
        largest_releases=earlier.largest_releases(statistic.name) if statistic.accumulates else {},
        rows=rows if len(rows) else None,
        flow=screened.flow if screened else None,
        earlier_equations=earlier.equations(statistic.counted_with),
        earlier_cohort=earlier.cohort(),
    )
