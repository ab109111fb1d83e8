"""Reads every site's table, and runs all the parties of a federation in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from securefed.aggregator.in_process import InProcessConnection
from securefed.analysis.column_selection import ColumnSelection
from securefed.analysis.linked.dealer import LinkDealer
from securefed.analysis.linked.plan import ENCODINGS
from securefed.analysis.linked.site import LinkedTable
from securefed.analysis.private_session import refuse_rules
from securefed.analysis.private_table import PrivateTable
from securefed.analysis.registry import BUILT_IN, OPENING, load_statistic
from securefed.analysis.site_table import SiteTable
from securefed.analysis.statistic import Statistic
from securefed.analysis.table_connection import TableConnection
from securefed.backends import Backend, load_backend
from securefed.errors import InputError, StudyError, quoted, unknown
from securefed.names import find, key
from securefed.option_text import option
from securefed.privacy.guarantee import Privacy
from securefed.protocol.data import Source
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.question import Question
from securefed.protocol.site import Site
from securefed.tables.expressions.syntax import is_among
from securefed.tables.private_reader import read_for_private_study
from securefed.tables.questions import PRIVATE_STATISTICS, Columns
from securefed.tables.reading import Reading
from securefed.tables.rule_settings import Rules
from securefed.tables.schema import Column
from securefed.tables.sites import SiteTables, check_names, open_sites
from securefed.tables.study import Study
from securefed.tables.table import Table

Kinds = Sequence[type[Statistic]]


@dataclass(frozen=True)
class _Options:
    """An analysis's keyword arguments, sorted by what they configure."""

    backend: Backend
    rules: Rules
    reading: Reading
    split_by: Any
    study: dict[str, Any]
    """Further arguments of `Study`."""

    @classmethod
    def of(cls, backend: str | Backend | None, options: Mapping[str, Any]) -> "_Options":
        backend = load_backend("shamir" if backend is None else backend)
        of_reading, of_rules, of_backend = (
            [field.name for field in fields(kind)] for kind in (Reading, Rules, backend)
        )
        known = [*of_reading, *of_rules, *of_backend, "min_contributors", "split_by", "where"]
        for name in options:
            if name not in known:
                raise StudyError(unknown("option", name, known))

        def given(names: Sequence[str]) -> dict[str, Any]:
            return {name: options[name] for name in names if name in options}

        return cls(
            backend=load_backend(backend, **given(of_backend)),
            rules=Rules(**given(of_rules)),
            reading=Reading(**given(of_reading)),
            split_by=options.get("split_by"),
            study=given(["min_contributors"]),
        )


def connect_tables(
    sites: Any, backend: str | Backend | None, options: dict[str, Any] | None = None
) -> InProcessConnection:
    """Return a connection to these tables that allows every built-in statistic, so that several analyses can use it."""
    statistics = [load_statistic(name) for name in BUILT_IN if name not in PRIVATE_STATISTICS]
    connection, *_ = connect(sites, backend, options or {}, ColumnSelection(kinds=("number", "binary")), statistics)
    return connection


def connect(
    sites: Any, backend: str | Backend | None, given: dict[str, Any], selection: ColumnSelection, statistics: Kinds
) -> tuple[InProcessConnection, Columns, list[str]]:
    """Return a connection to the tables, the columns to analyse, and the columns that were left out for their kind.

    The caller holds every table, so totals are exact unless the options ask for blurring.
    """
    options = _Options.of(backend, {"blur": False} | given)
    reading = options.reading
    reads_only_named = selection.only_named and reading.columns is None
    left_out = selection.of_other_kinds(reading.schema, reading.columns)
    undeclared = [name for name in selection.by_level if name not in reading.schema]
    # A term or the filter may read a column that is not to be analysed itself.
    excluded, possible_sources = [*reading.exclude, *left_out], selection.possible_sources
    unread = [name for name in excluded if not is_among(name, possible_sources)]
    reading = replace(reading, exclude=unread, categorical=[*reading.categorical, *undeclared])
    if reads_only_named and not selection.narrow:
        reading = replace(reading, columns=selection.named)
    keeps_incomplete_rows = any(kind.keeps_incomplete_rows for kind in statistics)
    to_read = [*selection.named, *possible_sources]
    read = SiteTables(sites, reading, options.split_by, to_read, keeps_incomplete_rows, reads_only_named)

    # The kinds of the columns that no schema declares are known only now.
    left_out += selection.of_other_kinds(read.schema, reading.columns)
    columns = [name for name in read.schema if name not in left_out and not is_among(name, excluded)]
    if possible_sources and (reads_only_named or reading.columns is not None):
        columns = [name for name in columns if is_among(name, [*selection.named, *(reading.columns or ())])]
    if selection.narrow:
        needed = selection.narrow(columns, list(read.seen))
        if reads_only_named:
            columns = [name for name in columns if name in needed]
    unusable = [name for name in read.seen if name and name not in read.schema]
    of_terms, row_filter = selection.sources([*read.schema, *unusable], read.schema)
    in_study = [*columns, *of_terms, *(row_filter.columns if row_filter else ())]
    if empty := [name for name in in_study if name in unusable]:
        raise InputError(f"the column {quoted(empty)} is empty at every site; leave it out")
    if not keeps_incomplete_rows:
        read.check_missing_values([*columns, *of_terms], row_filter)

    tables = {
        site: table.select([name for name in table.columns if name in in_study]) for site, table in read.tables.items()
    }
    schema = {name: read.schema[name] for name in in_study if read.schema[name] != Column()}
    statistics = [*map(load_statistic, OPENING), *statistics]
    connection = _federation(tables, options, statistics, schema=schema, rules=options.rules)
    connection.found_levels = frozenset(name for name in schema if name not in reading.schema)
    return connection, _among(connection, columns), left_out


