"""Reads what a caller gives for each site: a mapping by name, or a sequence in the sites' order."""

from collections.abc import Mapping, Sequence
from typing import Any

from securefed.errors import InputError, StudyError
from securefed.protocol.study import ordered


def by_site(entries: Any, what: str, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Read a mapping by its keys, or a sequence in the order of `names`, by default "0", "1" and so on."""
    if is_keyed(entries, names):
        named: dict[str, Any] = {}
        for key, entry in entries.items():
            if str(key) in named:
                raise InputError(f"duplicate site {str(key)!r} in the {what}; give each site once")
            named[str(key)] = entry
        return named
    try:
        # Iterating over one table would give its column names.
        listed = ordered(what, None if hasattr(entries, "columns") else entries)
    except StudyError:
        raise InputError(
            f"the {what} must be a mapping or sequence with one entry per site, not a {type(entries).__name__}"
        ) from None
    if names is not None and len(listed) != len(names):
        raise InputError(f"{len(listed)} {what} were given for {len(names)} sites; give one each, or name them")
    return dict(zip(names or map(str, range(len(listed))), listed, strict=True))


def is_keyed(entries: Any, names: Sequence[str] | None) -> bool:
    """Tell a mapping from a sequence. A pandas Series is a sequence only if its index is the default one."""
    if not (hasattr(entries, "iloc") and entries.ndim == 1):
        return isinstance(entries, Mapping)
    labels = [str(label) for label in entries.index]
    return labels != [str(position) for position in range(len(labels))] or set(labels) == set(names or labels)
