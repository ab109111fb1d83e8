"""Treats the released totals as linear equations in the sites' inputs, and solves them.

If sites A, B, C and D are summed, and later A, B and C, the difference is D's input. The same works for any inputs that
recur, whatever their weights and scaling.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import combinations, pairwise

import networkx as nx
import numpy as np

from securefed.arithmetic.nested import size_of, spans
from securefed.array_types import Matrix
from securefed.audit.findings import shown
from securefed.audit.observing import ObservedSum
from securefed.disclosure.patient_flow import OUTDATED_ENTRY
from securefed.forking import cached_property
from securefed.tables.questions import FLOW

_SAMPLED_CELLS = 256
_SINGLE_CELLS = 16
_MOST_ARRAYS = 40
_DISTINCTIVE_BITS = 40

# Relative tolerances.
_SAME_DIRECTION = 1e-6
_SAME_VALUE = 1e-11
_RANK = 1e-5
_RECOVERED = 1e-3


@dataclass(eq=False)
class Contribution:
    """What one site added to one equation."""

    site: str
    added: Matrix
    weight: float
    unknown: "Contribution" = field(init=False)
    """The first contribution that is the same input up to a factor. It stands for them all as one unknown."""

    @cached_property
    def value(self) -> Matrix:
        """The site's input, before it was weighted."""
        return self.added / self.weight

    @cached_property
    def is_distinctive(self) -> bool:
        """Whether the input holds so much information that it could not recur by coincidence."""
        sizes = np.unique(np.abs(self.value))
        return sum(map(_bits, sizes[:: 1 + len(sizes) // 16].tolist())) >= _DISTINCTIVE_BITS

    @cached_property
    def rounded(self) -> tuple[str, ...]:
        return tuple(f"{number:.11g}" for number in self.value)

    @property
    def factor(self) -> float:
        """The multiple of `unknown` that the site added."""
        return float(self.added @ self.unknown.value / (self.unknown.value @ self.unknown.value))


@dataclass(eq=False)
class Equation:
    """A total, or some of its entries, as the sum of the sites' contributions that are not zero."""

    observed: ObservedSum
    name: str
    what: str
    """What the terms are: "input" or "weight"."""
    terms: list[Contribution]

    @property
    def total(self) -> Matrix:
        return np.asarray(np.sum([term.added for term in self.terms], axis=0))

    @property
    def is_distinctive(self) -> bool:
        return all(term.is_distinctive for term in self.terms)

    @cached_property
    def factors(self) -> dict[Contribution, float]:
        """The multiple of each unknown in the total."""
        factors: dict[Contribution, float] = defaultdict(float)
        for term in self.terms:
            factors[term.unknown] += term.factor
        return factors


class System:
    """The equations of all the recorded sums.

    An input is recognised by its numbers and not by its site's name, since `secure_sum` renumbers the sites each time.
    """

    def __init__(self, sums: Sequence[ObservedSum]) -> None:
        self.equations: list[Equation] = []
        for number, observed in enumerate(sums, 1):
            self.equations += _equations(number, observed)
        _assign_unknowns(self.equations)
        self._common: set[Contribution] = set()
        """Inputs that several sites have, such as a frozen layer, are no site's secret."""
        for equation in self.equations:
            uses = Counter(term.unknown for term in equation.terms)
            self._common.update(unknown for unknown, count in uses.items() if count > 1)

    def isolated(self) -> Iterator[str]:
        """Describe each input that a combination of several sums gives."""
        linked = nx.Graph((equation, unknown) for equation in self.equations for unknown in equation.factors)
        order = {equation: number for number, equation in enumerate(self.equations)}
        for nodes in nx.connected_components(linked):
            # Of several equal equations, the earliest is kept.
            latest_first = sorted(nodes & order.keys(), key=order.__getitem__, reverse=True)
            distinct = {frozenset(equation.factors.items()): equation for equation in latest_first}
            if len(distinct) > 1:
                yield from self._solve(list(distinct.values())[::-1])
        yield from self._single_changes()

    def reweighted(self) -> Iterator[str]:
        """Describe each two sums of the same inputs whose weights are not in proportion."""
        first: dict[frozenset[Contribution], Equation] = {}
        for equation in self.equations:
            earlier = first.setdefault(frozenset(equation.factors), equation)
            ratios = np.array([factor / earlier.factors[unknown] for unknown, factor in equation.factors.items()])
            if np.ptp(ratios) > 10 * _RANK * np.abs(ratios).max() and not self._common & equation.factors.keys():
                yield (
                    f"{earlier.name} and {equation.name} weight the same inputs in the ratios {shown(ratios)}, so "
                    "anyone who knows all but two of those inputs can solve the two totals for the last two"
                )

    def _solve(self, equations: list[Equation]) -> Iterator[str]:
        """Describe each unknown that these equations determine, once the solution is confirmed to be the true input."""
        unknowns = list(dict.fromkeys(unknown for equation in equations for unknown in equation.factors))
        matrix = np.array([[one.factors.get(unknown, 0) for unknown in unknowns] for one in equations])
        # The rows and columns are scaled to the same size, since weights may differ by many orders of magnitude.
        rows = np.abs(matrix).max(axis=1, keepdims=True)
        columns = np.abs(matrix / rows).max(axis=0)
        solutions = np.linalg.pinv(matrix / rows / columns, _RANK) / rows.T / columns[:, None]
        totals = np.array([one.total for one in equations])
        for number, (unknown, multiples) in enumerate(zip(unknowns, solutions, strict=True)):
            is_determined = np.allclose(
                (multiples @ matrix) * columns[number] / columns, np.eye(len(unknowns))[number], atol=10 * _RANK
            )
            used = np.flatnonzero(np.abs(multiples * rows[:, 0] * columns[number]) > _RANK)
            if is_determined and unknown not in self._common and len(used) > 1:
                recovered = multiples @ totals
                if np.abs(recovered - unknown.value).max() <= _RECOVERED * np.abs(unknown.value).max():
                    how = " ".join(f"{multiples[k]:+.3g} × {equations[k].name}" for k in used[:6])
                    if len(used) > 6:
                        how += " …"
                    yield f"{how} gives the {equations[0].what} of {unknown.site!r}: {shown(recovered)}"

    def _single_changes(self) -> Iterator[str]:
        """Find two totals between which one site alone changed its input. Their difference is that site's change."""
        earlier: dict[frozenset[tuple[Contribution, str]], tuple[Equation, Contribution]] = {}
        for equation in self.equations:
            if equation.observed.asked or len(equation.terms) < 3 or self._common & equation.factors.keys():
                continue  # for tables, `close_rows.py` knows how many people a change is
            if not equation.is_distinctive:
                continue
            for new in equation.terms:
                others = frozenset((term.unknown, f"{term.factor:.6g}") for term in equation.terms if term is not new)
                before, old = earlier.setdefault(others, (equation, new))
                # `secure_sum` numbers its sites anew each time, so a number alone does not identify a site.
                is_named = before.observed.study is equation.observed.study or not new.site.isdigit()
                is_near = np.linalg.norm(new.added - old.added) < np.linalg.norm(old.added) / 4
                if old.unknown is not new.unknown and old.site == new.site and (is_named or is_near):
                    # As training converges, the others' inputs count as the same, but change as much.
                    change, own = equation.total - before.total, new.added - old.added
                    if np.abs(change - own).max() <= _RECOVERED * np.abs(own).max():
                        yield f"{equation.name} − {before.name} gives the change at {new.site!r} alone: {shown(change)}"


def _assign_unknowns(equations: list[Equation]) -> None:
    """Find the contributions that are the same input, and give each such group the same `unknown`."""
    same_input: nx.Graph = nx.Graph()
    same_input.add_nodes_from(term for equation in equations for term in equation.terms)
    by_shape = defaultdict(list)
    for equation in equations:
        by_shape[len(equation.total), equation.what].append(equation)
    for alike in by_shape.values():
        distinctive = [term for equation in alike for term in equation.terms if term.is_distinctive]
        same_input.add_edges_from(_distinctive_matches(distinctive))
        plain = [equation for equation in alike if not (equation.observed.asked or equation.is_distinctive)]
        for first, second in combinations(plain, 2):
            same_input.add_edges_from(_joint_matches(first, second))
    order = {term: number for number, term in enumerate(same_input)}
    for terms in nx.connected_components(same_input):
        unknown = min(terms, key=order.__getitem__)
        for term in terms:
            term.unknown = unknown


def _equations(number: int, observed: ObservedSum) -> list[Equation]:
    """Make equations of a whole total, of its largest arrays, of a few single entries, and of its total weight.

    A later sum may repeat only a piece of an input, which the equation of the whole would miss.
    """
    vectors = dict(observed.added())
    name = f"sum {number} ({observed.statistic})" if observed.asked else f"sum {number}"

    def equation(label: str, cells: Sequence[int] | np.ndarray) -> Equation:
        terms = [Contribution(site, added[cells], observed.weights[site]) for site, added in vectors.items()]
        terms = [term for term in terms if term.added.any()]
        if observed.asked and not all(term.is_distinctive for term in terms):
            terms = []  # a table's counts and flags agree between analyses all the time, and other checks judge them
        return Equation(observed, label, "input", terms)

    whole = range(size_of(observed.total._layout))
    largest = sorted(_secret_arrays(observed), key=lambda span: -len(span[1]))[:_MOST_ARRAYS]
    stretches = [("", whole), *((path, cells) for path, cells in largest if len(cells) < len(whole))]
    found = [equation(name + path, cells[:: 1 + len(cells) // _SAMPLED_CELLS]) for path, cells in stretches]
    if len(whole) > 1 and not observed.asked:
        # Entries are picked by their values, so that the same ones are picked where a vector is cut or rearranged.
        lowest = np.min([_scrambled(added / (observed.weights[site] or 1)) for site, added in vectors.items()], axis=0)
        singles = (equation(f"entry {cell} of {name}", [cell]) for cell in np.argsort(lowest)[:_SINGLE_CELLS])
        found += [single for single in singles if single.is_distinctive]
    if observed.weighted and len(set(observed.weights.values())) > 1:
        weights = [Contribution(site, np.array([weight]), 1) for site, weight in observed.weights.items() if weight]
        found.append(Equation(observed, f"the total weight of {name}", "weight", weights))
    return [candidate for candidate in found if candidate.terms]


def _secret_arrays(observed: ObservedSum) -> list[tuple[str, range]]:
    """List the name and the positions of each array in a total, except the one that holds no site's secret."""
    arrays = list(spans(observed.total._layout))
    if observed.statistic != FLOW:
        return arrays
    return [(path, cells) for path, cells in arrays if OUTDATED_ENTRY not in path]


def _distinctive_matches(terms: list[Contribution]) -> Iterator[tuple[Contribution, Contribution]]:
    """Pair the vectors that are multiples of each other, and the single numbers that are equal."""
    if not terms:
        return
    vectors = np.array([term.value for term in terms])
    tolerance = _SAME_VALUE
    if vectors.shape[1] > 1:
        vectors = vectors / np.abs(vectors).max(axis=1, keepdims=True)
        tolerance = _SAME_DIRECTION
    # Sorting by a random projection makes equal vectors neighbours, so that not every pair need be compared.
    projections = vectors @ np.random.default_rng(0).uniform(1, 2, vectors.shape[1])
    if vectors.shape[1] > 1:
        vectors, projections = vectors * np.sign(projections)[:, None], np.abs(projections)
    for first, second in pairwise(np.argsort(projections)):
        if np.abs(vectors[first] - vectors[second]).max() <= tolerance * np.abs(vectors[first]).max():
            yield terms[first], terms[second]


def _joint_matches(first: Equation, second: Equation) -> list[tuple[Contribution, Contribution]]:
    """Pair two equations' small inputs. One such input may recur by chance, so all of them must recur together."""
    by_name = first.observed.study.hash == second.observed.study.hash

    def keyed(equation: Equation) -> dict[object, Contribution]:
        if by_name:
            return {term.site: term for term in equation.terms}
        copies: dict[tuple[str, ...], list[Contribution]] = defaultdict(list)
        for term in equation.terms:
            copies[term.rounded].append(term)
        return {(value, copy): term for value, terms in copies.items() for copy, term in enumerate(terms)}

    left, right = keyed(first), keyed(second)
    pairs = [(left[key], right[key]) for key in left.keys() & right.keys()]
    if len(pairs) < 2 or any(len({term.rounded for term in side.values()}) == 1 for side in (left, right)):
        return []
    agree = all(a.rounded == b.rounded for a, b in pairs) if by_name else len(pairs) == min(len(left), len(right))
    return pairs if agree else []


def _bits(size: float) -> float:
    """Estimate how many bits of information a number holds. A simple fraction, such as 0.25 or 7, holds few."""
    for denominator, tolerance in ((1000, 2e-7), (10**5, 1e-14)):
        simple = Fraction(size).limit_denominator(denominator)
        if abs(simple - size) <= tolerance * size and (denominator > 1000 or size <= 1):
            return math.log2(1 + max(simple.numerator, simple.denominator))
    return _DISTINCTIVE_BITS


def _scrambled(values: Matrix) -> np.ndarray:
    """Hash each value, so that taking the lowest hashes picks the same values wherever they stand."""
    with np.errstate(over="ignore"):
        return ~(values.astype(np.float32).view(np.uint32) * np.uint32(2654435761))
