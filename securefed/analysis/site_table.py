"""A site's side of every analysis: from a question to the rows that it reads, and on to its statistic."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from securefed.analysis.arrays import Flags, Indices
from securefed.analysis.coverage import Coverage
from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.rows import Rows, not_allowed
from securefed.analysis.statistic import Statistic
from securefed.errors import InputError, quoted, warn
from securefed.federation.data import digest_of_arrays
from securefed.federation.history import Columns
from securefed.federation.messages import Question
from securefed.federation.policy import Basis, Policy
from securefed.federation.study import Study
from securefed.files import concerning
from securefed.names import key
from securefed.tables.table import Table


def with_withheld(value: Any, flag: float) -> dict[str, Any]:
    """A question that names its columns has one more number, which counts the sites that withheld rows."""
    return {"value": value, "withheld": flag}


class SiteTable:
    """Answers questions from one site's table.

    Args:
        label: What messages call the table. Without one, its rows are complete and its warnings have been shown.
        statistics: Classes to use in place of installed ones, for a rehearsal.

    Attributes:
        latest: The last question's statistic and rows.
    """

    def __init__(
        self,
        study: Study,
        site: str,
        table: Table,
        label: str | None = None,
        max_dropped: float = 0.5,
        statistics: Iterable[type[Statistic]] = (),
    ) -> None:
        if differing := set(table.columns) ^ set(study.columns[site]):
            raise InputError(
                f"the table of site {site!r} and the study disagree on the columns {quoted(sorted(differing))}"
            )
        self._study, self._site, self._table = study, site, replace(table, warnings=())
        self._label, self._max_dropped, self._examined = label, max_dropped, set[Columns]()
        self._statistics = {kind.name: kind for kind in statistics}
        self.latest: tuple[Statistic, Rows] | None = None

    def basis(self, question: Question) -> Basis:
        return self._basis

    def answer(self, question: Question, policy: Policy) -> tuple[Any, None]:
        kind = self._statistics.get(question.statistic) or load_statistic(question.statistic)
        statistic = check_version(self._study, kind).from_params(question.params)
        if not set(question.columns) <= set(self._study.holding):
            raise not_allowed("it names a column that is not in the study")
        coverage = Coverage.of(self._study, question.columns, statistic.takes_partial_sites())
        coverage.check_readable(statistic.name, statistic.columns(), statistic.kinds)
        policy.check_holders(coverage.held.sum(axis=0))
        if columns := coverage.held_by(self._site):
            rows, withholds = self._rows(coverage, question.columns, columns, policy)
            self.latest = statistic, rows
            value = statistic.compute(rows)
        else:
            self.latest, value, withholds = None, statistic.shape(coverage), False
        if question.columns:
            return with_withheld(value, withholds * float(self._study.encoding(statistic.name).step)), None
        if withholds:
            raise InputError("these rows differ from an earlier answer's by too few people", "few-differ")
        return value, None

    def examine(self, columns: Columns) -> None:
        """Warn, once, of the rows that these columns' gaps cost. Raise if they cost too many."""
        if self._label is not None and columns not in self._examined:
            with concerning(self._label):
                warnings = self._table.complete(columns, self._max_dropped).warnings
            self._examined.add(columns)
            for warning in warnings:
                warn(f"{self._label}: " + warning)

    def complete(self, named: Columns) -> Flags:
        """Mark the rows that have no gap in those of the named columns that this site holds; by default in all."""
        keys = set(map(key, named))
        return self._table.is_complete([name for name in self._table.columns if not keys or key(name) in keys])

    def _rows(self, coverage: Coverage, named: Columns, columns: Columns, policy: Policy) -> tuple[Rows, bool]:
        self.examine(columns)
        used = policy.usable_rows(named, lambda: self._basis, self.complete, lambda: self._by_content)
        policy.check_rows(int(used.sum()), columns)
        withholds, earlier = bool((used != self.complete(named)).any()), self.latest and self.latest[1]
        if earlier and earlier.coverage is coverage and np.array_equal(earlier.used, used):
            return earlier, withholds  # with the means and products that it has worked out
        return Rows(coverage, self._site, self._table, used, policy.check_holders), withholds

    @cached_property
    def _basis(self) -> Basis:
        complete, contents = self.complete(()), hashlib.sha256(self._row_bytes()[self._by_content].tobytes())
        return Basis(digest_of_arrays(column[complete] for column in self._table.values.T), contents.digest())

    @cached_property
    def _by_content(self) -> Indices:
        return np.argsort(self._row_bytes(), kind="stable")

    def _row_bytes(self) -> Any:
        values = np.column_stack([self._table.column(name) for name in sorted(self._table.columns, key=key)])
        values[np.isnan(values)] = np.inf  # NaN has many spellings in bits
        return np.ascontiguousarray(values).view(f"V{values.itemsize * values.shape[1]}").reshape(-1)
