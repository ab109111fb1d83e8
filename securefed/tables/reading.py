"""How to read a site's table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from securefed.errors import InputError, StudyError, unknown
from securefed.names import key, listed
from securefed.option_text import setting
from securefed.protocol.schema import Schema


@dataclass(frozen=True)
class Reading:
    """The options with which a table is read.

    Args:
        columns: Use only these, by their names after renaming. A site need not hold them all.
        exclude: Leave these out.
        rename: Old name to new name.
        missing: Further codes for a missing value: a list for all columns, or a dict of lists by column, where
            the key "*" stands for all.
        decimal: "." or ",", for a file in which 1.234 or 1,234 could mean either.
        sheet: The Excel sheet, for a workbook with several tables.
        max_dropped: The largest share of a site's rows that may be dropped as incomplete.
        schema: What the columns are. In a deployment, the study says.
        encoding: Of a text file, such as "gbk". UTF-8, UTF-16 and Windows-1252 need none.
        categorical: The columns whose values are levels; or each with its levels, of which the first is the reference.
    """

    columns: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    missing: Iterable[Any] | Mapping[str, Any] = ()
    decimal: str | None = None
    sheet: str | None = None
    max_dropped: float = 0.5
    schema: Schema = field(default_factory=Schema)
    encoding: str | None = None
    categorical: Sequence[str] | Mapping[str, Sequence[Any] | None] = ()

    def __post_init__(self) -> None:
        if self.columns is not None:
            object.__setattr__(self, "columns", listed(self.columns))
        object.__setattr__(self, "exclude", listed(self.exclude))
        levels = self.categorical if isinstance(self.categorical, Mapping) else dict.fromkeys(listed(self.categorical))
        object.__setattr__(self, "categorical", list(levels))
        object.__setattr__(
            self, "schema", Schema(self.schema).with_levels({n: of for n, of in levels.items() if of is not None})
        )
        codes = self.missing if isinstance(self.missing, Mapping) else {"*": self.missing}
        object.__setattr__(self, "missing", {name: listed(listing) for name, listing in codes.items()})
        if not isinstance(self.rename, Mapping):
            raise InputError("rename must map old names to new ones, such as {'cholest': 'chol'}")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{self.encoding!r} is no known encoding; give a name such as 'gbk' or 'cp1251'") from None
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if not (isinstance(self.max_dropped, Real) and 0 <= self.max_dropped <= 1):
            raise InputError(setting("max_dropped") + f" must be a share from 0 to 1, not {self.max_dropped!r}")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Reading":
        known = [option.name for option in fields(cls)]
        if strangers := [name for name in options if name not in known]:
            raise StudyError(unknown("option", strangers[0], known))
        return cls(**options)

    @property
    def codes(self) -> Mapping[str, list[Any]]:
        assert isinstance(self.missing, Mapping)
        return self.missing

    @property
    def named(self) -> list[str]:
        """The columns that the options are about, by their names after renaming."""
        return [
            *(self.columns or ()),
            *self.exclude,
            *self.rename.values(),
            *self.codes,
            *self.schema,
            *self.categorical,
        ]

    def has_levels(self, column: str) -> bool:
        return bool(self.schema.of(column).levels) or key(column) in map(key, self.categorical)

    def codes_for(self, column: str) -> list[str]:
        return [str(code) for name, codes in self.codes.items() if key(name) in ("*", key(column)) for code in codes]
