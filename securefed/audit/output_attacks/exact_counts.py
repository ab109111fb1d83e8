"""Looks for counts that exact totals give away: a count of only a few people, or each site's number of rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from securefed.analysis.screening.patient_flow import FlowCounts
from securefed.analysis.screening.rule_counts import Counts
from securefed.array_types import Indices
from securefed.audit.findings import Outcome, outcome_of
from securefed.audit.observing import ObservedSum
from securefed.audit.output_attacks.products import Products, products_in
from securefed.audit.output_attacks.subtracting import FEWEST_PEOPLE
from securefed.disclosure.differences import Differences
from securefed.disclosure.rare_values import RareValues, RareValuesInStrata
from securefed.methods.describe.statistics import BaselineBins, BaselineCounts
from securefed.methods.survival.statistics import LifeTable

_OF_PEOPLE = Counts, BaselineCounts, BaselineBins, LifeTable
_MOST_ROWS = 4000
_FEW_GUESSES = 10


def check_small_counts(sums: Sequence[ObservedSum]) -> Outcome:
    """Check that the coordinator never sees a small count of people without noise."""
    counted = [(number, one) for number, one in enumerate(sums, 1) if isinstance(one.asked, _OF_PEOPLE)]
    if not counted:
        return "not applicable", "no people were counted"

    def leaks() -> Iterator[str]:
        for number, observed in counted:
            counts = _counts_of_people(observed)
            # A count with noise is never a whole number.
            exact = counts[(counts == np.rint(counts)) & (counts > 0) & (counts < FEWEST_PEOPLE)]
            if len(exact):
                yield f"sum {number} ({observed.statistic}) shows the coordinator a count of exactly {exact[0]:.0f}"
        yield from _between_filters(sums)

    return outcome_of(leaks(), f"no count of 1 to {FEWEST_PEOPLE - 1} people was exact")


def _between_filters(sums: Sequence[ObservedSum]) -> Iterator[str]:
    """Find a filter on several columns whose exact count of rows is only a few people away from another count."""
    flows = [
        (number, one)
        for number, one in enumerate(sums, 1)
        if isinstance(one.asked, FlowCounts) and not one.total.value.get("filtered", {}).get("blurring_sites")
    ]
    for (a, first), (b, second) in permutations(flows, 2):
        row_filter = first.coverage.row_filter
        if row_filter is None or min(len(row_filter.columns), len(row_filter.comparisons)) < 2:
            continue
        difference = abs(first.total.value["rows"] - second.total.value["rows"])
        shared = [name for name in first.stacked if name in second.stacked]
        if 0 < difference < FEWEST_PEOPLE and shared and row_filter != second.coverage.row_filter:
            rows, other_rows = (Counter(map(bytes, one.stacked[shared].to_numpy())) for one in (first, second))
            if (rows - other_rows).total() + (other_rows - rows).total() == difference:
                yield f"sums {a} and {b} show that exactly {difference:.0f} row(s) differ in {str(row_filter)!r}"


def _counts_of_people(observed: ObservedSum) -> np.ndarray:
    totals = observed.total.value
    if isinstance(observed.asked, BaselineCounts):
        counts = [column["levels"] for column in totals["columns"]]
    elif isinstance(observed.asked, BaselineBins):
        counts = [column["counts"] for column in totals]
    elif isinstance(observed.asked, LifeTable):
        counts = list(totals.values())
    else:
        counts = [totals[rule.name]["people"][0] for rule in (RareValues, RareValuesInStrata) if rule.name in totals]
        if Differences.name in totals:
            counts.append(totals[Differences.name]["pairs"][0])
    return np.concatenate([[], *map(np.ravel, counts)])


def check_site_sizes(sums: Sequence[ObservedSum]) -> Outcome:
    """Try to read the sites' sizes from the last digits of a covariance of 0/1 columns.

    About a site's own mean, a flag that k of n people have gives the sum of squares k(n − k) / n. So the total is a
    fraction whose denominator divides the product of the sites' sizes, and few choices of sizes fit it.
    """
    released = products_in([observed for observed in sums if not observed.study.privacy])
    tried = [one for one in released if len(one.rows) == 3 and sum(map(len, one.rows)) <= _MOST_ROWS and _flags(one)]
    if not tried:
        return (
            "not applicable",
            f"no covariance of 0/1 columns came from three sites of up to {_MOST_ROWS:,} rows in all",
        )

    def leaks() -> Iterator[str]:
        for products in tried:
            guesses = _sizes_that_fit(products).tolist()
            true = sorted(map(len, products.rows))
            if true in guesses and len(guesses) < _FEW_GUESSES:
                yield f"a covariance leaves {len(guesses)} guess(es) at the sites' sizes, among them {true}"

    return outcome_of(leaks(), "no search for the sites' sizes came down to a few guesses")


def _flags(products: Products) -> list[int]:
    """List the columns whose values within each site differ by 0 or 1."""
    steps = np.vstack([rows - rows.min(axis=0) for rows in products.rows]) * products.units
    return [int(column) for column in np.flatnonzero((np.isclose(steps, 0) | np.isclose(steps, 1)).all(axis=0))]


def _sizes_that_fit(products: Products) -> Indices:
    """Try every three sizes that add up to the known total. Keep those whose lcm makes each entry whole."""
    rows = sum(map(len, products.rows))
    flags = _flags(products)
    smallest, middle = np.mgrid[1 : rows // 3 + 1, 1 : rows // 2 + 1].reshape(2, -1)
    sizes = np.column_stack([smallest, middle, rows - smallest - middle])
    sizes = sizes[(np.diff(sizes) >= 0).all(axis=1)]
    scatter = (products.slices[2] * np.outer(products.units, products.units))[np.ix_(flags, flags)]
    rounding = 1e-14 * scatter.diagonal().max()
    for entry in scatter[np.triu_indices(len(flags))]:
        denominators = np.lcm.reduce(sizes, axis=1)
        numerators = entry * denominators
        sizes = sizes[np.abs(numerators - np.rint(numerators)) <= rounding * denominators]
    return np.asarray(sizes)
