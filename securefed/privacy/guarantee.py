"""The differential privacy that a user asks for, and the reports of how much of it has been spent."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any

from securefed.backends import Backend
from securefed.backends.plaintext import Plaintext
from securefed.errors import StudyError, require, whole_number
from securefed.option_text import option, setting
from securefed.privacy.accounting import ROUNDING, cost_of, epsilon_of
from securefed.privacy.mechanism import LEAST_COST

SHARES_OF_TABLES = 4


@dataclass(frozen=True, repr=False)
class Privacy:
    """(ε, δ)-differential privacy for adding or removing one row, or all the rows of one patient at one site.

    The sites add the noise, so no party is trusted. Given to a study or an aggregator, this is the whole budget. Given
    to one analysis, it is what that analysis spends.

    Args:
        epsilon: A smaller value is more private, and noisier.
        delta: Keep it well under 1 / the number of rows.
        bounds: For tables: each column's least and greatest value. Choose them without looking at the data. They
            replace any bounds in the schema.
        rows_per_patient: For tables: the most rows that one patient counts as. The rows of a patient who has more are
            weighted down, and none is lost. The noise grows in proportion to this limit. The default is 1.
        sensitivity: For sums of arrays: the most by which one row can change a site's whole input, as a Euclidean
            length. Nothing checks this, and the guarantee fails if it is too small.
        colluders: How many sites may reveal their noise to the coordinator. The other sites add more to make up for
            them. The default is just under half of the sites, or as many as the backend withstands if that is fewer.
        shares: The number of equal shares into which a budget is split. A sum of arrays spends one share, and so
            does an analysis that is given no ε of its own. The default is 1 for arrays and 4 for tables.
        release: A label of your choice. Sites answer a repeated analysis with the same numbers, at no cost. With a
            new label they draw new noise, and spend budget again.
    """

    epsilon: float
    delta: float
    _: KW_ONLY
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    sensitivity: float | None = None
    colluders: int | None = None
    shares: int | None = None
    release: str = ""
    rows_per_patient: int | None = None

    def __post_init__(self) -> None:
        bounds = self.bounds or {}
        require("bounds", bounds, Mapping)
        require("release", self.release, str)
        vars(self).update(  # a frozen dataclass allows no ordinary assignment
            epsilon=_within("epsilon", self.epsilon, 1e-3, 1e12),
            delta=_within("delta", self.delta, 1e-30, 0.1),
            bounds={str(name): _checked_bounds(name, ends) for name, ends in bounds.items()},
        )
        if self.sensitivity is not None:
            vars(self).update(sensitivity=_within("sensitivity", self.sensitivity, 1e-100, 1e100))
        for name, least in (("colluders", 0), ("shares", 1), ("rows_per_patient", 1)):
            count = getattr(self, name)
            if count is not None:
                vars(self)[name] = whole_number(name, count, least, 10**6)
        assert self.share >= LEAST_COST

    @property
    def cost(self) -> float:
        """The guarantee as the ρ of zero-concentrated differential privacy. Unlike ε, costs add up exactly."""
        return cost_of(self.epsilon, self.delta)

    @property
    def share(self) -> float:
        """The cost of one of the budget's `shares`."""
        return self.cost / (self.shares or 1)

    @property
    def most_rows(self) -> int:
        """`rows_per_patient`, with its default."""
        return self.rows_per_patient or 1

    def allows(self, cost: float) -> bool:
        """Say whether this total cost stays within the budget."""
        return cost <= self.cost * (1 + ROUNDING)

    def settled(self, backend: Backend, sites: int, is_of_tables: bool) -> Privacy:
        """Check that these settings suit a study, and return them as the study stores them.

        Every default is filled in. The bounds are removed, because a study keeps them in its schema.
        """
        if isinstance(backend, Plaintext):
            raise StudyError(
                "the plaintext backend cannot be private: each site adds only part of the noise, and this backend "
                "shows the coordinator each site's input; use " + option("backend", "shamir")
            )
        if is_of_tables and self.sensitivity is not None:
            raise StudyError(
                "for tables, the sensitivity is worked out from the columns' bounds; leave "
                + option("sensitivity")
                + " out"
            )
        if not is_of_tables and (self.sensitivity is None or self.bounds or self.release or self.rows_per_patient):
            raise StudyError(
                "a private sum of arrays needs "
                + option("sensitivity")
                + ", the most by which one row can change a site's input; it takes no bounds, release or "
                "rows_per_patient, which are for tables"
            )
        most = backend.colluders_withstood(sites)
        if (self.colluders or 0) > most:
            raise StudyError(
                f"among {sites} sites, this {backend.name} backend withstands at most {most} colluders; lower "
                + setting("colluders")
                + ", or use a backend or threshold that withstands more"
            )
        colluders = min((sites - 1) // 2, most) if self.colluders is None else self.colluders
        shares = self.shares or (SHARES_OF_TABLES if is_of_tables else 1)
        return replace(self, bounds={}, colluders=colluders, shares=shares, release="")

    def honest(self, contributors: int) -> int:
        """Return how many of a sum's contributors keep their noise secret from the coordinator.

        It is at least 1, because the site whose row is being protected does not collude against that row.
        """
        assert self.colluders is not None
        return max(contributors - self.colluders, 1)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value not in (None, "", {}))
        return f"Privacy({', '.join(given)})"


