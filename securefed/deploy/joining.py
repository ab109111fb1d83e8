"""A site's own table, in a study with other machines."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.site_table import SiteTable
from securefed.deploy.ledger import Ledger
from securefed.deploy.party import Participant
from securefed.deploy.studies import describe
from securefed.errors import InputError, quoted, warn
from securefed.federation.keys import PrivateKeys
from securefed.federation.mailbox import Mailbox
from securefed.federation.policy import Policy
from securefed.federation.schema import Schema
from securefed.federation.study import VALUES, Study
from securefed.names import find, key
from securefed.tables.reader import is_path
from securefed.tables.reading import Reading
from securefed.tables.sites import label_of, read_own_table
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

    The table is read at the first question, and read again whenever it has changed.
    """
    opened: dict[bytes | None, SiteTable] = {}

    def data() -> SiteTable:
        if (version := _version_of(table)) not in opened:
            opened.clear()
            opened[version] = _open(study, keys.name, table, reading)
        return opened[version]

    if keys.public == study.coordinator:
        raise InputError(f"{keys.name!r} is the coordinator, which answers nothing: it runs discover, effect or ask")
    _check_role(study, keys, table)
    return Participant(study, keys, ledger, data, confirm)


def check(study: Study, keys: PrivateKeys, table: Any = None, **reading: Any) -> list[str]:
    """Raise if the keys, the table or this installation do not fit the study. Else say what would leave."""
    Mailbox(study, keys)
    _check_role(study, keys, table)
    for name in study.statistics if table is not None else ():
        if name != VALUES:
            check_version(study, load_statistic(name))
    lines = [
        *describe(study),
        f"securefed {__version__} fits: it loads the study and its backend (messages version {study.messages}).",
    ]
    if table is not None:
        own, columns = _open(study, keys.name, table, reading, with_traits=False), study.columns[keys.name]
        complete = own.complete(())
        try:
            own.examine(columns)
            Policy(study, keys).check_rows(int(complete.sum()), columns)
        except InputError as error:
            sits_out = Policy(study, keys).sits_out(int(complete.sum()))
            if study.edition == 1 or (len(complete) < study.rules.min_rows and not sits_out):
                raise
            outcome = (
                "this site would sit out a question about all the columns"
                if sits_out
                else "a question about all the columns would be refused"
            )
            warn(f"{outcome}: " + error.advice)
        lines.append(f"The table fits: {complete.sum():,} complete rows of {len(columns)} columns. Nothing was sent.")
    return lines


def _check_role(study: Study, keys: PrivateKeys, table: Any) -> None:
    if keys.name in study.columns and table is None:
        raise InputError(f"{keys.name!r} is a site and needs its table; on the command line, that is --data")
    if keys.name in study.numbers and keys.name not in study.columns and table is not None:
        raise InputError(f"{keys.name!r} has no table in this study; leave it out, or use a site's key")


def _version_of(table: Any) -> bytes | None:
    """Digest a table, since an edit may leave a file's size and time as they were. A pipe can be read only once."""
    if isinstance(table, pd.DataFrame | np.ndarray):
        # A list or a dict in a cell has no hash, so such columns go as text.
        cells = {
            k: own.astype(str) if own.dtype == object else own for k, (_, own) in enumerate(pd.DataFrame(table).items())
        }
        return hashlib.sha256(pd.util.hash_pandas_object(pd.DataFrame(cells, copy=False)).to_numpy().tobytes()).digest()
    if is_path(table) and not Path(table).is_fifo():
        with suppress(OSError), Path(table).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    return None


def _open(study: Study, site: str, source: Any, options: dict[str, Any], with_traits: bool = True) -> SiteTable:
    columns = study.columns[site]
    declared = {name: column for name, column in study.schema.items() if key(name) in map(key, columns)}
    if decided := {"columns", "schema", "categorical"} & options.keys():
        raise InputError(f"the study says what the columns are; leave {quoted(sorted(decided))} out")
    reading = Reading.of({"columns": columns, "schema": Schema(declared), **options})
    table = read_own_table(site, source, reading, with_traits)
    table = replace(table, columns=tuple(columns[find(name, columns)] for name in table.columns))
    return SiteTable(study, site, table, label_of(site, source), reading.max_dropped)
