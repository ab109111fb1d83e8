"""Matches and displays the names of columns and levels.

Sites spell the same name in slightly different ways. So names match whatever their letter case, Unicode form, kind of
space or surrounding spaces.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from securefed.errors import InputError, plain_spaces, unknown


def tidy(name: object) -> str:
    """Return a name as it is shown: in Unicode's composed form, without surrounding spaces."""
    return unicodedata.normalize("NFC", str(name)).strip()


def key(name: object) -> str:
    """Return the form in which names are compared. Two names match if their keys are equal."""
    if isinstance(name, str) and name.isascii():
        return name.strip().lower()
    return unicodedata.normalize("NFC", plain_spaces(tidy(name)).casefold())


def find(name: object, variables: Sequence[str]) -> int:
    """Return the position of the variable that matches the name. If none does, the error suggests the nearest."""
    if name in variables:
        return variables.index(name)
    keys = [key(variable) for variable in variables]
    if key(name) not in keys:
        raise InputError(unknown("variable", name, variables))
    return keys.index(key(name))


def listed(names: Any) -> list[Any]:
    """Return names as a list. A single name becomes a list of one, so that options can take either."""
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def printable(text: str) -> str:
    """Spell out control characters, which could steer a terminal or break XML."""
    return without_controls(plain_spaces(text))


def without_controls(text: str) -> str:
    """Spell out control characters, but keep every kind of space, and the joiners of Persian and Indic scripts."""

    def is_kept(char: str) -> bool:
        return char.isprintable() or char in "\u200c\u200d" or plain_spaces(char) == " "

    if text.isprintable():
        return text
    return "".join(char if is_kept(char) else ascii(char)[1:-1] for char in text)
