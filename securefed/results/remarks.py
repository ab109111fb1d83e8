"""The sentences that qualify a result.

A step of an analysis returns its remarks beside its numbers, and the analysis collects them for the result. Each
method writes its remarks in its own `wording.py`.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from securefed.option_text import Advice

TIERS = Advice("tiers in knowledge=", "--tier")
"""How a remark names the option that says which columns come before which."""


class Remark(NamedTuple):
    """One sentence or a few, and where the result shows them."""

    kind: Literal["warning", "note", "caveat"]
    text: str


def warning(text: str) -> Remark:
    """A reason to doubt the result. It goes into `result.warnings`, and is also given as a `SecureFedWarning`."""
    return Remark("warning", text)


def note(text: str) -> Remark:
    """Something that was done differently from the usual, and why. It goes into `result.notes`."""
    return Remark("note", text)


def caveat(text: str) -> Remark:
    """Something more that the released totals may reveal. It goes into `result.disclosure`."""
    return Remark("caveat", text)


def counted(count: int, noun: str) -> str:
    """Return, for example, "1 row" or "1,200 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def arrows(edges: Iterable[Sequence[str]]) -> list[str]:
    """Write each pair of a cause and an effect as "cause → effect"."""
    return [f"{cause} → {effect}" for cause, effect in edges]
