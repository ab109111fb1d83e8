"""The coordinator's side of an analysis of linked tables."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from securefed import progress
from securefed.analysis import wording as general_wording
from securefed.analysis.linked import own_columns, weights, wording
from securefed.analysis.linked.across_sites import FlagCounts, Residuals
from securefed.analysis.linked.matching import MatchCounts
from securefed.analysis.linked.moments import LinkedMoments
from securefed.analysis.linked.own_columns import Findings
from securefed.analysis.linked.plan import (
    MAX_TERMS,
    MOST_COEFFICIENTS,
    MOST_TERMS_IN_FULL,
    Layout,
    MomentPlan,
    Opening,
    marks_of_flags,
)
from securefed.analysis.linked.questions import Combining, Matching, Moments, Multiplying
from securefed.analysis.linked.result_noise import ResultNoise
from securefed.analysis.profile import Profile
from securefed.analysis.screening.needs import Range
from securefed.analysis.screening.scales import BlurSize, Scales, collinear_columns
from securefed.analysis.session import Session
from securefed.analysis.terms import Term, terms_of
from securefed.arithmetic.nested import layout_of, size_of
from securefed.array_types import Matrix
from securefed.crypto.stream import new_seed
from securefed.disclosure.released_numbers import ReleasedNumbers
from securefed.disclosure.rule import Proposal
from securefed.errors import InputError, ProtocolError
from securefed.forking import cached_property
from securefed.multiplication import combinations
from securefed.multiplication.ring import Residues
from securefed.option_text import option
from securefed.protocol.connection import Connection
from securefed.protocol.released import Release
from securefed.results.remarks import Remark
from securefed.tables.collinearity import SINGULAR, collinear
from securefed.tables.coverage import Coverage
from securefed.tables.questions import COLUMNS, COMBINATIONS, MATCHING, MOMENTS, MULTIPLICATION, Columns

MAX_TRAFFIC = 4e9
"""By default, the most bytes that a multiplication may send for the full tensors."""


class LinkedSession(Session):
    """Call `match`, then `multiply`, and then `open` or `combine` for the moments that the method needs.

    Args:
        max_traffic: If the full tensors would send more bytes than this, only the moments of pairs are computed.

    Attributes:
        findings: What each column's site has found in it.
        moments, opened: The moments that have been opened so far, and which those are.
        flags: Counts the patients by the levels of the flags and categories.
    """

    findings: dict[str, Findings]
    moments: LinkedMoments
    flags: FlagCounts
    _outliers: dict[str, float]

    def __init__(self, connection: Connection, columns: Columns, max_traffic: float = MAX_TRAFFIC) -> None:
        super().__init__(connection, columns)
        self._connection, self._max_traffic = connection, max_traffic
        self.opened = Opening()
        self._released: dict[str, Release] = {}
        self._waived: list[InputError] = []
        self._about_matches: list[Remark] = []
        # In one process the keys are new in every call, and a repeated call should still give the same result.
        own_key = b"" if self._questioner.in_one_process else connection.coordinator.keys.identity
        self._secret = hmac.digest(own_key, b"securefed linked results", "sha256")

    @cached_property
    def coverage(self) -> Coverage:
        """To the methods, linked tables are one table that has every column."""
        by_site = self._questioner.coverage
        return replace(by_site, held=np.ones((1, len(by_site.variables)), bool))

    def match(self, ranges: Columns = ()) -> None:
        """Match the patients, and raise if they are too few, or if a site's own columns break a rule."""
        coverage, study = self.coverage, self.study
        term_count = len(terms_of(coverage))
        if term_count > MAX_TERMS:
            raise InputError(
                f"there are {term_count} columns and levels, and the limit for linked tables is {MAX_TERMS}; choose "
                "fewer with " + option("columns")
            )
        asked = Matching(ranges)
        label = "the counts of matched patients, and each column's rough size, kind and need of noise"
        like = asked.zeros(coverage)
        total = self._ask(MATCHING, asked, like, label, size_of(layout_of(like)))
        total = {name: values.astype(int).tolist() for name, values in total.items()}
        counts = MatchCounts(tuple(total["at each site"]), *total["counts"])
        needed = max(study.rules.min_rows, term_count + 2)
        if counts.complete < needed:
            raise wording.too_few_matches(counts, study, needed)

        selective = list(compress(self.variables, total["is selective"]))
        self._about_matches = wording.about_matches(counts, study, selective)
        self.findings = dict(zip(self.variables, map(Findings._make, total["findings"]), strict=True))
        self._profile = Profile(
            coverage=coverage,
            rows=counts.complete,
            patients=counts.complete,
            matches=counts,
            absent_levels=frozenset(at for at, has in zip(coverage.levels, total["has level"], strict=True) if not has),
            discrete=frozenset(name for name, found in self.findings.items() if found.is_discrete),
            ranges={name: Range(*map(bool, marks)) for name, marks in zip(ranges, total["ranges"], strict=True)},
        )
        if objection := own_columns.rare_values(self.findings, study):
            raise objection
        self.enforce(own_columns.objection_to_order(self.findings, 2, study))

    def plan(self, order: int, allows_combinations: bool) -> MomentPlan:
        """Return the richest plan that the traffic allows, with the noise that opening moments of this order needs."""
        terms = tuple(term for term in terms_of(self.coverage) if self._is_needed(term))
        noise = weights.EXACT
        if self.study.is_blurred:
            noise = max(found.noise_for(order) for found in self.findings.values())
        of_pairs = MomentPlan(terms, False, allows_combinations, noise)
        return of_pairs if self.why_not_full(of_pairs) else msgspec.structs.replace(of_pairs, is_full=True)

    def why_not_full(self, plan: MomentPlan) -> str:
        """Say why this plan cannot have the full tensors, or return "" if it can."""
        if len(plan.terms) > MOST_TERMS_IN_FULL:
            return f"the full tensors are for at most {MOST_TERMS_IN_FULL} columns and levels"
        full = msgspec.structs.replace(plan, is_full=True)
        traffic = Layout.of(full, self.study).multiplication(self.profile.rows).traffic
        if traffic <= self._max_traffic:
            return ""
        limit = option("max_traffic", self._max_traffic)
        return f"the full tensors would send {traffic / 1e6:,.0f} MB, which is more than " + limit

    def multiply(self, plan: MomentPlan) -> None:
        """Have the sites compute their shares of the moments. Only the counts of the flags are opened, and checked."""
        rows, findings = self.profile.rows, self.findings
        moments = self.moments = LinkedMoments(plan, rows, {name: found.exponent for name, found in findings.items()})
        flags = moments.factors_of([term for term in plan.terms if term.level or findings[term.column].has_two_values])
        is_opened = marks_of_flags(plan.cells, flags)
        label = "the sum of the weights, and the counts of each pair of flags"
        moments.add(is_opened, self._open(MULTIPLICATION, Multiplying(plan, flags), int(is_opened.sum()), label))
        if not rows <= moments.total_weight <= rows * plan.largest_weight:
            raise _impossible_moments()
        self.flags = FlagCounts(moments, flags, self.study.rules.min_differing)

        exponents = [moments.scale_exponents[name] for name in self.variables]
        blur = BlurSize(weights.variance(plan.noise))
        self._profile = replace(self.profile, known_scales=Scales(np.full(len(exponents), rows), None, exponents, blur))
        self.enforce(self.flags.objection())

    def open(self, opening: Opening) -> None:
        """Open the covariance and these higher moments, and raise if the columns are collinear."""
        moments = self.moments
        if MOMENTS in self._released and self.opened.includes(opening):
            return
        opening = opening.joined(self.opened)
        is_opened = opening.marks(moments.plan.cells)
        moments.add(is_opened, self._open(MOMENTS, Moments(opening), int(is_opened.sum()), opening.label()))
        self.opened = opening
        scatter = moments.scatter
        if not (scatter.diagonal() > 0).all():
            raise _impossible_moments()
        # Rounding keeps collinear columns slightly apart: by a twelfth of the square of its step.
        rounding = (moments.steps**2 * moments.rows / scatter.diagonal()).max()
        is_collinear = collinear(scatter, max(SINGULAR, rounding))
        if is_collinear.any():
            columns = [moments.terms[at].column for at in np.flatnonzero(is_collinear)]
            raise collinear_columns(self.coverage, np.isin(self.variables, columns))
        if np.linalg.eigvalsh(scatter)[0] <= 0:
            raise _impossible_moments()

    def can_combine(self, count: int) -> bool:
        return count * len(self.moments.plan.cells) <= MOST_COEFFICIENTS

    def combine(self, factors: Sequence[Matrix], label: str) -> Matrix:
        """Return what `LinkedMoments.mean_products` would, without opening the moments or showing the combinations."""
        plan, study = self.moments.plan, self.study
        assert study.key_holder is not None
        coefficients = self.moments.coefficients(factors)
        # Make the coefficients as large as the ring allows, so that rounding them to integers loses nothing.
        norms = np.where(plan.cells == 0, self.profile.rows**0.25, float(plan.norm))
        largest_sums = plan.largest_weight * norms.prod(axis=1)
        scales = plan.ring.largest / 2 / (np.abs(coefficients) @ largest_sums)
        residues = plan.ring.of(np.rint(coefficients * scales[:, None]))

        seed, count = new_seed(), len(coefficients)
        to_parties = dict.fromkeys(study.site_names, combinations.mask_weights(plan.ring, residues, seed))
        to_parties[study.key_holder.name] = seed
        asked = Combining(count, hmac.digest(self._secret, coefficients.tobytes(), "sha256"))
        like = plan.ring.zeros(len(plan.cells) + count)
        total = plan.ring.reduced(self._ask(COMBINATIONS, asked, like, label, count, to_parties).astype(np.int64))
        return np.asarray(plan.ring.to_ints(combinations.unmask(plan.ring, residues, total)).astype(float) / scales)

    @cached_property
    def noise(self) -> ResultNoise:
        """The noise that a result needs. It is known after `check_combinations`."""
        return ResultNoise(self._secret, self.moments, self.flags.upper_values, self.findings, self._outliers)

    # The rules

    def allows_robust_error(self, name: str) -> bool:
        """Say whether a slope on this column may have a robust error. An exact one could show a patient's residual."""
        return self.shows_everything or self.study.is_blurred or self.findings[name].highest_order >= 3

    def waives(self, objection: InputError) -> bool:
        """Say whether a rule only warns, because the caller holds every table and asked for exact totals."""
        if self.shows_everything:
            self._waived.append(objection)
        return self.shows_everything

    def enforce(self, objection: InputError | None) -> None:
        if objection and not self.waives(objection):
            raise objection

    def too_many_numbers(self, plan: MomentPlan, opening: Opening) -> InputError | None:
        proposal = Proposal(coverage=self.coverage, numbers=int(opening.marks(plan.cells).sum()))
        return ReleasedNumbers([self.profile.rows]).objection(proposal)

    def check_combinations(
        self, mean_products: Callable[[Sequence[Matrix]], Matrix], order: int, is_full: bool
    ) -> None:
        """Apply the rules to the terms' residuals on each other. `Residuals.of` explains the arguments."""
        residuals = Residuals.of(self.moments, mean_products, order, is_full)
        self.enforce(residuals.objection(self.study))
        self._outliers = residuals.shares_of_outliers(self.profile.rows) | dict.fromkeys(self.flags.columns, 0)

    def remarks(self) -> list[Remark]:
        return self._about_matches + [general_wording.waived(objection) for objection in self._waived[:1]]

    # The questions

    def _is_needed(self, term: Term) -> bool:
        """A level that no matched patient has is no term, and nor is the first level that some patient has."""
        return term.level is None or term.level in self.profile.present_levels(term.column)[1:]

    def _open(self, statistic: str, asked: msgspec.Struct, cells: int, label: str) -> Residues:
        ring = self.moments.plan.ring
        return ring.reduced(self._ask(statistic, asked, ring.zeros(cells), label, cells).astype(np.int64))

    def _ask(
        self,
        statistic: str,
        asked: msgspec.Struct,
        like: Any,
        label: str,
        numbers: int,
        to_parties: dict[str, bytes] | None = None,
    ) -> Any:
        params = msgspec.to_builtins(asked) | {COLUMNS: self.variables}
        total = self._connection.sum(like, statistic, params, to_parties=to_parties)
        # Each opening of moments includes the earlier ones, and so takes their place in the disclosure.
        self._released[statistic if statistic == MOMENTS else label] = Release(label, numbers, self.variables)
        progress.report("solving")
        return total.value

    def _releases(self) -> list[Release]:
        return list(self._released.values())


def _impossible_moments() -> ProtocolError:
    return ProtocolError(
        "the moments are those of no table, so some party has not followed the protocol; check that all parties run "
        "the same version of securefed, and run the analysis again"
    )
