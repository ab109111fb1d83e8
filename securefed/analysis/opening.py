"""Starts an analysis: on a connection to real sites, or on their tables with every party in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from securefed.analysis.counts import Counts
from securefed.analysis.registry import BUILT_IN, check_definition, load_statistic
from securefed.analysis.result import Result
from securefed.analysis.screening import Screening
from securefed.analysis.session import Session
from securefed.analysis.site_table import SiteTable
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend, load_backend
from securefed.errors import InputError, StudyError, quoted, unknown, warn
from securefed.federation.connection import Connection
from securefed.federation.history import Columns
from securefed.federation.keys import PrivateKeys
from securefed.federation.messages import Question
from securefed.federation.policy import Policy
from securefed.federation.rules import Rules
from securefed.federation.schema import Column, Schema
from securefed.federation.site import Site
from securefed.federation.study import Study
from securefed.names import find, key, listed
from securefed.rehearsal.parties import Rehearsal
from securefed.tables.reading import Reading
from securefed.tables.sites import SiteTables
from securefed.tables.table import Table

Kinds = Sequence[type[Statistic]]


@dataclass(frozen=True)
class Wanted:
    """The columns that an analysis asks for."""

    named: Sequence[str] = ()
    """Those that the question is about, which are never left out unasked."""
    only_named: bool = False
    """No others are needed, so no others are read or released."""
    narrow: Callable[[Sequence[str], Sequence[str]], Sequence[str]] | None = None
    """With `only_named`, if some may not exist: takes those that are held and all that were seen, and picks."""
    in_given_order: bool = False
    """The columns stand as the caller listed them, and not as the study or the files do."""
    kinds: Sequence[str] | None = None
    """Of the unnamed columns that are read. By default those that all the statistics can read."""
    if_left_out: str = ", since this method reads no column of that kind"
    """Ends the note on a column of another kind."""


def ask(sites: Any, statistic: Statistic, backend: str | Backend | None = None, **options: Any) -> Result:
    """Sum one statistic over the sites, and return it as a table with its disclosure.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        backend: "shamir" by default. A connection's study has its own.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/api.md.
    """
    if not isinstance(statistic, Statistic):
        raise InputError(f"ask takes an instance of a securefed.Statistic, with its parameters, not {statistic!r}")
    check_definition(type(statistic))
    named = listed(statistic.columns())
    with session_on(
        sites, [type(statistic)], backend, options, Wanted(named, bool(named), in_given_order=True)
    ) as session:
        session.command = f"securefed.ask(sites, {statistic!r:.200})"
        return session.result(statistic.name, statistic.tabulate(session.sum(statistic), session.coverage))


def open_session(
    sites: Any, statistics: Kinds, backend: str | Backend | None = None, **options: Any
) -> AbstractContextManager[Session]:
    """Start an analysis of your own, which may sum these classes of statistic. The other arguments are as in `ask`."""
    return session_on(sites, listed(statistics), backend, options, Wanted(in_given_order=True))


@contextmanager
def session_on(
    sites: Any, statistics: Kinds, backend: str | Backend | None, options: dict[str, Any], wanted: Wanted | None = None
) -> Iterator[Session]:
    """Yield a session, and give its warnings when it ends."""
    statistics, wanted = [check_definition(kind) for kind in statistics], wanted or Wanted()
    if wanted.kinds is None:
        wanted = replace(wanted, kinds=[kind for kind in Statistic.kinds if all(kind in s.kinds for s in statistics)])
    if isinstance(sites, Connection):
        connection, (columns, left_out) = sites, _choose(sites.study, backend, dict(options), wanted)
    else:
        connection, left_out = _rehearse(sites, backend, options, wanted, [Counts, Screening, *statistics])
        columns = tuple(connection.study.holding)
    if wanted.in_given_order:
        given = [key(name) for name in (*listed(options.get("columns") or ()), *wanted.named, *columns)]
        columns = tuple(sorted(columns, key=lambda name: given.index(key(name))))
    session = Session(connection, columns)
    if wanted.only_named and not columns and not set(map(key, session.variables)) <= set(map(key, wanted.named)):
        session.notes.append(
            "This study does not let a question choose its columns, so all were read, and a gap in any of them "
            "dropped its row. In a new study, only the columns that are needed count."
        )
    if left_out and not wanted.only_named and options.get("columns") is None:
        session.notes.append(f"{quoted(left_out)} was left out" + wanted.if_left_out + ".")
    if coded := [name for name in session.variables if session.coverage.schema.of(name).kind == "binary"]:
        levels = {name: session.coverage.schema[name].levels for name in coded}
        said = "; ".join(f"{name} is 1 for {own[1]} and 0 for {own[0]}" for name, own in levels.items() if own)
        session.notes += [f"{said}."] if said and not any(kind.keeps_gaps for kind in statistics) else []
    try:
        with connection.analysis():
            yield session
    finally:
        session.is_open = False
        # Also before a refusal, which a warning often explains.
        for message in session.warnings:
            warn(message)


def connect_tables(sites: Any, backend: str | Backend | None, options: dict[str, Any] | None = None) -> Rehearsal:
    """Read each site's table, and make a federation of them in this process, for the built-in statistics."""
    statistics = [load_statistic(name) for name in BUILT_IN]
    return _rehearse(sites, backend, options or {}, Wanted(kinds=("number", "binary")), statistics)[0]


