"""Reads an argument that has one entry for each site: a mapping by name, or a sequence in the sites' order."""

from collections.abc import Mapping, Sequence
from typing import Any

from securefed.errors import InputError, StudyError
from securefed.protocol.study import ordered


def by_site(entries: Any, what: str, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the entries as a dict by the site's name.

    A mapping keeps its keys, as text. A sequence is matched with `names` in order, or else with "0", "1" and so on.
    `what` names the entries in an error message, such as "inputs" or "weights".
    """
    if is_keyed(entries, names):
        named: dict[str, Any] = {}
        for key, entry in entries.items():
            if str(key) in named:
                raise InputError(f"duplicate site {str(key)!r} in the {what}; give each site once")
            named[str(key)] = entry
        return named
    try:
        # A single DataFrame is refused, since iterating over it would give its labels and not one entry per site.
        listed = ordered(what, None if hasattr(entries, "columns") else entries)
    except StudyError:
        raise InputError(
            f"the {what} must be a mapping or sequence with one entry per site, not a {type(entries).__name__}"
        ) from None
    if names is not None and len(listed) != len(names):
        raise InputError(
            f"{len(listed)} {what} were given for {len(names)} sites; give one for each site, or a dict by site"
        )
    return dict(zip(names or map(str, range(len(listed))), listed, strict=True))


def is_keyed(entries: Any, names: Sequence[str] | None) -> bool:
    """Say whether the entries name their sites, as a mapping does.

    A pandas Series names them by its index. The exception is the default index 0, 1, ... when the sites have other
    names: the Series is then a plain sequence.
    """
    is_series = hasattr(entries, "iloc") and entries.ndim == 1
    if not is_series:
        return isinstance(entries, Mapping)
    labels = [str(label) for label in entries.index]
    has_default_index = labels == [str(position) for position in range(len(labels))]
    return not has_default_index or set(labels) == set(names or labels)
