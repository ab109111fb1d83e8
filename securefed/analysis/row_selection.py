"""The rows that a question uses. Only its filter, missing values and outliers decide, and never earlier answers."""

from dataclasses import replace

import numpy as np

from securefed.analysis.outliers import outliers
from securefed.analysis.screening.patient_flow import Selection
from securefed.array_types import Flags
from securefed.disclosure import small_sites
from securefed.disclosure.rule import AnalysisPlan
from securefed.errors import warn
from securefed.files import concerning
from securefed.tables.coverage import Coverage
from securefed.tables.question_table import QuestionTable
from securefed.tables.questions import Columns
from securefed.tables.rows import not_allowed
from securefed.tables.table import Table


class RowSelector:
    """Selects rows from one site's table. `SiteTable` describes the arguments."""

    def __init__(self, site: str, table: Table, label: str | None, max_dropped: float) -> None:
        self._site, self._table = site, table
        self._label, self._max_dropped = label, max_dropped

        # The questions of one analysis read the same rows, so what was worked out for the last question is kept.
        self._examined: set[tuple[Columns, bytes]] = set()
        self._seen: tuple[Coverage, QuestionTable] | None = None
        self._outliers: Flags | None = None

    def select(self, coverage: Coverage, plan: AnalysisPlan, is_trimmed: bool) -> Selection:
        seen, held = self.seen_by(coverage), coverage.held_by(self._site)
        table = seen.table
        needed = held if plan.complete_in is None else plan.complete_in
        nobody = np.zeros(len(table.values), bool)
        if not (held and set(needed) <= set(held)):
            return Selection(seen, nobody)
        if is_trimmed and plan.keeps_incomplete_rows:
            raise not_allowed("rows cannot be trimmed for a statistic that keeps those with missing values")
        complete, trimmed = table.is_complete(needed) & seen.is_selected, nobody
        if is_trimmed:
            if self._outliers is None:
                self._outliers = outliers(table, coverage.schema, held, complete)
            trimmed = self._outliers
        excluded = int(seen.is_excluded.sum())
        dropped = int((~complete).sum()) - excluded
        selection = Selection(seen, complete & ~trimmed, needed, excluded, dropped, int(trimmed.sum()))
        if not small_sites.takes_part(coverage.study, self._site, table.patients.count(selection.used), held):
            return replace(selection, used=nobody, sits_out=True)
        if plan.keeps_incomplete_rows:
            return _one_row_each(selection)
        self.examine(coverage.sources_of(*held), seen.is_selected)
        return selection

    def seen_by(self, coverage: Coverage) -> QuestionTable:
        if self._seen is None or not self._seen[0].is_same(coverage):
            self._seen, self._outliers = (coverage, QuestionTable.of(self._table, coverage, self._site)), None
        return self._seen[1]

    def examine(self, columns: Columns, among: Flags | None = None) -> None:
        """Warn, once, of the rows that missing values in these columns cost. Raise if they cost too many."""
        examined = columns, b"" if among is None or among.all() else np.packbits(among).tobytes()
        if self._label is not None and examined not in self._examined:
            with concerning(self._label):
                warnings = self._table.missing_value_warnings(columns, self._max_dropped, among)
            self._examined.add(examined)
            for warning in warnings:
                warn(f"{self._label}: " + warning)


def _one_row_each(selection: Selection) -> Selection:
    """Keep only each patient's first row, since a baseline table describes patients and not visits."""
    patients = selection.seen.table.patients
    if not patients.has_repeats:
        return selection
    positions = np.flatnonzero(selection.used)
    firsts = np.zeros_like(selection.used)
    firsts[patients.among(positions).first(positions)] = True
    return replace(selection, used=firsts, merged=len(positions) - int(firsts.sum()))
