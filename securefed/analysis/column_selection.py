"""Which columns an analysis asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from securefed.names import key, listed
from securefed.tables.schema import Schema


@dataclass(frozen=True)
class Wanted:
    """The columns that an analysis asks for."""

    named: Sequence[str] = ()
    """Those that the question is about, which are never left out unasked."""
    only_named: bool = False
    """No others are needed, so no others are read or released."""
    narrow: Callable[[Sequence[str], Sequence[str]], Sequence[str]] | None = None
    """With `only_named`, if some may not exist: takes those that are held and all that were seen, and picks."""
    in_given_order: bool = False
    """The columns stand as the caller listed them, and not as the study or the files do."""
    kinds: Sequence[str] | None = None
    """Of the unnamed columns that are read. By default those that all the statistics can read."""
    if_left_out: str = ", since this method reads no column of that kind"
    """Ends the note on a column of another kind."""


def unreadable(schema: Schema, wanted: Wanted, chosen: Any) -> list[str]:
    """List the columns that nothing names, and that are of a kind which the analysis does not read."""
    named = set(map(key, [*wanted.named, *listed(chosen or ())]))
    return [name for name in schema if key(name) not in named and schema[name].kind not in (wanted.kinds or ())]
