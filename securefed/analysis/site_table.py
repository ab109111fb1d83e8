"""A site's side of every analysis: from a question to the rows that it reads, and on to its statistic."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from securefed.analysis import verdicts
from securefed.analysis.counts import Counts, Screened
from securefed.analysis.extremes import Moment, dominating
from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.screening import Screening
from securefed.analysis.statistic import Statistic
from securefed.analysis.strays import exposed, strays
from securefed.arrays import Flags
from securefed.errors import InputError, quoted, warn
from securefed.federation.data import digest_of_arrays
from securefed.federation.history import Columns
from securefed.federation.layout import size_of
from securefed.federation.messages import REFUSALS, SCREENED, TRIMMED, Question
from securefed.federation.people.guard import ALLOW_ANOTHER, RowRequest
from securefed.federation.policy import Basis, Policy, check_release
from securefed.federation.study import Study
from securefed.files import concerning
from securefed.names import key
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows, not_allowed, row_bytes
from securefed.tables.table import Table


class SiteTable:
    """Answers questions from one site's table.

    Args:
        label: What messages call the table. Without one it is in a rehearsal, where its warnings have been shown.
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
        self._study, self._site, self._table = study, site, table
        self._label, self._max_dropped, self._examined = label, max_dropped, set[Columns]()
        self._statistics = {kind.name: kind for kind in statistics}
        self.latest: tuple[Statistic, Rows] | None = None
        self._kept: Rows | None = None
        """The last question's rows, with the means and products that have been worked out for them."""
        self._strays: dict[Columns, Flags] = {}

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
        self.latest, screened = None, self._screened(question, statistic, coverage, policy)
        if not coverage.held_by(self._site):
            return statistic.shape(coverage), None
        wanted = self.complete(tuple(statistic.columns()) if statistic.keeps_gaps else coverage.held_by(self._site))
        if statistic.keeps_gaps:
            wanted = wanted if statistic.columns() else np.ones_like(wanted)
            wanted = wanted & set(statistic.columns()).issubset(self._table.columns)
        trimmed = None
        if TRIMMED in question.params:
            if self._study.edition == 1 or statistic.keeps_gaps:
                raise not_allowed("rows cannot be trimmed in this study, or for this statistic")
            wanted = wanted & ~(trimmed := self._stray_rows(coverage))
        if policy.sits_out(int(wanted.sum())):
            return statistic.sitting_out(coverage), None
        rows = self._rows(coverage, statistic, policy, wanted, trimmed)
        if screened and not self._is_rehearsal and (moment := statistic.moment()):
            dominated = dominating(rows, Moment(*moment), screened.tails)
            if objection := verdicts.extreme_values(coverage, dominated, statistic):
                raise objection
        self.latest = statistic, rows
        return statistic.compute(rows), None

    def examine(self, columns: Columns) -> None:
        """Warn, once, of the rows that these columns' gaps cost. Raise if they cost too many."""
        if self._label is not None and columns not in self._examined:
            with concerning(self._label):
                warnings = self._table.gap_warnings(columns, self._max_dropped)
            self._examined.add(columns)
            for warning in warnings:
                warn(f"{self._label}: " + warning)

    def complete(self, named: Columns) -> Flags:
        """Mark the rows that have no gap in those of the named columns that this site holds; by default in all."""
        keys = set(map(key, named))
        return self._table.is_complete([name for name in self._table.columns if not keys or key(name) in keys])

    def _screened(
        self, question: Question, statistic: Statistic, coverage: Coverage, policy: Policy
    ) -> Screened | None:
        """Apply the rules that rest on totals over all sites, which the coordinator passes on."""
        if self._study.edition == 1 or statistic.is_screening or statistic.keeps_gaps:
            return None
        try:
            screened = msgspec.convert(question.params.get(SCREENED), Screened)
        except msgspec.ValidationError:
            raise InputError(REFUSALS["unscreened"], "unscreened") from None
        verdicts.check_rare_values(coverage, screened)
        for objects in (verdicts.thin_columns, verdicts.in_parts):
            if not self._is_rehearsal and (objection := objects(coverage, screened, statistic)):
                raise objection
        if statistic.counted_with and (earlier := policy.earlier_equations(question, statistic.counted_with)):
            load = verdicts.equations(coverage, screened.column_rows, size_of(question.layout), earlier)
            check_release(self._study, *load)
        if not isinstance(statistic, Screening):
            earlier = policy.largest_releases(statistic.name) if statistic.accumulates else {}
            for load in verdicts.loads(coverage, screened.column_rows, size_of(question.layout), earlier):
                check_release(self._study, *load)
        return screened

    def _stray_rows(self, coverage: Coverage) -> Flags:
        if (columns := coverage.held_by(self._site)) not in self._strays:
            self._strays = {columns: strays(self._table, coverage.schema, columns, self.complete(columns))}
        return self._strays[columns]

    def _rows(
        self, coverage: Coverage, statistic: Statistic, policy: Policy, wanted: Flags, aside: Flags | None
    ) -> Rows:
        table, columns = self._table, coverage.held_by(self._site)
        if not statistic.keeps_gaps:
            self.examine(columns)
        # Where gaps are kept, the sums of a column that has some use other rows than the rest.
        present = {name: wanted & table.is_complete([name]) for name in columns if statistic.keeps_gaps}
        gappy = [name for name in present if not np.array_equal(present[name], wanted)]
        chosen, exposing = [wanted, *map(present.__getitem__, gappy)], dict[int, Flags]()
        if table.traits:
            named = [columns, *((*statistic.columns(), name) for name in gappy)]
            requests = [self._request(coverage, statistic, *pair) for pair in zip(named, chosen, strict=True)]
            order = (statistic.moment() or (0, 0))[0]
            requests = [replace(request, trimmed=aside, order=order) for request in requests]
            chosen, other_orders = policy.usable_rows(requests, lambda: self._basis)
            if any(other_orders.values()) and not statistic.keeps_gaps:
                chosen[0], exposing = self._guard_strays(coverage, policy, requests[0], chosen[0], other_orders)
        used, trimmed = chosen[0], 0 if aside is None else int(aside.sum())
        withheld = int(wanted.sum() - used.sum())
        policy.check_rows(int(used.sum()), columns, withheld)
        if withheld and statistic.is_screening and not (isinstance(statistic, Counts) and statistic.tails):
            warn(
                f"{self._label}: {withheld:,} of the complete rows were withheld, since an earlier answer used nearly "
                "the same ones"
            )
        is_same = self._kept and self._kept.coverage is coverage and np.array_equal(self._kept.used, used)
        if not (self._kept and is_same and (self._kept.withheld, self._kept.trimmed) == (withheld, trimmed)):
            self._kept = Rows(coverage, self._site, table, used, policy.check_holders, withheld, trimmed)
        self._kept.usable = {
            name: own[used] for name, own in (present | dict(zip(gappy, chosen[1:], strict=True))).items()
        }
        self._kept.exposed = {order: self._kept.spread(marked) for order, marked in exposing.items()}
        return self._kept

    def _guard_strays(
        self, coverage: Coverage, policy: Policy, request: RowRequest, used: Flags, other_orders: Mapping[str, int]
    ) -> tuple[Flags, dict[int, Flags]]:
        """Apply the rule of extreme values to the strays, by which this total differs from an earlier one.

        Return the rows to use, and by order the columns whose products would show a stray.
        """
        columns, stray = coverage.held_by(self._site), self._stray_rows(coverage)
        differing, ordinary = stray & used if request.trimmed is None else stray, self.complete(columns) & ~stray
        earlier = np.array([other_orders[name] for name in columns])
        marked = {
            order: (earlier >= order) & exposed(self._table, columns, differing, ordinary, self._study, order)
            for order in (range(2, earlier.max() + 1) if differing.any() else ())
        }
        if not np.any(marked.get(2, False)):
            return used, marked
        if request.trimmed is None and self._study.rules.close_rows != "refuse":
            return policy.usable_rows([replace(request, wanted=request.wanted & ~stray)], lambda: self._basis)[0][0], {}
        raise InputError(
            f"rule of extreme values: a stray in {quoted(compress(columns, marked[2]))} could be read from a trimmed "
            "and an untrimmed total together; keep to the earlier choice, or " + ALLOW_ANOTHER,
            "other-trimming",
        )

    def _request(self, coverage: Coverage, statistic: Statistic, columns: Columns, wanted: Flags) -> RowRequest:
        table, traits, sites = self._table, self._table.traits, self._study.site_names
        assert traits is not None
        holders = zip(coverage.variables, coverage.held.T, strict=True)
        return RowRequest(
            traits.row_hashes,
            traits.identifier_hashes,
            dict(zip(table.columns, table.values.T, strict=True)),
            traits.unread,
            wanted,
            {name: list(compress(sites, held)) for name, held in holders if name in columns},
            (statistic.name, statistic.weighting()),
        )

    @property
    def _is_rehearsal(self) -> bool:
        """There the coordinator, in this same process, warns of what a deployment would refuse."""
        return self._label is None

    @cached_property
    def _basis(self) -> Basis:
        table, complete = self._table, self.complete(())
        contents = np.sort(row_bytes([table.column(name) for name in sorted(table.columns, key=key)]))
        return Basis(
            digest_of_arrays(column[complete] for column in table.values.T), hashlib.sha256(contents.tobytes()).digest()
        )
