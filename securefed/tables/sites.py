"""Reads the sites' tables, and matches their columns and levels by name."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from securefed import progress
from securefed.aggregator.per_site import by_site
from securefed.errors import InputError, quoted, unknown, warn
from securefed.files import concerning
from securefed.names import find, key
from securefed.option_text import option
from securefed.protocol.study import MAX_SITES
from securefed.tables.columns import Words
from securefed.tables.kinds import settle_as_declared, settle_kinds
from securefed.tables.raw import RawTable
from securefed.tables.reader import SiteColumns, is_path, open_source, read_columns
from securefed.tables.reading import Reading
from securefed.tables.schema import Schema
from securefed.tables.spelling import MISSING, as_written
from securefed.tables.table import FEW_ROWS, IncompleteRowsError, Table


class SiteTables:
    """Several sites' tables in one process, with their gaps, and with every column under its first spelling.

    Args:
        needed: The columns that a question names, which are never left out unasked.
        all_categories: Also read the columns of a few different words that nothing names.
        only: Read no columns but the needed ones, and do not mind if some are in no table.

    Attributes:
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
        self._reading, self._labels, self.seen = reading, dict[str, str](), dict[str, None]()
        keys = frozenset(map(key, [*needed, *(reading.columns or ())]))
        read = dict(self._read(sites, split_by, keys, replace(reading, columns=()) if only else reading))
        check_names(reading, list(self.seen))
        kinds = settle_kinds(
            {self._labels[site]: columns for site, columns in read.items()}, reading, keys, all_categories
        )
        self.tables, spelling = dict[str, Table](), dict[str, str]()
        for site, columns in read.items():
            table = _as_table(self._labels[site], columns, only or reading.columns is not None)
            self.tables[site] = replace(table, columns=tuple(spelling.setdefault(key(n), n) for n in table.columns))
        _check_held(reading, spelling.values(), "is empty at every site; leave it out")
        self.schema = Schema({name: kinds[of] for of, name in spelling.items()})
        self.tables = {site: replace(table, schema=self.schema) for site, table in self.tables.items()}
        for first, second in _near_misses(self.tables.values(), list(spelling.values())):
            warn(
                f"no site holds both {first!r} and {second!r}; if they are one column, join them with "
                + option("rename")
            )

    def check_missing_values(self, columns: Collection[str]) -> None:
        """Warn of the rows that gaps in these columns cost, and name every site that would lose too many."""
        incomplete = dict[str, IncompleteRowsError]()
        for site, table in self.tables.items():
            try:
                kept = [name for name in table.columns if name in columns]
                warnings = table.missing_value_warnings(kept, self._reading.max_dropped)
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
            self.seen |= dict.fromkeys([*(column.name for column in table.columns), *filter(None, [split_by])])
            self._labels[site] = label
            with concerning(label):
                columns = read_columns(table, reading, needed)
            yield site, columns


def open_sites(
    sites: Any, reading: Reading, split_by: str | None, needed: Collection[str], is_private: bool = False
) -> Iterator[tuple[str, str, RawTable]]:
    """Yield each site's name, what messages call its table, and that table's cells."""
    sources = _name_sources(sites) if split_by is None else {"": _only(sites)}
    for done, (name, source) in enumerate(sources.items()):
        label = table_label(name, source)
        progress.report(f"reading {label}", done, len(sources))
        with concerning(label):
            table = open_source(source, reading, split_by, needed, is_private)
            parts = {name: table} if split_by is None else _split(table, split_by)
        for warning in table.warnings:
            warn(f"{label}: " + warning)
        for site, part in parts.items():
            yield site, label if split_by is None else f"{label}, site {site!r}", part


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
    """Read the study's columns of one site of a deployment, with their gaps."""
    with concerning(label := table_label(site, source)):
        table = open_source(source, reading)
        for warning in table.warnings:
            warn(f"{label}: " + warning)
        seen = [column.name for column in table.columns]
        columns = read_columns(table, reading, frozenset(map(key, reading.columns or ())))
        del table
        settle_as_declared(columns)
    check_names(reading, seen)
    own = replace(_as_table(label, columns, may_be_empty=True), schema=reading.schema)
    _check_held(reading, own.columns, "is empty here; export it again, or make a study in which this site lacks it")
    return own