@dataclass(frozen=True)
class PrivacyBudget:
    """How much of a study's ε has been spent, at the study's δ.

    `left` is the largest ε that one more analysis can have. It can be more than `limit - spent`, because several
    releases together reveal less than the sum of their ε suggests.
    """

    spent: float
    left: float
    limit: float
    delta: float

    @classmethod
    def of(cls, privacy: Privacy, cost: float) -> PrivacyBudget:
        is_more_than_rounding_left = privacy.allows(cost + 2 * ROUNDING * privacy.cost)
        left = privacy.cost - cost if is_more_than_rounding_left else 0
        return cls(epsilon_of(cost, privacy.delta), epsilon_of(left, privacy.delta), privacy.epsilon, privacy.delta)

    def __str__(self) -> str:
        left = f"one more release may have up to ε = {_rounded_down(self.left):g}" if self.left else "nothing is left"
        return f"ε = {self.spent:.3g} of {self.limit:g} is spent, at δ = {self.delta:g}, and {left}"


@dataclass(frozen=True)
class Guarantee:
    """The differential privacy of one result: how little it can reveal about any one row."""

    epsilon: float
    """The ε of this result alone."""
    delta: float
    colluders: int
    budget: PrivacyBudget | None = None
    """The study's budget after this and all earlier results, as the coordinator has counted it."""

    @classmethod
    def of(cls, privacy: Privacy, cost: float) -> Guarantee:
        return cls(epsilon_of(cost, privacy.delta), privacy.delta, privacy.colluders or 0)

    def lines(self) -> list[str]:
        """Describe the guarantee in sentences, for reports."""
        allies = ""
        if self.colluders:
            allies = f", even with the help of {self.colluders} {'site' if self.colluders == 1 else 'sites'}"
        lines = [
            f"Differential privacy: ε = {self.epsilon:.3g} and δ = {self.delta:g} for this result. That limits what "
            f"the coordinator can learn of any one row{allies}."
        ]
        if self.budget:
            lines.append(f"Privacy budget, by the coordinator's count: {self.budget}.")
        return lines


def _rounded_down(epsilon: float) -> float:
    """Round down to three significant digits, so that the ε shown as left can really be asked for.

    A round ε that was converted to a cost and back is slightly too small, and is restored rather than rounded down.
    """
    unit = 10.0 ** (math.floor(math.log10(epsilon)) - 2)
    return math.floor(epsilon * (1 + 3 * ROUNDING) / unit) * unit


def _within(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and least <= value <= most):  # type: ignore[operator]
        raise StudyError(setting(name) + f" must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def _checked_bounds(name: object, ends: Any) -> tuple[float, float]:
    try:
        low, high = map(float, () if isinstance(ends, str) else ends)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -1e30 <= low < high <= 1e30:
        raise StudyError(
            f"the bounds of {name!r} must be its least and greatest value, such as (18, 100), not {ends!r}"
        )
    return low, high
