"""What the analyst knows of the graph beforehand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from securefed.array_types import Flags
from securefed.errors import InputError
from securefed.methods.graphs import pdag
from securefed.names import find, listed


@dataclass(frozen=True)
class Knowledge:
    """Background knowledge. It is always honoured, or refused as contradictory.

    Args:
        tiers: Groups of variables, earliest first. No variable has an effect on one of an earlier tier.
        forbidden: Pairs (cause, effect) that must not be an edge. List both directions to forbid any edge.
        required: Pairs (cause, effect) that must be an edge.
    """

    tiers: Sequence[Sequence[str] | str] = ()
    forbidden: Sequence[Sequence[str]] = ()
    required: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Constraints:
    """Knowledge as matrices indexed [cause, effect]."""

    precedes: Flags
    """Whether the first variable must come before the second in the causal order, directly or by way of others."""
    forbidden: Flags
    required: Flags

    @classmethod
    def none(cls, size: int) -> Constraints:
        return cls(*np.zeros((3, size, size), bool))

    @classmethod
    def of(cls, knowledge: Knowledge | None, variables: Sequence[str]) -> Constraints:
        if knowledge is None:
            return cls.none(len(variables))
        if not isinstance(knowledge, Knowledge):
            raise InputError(f"knowledge must be a securefed.Knowledge, not a {type(knowledge).__name__}")
        forbidden = _pairs(knowledge.forbidden, variables, "forbidden")
        required = _pairs(knowledge.required, variables, "required")
        if (forbidden & required).any():
            cause, effect = np.argwhere(forbidden & required)[0]
            raise _contradiction(f"{variables[cause]!r} → {variables[effect]!r} is both required and forbidden")
        order = _tier_order(knowledge.tiers, variables) | required
        if cycle := pdag.find_cycle(order):
            chain = " before ".join(repr(variables[node]) for node in [*cycle, cycle[0]])
            raise _contradiction(f"the required edges and tiers form a cycle, with {chain}")
        precedes = pdag.transitive(order)
        return cls(precedes, forbidden | precedes.T, required)

    def among(self, kept: Sequence[int]) -> Constraints:
        """Return a copy for the variables at these positions."""
        at = np.ix_(kept, kept)
        return Constraints(self.precedes[at], self.forbidden[at], self.required[at])

    def with_order(self, earlier: int, later: int) -> Constraints:
        """Return a copy in which one variable precedes another. The reverse order must not be known."""
        first, last = pdag.reachable(self.precedes.T, earlier), pdag.reachable(self.precedes, later)
        precedes = self.precedes | np.outer(first, last)
        return Constraints(precedes, self.forbidden | precedes.T, self.required)

    @property
    def arrows(self) -> Flags:
        """Mark the direction that an edge must have, if it exists."""
        return self.forbidden.T & ~self.forbidden

    def ready(self, remaining: Sequence[int]) -> Flags:
        """Mark the remaining variables that may come next, because no other remaining one must precede them."""
        return np.asarray(~self.precedes[np.ix_(remaining, remaining)].any(axis=0))

    def sort(self, preferred: Iterable[int]) -> list[int]:
        """Follow the preferred order as far as the constraints allow."""
        remaining = list(preferred)
        if not self.precedes.any():
            return remaining
        return [remaining.pop(int(self.ready(remaining).argmax())) for _ in range(len(remaining))]


def named_in(knowledge: Knowledge | None) -> list[str]:
    """List the columns that the knowledge mentions."""
    if not isinstance(knowledge, Knowledge):
        return []
    groups = [*listed(knowledge.tiers), *listed(knowledge.forbidden), *listed(knowledge.required)]
    return [name for group in groups for name in listed(group)]


def _pairs(pairs: Iterable[Any], variables: Sequence[str], kind: str) -> Flags:
    marked = np.zeros((len(variables), len(variables)), bool)
    for pair in listed(pairs):
        ends = listed(pair)
        if len(ends) != 2:
            raise InputError(f"{kind} edges are pairs such as [('dose', 'bp')], but one is {pair!r}")
        cause, effect = (find(end, variables) for end in ends)
        if cause == effect:
            raise InputError(f"the {kind} edge from {variables[cause]!r} leads to itself; remove it")
        marked[cause, effect] = True
    return marked


def _tier_order(tiers: Iterable[Any], variables: Sequence[str]) -> Flags:
    level = np.full(len(variables), np.nan)
    for number, tier in enumerate(listed(tiers)):
        for variable in (find(name, variables) for name in listed(tier)):
            if level[variable] < number:
                raise _contradiction(f"{variables[variable]!r} is in two tiers")
            level[variable] = number
    return np.asarray(np.less.outer(level, level))


def _contradiction(what: str) -> InputError:
    return InputError(f"the background knowledge is contradictory: {what}; remove one of these statements")
