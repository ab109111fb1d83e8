"""A site's side of every analysis: from a question to the rows that it reads, and on to its statistic."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from securefed.analysis.outliers import outliers
from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.screening.claims import Grounds
from securefed.analysis.screening.patient_flow import FlowCounts, Selection
from securefed.analysis.screening.rule_counts import Counts
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.nested import size_of
from securefed.array_types import Flags
from securefed.disclosure import small_sites
from securefed.disclosure.blurring import SecretBlur
from securefed.disclosure.cohorts import cohort_of
from securefed.disclosure.exact_numbers import ExactNumbers
from securefed.disclosure.extreme_values import ExtremeValues
from securefed.disclosure.isolated_people import IsolatedPeople
from securefed.disclosure.rule import AnalysisPlan, Proposal
from securefed.disclosure.rules import Screened, objections, unscreened
from securefed.disclosure.table_history import EarlierAnswers
from securefed.disclosure.table_secret import TableSecret
from securefed.errors import InputError, quoted, warn
from securefed.files import concerning
from securefed.protocol.data import AnswerContext
from securefed.protocol.policy import DataDigests
from securefed.protocol.question import Question
from securefed.tables.cell_contributors import check_holders
from securefed.tables.coverage import Coverage
from securefed.tables.questions import SCREENED, TRIMMED, Columns, columns_of
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.study import Study
from securefed.tables.table import Table


class SiteTable:
    """Answers questions from one site's table.

    Args:
        private_key: From which the rows' secret weights are derived.
        label: What warnings of missing values call the table. Without one they are not given.
        statistics: Classes to use in place of installed ones, for a rehearsal.
        is_exact_rehearsal: The caller holds every table and asked for exact totals, so most rules only warn.

    Attributes:
        latest: The last question's statistic and rows.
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
        is_exact_rehearsal: bool = False,
    ) -> None:
        if differing := set(table.columns) ^ set(study.columns[site]):
            raise InputError(
                f"the table of site {site!r} and the study disagree on the columns {quoted(sorted(differing))}"
            )
        # Sorted, so that the same table in another order gives the very same blurred numbers.
        self._study, self._site, self._table = study, site, table.sorted() if study.is_blurred else table
        self._secret = TableSecret(private_key, self._table) if study.is_blurred else None
        self._label, self._max_dropped, self._examined = label, max_dropped, set[Columns]()
        self._statistics, self._is_exact_rehearsal = {kind.name: kind for kind in statistics}, is_exact_rehearsal
        self.latest: tuple[Statistic, Rows] | None = None
        self._kept: tuple[object, Rows] | None = None
        """The last question's rows, with their weights and the products that have been worked out for them."""
        self._grounds = Grounds(study)
        self._outliers: dict[Columns, Flags] = {}

    def digests(self, question: Question) -> DataDigests:
        return self._digests

    def answer(self, question: Question, context: AnswerContext) -> tuple[Any, None]:
        earlier = EarlierAnswers(context)
        kind = self._statistics.get(question.statistic) or load_statistic(question.statistic)
        statistic = check_version(self._study, kind).from_params(question.params)
        if not set(columns_of(question)) <= set(self._study.holding):
            raise not_allowed("it names a column that is not in the study")
        coverage = Coverage.of(self._study, columns_of(question), statistic.takes_partial_sites())
        coverage.check_readable(statistic.name, statistic.columns(), statistic.kinds)
        check_holders(self._study, coverage.held.sum(axis=0))
        self.latest, (plan, screened) = None, _screened(question, statistic)
        if screened is not None:
            self._grounds.check(question, screened, context.checked_total)
            if not coverage.is_same(Coverage.of(self._study, columns_of(question), plan.partial_sites)):
                raise unscreened()
        selection = self._select(coverage, plan, TRIMMED in question.params)
        rows = self._rows(coverage, selection.used, screened)

        proposal = _proposal(question, statistic, rows, plan, screened, earlier)
        for rule, objection in objections(proposal, screened if screened and screened.totals else None):
            if rule.is_always_enforced or not self._is_exact_rehearsal:
                raise objection

        exact_numbers = None
        if self._secret:
            cleared = screened.of(IsolatedPeople).cleared if screened and screened.totals else []
            exact_numbers = ExactNumbers(self._secret, earlier.exact_numbers, cleared)
        if isinstance(rows.blur, SecretBlur):
            rows.blur.exact_numbers = exact_numbers
        if isinstance(statistic, FlowCounts):
            answer = statistic.of_site(rows, selection, self._secret, exact_numbers)
        else:
            answer = statistic.compute(rows) if len(rows) else statistic.shape(coverage)
        earlier.remember(cohort_of(proposal), exact_numbers.new_records if exact_numbers else ())
        self.latest = (statistic, rows) if len(rows) else None
        return answer, None

    def examine(self, columns: Columns) -> None:
        """Warn, once, of the rows that these columns' gaps cost. Raise if they cost too many."""
        if self._label is not None and columns not in self._examined:
            with concerning(self._label):
                warnings = self._table.missing_value_warnings(columns, self._max_dropped)
            self._examined.add(columns)
            for warning in warnings:
                warn(f"{self._label}: " + warning)

    def complete_rows(self) -> int:
        return int(self._table.is_complete(self._table.columns).sum())

    def _select(self, coverage: Coverage, plan: AnalysisPlan, is_trimmed: bool) -> Selection:
        """Only missing values and outliers decide which rows are used. Earlier answers never do."""
        table, held = self._table, coverage.held_by(self._site)
        needed, nobody = held if plan.complete_in is None else plan.complete_in, np.zeros(len(table.values), bool)
        if not (held and set(needed) <= set(held)):
            return Selection(nobody)
        if is_trimmed and plan.keeps_incomplete_rows:
            raise not_allowed("rows cannot be trimmed for a statistic that keeps those with missing values")
        complete = table.is_complete(needed)
        if is_trimmed and held not in self._outliers:
            self._outliers = {held: outliers(table, coverage.schema, held, complete)}
        trimmed = self._outliers[held] if is_trimmed else nobody
        selection = Selection(complete & ~trimmed, needed, int((~complete).sum()), int(trimmed.sum()))
        if not small_sites.takes_part(self._study, self._site, int(selection.used.sum()), held):
            return replace(selection, used=nobody, sits_out=True)
        if not plan.keeps_incomplete_rows:
            self.examine(held)
        return selection

    def _rows(self, coverage: Coverage, used: Flags, screened: Screened | None) -> Rows:
        kept = self._kept[1] if self._kept else None
        if kept is None or not kept.coverage.is_same(coverage) or not np.array_equal(kept.used, used):
            self._kept = None, Rows(coverage, self._site, self._table, used, partial(check_holders, self._study))
        assert self._kept is not None
        blurred_for, rows = self._kept
        if self._secret is None or screened is None or not len(rows):
            return rows
        variance = max(screened.of(ExtremeValues).variances, default=0) if screened.totals else 0
        if blurred_for != (wanted := (screened.flow, screened.plan, variance)):
            rows.use_blur(SecretBlur(rows, self._secret, *wanted))
            self._kept = wanted, rows
        return rows

    @cached_property
    def _digests(self) -> DataDigests:
        return DataDigests((self._table if self._study.is_blurred else self._table.sorted()).digest)


def _screened(question: Question, statistic: Statistic) -> tuple[AnalysisPlan, Screened | None]:
    """Return what the analysis has announced, and the totals that its earlier sums gave."""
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
    """Add to the statistic's proposal what only the site knows."""
    return replace(
        statistic.proposal(rows.coverage, plan),
        numbers=0 if statistic.is_screening or statistic.keeps_incomplete_rows else size_of(question.layout),
        largest_releases=earlier.largest_releases(statistic.name) if statistic.accumulates else {},
        rows=rows if len(rows) else None,
        flow=screened.flow if screened else None,
        earlier_equations=earlier.equations(statistic.counted_with),
        earlier_cohort=earlier.cohort(),
    )
