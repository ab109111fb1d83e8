"""Checks on what a run's released sums give away."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.linalg import null_space

from securefed.array_types import Flags, Indices
from securefed.audit.findings import Outcome, outcome_of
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

Sums = Sequence[ObservedSum]


def _sums_only(sums: Sums) -> Outcome:
    def leaks(observed: ObservedSum) -> Iterator[str]:
        for total, first, *rest in zip(observed.released, *map(observed.values, observed.inputs), strict=True):
            if sum(rest, first).to_bytes() != total.to_bytes():
                yield f"what was released as {observed.statistic!r} is not the sum of the inputs"
        for part in observed.parts or [observed]:
            yield from recoveries(Opened(part), safe_coalitions(observed.study, most=2))

    return outcome_of(
        (leak for observed in sums for leak in leaks(observed)),
        "each release equals the sum of the inputs, and large allowed coalitions recovered none of those",
    )


def _isolation(sums: Sums) -> Outcome:
    system = System(sums)
    leaks = list(system.isolated()) or nearly_isolated(sums)
    return outcome_of(
        leaks, f"{len(system.equations)} equations from {len(sums)} sums determine no input, even roughly"
    )


def _weightings(sums: Sums) -> Outcome:
    def of_tables() -> Iterator[str]:
        first: dict[object, tuple[int, str]] = {}
        for number, observed in enumerate(sums, start=1):
            if observed.asked and (weighting := observed.asked.weighting()):
                rows = frozenset(digest_of_arrays(table.values.T) for table in observed.tables.values())
                earlier, other = first.setdefault((observed.statistic, rows), (number, weighting))
                if other != weighting:
                    yield (
                        f"sums {earlier} and {number} weight the sites' {observed.statistic} by {other!r} and by "
                        f"{weighting!r}, so they are two equations in them"
                    )

    return outcome_of([*System(sums).reweighted(), *of_tables()], "inputs that recur keep their proportions")


def _row_counts(sums: Sums) -> Outcome:
    equations: dict[bytes, tuple[tuple[str, ...], list[Flags]]] = {}
    for observed in sums:
        for at in _cells(observed):
            names = observed.study.site_names
            rows = equations.setdefault(observed.study.hash, (names, [observed.coverage.held.any(axis=1)]))[1]
            rows.extend(observed.coverage.groups(at)[0])
    if not equations:
        return "not applicable", "no statistic of tables was summed"
    exposed = [
        name
        for names, rows in equations.values()
        for name, known in zip(names, _determined(np.unique(rows, axis=0)), strict=True)
        if known
    ]
    return outcome_of(
        [f"the denominators give the row count of {quoted(dict.fromkeys(exposed))}"] if exposed else [],
        "the denominators leave every site's row count open",
    )


def _unanimity(sums: Sums) -> Outcome:
    unanimous, cast = 0, 0
    for observed in sums:
        if isinstance(observed.asked, ece.EdgeVotes | ece.SetVotes):
            totals = observed.total.value
            votes, voters = totals.get("keep", totals.get("votes")), totals.get("voters", len(observed.inputs))
            unanimous, cast = unanimous + int(((votes == 0) | (votes == voters)).sum()), cast + len(votes)
    if not cast:
        return "not applicable", "no votes were summed"
    return outcome_of(
        [f"{unanimous} of {cast} votes were unanimous"] if unanimous else [], f"none of {cast} votes was unanimous"
    )


def _sensitivity(sums: Sums) -> Outcome:
    stated = [(observed, limit) for observed in sums if observed.asked and (limit := observed.asked.sensitivity())]
    if not stated:
        return "not applicable", "no statistic states how far one row can move it"

    def leaks(observed: ObservedSum, limit: float) -> Iterator[str]:
        for rows in observed.rows.values():
            whole, values = observed.computed(rows.subset(np.ones(len(rows), bool))), rows.table.values
            extremes = {*values.argmin(axis=0), *values.argmax(axis=0), *range(0, len(rows), 1 + len(rows) // 10)}
            without = (observed.computed(rows.subset(np.arange(len(rows)) != row)) for row in extremes)
            if (moved := max(np.linalg.norm(whole - rest) for rest in without)) > limit * (1 + 1e-9):
                yield f"one row moves {observed.statistic!r} by {moved:.3g}, where it states {limit:g}"

    return outcome_of((leak for pair in stated for leak in leaks(*pair)), "no extreme or sampled row moved one further")


def _cells(observed: ObservedSum) -> list[Indices]:
    """Return the cells that a statistic of tables released."""
    return observed.asked.cells(observed.coverage) if observed.asked else []


def _determined(equations: Any) -> Flags:
    """The rank test: an unknown is determined if no solution of the homogeneous equations changes it."""
    return np.asarray((null_space(np.asarray(equations, float)) ** 2).sum(axis=1) < 1e-12)


def _if_exact(check: Callable[[Sums], Outcome]) -> Callable[[Sums], Outcome]:
    """A check of how sums are put together says nothing of those with noise, which `audit_privacy` tests."""

    def run(sums: Sums) -> Outcome:
        exact = [observed for observed in sums if not observed.study.privacy]
        return check(exact) if exact else ("not applicable", "every sum is private")

    return run


CHECKS = (
    ("sums-only", "the coordinator and its solver received sums only", _sums_only),
    ("contributors", f"every released number has {SAFE_CONTRIBUTORS} real contributors", _if_exact(check_contributors)),
    ("isolation", "no combination of sums isolates a site", _if_exact(_isolation)),
    ("power-sums", "no sums of powers determine the sites' values", _if_exact(check_power_sums)),
    ("weightings", "no inputs are summed under two weightings", _if_exact(_weightings)),
    ("close-rows", "no combination of sums isolates a few people", check_close_rows),
    ("row-counts", "per-cell denominators determine no site's row count", _if_exact(_row_counts)),
    ("site-sizes", "no covariance's digits give the sites' sizes", check_site_sizes),
    ("small-counts", "the coordinator sees no small count exactly", check_small_counts),
    ("unanimity", "no vote is unanimous, which would show each site's", _unanimity),
    ("sensitivity", "no row moves a statistic further than it states", _if_exact(_sensitivity)),
    ("rare-column", "no row comes back through a rare indicator column", reconstruction.through_rare_columns),
    ("dominant-row", "no row comes back through an extreme value", reconstruction.through_extreme_values),
    ("moments", "no row comes back from the moment tensors", reconstruction.from_moments),
)