def connect_privately(
    sites: Any,
    backend: str | Backend | None,
    given: dict[str, Any],
    selection: ColumnSelection,
    statistics: Kinds,
    privacy: Privacy,
) -> tuple[InProcessConnection, Columns, list[str]]:
    """Like `connect`, under differential privacy.

    Which columns are read, and as what kind, depends only on the tables' headers and the user's declarations. If it
    depended on the rows, it would reveal something about them without any noise.
    """
    if given.get("blur"):
        raise StudyError("differential privacy takes the place of blurring; leave " + option("blur") + " out")
    options = _Options.of(backend, given | {"blur": True})
    refuse_rules(options.rules)
    reading = replace(options.reading, schema=options.reading.schema.with_bounds(privacy.bounds))
    to_read = set(map(key, [*selection.named, *selection.possible_sources]))
    opened = list(open_sites(sites, reading, options.split_by, to_read, is_private=True))
    spellings: dict[str, str] = {}
    for *_, table in opened:
        for column in table.columns:
            if column.name:
                spellings.setdefault(key(column.name), column.name)
    seen = list(spellings.values())
    check_names(reading, seen)

    left_out = selection.of_other_kinds(reading.schema, reading.columns)
    chosen = set(map(key, seen if reading.columns is None else reading.columns))
    chosen -= set(map(key, [*reading.exclude, *left_out]))
    columns = [name for name in seen if key(name) in chosen]
    if selection.only_named:
        names = selection.narrow(columns, seen) if selection.narrow else selection.named
        needed = {find(name, columns) for name in names}
        if reading.columns is None:
            columns = [columns[at] for at in sorted(needed)]
    of_terms, row_filter = selection.sources(seen, reading.schema)
    in_study = [name for name in seen if name in (*columns, *of_terms, *(row_filter.columns if row_filter else ()))]
    reading.schema.check_bounded(in_study)

    reading = replace(reading, exclude=[name for name in reading.exclude if not is_among(name, in_study)])
    tables = {site: read_for_private_study(label, table, in_study, reading) for site, label, table in opened}
    schema = {name: reading.schema[name] for name in in_study}
    connection = _federation(tables, options, statistics, schema=schema, privacy=replace(privacy, bounds={}))
    return connection, _among(connection, columns), left_out


def _among(connection: InProcessConnection, columns: Sequence[str]) -> Columns:
    """Put these columns in the study's order."""
    return tuple(name for name in Study.of(connection.study).holding if name in columns)


def _federation(tables: dict[str, Table], options: _Options, statistics: Kinds, **study: Any) -> TableConnection:
    if options.reading.link:
        study["link"] = options.reading.link
        study["statistics"] = ENCODINGS
        study["make_dealer"] = partial(LinkDealer, private_key=b"")
        study["min_contributors"] = 1  # `Study` raises this to the number of sites
    else:
        study["statistics"] = {kind.name: kind.encoding for kind in statistics}
        study["versions"] = {kind.name: kind.version for kind in statistics}
        study.update(options.study)
    return TableConnection(
        list(tables),
        options.backend,
        lambda study, keys: _TableSite(study, keys, _source(study, keys.name, tables[keys.name], options, statistics)),
        study_class=Study,
        columns={site: table.columns for site, table in tables.items()},
        **study,
    )


def _source(study: Study, site: str, table: Table, options: _Options, statistics: Kinds) -> Source:
    # The keys are new in every call. The secret weights come from the site's name in place of its key, so that a
    # repeated call gives the same result.
    secret = site.encode()
    if study.privacy:
        return PrivateTable(study, site, table)
    if study.link:
        return LinkedTable(study, site, table, secret, max_dropped=options.reading.max_dropped, in_one_process=True)
    return SiteTable(study, site, table, secret, statistics=statistics, in_one_process=True)


class _TableSite(Site):
    """A site that answers from a table in this process."""

    def __init__(self, study: Study, keys: PrivateKeys, table: Source) -> None:
        super().__init__(study, keys)
        self._table = table

    def _source(self, question: Question) -> Source:
        return self._table
