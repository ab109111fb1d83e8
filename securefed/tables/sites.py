"""Reads the sites' tables, and matches their columns and levels by name."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from securefed import progress
from securefed.aggregator.per_site import by_site
from securefed.errors import InputError, quoted, unknown, warn
from securefed.files import concerning
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells import garbling
from securefed.tables.cells.raw import RawTable
from securefed.tables.expressions.filters import Filter
from securefed.tables.kinds import settle_as_declared, settle_kinds
from securefed.tables.reader import SiteColumns, is_path, open_source, read_columns
from securefed.tables.reading import Reading
from securefed.tables.schema import Schema
from securefed.tables.splitting import split, without_rows_of_no_site
from securefed.tables.table import FEW_ROWS, IncompleteRowsError, Table


class SiteTables:
    """Reads all the sites' tables in one process, and codes their columns and levels alike.

    Rows with missing values are kept. If sites spell a column's name differently, all get the first spelling.

    Args:
        split_by: If `sites` is one table, the column that says which site each row is from.
        needed: The columns that the question names. They are read even if they look like identifiers or text.
        all_categories: Also read as a category every other column that has only a few different words.
        only: Read only the needed columns, and accept that some of those may be in no table.

    Attributes:
        tables: Each site's table, by the site's name.
        schema: What each column is, as declared or as found.
        seen: The names of all the tables' columns, whether or not they were read.
    """

    def __init__(
        self,
        sites: Any,
        reading: Reading,
        split_by: str | None = None,
        needed: Iterable[str] = (),
        all_categories: bool = False,
        only: bool = False,
    ) -> None:
        self._reading = reading
        self._labels: dict[str, str] = {}
        self._headers: dict[str, list[str]] = {}
        self.seen: dict[str, None] = {}
        needed_keys = frozenset(map(key, [*needed, *(reading.columns or ())]))
        read = dict(self._read(sites, split_by, needed_keys, replace(reading, columns=()) if only else reading))
        check_names(reading, list(self.seen))
        _check_encodings_of_names(self._headers, {name for columns in read.values() for name in columns.contents})
        by_label = {self._labels[site]: columns for site, columns in read.items()}
        kinds = settle_kinds(by_label, reading, needed_keys, all_categories)

        tables: dict[str, Table] = {}
        first_spelling: dict[str, str] = {}
        for site, columns in read.items():
            table = _as_table(self._labels[site], columns, may_be_empty=only or reading.columns is not None)
            names = tuple(first_spelling.setdefault(key(name), name) for name in table.columns)
            tables[site] = replace(table, columns=names)
        if empty := _chosen_but_empty(reading, first_spelling.values()):
            raise InputError(f"the column {quoted(empty)} is empty at every site; leave it out")

        self.schema = Schema({name: kinds[name_key] for name_key, name in first_spelling.items()})
        self.tables = {site: replace(table, schema=self.schema) for site, table in tables.items()}
        if reading.link:
            return  # linked tables are meant to have different columns
        for first, second in _similar_names(self.tables.values(), list(first_spelling.values())):
            warn(
                f"no site holds both {first!r} and {second!r}; if they are the same column, give them one name with "
                + option("rename")
            )

    def check_missing_values(self, columns: Collection[str], row_filter: Filter | None = None) -> None:
        """Warn of the rows that are dropped for missing values in these columns. Raise if any site loses too many."""
        incomplete = dict[str, IncompleteRowsError]()
        for site, table in self.tables.items():
            if row_filter and not set(row_filter.columns) <= set(table.columns):
                continue
            try:
                kept = [name for name in table.columns if name in columns]
                among = row_filter.selects(table.column) if row_filter else None
                warnings = table.missing_value_warnings(kept, self._reading.max_dropped, among)
            except IncompleteRowsError as error:
                incomplete[self._labels[site]] = error
                continue
            for warning in warnings:
                warn(f"{self._labels[site]}: " + warning)
        if incomplete:
            responsible = [name for error in incomplete.values() for name in error.columns]
            counts = "; ".join(f"{where}: {error.counts}" for where, error in incomplete.items())
            raise IncompleteRowsError(responsible, counts)

    def _read(
        self, sites: Any, split_by: str | None, needed: frozenset[str], reading: Reading
    ) -> Iterator[tuple[str, SiteColumns]]:
        for site, label, table in open_sites(sites, self._reading, split_by, needed):
            self.seen |= dict.fromkeys(column.name for column in table.columns)
            if split_by:
                self.seen[split_by] = None
            self._labels[site] = label
            self._headers[label] = [column.name for column in table.columns]
            with concerning(label):
                columns = read_columns(table, reading, needed)
            yield site, columns


def open_sites(
    sites: Any, reading: Reading, split_by: str | None, needed: Collection[str], is_private: bool = False
) -> Iterator[tuple[str, str, RawTable]]:
    """Open each site's table. Yield the site's name, what messages call its table, and the table's cells.

    `open_source` explains `needed` and `is_private`.
    """
    sources = _name_sources(sites) if split_by is None else {"": _single_table(sites)}
    if reading.link and split_by is not None:
        raise InputError("linking takes one table for each site; leave " + option("split_by") + " out")
    headers: dict[str, list[str]] = {}
    for done, (name, source) in enumerate(sources.items()):
        label = table_label(name, source)
        progress.report(f"reading {label}", done, len(sources))
        with concerning(label):
            table = open_source(source, reading, split_by, needed, is_private)
            if split_by is not None and is_private:
                table = without_rows_of_no_site(table, split_by)
            by_name = {name: table} if split_by is None else split(table, split_by)
        headers[label] = [column.name for column in table.columns]
        for warning in table.warnings:
            warn(f"{label}: " + warning)
        for site, own_table in by_name.items():
            own_label = label if split_by is None else f"{label}, site {site!r}"
            yield site, own_label, own_table
    if is_private:
        _check_encodings_of_names(headers, [*needed, *(reading.columns or reading.schema)])


def draft_schema(sites: Any, split_by: str | None = None, **reading: Any) -> Schema:
    """Say what each column of these tables is: a number, a binary column, or a category with its levels.

    The result holds values from the data. Read it, and add levels that other sites may have, before it goes in a study.

    Args:
        sites: One table, or several as `fed_ece` takes them.
        reading: How to read the tables: see docs/how-to/prepare-tables.md.
    """
    is_one = split_by is None and (is_path(sites) or hasattr(sites, "columns"))
    return SiteTables({"": sites} if is_one else sites, Reading.of(reading), split_by, all_categories=True).schema


def read_own_table(site: str, source: Any, reading: Reading) -> Table:
    """Read one site's table in a deployment, where the study says what each column is. Incomplete rows are kept."""
    label = table_label(site, source)
    with concerning(label):
        raw = open_source(source, reading)
        for warning in raw.warnings:
            warn(f"{label}: " + warning)
        seen = [column.name for column in raw.columns]
        columns = read_columns(raw, reading, frozenset(map(key, reading.columns or ())))
        del raw  # frees the cells' text before the matrix is made
        settle_as_declared(columns, reading)
    lacking = [name for name in reading.columns or () if key(name) not in map(key, seen)]
    with concerning(f"{label} lacks {quoted(lacking)}, which the study needs" if lacking else label):
        check_names(reading, seen)
    table = replace(_as_table(label, columns, may_be_empty=True), schema=reading.schema)
    if empty := _chosen_but_empty(reading, table.columns):
        raise InputError(
            f"the column {quoted(empty)} is empty here, though the study says that this site holds it; export the "
            "table again, or make a study in which this site lacks that column"
        )
    return table


