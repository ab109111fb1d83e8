"""Forecasts the noise of a private analysis from public facts alone, before any budget is spent."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from securefed.analysis.private_session import check_spending
from securefed.backends import Backend, load_backend
from securefed.errors import InputError, require, warn, whole_number
from securefed.methods.describe.private_statistic import OF_A_NUMBER, TallyWeights
from securefed.methods.noisy.box import Box
from securefed.methods.noisy.statistic import EntryWeights
from securefed.names import find, listed
from securefed.option_text import option
from securefed.privacy.guarantee import Privacy
from securefed.privacy.mechanism import Mechanism
from securefed.protocol.study import MAX_SITES, BaseStudy
from securefed.tables.schema import Schema
from securefed.tables.study import Study

_HEADINGS = ["analysis", "quantity", "noise", "sampling error", "rows that a site needs"]
_Line = tuple[str, str, float, float]
_NUMBER_SPREAD, _LEVEL_SPREAD = 1 / 3, 0.4
"""The assumed standard deviations of the terms of `Box`: a number whose bounds are 3 standard deviations from its
mean, and a level that a fifth of the patients have."""


def forecast_noise(
    privacy: Privacy,
    sites: int | BaseStudy,
    rows: int | None = None,
    *,
    columns: Sequence[str] | None = None,
    schema: Any = None,
    categorical: Mapping[str, Sequence[Any]] | None = None,
    backend: str | Backend = "shamir",
    min_sites: int | None = None,
) -> pd.DataFrame:
    """Return the standard deviation of the noise in each kind of result, beside its sampling error. Reads no data.

    It assumes that each number's bounds are 3 standard deviations from its mean, and that the columns are nearly
    uncorrelated.

    A coefficient's noise grows with the square of the bounds' width, and with strong correlations. A site with
    fewer complete rows than it needs adds only noise.

    Args:
        privacy: What one analysis would spend, with the columns' bounds; or for a sum of arrays, its sensitivity.
        sites: The number of sites. Or a private study, which then supplies the schema, the backend and `min_sites`.
        rows: For tables, the complete rows at all sites together. A patient counts as at most
            `privacy.rows_per_patient` rows.
        columns: The columns of the analysis. By default, all the columns that have bounds or are in the schema.
        categorical: The levels of each binary column and category that is not in the schema.
    """
    require("privacy", privacy, Privacy)
    if isinstance(sites, BaseStudy):
        sites = Study.of(sites)
        budget = check_spending(sites, privacy if sites.columns else None)
        count, honest, declared = len(sites.sites), budget.honest(sites.min_sites), sites.schema
    else:
        count = whole_number("sites", sites, 1, MAX_SITES)
        declared = Schema(schema).with_public_levels(categorical or {}).with_bounds(privacy.bounds)
        fewest = count if min_sites is None else whole_number("min_sites", min_sites, 1, count)
        budget = privacy.settled(load_backend(backend).suited_to(count, fewest), count, is_of_tables=bool(declared))
        honest = budget.honest(fewest)
    cost = privacy.cost if declared else privacy.share
    noise = Mechanism(budget.sensitivity or 1, cost, honest).noise_std(count)
    if not declared:
        return pd.DataFrame([("sum", "each number", noise, math.nan, 0)], columns=_HEADINGS)
    if rows is None:
        raise InputError("say how many rows all the sites have together, with " + option("rows"))
    names = [list(declared)[find(name, list(declared))] for name in listed(declared if columns is None else columns)]
    declared.check_bounded(names)
    box, rows = Box(declared, names), whole_number("rows", rows, 1)
    noise *= budget.most_rows  # each row's part of a sum is divided by that
    lines = [(*line, 0) for line in _of_a_baseline(box, noise, rows)]
    if len(names) > 1:
        needed = round(EntryWeights(box, cost, pooled=False, third=False).fewest_rows * budget.most_rows)
        lines += [(*line, needed) for line in _of_moments(box, cost, noise, rows)]
        if rows / count < needed:
            warn(
                f"at this ε, a site with fewer than {needed:,.0f} rows adds only noise to discovery, and also to "
                "effects unless you give " + option("center", "pooled")
            )
    return pd.DataFrame(lines, columns=_HEADINGS)


def _of_a_baseline(box: Box, noise: float, rows: int) -> list[_Line]:
    count = noise / TallyWeights(len(box.variables)).column
    means = [
        ("describe", f"mean of {name}", span * count / OF_A_NUMBER[0] / rows, span * _NUMBER_SPREAD / math.sqrt(rows))
        for name, span in zip(box.variables, box.spans, strict=True)
        if box.schema[name].bounds
    ]
    return [("describe", "a count", count, math.nan), *means]


def _of_moments(box: Box, cost: float, noise: float, rows: int) -> list[_Line]:
    spread = float(np.mean([_NUMBER_SPREAD if box.schema[name].bounds else _LEVEL_SPREAD for name in box.variables]))
    second = EntryWeights(box, cost, pooled=False, third=False)
    third = EntryWeights(box, cost, pooled=False, third=True)

    def coefficient(weights: EntryWeights) -> tuple[str, float, float]:
        return "a standardised coefficient", noise / weights.of_order(2) / 2**0.5 / rows / spread**2, rows**-0.5

    return [
        ("effect", *coefficient(second)),
        ("discover", *coefficient(third)),
        ("discover", "a skewness", noise / third.of_order(3) / rows / spread**3, math.sqrt(6 / rows)),
    ]
