"""What a result says of itself: what was released, to whom, and who could learn more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from securefed.federation.study import Study
from securefed.version import __version__


@dataclass(frozen=True)
class Release:
    """One sum."""

    what: str
    numbers: int


@dataclass(frozen=True)
class Disclosure:
    released: tuple[Release, ...]
    seen_by: str
    contributors: tuple[str, ...]
    could_learn_an_input: str
    caveats: tuple[str, ...]
    backend: str
    study_hash: str
    securefed_version: str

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
            __version__,
        )

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Released to {self.seen_by}, as totals over {len(self.contributors)} sites ({self.backend} backend):",
                *(
                    f"- {release.what} ({release.numbers:,} number{'s' * (release.numbers != 1)})"
                    for release in self.released
                ),
                f"Who could learn one site's input: {self.could_learn_an_input}.",
                *self.caveats,
            ]
        )
