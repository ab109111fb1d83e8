"""A site's side of an analysis of linked tables."""

from __future__ import annotations

import hashlib
import hmac
import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import msgspec
import numpy as np

from securefed.analysis.linked import matching, own_columns, selection
from securefed.analysis.linked.own_columns import Findings
from securefed.analysis.linked.plan import MOST_COEFFICIENTS, Layout, MomentPlan, marks_of_flags
from securefed.analysis.linked.questions import Combining, Matching, Moments, Multiplying, parameters
from securefed.analysis.protection import guards_totals
from securefed.analysis.row_selection import RowSelector
from securefed.analysis.screening.needs import Range
from securefed.analysis.terms import Term, terms_of
from securefed.array_types import Flags, Indices
from securefed.disclosure.released_numbers import ReleasedNumbers
from securefed.disclosure.rule import Proposal
from securefed.disclosure.table_history import EarlierAnswers
from securefed.errors import InputError, ProtocolError
from securefed.forking import cached_property
from securefed.multiplication import combinations
from securefed.multiplication.inner_products import Multiplier, Progress
from securefed.multiplication.masks import Masks
from securefed.multiplication.ring import Residues
from securefed.option_text import option
from securefed.protocol.data import AnswerContext
from securefed.protocol.policy import DataDigests, data_changed
from securefed.protocol.preparation import Round
from securefed.protocol.question import Question, packed
from securefed.tables.coverage import Coverage
from securefed.tables.questions import (
    COMBINATIONS,
    FEW_COMPLETE,
    MATCHING,
    MOMENTS,
    MULTIPLICATION,
    Columns,
    columns_of,
)
from securefed.tables.rows import not_allowed
from securefed.tables.study import Study
from securefed.tables.table import Table

_POSITION = np.dtype("<u4")


class _Workspace(msgspec.Struct):
    """What a site keeps from one message of an analysis to the next."""

    table_digest: bytes
    variables: Columns
    rows: bytes = b""
    """The positions of the rows that are analysed. Before the matching, those of the tags that were sent."""
    counts: matching.MatchCounts | None = None
    findings: dict[str, Findings] = {}
    centres: dict[str, float] = {}
    plan: MomentPlan | None = None
    progress: Progress = msgspec.field(default_factory=Progress)
    is_multiplied: bool = False
    masked_share: bytes = b""
    """The answer to the latest question for combinations."""
    prepared: bytes = b""
    """The hash of the latest question whose preparation is complete."""

    @property
    def positions(self) -> Indices:
        return np.frombuffer(self.rows, _POSITION)


