"""Reads several sites' tables in one process, and matches their columns by name."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import combinations
from pathlib import Path
from typing import Any

from securefed import progress
from securefed.advice import option
from securefed.errors import InputError, quoted, unknown, warn
from securefed.federation.study import MAX_SITES
from securefed.files import concerning
from securefed.names import find, key
from securefed.rehearsal.per_site import by_site
from securefed.tables.grid import Grid
from securefed.tables.reader import is_path, open_source, to_table
from securefed.tables.reading import Reading
from securefed.tables.spelling import MISSING
from securefed.tables.table import IncompleteRowsError, Table
from securefed.tables.traits import Traits


def read_sites(
    sites: Any, reading: Reading, split_by: str | None = None, needed: Iterable[str] = (), keep_gaps: bool = False
) -> dict[str, Table]:
    """Return each site's table, or by default its complete rows, with every column under its first spelling."""
    sources = _name_sources(sites) if split_by is None else {"": _only(sites)}
    tables: dict[str, Table] = {}
    keys = frozenset(map(key, needed))
    incomplete: dict[str, IncompleteRowsError] = {}
    seen: dict[str, None] = {}
    for done, (name, source) in enumerate(sources.items()):
        label = label_of(name, source)
        progress.report(f"reading {label}", done, len(sources))
        with concerning(label):
            grid = open_source(source, reading)
            parts = {name: grid} if split_by is None else _split(grid, split_by)
        seen |= dict.fromkeys(grid.frame.columns.tolist())
        for site, part in parts.items():
            where = label if split_by is None else f"{label}, site {site!r}"
            try:
                with concerning(where):
                    table = to_table(part, reading, keys)
                    tables[site] = (
                        replace(table, traits=Traits.of(part.frame, table.columns))
                        if keep_gaps
                        else table.complete(table.columns, reading.max_dropped)
                    )
            except IncompleteRowsError as error:
                incomplete[where] = error
                continue
            for warning in tables[site].warnings:
                warn(f"{where}: " + warning)
    _check_options(reading, list(seen), tables if not incomplete else None)
    if incomplete:
        columns = [name for error in incomplete.values() for name in error.columns]
        raise IncompleteRowsError(columns, "; ".join(f"{where}: {error.counts}" for where, error in incomplete.items()))
    spelling: dict[str, str] = {}
    for site, table in tables.items():
        tables[site] = replace(table, columns=tuple(spelling.setdefault(key(name), name) for name in table.columns))
    for first, second in _near_misses(tables.values(), list(spelling.values())):
        warn(f"no site holds both {first!r} and {second!r}; if they are one column, join them with " + option("rename"))
    return tables


def label_of(site: str, source: Any) -> str:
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


def _split(grid: Grid, column: str) -> dict[str, Grid]:
    position = find(column, list(grid.frame.columns))
    labels = grid.frame.iloc[:, position].astype("string").fillna("").str.strip()
    if (blank := labels.str.lower().isin(list(MISSING))).any():
        raise InputError(f"{grid.unit} {blank.idxmax()} has no value in {column!r}, and so no site; give it one")
    if labels.nunique() > MAX_SITES:
        raise InputError(f"{column!r} has more than {MAX_SITES} different values; split by a column that names sites")
    rest = grid.frame.iloc[:, [other for other in range(grid.frame.shape[1]) if other != position]]
    return {str(site): replace(grid, frame=part) for site, part in rest.groupby(labels.to_numpy(), sort=False)}


def _check_options(reading: Reading, seen: list[str], tables: Mapping[str, Table] | None) -> None:
    """A name that matches nothing is a slip, and ignoring it would change the analysis."""
    known = {key(name) for name in seen}
    for name in [*(reading.columns or ()), *reading.exclude, *reading.rename.values(), *reading.codes, *reading.schema]:
        if key(name) not in known | {"*"}:
            raise InputError(unknown("column", name, filter(None, seen)))
    if tables is not None:
        held = {key(name) for table in tables.values() for name in table.columns} | set(map(key, reading.exclude))
        if empty := [name for name in reading.columns or () if key(name) not in held]:
            raise InputError(f"the column {quoted(empty)} is empty at every site; leave it out")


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
