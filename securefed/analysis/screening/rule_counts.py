"""The counts on which the disclosure rules rest. They can have a column refused before any of its values is summed."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from securefed.analysis.outliers import is_heaped
from securefed.analysis.screening.needs import Range
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, ScreeningCount
from securefed.disclosure.rules import SCREENING_COUNTS, Screened
from securefed.protocol.total import Total
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.questions import COUNTS
from securefed.tables.rows import Rows

NOISY_COUNTS = Encoding(2.0**40, 2.0**-16)


class Counts(Statistic, omit_defaults=True):
    """The counts that all the disclosure rules need, in one sum.

    An analysis asks for it up to three times: for the noisy counts of people, then for all the counts, and once more
    if `Tails` has shown which extreme values are extreme among all the sites' rows.
    """

    name = COUNTS
    encoding = NOISY_COUNTS
    is_screening = True

    flow: PatientFlow
    plan: AnalysisPlan = msgspec.field(name="survey")
    ranges: tuple[str, ...] = ()
    """Also find each of these columns' `Range`."""
    discrete: bool = False
    """Also count, for each column, the sites at which over a fifth of the people have the same value."""
    interval: tuple[str, str] | None = None
    """Also say whether in some row the first of these columns is not below the second."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        exactness = "with noise" if coverage.study.is_blurred else "exactly"
        return (
            f"for each column, level and pair of columns, also by subgroup: how many people differ from the rest "
            f"({exactness}, and only while they are few), whether one is extreme, and whether the values suit the "
            "model. These cost no budget"
        )

    def label(self) -> str:
        if self.plan.too_rare is None:
            return "how many people differ in each column"
        if self.plan.tails:
            return "counts of the sites at which one person dominates a column"
        return "how many people and sites each column varies over"

    def columns(self) -> tuple[str, ...]:
        split = self.plan.split
        columns = [*self.ranges, *(self.interval or ())]
        if split:
            columns += [name for pair in split.pairs for name in pair]
            columns += split.strata_columns
        return tuple(dict.fromkeys(columns))

    def takes_partial_sites(self) -> bool:
        return self.plan.partial_sites

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        by_rule = {rule.name: rule.shape(coverage, self.plan) for rule in self._rules}
        if self.interval:
            by_rule["interval"] = {"out of order": np.zeros(1)}
        return {name: zeros for name, zeros in by_rule.items() if zeros} | {
            "ranges": np.zeros((len(self.ranges), len(Range._fields))),
            "discrete": np.zeros(len(coverage.variables) if self.discrete else 0),
        }

    def compute(self, rows: Rows) -> dict[str, Any]:
        counts = self.shape(rows.coverage)
        counts |= {rule.name: rule.count(rows, self.plan, self.flow) for rule in self._rules if rule.name in counts}
        for found, name in zip(counts["ranges"], self.ranges, strict=True):
            kinds = Range.of(rows.present(name) if name in rows.columns else np.zeros(0))
            found[:] = rows.blur.presence(np.array(kinds), noise_labels(name, range(len(kinds)), "range"))
        if self.interval:
            start, stop = self.interval
            is_out_of_order = np.array([(rows[start] >= rows[stop]).any()])
            counts["interval"] = {"out of order": rows.blur.presence(is_out_of_order, noise_labels(start, [0], stop))}
        if self.discrete:
            counts["discrete"] = rows.spread([is_heaped(rows[name], 0.2) for name in rows.columns])
        return counts

    def read(self, total: Total, coverage: Coverage) -> Screened:
        rules = {rule.name: rule.read(total.value.get(rule.name, {}), coverage, self.plan) for rule in self._rules}
        return Screened(self.flow, self.plan, msgspec.to_builtins(rules))

    @property
    def _rules(self) -> list[type[ScreeningCount]]:
        return [rule for rule in SCREENING_COUNTS if rule.is_counted_first or self.plan.too_rare is not None]
