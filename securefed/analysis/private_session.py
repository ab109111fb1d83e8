"""The coordinator's side of an analysis under differential privacy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from securefed.analysis import wording
from securefed.analysis.private_table import PrivateStatistic
from securefed.analysis.profile import Profile
from securefed.analysis.registry import check_version
from securefed.analysis.screening.scales import Scales
from securefed.analysis.session import Session, normal_quantiles
from securefed.array_types import Matrix
from securefed.errors import InputError, RefusalError, StudyError, quoted, require
from securefed.option_text import option
from securefed.privacy.guarantee import Guarantee, Privacy
from securefed.protocol.connection import Connection
from securefed.protocol.released import Disclosure
from securefed.protocol.total import Total
from securefed.results.remarks import Remark
from securefed.tables.cell_contributors import check_contributors
from securefed.tables.questions import Columns
from securefed.tables.rule_settings import Rules
from securefed.tables.study import Study
from securefed.tables.tensor_cells import cells


class PrivateSession(Session):
    """Makes one noisy sum. There is no screening, because its counts and its refusals would be exact releases.

    Args:
        privacy: What the analysis may spend. None stands for one of the equal shares of the study's budget.

    Attributes:
        cost, release: The parameters that every `PrivateStatistic` takes.
        most_rows: The limit on each patient's rows. The sites divide what each row adds by at least this.
    """

    def __init__(
        self, connection: Connection, columns: Columns, patient: str | None, where: str, privacy: Privacy | None
    ) -> None:
        super().__init__(connection, columns, patient, where)
        self._budget = check_spending(self.study, privacy)
        self._takes_a_share = privacy is None
        self.cost = privacy.cost if privacy else self._budget.share
        self.release = privacy.release if privacy else ""
        self.most_rows = self._budget.most_rows
        self._first_asked = ""

    def typical_values(self, name: str, shares: Sequence[float]) -> list[float]:
        """Only the bounds are known without a sum, and they are taken to lie 3 standard deviations from the mean."""
        self.coverage.schema.check_bounded([name])
        low, high = self.coverage.schema[name].bounds or (0, 0)
        return normal_quantiles((low + high) / 2, (high - low) / 6, shares)

    def noisy_sum(self, statistic: PrivateStatistic) -> Total:
        questioner, connection = self._questioner, self._questioner.connection
        is_held_everywhere = np.asarray(self.coverage.for_sites(partial_sites=True).held.all(axis=0))
        questioner.coverage = coverage = self.coverage.for_sites(statistic.takes_partial_sites())
        coverage.schema.check_bounded(self.variables)
        holders = coverage.contributors(cells(len(self.variables), 1))
        check_contributors(self.study, holders, lambda short: coverage.names(short & ~is_held_everywhere))
        check_version(self.study, type(statistic))
        self.study.check_allows(statistic.name)
        try:
            total = questioner.ask(statistic)
        except RefusalError as refusal:
            if refusal.code != "privacy-budget" or questioner.in_one_process:
                raise
            count = f". By the coordinator's count, {connection.privacy_budget}"
            raise RefusalError(refusal.advice + count, refusal.code, refusal.site) from None
        like = statistic.shape(coverage)
        self._first_asked = connection.first_asked(like, statistic.name, questioner.parameters(statistic))
        return total

    def set_noisy_profile(self, rows: float, spans: Matrix | None = None, sites_without_rows: int = 0) -> Profile:
        """Fill in the profile from the noisy sum, and return it.

        Args:
            rows, sites_without_rows: Noisy counts, which may be negative or too large.
            spans: Half the width of each column's bounds, which stands in for its scale.
        """
        scales = None
        if spans is not None:
            exponents = np.round(np.log2(spans)).astype(int).tolist()
            scales = Scales(np.full(len(self.variables), rows), centre=None, exponents=exponents)
        sites = self.coverage.sites_taking_part
        self._profile = Profile(
            coverage=self.coverage,
            rows=max(round(rows), 0),
            patients=max(round(rows), 0),
            sites_without_rows=min(max(sites_without_rows, 0), sites),
            known_scales=scales,
        )
        return self._profile

    def remarks(self) -> list[Remark]:
        remarks = []
        if self._takes_a_share:
            remarks.append(wording.default_share(self._budget.shares))
        if self._questioner.asked:
            remarks += wording.about_sites_without_columns(self.coverage, "only noise")
        if self._first_asked:
            remarks.append(wording.repeated_noisy_sum(self._first_asked))
        return remarks

    def disclosure(self, caveats: Sequence[str]) -> Disclosure:
        disclosure = replace(super().disclosure(caveats), rules=())
        guarantee = Guarantee.of(self._budget, self.cost)
        if self._questioner.in_one_process:
            caveats = (*disclosure.caveats, wording.NO_BUDGET_IN_ONE_PROCESS)
            return replace(disclosure, caveats=caveats, privacy=replace(guarantee, budget=None))
        return replace(disclosure, privacy=replace(guarantee, budget=self._questioner.connection.privacy_budget))


def check_spending(study: Study, privacy: Privacy | None) -> Privacy:
    """Return the study's privacy budget. Raise if the privacy that an analysis asks for does not fit that study."""
    budget = study.privacy
    if budget is None:
        raise StudyError("this study is exact, and its sites add no noise; agree on a private study", "not-allowed")
    if privacy is None:
        return budget
    bounds = {name: ends for name, ends in privacy.bounds.items() if name in study.schema}
    differs = {
        "bounds": study.schema.with_bounds(bounds) != study.schema,
        "colluders": privacy.colluders not in (None, budget.colluders),
        "rows_per_patient": privacy.rows_per_patient not in (None, budget.most_rows),
        "sensitivity": privacy.sensitivity is not None,
    }
    decided = [name for name, is_other in differs.items() if is_other]
    if decided:
        raise StudyError(f"with a connection, the study decides {quoted(decided)}; leave that out")
    if not budget.allows(privacy.cost):
        raise StudyError(
            f"ε = {privacy.epsilon:g} at δ = {privacy.delta:g} is more than the study's whole budget, ε = "
            f"{budget.epsilon:g} at δ = {budget.delta:g}; lower " + option("epsilon"),
            "privacy-budget",
        )
    return budget


def refuse_rules(rules: Rules) -> None:
    """Raise if any disclosure rule is set, since none applies in a private study."""
    require("rules", rules, Rules)
    for name, default in vars(Rules()).items():
        if getattr(rules, name) != default:
            raise StudyError(
                "under privacy no rule on rows applies, since a refusal would itself reveal something about the rows; "
                "leave " + option(name) + " out"
            )


def cannot_be_private(what: str, fix: str = "leave it out") -> InputError:
    """Return the error for an option or a statistic that has no private form."""
    return InputError(what + f" cannot be private yet, and nothing exact is run in its place; {fix}", "not-allowed")