def _as_table(label: str, site: SiteColumns, may_be_empty: bool) -> Table:
    """Give the site's warnings, and move its columns into one matrix. A column without any value is left out."""
    held = [name for name in site.contents if site.rows < FEW_ROWS or not np.isnan(site.values(name)).all()]
    empty = [f"{name!r} is empty, so this site does not hold it" for name in site.contents if name not in held]
    for warning in [*site.warnings, *empty]:
        warn(f"{label}: " + warning)
    if not (held or may_be_empty):
        raise InputError(
            f"{label}: the table has no column of numbers to use; to read a column of words as a category, name it in "
            + option("categorical")
        )
    matrix = np.empty((site.rows, len(held)), order="F")
    for column, name in zip(matrix.T, held, strict=True):
        column[:] = site.values(name)
        del site.contents[name]
    return Table(
        tuple(held), matrix, identifier=site.identifier, patient_labels=site.patient_labels, link_keys=site.link_keys
    )


def table_label(site: str, source: Any) -> str:
    """Return what messages call a site's table: its path if it is a file, or else the site's name."""
    if is_path(source):
        return str(source)
    return f"site {site!r}" if site else "the table"


def _name_sources(sites: Any) -> dict[str, Any]:
    """Return each site's table by the site's name. A list of files is named by the files, if their names differ."""
    if is_path(sites) or hasattr(sites, "columns"):
        raise InputError(
            "one table was given; give one for each site, or name the column that says which site each row is from "
            "with " + option("split_by")
        )
    named = by_site(sites, "sites")
    paths = [Path(source) for source in named.values() if is_path(source)]
    resolved = {path.resolve(): path for path in paths}
    if len(resolved) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1 or path not in resolved.values())
        raise InputError(f"duplicate site: {twice} is given twice; give each site's file once")
    if isinstance(sites, Mapping) or len(paths) < len(named):
        return named
    by_stem = {path.stem: path for path in paths}
    return by_stem if len(by_stem) == len(paths) else {str(path): path for path in paths}


