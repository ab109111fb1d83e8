"""The sites' limits on what statistics of their tables may release."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real

from securefed.errors import StudyError, quoted, whole_number
from securefed.option_text import setting

SMALL_SITES = ("take part", "sit out", "refuse")


@dataclass(frozen=True)
class Rules:
    """Safeguards against known ways to recover rows from sums. They are not differential privacy.

    Args:
        min_rows: A site with fewer complete rows is small. All sites but the largest must together have this many.
        min_differing: The fewest people, over all sites, who must differ from the rest in each column, and in the
            difference of any two columns.
        max_release_ratio: Released numbers must stay under this share of rows × columns. None lifts the rule.
        max_row_share: The most that one person may contribute to the sum of powers by which their row could be read
            from a covariance or cumulant. 1 lifts the rule.
        small_sites: A small site may "take part", "sit out" and be counted, or "refuse".
        blur: Give each row a secret weight near 1, so that two totals do not show the people by whom they differ.
            False releases exact totals.
    """

    min_rows: int = 10
    min_differing: int = 10
    max_release_ratio: float | None = 0.5
    _: KW_ONLY
    max_row_share: float = 0.9
    small_sites: str = "take part"
    blur: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_rows", whole_number("min_rows", self.min_rows, 1))
        object.__setattr__(self, "min_differing", whole_number("min_differing", self.min_differing, 0, 10**6))
        if self.blur not in (True, False):
            raise StudyError(setting("blur") + f" must be True or False, not {self.blur!r}")
        object.__setattr__(self, "blur", bool(self.blur))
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
