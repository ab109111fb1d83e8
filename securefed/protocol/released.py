"""What a result says of itself: what was released, to whom, and who could learn more."""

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
    """A sum that was released, or an analysis's screening sums together: what it was of, and how many numbers."""

    what: str
    numbers: int
    columns: tuple[str, ...] = ()
    """Those that it was computed from, if it is a statistic of tables."""

    def __str__(self) -> str:
        return f"{self.what} ({self.numbers:,} number{'s' * (self.numbers != 1)})"


@dataclass(frozen=True)
class Budget:
    """How many of a study's `max_sums` are spent."""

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
    """By the count of the coordinator's ledger, if it has one and the study sets a limit."""
    rules: tuple[str, ...] = ()
    """For an analysis of tables, the rules in force. Its date and the command or call that ran it follow."""
    date: str = ""
    command: str = ""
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
        return cls(
            tuple(released),
            study.backend.audience,
            tuple(contributors),
            study.backend.exposure(len(study.sites)),
            (*caveats, *against_deviation(study), *_limits_of_protection(study)),
            study.backend.name,
            study.hash.hex(),
            f"securefed {__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
            f"cryptography {cryptography.__version__}",
            budget,
            privacy=privacy,
        )

    def lines(self) -> list[str]:
        totals = f"as a total over {len(self.contributors)} sites"
        # The steps of a fit are many releases that read alike.
        alike = Counter(self.released)
        return [
            *(
                f"Released to {self.seen_by}, {totals}: {release}"
                + f", {times} times" * (times > 1)
                + f"; from {', '.join(release.columns)}" * bool(release.columns)
                + "."
                for release, times in alike.items()
            ),
            *(self.privacy.lines() if self.privacy else []),
            f"Who could learn one site's input under the {self.backend} backend: {self.could_learn_an_input}.",
            *self.caveats,
            *([f"Rules: {', '.join(self.rules)}."] if self.rules else []),
            *([f"Budget: {self.budget}, by the coordinator's count."] if self.budget else []),
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def against_deviation(study: BaseStudy) -> list[str]:
    """Say what a coordinator that cheats can learn, unless the backend hides nothing from it anyway."""
    if study.backend.holders == "nobody":
        return []
    allies = f"with up to {study.colluders} of the sites" if study.colluders else "with no site on its side"
    return [f"A coordinator that deviates, {allies}, can learn only a total over at least {study.min_sites} sites."]


def _limits_of_protection(study: BaseStudy) -> list[str]:
    if study.privacy:
        return conditions_of_privacy(study)
    limits = ["If all sites but one pool their inputs, they can subtract them from a total and learn the last site's."]
    return [*limits, *study.limits_of_totals()]


def conditions_of_privacy(study: BaseStudy) -> list[str]:
    conditions = study.limits_of_totals()
    if study.key_holder:
        conditions.append("It fails if the key holder sides with the coordinator.")
    return conditions
