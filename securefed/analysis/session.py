"""The coordinator's side of every analysis."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from securefed import progress
from securefed.aggregator.in_process import InProcessConnection
from securefed.analysis.registry import BUILT_IN, check_version
from securefed.analysis.screening.claims import find_too_rare
from securefed.analysis.screening.patient_flow import FlowCounts
from securefed.analysis.screening.rule_counts import Counts
from securefed.analysis.screening.scales import Scales, Screening, check_enough_rows, check_fittable, constant_columns
from securefed.analysis.screening.tails import Tails
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.nested import layout_of, size_of
from securefed.array_types import Flags, Indices
from securefed.disclosure.blurring import CUMULANT_VARIANCE
from securefed.disclosure.contributors import Contributors
from securefed.disclosure.extreme_values import ExtremeValues, needs_centre
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.released_numbers import ReleasedNumbers
from securefed.disclosure.rule import AnalysisPlan, Moment, Proposal, TooRare
from securefed.disclosure.rules import Screened, objections
from securefed.disclosure.subgroups import Split
from securefed.disclosure.table_history import largest_releases
from securefed.errors import InputError, quoted
from securefed.option_text import setting
from securefed.protocol.connection import Connection
from securefed.protocol.question import RESTS_ON
from securefed.protocol.released import Disclosure, Release
from securefed.protocol.total import Total
from securefed.results.result import Result
from securefed.results.sections import ContentSection
from securefed.tables.coverage import Coverage
from securefed.tables.questions import COLUMNS, SCREENED, TRIMMED, Columns
from securefed.tables.study import Study
from securefed.tables.tensor_cells import cells


class Range(NamedTuple):
    """Whether a column has such a value at any site."""

    has_negative: bool
    has_zero: bool
    has_positive: bool
    is_not_binary: bool


RangeChecks = Mapping[str, Callable[[Range], None] | None]
"""The columns whose `Range` is wanted, each with any function that raises if its values do not suit the method."""


class Session:
    """One analysis at the coordinator: it screens the data, then asks for sums. All of them read the same rows.

    Attributes:
        variables: The columns of the analysis.
        warnings, notes: Add to these what the result should say.
        command: The call that the result names.
    """

    def __init__(self, connection: Connection, columns: Columns = ()) -> None:
        self._connection, self.study = connection, Study.of(connection.study)
        self.coverage = Coverage.of(self.study, columns)
        self.variables = self.coverage.variables
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.caveats: list[str] = []
        self.command, self.is_open = "", True
        self.flow: PatientFlow | None = None
        self.sites_without_rows = 0
        """Of the sites that hold the columns."""
        self._released: list[Release] = []
        self._scales: Scales | None = None
        self._screened: Screened | None = None
        self._latest_opening_sum = ""
        self._ranges: dict[str, Range] = {}
        self._discrete: set[str] = set()
        self._is_trimmed = False
        self._numbers = 0
        """Released so far, as the rule of released numbers counts them."""
        self._is_exact_rehearsal = isinstance(connection, InProcessConnection) and not self.study.is_blurred

    @property
    def scales(self) -> Scales:
        if self._scales is None:
            raise InputError("the columns' scales have not been summed; for the row count, call sum() and read .rows")
        return self._scales

    @property
    def rows(self) -> int:
        """How many rows the analysis reads, at all sites together."""
        return self.flow.rows if self.flow else self.scales.rows

    @property
    def trimmed(self) -> int | None:
        """How many outliers the sites set aside, if `trim` has asked them to."""
        return self.flow.trimmed if self.flow and self._is_trimmed else None

    @property
    def sites_taking_part(self) -> int:
        return int(self.coverage.held.any(axis=1).sum()) - self.sites_without_rows

    def trim(self) -> None:
        """Have each site set its outliers aside. This comes before the first sum."""
        self._is_trimmed = True

    def screen(
        self,
        following: Sequence[type[Statistic]],
        screening: Screening | None,
        partial_sites: bool = True,
        moments: Sequence[Moment] = (),
        split: Split | None = None,
        ranges: RangeChecks | None = None,
        discrete: bool = False,
        complete_in: Columns | None = None,
        outcomes: Columns = (),
    ) -> None:
        """Check that the `following` statistics may be asked for; then run the small sums, and refuse bad data.

        Args:
            screening: The sum of the columns' scales, if the method needs them.
            moments: Those that the method may go on to ask for.
            split: The models that the method will fit, and their subgroups.
            discrete: Find out what `is_discrete` needs.
            complete_in, outcomes: See `AnalysisPlan`.
        """
        self.coverage = coverage = Coverage.of(self.study, self.variables, partial_sites)
        for kind in following:
            self.study.encoding(kind.name)
            coverage.check_readable(check_version(self.study, kind).name, (), kind.kinds)
        if complete_in is None:
            Coverage.of(self.study, self.variables).check_pairs()  # which names just the columns that are lacking
            coverage.check_pairs()
        plan = AnalysisPlan(
            partial_sites,
            complete_in,
            tuple(dict.fromkeys([Moment(2), *moments])) if moments and self.study.rules.max_row_share < 1 else (),
            any(kind.sums_cumulants for kind in following),
            bool(screening and screening.pooled),
            split,
            outcomes=outcomes,
        )
        flow = self._sum_flow(plan)
        plan = replace(plan, too_rare=self._find_too_rare(flow, plan) if self.study.is_blurred else TooRare())
        counts = Counts(flow, plan, tuple(ranges or ()), discrete)
        self._sum_counts(counts, ranges or {})
        self._sum_tails(counts)
        if screening:
            self._enforce(screening)
            self._scales = screening.scales(self._ask(screening), coverage)
        # Programs find the method's own sums from the second entry on, however many the screening took.
        what, numbers = zip(*((release.what, release.numbers) for release in self._released), strict=True)
        self._released = [Release("; ".join(what), sum(numbers), self.variables)]
        self._note_coverage(plan)

    def sum(self, statistic: Statistic) -> Total:
        """Return the sites' total of a statistic. The screening's sums come before the first."""
        if not self.is_open:
            raise InputError("this session has ended; ask for every sum inside its `with` block")
        # As a site will read it, so that a slip costs no sum.
        statistic = type(statistic).from_params(statistic.params())
        self.coverage.check_readable(statistic.name, statistic.columns(), statistic.kinds)
        if not self._released:
            moments = [Moment(*moment) for moment in [statistic.moment()] if moment]
            partial_sites = statistic.takes_partial_sites()
            screening = Screening(False, False, partial_sites) if moments else None
            self.screen([type(statistic)], screening, partial_sites, moments)
        self._enforce(statistic)
        return self._ask(statistic)

    def may_release(self, statistic: Statistic | None, more: int = 0) -> bool:
        """Apply the rule of released numbers to a statistic, with `more` numbers that would have to follow it."""
        assert self._screened is not None
        proposal = self._proposal(statistic)
        proposal = dataclasses.replace(proposal, numbers=proposal.numbers + more)
        return self._screened.of(ReleasedNumbers).objection(proposal) is None

    def can_afford(self, kind: type[Statistic], sums: int) -> bool:
        """Say whether the budget has so many sums left. Those that were made of these columns before may be free."""
        budget, most = self._connection.budget, self.study.max_sums
        is_repeat = self.variables in largest_releases(self._connection.history, self.study.hash, kind.name)
        return is_repeat or most is None or sums <= (most if budget is None else budget.left)

    def objection(self, statistic: Statistic, is_strict: bool = False) -> InputError | None:
        """Return why `sum` would refuse a statistic, if it would.

        With `is_strict`, a rule counts even where an exact rehearsal would only warn of it.
        """
        for rule, objection in objections(self._proposal(statistic), self._screened):
            if is_strict or rule.is_always_enforced or not self._is_exact_rehearsal:
                return objection
        return None

    def dominated(self, statistic: Statistic) -> Flags:
        """Mark the columns in which an extreme value forbids this statistic."""
        moment = statistic.moment()
        if self._screened is None or moment is None or self._is_exact_rehearsal:
            return np.zeros(len(self.variables), bool)
        return self._screened.of(ExtremeValues).dominated_columns(self._screened.plan, Moment(*moment))

    def allows(self, kind: type[Statistic]) -> bool:
        return kind.name in self.study.statistics

    def contributors(self, at: Indices) -> Indices:
        """Count the sites that add to each cell. Which columns a site without rows holds is not known."""
        return np.maximum(self.coverage.contributors(at) - self.sites_without_rows, 1)

    @property
    def site_counts(self) -> Contributors:
        """At how many sites each column varies, and each level or part occurs."""
        assert self._screened is not None
        return self._screened.of(Contributors)

    def present_levels(self, name: str) -> list[int]:
        """List the positions of those of a column's levels that anyone has."""
        return self.site_counts.present_levels(self.coverage, name)

    def is_binary(self, name: str) -> bool:
        """Of a column whose range was screened."""
        return not self._ranges[name].is_not_binary

    def is_discrete(self, name: str) -> bool:
        """Say whether a column has levels, or at most sites has few values or a heap on one, such as a floor."""
        return self.coverage.schema.of(name).kind != "number" or name in self._discrete

    def result(self, method: str, *findings: ContentSection) -> Result:
        """Return a result that holds these sections, and all that the session has released and noted."""
        return Result(method=method, extra_sections=findings, **self.facts())

    def facts(self, rows: int | None = None, sites: int | None = None) -> dict[str, Any]:
        """Return the fields that every result has.

        Args:
            rows, sites: Those behind the result, if some sites' rows were of no use to the method.
        """
        study, flow, caveats = self.study, self.flow, [*self.caveats, *self._connection.caveats]
        rules = {"min_contributors": study.min_contributors, **vars(study.rules)}
        rows = self.rows if rows is None else rows
        return {
            "variables": list(self.variables),
            "rows": rows,
            "dropped": flow and flow.dropped,
            "left_out": flow and flow.all_rows - flow.dropped - rows,
            "sites": self.sites_taking_part if sites is None else sites,
            "warnings": self.warnings,
            "notes": self.notes,
            "disclosure": dataclasses.replace(
                Disclosure.of(study, self._released, study.site_names, caveats, self._connection.budget),
                rules=tuple(f"{name} {value}" for name, value in rules.items()),
                date=date.today().isoformat(),
                command=self.command,
            ),
        }

    def _sum_flow(self, plan: AnalysisPlan) -> PatientFlow:
        asked, least = FlowCounts(plan), self.study.min_contributors
        self.flow = flow = asked.read(self._ask(asked))
        sites = int(self.coverage.held.any(axis=1).sum())
        self.sites_without_rows = sites - flow.sites
        if flow.sitting_out:
            lacking = (
                f"{flow.sitting_out} of the {sites} sites had fewer than {self.study.rules.min_rows} complete rows"
            )
        else:
            lacking = f"{self.sites_without_rows} of the {sites} sites had no complete row"
        if self.sites_without_rows and flow.sites < least:
            raise InputError(
                f"rule of contributors per cell: {lacking} of {quoted(self.variables)}, which leaves fewer than "
                f"{least} sites; use columns with fewer missing values, or lower "
                + setting("min_rows" if flow.sitting_out else "min_contributors"),
                "too-few-rows",
            )
        if self.sites_without_rows:
            self.warnings.append(f"{lacking}, and {'sat out' if flow.sitting_out else 'so added nothing'}")
        return flow

    def _find_too_rare(self, flow: PatientFlow, plan: AnalysisPlan) -> TooRare:
        asked = Counts(flow, plan)
        return find_too_rare(asked.read(self._ask(asked), self.coverage), self.coverage)

    def _sum_counts(self, counts: Counts, checks: RangeChecks) -> None:
        coverage, plan, least = self.coverage, counts.plan, self.study.rules.min_differing
        total = self._ask(counts)
        self._screened = counts.read(total, coverage)
        if counts.discrete:
            holders = self.contributors(cells(len(self.variables), 1))
            self._discrete = set(compress(self.variables, 2 * total.value["discrete"] > holders))
        for (name, check), sites in zip(checks.items(), total.value["ranges"], strict=True):
            self._ranges[name] = Range(*(sites > 0).tolist())
            if check:
                check(self._ranges[name])
        if plan.split:
            check_fittable(coverage, plan.split, self.site_counts)
        if not plan.keeps_incomplete_rows:
            self._numbers += len(self.variables) if least else 0  # the people who differ; the rest are counts of sites
            # Pooled, a column that differs only between sites is of use, but no one in it differs from their site.
            if (constant := np.equal(self.site_counts.varying, 0)).any() and (least or not plan.is_pooled):
                raise constant_columns(coverage, constant, " within every site")
            check_enough_rows(coverage, self.rows, plan.is_pooled)
            self._enforce(None)

    def _sum_tails(self, counts: Counts) -> None:
        """Where a value stands out at its own site, find out whether it does among all the rows."""
        assert self._screened is not None
        plan = counts.plan
        suspects = self._screened.of(ExtremeValues).columns_needing_tails(
            CUMULANT_VARIANCE if plan.has_cumulants else 0
        )
        candidates = (Tails((self.variables[at],), plan.partial_sites, needs_centre(plan)) for at in suspects)
        if names := tuple(one.names[0] for one in candidates if not self.objection(one)):
            asked = Tails(names, plan.partial_sites, needs_centre(plan))
            counts = replace(counts, plan=replace(plan, tails=asked.read(self._ask(asked), self.coverage)))
            self._screened = counts.read(self._ask(counts), self.coverage)

    def _note_coverage(self, plan: AnalysisPlan) -> None:
        coverage = self.coverage
        if not coverage.held[coverage.held.any(axis=1)].all():
            self.caveats.append("Sites hold different columns, so the row counts per cell can give a site's row count.")
        if idle := [site for site in self.study.site_names if not coverage.held_by(site)]:
            lacking = [name for name in self.variables if any(name not in self.study.columns[site] for site in idle)]
            self.warnings.append(f"site {quoted(idle)} lacks {quoted(lacking)}, and so added nothing")
        if plan.keeps_incomplete_rows:
            return
        if (fewest := coverage.contributors(cells(len(self.variables), 2)).min()) < 3:
            self.caveats.append(f"Some released cells come from {'one site alone' if fewest == 1 else 'two sites'}.")
        if levels := [coverage.label(*level) for level in self.site_counts.levels_at_few_sites(coverage, 3)]:
            self.caveats.append(f"The numbers of {quoted(levels)} come from one or two sites alone.")

    def _enforce(self, statistic: Statistic | None) -> None:
        """Run the rules on a statistic, or on what the counts alone show."""
        for rule, objection in objections(self._proposal(statistic), self._screened):
            if rule.is_always_enforced or not self._is_exact_rehearsal:
                raise objection
            warning = "a deployment would refuse or step down here, by the " + objection.advice
            if warning not in self.warnings:
                self.warnings.append(warning)

    def _proposal(self, statistic: Statistic | None) -> Proposal:
        assert self._screened is not None
        coverage, plan = self.coverage, self._screened.plan
        if statistic is None:
            return Proposal(coverage=coverage, plan=plan, columns=self.variables)
        proposal = statistic.proposal(coverage, plan)
        if statistic.is_screening or statistic.keeps_incomplete_rows:
            return proposal
        return dataclasses.replace(
            proposal,
            numbers=self._numbers + size_of(layout_of(statistic.shape(coverage))),
            largest_releases=largest_releases(self._connection.history, self.study.hash, statistic.name)
            if statistic.accumulates
            else {},
        )

    def _ask(self, statistic: Statistic) -> Total:
        like, params = statistic.shape(self.coverage), statistic.params() | {COLUMNS: self.variables}
        if self._is_trimmed:
            params[TRIMMED] = True
        if self._screened and not isinstance(statistic, Counts):
            params[SCREENED] = msgspec.to_builtins(self._screened)
        if self._latest_opening_sum:
            params[RESTS_ON] = self._latest_opening_sum
        numbers = size_of(layout_of(like))
        if not isinstance(statistic, FlowCounts | Counts | Tails):
            self._numbers += numbers
        total = self._connection.sum(like, statistic.name, params)
        self._latest_opening_sum = total._name or self._latest_opening_sum
        read = self.variables if statistic.is_screening or statistic.keeps_incomplete_rows else statistic.columns()
        self._released.append(Release(statistic.label(), numbers, tuple(read or self.variables)))
        self._note_own_statistic(statistic)
        progress.report("solving")
        return total

    def _note_own_statistic(self, statistic: Statistic) -> None:
        """The built-in methods say for themselves how far their results may be from the pooled ones."""
        if not self.study.is_blurred or statistic.name in BUILT_IN:
            return
        if statistic.uses_weights():
            note = (
                f"Each row has a secret weight near 1 in {statistic.name!r}, so its totals may differ from the pooled "
                "ones by about what a few dozen random patients would add or take away."
            )
        else:
            note = f"{statistic.name!r} does not use the secret weights, so its totals equal the pooled ones exactly."
        if note not in self.notes:
            self.notes.append(note)
