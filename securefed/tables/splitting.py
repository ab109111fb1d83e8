"""Cuts one table into a table for each site, by the column that names each row's site."""

from dataclasses import replace

import numpy as np
import pandas as pd

from securefed.aggregator.in_process import COORDINATOR, KEY_HOLDER
from securefed.array_types import Indices
from securefed.errors import InputError, StudyError
from securefed.names import find
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.study import MAX_SITES
from securefed.tables.cells.columns import Words
from securefed.tables.cells.raw import RawColumn, RawTable
from securefed.tables.spelling import MISSING


def split(table: RawTable, name: str) -> dict[str, RawTable]:
    """Return each site's rows, without the column `name`. Raise if a row names no site."""
    column = table.columns[find(name, [column.name for column in table.columns])]
    codes, sites = _sites_of_rows(column)
    if len(sites) > MAX_SITES + len(MISSING):
        raise InputError(f"{name!r} has more than {MAX_SITES} different values; split by a column that names sites")
    for code, site in enumerate(sites):
        if site.lower() in MISSING:
            where = table.place((codes == code).argmax())
            raise InputError(f"{where} has no value in {name!r}, so it belongs to no site; fill in its site")
    rest = replace(table, columns=[other for other in table.columns if other is not column])
    return {site: rest.take(codes == code) for code, site in enumerate(sites)}


def _sites_of_rows(column: RawColumn) -> tuple[Indices, list[str]]:
    """Return each row's position among the sites' names, and those names. A blank cell gives the name ""."""
    stored = Words.of(np.full(column.size, np.nan) if column.stored is None else column.stored)
    # A row's site is its text if it has one, or else its number's value label, or else the number itself.
    value_labels = column.label_of_text
    names = ["", *(value_labels.get(text, text) for text in stored.texts)]
    places = column.per_cell(np.arange(len(column.texts)) + len(names), 0)
    names += column.texts.to_pylist()
    # pandas would take "a" and "a\0" for one text, so it is given numbers.
    place_of_name = {name: place for place, name in enumerate(names)}
    merged = np.array([place_of_name[name] for name in names])
    codes, used = pd.factorize(merged[np.where(places > 0, places, stored.codes + 1)])
    return codes, [names[place] for place in used]


def without_rows_of_no_site(table: RawTable, name: str) -> RawTable:
    """Leave out each row whose cell cannot name a site. Under differential privacy, no row may stop the analysis."""
    codes, sites = _sites_of_rows(table.columns[find(name, [column.name for column in table.columns])])
    if len(sites) > 2 * MAX_SITES:  # far from any table that could be split
        return table
    rows = np.flatnonzero(~np.array(list(map(_can_name_a_site, sites)), bool)[codes])
    if not len(rows):
        return table
    return table.without(
        rows, f"{len(rows):,} rows name no site in {name!r}, and were left out; the first is {table.place(rows[0])}"
    )


def _can_name_a_site(text: str) -> bool:
    try:
        PrivateKeys.generate(text)
    except StudyError:
        return False
    return text.lower() not in MISSING and text not in (COORDINATOR, KEY_HOLDER)
