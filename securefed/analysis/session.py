"""The coordinator's side of every analysis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from securefed import progress
from securefed.analysis.cells import cells
from securefed.analysis.coverage import Coverage
from securefed.analysis.registry import check_version
from securefed.analysis.result import Result
from securefed.analysis.screening import Scales, Screening
from securefed.analysis.sections import Finding
from securefed.analysis.site_table import with_withheld
from securefed.analysis.statistic import Statistic
from securefed.errors import InputError, quoted
from securefed.federation import policy
from securefed.federation.connection import Connection
from securefed.federation.disclosure import Disclosure, Release
from securefed.federation.history import Columns
from securefed.federation.layout import layout_of, size_of
from securefed.federation.messages import COLUMNS
from securefed.federation.total import Total


class Session:
    """One analysis at the coordinator: it screens the data, then asks for sums. All of them read the same rows.

    Attributes:
        variables: The columns of the analysis.
        warnings, notes: Add to these what the result should say.
    """

    def __init__(self, connection: Connection, columns: Columns = ()) -> None:
        self._connection, self.study = connection, connection.study
        self.coverage = Coverage.of(self.study, columns)
        self.variables = self.coverage.variables
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.caveats: list[str] = []
        self._released: list[Release] = []
        self._scales: Scales | None = None
        self.is_open = True

    @property
    def scales(self) -> Scales:
        if self._scales is None:
            raise InputError("nothing has been summed yet; call sum() first")
        return self._scales

    def screen(self, following: Sequence[type[Statistic]], screening: Screening) -> None:
        """Check that the `following` statistics may be asked for; then run the first sum, and refuse bad data."""
        self.coverage = coverage = Coverage.of(self.study, self.variables, screening.partial_sites)
        for kind in following:
            self.study.encoding(kind.name)
            coverage.check_readable(check_version(self.study, kind).name, (), kind.kinds)
        coverage.check_pairs()
        self._scales = screening.scales(self._ask(screening), coverage)
        if not coverage.is_complete:
            self.caveats.append("Sites hold different columns, so the row counts per cell can give a site's row count.")
        if (fewest := coverage.contributors(cells(len(self.variables), 2)).min()) < 3:
            self.caveats.append(f"Some released cells come from {'one site alone' if fewest == 1 else 'two sites'}.")
        if idle := [site for site in self.study.site_names if not coverage.held_by(site)]:
            self.notes.append(f"{quoted(idle)} added nothing, for lack of a column.")

    def sum(self, statistic: Statistic) -> Total:
        """Return the sites' total of a statistic. The screening sum comes before the first."""
        if not self.is_open:
            raise InputError("this session has ended; ask for every sum inside its `with` block")
        # As a site will read it, so that a slip costs no sum.
        statistic = type(statistic).from_params(statistic.params())
        self.coverage.check_readable(statistic.name, statistic.columns(), statistic.kinds)
        if self._scales is None:
            self.screen([type(statistic)], Screening(False, False, statistic.takes_partial_sites()))
        for load in self._loads(statistic):
            policy.check_release(self.study, *load)
        return self._ask(statistic)

    def may_release(self, statistic: Statistic) -> bool:
        return all(policy.may_release(self.study, numbers, values) for numbers, values, _ in self._loads(statistic))

    def result(self, method: str, *findings: Finding) -> Result:
        """Return a result that holds these sections, and all that the session has released and noted."""
        return Result(method=method, findings=findings, **self.facts())

    def facts(self) -> dict[str, Any]:
        """Return the fields that every result has."""
        sites, budget = self.study.site_names, self._connection.budget
        return {
            "variables": list(self.variables),
            "rows": self.scales.rows,
            "warnings": self.warnings,
            "notes": self.notes,
            "disclosure": Disclosure.of(
                self.study, self._released, sites, [*self.caveats, *self._connection.caveats], budget
            ),
        }

    def _ask(self, statistic: Statistic) -> Total:
        like, params = statistic.shape(self.coverage), statistic.params()
        if self.study.column_choice:
            total = self._connection.sum(with_withheld(like, 0), statistic.name, params | {COLUMNS: self.variables})
            total, withholding = total._split_last(layout_of(like))
            if withholding and not self._released:
                self.notes.append(
                    f"{withholding} of the sites withheld a few complete rows, since an earlier question used nearly "
                    f"the same ones: no two may differ by fewer than {self.study.rules.min_differing} people."
                )
        else:
            total = self._connection.sum(like, statistic.name, params)
        self._released.append(Release(statistic.label(), size_of(layout_of(like))))
        progress.report("solving")
        return total

    def _loads(self, statistic: Statistic) -> list[tuple[int, float, str]]:
        """Return what would have been released with this statistic, from how many values, and what those are."""
        scales, numbers = self.scales, size_of(layout_of(statistic.shape(self.coverage)))
        numbers += sum(release.numbers for release in self._released)
        loads = [(numbers, scales.column_rows.sum(), f"{scales.rows:,} rows of {quoted(self.variables)}")]
        # Many questions about a few columns each must not add up to what one about them all may not release.
        earlier = self._connection.largest_releases(statistic.name) if statistic.accumulates else {}
        if others := {columns: size for columns, size in earlier.items() if set(columns) - set(self.variables)}:
            width = len(set(self.variables).union(*others))
            source = f"{scales.rows:,} rows of {width} columns, with the study's earlier analyses"
            loads.append((numbers + sum(others.values()), scales.column_rows.mean() * width, source))
        return loads
