"""The guarantee that a user asks for, and how much of it has been used."""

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
    """(ε, δ)-differential privacy for adding or removing one row, with no trusted party.

    On a study or an aggregator it is the whole budget. On one analysis it is what that analysis spends.

    Args:
        epsilon: Smaller is more private, and noisier.
        delta: It should be well under one over the number of rows.
        bounds: For tables: by column, the least and greatest value, to which each is clipped. They must be known
            without looking at the data, and take the place of the schema's.
        sensitivity: For sums of arrays: the most by which one row can move a site's whole input, as a Euclidean
            length. Nothing checks it.
        colluders: How many sites may side with the coordinator. The default is the most that are fewer than half, or
            as many as the backend withstands if that is fewer.
        shares: Into how many equal shares a budget is cut. A sum of arrays takes one, and so does an analysis that
            names no ε. The default is 1 for arrays and 4 for tables.
        release: Any text. Sites answer a repeated analysis with the same numbers, free of charge, until it changes.
    """

    epsilon: float
    delta: float
    _: KW_ONLY
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    sensitivity: float | None = None
    colluders: int | None = None
    shares: int | None = None
    release: str = ""

    def __post_init__(self) -> None:
        require("bounds", bounds := self.bounds or {}, Mapping)
        require("release", self.release, str)
        vars(self).update(
            epsilon=_within("epsilon", self.epsilon, 1e-3, 1e12),
            delta=_within("delta", self.delta, 1e-30, 0.1),
            bounds={str(name): _checked_bounds(name, ends) for name, ends in bounds.items()},
        )
        if self.sensitivity is not None:
            vars(self).update(sensitivity=_within("sensitivity", self.sensitivity, 1e-100, 1e100))
        for name, least in (("colluders", 0), ("shares", 1)):
            if (count := getattr(self, name)) is not None:
                vars(self)[name] = whole_number(name, count, least, 10**6)
        assert self.share >= LEAST_COST

    @property
    def cost(self) -> float:
        """The ρ of zero-concentrated differential privacy. Unlike ε, it adds up exactly."""
        return cost_of(self.epsilon, self.delta)

    @property
    def share(self) -> float:
        """The cost of one share."""
        return self.cost / (self.shares or 1)

    def allows(self, cost: float) -> bool:
        return cost <= self.cost * (1 + ROUNDING)

    def settled(self, backend: Backend, sites: int, is_of_tables: bool) -> Privacy:
        """Return it as a study stores it: with every default filled in, and the bounds left to the schema."""
        if isinstance(backend, Plaintext):
            raise StudyError(
                "the plaintext backend shows the coordinator each site's input with only a share of the noise, and so "
                "cannot be private; use " + option("backend", "shamir")
            )
        if is_of_tables and self.sensitivity is not None:
            raise StudyError(
                "the sensitivity of a table comes from its bounds; leave " + option("sensitivity") + " out"
            )
        if not is_of_tables and (self.sensitivity is None or self.bounds or self.release):
            raise StudyError(
                "a private sum of arrays takes no bounds or release, and needs "
                + option("sensitivity")
                + ": the most by which one row can move a site's input"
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
        """Count the contributors whose noise stays secret. The site whose row is at stake is always one."""
        assert self.colluders is not None
        return max(contributors - self.colluders, 1)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value not in (None, "", {}))
        return f"Privacy({', '.join(given)})"


@dataclass(frozen=True)
class PrivacyBudget:
    """How much of a study's ε is spent, at its δ.

    `left` is the largest ε that one more analysis can have. It is more than `limit` less `spent`, since several
    releases together tell less than the sum of their ε.
    """

    spent: float
    left: float
    limit: float
    delta: float

    @classmethod
    def of(cls, privacy: Privacy, cost: float) -> PrivacyBudget:
        left = privacy.cost - cost if privacy.allows(cost + 2 * ROUNDING * privacy.cost) else 0
        return cls(epsilon_of(cost, privacy.delta), epsilon_of(left, privacy.delta), privacy.epsilon, privacy.delta)

    def __str__(self) -> str:
        left = f"one more release may have up to ε = {_rounded_down(self.left):g}" if self.left else "nothing is left"
        return f"ε = {self.spent:.3g} of {self.limit:g} is spent, at δ = {self.delta:g}, and {left}"


@dataclass(frozen=True)
class Guarantee:
    """What a private result promises of each row."""

    epsilon: float
    """Of this result alone."""
    delta: float
    colluders: int
    budget: PrivacyBudget | None = None
    """With all earlier results, by the coordinator's count."""

    @classmethod
    def of(cls, privacy: Privacy, cost: float) -> Guarantee:
        return cls(epsilon_of(cost, privacy.delta), privacy.delta, privacy.colluders or 0)

    def lines(self) -> list[str]:
        allies = f", even with the help of {self.colluders} site{'s' * (self.colluders > 1)}" * bool(self.colluders)
        return [
            f"Differential privacy: ε = {self.epsilon:.3g} and δ = {self.delta:g} for this result. That limits what "
            f"the coordinator can learn of any one row{allies}.",
            *([f"Privacy budget, by the coordinator's count: {self.budget}."] if self.budget else []),
        ]


def _rounded_down(epsilon: float) -> float:
    """So that what is shown as left can be asked for. An ε that was asked for and converted back stays as it was."""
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
        raise StudyError(f"the bounds of {name!r} are its least and greatest value, such as (18, 100), not {ends!r}")
    return low, high
