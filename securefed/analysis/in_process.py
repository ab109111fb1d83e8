"""Reads every site's table, and makes a federation of them in this process."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from securefed.aggregator.in_process import InProcessConnection
from securefed.analysis.column_selection import Wanted, unreadable
from securefed.analysis.private_session import refuse_rules
from securefed.analysis.private_table import PrivateTable
from securefed.analysis.site_table import SiteTable
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend, load_backend
from securefed.errors import StudyError, unknown
from securefed.names import find, key
from securefed.option_text import option
from securefed.privacy.guarantee import Privacy
from securefed.protocol.data import Source
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.question import Question
from securefed.protocol.site import Site
from securefed.tables.private_reader import read_for_private_study
from securefed.tables.reading import Reading
from securefed.tables.rule_settings import Rules
from securefed.tables.schema import Column
from securefed.tables.sites import SiteTables, check_names, open_sites
from securefed.tables.study import Study
from securefed.tables.table import Table

Kinds = Sequence[type[Statistic]]


def rehearse(
    sites: Any, backend: str | Backend | None, options: dict[str, Any], wanted: Wanted, statistics: Kinds
) -> tuple[InProcessConnection, list[str]]:
    """Also return the columns that were left out for their kind."""
    backend, checked_rules, reading, options = _sorted_out(backend, {"blur": False} | options)
    is_narrow = wanted.only_named and reading.columns is None
    left_out = unreadable(reading.schema, wanted, reading.columns)
    reading = replace(reading, exclude=[*reading.exclude, *left_out])
    if is_narrow and not wanted.narrow:
        reading = replace(reading, columns=wanted.named)
    keeps_incomplete_rows = any(kind.keeps_incomplete_rows for kind in statistics)
    read = SiteTables(sites, reading, options.pop("split_by", None), wanted.named, keeps_incomplete_rows, is_narrow)
    left_out += unreadable(read.schema, wanted, reading.columns)
    held = [name for name in read.schema if name not in left_out]
    if wanted.narrow:
        picked = wanted.narrow(held, list(read.seen))
        held = [name for name in held if name in picked or not is_narrow]
    if not keeps_incomplete_rows:
        read.check_missing_values(held)
    tables = {
        site: table.select([name for name in table.columns if name in held]) for site, table in read.tables.items()
    }
    rehearsal = InProcessConnection(
        list(tables),
        backend,
        lambda study, keys: _TableSite(study, keys, tables[keys.name], statistics),
        study_class=Study,
        statistics={kind.name: kind.encoding for kind in statistics},
        versions={kind.name: kind.version for kind in statistics},
        columns={site: table.columns for site, table in tables.items()},
        schema={name: read.schema[name] for name in held if read.schema[name] != Column()},
        rules=checked_rules,
        **options,
    )
    return rehearsal, left_out


def rehearse_privately(
    sites: Any,
    backend: str | Backend | None,
    options: dict[str, Any],
    wanted: Wanted,
    statistics: Kinds,
    privacy: Privacy,
) -> tuple[InProcessConnection, list[str]]:
    """Which columns are read, and as what, follows from the tables' headers and the declarations alone."""
    if options.get("blur"):
        raise StudyError("differential privacy takes the place of blurring; leave " + option("blur") + " out")
    backend, rules, reading, options = _sorted_out(backend, options | {"blur": True})
    refuse_rules(rules)
    reading = replace(reading, schema=reading.schema.with_bounds(privacy.bounds))
    opened = list(open_sites(sites, reading, options.pop("split_by", None), {*map(key, wanted.named)}, is_private=True))
    spellings = {key(column.name): column.name for *_, table in opened[::-1] for column in table.columns if column.name}
    seen = list(dict.fromkeys(spellings[key(c.name)] for *_, table in opened for c in table.columns if c.name))
    check_names(reading, seen)
    left_out = unreadable(reading.schema, wanted, reading.columns)
    chosen = {*map(key, seen if reading.columns is None else reading.columns)} - {
        *map(key, [*reading.exclude, *left_out])
    }
    held = [name for name in seen if key(name) in chosen]
    if wanted.only_named:
        picked = {find(name, held) for name in (wanted.narrow(held, seen) if wanted.narrow else wanted.named)}
        held = [name for at, name in enumerate(held) if at in picked or reading.columns is not None]
    reading.schema.check_bounded(held)
    tables = {site: read_for_private_study(label, table, held, reading) for site, label, table in opened}
    rehearsal = InProcessConnection(
        list(tables),
        backend,
        lambda study, keys: _TableSite(study, keys, tables[keys.name], statistics),
        study_class=Study,
        statistics={kind.name: kind.encoding for kind in statistics},
        columns={site: table.columns for site, table in tables.items()},
        schema={name: reading.schema[name] for name in held},
        privacy=replace(privacy, bounds={}),
        **options,
    )
    return rehearsal, left_out


def _sorted_out(
    backend: str | Backend | None, options: dict[str, Any]
) -> tuple[Backend, Rules, Reading, dict[str, Any]]:
    """Give each option to what it belongs to, and return the rest."""
    backend, options = load_backend("shamir" if backend is None else backend), dict(options)
    groups = [[option.name for option in fields(kind)] for kind in (Reading, Rules, backend)]
    known = [*groups[0], *groups[1], *groups[2], "min_contributors", "split_by"]
    if strangers := [name for name in options if name not in known]:
        raise StudyError(unknown("option", strangers[0], known))
    how, rules, settings = ({name: options.pop(name) for name in group if name in options} for group in groups)
    return load_backend(backend, **settings), Rules(**rules), Reading(**how), options


class _TableSite(Site):
    def __init__(self, study: Study, keys: PrivateKeys, table: Table, statistics: Kinds) -> None:
        super().__init__(study, keys)
        self._table: Source
        if study.privacy:
            self._table = PrivateTable(study, keys.name, table)
        else:
            # A rehearsal's keys are new each time, so its weights rest on the tables alone and a call can be repeated.
            self._table = SiteTable(
                study,
                keys.name,
                table,
                keys.name.encode(),
                statistics=statistics,
                is_exact_rehearsal=not study.is_blurred,
            )

    def _source(self, question: Question) -> Source:
        return self._table
