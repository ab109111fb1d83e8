"""Starts an analysis: on a connection to real sites, or on their tables with every party in this process."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from securefed.aggregator.in_process import InProcessConnection
from securefed.analysis.column_selection import Wanted, unreadable
from securefed.analysis.in_process import Kinds, rehearse, rehearse_privately
from securefed.analysis.private_session import PrivateSession, refuse_exact_only
from securefed.analysis.private_table import PrivateStatistic
from securefed.analysis.registry import BUILT_IN, OPENING, check_definition, load_statistic
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend
from securefed.errors import InputError, StudyError, quoted, require, warn
from securefed.names import find, key, listed
from securefed.option_text import Advice
from securefed.privacy.guarantee import Privacy
from securefed.protocol.connection import Connection
from securefed.results.result import Result
from securefed.tables.questions import PRIVATE_STATISTICS, Columns
from securefed.tables.study import Study


def ask(sites: Any, statistic: Statistic, backend: str | Backend | None = None, **options: Any) -> Result:
    """Sum one statistic over the sites, and return it as a table with its disclosure.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        backend: "shamir" by default. A connection's study has its own.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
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
    privacy = (options := dict(options)).pop("privacy", None)
    statistics, wanted = [check_definition(kind) for kind in statistics], wanted or Wanted()
    if wanted.kinds is None:
        wanted = replace(wanted, kinds=[kind for kind in Statistic.kinds if all(kind in s.kinds for s in statistics)])
    if private := is_private(sites, privacy):
        refuse_exact_only(
            {Advice(f"the statistic {s.name!r}"): not issubclass(s, PrivateStatistic) for s in statistics}
        )
    if isinstance(sites, Connection):
        connection, (columns, left_out) = sites, _choose(Study.of(sites.study), backend, dict(options), wanted)
    else:
        connection, left_out = (
            rehearse_privately(sites, backend, options, wanted, statistics, privacy)
            if private
            else rehearse(sites, backend, options, wanted, [*map(load_statistic, OPENING), *statistics])
        )
        columns = tuple(Study.of(connection.study).holding)
    if wanted.in_given_order and not private:
        given = [key(name) for name in (*listed(options.get("columns") or ()), *wanted.named, *columns)]
        columns = tuple(sorted(columns, key=lambda name: given.index(key(name))))
    session = PrivateSession(connection, columns, privacy) if private else Session(connection, columns)
    if left_out and not wanted.only_named and options.get("columns") is None:
        session.notes.append(f"{quoted(left_out)} was left out" + wanted.if_left_out + ".")
    if coded := [name for name in session.variables if session.coverage.schema.of(name).kind == "binary"]:
        levels = {name: session.coverage.schema[name].levels for name in coded}
        levels = {name: own for name, own in levels.items() if own != ("0", "1")}
        said = "; ".join(f"{name} is 1 for {own[1]} and 0 for {own[0]}" for name, own in levels.items() if own)
        session.notes += [f"{said}."] if said and not any(kind.keeps_incomplete_rows for kind in statistics) else []
    try:
        with connection.analysis():
            yield session
    finally:
        session.is_open = False
        # Also before a refusal, which a warning often explains.
        for message in session.warnings:
            warn(message)


def is_private(sites: Any, privacy: Privacy | None) -> bool:
    """An analysis is private if it is asked to be, and always in a private study."""
    if privacy is not None:
        require("privacy", privacy, Privacy)
    return bool(privacy or (isinstance(sites, Connection) and sites.study.privacy))


def connect_tables(
    sites: Any, backend: str | Backend | None, options: dict[str, Any] | None = None
) -> InProcessConnection:
    """Read each site's table, and make a federation of them in this process, for the built-in statistics."""
    statistics = [load_statistic(name) for name in BUILT_IN if name not in PRIVATE_STATISTICS]
    return rehearse(sites, backend, options or {}, Wanted(kinds=("number", "binary")), statistics)[0]


def _choose(
    study: Study, backend: str | Backend | None, options: dict[str, Any], wanted: Wanted
) -> tuple[Columns, list[str]]:
    """Return the columns that an analysis on a connection reads, and those that are left out for their kind."""
    free = {name: options.pop(name) for name in ("columns", "exclude") if name in options}
    if options.get("blur") == study.is_blurred:
        del options["blur"]
    if backend not in (None, study.backend, study.backend.name):
        options = {"backend": backend, **options}
    if options:
        raise StudyError(f"with a connection, the study and the sites decide {quoted(options)}; leave that out")
    names, left_out = list(study.holding), unreadable(study.schema, wanted, free.get("columns"))
    excluded = {find(name, names) for name in (*listed(free.get("exclude", ())), *left_out)}
    chosen = wanted.named if wanted.only_named else names
    if wanted.narrow:
        offered = {find(name, names) for name in listed(free.get("columns") or names)} - excluded
        chosen = wanted.narrow([names[at] for at in sorted(offered)], names)
    chosen = chosen if free.get("columns") is None else listed(free["columns"])
    if not (kept := {find(name, names) for name in chosen} - excluded):
        raise InputError(f"no column is left to analyse; the study has {quoted(names)}")
    return tuple(names[position] for position in sorted(kept)), left_out
