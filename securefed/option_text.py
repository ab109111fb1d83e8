"""Messages that name options in the reader's own spelling: `max_depth=2` in Python, `--max-depth 2` in a terminal.

Build such a message by adding strings to what `option` or `setting` returns:

    raise InputError("the search is too slow; try " + option("max_depth", 2))
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Option(NamedTuple):
    """An option that a message names, with the value that the message suggests for it, if any."""

    name: str
    value: object = None


class Advice(str):
    """A message in Python's spelling of the options, which also carries the command line's spelling.

    Join the pieces of a message with +. An f-string gives a plain string, and so loses the second spelling.
    """

    options: tuple[Option, ...]
    for_command_line: str

    def __new__(cls, text: str, for_command_line: str | None = None, options: tuple[Option, ...] = ()) -> Advice:
        advice = super().__new__(cls, text)
        advice.for_command_line = for_command_line or str(text)
        advice.options = options
        return advice

    @classmethod
    def of(cls, text: object) -> Advice:
        """Return any text as `Advice`. A plain string reads the same in both spellings."""
        return text if isinstance(text, Advice) else cls(str(text))

    def __add__(self, other: str) -> Advice:
        after = Advice.of(other)
        return Advice(f"{self}{after}", self.for_command_line + after.for_command_line, self.options + after.options)

    def __radd__(self, other: str) -> Advice:
        return Advice.of(other) + self


def option(name: str, value: object = None) -> Advice:
    """Name an option for the reader to pass. It reads `name=value` in Python, and `--name value` in a terminal."""
    if value is None:
        return Advice(f"{name}=", _flag(name), (Option(name),))
    typed = "''" if value == "" else value
    return Advice(f"{name}={value!r}", f"{_flag(name)} {typed}", (Option(name, value),))


def setting(name: str) -> Advice:
    """Name an option within a sentence. It reads `min_rows` in Python, and `--min-rows` in a terminal."""
    return Advice(name, _flag(name), (Option(name),))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_keywords(arguments: Mapping[str, object]) -> str:
    """Write keyword arguments as the end of a Python call: `, by='arm', alpha=0.05`. Long values are cut short."""
    return "".join(f", {name}={value!r:.500}" for name, value in arguments.items())
