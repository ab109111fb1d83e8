"""What a result says of itself: what was released, to whom, and who could learn more."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from dataclasses import dataclass

import cryptography
import numpy as np

from securefed.federation.study import Study
from securefed.version import __version__


@dataclass(frozen=True)
class Release:
    """One sum."""

    what: str
    numbers: int

    def __str__(self) -> str:
        return f"{self.what} ({self.numbers:,} number{'s' * (self.numbers != 1)})"


@dataclass(frozen=True)
class Disclosure:
    released: tuple[Release, ...]
    seen_by: str
    contributors: tuple[str, ...]
    could_learn_an_input: str
    caveats: tuple[str, ...]
    backend: str
    study_hash: str
    versions: str

    @classmethod
    def of(
        cls, study: Study, released: Sequence[Release], contributors: Sequence[str], caveats: Sequence[str] = ()
    ) -> Disclosure:
        return cls(
            tuple(released),
            study.backend.audience,
            tuple(contributors),
            study.backend.exposure(len(study.sites)),
            (
                *caveats,
                "A total, with the inputs of all other contributors, gives the last one's away.",
                "Totals are exact, and so not differentially private.",
            ),
            study.backend.name,
            study.hash.hex(),
            f"securefed {__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
            f"cryptography {cryptography.__version__}",
        )

    def lines(self) -> list[str]:
        totals = f"as a total over {len(self.contributors)} sites"
        return [
            *(f"Released to {self.seen_by}, {totals}: {release}." for release in self.released),
            f"Who could learn one site's input under the {self.backend} backend: {self.could_learn_an_input}.",
            *self.caveats,
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines())
