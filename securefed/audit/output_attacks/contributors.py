"""Counts the sites behind each released number by what they really add: a zero hides nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from securefed.analysis.registry import BUILT_IN
from securefed.audit.findings import Outcome, outcome_of, shown
from securefed.audit.observing import ObservedSum
from securefed.audit.output_attacks.subtracting import FEWEST_PEOPLE
from securefed.errors import quoted
from securefed.methods.describe.statistics import BaselineCounts
from securefed.methods.ece.statistics import SiteEstimates
from securefed.methods.regression.statistics import ModelStatistic

SAFE_CONTRIBUTORS = 3
_SMALL_COUNT = 20
_NEGLIGIBLE = 0.005


def check_contributors(sums: Sequence[ObservedSum]) -> Outcome:
    def leaks(name: str, observed: ObservedSum) -> Iterator[str]:
        if (weighted := sum(map(bool, observed.weights.values()))) < SAFE_CONTRIBUTORS:
            yield f"{name} has {weighted} contributor(s)"
        if observed.asked:
            yield from _thin_cells(name, observed)
        if isinstance(observed.asked, ModelStatistic):
            yield from _thin_models(name, observed)
        if not (observed.asked and observed.statistic in BUILT_IN):
            yield from _thin_entries(name, observed)

    return outcome_of(
        (leak for k, observed in enumerate(sums, 1) for leak in leaks(f"sum {k} ({observed.statistic})", observed)),
        f"at least {SAFE_CONTRIBUTORS} sites add to every number, apart from small counts, and none drowns the others",
    )


def _thin_cells(name: str, observed: ObservedSum) -> Iterator[str]:
    """A site adds to a cell only if all its columns vary there."""
    coverage = observed.coverage
    varies = np.array(
        [rows.spread([pd.Series(rows[name]).nunique() > 1 for name in rows.columns]) for rows in observed.rows.values()]
    )
    for at in observed.asked.cells(coverage):
        is_counts = observed.asked.is_screening or isinstance(observed.asked, BaselineCounts)
        counts = coverage.contributors(at) if is_counts else varies[:, at].all(axis=2).sum(axis=0)
        if len(thin := np.flatnonzero((counts > 0) & (counts < SAFE_CONTRIBUTORS))):
            columns = quoted(dict.fromkeys(coverage.variables[column] for column in at[thin[0]]))
            yield f"the cell of {columns} in {name} has {counts[thin[0]]} contributor(s)"
    if isinstance(observed.asked, SiteEstimates):
        fewest = min((sites for sites in observed.total.value["sites"] if sites), default=SAFE_CONTRIBUTORS)
        yield from [f"an estimate in {name} has {fewest:.0f} contributor(s)"] * bool(fewest < SAFE_CONTRIBUTORS)


def _thin_models(name: str, observed: ObservedSum) -> Iterator[str]:
    """A site adds to a fit only if, among the rows that the fit uses, its treatment and its outcome vary."""
    for model in observed.asked.models:
        sites, arms = 0, Counter[float]()
        for rows in observed.rows.values():
            if (marked := model.taking_part(rows)).any():
                sites += all(np.ptp(rows[column][marked]) > 0 for column in (model.treatment, model.outcome))
                arms.update(rows[model.treatment][marked] if model.arms else [0.0] * marked.sum())
        fit = f"the fit of {model.outcome!r} on {model.treatment!r} in {name}"
        if 0 < sites < SAFE_CONTRIBUTORS:
            yield f"{fit} has {sites} contributor(s)"
        if (fewest := min(arms.values(), default=FEWEST_PEOPLE)) < FEWEST_PEOPLE:
            yield f"{fit} sums a group of {fewest} people by itself"


def _thin_entries(name: str, observed: ObservedSum) -> Iterator[str]:
    """Among small counts, 0 is a value like any other, which nobody can presume. Elsewhere it is an absence."""
    total = observed.flat_total
    counts, has_small = np.zeros(len(total), int), np.zeros(len(total), bool)
    for site, added in observed.added():
        values = added / (observed.weights[site] or 1)
        counts += added != 0
        has_small |= (added != 0) & (np.abs(values) < _SMALL_COUNT) & (np.abs(values - np.rint(values)) < 1e-9)
    is_thin = (counts > 0) & (counts < SAFE_CONTRIBUTORS) & ~has_small
    for site, added in observed.added():
        is_own = added != 0
        if (is_alone := is_own & (counts == 1)).any() and (
            (is_alone & is_thin).any() or ((is_alone == is_own).all() and np.abs(added).max() > 1 and len(total) > 1)
        ):
            yield f"{is_alone.sum():,} number(s) of {name} come from {site!r} alone: {shown(total[is_alone])}"
        elif 0 < (rest := np.abs(total - added).max(initial=0)) < _NEGLIGIBLE * np.abs(added).max() and len(total) > 1:
            yield f"{name} is what {site!r} added, to within {rest:.2g}: {shown(total)}"
    if (is_of_two := is_thin & (counts == 2)).any():
        yield f"{is_of_two.sum():,} number(s) of {name} come from two sites, so that either learns the other's"
