"""A site's side of a deployed study of tables: checking the site's own table, and answering questions from it."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from securefed.analysis.linked.dealer import LinkDealer
from securefed.analysis.linked.site import LinkedTable
from securefed.analysis.private_table import PrivateTable
from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.site_table import SiteTable
from securefed.deploy.ledger import Ledger
from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.party import Participant
from securefed.deploy.study_description import describe, privacy_so_far
from securefed.disclosure import small_sites
from securefed.errors import InputError, quoted, warn
from securefed.files import concerning
from securefed.names import find, key
from securefed.option_text import Advice
from securefed.privacy.guarantee import PrivacyBudget
from securefed.protocol.keys import PrivateKeys, PublicKeys
from securefed.protocol.mailbox import check_party
from securefed.protocol.study import VALUES
from securefed.tables.cells.objects import plain_cells
from securefed.tables.private_reader import read_for_private_study
from securefed.tables.questions import LINKED_STATISTICS
from securefed.tables.reader import is_path
from securefed.tables.reading import Reading
from securefed.tables.schema import Schema
from securefed.tables.sites import check_names, open_sites, read_own_table, table_label
from securefed.tables.study import Study
from securefed.tables.table import Table
from securefed.version import __version__

_Opened = SiteTable | PrivateTable | LinkedTable


def participant(
    study: Study,
    keys: PrivateKeys,
    ledger: Ledger,
    table: Any = None,
    confirm: Callable[[str], bool] = lambda description: True,
    **reading: Any,
) -> Participant:
    """Return the `Participant` for a site with its table, or for a key holder, which has no table.

    The table is read at the first question, and again whenever it has changed. In a private study it is also read at
    once. Otherwise a file that cannot be parsed would cause a refusal, and that would tell the coordinator something.

    Args:
        table: A file's path, a DataFrame or an array.
        confirm: As for `Participant`.
        reading: Options for reading the table. The columns and their schema come from the study.
    """
    # A table that cannot be digested, such as a pipe, cannot be recognised again. So each participant reads its own.
    opened = _last_read(keys.public) if _has_digest(table) else {}

    def data() -> _Opened | LinkDealer:
        if keys.public == study.key_holder:
            return LinkDealer(study, keys.identity)
        version = (study.hash, table_label(keys.name, table), repr(reading), _digest_of(table))
        if version not in opened:
            opened.clear()
            if study.privacy:
                opened[version] = _open_privately(study, keys.name, table, reading)
            else:
                opened[version] = _open(study, keys, table, reading)
        return opened[version]

    if keys.public == study.coordinator:
        raise InputError(
            f"{keys.name!r} is the coordinator, which asks questions and answers none; use a site's key here, or run "
            "an analysis such as discover, effect or ask"
        )
    _check_role(study, keys, table)
    party = Participant(study, keys, ledger, data, confirm)
    if study.privacy and table is not None:
        data()
    return party


def check(
    study: Study,
    keys: PrivateKeys,
    table: Any = None,
    *,
    ledger: Ledger | None = None,
    strict: bool = False,
    **reading: Any,
) -> list[str]:
    """Check that the keys, the table and this installation fit a study, and return lines that describe the study.

    Nothing is sent. With the party's `ledger`, the lines also say what is left of a private study's budget. If the site
    could answer only questions about some of its columns, that is a warning, or with `strict` an error.
    """
    check_party(study, keys)
    study = Study.of(study)
    _check_role(study, keys, table)
    if table is not None:
        for name in study.statistics:
            if name not in (VALUES, *LINKED_STATISTICS):
                check_version(study, load_statistic(name))
    lines = [*describe(study), f"securefed {__version__} fits: it loads the study and its backend."]
    if study.privacy and ledger:
        contents = ledger.read() if ledger.path.exists() else LedgerContents(keys.public, ledger.path)
        lines += privacy_so_far(contents, PrivacyBudget.of(study.privacy, contents.history.cost))
    if table is not None:
        if study.privacy:
            lines += _about_table(_check_private_table(study, keys, table, reading))
        else:
            lines += _about_table(_check_table(study, keys, table, reading, strict))
    return lines


def _about_table(table: Table) -> list[str]:
    if table.link_keys is not None:
        patients = f"The table has {len(table.link_keys):,} patients, and {table.identifier!r} is never sent."
    elif table.identifier is None:
        patients = "The table has no identifier, so each row counts as another patient."
    else:
        patients = f"By {table.identifier!r}, which is never sent, the table has {len(table.patients):,} patients."
    rows = table.is_complete(table.columns).sum()
    return [patients, f"The table fits: {rows:,} complete rows of {len(table.columns)} columns. Nothing was sent."]


def _check_table(study: Study, keys: PrivateKeys, source: Any, options: dict[str, Any], strict: bool) -> Table:
    """Read the table, and warn or raise if the site could not answer a question about all its columns."""
    site, columns = _open(study, keys, source, options), study.columns[keys.name]
    patients = site.table.patients.count(site.table.is_complete(columns))
    try:
        if small_sites.takes_part(study, keys.name, patients, columns):
            site.selector.examine(columns)
            return site.table
        problem = Advice("this site has so few complete rows that it would sit out a question about all the columns")
    except InputError as error:
        problem = "a question about all the columns would be refused: " + error.advice
    if strict:
        raise InputError(problem + ". To take part with the table as it is, first run `securefed approve`")
    warn(problem)
    return site.table


def _check_private_table(study: Study, keys: PrivateKeys, source: Any, options: dict[str, Any]) -> Table:
    """Read the table, and raise if a column has no usable value.

    A private site never refuses because of its data, so this check is the operator's chance to see such a fault.
    """
    table = _open_privately(study, keys.name, source, options).table
    if empty := [name for name in table.columns if not table.is_complete([name]).any()]:
        raise InputError(
            f"{table_label(keys.name, source)}: no cell of {quoted(empty)} can be used; correct the column"
        )
    return table


def _check_role(study: Study, keys: PrivateKeys, table: Any) -> None:
    if keys.name in study.columns and table is None:
        raise InputError(f"{keys.name!r} is a site and needs its table; on the command line, that is --data")
    if keys.name in study.numbers and keys.name not in study.columns and table is not None:
        raise InputError(f"{keys.name!r} has no table in this study; leave the table out, or use a site's key")


@lru_cache(maxsize=8)
def _last_read(site: PublicKeys) -> dict[object, _Opened]:
    """Return the dict in which this process keeps the table that it last read for a site.

    A program may make a new participant for each step. With this cache, an unchanged table is still read only once.
    """
    return {}


def _has_digest(table: Any) -> bool:
    return isinstance(table, pd.DataFrame | np.ndarray) or (is_path(table) and Path(table).is_file())


def _digest_of(table: Any) -> bytes | None:
    """Digest a table's contents, to see whether it has changed. An edit may leave a file's size and time alone."""
    if not _has_digest(table):
        return None
    if is_path(table):
        with suppress(OSError), Path(table).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
        return None
    frame = pd.DataFrame(table)
    digest = hashlib.sha256(repr(list(frame.dtypes.items())).encode())
    levels = (frame.index.get_level_values(level).to_series() for level in range(frame.index.nlevels))
    for column in chain(levels, (column for _, column in frame.items())):
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            digest.update(np.ascontiguousarray(column).data)
        elif column.dtype.kind in "biufmM":
            digest.update(pd.util.hash_pandas_object(column, index=False).to_numpy().data)
        else:
            digest.update(_digest_of_cells(column))
    return digest.digest()


def _digest_of_cells(column: pd.Series) -> bytes:
    """Digest cells of any type. In a private study, no odd cell may make this raise."""
    cells = plain_cells(column.astype(object))
    is_long = np.isfinite(cells.numbers) & (np.abs(cells.numbers) >= 2**53)  # a float has lost their last digits
    parts = cells.numbers.tobytes(), cells.is_percentage.tobytes(), cells.texts.to_pylist(), repr([*column[is_long]])
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def _reading(study: Study, site: str, options: dict[str, Any]) -> Reading:
    """Combine the operator's options for reading with the columns and schema that the study sets for this site."""
    columns = study.columns[site]
    declared = {name: column for name, column in study.schema.items() if key(name) in map(key, columns)}
    if decided := {"columns", "schema", "categorical", "link"} & options.keys():
        raise InputError(f"the study already sets the columns and their kinds; leave {quoted(sorted(decided))} out")
    return Reading.of({"columns": columns, "schema": Schema(declared), "link": study.link, **options})


def _open_privately(study: Study, site: str, source: Any, options: dict[str, Any]) -> PrivateTable:
    reading, columns = _reading(study, site, options), study.columns[site]
    ((_, label, cells),) = open_sites({site: source}, reading, None, {*map(key, columns)}, is_private=True)
    with concerning(label):
        check_names(reading, [column.name for column in cells.columns])
    return PrivateTable(study, site, read_for_private_study(label, cells, columns, reading))


def _open(study: Study, keys: PrivateKeys, source: Any, options: dict[str, Any]) -> SiteTable | LinkedTable:
    site = keys.name
    reading, columns = _reading(study, site, options), study.columns[site]
    table = read_own_table(site, source, reading)
    # The file may spell a column differently from the study, as in "Age" for "age". The study's spelling is used.
    table = replace(table, columns=tuple(columns[find(name, columns)] for name in table.columns))
    if study.link:
        # This study's key holder may have been a site in another study, and so have learned that study's key of the
        # tags. The study's hash gives each study a different key.
        secret = keys.identity + study.hash
        return LinkedTable(study, site, table, secret, table_label(site, source), reading.max_dropped)
    return SiteTable(study, site, table, keys.identity, table_label(site, source), reading.max_dropped)