def _single_table(sites: Any) -> Any:
    if isinstance(sites, list | tuple):
        if len(sites) != 1:
            raise InputError(
                option("split_by") + f" cuts one table into sites, but {len(sites)} were given; give one table"
            )
        return sites[0]
    return sites


def _check_encodings_of_names(headers: Mapping[str, list[str]], used: Iterable[str]) -> None:
    """Raise if a site seems to lack a column that is used, only because a wrong encoding has garbled its name."""
    used_keys = set(map(key, used))
    spellings = {key(name): name for header in headers.values() for name in header if key(name) in used_keys}
    for label, header in headers.items():
        held = set(map(key, header))
        lacking = [name for name_key, name in spellings.items() if name_key not in held]
        if lacking and (pair := garbling.garbled_pair(lacking, header)):
            raise InputError(
                f"{label}: {quoted(pair)} seem to be one column's name in two encodings; "
                + garbling.REMEDY
                + ", or give the columns other names with "
                + option("rename")
            )


def check_names(reading: Reading, seen: list[str]) -> None:
    """Raise if an option names a column that no table has. Ignoring a misspelt name would change the analysis."""
    known = {"*", *map(key, seen)}
    for name in reading.named:
        if key(name) in known:
            continue
        if pair := garbling.garbled_pair([name], seen):
            raise InputError(f"{quoted(pair)} seem to be one column's name in two encodings; " + garbling.REMEDY)
        raise InputError(unknown("column", name, filter(None, seen)))


def _chosen_but_empty(reading: Reading, held: Iterable[str]) -> list[str]:
    """List the columns that the option `columns` asks for, but which turned out to have no values."""
    keys = set(map(key, [*held, *reading.exclude]))
    return [name for name in reading.columns or () if key(name) not in keys]


def _similar_names(tables: Iterable[Table], names: list[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs such as "chol" and "cholest", which look alike and which no site holds together."""
    layouts = {frozenset(table.columns) for table in tables}
    not_everywhere = [name for name in names if not all(name in layout for layout in layouts)]
    for first, second in combinations(not_everywhere[:300], 2):
        are_held_together = any(first in layout and second in layout for layout in layouts)
        if not are_held_together and _look_alike(key(first), key(second)):
            yield first, second


def _look_alike(first: str, second: str) -> bool:
    return first in second or second in first or SequenceMatcher(None, first[:100], second[:100]).ratio() >= 0.75
