"""Joins the causal methods to sites: the statistics that a site offers, and a federation made from tables."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

from securefed.analysis import screening as screening_statistic
from securefed.analysis.rows import SiteData
from securefed.analysis.session import Session
from securefed.backends import Backend, load_backend
from securefed.errors import SecureFedError, StudyError, quoted, unknown, warn
from securefed.federation.connection import Connection
from securefed.federation.rules import Rules
from securefed.federation.site import Statistic
from securefed.federation.study import Study
from securefed.methods.ece import statistics as ece_statistics
from securefed.methods.ishc import statistics as ishc_statistic
from securefed.rehearsal.federation import LocalConnection
from securefed.tables.reading import Reading
from securefed.tables.sites import read_sites
from securefed.tables.table import Table

_STATISTICS = {
    screening_statistic.NAME: (screening_statistic.screening, screening_statistic.ENCODING),
    ishc_statistic.NAME: (ishc_statistic.cumulants, ishc_statistic.ENCODING),
    **ece_statistics.STATISTICS,
}
ENCODINGS = {name: encoding for name, (_, encoding) in _STATISTICS.items()}


def site_statistics(study: Study, site: str, table: Table) -> dict[str, Statistic]:
    data = SiteData(study, site, table)
    return {name: partial(function, data) for name, (function, _) in _STATISTICS.items()}


@contextmanager
def open_session(
    sites: Any, backend: str | Backend | None, options: dict[str, Any], needed: Iterable[str] = ()
) -> Iterator[Session]:
    """Start an analysis on a connection, or on tables with all parties in this process. Warn when it ends."""
    if isinstance(sites, Connection):
        _check_no_options(sites.study, backend, options)
    connection = sites if isinstance(sites, Connection) else connect_tables(sites, backend, options, needed)
    session = Session(connection)
    try:
        yield session
    except SecureFedError as error:
        connection.conclude(error)
        raise
    else:
        connection.conclude()
    finally:
        # Also before a refusal, which a warning often explains.
        for message in session.warnings:
            warn(message)


def _check_no_options(study: Study, backend: str | Backend | None, options: dict[str, Any]) -> None:
    if backend not in (None, study.backend, study.backend.name):
        options = {"backend": backend, **options}
    if options:
        raise StudyError(f"with a connection, the study and the sites decide {quoted(options)}; leave that out")


def connect_tables(
    sites: Any, backend: str | Backend | None, options: dict[str, Any] | None = None, needed: Iterable[str] = ()
) -> LocalConnection:
    """Read each site's table, and make a federation of them in this process."""
    backend, options = load_backend("shamir" if backend is None else backend), dict(options or {})
    groups = [[option.name for option in fields(kind)] for kind in (Reading, Rules, backend)]
    known = [*groups[0], *groups[1], *groups[2], "min_contributors", "split_by"]
    if strangers := [name for name in options if name not in known]:
        raise StudyError(unknown("option", strangers[0], known))
    reading, rules, settings = ({name: options.pop(name) for name in group if name in options} for group in groups)
    backend, checked_rules = load_backend(backend, **settings), Rules(**rules)
    tables = read_sites(sites, Reading(**reading), options.pop("split_by", None), needed)
    connection = LocalConnection(
        list(tables),
        backend,
        lambda study, site: site_statistics(study, site, tables[site]),
        statistics=ENCODINGS,
        columns={site: table.columns for site, table in tables.items()},
        rules=checked_rules,
        **options,
    )
    connection.tables = tables
    return connection
