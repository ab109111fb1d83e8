"""Turns statistics into questions to the sites, and keeps account of what the answers have released."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from securefed import progress
from securefed.aggregator.in_process import InProcessConnection
from securefed.analysis.protection import is_enforced
from securefed.analysis.screening.rule_counts import Counts
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.nested import layout_of, size_of
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import Proposal, Rule
from securefed.disclosure.rules import Screened, objections
from securefed.disclosure.table_history import largest_releases
from securefed.errors import InputError
from securefed.protocol.connection import Connection
from securefed.protocol.question import RESTS_ON
from securefed.protocol.total import Total
from securefed.tables.coverage import Coverage
from securefed.tables.questions import COLUMNS, PATIENT, SCREENED, TRIMMED, WHERE, Columns, with_filter
from securefed.tables.study import Study


class Asked(NamedTuple):
    """A sum that was made: its label, and how many numbers of which columns it released."""

    kind: type[Statistic]
    label: str
    numbers: int
    columns: Columns


class Questioner:
    """The state that all the questions of one analysis share. The screening fills it in, and the session reads it.

    Attributes:
        coverage: The columns of the analysis, and the sites that add to each.
        trims: Whether every question asks the sites to leave out their outliers.
        flow: The counts of patients, once they are summed.
        screened: What the screening has found so far. Every later question carries it to the sites.
        asked: The sums that were made, in order.
        numbers_released: The count to which the rule of released numbers applies.
        waived: The objections of rules that only warn. See `is_enforced`.
    """

    def __init__(self, connection: Connection, columns: Columns, patient: str | None, where: str = "") -> None:
        self.connection, self.study = connection, Study.of(connection.study)
        self.in_one_process = isinstance(connection, InProcessConnection)
        self.coverage = Coverage.of(self.study, columns, where=where)
        self.trims = False
        self.flow: PatientFlow | None = None
        self.screened: Screened | None = None
        self.asked: list[Asked] = []
        self.numbers_released = 0
        self.waived: list[InputError] = []
        self._patient = patient
        self._latest_checked_sum = ""

    def ask(self, statistic: Statistic) -> Total:
        """Make the sum. This runs no rule: see `enforce`."""
        like = statistic.shape(self.coverage)
        numbers = size_of(layout_of(like))
        total = self.connection.sum(like, statistic.name, self.parameters(statistic))
        self._latest_checked_sum = total._name or self._latest_checked_sum
        if statistic.gives_equations():
            self.numbers_released += numbers
        columns = tuple(statistic.columns())
        if statistic.is_screening or statistic.keeps_incomplete_rows or not columns:
            columns = self.coverage.variables
        self.asked.append(Asked(type(statistic), statistic.label(), numbers, with_filter(columns, self.coverage.where)))
        progress.report("solving")
        return total

    def parameters(self, statistic: Statistic) -> dict[str, Any]:
        """Return the statistic's own parameters, and those that tell a site which rows to use and what is known."""
        params = statistic.params() | {COLUMNS: self.coverage.variables}
        if self.coverage.row_filter:
            params[WHERE] = self.coverage.where
        if self._patient is not None:
            params[PATIENT] = self._patient
        if self.trims:
            params[TRIMMED] = True
        if self.screened and not isinstance(statistic, Counts):  # `Counts` has its own parameters for that
            params[SCREENED] = msgspec.to_builtins(self.screened)
        if self._latest_checked_sum:
            params[RESTS_ON] = self._latest_checked_sum
        return params

    def enforce(self, statistic: Statistic | None) -> None:
        """Raise if a rule forbids the statistic. With None, apply the rules to the screening's counts alone."""
        if statistic is not None and self.flow is not None:
            statistic.check_repeats(self.flow)
        for rule, objection in self.objections(statistic):
            if self.is_enforced(rule):
                raise objection
            self.waived.append(objection)

    def objection(self, statistic: Statistic, is_strict: bool = False) -> InputError | None:
        """Return the error that `enforce` would raise. With `is_strict`, also count the rules that would only warn."""
        for rule, objection in self.objections(statistic):
            if is_strict or self.is_enforced(rule):
                return objection
        return None

    def objections(self, statistic: Statistic | None) -> Iterator[tuple[type[Rule], InputError]]:
        return objections(self.proposal(statistic), self.screened)

    def is_enforced(self, rule: type[Rule]) -> bool:
        return is_enforced(rule, self.study, self.in_one_process)

    def proposal(self, statistic: Statistic | None) -> Proposal:
        """Describe a sum to the rules, together with what this analysis and this study have released before."""
        assert self.screened is not None
        coverage, plan = self.coverage, self.screened.plan
        if statistic is None:
            return Proposal(coverage=coverage, plan=plan, columns=coverage.variables)
        proposal = replace(statistic.proposal(coverage, plan), flow=self.flow)
        if not statistic.gives_equations():
            return proposal
        proposal = replace(proposal, numbers=self.numbers_released + size_of(layout_of(statistic.shape(coverage))))
        if statistic.accumulates:
            earlier = largest_releases(self.connection.history, self.study.hash, statistic.name)
            proposal = replace(proposal, largest_releases=earlier)
        return proposal
