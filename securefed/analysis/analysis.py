"""One analysis from its first sum to its result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.errors import InputError, warn
from securefed.names import find
from securefed.option_text import option
from securefed.protocol.total import Total
from securefed.results.remarks import Remark
from securefed.results.result import Result
from securefed.results.sections import ContentSection
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.syntax import has_operators, is_among
from securefed.tables.questions import Columns


class Analysis:
    """A session, and the remarks that its result will carry. `open_session` returns one.

    Only a method's top-level steps see this object. Solvers get the session, and return their remarks.

    Attributes:
        warnings: Reasons to doubt the result. You may append your own.
        notes: What was done differently from the usual. You may append your own.
        command: The call that the result records.
        terms: The variables that each of the user's terms stands for.
    """

    def __init__(self, session: Session, terms: Mapping[str, Columns]) -> None:
        self.session = session
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.command = ""
        self.terms = terms
        self._caveats: list[str] = []
        self._is_open = True

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns of the analysis."""
        return self.session.variables

    @property
    def coverage(self) -> Coverage:
        return self.session.coverage

    @property
    def rows(self) -> int:
        """How many rows the analysis reads, at all sites together. It is known after the first sum."""
        return self.session.profile.rows

    def variables_of(self, name: str) -> Columns:
        """Return the variables that a column's name or a term stands for, as the questions spell them."""
        if name in self.terms:
            return self.terms[name]
        if has_operators(str(name)) and not is_among(name, self.variables):
            raise InputError(
                f"{name!r} is no column, and it cannot be a term where a graph is learned; state what to adjust for "
                "with " + option("adjustment_set")
            )
        return (self.variables[find(name, self.variables)],)

    def variable(self, name: str, role: str) -> str:
        """Like `variables_of`, for a role that only a single column can have, such as "treatment"."""
        first, *others = self.variables_of(name)
        if others:
            raise InputError(f"{name!r} stands for several columns, but as {role!r} it must be one; use another term")
        return first

    def sum(self, statistic: Statistic) -> Total:
        """Return the sites' total of a statistic. The first call also screens the data."""
        if not self._is_open:
            raise InputError("this session has ended; ask for every sum inside its `with` block")
        total = self.session.sum(statistic)
        self.add()
        return total

    def add(self, remarks: Iterable[Remark] = ()) -> None:
        """Keep these remarks for the result, after any new ones that the session has. Each is kept only once."""
        lists = {"warning": self.warnings, "note": self.notes, "caveat": self._caveats}
        for kind, text in [*self.session.remarks(), *remarks]:
            if text not in lists[kind]:
                lists[kind].append(text)

    def result(self, method: str, *sections: ContentSection) -> Result:
        """Return a result with these sections, the remarks so far, and a record of all that was released."""
        return Result(method=method, extra_sections=sections, **self.result_fields())

    def result_fields(
        self, rows: int | None = None, patients: int | None = None, sites: int | None = None
    ) -> dict[str, Any]:
        """Return the fields that every `Result` has.

        Args:
            rows, patients, sites: The numbers behind the result, if the method could not use the rows of some sites.
        """
        self.add()
        profile = self.session.profile
        if rows is None:
            rows = profile.rows
        fields = {
            "variables": list(self.variables),
            "rows": rows,
            "sites": profile.sites if sites is None else sites,
            "warnings": self.warnings,
            "notes": self.notes,
            "disclosure": replace(self.session.disclosure(self._caveats), command=self.command),
        }
        if self.coverage.row_filter:
            fields["where"] = self.coverage.where
        if profile.flow is not None:
            fields["patients"] = profile.patients if patients is None else patients
            fields["dropped"], fields["excluded"] = profile.flow.dropped_and_excluded
            fields["left_out"] = profile.flow.all_rows - profile.flow.excluded - profile.flow.dropped - rows
        if profile.matches is not None:
            fields |= {"sites": len(profile.study.sites), "patients": rows, "dropped": profile.dropped}
            fields |= {
                "matched": profile.matches.matched,
                "left_out": profile.matches.at_any_site - profile.matches.matched,
            }
        return fields

    def close(self) -> None:
        """End the analysis, and give its warnings. They are also given before an error, which they often explain."""
        self._is_open = False
        self.add()
        for message in self.warnings:
            warn(message)
