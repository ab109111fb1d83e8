"""The coordinator's side of a private analysis: one noisy sum, with no screening before it and no check after."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from securefed.aggregator.in_process import InProcessConnection
from securefed.analysis.private_table import PrivateStatistic
from securefed.analysis.registry import check_version
from securefed.analysis.screening.scales import Scales
from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.errors import InputError, RefusalError, StudyError, quoted, require
from securefed.option_text import Advice, Option, option
from securefed.privacy.guarantee import Guarantee, Privacy
from securefed.protocol.connection import Connection
from securefed.protocol.total import Total
from securefed.tables.cell_contributors import check_contributors
from securefed.tables.coverage import Coverage
from securefed.tables.questions import COLUMNS, Columns
from securefed.tables.rule_settings import Rules
from securefed.tables.study import Study
from securefed.tables.tensor_cells import cells


class PrivateSession(Session):
    """Takes what the analysis may spend, or None for one of the study's shares.

    Attributes:
        terms: The parameters that every private statistic has.
    """

    def __init__(self, connection: Connection, columns: Columns, privacy: Privacy | None) -> None:
        super().__init__(connection, columns)
        self._budget = check_spending(self.study, privacy)
        self._cost = privacy.cost if privacy else self._budget.share
        self.terms: dict[str, Any] = {"cost": self._cost, "release": privacy.release if privacy else ""}
        if privacy is None:
            self.notes.append(f"No ε was named, so it has that of one of the budget's {self._budget.shares} shares.")

    def noisy_sum(self, statistic: PrivateStatistic) -> Total:
        self.coverage = coverage = Coverage.of(self.study, self.variables, statistic.takes_partial_sites())
        holders = coverage.contributors(cells(len(self.variables), 1))
        everywhere = np.asarray(Coverage.of(self.study, self.variables).held.all(axis=0))
        check_contributors(self.study, holders, lambda short: coverage.names(short & ~everywhere))
        if idle := [site for site in self.study.site_names if not coverage.held_by(site)]:
            self.warnings.append(f"site {quoted(idle)} lacks {coverage.names(~everywhere)}, and so added only noise")
        total, params = self._afforded(statistic), statistic.params() | {COLUMNS: self.variables}
        if time := self._connection.first_asked(statistic.shape(coverage), statistic.name, params):
            self.notes.append(
                f"This sum was first asked for at {time}. Sites that answered then have sent the same numbers, free of "
                "charge, so no later change to their tables is in them. To spend on new ones, give another "
                + Advice("release= in Privacy", "--release", (Option("release"),))
                + "."
            )
        return total

    def count_rows(self, rows: float, noise_std: float, spans: Matrix | None = None) -> None:
        """Take the noisy row count, and roughly how widely each column ranges."""
        exponents = [] if spans is None else np.round(np.log2(spans)).astype(int).tolist()
        self._scales = Scales(max(round(rows), 0), np.full(len(self.variables), rows), None, exponents)
        self.notes.append(f"The count of rows has noise in it too, of about ±{noise_std:,.0f}.")

    def take_as_discrete(self, names: Iterable[str]) -> None:
        self._discrete.update(names)

    def present_levels(self, name: str) -> list[int]:
        return list(range(self.coverage.level_count(name)))

    def facts(self, rows: int | None = None, sites: int | None = None) -> dict[str, Any]:
        facts = super().facts(rows, sites)
        guarantee = dataclasses.replace(Guarantee.of(self._budget, self._cost), budget=self._connection.privacy_budget)
        caveats = facts["disclosure"].caveats
        if isinstance(self._connection, InProcessConnection):
            guarantee = dataclasses.replace(guarantee, budget=None)
            caveats += ("A rehearsal keeps no budget: each run draws new noise, and spends as much again.",)
        disclosure = dataclasses.replace(facts["disclosure"], rules=(), caveats=caveats, privacy=guarantee)
        return facts | {"disclosure": disclosure}

    def _afforded(self, statistic: PrivateStatistic) -> Total:
        try:
            self.study.encoding(check_version(self.study, type(statistic)).name)
            return self._ask(statistic)
        except RefusalError as refusal:
            if refusal.code != "privacy-budget" or isinstance(self._connection, InProcessConnection):
                raise
            count = f". By the coordinator's count, {self._connection.privacy_budget}"
            raise RefusalError(refusal.advice + count, refusal.code, refusal.site) from None


def check_spending(study: Study, privacy: Privacy | None) -> Privacy:
    """Return the study's budget, if an analysis can have this privacy within it."""
    if (budget := study.privacy) is None:
        raise StudyError("this study is exact, and its sites add no noise; agree on a private one", "not-allowed")
    if privacy is None:
        return budget
    bounds = {name: ends for name, ends in privacy.bounds.items() if name in study.schema}
    differs = {
        "bounds": study.schema.with_bounds(bounds) != study.schema,
        "colluders": privacy.colluders not in (None, budget.colluders),
        "sensitivity": privacy.sensitivity is not None,
    }
    if decided := [name for name, is_other in differs.items() if is_other]:
        raise StudyError(f"with a connection, the study decides {quoted(decided)}; leave that out")
    if not budget.allows(privacy.cost):
        raise StudyError(
            f"ε = {privacy.epsilon:g} at δ = {privacy.delta:g} is more than the study's whole budget, ε = "
            f"{budget.epsilon:g} at δ = {budget.delta:g}; lower " + option("epsilon"),
            "privacy-budget",
        )
    return budget


def refuse_rules(rules: Rules) -> None:
    require("rules", rules, Rules)
    for name in (name for name, usual in vars(Rules()).items() if getattr(rules, name) != usual):
        raise StudyError(
            "under privacy no rule on rows applies, since a refusal would show something of them; leave "
            + option(name)
            + " out"
        )


def refuse_exact_only(used: Mapping[Advice, object], fix: str = "leave it out") -> None:
    """Take the options that have no private form, each with whether it was given."""
    for what in (what for what, is_used in used.items() if is_used):
        raise InputError(what + f" cannot be private yet, and nothing exact is run in its place; {fix}", "not-allowed")
