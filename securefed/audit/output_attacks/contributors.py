"""Counts the sites that really add to each released number. A site that adds 0 hides no other site's input."""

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
"""If all other sites add less than this share of one site's input, the total is practically that input."""


def check_contributors(sums: Sequence[ObservedSum]) -> Outcome:
    def leaks(name: str, observed: ObservedSum) -> Iterator[str]:
        with_weight = sum(1 for weight in observed.weights.values() if weight)
        if with_weight < SAFE_CONTRIBUTORS:
            yield f"{name} has {with_weight} contributor(s)"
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
    """Find tensor cells with too few sites. A site counts only if all the cell's columns vary there."""
    coverage = observed.coverage
    varies = np.array(
        [rows.spread([pd.Series(rows[name]).nunique() > 1 for name in rows.columns]) for rows in observed.rows.values()]
    )
    for at in observed.asked.cells(coverage):
        is_counts = observed.asked.is_screening or isinstance(observed.asked, BaselineCounts)
        counts = coverage.contributors(at) if is_counts else varies[:, at].all(axis=2).sum(axis=0)
        thin = np.flatnonzero((counts > 0) & (counts < SAFE_CONTRIBUTORS))
        if len(thin):
            columns = quoted(dict.fromkeys(coverage.variables[column] for column in at[thin[0]]))
            yield f"the cell of {columns} in {name} has {counts[thin[0]]} contributor(s)"
    if isinstance(observed.asked, SiteEstimates):
        fewest = min((sites for sites in observed.total.value["sites"] if sites), default=SAFE_CONTRIBUTORS)
        if fewest < SAFE_CONTRIBUTORS:
            yield f"an estimate in {name} has {fewest:.0f} contributor(s)"


def _thin_models(name: str, observed: ObservedSum) -> Iterator[str]:
    """Find fits with too few sites, or a tiny arm. A site counts only if its treatment and its outcome both vary."""
    for model in observed.asked.models:
        sites = 0
        arms: Counter[float] = Counter()
        for rows in observed.rows.values():
            marked = model.taking_part(rows)
            if marked.any():
                sites += all(np.ptp(rows[column][marked]) > 0 for column in (model.treatment, model.outcome))
                arms.update(rows[model.treatment][marked] if model.arms else [0.0] * marked.sum())
        fit = f"the fit of {model.outcome!r} on {model.treatment!r} in {name}"
        if 0 < sites < SAFE_CONTRIBUTORS:
            yield f"{fit} has {sites} contributor(s)"
        fewest = min(arms.values(), default=FEWEST_PEOPLE)
        if fewest < FEWEST_PEOPLE:
            yield f"{fit} sums a group of {fewest} people by itself"


def _thin_entries(name: str, observed: ObservedSum) -> Iterator[str]:
    """Find entries of any total to which too few sites add anything but 0, or which one site dominates.

    Small counts are exempt. Among those, 0 is an ordinary value, so no one can assume that the other sites added it.
    """
    total = observed.flat_total
    adding_sites = np.zeros(len(total), int)
    has_small_count = np.zeros(len(total), bool)
    for site, added in observed.added():
        values = added / (observed.weights[site] or 1)
        adding_sites += added != 0
        has_small_count |= (added != 0) & (np.abs(values) < _SMALL_COUNT) & (np.abs(values - np.rint(values)) < 1e-9)
    is_thin = (adding_sites > 0) & (adding_sites < SAFE_CONTRIBUTORS) & ~has_small_count

    for site, added in observed.added():
        is_alone = (added != 0) & (adding_sites == 1)
        largest = np.abs(added).max(initial=0)
        # Even small counts show a site's input if they stand in entries that are that site's alone.
        has_own_entries = (is_alone == (added != 0)).all() and largest > 1 and len(total) > 1
        from_others = np.abs(total - added).max(initial=0)
        if (is_alone & is_thin).any() or has_own_entries:
            yield f"{is_alone.sum():,} number(s) of {name} come from {site!r} alone: {shown(total[is_alone])}"
        elif 0 < from_others < _NEGLIGIBLE * largest and len(total) > 1:
            yield f"{name} is what {site!r} added, to within {from_others:.2g}: {shown(total)}"
    is_of_two = is_thin & (adding_sites == 2)
    if is_of_two.any():
        yield f"{is_of_two.sum():,} number(s) of {name} come from two sites, so either learns the other's input"
