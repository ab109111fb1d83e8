"""The disclosure that comes with every total and result: what was released, to whom, and who could learn more."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import cryptography
import numpy as np

from securefed.privacy.guarantee import Guarantee
from securefed.protocol.study import BaseStudy
from securefed.version import __version__


@dataclass(frozen=True)
class Release:
    """One line of a disclosure: a sum that was released, or several related sums together, and how many numbers."""

    what: str
    numbers: int
    columns: tuple[str, ...] = ()
    """For a statistic of tables: the columns from which it was computed."""

    def __str__(self) -> str:
        noun = "number" if self.numbers == 1 else "numbers"
        return f"{self.what} ({self.numbers:,} {noun})"


@dataclass(frozen=True)
class Budget:
    """The query budget: how many sums are spent, out of the `limit` that the study's `max_sums` sets."""

    spent: int
    limit: int

    @property
    def left(self) -> int:
        return max(self.limit - self.spent, 0)

    def __str__(self) -> str:
        return f"{self.left:,} of {self.limit:,} sums are left"


@dataclass(frozen=True)
class Disclosure:
    """What was released, who saw it, and who could learn more. `str` gives it in words."""

    released: tuple[Release, ...]
    seen_by: str
    contributors: tuple[str, ...]
    could_learn_an_input: str
    caveats: tuple[str, ...]
    backend: str
    study_hash: str
    versions: str
    budget: Budget | None = None
    """The query budget as the coordinator's ledger counts it. None without a ledger, or if the study has no limit."""
    rules: tuple[str, ...] = ()
    """For an analysis of tables: the settings of the disclosure rules that were in force."""
    date: str = ""
    command: str = ""
    """For an analysis: the command or call that ran it."""
    privacy: Guarantee | None = None

    @classmethod
    def of(
        cls,
        study: BaseStudy,
        released: Sequence[Release],
        contributors: Sequence[str],
        caveats: Sequence[str] = (),
        budget: Budget | None = None,
        privacy: Guarantee | None = None,
    ) -> Disclosure:
        versions = (
            f"securefed {__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
            f"cryptography {cryptography.__version__}"
        )
        return cls(
            released=tuple(released),
            seen_by=study.backend.audience,
            contributors=tuple(contributors),
            could_learn_an_input=study.exposure,
            caveats=(*caveats, *against_deviation(study), *_limits_of_protection(study)),
            backend=study.backend.name,
            study_hash=study.hash.hex(),
            versions=versions,
            budget=budget,
            privacy=privacy,
        )

    def lines(self) -> list[str]:
        # The iterations of a fit release many sums that read alike, so equal releases share a line.
        lines = [self._line_for(release, times) for release, times in Counter(self.released).items()]
        if self.privacy:
            lines += self.privacy.lines()
        lines.append(f"Who could learn one site's input under the {self.backend} backend: {self.could_learn_an_input}.")
        lines += self.caveats
        if self.rules:
            lines.append(f"Rules: {', '.join(self.rules)}.")
        if self.budget:
            lines.append(f"Budget: {self.budget}, by the coordinator's count.")
        return lines

    def _line_for(self, release: Release, times: int) -> str:
        line = f"Released to {self.seen_by}, as a total over {len(self.contributors)} sites: {release}"
        if times > 1:
            line += f", {times} times"
        if release.columns:
            line += f"; from {', '.join(release.columns)}"
        return line + "."

    def __str__(self) -> str:
        return "\n".join(self.lines())


def against_deviation(study: BaseStudy) -> list[str]:
    """Say in a sentence what a cheating coordinator can learn. Say nothing if the study promises nothing of that."""
    if study.backend.holders == "nobody" or study.has_dealer:
        return []
    allies = f"with up to {study.colluders} of the sites" if study.colluders else "with no site on its side"
    return [f"A coordinator that deviates, {allies}, can learn only a total over at least {study.min_sites} sites."]


def _limits_of_protection(study: BaseStudy) -> list[str]:
    if study.privacy:
        return conditions_of_privacy(study)
    if study.has_dealer:
        return study.limits_of_totals()
    limits = ["If all sites but one pool their inputs, they can subtract them from a total and learn the last site's."]
    return [*limits, *study.limits_of_totals()]


def conditions_of_privacy(study: BaseStudy) -> list[str]:
    """Return the sentences that state the assumptions behind a private study's guarantee."""
    conditions = study.limits_of_totals()
    if study.key_holder:
        conditions.append("It fails if the key holder sides with the coordinator.")
    return conditions