def _as_table(label: str, site: SiteColumns, may_be_empty: bool) -> Table:
    """Show the site's warnings, and move its columns into one matrix."""
    held = [name for name in site.contents if site.rows < FEW_ROWS or not np.isnan(site.values(name)).all()]
    empty = [f"{name!r} is empty, so this site does not hold it" for name in site.contents if name not in held]
    for warning in [*site.warnings, *empty]:
        warn(f"{label}: " + warning)
    if not (held or may_be_empty):
        raise InputError(f"{label}: it has no column of numbers to use; name a category in " + option("categorical"))
    matrix = np.empty((site.rows, len(held)), order="F")
    for column, name in zip(matrix.T, held, strict=True):
        column[:] = site.values(name)
        del site.contents[name]
    return Table(tuple(held), matrix)


def table_label(site: str, source: Any) -> str:
    """Say what messages call a site's table."""
    return str(source) if is_path(source) else f"site {site!r}" if site else "the table"


def _name_sources(sites: Any) -> dict[str, Any]:
    if is_path(sites) or hasattr(sites, "columns"):
        raise InputError("one table was given; give one for each site, or cut it into sites with " + option("split_by"))
    named = by_site(sites, "sites")
    paths = [Path(source) for source in named.values() if is_path(source)]
    if len(resolved := {path.resolve(): path for path in paths}) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1 or path not in resolved.values())
        raise InputError(f"duplicate site: {twice} is given twice; give each site's file once")
    if isinstance(sites, Mapping) or len(paths) < len(named):
        return named
    stems = {path.stem: path for path in paths}
    return stems if len(stems) == len(paths) else {str(path): path for path in paths}


def _only(sites: Any) -> Any:
    if isinstance(sites, list | tuple):
        if len(sites) != 1:
            raise InputError(option("split_by") + f" cuts one table into sites, but {len(sites)} were given")
        return sites[0]
    return sites


def _split(table: RawTable, name: str) -> dict[str, RawTable]:
    column = table.columns[find(name, [column.name for column in table.columns])]
    stored = Words.of(column.numbers(".") if column.stored is None else column.stored)
    if len(stored.texts) > MAX_SITES or len(column.texts) > MAX_SITES + len(MISSING):
        raise InputError(f"{name!r} has more than {MAX_SITES} different values; split by a column that names sites")
    named = {as_written(float(code)): label for code, label in column.value_labels.items()}
    labels = np.array([*(named.get(text, text) for text in stored.texts), ""], object)[stored.codes]
    if column.codes is not None:
        labels = np.where(column.codes < 0, labels, np.array(column.texts.to_pylist(), object)[column.codes])
    codes, sites = pd.factorize(labels)
    for code, site in enumerate(sites):
        if site.lower() in MISSING:
            where = table.place((codes == code).argmax())
            raise InputError(f"{where} has no value in {name!r}, and so no site; give it one")
    rest = replace(table, columns=[other for other in table.columns if other is not column])
    return {site: rest.take(codes == code) for code, site in enumerate(sites)}


def check_names(reading: Reading, seen: list[str]) -> None:
    """A name that matches nothing is a slip, and ignoring it would change the analysis."""
    known = {"*", *map(key, seen)}
    for name in reading.named:
        if key(name) not in known:
            raise InputError(unknown("column", name, filter(None, seen)))


def _check_held(reading: Reading, held: Iterable[str], complaint: str) -> None:
    keys = set(map(key, [*held, *reading.exclude]))
    if empty := [name for name in reading.columns or () if key(name) not in keys]:
        raise InputError(f"the column {quoted(empty)} {complaint}")


def _near_misses(tables: Iterable[Table], names: list[str]) -> list[tuple[str, str]]:
    layouts = {frozenset(table.columns) for table in tables}
    partial = [name for name in names if not all(name in layout for layout in layouts)]
    return [
        (first, second)
        for first, second in combinations(partial[:300], 2)
        if not any(first in layout and second in layout for layout in layouts)
        and (key(first) in key(second) or key(second) in key(first) or _likeness(first, second) >= 0.75)
    ]


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, key(first)[:100], key(second)[:100]).ratio()
