"""The coordinator's side of every analysis."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from securefed import progress
from securefed.advice import setting
from securefed.analysis import verdicts
from securefed.analysis.counts import Counts, Screened
from securefed.analysis.extremes import BANDS, Moment
from securefed.analysis.registry import check_version
from securefed.analysis.result import Result
from securefed.analysis.screening import Scales, Screening, check_enough_rows, constant_columns
from securefed.analysis.sections import Finding
from securefed.analysis.statistic import Statistic
from securefed.analysis.subgroups import Split
from securefed.arrays import Flags, Indices
from securefed.errors import InputError, StudyError, quoted
from securefed.federation import policy
from securefed.federation.connection import Connection
from securefed.federation.disclosure import Disclosure, Release
from securefed.federation.history import Columns
from securefed.federation.layout import layout_of, size_of
from securefed.federation.messages import COLUMNS, SCREENED, TRIMMED
from securefed.federation.total import Total
from securefed.rehearsal.parties import Rehearsal
from securefed.tables.coverage import Coverage
from securefed.tables.tensor_cells import cells

_NOTABLE_LOSS = 0.1
"""Withholding more than this share of the rows is a warning, and not only a note."""


class Range(NamedTuple):
    """Whether a column has such a value at any site."""

    has_negative: bool
    has_zero: bool
    has_positive: bool
    is_not_binary: bool


class Session:
    """One analysis at the coordinator: it screens the data, then asks for sums. All of them read the same rows.

    Attributes:
        variables: The columns of the analysis.
        warnings, notes: Add to these what the result should say.
        command: The call that the result names.
        trimmed: How many stray rows the sites set aside, once `trim` has asked them to.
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
        self._ranges: dict[str, Range] = {}
        self.dropped: int | None = None
        self.trimmed: int | None = None
        self._discrete: set[str] = set()
        self.command, self.sitting_out = "", 0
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

    @property
    def sites_taking_part(self) -> int:
        return int(self.coverage.held.any(axis=1).sum()) - self.sitting_out

    def trim(self) -> None:
        """Have each site set its stray rows aside. This comes before the first sum."""
        if self.study.edition == 1:
            raise StudyError("this study lets no rows be trimmed; agree on a new study", "not-allowed")
        self.trimmed = 0

    def screen(
        self,
        following: Sequence[type[Statistic]],
        screening: Screening | None,
        partial_sites: bool = True,
        moments: Sequence[Moment] = (),
        split: Split | None = None,
        ranges: Mapping[str, Callable[[Range], None]] | None = None,
        discrete: bool = False,
    ) -> None:
        """Check that the `following` statistics may be asked for; then run the small sums, and refuse bad data.

        Args:
            screening: The sum of the columns' scales, if the method needs them.
            moments: Those that the method may go on to ask for.
            split: The models that the method will fit, and their subgroups.
            ranges: By column, a function that raises if its values do not suit the method.
            discrete: Find out what `is_discrete` needs.
        """
        self.coverage = coverage = Coverage.of(self.study, self.variables, partial_sites)
        for kind in following:
            self.study.encoding(kind.name)
            coverage.check_readable(check_version(self.study, kind).name, (), kind.kinds)
        Coverage.of(self.study, self.variables).check_pairs()  # which names just the columns that are lacking
        coverage.check_pairs()
        if self.study.edition == 1:
            screening = screening or Screening(False, False, partial_sites)
            self._scales = screening.scales(self._ask(screening), coverage)
        else:
            moments, ranges = tuple(moments) if self.study.rules.max_row_share < 1 else (), ranges or {}
            counts = Counts(partial_sites, moments, flow=True, ranges=tuple(ranges), split=split)
            counts = replace(counts, trimmed=self.trimmed is not None, discrete=discrete)
            self._count(counts, bool(screening and screening.pooled), ranges)
            if screening:
                self._scale(screening, counts)
            # Programs find the method's own sums from the second entry on, however many the screening took.
            what, numbers = zip(*((release.what, release.numbers) for release in self._released), strict=True)
            self._released = [Release("; ".join(what), sum(numbers), self.variables)]
        if not coverage.held[coverage.held.any(axis=1)].all():
            self.caveats.append("Sites hold different columns, so the row counts per cell can give a site's row count.")
        if (fewest := coverage.contributors(cells(len(self.variables), 2)).min()) < 3:
            self.caveats.append(f"Some released cells come from {'one site alone' if fewest == 1 else 'two sites'}.")
        if idle := [site for site in self.study.site_names if not coverage.held_by(site)]:
            lacking = [name for name in self.variables if any(name not in self.study.columns[site] for site in idle)]
            self.warnings.append(f"site {quoted(idle)} lacks {quoted(lacking)}, and so added nothing")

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

    def may_release(self, statistic: Statistic | None, more: int = 0) -> bool:
        """Apply the rule of released numbers to a statistic, with `more` numbers that would have to follow it."""
        loads = self._loads(statistic)
        return all(policy.may_release(self.study, numbers + more, values) for numbers, values, _ in loads)

    def can_afford(self, kind: type[Statistic], sums: int) -> bool:
        """Say whether the budget has so many sums left. Those that were made of these columns before may be free."""
        budget, most = self._connection.budget, self.study.max_sums
        is_repeat = self.variables in self._connection.largest_releases(kind.name)
        return is_repeat or most is None or sums <= (most if budget is None else budget.left)

    def objection(self, statistic: Statistic) -> InputError | None:
        """Return why the rules on varying sites and extreme values forbid a statistic, if they do."""
        if self._screened is None:
            return None
        return (
            verdicts.extreme_values(self.coverage, self.dominated(statistic), statistic)
            or verdicts.thin_columns(self.coverage, self._screened, statistic)
            or verdicts.in_parts(self.coverage, self._screened, statistic)
        )

    def allows(self, kind: type[Statistic]) -> bool:
        return kind.name in self.study.statistics and self.study.edition > 1

    def contributors(self, at: Indices) -> Indices:
        """Count the sites that add to each cell. Which columns a site that sits out holds is not known."""
        return np.maximum(self.coverage.contributors(at) - self.sitting_out, 1)

    def present_levels(self, name: str) -> list[int]:
        """List the positions of those of a column's levels that anyone has."""
        assert self._screened is not None
        return self._screened.present_levels(self.coverage, name)

    def is_binary(self, name: str) -> bool:
        """Of a column whose range was screened."""
        return not self._ranges[name].is_not_binary

    def is_discrete(self, name: str) -> bool:
        """Say whether a column has levels, or at most sites has few values or a heap on one, such as a floor."""
        return self.coverage.schema.of(name).kind != "number" or name in self._discrete

    def open_with(self, statistic: Statistic) -> Total:
        """Sum a statistic that keeps gaps. Such an analysis applies its own rules, to counts of its own."""
        if self.study.edition == 1:
            raise StudyError("this study reads complete rows alone; agree on a new study", "not-allowed")
        self.study.encoding(check_version(self.study, type(statistic)).name)
        return self._ask(statistic)

    def dominated(self, statistic: Statistic) -> Flags:
        """Mark the columns through which this statistic would give one person's row away."""
        order, parts = statistic.moment() or (0, 0)
        # Fewer parts are safer, so the nearest that was asked about stands in.
        asked = [moment for moment in self._dominated if moment.order == order and moment.parts >= parts]
        return self._dominated[min(asked)] if asked else np.zeros(len(self.variables), bool)

    def result(self, method: str, *findings: Finding) -> Result:
        """Return a result that holds these sections, and all that the session has released and noted."""
        return Result(method=method, findings=findings, **self.facts())

    def note_flow(self, rows: int, dropped: int, withheld: int, sitting_out: int) -> None:
        """Take the counts of the rows and sites that are not used, and refuse to go on with too few sites."""
        rules, sites = self.study.rules, int(self.coverage.held.any(axis=1).sum())
        self.dropped, self.sitting_out = dropped, sitting_out
        small = f"{sitting_out} of the {sites} sites had fewer than {rules.min_rows} complete rows"
        if sitting_out and sites - sitting_out < self.study.min_contributors:
            raise InputError(
                f"rule of rows per site: {small} of {quoted(self.variables)}, which leaves fewer than "
                f"{self.study.min_contributors} sites; use columns with fewer gaps, or lower " + setting("min_rows"),
                "too-few-rows",
            )
        if sitting_out:
            self.warnings.append(f"{small}, and sat out")
        if withheld:
            say = self.warnings.append if withheld > _NOTABLE_LOSS * rows else self.notes.append
            say(
                f"Up to {withheld:,} complete rows were withheld, beside the {rows:,} that were used, since earlier "
                f"answers used nearly the same ones: none may differ by fewer than {rules.min_differing} people. Fewer "
                "are lost if new rows and corrections arrive in large batches. Rows once trimmed count as new."
            )

    def facts(self, rows: int | None = None) -> dict[str, Any]:
        """Return the fields that every result has."""
        study, caveats = self.study, [*self.caveats, *self._connection.caveats]
        rules = {"min_contributors": study.min_contributors, **vars(study.rules)}
        return {
            "variables": list(self.variables),
            "rows": self.rows if rows is None else rows,
            "dropped": self.dropped,
            "warnings": self.warnings,
            "notes": self.notes,
            "disclosure": dataclasses.replace(
                Disclosure.of(study, self._released, study.site_names, caveats, self._connection.budget),
                rules=tuple(f"{name} {value}" for name, value in rules.items()),
                date=date.today().isoformat(),
                command=self.command,
            ),
        }

    def _count(self, counts: Counts, pooled: bool, checks: Mapping[str, Callable[[Range], None]]) -> None:
        coverage, least = self.coverage, self.study.rules.min_differing
        total = self._ask(counts)
        self._numbers += len(self.variables) if least else 0  # the people who differ; the other counts are of sites
        self._screened, self._dominated = counts.read(total, coverage), counts.dominated(total)
        self.note_flow(*(int(total.value[name]) for name in ("rows", "dropped", "withheld", "sitting out")))
        self.trimmed = int(total.value["trimmed"]) if counts.trimmed else None
        if counts.discrete:
            holders = self.contributors(cells(len(self.variables), 1))
            self._discrete = set(compress(self.variables, 2 * total.value["discrete"] > holders))
        for name, sites in zip(checks, total.value.get("ranges", ()), strict=True):
            checks[name](self._ranges.setdefault(name, Range(*(sites > 0).tolist())))
        if self._screened.parts:
            self._screened.parts.check_fittable(coverage)
        # Pooled, a column that differs only between sites is of use, but no one in it differs from their site.
        if (constant := np.equal(self._screened.varying, 0)).any() and (least or not pooled):
            raise constant_columns(coverage, constant, " within every site")
        check_enough_rows(coverage, self.rows, pooled)
        verdicts.check_rare_values(coverage, self._screened)
        self._object(verdicts.thin_columns(coverage, self._screened))
        if self._screened.parts:
            self._object(self._screened.parts.objection(coverage, ()))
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
        if self.trimmed is not None:
            params[TRIMMED] = True
        if not isinstance(statistic, Counts):
            params |= {SCREENED: msgspec.to_builtins(self._screened)} if self._screened else {}
            self._numbers += size_of(layout_of(like))
        total = self._connection.sum(like, statistic.name, params)
        read = (
            self.variables if statistic.is_screening or statistic.keeps_gaps else statistic.columns() or self.variables
        )
        self._released.append(Release(statistic.label(), size_of(layout_of(like)), tuple(read)))
        progress.report("solving")
        return total

    def _loads(self, statistic: Statistic | None) -> Iterator[verdicts.Load]:
        column_rows = self._screened.column_rows if self._screened else self.scales.column_rows.tolist()
        numbers = self._numbers + (size_of(layout_of(statistic.shape(self.coverage))) if statistic else 0)
        earlier = self._connection.largest_releases(statistic.name) if statistic and statistic.accumulates else {}
        return verdicts.loads(self.coverage, column_rows, numbers, earlier)
