"""Checks what the totals of a recorded pipeline give away, even though each sum was secure.

`CHECKS` lists the checks. The simple ones are in this file, and the others in `output_attacks/`.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy.linalg import null_space

from securefed.array_types import Flags, Indices
from securefed.audit.findings import Finding, Outcome, outcome_of
from securefed.audit.observing import ObservedSum
from securefed.audit.output_attacks import reconstruction
from securefed.audit.output_attacks.close_rows import check_close_rows
from securefed.audit.output_attacks.combinations import System
from securefed.audit.output_attacks.contributors import SAFE_CONTRIBUTORS, check_contributors
from securefed.audit.output_attacks.exact_counts import check_site_sizes, check_small_counts
from securefed.audit.output_attacks.power_sums import check_power_sums
from securefed.audit.output_attacks.recurring import nearly_isolated
from securefed.audit.recovery import recoveries
from securefed.audit.views import Opened, safe_coalitions
from securefed.errors import quoted
from securefed.methods.ece import statistics as ece
from securefed.protocol.data import digest_of_arrays
from securefed.tables.questions import MATCHING
from securefed.tables.rows import Rows

Sums = Sequence[ObservedSum]


def _sums_only(sums: Sums) -> Outcome:
    """Check that each release is just the sum of the inputs, and that the recorded messages give no input away."""

    def leaks(observed: ObservedSum) -> Iterator[str]:
        for total, first, *rest in zip(observed.released, *map(observed.values, observed.inputs), strict=True):
            if sum(rest, first).to_bytes() != total.to_bytes():
                yield f"what was released as {observed.statistic!r} is not the sum of the inputs"
        if observed.linked_tables and observed.statistic == MATCHING:
            return  # this sum only gathers what each site tells the coordinator about its own columns
        for part in observed.parts or [observed]:
            yield from recoveries(Opened(part), safe_coalitions(observed.study, most=2))

    return outcome_of(
        (leak for observed in sums for leak in leaks(observed)),
        "each release equals the sum of the inputs, and the largest allowed coalitions recovered no input",
    )


def _isolation(sums: Sums) -> Outcome:
    """Check whether some combination of the totals gives one site's input, exactly or approximately."""
    system = System(sums)
    leaks = list(system.isolated()) or nearly_isolated(sums)
    return outcome_of(
        leaks, f"{len(system.equations)} equations from {len(sums)} sums determine no input, even roughly"
    )


def _weightings(sums: Sums) -> Outcome:
    """Check that the same inputs are never summed under two weightings, which would be two equations in them."""
    leaks = list(System(sums).reweighted())
    first_use: dict[object, tuple[int, str]] = {}
    for number, observed in enumerate(sums, start=1):
        weighting = observed.asked.weighting() if observed.asked else ""
        if not weighting:
            continue
        rows = frozenset(digest_of_arrays(table.values.T) for table in observed.tables.values())
        earlier, other = first_use.setdefault((observed.statistic, rows), (number, weighting))
        if other != weighting:
            leaks.append(
                f"sums {earlier} and {number} weight the sites' {observed.statistic} by {other!r} and by "
                f"{weighting!r}, which gives two equations in the same inputs"
            )
    return outcome_of(leaks, "inputs that recur are always weighted in the same proportions")


def _row_counts(sums: Sums) -> Outcome:
    """Check whether the row counts behind the cells can be solved for a site's own row count.

    Where sites hold different columns, each cell's count is a sum over other sites, and so is another equation.
    """
    site_names: dict[bytes, tuple[str, ...]] = {}
    equations: dict[bytes, list[Flags]] = {}
    for observed in sums:
        for at in _cells(observed):
            study, coverage = observed.study, observed.coverage
            site_names[study.hash] = study.site_names
            sites_of_group, _ = coverage.groups(at)
            equations.setdefault(study.hash, [coverage.takes_part]).extend(sites_of_group)
    if not equations:
        return "not applicable", "no statistic of tables was summed"
    exposed: list[str] = []
    for study_hash, rows in equations.items():
        exposed += compress(site_names[study_hash], _determined(np.unique(rows, axis=0)))
    if exposed:
        return "failed", f"the row counts per cell give the row count of {quoted(dict.fromkeys(exposed))}"
    return "passed", "the row counts per cell determine no site's own row count"