class LinkedTable:
    """Answers the questions about linked tables from one site's table. `SiteTable` describes the arguments."""

    def __init__(
        self,
        study: Study,
        site: str,
        table: Table,
        private_key: bytes,
        label: str | None = None,
        max_dropped: float = 0.5,
        in_one_process: bool = False,
    ) -> None:
        assert table.link_keys is not None
        assert study.key_holder is not None
        # Sorted, so that saving the same rows in another order changes no bit of any answer.
        order = np.argsort(table.link_keys)
        self._link_keys = table.link_keys[order]
        self.table = replace(table, values=np.asfortranarray(table.values[order]), link_keys=self._link_keys)
        self.selector = RowSelector(site, self.table, label, max_dropped)
        self._study, self._site, self._private_key, self._max_dropped = study, site, private_key, max_dropped
        self._number = study.site_names.index(site)
        self._others = [name for name in study.site_names if name != site]
        self._dealer = study.key_holder.name
        self._is_guarded = guards_totals(study, in_one_process)

    def digests(self, question: Question) -> DataDigests:
        return DataDigests(self._digest)

    def prepare(self, this_round: Round) -> None:
        question = this_round.question
        if question.statistic == MATCHING and this_round.number == 0:
            workspace = _Workspace(self._digest, self._variables(question))
        else:
            workspace = self._workspace(this_round.workspace, question)
        play = {MATCHING: self._match, MULTIPLICATION: self._multiply, COMBINATIONS: self._combine}
        if play[question.statistic](this_round, workspace):
            workspace.prepared = question.hash()
        this_round.workspace = packed(workspace)

    def answer(self, question: Question, context: AnswerContext) -> tuple[Any, None]:
        workspace = self._workspace(context.workspace, question)
        if question.statistic != MOMENTS and workspace.prepared != question.hash():
            raise ProtocolError("the sum was asked for before its preparation had finished; run the analysis again")
        if question.statistic == MATCHING:
            return self._findings(parameters(question, Matching), workspace), None
        plan, share = _share(workspace)
        if question.statistic == MULTIPLICATION:
            return share[:, marks_of_flags(plan.cells, parameters(question, Multiplying).flags)], None
        if question.statistic == COMBINATIONS:
            length = len(plan.cells) + parameters(question, Combining).count
            return plan.ring.from_bytes(workspace.masked_share, length), None

        opening = parameters(question, Moments).opening
        is_opened = opening.marks(plan.cells)
        self._check_rules(workspace, plan, opening.order)
        context.charge.numbers = int(is_opened.sum())
        proposal = Proposal(
            coverage=Coverage.of(self._study, workspace.variables),
            numbers=context.charge.numbers,
            largest_releases=EarlierAnswers(context).largest_releases(MOMENTS),
        )
        if objection := ReleasedNumbers([len(workspace.positions)]).objection(proposal):
            raise objection
        return share[:, is_opened], None

    # Each of the next three methods plays one round, and returns whether the question is then prepared.

    def _match(self, this_round: Round, workspace: _Workspace) -> bool:
        own = self._own(workspace.variables)
        part_of_key = hmac.digest(self._private_key, self._digest, "sha256")
        if this_round.number == 0:
            self.selector.examine(own)
            this_round.send(self._others, part_of_key)
        elif this_round.number == 1:
            parts = {**this_round.received, self._site: part_of_key}
            key = matching.joint_key([parts[site] for site in self._study.site_names])
            tags = matching.tags_of(key, self._link_keys)
            tag_list, rows = matching.tag_list(tags, self.table.is_complete(own))
            workspace.rows = rows.astype(_POSITION).tobytes()
            this_round.send([self._dealer], packed(tag_list))
        elif this_round.number == 3:
            matches = matching.decode(this_round.received.get(self._dealer, b""), matching.Matches)
            self._check_dropped(matches.counts)
            rows = matching.used_rows(matches, workspace.positions)
            workspace.rows, workspace.counts = rows.tobytes(), matches.counts
            workspace.findings, workspace.centres = own_columns.examine(self._matched(workspace), self._study)
        return this_round.number >= 3

    def _multiply(self, this_round: Round, workspace: _Workspace) -> bool:
        asked = parameters(this_round.question, Multiplying)
        if this_round.number == 0:
            self._check_plan(asked, workspace)
            workspace.plan = asked.plan
        layout = Layout.of(asked.plan, self._study)
        multiplier = Multiplier(
            layout.multiplication(len(workspace.positions)),
            self._number,
            this_round.seed_with(self._dealer),
            partial(_monomials, self.table, workspace, layout, self._number),
            workspace.progress,
        )
        received = this_round.received
        from_sites = {number: received.get(site, b"") for number, site in enumerate(self._study.site_names)}
        message = multiplier.run_round(this_round.number, from_sites, received.get(self._dealer, b""))
        if message is not None:
            this_round.send(self._others, message)
        workspace.is_multiplied = message is None
        return workspace.is_multiplied

    def _combine(self, this_round: Round, workspace: _Workspace) -> bool:
        plan, share = _share(workspace)
        count = parameters(this_round.question, Combining).count
        if not plan.allows_combinations or count * len(plan.cells) > MOST_COEFFICIENTS:
            raise not_allowed("they ask for too many combinations, or for some that the ring has no room for")
        masks, received = Masks(plan.ring, this_round.seed_with(self._dealer)), this_round.received
        if this_round.number == 0:
            masked = combinations.mask_share(masks, share, count, received.get(self._study.coordinator.name, b""))
        else:
            masked = plan.ring.from_bytes(workspace.masked_share, len(plan.cells) + count)
            is_last_site = self._site == self._study.site_names[-1]
            masked = combinations.add_dealt_share(masks, masked, count, is_last_site, received.get(self._dealer, b""))
        workspace.masked_share = plan.ring.to_bytes(masked)
        return this_round.number == 1

    # The checks

    def _variables(self, question: Question) -> Columns:
        variables = columns_of(question)
        if not (variables and set(variables) <= set(self._study.holding)):
            raise not_allowed("a question about linked tables must name columns of the study")
        return variables

    def _workspace(self, saved: bytes, question: Question) -> _Workspace:
        workspace = matching.decode(saved, _Workspace)
        if workspace.table_digest != self._digest:
            raise data_changed()
        if self._variables(question) != workspace.variables:
            raise not_allowed("they name other columns than those for which the patients were matched")
        return workspace

    def _check_dropped(self, counts: matching.MatchCounts) -> None:
        dropped = counts.matched - counts.complete
        if dropped > self._max_dropped * counts.matched and counts.matched >= self._study.rules.min_rows:
            raise InputError(
                f"missing values at some site would drop {dropped:,} of the {counts.matched:,} matched patients; leave "
                "out a column with many missing values, or accept the loss with " + option("max_dropped", 1),
                FEW_COMPLETE,
            )

    def _check_plan(self, asked: Multiplying, workspace: _Workspace) -> None:
        terms = asked.plan.terms
        if workspace.counts is None or workspace.plan is not None or not workspace.rows:
            raise not_allowed("an analysis multiplies once, after enough patients have been matched")
        if not set(terms) <= set(terms_of(Coverage.of(self._study, workspace.variables))):
            raise not_allowed("a term is not one of the question's")
        measurements = [Term(name) for name, found in workspace.findings.items() if not found.has_two_values]
        for factor, term in enumerate(terms, start=1):
            if term in measurements and factor in asked.flags:
                raise not_allowed("they call a measurement a flag")
        self._check_rules(workspace, asked.plan, order=2)

    def _check_rules(self, workspace: _Workspace, plan: MomentPlan, order: int) -> None:
        """Apply the rules to this site's own columns. Only the coordinator can apply them across sites."""
        findings = workspace.findings
        if objection := own_columns.rare_values(findings, self._study):
            raise objection
        if self._is_guarded and (objection := own_columns.objection_to_order(findings, order, self._study)):
            raise objection
        if self._study.is_blurred and any(plan.noise < found.noise_for(order) for found in findings.values()):
            raise not_allowed("the weights have too little noise for this site's columns")

    # The table

    def _own(self, variables: Columns) -> Columns:
        return tuple(name for name in variables if name in self.table.columns)

    def _is_used(self, workspace: _Workspace) -> Flags:
        is_used = np.zeros(len(self.table.values), bool)
        is_used[workspace.positions] = True
        return is_used

    def _matched(self, workspace: _Workspace) -> Table:
        return self.table.select(self._own(workspace.variables), self._is_used(workspace))

    def _findings(self, asked: Matching, workspace: _Workspace) -> dict[str, Any]:
        coverage, counts = Coverage.of(self._study, workspace.variables), workspace.counts
        assert counts is not None
        answer, matched = asked.zeros(coverage), self._matched(workspace)
        is_used = self._is_used(workspace)
        if self._number == 0:
            answer["at each site"] += counts.at_each_site
            answer["counts"] += counts.at_any_site, counts.matched, counts.complete
        for name, found in workspace.findings.items():
            answer["findings"][coverage.variables.index(name)] = found
            if found.is_rare:
                continue
            is_selective = selection.differs(self.table, name, is_used, self._study.rules.min_differing)
            answer["is selective"][coverage.variables.index(name)] = is_selective
            if name in asked.ranges:
                answer["ranges"][asked.ranges.index(name)] = Range.of(matched.column(name))
            for at, (category, level) in enumerate(coverage.levels):
                if category == name:
                    answer["has level"][at] = (matched.column(name) == level).any()
        return answer

    @cached_property
    def _digest(self) -> bytes:
        in_order = self.table.select(sorted(self.table.columns))
        values = np.nan_to_num(in_order.values + 0.0, nan=np.inf)  # -0.0 and NaN each have several bit patterns
        patients = "\n".join(self._link_keys.tolist()).encode(errors="surrogatepass")
        return hashlib.sha256(replace(in_order, values=values).digest + patients).digest()


