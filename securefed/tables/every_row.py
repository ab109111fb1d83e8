"""Reads some columns of one table and keeps every row in its place, for answers that are given row by row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from securefed.errors import warn
from securefed.files import concerning
from securefed.names import find, key
from securefed.tables.kinds import settle_as_declared
from securefed.tables.reader import is_path, only_patients, open_all_rows, read_columns
from securefed.tables.reading import Reading
from securefed.tables.schema import Schema
from securefed.tables.sites import check_names, table_label


def read_every_row(source: Any, schema: Schema, options: Mapping[str, Any]) -> pd.DataFrame:
    """Return the schema's columns as numbers, coded as in `Table`.

    A DataFrame keeps its index. Other tables' rows are numbered from 0. A file's row that is no patient, such as a
    total, has only missing values.

    Args:
        options: Those of `Reading`. The schema takes the place of any that choose or declare columns.
    """
    chosen = {"columns": list(schema), "schema": schema, "exclude": (), "categorical": (), "patient": ""}
    reading = Reading.of({**options, **chosen})
    label = table_label("", source)
    with concerning(label):
        raw, header = open_all_rows(source, reading)
        check_names(reading, [column.name for column in raw.columns])
        is_patient = np.ones(len(raw.lines), bool)
        if is_path(source):
            all_lines, raw = raw.lines, only_patients(raw, header)
            is_patient = all_lines.isin(raw.lines)
        site = read_columns(raw, reading, frozenset(map(key, schema)), keeps_empty_rows=True)
        settle_as_declared(site, reading)
    for warning in [*raw.warnings, *site.warnings]:
        warn(f"{label}: " + warning)

    values = np.full((len(is_patient), len(schema)), np.nan)
    as_spelled = list(site.contents)
    for column, name in zip(values.T, schema, strict=True):
        column[is_patient] = site.values(as_spelled[find(name, as_spelled)])
    return pd.DataFrame(values, source.index if isinstance(source, pd.DataFrame) else None, list(schema))