def _rehearse(
    sites: Any, backend: str | Backend | None, options: dict[str, Any], wanted: Wanted, statistics: Kinds
) -> tuple[Rehearsal, list[str]]:
    """Also return the columns that were left out for their kind."""
    backend, options = load_backend("shamir" if backend is None else backend), dict(options)
    groups = [[option.name for option in fields(kind)] for kind in (Reading, Rules, backend)]
    known = [*groups[0], *groups[1], *groups[2], "min_contributors", "split_by"]
    if strangers := [name for name in options if name not in known]:
        raise StudyError(unknown("option", strangers[0], known))
    how, rules, settings = ({name: options.pop(name) for name in group if name in options} for group in groups)
    backend, checked_rules, reading = load_backend(backend, **settings), Rules(**rules), Reading(**how)
    is_narrow = wanted.only_named and reading.columns is None
    left_out = _unreadable(reading.schema, wanted, reading.columns)
    reading = replace(reading, exclude=[*reading.exclude, *left_out])
    if is_narrow and not wanted.narrow:
        reading = replace(reading, columns=wanted.named)
    keeps_gaps = any(kind.keeps_gaps for kind in statistics)
    read = SiteTables(sites, reading, options.pop("split_by", None), wanted.named, keeps_gaps, is_narrow)
    left_out += _unreadable(read.schema, wanted, reading.columns)
    held = [name for name in read.schema if name not in left_out]
    if wanted.narrow:
        picked = wanted.narrow(held, list(read.seen))
        held = [name for name in held if name in picked or not is_narrow]
    if not keeps_gaps:
        read.check_gaps(held, checked_rules.min_rows * (checked_rules.small_sites == "sit out"))
    tables = {
        site: table.select([name for name in table.columns if name in held]) for site, table in read.tables.items()
    }
    rehearsal = Rehearsal(
        list(tables),
        backend,
        lambda study, keys: _TableSite(study, keys, tables[keys.name], statistics),
        statistics={kind.name: kind.encoding for kind in statistics},
        versions={kind.name: kind.version for kind in statistics},
        columns={site: table.columns for site, table in tables.items()},
        schema={name: read.schema[name] for name in held if read.schema[name] != Column()},
        rules=checked_rules,
        **options,
    )
    if not keeps_gaps:
        _check_rows(rehearsal, tables)
    return rehearsal, left_out


class _TableSite(Site):
    def __init__(self, study: Study, keys: PrivateKeys, table: Table, statistics: Kinds) -> None:
        super().__init__(study, keys)
        self._table = SiteTable(study, keys.name, table, statistics=statistics)

    def _source(self, question: Question) -> SiteTable:
        return self._table


def _check_rows(rehearsal: Rehearsal, tables: dict[str, Table]) -> None:
    """Name a site with too few rows, which a deployment can only count, if the analysis cannot do without it."""
    study = rehearsal.study
    counts = {site: int(table.is_complete(table.columns).sum()) for site, table in tables.items() if table.columns}
    is_enough = sum(count >= study.rules.min_rows for count in counts.values()) >= study.min_contributors
    for site, count in counts.items():
        if not ((policy := Policy(study, rehearsal.keys[site])).sits_out(count) and is_enough):
            policy.check_rows(count, tables[site].columns)


def _unreadable(schema: Schema, wanted: Wanted, chosen: Any) -> list[str]:
    """List the columns that nothing names, and that are of a kind which the analysis does not read."""
    named = set(map(key, [*wanted.named, *listed(chosen or ())]))
    return [name for name in schema if key(name) not in named and schema[name].kind not in (wanted.kinds or ())]


def _choose(
    study: Study, backend: str | Backend | None, options: dict[str, Any], wanted: Wanted
) -> tuple[Columns, list[str]]:
    """Return the columns that an analysis on a connection reads, and those that are left out for their kind."""
    free = {name: options.pop(name) for name in ("columns", "exclude") if name in options and study.edition > 1}
    if backend not in (None, study.backend, study.backend.name):
        options = {"backend": backend, **options}
    if options:
        remedy = ", or agree on a new study, which lets a question choose" * bool({"columns", "exclude"} & set(options))
        raise StudyError(f"with a connection, the study and the sites decide {quoted(options)}; leave that out{remedy}")
    names, left_out = list(study.holding), _unreadable(study.schema, wanted, free.get("columns"))
    excluded = {find(name, names) for name in (*listed(free.get("exclude", ())), *left_out)}
    chosen = wanted.named if wanted.only_named else names
    if wanted.narrow:
        offered = {find(name, names) for name in listed(free.get("columns") or names)} - excluded
        chosen = wanted.narrow([names[at] for at in sorted(offered)], names)
    if study.edition == 1:
        return (), left_out
    chosen = chosen if free.get("columns") is None else listed(free["columns"])
    if not (kept := {find(name, names) for name in chosen} - excluded):
        raise InputError(f"no column is left to analyse; the study has {quoted(names)}")
    return tuple(names[position] for position in sorted(kept)), left_out
