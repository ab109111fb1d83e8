"""Splits the text of a term or filter into a syntax tree, and writes names and values so that they can be read back."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from securefed.errors import InputError, unknown
from securefed.names import find, key

MOST_CHARACTERS = 2000
LARGEST_NUMBER = 1e30

MERGE_LEVELS = "merge levels with a term such as merge(ward, a + b)"
"""Advice for messages."""

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_IN_A_WORD = r"""[^\s()\[\],:^*+\-/'"`<>=!&|~≥≤≠]"""
_TOKEN = re.compile(
    rf"""(?P<name>`(?:[^`]|``)*`)
      | (?P<text>'(?:[^']|'')*'|"(?:[^"]|"")*")
      | (?P<number>{_NUMBER}(?!{_IN_A_WORD}))
      | (?P<word>{_IN_A_WORD}+)
      | (?P<symbol>[<>=!]=|<>|\*\*|&&|\|\||\S)""",
    re.VERBOSE,
)
_KEYWORDS = "and", "or", "not", "in"
_AS_PYTHON = {
    **{symbol: symbol for symbol in ("(", ")", "[", "]", ",", "+", "-", "**", "<", "<=", ">", ">=", "==", "!=")},
    "=": "==",
    "<>": "!=",
    "≠": "!=",
    "≥": ">=",
    "≤": "<=",
    "^": "**",
    ":": "*",
    "&": "and",
    "&&": "and",
    "|": "or",
    "||": "or",
    "!": "not",
    "~": "not",
}


class Token(NamedTuple):
    """A leaf of the tree: a `name` in backticks, a `text` in quotes, a `number`, or a bare `word`."""

    kind: Literal["name", "text", "number", "word"]
    text: str

    @property
    def may_be_column(self) -> bool:
        return self.kind in ("name", "word")


class Syntax:
    """The structure of one term or filter.

    Python's parser finds the structure, and sees only brackets, operators and placeholders for the tokens.

    Args:
        what: "term" or "filter", for messages.
        example: Ends the message for text that cannot be read.
    """

    def __init__(self, text: str, what: str, example: str) -> None:
        self._text, self._what, self._example = text, what, example
        self._tokens: list[Token] = []
        if len(text) > MOST_CHARACTERS:
            raise self.error(f"it is longer than the limit of {MOST_CHARACTERS:,} characters")
        try:
            self.tree = ast.parse(" ".join(map(self._as_python, _TOKEN.finditer(text))), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            raise self.unreadable() from None

    def token(self, node: ast.expr) -> Token:
        """Return the token that a node stands for, or raise if the node has parts."""
        match node:
            case ast.Name(id=placeholder):
                return self._tokens[int(placeholder[1:])]
            case ast.UnaryOp(op=ast.USub(), operand=ast.Name() as operand) if self.token(operand).kind == "number":
                return Token("number", "-" + self.token(operand).text)
        raise self.unreadable()

    def number(self, node: ast.expr) -> float:
        token = self.token(node)
        if token.kind != "number" or abs(float(token.text)) > LARGEST_NUMBER:
            raise self.error(f"{token.text!r} should be a number, of at most {LARGEST_NUMBER:g} in size")
        return float(token.text)

    def column(self, node: ast.expr, columns: Sequence[str]) -> str:
        """Return the column that a node names, as `columns` spells it."""
        token = self.token(node)
        if not token.may_be_column:
            raise self.error(f"{token.text!r} should be the name of a column")
        if not is_among(token.text, columns):
            raise self.error(unknown("column", token.text, columns))
        return columns[find(token.text, columns)]

    def error(self, reason: str) -> InputError:
        return InputError(f"in the {self._what} {self._text!r:.200}: " + reason, "not-allowed")

    def unreadable(self) -> InputError:
        return InputError(
            f"the {self._what} {self._text!r:.200} cannot be read; {self._example}. Put a column's name in backticks "
            "if it has spaces or symbols, as in `blood pressure`",
            "not-allowed",
        )

    def _as_python(self, found: re.Match[str]) -> str:
        if found.lastgroup == "symbol":
            if found.group() not in _AS_PYTHON:
                raise self.unreadable()
            return _AS_PYTHON[found.group()]
        if found.group().lower() in _KEYWORDS:
            return found.group().lower()
        self._tokens.append(_token_of(found))
        return f"t{len(self._tokens) - 1}"


def possible_columns(text: str) -> list[str]:
    """List whatever in a term or filter may be a column's name. This needs no knowledge of the tables."""
    tokens = (_token_of(found) for found in _TOKEN.finditer(text[:MOST_CHARACTERS]) if found.lastgroup != "symbol")
    return [token.text for token in tokens if token.may_be_column]


def is_among(name: str, columns: Sequence[str]) -> bool:
    return name in columns or key(name) in map(key, columns)


def has_operators(text: str) -> bool:
    """Say whether text looks like a term, as opposed to a plain name."""
    return any(symbol in text for symbol in "(^:[*")


def name_text(name: str) -> str:
    """Write a column's name, in backticks unless it is one plain word."""
    return name if _is_plain_word(name) else _enclosed(name, "`")


def level_text(level: str) -> str:
    return _enclosed(level, "'")


def number_text(number: float) -> str:
    return repr(float(number) + 0.0).removesuffix(".0")  # adding 0.0 turns -0.0 into 0.0


def _is_plain_word(text: str) -> bool:
    found = _TOKEN.fullmatch(text)
    return found is not None and found.lastgroup == "word" and text.lower() not in _KEYWORDS and not _is_number(text)


def _is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text) is not None


def _enclosed(text: str, mark: str) -> str:
    return mark + text.replace(mark, 2 * mark) + mark


def _token_of(found: re.Match[str]) -> Token:
    text = found.group()
    if found.lastgroup in ("name", "text"):
        mark = text[0]
        return Token("name" if mark == "`" else "text", text[1:-1].replace(2 * mark, mark))
    return Token("number" if found.lastgroup == "number" else "word", text)
