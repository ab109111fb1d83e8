"""The settings of the disclosure rules, as a study holds and stores them. The rules themselves are in `disclosure/`.

The command line imports this module for `--help`, so it must import neither the protocol nor NumPy.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import KW_ONLY, asdict, dataclass, field
from numbers import Real
from typing import Any

from msgspec import UNSET, Struct, UnsetType, to_builtins

from securefed.errors import StudyError, quoted, whole_number
from securefed.option_text import setting

SMALL_SITES = ("take part", "sit out", "refuse")


def _setting(default: Any, help_text: str) -> Any:
    """Declare a setting with its help text, from which the command line makes a flag."""
    return field(default=default, metadata={"help": help_text})


@dataclass(frozen=True)
class Rules:
    """The sites' safeguards against known ways to recover rows from sums. They are not differential privacy.

    Args:
        min_rows: A site with fewer complete rows counts as small. Also, all sites but the largest must together have
            this many rows.
        min_differing: In each column, and in the difference of any two columns, at least this many people over all
            sites must differ from everyone else.
        max_release_ratio: The count of released numbers must stay under this share of rows × columns. None turns the
            rule off.
        max_row_share: The largest share that one person may contribute to a sum of powers, such as a sum of squares.
            A person who dominates such a sum could be read from a covariance or cumulant. 1 turns the rule off.
        small_sites: What a small site does: "take part", "sit out" (add nothing, while its patients are counted as
            left out), or "refuse".
        blur: Give each row a secret weight near 1, so that subtracting two totals does not show the people by whom
            they differ. False releases exact totals.
    """

    min_rows: int = _setting(10, "A site with fewer complete rows is small: see --small-sites.")
    min_differing: int = _setting(10, "Refuse a column in which fewer people than this differ from everyone else.")
    max_release_ratio: float | None = _setting(
        0.5, "Limit the count of released numbers to this share of rows × columns."
    )
    _: KW_ONLY
    max_row_share: float = _setting(
        0.9,
        "Refuse a column in which one person's extreme value makes up more than this share of a sum of powers. "
        "1 turns the rule off.",
    )
    small_sites: str = _setting("take part", "What a small site does: take-part, sit-out or refuse.")
    blur: bool = True  # its flags differ between commands: --blur for files, and --exact for a study

    def __post_init__(self) -> None:
        vars(self).update(  # a frozen dataclass allows no ordinary assignment
            min_rows=whole_number("min_rows", self.min_rows, 1),
            min_differing=whole_number("min_differing", self.min_differing, 0, 10**6),
            blur=_checked_blur(self.blur),
            small_sites=_checked_small_sites(self.small_sites),
            max_row_share=_checked_row_share(self.max_row_share),
            max_release_ratio=_checked_release_ratio(self.max_release_ratio),
        )


class StoredRules(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The rules in a study's file. Which settings are present there is part of the study's hash.

    If you add a setting, a study that was stored without it must keep its hash. So leave the setting out of that study,
    as `stored_rules` does. Do not rely on msgspec's `omit_defaults` for that: it compares a number or a string with the
    default by identity, and not by value.
    """

    min_rows: int
    min_differing: int
    max_release_ratio: float | None
    max_row_share: float | UnsetType = UNSET
    small_sites: str | UnsetType = UNSET
    blur: bool = True

    def to_rules(self) -> Rules:
        return Rules(**to_builtins(self))


def stored_rules(rules: Rules, has_tables: bool, in_file: Container[str] | None) -> StoredRules:
    """Return the rules as a study stores and hashes them.

    Args:
        in_file: For a study that was loaded: the settings that its file has. A setting that the file lacks, as that
            of a converted study may, stays out of the hash.
    """
    if not has_tables:
        # No rule applies to arrays. A study of arrays stores only the settings that the file format requires.
        return StoredRules(rules.min_rows, rules.min_differing, rules.max_release_ratio)
    settings = {name: value for name, value in asdict(rules).items() if in_file is None or name in in_file}
    return StoredRules(**settings)


def _checked_blur(blur: object) -> bool:
    if blur not in (True, False):
        raise StudyError(setting("blur") + f" must be True or False, not {blur!r}")
    return bool(blur)


def _checked_small_sites(choice: object) -> str:
    spelled = str(choice).replace("-", " ")
    if spelled not in SMALL_SITES:
        raise StudyError(setting("small_sites") + f" must be one of {quoted(SMALL_SITES)}, not {spelled!r}")
    return spelled


def _checked_row_share(share: object) -> float:
    if not (isinstance(share, Real) and 0.5 <= float(share) <= 1):
        raise StudyError(setting("max_row_share") + f" must be a share from 0.5 to 1, not {share!r}")
    return float(share)


def _checked_release_ratio(ratio: float | None) -> float | None:
    """Return None for a ratio so large that it sets no limit, since JSON cannot store infinity."""
    if ratio is None:
        return None
    if not (isinstance(ratio, Real) and ratio > 0):
        raise StudyError(setting("max_release_ratio") + f" must be a positive number or None, not {ratio!r}")
    return float(ratio) if ratio < 1e300 else None
