"""The options with which a site's table is read.

`Reading` is their one declaration. Every function that reads tables takes its fields as keywords, and the command
line makes a flag of each. To add an option, add a field here and use it in the code that reads.

The command line imports this module for `--help`, so it must import neither pandas nor NumPy.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from securefed.errors import InputError, StudyError, unknown
from securefed.names import key, listed
from securefed.option_text import option, setting
from securefed.tables.schema import Schema

ALL_COLUMNS = "*"
"""The key of `Reading.missing` whose codes apply to every column."""


def _about(help_text: str, *, set_by_study: bool = False) -> dict[str, Any]:
    """Return a field's metadata. In a deployment the study decides some options, and a site may not give those."""
    return {"help": help_text, "set_by_study": set_by_study}


@dataclass(frozen=True)
class Reading:
    """The options with which a table is read. Each field's `metadata["help"]` says what the option does.

    Options name columns as they are called after `rename`. Two options take more than one form:

        missing=[-9, 999]                       codes for all columns
        missing={"chol": [0], "*": [-9]}        codes for one column, and for all
        categorical=["ward"]                    the levels are found in the data
        categorical={"ward": ["A", "B", "C"]}   the levels are given, and the first is the reference
    """

    columns: Sequence[str] | None = field(
        default=None, metadata=_about("Use only these columns, of which a site may lack some.", set_by_study=True)
    )
    exclude: Sequence[str] = field(default=(), metadata=_about("Leave these columns out."))
    rename: Mapping[str, str] = field(
        default_factory=dict, metadata=_about("Give a column a new name, by which the other options then call it.")
    )
    missing: Iterable[Any] | Mapping[str, Any] = field(
        default=(), metadata=_about("Read this code, such as 999, as a missing value in all columns or in one.")
    )
    decimal: str | None = field(
        default=None, metadata=_about("The decimal mark, '.' or ',', for a file in which 1,234 could be read two ways.")
    )
    sheet: str | None = field(default=None, metadata=_about("The sheet to read from a workbook that has several."))
    max_dropped: float = field(
        default=0.5, metadata=_about("The largest share of a site's rows that may be dropped for missing values.")
    )
    schema: Schema = field(
        default_factory=Schema, metadata=_about("Each column's kind, levels, unit and bounds.", set_by_study=True)
    )
    encoding: str | None = field(
        default=None,
        metadata=_about("A text file's encoding, such as gbk, if it is not UTF-8, UTF-16 or Windows-1252."),
    )
    categorical: Sequence[str] | Mapping[str, Sequence[Any] | None] = field(
        default=(),
        metadata=_about(
            "Read these columns as categories; if you list a column's levels, the first is the reference.",
            set_by_study=True,
        ),
    )
    patient: str | None = field(
        default=None,
        metadata=_about(
            "The column whose value is the same in all rows of one patient. By default it is the table's identifier, "
            "if it has one. Give '' if every row is another patient."
        ),
    )
    link: str | None = field(
        default=None,
        metadata=_about(
            "For sites that hold other columns of the same patients: the identifier by which their rows are matched.",
            set_by_study=True,
        ),
    )
    percent: str | None = field(
        default=None,
        metadata=_about("Read 45% as 45 with 'points', or as 0.45 with 'fraction', where the schema gives no unit."),
    )
    keep_labelled: Sequence[str] = field(
        default=(),
        metadata=_about("In these columns of a Stata, SPSS or SAS file, read values with labels as measurements."),
    )

    def __post_init__(self) -> None:
        self._normalise()
        self._check()

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Reading":
        """Make a `Reading` from a caller's keywords. If one is misspelt, the error suggests the nearest option."""
        known = [declared.name for declared in fields(cls)]
        for name in options:
            if name not in known:
                raise StudyError(unknown("option", name, known))
        return cls(**options)

    @property
    def codes(self) -> Mapping[str, list[Any]]:
        """The codes for a missing value, by column or `ALL_COLUMNS`."""
        assert isinstance(self.missing, Mapping)
        return self.missing

    @property
    def named(self) -> list[str]:
        """Every column that some option names."""
        return [
            *(self.columns or ()),
            *self.exclude,
            *self.rename.values(),
            *self.codes,
            *self.schema,
            *self.categorical,
            *self.keep_labelled,
            *filter(None, [self.link]),
        ]

    def has_levels(self, column: str) -> bool:
        """Say whether the options declare this column to be a category or binary."""
        return bool(self.schema.of(column).levels) or key(column) in map(key, self.categorical)

    def codes_for(self, column: str) -> list[str]:
        """List the codes that stand for a missing value in this column."""
        found: list[str] = []
        for name, codes in self.codes.items():
            if key(name) in (ALL_COLUMNS, key(column)):
                found += map(str, codes)
        return found

    def _normalise(self) -> None:
        """Bring each option into one form. Levels that were given in `categorical` move into `schema`."""
        if self.columns is not None:
            object.__setattr__(self, "columns", listed(self.columns))
        if self.patient is None:
            object.__setattr__(self, "patient", self.link)
        object.__setattr__(self, "exclude", listed(self.exclude))
        object.__setattr__(self, "keep_labelled", listed(self.keep_labelled))

        categorical = self.categorical
        if not isinstance(categorical, Mapping):
            categorical = dict.fromkeys(listed(categorical))
        given_levels = {name: levels for name, levels in categorical.items() if levels is not None}
        object.__setattr__(self, "categorical", list(categorical))
        object.__setattr__(self, "schema", Schema(self.schema).with_levels(given_levels))

        missing = self.missing if isinstance(self.missing, Mapping) else {ALL_COLUMNS: self.missing}
        object.__setattr__(self, "missing", {name: listed(codes) for name, codes in missing.items()})

    def _check(self) -> None:
        if not isinstance(self.rename, Mapping):
            raise InputError("rename must map old names to new ones, such as {'cholest': 'chol'}")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{self.encoding!r} is not a known text encoding; give a name such as 'gbk' or 'cp1251'"
            ) from None
        if not (self.link is None or (isinstance(self.link, str) and self.link.strip())):
            raise InputError(option("link") + f" takes the name of the identifier's column, not {self.link!r}")
        if not isinstance(self.patient, str | None):
            raise InputError(setting("patient") + f" takes the name of one column, or '', not {self.patient!r}")
        if self.link and key(self.link) != key(self.patient):
            raise InputError(f"{self.link!r} already identifies the patients; leave " + option("patient") + " out")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.percent not in (None, "points", "fraction"):
            raise InputError(setting("percent") + f" must be 'points' or 'fraction', not {self.percent!r}")
        if not (isinstance(self.max_dropped, Real) and 0 <= self.max_dropped <= 1):
            raise InputError(setting("max_dropped") + f" must be a share from 0 to 1, not {self.max_dropped!r}")
