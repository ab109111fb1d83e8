"""The coordinator's side of an analysis: it screens the data, and then asks for sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

import numpy as np
from scipy.special import ndtri

from securefed.analysis import wording
from securefed.analysis.profile import Profile
from securefed.analysis.protection import guards_totals
from securefed.analysis.questioner import Questioner
from securefed.analysis.screening import steps
from securefed.analysis.screening.needs import Needs
from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.statistic import Statistic
from securefed.analysis.table_connection import TableConnection
from securefed.array_types import Flags
from securefed.disclosure.extreme_values import ExtremeValues
from securefed.disclosure.released_numbers import ReleasedNumbers
from securefed.disclosure.rule import Moment
from securefed.disclosure.table_history import largest_releases
from securefed.errors import InputError
from securefed.protocol.connection import Connection
from securefed.protocol.released import Disclosure, Release
from securefed.protocol.total import Total
from securefed.results.remarks import Remark
from securefed.tables.coverage import Coverage
from securefed.tables.questions import Columns, with_filter


class Session:
    """Asks the sites for the sums of one analysis, all of which read the same rows.

    A method calls `screen` once, and then `sum` as often as it needs. With the other members it can find out beforehand
    whether a sum would be allowed, and choose a smaller one if not.

    Args:
        patient: The column by which the sites are expected to identify their patients. A site with another refuses.
        where: The text of the filter that selects the rows, if there is one.

    Attributes:
        variables: The columns of the analysis.
    """

    def __init__(
        self, connection: Connection, columns: Columns = (), patient: str | None = None, where: str = ""
    ) -> None:
        self._questioner = Questioner(connection, columns, patient, where)
        self.study, self.variables = self._questioner.study, self.coverage.variables
        self._patient = patient
        self._profile: Profile | None = None
        self._screening_sums = 0
        self._of_analysis = [self]

    def beside(self, columns: Columns) -> Session:
        """Return a session on other columns, under the same filter. The disclosure of each covers the sums of both."""
        other = Session(self._questioner.connection, columns, self._patient, self.coverage.where)
        self._of_analysis.append(other)
        other._of_analysis = self._of_analysis
        return other

    def again(self) -> Session:
        """Return a session on the same columns, to be screened in another way. It goes on counting released numbers."""
        other = self.beside(self.variables)
        other._questioner.numbers_released = self.numbers_released
        return other

    @property
    def numbers_released(self) -> int:
        """The count so far, for the rule of released numbers."""
        return self._questioner.numbers_released

    @property
    def coverage(self) -> Coverage:
        return self._questioner.coverage

    @property
    def profile(self) -> Profile:
        """What the screening found."""
        if self._profile is None:
            raise InputError("nothing is known of the rows before the first sum; call sum() first")
        return self._profile

    def screen(self, needs: Needs) -> None:
        """Make the opening sums, and raise if the data or the rules do not allow what the method needs."""
        self._profile = steps.screen(self._questioner, needs)
        self._screening_sums = len(self._questioner.asked)

    def sum(self, statistic: Statistic) -> Total:
        """Return the sites' total of a statistic. If `screen` has not run yet, it runs first, for this statistic."""
        # Read the parameters back as a site will, so that a mistake in them costs no sum.
        statistic = type(statistic).from_params(statistic.params())
        self.coverage.check_readable(statistic.name, statistic.columns(), statistic.kinds)
        if self._profile is None:
            self.screen(_needs_of(statistic))
        self._questioner.enforce(statistic)
        return self._questioner.ask(statistic)

    def typical_values(self, name: str, shares: Sequence[float]) -> list[float]:
        """Return rough quantiles of a column, from the opening sum of the columns' means and spreads."""
        if self._profile is None:
            scales = ColumnScales(pooled=True, collinear=False, partial_sites=False)
            self.screen(Needs([ColumnScales], scales=scales, partial_sites=False, moments=[Moment(2)]))
        return normal_quantiles(*self.profile.scales.mean_and_spread(self.variables.index(name)), shares)

    @property
    def shows_everything(self) -> bool:
        """Whether the caller holds every table and asked for exact totals, so that no total can tell them anything."""
        return not guards_totals(self.study, self._questioner.in_one_process)

    def allows(self, kind: type[Statistic]) -> bool:
        """Say whether the study lists this kind of statistic."""
        return kind.name in self.study.statistics

    def has_declared_levels(self, name: str) -> bool:
        """Say whether someone listed a column's levels, as opposed to their being found in the data."""
        connection = self._questioner.connection
        were_found = isinstance(connection, TableConnection) and name in connection.found_levels
        return bool(self.coverage.schema.of(name).levels) and not were_found

    def objection(self, statistic: Statistic, is_strict: bool = False) -> InputError | None:
        """Return the error with which `sum` would refuse a statistic, if it would.

        With `is_strict`, also count the rules that only warn because all the tables are in this process.
        """
        return self._questioner.objection(statistic, is_strict)

    def check_strictly(self, statistic: Statistic) -> None:
        """Raise if a deployment would refuse a statistic, without summing it."""
        if objection := self.objection(statistic, is_strict=True):
            raise objection

    def may_release(self, statistic: Statistic | None, more: int = 0) -> bool:
        """Say whether the rule of released numbers allows a statistic, and `more` numbers that would have to follow."""
        assert self._questioner.screened is not None
        proposal = self._questioner.proposal(statistic)
        proposal = replace(proposal, numbers=proposal.numbers + more)
        return self._questioner.screened.of(ReleasedNumbers).objection(proposal) is None

    def can_afford(self, kind: type[Statistic], sums: int) -> bool:
        """Say whether the study's budget has this many sums left.

        If this statistic was summed for the same columns before, the sums may be free repeats, and are worth trying.
        """
        connection = self._questioner.connection
        read = with_filter(self.variables, self.coverage.where)
        is_repeat = read in largest_releases(connection.history, self.study.hash, kind.name)
        if is_repeat or self.study.max_sums is None:
            return True
        return sums <= (self.study.max_sums if connection.budget is None else connection.budget.left)

    def dominated(self, statistic: Statistic) -> Flags:
        """Mark the columns in which one person's extreme value forbids this statistic."""
        screened, moment = self._questioner.screened, statistic.moment()
        if screened is None or moment is None or not self._questioner.is_enforced(ExtremeValues):
            return np.zeros(len(self.variables), bool)
        return screened.of(ExtremeValues).dominated_columns(screened.plan, Moment(*moment))

    def remarks(self) -> list[Remark]:
        """Return the warnings and notes that apply whatever the method is, such as that a site had no complete row."""
        return wording.about_sums(self._questioner, self._profile)

    def disclosure(self, caveats: Sequence[str]) -> Disclosure:
        """Say what the sums so far have released, to whom, and under which rules."""
        study, connection = self.study, self._questioner.connection
        rules = {"min_contributors": study.min_contributors, **vars(study.rules)}
        releases = [release for session in self._of_analysis for release in session._releases()]
        return replace(
            Disclosure.of(study, releases, study.site_names, [*caveats, *connection.caveats], connection.budget),
            rules=tuple(f"{name} {value}" for name, value in rules.items()),
            date=date.today().isoformat(),
        )

    def _releases(self) -> list[Release]:
        """List the screening's sums as one release, and then each of the method's sums."""
        screening = self._questioner.asked[: self._screening_sums]
        releases = [Release(one.label, one.numbers, one.columns) for one in self._questioner.asked[len(screening) :]]
        if screening:
            label = "; ".join(one.label for one in screening)
            releases.insert(0, Release(label, sum(one.numbers for one in screening), screening[0].columns))
        return releases


def normal_quantiles(mean: float, spread: float, shares: Sequence[float]) -> list[float]:
    """Return the quantiles of a normal distribution, as round numbers that are within a twentieth of its spread."""
    decimals = 1 - math.floor(math.log10(spread))
    return [round(mean + spread * float(ndtri(share)), decimals) for share in shares]


def _needs_of(statistic: Statistic) -> Needs:
    """Return the screening for an analysis whose first sum is this statistic."""
    moment, partial_sites = statistic.moment(), statistic.takes_partial_sites()
    if moment is None:
        return Needs([type(statistic)], partial_sites=partial_sites)
    scales = ColumnScales(pooled=False, collinear=False, partial_sites=partial_sites)
    return Needs([type(statistic)], scales=scales, partial_sites=partial_sites, moments=[Moment(*moment)])
