"""Learns the CPDAG, which stands for all the DAGs that fit equally well: by independence tests, or by a score."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from securefed import progress
from securefed.array_types import Flags
from securefed.methods.ece.learning.evidence import Evidence
from securefed.methods.ece.learning.independence import separating_candidates
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.graphs.order_search import MAX_WORK, OrderSearch, TooDenseError
from securefed.methods.linear.covariance import Covariance
from securefed.tables.collinearity import correlation

Triple = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Structure:
    """A learned CPDAG."""

    graph: Flags
    overruled: Sequence[int] = ()
    """The variables at which the tests contradicted each other or the knowledge, so that some had to be overruled."""
    work: float = 0
    """How many regressions the first start of the score search took. It predicts the cost of resampling."""


def by_tests(evidence: Evidence, constraints: Constraints, max_depth: int | None = None) -> Structure:
    """Run PC-stable. Whether a – m – b is a collider is decided by the best supported set that separates a and b."""
    skeleton = pdag.adjacent(~constraints.forbidden & ~np.eye(len(constraints.forbidden), dtype=bool))
    for size in count() if max_depth is None else range(max_depth + 1):
        if skeleton.sum(axis=0).max() <= size:
            break
        skeleton = evidence.surviving_edges(skeleton, size) | pdag.adjacent(constraints.required)
    return resolve(skeleton, _colliders(evidence, skeleton, max_depth), constraints, evidence.rank)


def _colliders(evidence: Evidence, skeleton: Flags, max_size: int | None) -> list[Triple]:
    """Return the triples a – m – b whose best separating set leaves m out, with the clearest cases first."""
    candidates = separating_candidates(skeleton, max_size)
    if not candidates:
        return []
    support = evidence.support(skeleton, candidates, max_size)
    scores = dict(
        zip(candidates, np.split(support, np.cumsum([len(sets) for sets in candidates.values()])), strict=False)
    )
    place, margins = np.argsort(evidence.rank), {}
    for a, middle, b in pdag.unshielded_triples(skeleton):
        has_middle = np.array([middle in given for given in candidates[a, b]])
        inside, outside = scores[a, b][has_middle].max(initial=0), scores[a, b][~has_middle].max()
        # A pair that no set separates, such as one whose edge was only forbidden, is no evidence of a collider.
        if outside >= 1 and outside > inside:
            margins[a, middle, b] = round(inside - outside, 9), place[middle], *sorted(place[[a, b]])
    return sorted(margins, key=margins.__getitem__)


def resolve(skeleton: Flags, colliders: Sequence[Triple], constraints: Constraints, rank: Sequence[int]) -> Structure:
    """Make a valid CPDAG: apply the knowledge, then each collider that closes no cycle, and then orient the rest."""
    before = constraints.precedes.copy()
    for a, b in sorted(pdag.pairs(constraints.arrows & skeleton), key=lambda edge: [rank.index(end) for end in edge]):
        if pdag.reachable(before, b)[a]:
            # Each direction that is left to this edge is forbidden or closes a cycle.
            skeleton = skeleton.copy()
            skeleton[a, b] = skeleton[b, a] = False
        else:
            before[a, b] = True
    known = before & skeleton
    for a, middle, b in colliders:
        if not pdag.reachable(before, middle)[[a, b]].any():
            before[[a, b], middle] = True
    dag = pdag.orient(skeleton, before, rank)
    found = {(a, m, b) for a, m, b in pdag.unshielded_triples(skeleton) if dag[a, m] and dag[b, m]}
    given = {(a, m, b) for a, m, b in found if known[a, m] and known[b, m]}
    return Structure(pdag.cpdag(dag, known), sorted({middle for _, middle, _ in (found ^ set(colliders)) - given}))


def by_score(covariance: Covariance, constraints: Constraints, restarts: int) -> Structure:
    """Search the orders of the variables for the best extended BIC, from a fixed order and `restarts` random ones."""
    rows, rank = covariance.effective_rows, np.array(covariance.rank)
    # Plain BIC admits a fixed share of all pairs, and in a large graph those false edges reverse true ones.
    penalty = math.log(rows) + 2 * math.log(len(rank))
    search = OrderSearch(correlation(covariance.matrix), rows, penalty, constraints)
    generator = np.random.default_rng(0)
    cost, dag = search.graph(search.improve(constraints.sort(rank.tolist())))
    work = search.work
    for restart in range(restarts):
        progress.report("searching for the graph", restart + 1, restarts + 1)
        if search.work > MAX_WORK / 2:
            break
        try:
            start = generator.permutation(rank).tolist()
            other_cost, other = search.graph(search.improve(constraints.sort(start)))
        except TooDenseError:
            break
        if other_cost < cost - 1e-6:
            cost, dag = other_cost, other
    return Structure(pdag.cpdag(dag, constraints.arrows), work=work)
