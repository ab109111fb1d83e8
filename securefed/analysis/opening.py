"""Starts an analysis: on a connection to real sites, or on their tables with every party in this process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from numbers import Real
from typing import Any

from securefed.analysis import in_process, wording
from securefed.analysis.analysis import Analysis
from securefed.analysis.column_selection import ColumnSelection
from securefed.analysis.linked import wording as link_wording
from securefed.analysis.linked.session import MAX_TRAFFIC, LinkedSession
from securefed.analysis.private_session import PrivateSession, cannot_be_private
from securefed.analysis.private_table import PrivateStatistic
from securefed.analysis.registry import check_definition
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.analysis.term_columns import columns_of_terms, in_study_order
from securefed.backends import Backend
from securefed.errors import InputError, StudyError, quoted, require
from securefed.names import key, listed
from securefed.option_text import option
from securefed.privacy.guarantee import Privacy
from securefed.protocol.connection import Connection
from securefed.tables.expressions.syntax import is_among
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
    allows_link: bool = False,
) -> Iterator[Analysis]:
    """Yield an analysis that may sum these statistics, and give its warnings when the block ends.

    With `allows_link`, the tables may be linked. The analysis then has a `LinkedSession`, and sums no `Statistic`.
    """
    statistics = [check_definition(kind) for kind in statistics]
    if selection.kinds is None:
        readable = [kind for kind in Statistic.kinds if all(kind in statistic.kinds for statistic in statistics)]
        selection = replace(selection, kinds=readable)
    private = is_private(sites, privacy)
    for statistic in statistics:
        if private and not issubclass(statistic, PrivateStatistic):
            raise cannot_be_private(f"the statistic {statistic.name!r}")

    chosen, patient, where = options.get("columns"), options.get("patient"), options.get("where")
    require("patient", patient or "", str)
    require("where", "" if where is None else where, str)
    options = {name: value for name, value in options.items() if name != "where"}
    selection = replace(selection, where=(where or "").strip())
    if chosen is not None:
        selection, options["columns"] = selection.with_terms(listed(chosen))

    linked = is_linked(sites, options)
    max_traffic = MAX_TRAFFIC
    if linked:
        _check_can_be_linked(allows_link, private, selection)
        max_traffic = _checked_traffic(options.pop("max_traffic", MAX_TRAFFIC))

    connection, columns, left_out = _connect(sites, statistics, backend, options, selection, privacy)
    study = Study.of(connection.study)
    opened: list[Session] = []

    @cache
    def session_on(columns: Columns) -> Session:
        if linked:
            return LinkedSession(connection, columns, max_traffic)
        if private:
            return PrivateSession(connection, columns, patient, selection.where, privacy)
        opened.append(opened[0].beside(columns) if opened else Session(connection, columns, patient, selection.where))
        return opened[-1]

    with connection.analysis():
        if linked and (derived := [term for term in selection.terms if not is_among(term, list(study.holding))]):
            fix = "so add that column to its site's table"
            raise link_wording.cannot_be_linked(f"the term {quoted(derived)}", fix)
        terms = columns_of_terms(selection.terms, columns, study, session_on)
        if terms:
            columns = in_study_order([*columns, *chain(*terms.values())], list(study.holding))
        # Private columns keep the study's order, so that asking again in another order is a free repeat.
        analysis = Analysis(session_on(columns if private else selection.ordered(columns, chosen, terms)), terms)
        if left_out and not selection.only_named and chosen is None:
            analysis.add([wording.columns_left_out(left_out, selection.why_left_out)])
        # Baseline tables and survival curves name every level.
        if not any(statistic.keeps_incomplete_rows or statistic.is_table_of_counts for statistic in statistics):
            analysis.add(wording.about_binary_coding(analysis.coverage, selection.by_level))
        try:
            yield analysis
        finally:
            analysis.close()


def is_private(sites: Any, privacy: Privacy | None) -> bool:
    """An analysis is private if the caller asks for privacy, and always in a private study."""
    if privacy is not None:
        require("privacy", privacy, Privacy)
        return True
    return isinstance(sites, Connection) and sites.study.privacy is not None


def is_linked(sites: Any, options: Mapping[str, Any]) -> bool:
    """An analysis is of linked tables if the caller names a link, and always in a study that has one."""
    return options.get("link") is not None or (isinstance(sites, Connection) and sites.study.has_dealer)


def _check_can_be_linked(allows_link: bool, private: bool, selection: ColumnSelection) -> None:
    if not allows_link:
        raise link_wording.cannot_be_linked("this analysis", "which is for causal discovery and linear effects")
    if private:
        raise cannot_be_private(option("link"))
    if selection.where:
        raise link_wording.cannot_be_linked(
            option("where"),
            "since every site would learn which of its patients meet the filter; if they may know that, remove the "
            "other patients from one site's table",
        )


def _checked_traffic(most: object) -> float:
    if not (isinstance(most, Real) and float(most) >= 0):
        raise InputError(option("max_traffic") + f" must be a number of bytes, such as 4e9, not {most!r}")
    return float(most)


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
        return in_process.connect(sites, backend, options, selection, statistics)
    return in_process.connect_privately(sites, backend, options, selection, statistics, privacy)


def _check_decided_by_study(study: Study, backend: str | Backend | None, options: dict[str, Any]) -> None:
    """Refuse the options that the coordinator cannot set on a connection, unless they only repeat the study."""
    decided = [name for name in options if name not in ("columns", "exclude", "patient")]
    if options.get("blur") == study.is_blurred:
        decided.remove("blur")
    if study.link and key(options.get("link", "")) == key(study.link):
        decided.remove("link")
    if backend not in (None, study.backend, study.backend.name):
        decided.insert(0, "backend")
    if decided:
        raise StudyError(f"with a connection, the study and the sites decide {quoted(decided)}; leave that out")
