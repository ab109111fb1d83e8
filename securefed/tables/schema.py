"""A schema: the sites' agreement on each column's kind, levels, unit and bounds. It is public, and is not data."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import msgspec

from securefed.errors import StudyError, quoted, require, unknown
from securefed.files import PathLike, concerning, read_bytes
from securefed.names import key, listed, tidy
from securefed.option_text import Advice, option

ColumnKind = Literal["number", "binary", "category"]


class Column(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one column holds, as a schema declares it.

    Args:
        kind: "number", "binary" or "category".
        levels: The values of a category. A binary column needs its two values here, unless they are 0 and 1 or no and
            yes. A statistic reads each value as its position in this list.
        unit: Such as "years". With `bounds`, a site is warned if its values look like those of a larger unit.
        bounds: A number's least and greatest possible value. A site refuses a table with values outside them. In a
            private study it clips those values or leaves their rows out instead.
    """

    kind: ColumnKind = "number"
    levels: tuple[str | int, ...] = ()
    unit: str = ""
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(ColumnKind):
            raise StudyError(unknown("kind", self.kind, get_args(ColumnKind)))
        require("unit", self.unit, str)
        # `or ()` gives the very object that is the default, so that msgspec leaves the field out of the study's hash.
        msgspec.structs.force_setattr(self, "levels", tuple(map(tidy, listed(self.levels))) or ())
        count = len(self.levels)
        fits_kind = {"number": count == 0, "binary": count in (0, 2), "category": count >= 2}
        if not fits_kind[self.kind]:
            raise StudyError(
                f"a column of kind {self.kind!r} cannot have {count} levels: a number has no levels, a binary column "
                "none or two, and a category two or more"
            )
        if len({key(level) for level in self.levels} - {""}) < count:
            raise StudyError(f"the levels {quoted(self.levels)} must be distinct, whatever their case, and not empty")
        if self.bounds is not None:
            msgspec.structs.force_setattr(self, "bounds", self._checked_bounds())

    def __str__(self) -> str:
        text: str = self.kind
        if self.levels:
            text += f" ({quoted(self.levels, len(self.levels))})"
        if self.bounds:
            text += f" from {self.bounds[0]:g} to {self.bounds[1]:g}"
        if self.unit:
            text += f", in {self.unit}"
        return text

    def _checked_bounds(self) -> tuple[float, float]:
        try:
            low, high = map(float, listed(self.bounds))
        except (TypeError, ValueError):
            low = high = math.nan
        if self.kind != "number" or not -math.inf < low < high < math.inf:
            raise StudyError(f"bounds are a number's least and greatest value, such as (18, 100), not {self.bounds!r}")
        return low, high


_NUMBER = Column()


class Schema(Mapping[str, Column]):
    """Declares what each column holds, as a mapping from the column's name to its `Column`.

    In place of a `Column` you may give a dict of its arguments. A column that is left out is a plain number.
    """

    def __init__(self, columns: Mapping[str, Column | Mapping[str, Any]] | None = None) -> None:
        columns = {} if columns is None else columns
        require("a schema", columns, Mapping)
        self._columns: dict[str, tuple[str, Column]] = {}
        for name, column in columns.items():
            if key(name) in self._columns:
                raise StudyError(f"the schema declares {name!r} twice; remove one")
            with concerning(f"the schema of {name!r}"):
                self._columns[key(name)] = tidy(name), _as_column(column)

    @classmethod
    def load(cls, path: PathLike) -> Schema:
        """Read a JSON file such as {"age": {"unit": "years", "bounds": [18, 100]}}."""
        with concerning(path):
            data = read_bytes(path, 1 << 24)
            try:
                columns = json.loads(data)
            except (ValueError, RecursionError) as error:
                raise StudyError(f"a schema must be a JSON file in UTF-8, and this file is not: {error}") from None
            return cls(columns)

    def with_levels(self, levels: Mapping[str, Sequence[Any]]) -> Schema:
        """Return this schema with further columns. A column with two levels is binary, and any other a category."""
        if twice := [name for name in levels if name in self]:
            raise StudyError(
                f"{quoted(twice)} has levels in " + option("categorical") + " and is in the schema; remove one"
            )
        added = {}
        for name, given in levels.items():
            texts = [str(level) for level in listed(given)]
            added[name] = {"kind": "binary" if len(texts) == 2 else "category", "levels": texts}
        return Schema({**self, **added}) if added else self

    def with_public_levels(self, levels: Any) -> Schema:
        """Do as `with_levels` does, but require every column's levels to be listed, since no data may supply them."""
        if not isinstance(levels, Mapping) or None in levels.values():
            raise StudyError(
                "levels are never taken from the sites' data; list each column's levels in " + option("categorical")
            )
        return self.with_levels(levels)

    def with_bounds(self, bounds: Mapping[str, tuple[float, float]]) -> Schema:
        """Return this schema with these bounds in place of its own. A binary column may be given 0 and 1."""
        columns = dict(self._columns)
        for name, low_and_high in bounds.items():
            spelling, column = columns.get(key(name), (name, _NUMBER))
            if column.kind == "number":
                columns[key(name)] = spelling, Column(unit=column.unit, bounds=low_and_high)
            elif (column.kind, low_and_high) != ("binary", (0, 1)):
                raise StudyError(f"{name!r} is declared as {column}, and so needs no bounds; remove them")
        return Schema(dict(columns.values()))

    def check_bounded(self, names: Iterable[str]) -> None:
        """Raise unless each column has bounds or levels. Differential privacy needs them before any data are read."""
        if unbounded := [name for name in names if self.of(name).kind == "number" and not self.of(name).bounds]:
            raise StudyError(
                f"under privacy, {quoted(unbounded)} needs bounds or levels that do not come from the data; for a "
                "number give "
                + Advice(f"bounds={{{unbounded[0]!r}: (low, high)}} in Privacy", f"--bounds {unbounded[0]}=LOW,HIGH")
                + ", for a binary column or a category list its levels in "
                + option("categorical")
                + ", or leave it out with "
                + option("columns"),
                "unbounded",
            )

    def to_json(self) -> str:
        """Return the JSON text that `load` reads, with one line for each column."""
        lines = []
        for name, column in self.items():
            declaration = {"kind": "number", **msgspec.to_builtins(column)}
            lines.append(json.dumps({name: declaration}, ensure_ascii=False)[1:-1])  # without the outer braces
        return "{\n  " + ",\n  ".join(lines) + "\n}\n"

    def of(self, name: str) -> Column:
        """Return the column's declaration, or that of a plain number."""
        return self._columns.get(key(name), ("", _NUMBER))[1]

    def __getitem__(self, name: str) -> Column:
        return self._columns[key(name)][1]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._columns.values())

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Schema({dict(self)!r})"


def _as_column(column: Column | Mapping[str, Any]) -> Column:
    try:
        return column if isinstance(column, Column) else msgspec.convert(column, Column)
    except msgspec.ValidationError as error:
        raise StudyError(f"{error}; a column's declaration may have a kind, levels, a unit and bounds") from None
