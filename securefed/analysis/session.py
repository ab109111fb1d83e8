"""The coordinator's side of every analysis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from securefed import progress
from securefed.analysis import verdicts
from securefed.analysis.arrays import Flags
from securefed.analysis.cells import cells
from securefed.analysis.counts import Counts, Screened
from securefed.analysis.coverage import Coverage
from securefed.analysis.extremes import BANDS, Moment
from securefed.analysis.registry import check_version
from securefed.analysis.result import Result
from securefed.analysis.screening import Scales, Screening, check_enough_rows, constant_columns
from securefed.analysis.sections import Finding
from securefed.analysis.statistic import Statistic
from securefed.errors import InputError, quoted
from securefed.federation import policy
from securefed.federation.connection import Connection
from securefed.federation.disclosure import Disclosure, Release
from securefed.federation.history import Columns
from securefed.federation.layout import layout_of, size_of
from securefed.federation.messages import COLUMNS, SCREENED
from securefed.federation.total import Total
from securefed.rehearsal.parties import Rehearsal

_NOTABLE_LOSS = 0.1
"""Withholding more than this share of the rows is a warning, and not only a note."""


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
        self._screened: Screened | None = None
        self._dominated: dict[Moment, Flags] = {}
        self._numbers = 0
        """Released so far, as the rule of released numbers counts them."""
        self.is_open, self.is_rehearsal = True, isinstance(connection, Rehearsal)

    @property
    def scales(self) -> Scales:
        if self._scales is None:
            raise InputError("the columns' scales have not been summed; for the row count, call sum() and read .rows")
        return self._scales

    @property
    def rows(self) -> int:
        """How many rows the analysis reads, at all sites together."""
        return self._screened.rows if self._screened else self.scales.rows

    def screen(
        self,
        following: Sequence[type[Statistic]],
        screening: Screening | None,
        partial_sites: bool = True,
        moments: Sequence[Moment] = (),
    ) -> None:
        """Check that the `following` statistics may be asked for; then run the small sums, and refuse bad data.

        Args:
            screening: The sum of the columns' scales, if the method needs them.
            moments: Those that the method may go on to ask for.
        """
        self.coverage = coverage = Coverage.of(self.study, self.variables, partial_sites)
        for kind in following:
            self.study.encoding(kind.name)
            coverage.check_readable(check_version(self.study, kind).name, (), kind.kinds)
        coverage.check_pairs()
        if self.study.edition == 1:
            screening = screening or Screening(False, False, partial_sites)
            self._scales = screening.scales(self._ask(screening), coverage)
        else:
            counts = Counts(partial_sites, tuple(moments) if self.study.rules.max_row_share < 1 else ())
            self._count(counts, pooled=bool(screening and screening.pooled))
            if screening:
                self._scale(screening, counts)
            # Programs find the method's own sums from the second entry on, however many the screening took.
            what, numbers = zip(*((release.what, release.numbers) for release in self._released), strict=True)
            self._released = [Release("; ".join(what), sum(numbers))]
        if not coverage.is_complete:
            self.caveats.append("Sites hold different columns, so the row counts per cell can give a site's row count.")
        if (fewest := coverage.contributors(cells(len(self.variables), 2)).min()) < 3:
            self.caveats.append(f"Some released cells come from {'one site alone' if fewest == 1 else 'two sites'}.")
        if idle := [site for site in self.study.site_names if not coverage.held_by(site)]:
            self.notes.append(f"{quoted(idle)} added nothing, for lack of a column.")

    def sum(self, statistic: Statistic) -> Total:
        """Return the sites' total of a statistic. The sum of counts comes before the first."""
        if not self.is_open:
            raise InputError("this session has ended; ask for every sum inside its `with` block")
        # As a site will read it, so that a slip costs no sum.
        statistic = type(statistic).from_params(statistic.params())
        self.coverage.check_readable(statistic.name, statistic.columns(), statistic.kinds)
        if not self._released:
            moments = [Moment(*moment) for moment in [statistic.moment()] if moment]
            partial_sites = statistic.takes_partial_sites()
            self.screen(
                [type(statistic)], Screening(False, False, partial_sites) if moments else None, partial_sites, moments
            )
        for load in self._loads(statistic):
            policy.check_release(self.study, *load)
        self._object(self.objection(statistic))
        return self._ask(statistic)

    def may_release(self, statistic: Statistic) -> bool:
        return all(policy.may_release(self.study, numbers, values) for numbers, values, _ in self._loads(statistic))

    def objection(self, statistic: Statistic) -> InputError | None:
        """Return why the rules on varying sites and extreme values forbid a statistic, if they do."""
        if self._screened is None:
            return None
        extreme = verdicts.extreme_values(self.coverage, self.dominated(statistic), statistic)
        return extreme or verdicts.thin_columns(self.coverage, self._screened, statistic)

    def dominated(self, statistic: Statistic) -> Flags:
        """Mark the columns through which this statistic would give one person's row away."""
        order, parts = statistic.moment() or (0, 0)
        # Fewer parts are safer, so the nearest that was asked about stands in.
        asked = [moment for moment in self._dominated if moment.order == order and moment.parts >= parts]
        return self._dominated[min(asked)] if asked else np.zeros(len(self.variables), bool)

    def result(self, method: str, *findings: Finding) -> Result:
        """Return a result that holds these sections, and all that the session has released and noted."""
        return Result(method=method, findings=findings, **self.facts())

    def facts(self) -> dict[str, Any]:
        """Return the fields that every result has."""
        sites, budget = self.study.site_names, self._connection.budget
        return {
            "variables": list(self.variables),
            "rows": self.rows,
            "warnings": self.warnings,
            "notes": self.notes,
            "disclosure": Disclosure.of(
                self.study, self._released, sites, [*self.caveats, *self._connection.caveats], budget
            ),
        }

    def _count(self, counts: Counts, pooled: bool) -> None:
        coverage, least = self.coverage, self.study.rules.min_differing
        total = self._ask(counts)
        self._numbers += len(self.variables) if least else 0  # the people who differ; the other counts are of sites
        self._screened, self._dominated = counts.read(total, coverage), counts.dominated(total)
        if withheld := int(total.value["withheld"]):
            say = self.warnings.append if withheld > _NOTABLE_LOSS * self.rows else self.notes.append
            say(
                f"Up to {withheld:,} complete rows were withheld, beside the {self.rows:,} that were used, since "
                f"earlier answers used nearly the same ones: none may differ by fewer than {least} people. Fewer "
                "are lost if new rows and corrections arrive in large batches."
            )
        # Pooled, a column that differs only between sites is of use, but no one in it differs from their site.
        if (constant := np.equal(self._screened.varying, 0)).any() and (least or not pooled):
            raise constant_columns(coverage, constant, " within every site")
        check_enough_rows(coverage, self.rows, pooled)
        verdicts.check_rare_values(coverage, self._screened)
        self._object(verdicts.thin_columns(coverage, self._screened))
        if levels := verdicts.thin_levels(coverage, self._screened, 3):
            self.caveats.append(f"The numbers of {quoted(levels)} come from one or two sites alone.")

    def _scale(self, screening: Screening, counts: Counts) -> None:
        """Sum the spreads. Where a value stands out at its own site, find out whether it does among all the rows."""
        assert self._screened is not None
        suspects = {
            (moment.order, int(column)) for moment, marks in self._dominated.items() for column in np.flatnonzero(marks)
        }
        total = self._ask(screening := replace(screening, tails=tuple(sorted(suspects))))
        self._scales = screening.scales(total, self.coverage)
        self._numbers -= len(suspects) * len(BANDS)  # they are too rough to be equations in the rows
        if tails := screening.read_tails(total):
            self._screened.tails = tails
            self._dominated = counts.dominated(self._ask(replace(counts, tails=tails)))

    def _object(self, objection: InputError | None) -> None:
        if objection is None:
            return
        if not self.is_rehearsal:
            raise objection
        if (warning := "a deployment would refuse or step down here, by the " + objection.advice) not in self.warnings:
            self.warnings.append(warning)

    def _ask(self, statistic: Statistic) -> Total:
        like, params = statistic.shape(self.coverage), statistic.params()
        if self.study.edition > 1:
            params[COLUMNS] = self.variables
        if not isinstance(statistic, Counts):
            params |= {SCREENED: msgspec.to_builtins(self._screened)} if self._screened else {}
            self._numbers += size_of(layout_of(like))
        total = self._connection.sum(like, statistic.name, params)
        self._released.append(Release(statistic.label(), size_of(layout_of(like))))
        progress.report("solving")
        return total

    def _loads(self, statistic: Statistic) -> Iterator[verdicts.Load]:
        column_rows = self._screened.column_rows if self._screened else self.scales.column_rows.tolist()
        numbers = self._numbers + size_of(layout_of(statistic.shape(self.coverage)))
        earlier = self._connection.largest_releases(statistic.name) if statistic.accumulates else {}
        return verdicts.loads(self.coverage, column_rows, numbers, earlier)
