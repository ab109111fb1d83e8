"""A site's own table, in a study with other machines."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from securefed.analysis.private_table import PrivateTable
from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.site_table import SiteTable
from securefed.deploy.ledger import Ledger
from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.party import Participant
from securefed.deploy.studies import describe, privacy_so_far
from securefed.disclosure import small_sites
from securefed.errors import InputError, quoted, warn
from securefed.files import concerning
from securefed.names import find, key
from securefed.privacy.guarantee import PrivacyBudget
from securefed.protocol.keys import PrivateKeys, PublicKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.study import VALUES
from securefed.tables.private_reader import read_for_private_study
from securefed.tables.questions import Columns
from securefed.tables.reader import is_path
from securefed.tables.reading import Reading
from securefed.tables.schema import Schema
from securefed.tables.sites import check_names, open_sites, read_own_table, table_label
from securefed.tables.study import Study
from securefed.version import __version__


def participant(
    study: Study,
    keys: PrivateKeys,
    ledger: Ledger,
    table: Any = None,
    confirm: Callable[[str], bool] = lambda description: True,
    **reading: Any,
) -> Participant:
    """Return a site, or with no table a key holder.

    The table is read at the first question, and read again whenever it has changed. In a private study it is read at
    once, since a file that cannot be cut into cells would otherwise show as a refusal.
    """
    # A table that has no digest, such as a pipe, is read once for each participant.
    opened = _last_read(keys.public) if _has_digest(table) else {}

    def data() -> SiteTable | PrivateTable:
        if (version := (study.hash, table_label(keys.name, table), repr(reading), _version_of(table))) not in opened:
            opened.clear()
            if study.privacy:
                opened[version] = _open_privately(study, keys.name, table, reading)
            else:
                opened[version] = _open(study, keys, table, reading)
        return opened[version]

    if keys.public == study.coordinator:
        raise InputError(f"{keys.name!r} is the coordinator, which answers nothing: it runs discover, effect or ask")
    _check_role(study, keys, table)
    party = Participant(study, keys, ledger, data, confirm)
    if study.privacy and table is not None:
        data()
    return party


def check(
    study: Study, keys: PrivateKeys, table: Any = None, *, ledger: Ledger | None = None, **reading: Any
) -> list[str]:
    """Raise if the keys, the table or this installation do not fit the study. Else say what would leave.

    With the party's ledger, also say what is left of a private study's budget.
    """
    Mailbox(study, keys)
    _check_role(study, keys, table)
    for name in study.statistics if table is not None else ():
        if name != VALUES:
            check_version(study, load_statistic(name))
    lines = [
        *describe(study),
        f"securefed {__version__} fits: it loads the study and its backend.",
    ]
    if study.privacy and ledger:
        book = ledger.read() if ledger.path.exists() else LedgerContents(keys.public, ledger.path)
        lines += privacy_so_far(book, PrivacyBudget.of(study.privacy, book.history.cost))
    if study.privacy and table is not None:
        read = _open_privately(study, keys.name, table, reading).table
        if empty := [name for name in read.columns if not read.is_complete([name]).any()]:
            raise InputError(
                f"{table_label(keys.name, table)}: no cell of {quoted(empty)} can be used; correct the column"
            )
        lines.append(_fits(int(read.is_complete(read.columns).sum()), read.columns))
    elif table is not None:
        own, columns = _open(study, keys, table, reading), study.columns[keys.name]
        try:
            if small_sites.takes_part(study, keys.name, own.complete_rows(), columns):
                own.examine(columns)
            else:
                warn("this site has so few complete rows that it would sit out a question about all the columns")
        except InputError as error:
            warn("a question about all the columns would be refused: " + error.advice)
        lines.append(_fits(own.complete_rows(), columns))
    return lines


def _fits(rows: int, columns: Columns) -> str:
    return f"The table fits: {rows:,} complete rows of {len(columns)} columns. Nothing was sent."


def _check_role(study: Study, keys: PrivateKeys, table: Any) -> None:
    if keys.name in study.columns and table is None:
        raise InputError(f"{keys.name!r} is a site and needs its table; on the command line, that is --data")
    if keys.name in study.numbers and keys.name not in study.columns and table is not None:
        raise InputError(f"{keys.name!r} has no table in this study; leave it out, or use a site's key")


@lru_cache(maxsize=8)
def _last_read(site: PublicKeys) -> dict[object, SiteTable | PrivateTable]:
    """Return the place in which this process keeps a site's table.

    A program may make a new participant for each step, and the table is then still read only when it has changed.
    """
    return {}


def _has_digest(table: Any) -> bool:
    return isinstance(table, pd.DataFrame | np.ndarray) or (is_path(table) and Path(table).is_file())


def _version_of(table: Any) -> bytes | None:
    """Digest a table, since an edit may leave a file's size and time as they were."""
    if not _has_digest(table):
        return None
    if is_path(table):
        with suppress(OSError), Path(table).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
        return None
    frame = pd.DataFrame(table)
    digest = hashlib.sha256(repr(list(frame.dtypes.items())).encode())
    digest.update(pd.util.hash_pandas_object(frame.index).to_numpy().data)
    for _, column in frame.items():
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            digest.update(np.ascontiguousarray(column).data)
        else:
            # A list or a dict in a cell has no hash, so such a column goes as text.
            cells = column.astype(str) if column.dtype == object else column
            digest.update(pd.util.hash_pandas_object(cells, index=False).to_numpy().data)
    return digest.digest()


def _reading(study: Study, site: str, options: dict[str, Any]) -> Reading:
    columns = study.columns[site]
    declared = {name: column for name, column in study.schema.items() if key(name) in map(key, columns)}
    if decided := {"columns", "schema", "categorical"} & options.keys():
        raise InputError(f"the study says what the columns are; leave {quoted(sorted(decided))} out")
    return Reading.of({"columns": columns, "schema": Schema(declared), **options})


def _open_privately(study: Study, site: str, source: Any, options: dict[str, Any]) -> PrivateTable:
    reading, columns = _reading(study, site, options), study.columns[site]
    ((_, label, cells),) = open_sites({site: source}, reading, None, {*map(key, columns)}, is_private=True)
    with concerning(label):
        check_names(reading, [column.name for column in cells.columns])
    return PrivateTable(study, site, read_for_private_study(label, cells, columns, reading))


def _open(study: Study, keys: PrivateKeys, source: Any, options: dict[str, Any]) -> SiteTable:
    site = keys.name
    reading, columns = _reading(study, site, options), study.columns[site]
    table = read_own_table(site, source, reading)
    table = replace(table, columns=tuple(columns[find(name, columns)] for name in table.columns))
    return SiteTable(study, site, table, keys.identity, table_label(site, source), reading.max_dropped)