def _unanimity(sums: Sums) -> Outcome:
    unanimous = cast = 0
    for observed in sums:
        if isinstance(observed.asked, ece.EdgeVotes | ece.SetVotes):
            totals = observed.total.value
            votes = totals.get("keep", totals.get("votes"))
            voters = totals.get("voters", len(observed.inputs))
            unanimous += int(((votes == 0) | (votes == voters)).sum())
            cast += len(votes)
    if not cast:
        return "not applicable", "no votes were summed"
    if unanimous:
        return "failed", f"{unanimous} of {cast} votes were unanimous, and so show how each site voted"
    return "passed", f"none of {cast} votes was unanimous"


def _sensitivity(sums: Sums) -> Outcome:
    """Remove single rows, and check that no statistic moves further than its `sensitivity()` says it can."""
    stated = [observed for observed in sums if observed.asked and observed.asked.sensitivity()]
    if not stated:
        return "not applicable", "no statistic states how far one row can move it"
    leaks = []
    for observed in stated:
        limit = observed.asked.sensitivity()
        for rows in observed.rows.values():
            moved = _largest_move(observed, rows)
            if moved > limit * (1 + 1e-9):
                leaks.append(f"one row moves {observed.statistic!r} by {moved:.3g}, where it states {limit:g}")
    return outcome_of(leaks, "no extreme or sampled row moved a statistic further than it states")


def _largest_move(observed: ObservedSum, rows: Rows) -> float:
    """Try removing the patient with each column's least and greatest value, and about ten other patients."""
    values = rows.table.values
    tried = {*values.argmin(axis=0), *values.argmax(axis=0), *range(0, len(rows), 1 + len(rows) // 10)}
    whole = observed.computed(rows.subset(np.ones(len(rows), bool)))
    patients = rows.patients.of_row
    without = (observed.computed(rows.subset(patients != patients[row])) for row in tried)
    return float(max(np.linalg.norm(whole - rest) for rest in without))


def _cells(observed: ObservedSum) -> list[Indices]:
    """Return the cells that a statistic of tables released."""
    return observed.asked.cells(observed.coverage) if observed.asked else []


def _determined(equations: Any) -> Flags:
    """Mark the unknowns that these linear equations determine: those that no vector of the null space changes."""
    return np.asarray((null_space(np.asarray(equations, float)) ** 2).sum(axis=1) < 1e-12)


def _unless_private(check: Callable[[Sums], Outcome]) -> Callable[[Sums], Outcome]:
    """Run a check only on the sums without differential privacy. It would ignore the others' noise."""

    def run(sums: Sums) -> Outcome:
        exact = [observed for observed in sums if not observed.study.privacy]
        return (
            check(exact)
            if exact
            else ("not applicable", "every sum is differentially private, which audit_privacy tests")
        )

    return run


CHECKS = (
    ("sums-only", "the coordinator and its solver received sums only", _sums_only),
    (
        "contributors",
        f"every released number has {SAFE_CONTRIBUTORS} real contributors",
        _unless_private(check_contributors),
    ),
    ("isolation", "no combination of sums isolates a site", _unless_private(_isolation)),
    ("power-sums", "no sums of powers determine the sites' values", _unless_private(check_power_sums)),
    ("weightings", "no inputs are summed under two weightings", _unless_private(_weightings)),
    ("close-rows", "no combination of sums isolates a few people", check_close_rows),
    ("row-counts", "per-cell denominators determine no site's row count", _unless_private(_row_counts)),
    ("site-sizes", "no covariance's digits give the sites' sizes", check_site_sizes),
    ("small-counts", "the coordinator sees no small count exactly", check_small_counts),
    ("unanimity", "no vote is unanimous, which would show each site's vote", _unanimity),
    ("sensitivity", "no row moves a statistic further than it states", _unless_private(_sensitivity)),
    ("rare-column", "no row comes back through a rare indicator column", reconstruction.through_rare_columns),
    ("dominant-row", "no row comes back through an extreme value", reconstruction.through_extreme_values),
    ("moments", "no row comes back from the moment tensors", reconstruction.from_moments),
)
"""Each check's name, what it claims if it passes, and the function that runs it."""


def output_findings(sums: Sums) -> Iterator[Finding]:
    """Run every check. The sites of linked tables add random shares, so only `sums-only` has a meaning for those."""
    stacked = [observed for observed in sums if not observed.linked_tables]
    for check, claim, run in CHECKS:
        if run is _sums_only:
            yield Finding(check, claim, *run(sums))
        elif stacked:
            yield Finding(check, claim, *run(stacked))
        else:
            yield Finding(check, claim, "not applicable", "this attack is not made on linked tables")
