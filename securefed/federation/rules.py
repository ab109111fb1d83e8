"""The sites' limits on what statistics of their tables may release."""

from dataclasses import dataclass
from numbers import Real

from securefed.advice import setting
from securefed.errors import StudyError, quoted, whole_number

CLOSE_ROWS = ("withhold", "refuse", "allow")
SMALL_SITES = ("sit out", "refuse")


@dataclass(frozen=True)
class Rules:
    """Safeguards against known ways to recover rows from sums. They are not differential privacy.

    Args:
        min_rows: The fewest rows with which a site takes part. Fourth-order cumulants need 4.
        min_differing: The fewest people, over all sites, who must differ from the rest in each column.
        max_release_ratio: Released numbers must stay under this share of rows × columns. None lifts the rule.
        close_rows: When a question's rows differ from an earlier answer's by fewer than `min_differing` people, a
            site may "withhold" a few more rows, "refuse", or "allow" it.
        max_row_share: The most that one person may contribute to the sum of powers by which their row could be read
            from a covariance or cumulant. 1 lifts the rule.
        small_sites: A site with fewer than `min_rows` complete rows may "refuse", or "sit out" and be counted.
    """

    min_rows: int = 10
    min_differing: int = 10
    max_release_ratio: float | None = 0.5
    close_rows: str = "withhold"
    max_row_share: float = 0.9
    small_sites: str = "refuse"

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_rows", whole_number("min_rows", self.min_rows, 4))
        object.__setattr__(self, "min_differing", whole_number("min_differing", self.min_differing, 0, 10**6))
        if self.close_rows not in CLOSE_ROWS:
            raise StudyError(setting("close_rows") + f" must be one of {quoted(CLOSE_ROWS)}, not {self.close_rows!r}")
        object.__setattr__(self, "small_sites", str(self.small_sites).replace("-", " "))
        if self.small_sites not in SMALL_SITES:
            raise StudyError(
                setting("small_sites") + f" must be one of {quoted(SMALL_SITES)}, not {self.small_sites!r}"
            )
        if not (isinstance(share := self.max_row_share, Real) and 0.5 <= float(share) <= 1):
            raise StudyError(setting("max_row_share") + f" must be a share from 0.5 to 1, not {share!r}")
        object.__setattr__(self, "max_row_share", float(share))
        if (ratio := self.max_release_ratio) is not None:
            if not (isinstance(ratio, Real) and ratio > 0):
                raise StudyError(setting("max_release_ratio") + f" must be a positive number or None, not {ratio!r}")
            object.__setattr__(self, "max_release_ratio", float(ratio) if ratio < 1e300 else None)
