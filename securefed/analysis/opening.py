"""Starts an analysis: on a connection to real sites, or on their tables with every party in this process."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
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
    with session_on(sites, [type(statistic)], backend, options, named, bool(named), in_given_order=True) as session:
        return session.result(statistic.name, statistic.tabulate(session.sum(statistic), session.coverage))


def open_session(
    sites: Any, statistics: Kinds, backend: str | Backend | None = None, **options: Any
) -> AbstractContextManager[Session]:
    """Start an analysis of your own, which may sum these classes of statistic. The other arguments are as in `ask`."""
    return session_on(sites, listed(statistics), backend, options, in_given_order=True)


@contextmanager
def session_on(
    sites: Any,
    statistics: Kinds,
    backend: str | Backend | None,
    options: dict[str, Any],
    named: Sequence[str] = (),
    only_named: bool = False,
    in_given_order: bool = False,
) -> Iterator[Session]:
    """Yield a session, and give its warnings when it ends.

    Args:
        named: The columns that the question is about, which are never left out unasked.
        only_named: No others are needed, so no others are read or released.
        in_given_order: The columns stand as the caller listed them, and not as the study or the files do.
    """
    statistics, options = [check_definition(kind) for kind in statistics], dict(options)
    schema = sites.study.schema if isinstance(sites, Connection) else Schema(options.get("schema"))
    unreadable = _unreadable(schema, statistics, [*named, *listed(options.get("columns") or ())])
    narrowed = {"columns": named} if only_named else {}
    if isinstance(sites, Connection):
        connection, columns = sites, _choose(sites.study, backend, dict(options), narrowed, unreadable)
    else:
        options = narrowed | options | {"exclude": [*listed(options.get("exclude", ())), *unreadable]}
        connection = rehearsal = connect_tables(sites, backend, options, named, [Counts, Screening, *statistics])
        columns, unreadable = tuple(rehearsal.study.holding), unreadable + rehearsal.left_out
    if in_given_order:
        given = [key(name) for name in (*listed(options.get("columns") or ()), *named, *columns)]
        columns = tuple(sorted(columns, key=lambda name: given.index(key(name))))
    session = Session(connection, columns)
    if only_named and not columns and len(set(map(key, named))) < len(session.variables):
        session.notes.append(
            "This study does not let a question choose its columns, so all were read, and a gap in any of them "
            "dropped its row. In a new study, only the columns that are needed count."
        )
    if unreadable and not only_named and options.get("columns") is None:
        session.notes.append(f"{quoted(unreadable)} was left out, since this method reads no column of that kind.")
    try:
        with connection.analysis():
            yield session
    finally:
        session.is_open = False
        # Also before a refusal, which a warning often explains.
        for message in session.warnings:
            warn(message)


def connect_tables(
    sites: Any,
    backend: str | Backend | None,
    options: dict[str, Any] | None = None,
    needed: Sequence[str] = (),
    statistics: Kinds = (),
) -> "_TableRehearsal":
    """Read each site's table, and make a federation of them in this process, by default for the built-in statistics."""
    backend, options = load_backend("shamir" if backend is None else backend), dict(options or {})
    groups = [[option.name for option in fields(kind)] for kind in (Reading, Rules, backend)]
    known = [*groups[0], *groups[1], *groups[2], "min_contributors", "split_by"]
    if strangers := [name for name in options if name not in known]:
        raise StudyError(unknown("option", strangers[0], known))
    how, rules, settings = ({name: options.pop(name) for name in group if name in options} for group in groups)
    backend, checked_rules, reading = load_backend(backend, **settings), Rules(**rules), Reading(**how)
    statistics = statistics or [load_statistic(name) for name in BUILT_IN]
    read = SiteTables(sites, reading, options.pop("split_by", None), needed)
    wanted = [*needed, *(reading.columns or ())]
    tables = read.complete(left_out := _unreadable(read.schema, statistics, wanted))
    rehearsal = _TableRehearsal(
        list(tables),
        backend,
        lambda study, keys: _TableSite(study, keys, tables[keys.name], statistics),
        statistics={kind.name: kind.encoding for kind in statistics},
        versions={kind.name: kind.version for kind in statistics},
        columns={site: table.columns for site, table in tables.items()},
        schema={name: column for name, column in read.schema.items() if name not in left_out and column != Column()},
        rules=checked_rules,
        **options,
    )
    rehearsal.left_out = left_out
    return rehearsal


class _TableRehearsal(Rehearsal):
    left_out: list[str]
    """The columns that turned out to be of a kind that the statistics do not read."""


class _TableSite(Site):
    def __init__(self, study: Study, keys: PrivateKeys, table: Table, statistics: Kinds) -> None:
        super().__init__(study, keys)
        self._table = SiteTable(study, keys.name, table, statistics=statistics)
        if table.columns:
            Policy(study, keys).check_rows(len(table.values), table.columns)

    def _source(self, question: Question) -> SiteTable:
        return self._table


def _unreadable(schema: Schema, statistics: Kinds, wanted: Sequence[str]) -> list[str]:
    """List the columns that nothing names, and that are of a kind which one of these statistics cannot read."""
    keys = set(map(key, wanted))
    return [
        name for name in schema if key(name) not in keys and any(schema[name].kind not in s.kinds for s in statistics)
    ]


def _choose(
    study: Study, backend: str | Backend | None, options: dict[str, Any], narrowed: dict[str, Any], left_out: list[str]
) -> Columns:
    """Return the columns that an analysis on a connection reads."""
    free = {name: options.pop(name) for name in ("columns", "exclude") if name in options and study.edition > 1}
    if backend not in (None, study.backend, study.backend.name):
        options = {"backend": backend, **options}
    if options:
        remedy = ", or agree on a new study, which lets a question choose" * bool({"columns", "exclude"} & set(options))
        raise StudyError(f"with a connection, the study and the sites decide {quoted(options)}; leave that out{remedy}")
    if study.edition == 1:
        return ()
    names, chosen = list(study.holding), (narrowed | free).get("columns")
    kept = {find(name, names) for name in (names if chosen is None else listed(chosen))}
    kept -= {find(name, names) for name in (*listed(free.get("exclude", ())), *left_out)}
    if not kept:
        raise InputError(f"no column is left to analyse; the study has {quoted(names)}")
    return tuple(names[position] for position in sorted(kept))