def _share(workspace: _Workspace) -> tuple[MomentPlan, Residues]:
    """Return the plan that was multiplied, and the site's share of each of its cells."""
    plan = workspace.plan
    if plan is None or not workspace.is_multiplied:
        raise not_allowed("they ask for moments before the multiplication")
    return plan, plan.ring.from_bytes(workspace.progress.total, len(plan.cells))


def _monomials(table: Table, workspace: _Workspace, layout: Layout, site: int, rows: slice) -> Residues:
    """Return a site's input to the multiplication: its terms as integers, and the products that it can make alone."""
    plan, positions, monomials = layout.plan, workspace.positions[rows], layout.columns_of(site)
    factors = {}
    for factor in {factor for monomial in monomials for factor in monomial}:
        name, level = plan.terms[factor - 1]
        column = table.column(name)[positions]
        values = column - workspace.centres[name] if level is None else column == level
        steps_per_unit = math.ldexp(plan.norm, -workspace.findings[name].exponent)
        factors[factor] = plan.ring.of(np.rint(values * steps_per_unit).astype(np.int64))
    ones = plan.ring.zeros(len(positions)) + 1
    columns = plan.ring.zeros(len(monomials), len(positions))
    for at, monomial in enumerate(monomials):
        columns[:, at] = reduce(plan.ring.times, [factors[factor] for factor in monomial] or [ones])
    return columns
