"""Text that names options, so that Python can say `max_depth=2` and the command line `--max-depth 2`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Option(NamedTuple):
    """A keyword, with the value that is suggested for it, if any."""

    name: str
    value: object = None


class Advice(str):
    """A message as Python spells it, which remembers the command line's spelling. Join its pieces with +."""

    options: tuple[Option, ...]
    for_command_line: str

    def __new__(cls, text: str, for_command_line: str | None = None, options: tuple[Option, ...] = ()) -> Advice:
        advice = super().__new__(cls, text)
        advice.for_command_line, advice.options = for_command_line or str(text), options
        return advice

    @classmethod
    def of(cls, text: object) -> Advice:
        return text if isinstance(text, Advice) else cls(str(text))

    def __add__(self, other: str) -> Advice:
        after = Advice.of(other)
        return Advice(f"{self}{after}", self.for_command_line + after.for_command_line, self.options + after.options)

    def __radd__(self, other: str) -> Advice:
        return Advice.of(other) + self


def option(name: str, value: object = None) -> Advice:
    """Name a keyword to pass: `name=`, or `name=value`."""
    if value is None:
        return Advice(f"{name}=", _flag(name), (Option(name),))
    return Advice(f"{name}={value!r}", f"{_flag(name)} {value}", (Option(name, value),))


def setting(name: str) -> Advice:
    """Name a keyword as a word of the sentence, as in "lower min_rows"."""
    return Advice(name, _flag(name), (Option(name),))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_keywords(arguments: Mapping[str, object]) -> str:
    """Write arguments as they follow the positional ones in a call. A long value is cut short."""
    return "".join(f", {name}={value!r:.500}" for name, value in arguments.items())
