"""Starts an analysis: on a connection to real sites, or on their tables with every party in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from securefed.analysis import in_process, wording
from securefed.analysis.analysis import Analysis
from securefed.analysis.column_selection import ColumnSelection
from securefed.analysis.private_session import PrivateSession, cannot_be_private
from securefed.analysis.private_table import PrivateStatistic
from securefed.analysis.registry import check_definition
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend
from securefed.errors import StudyError, quoted, require
from securefed.privacy.guarantee import Privacy
from securefed.protocol.connection import Connection
from securefed.tables.questions import Columns
from securefed.tables.study import Study


@contextmanager
def open_analysis(
    sites: Any,
    statistics: Sequence[type[Statistic]],
    backend: str | Backend | None,
    options: dict[str, Any],
    selection: ColumnSelection,
    privacy: Privacy | None,
) -> Iterator[Analysis]:
    """Yield an analysis that may sum these statistics, and give its warnings when the block ends."""
    statistics = [check_definition(kind) for kind in statistics]
    if selection.kinds is None:
        readable = [kind for kind in Statistic.kinds if all(kind in statistic.kinds for statistic in statistics)]
        selection = replace(selection, kinds=readable)
    private = is_private(sites, privacy)
    for statistic in statistics:
        if private and not issubclass(statistic, PrivateStatistic):
            raise cannot_be_private(f"the statistic {statistic.name!r}")

    connection, columns, left_out = _connect(sites, statistics, backend, options, selection, privacy)
    patient = options.get("patient")
    require("patient", patient or "", str)
    if private:
        # The columns keep the study's order, so that asking again in another order is a free repeat.
        analysis = Analysis(PrivateSession(connection, columns, privacy, patient))
    else:
        analysis = Analysis(Session(connection, selection.ordered(columns, options.get("columns")), patient))
    if left_out and not selection.only_named and options.get("columns") is None:
        analysis.add([wording.columns_left_out(left_out, selection.why_left_out)])
    if not any(statistic.keeps_incomplete_rows for statistic in statistics):  # a baseline table names every level
        analysis.add(wording.about_binary_coding(analysis.coverage, selection.by_level))
    try:
        with connection.analysis():
            yield analysis
    finally:
        analysis.close()


def is_private(sites: Any, privacy: Privacy | None) -> bool:
    """An analysis is private if the caller asks for privacy, and always in a private study."""
    if privacy is not None:
        require("privacy", privacy, Privacy)
        return True
    return isinstance(sites, Connection) and sites.study.privacy is not None


def _connect(
    sites: Any,
    statistics: Sequence[type[Statistic]],
    backend: str | Backend | None,
    options: dict[str, Any],
    selection: ColumnSelection,
    privacy: Privacy | None,
) -> tuple[Connection, Columns, list[str]]:
    """Return the connection, the columns to analyse, and the columns that are left out for their kind."""
    if isinstance(sites, Connection):
        study = Study.of(sites.study)
        _check_decided_by_study(study, backend, options)
        return sites, *selection.in_study(study, options.get("columns"), options.get("exclude", ()))
    if privacy is None:
        connection, left_out = in_process.connect(sites, backend, options, selection, statistics)
    else:
        connection, left_out = in_process.connect_privately(sites, backend, options, selection, statistics, privacy)
    return connection, tuple(Study.of(connection.study).holding), left_out


def _check_decided_by_study(study: Study, backend: str | Backend | None, options: dict[str, Any]) -> None:
    """Refuse the options that the coordinator cannot set on a connection, unless they only repeat the study."""
    decided = [name for name in options if name not in ("columns", "exclude", "patient")]
    if options.get("blur") == study.is_blurred:
        decided.remove("blur")
    if backend not in (None, study.backend, study.backend.name):
        decided.insert(0, "backend")
    if decided:
        raise StudyError(f"with a connection, the study and the sites decide {quoted(decided)}; leave that out")
