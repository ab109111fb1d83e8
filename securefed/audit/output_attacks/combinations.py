"""Solves the released sums as linear equations in the sites' inputs, whatever their weights and scaling."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import combinations, pairwise

import networkx as nx
import numpy as np

from securefed.arithmetic.nested import size_of, spans
from securefed.array_types import Matrix
from securefed.audit.findings import shown
from securefed.audit.observing import ObservedSum
from securefed.tables.questions import FLOW

_SAMPLED_CELLS, _SINGLE_CELLS, _MOST_ARRAYS = 256, 16, 40
_TELLING_BITS = 40
_SAME_DIRECTION, _SAME_VALUE, _RANK, _RECOVERED = 1e-6, 1e-11, 1e-5, 1e-3


@dataclass(eq=False)
class Term:
    """What one site added to one equation."""

    site: str
    added: Matrix
    weight: float
    unknown: "Term" = field(init=False)
    """The first term that is known to be the same input, up to a factor."""

    @cached_property
    def value(self) -> Matrix:
        return self.added / self.weight

    @cached_property
    def is_telling(self) -> bool:
        """Whether it holds so much information that, if it recurs, that is no coincidence."""
        sizes = np.unique(np.abs(self.value))
        return sum(map(_bits, sizes[:: 1 + len(sizes) // 16].tolist())) >= _TELLING_BITS

    @cached_property
    def rounded(self) -> tuple[str, ...]:
        return tuple(f"{number:.11g}" for number in self.value)

    @property
    def factor(self) -> float:
        return float(self.added @ self.unknown.value / (self.unknown.value @ self.unknown.value))


@dataclass(eq=False)
class Equation:
    """A total, or a stretch of it, and its terms that are not zero."""

    observed: ObservedSum
    name: str
    what: str
    terms: list[Term]

    @property
    def total(self) -> Matrix:
        return np.asarray(np.sum([term.added for term in self.terms], axis=0))

    @cached_property
    def factors(self) -> dict[Term, float]:
        factors: dict[Term, float] = defaultdict(float)
        for term in self.terms:
            factors[term.unknown] += term.factor
        return factors


class System:
    """Names count for little here, since `secure_sum` numbers the sites anew: an input is known by its numbers."""

    def __init__(self, sums: Sequence[ObservedSum]) -> None:
        self.equations = [one for number, observed in enumerate(sums, 1) for one in _equations(number, observed)]
        same: nx.Graph = nx.Graph()
        same.add_nodes_from(term for equation in self.equations for term in equation.terms)
        alike = defaultdict(list)
        for equation in self.equations:
            alike[len(equation.total), equation.what == "weight"].append(equation)
        for equations in alike.values():
            same.add_edges_from(_telling_matches([term for one in equations for term in one.terms if term.is_telling]))
            plain = [one for one in equations if not (one.observed.asked or all(t.is_telling for t in one.terms))]
            for first, second in combinations(plain, 2):
                same.add_edges_from(_wholesale_matches(first, second))
        order = {term: number for number, term in enumerate(same)}
        for terms in nx.connected_components(same):
            unknown = min(terms, key=order.__getitem__)
            for term in terms:
                term.unknown = unknown
        self._common = {
            unknown
            for equation in self.equations
            for unknown, count in Counter(term.unknown for term in equation.terms).items()
            if count > 1
        }
        """Inputs that several sites have, such as a frozen layer, are no site's secret."""

    def isolated(self) -> Iterator[str]:
        """Describe each input that a combination of several sums gives."""
        linked = nx.Graph((equation, unknown) for equation in self.equations for unknown in equation.factors)
        order = {equation: number for number, equation in enumerate(self.equations)}
        for nodes in nx.connected_components(linked):
            distinct = {
                frozenset(one.factors.items()): one for one in sorted(nodes & order.keys(), key=order.__getitem__)[::-1]
            }
            if len(distinct) > 1:
                yield from self._solve(list(distinct.values())[::-1])
        yield from self._single_changes()

    def reweighted(self) -> Iterator[str]:
        """Describe each two sums of the same inputs whose weights are not in proportion."""
        first: dict[frozenset[Term], Equation] = {}
        for equation in self.equations:
            earlier = first.setdefault(frozenset(equation.factors), equation)
            ratios = np.array([factor / earlier.factors[unknown] for unknown, factor in equation.factors.items()])
            if np.ptp(ratios) > 10 * _RANK * np.abs(ratios).max() and not self._common & equation.factors.keys():
                yield (
                    f"{earlier.name} and {equation.name} weight the same inputs in the ratios {shown(ratios)}, so "
                    "they are two equations: the inputs of all but two sites give both the others'"
                )

    def _solve(self, equations: list[Equation]) -> Iterator[str]:
        unknowns = list(dict.fromkeys(unknown for equation in equations for unknown in equation.factors))
        matrix = np.array([[one.factors.get(unknown, 0) for unknown in unknowns] for one in equations])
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
                    how = " ".join(f"{multiples[k]:+.3g} × {equations[k].name}" for k in used[:6]) + " …" * (
                        len(used) > 6
                    )
                    yield f"{how} gives the {equations[0].what} of {unknown.site!r}: {shown(recovered)}"

    def _single_changes(self) -> Iterator[str]:
        """If one site alone has changed its input, as by one patient, the difference of the totals is that change."""
        earlier: dict[frozenset[tuple[Term, str]], tuple[Equation, Term]] = {}
        for equation in self.equations:
            if equation.observed.asked or len(equation.terms) < 3 or self._common & equation.factors.keys():
                continue  # for tables, the check on rows knows how many people a change is
            for new in equation.terms if all(term.is_telling for term in equation.terms) else ():
                others = frozenset((term.unknown, f"{term.factor:.6g}") for term in equation.terms if term is not new)
                before, old = earlier.setdefault(others, (equation, new))
                is_named = before.observed.study is equation.observed.study or not new.site.isdigit()
                is_near = np.linalg.norm(new.added - old.added) < np.linalg.norm(old.added) / 4
                if old.unknown is not new.unknown and old.site == new.site and (is_named or is_near):
                    # As training converges, the others' inputs count as the same, but change as much.
                    change, own = equation.total - before.total, new.added - old.added
                    if np.abs(change - own).max() <= _RECOVERED * np.abs(own).max():
                        yield f"{equation.name} − {before.name} gives the change at {new.site!r} alone: {shown(change)}"


def _equations(number: int, observed: ObservedSum) -> Iterator[Equation]:
    def equation(name: str, cells: Sequence[int] | np.ndarray) -> Equation:
        terms = [Term(site, added[cells], observed.weights[site]) for site, added in vectors.items()]
        # A table's counts and flags agree between analyses all the time, and other checks judge them.
        kept = [term for term in terms if term.added.any()]
        return Equation(observed, name, "input", kept if not observed.asked or all(t.is_telling for t in kept) else [])

    vectors, name = dict(observed.added()), f"sum {number}" + f" ({observed.statistic})" * bool(observed.asked)
    arrays = list(spans(observed.total._layout))
    if observed.statistic == FLOW:
        # The tags in `PatientFlow.outdated` are made from earlier totals, and are the same whichever site sends one.
        arrays = [(path, cells) for path, cells in arrays if path != "['outdated']"]
    arrays = sorted(arrays, key=lambda span: -len(span[1]))[:_MOST_ARRAYS]
    whole = range(size_of(observed.total._layout))
    found = [
        equation(name + path, cells[:: 1 + len(cells) // _SAMPLED_CELLS])
        for path, cells in [("", whole), *(span for span in arrays if len(span[1]) < len(whole))]
    ]
    if len(whole) > 1 and not observed.asked:
        # Cells are picked by their values, so that the same are picked where a vector is cut or rearranged.
        lowest = np.min([_scrambled(added / (observed.weights[site] or 1)) for site, added in vectors.items()], axis=0)
        singles = (equation(f"entry {cell} of {name}", [cell]) for cell in np.argsort(lowest)[:_SINGLE_CELLS])
        found += [one for one in singles if all(term.is_telling for term in one.terms)]
    if observed.weighted and len(set(observed.weights.values())) > 1:
        weights = [Term(site, np.array([weight]), 1) for site, weight in observed.weights.items() if weight]
        found.append(Equation(observed, f"the total weight of {name}", "weight", weights))
    return (one for one in found if one.terms)


def _telling_matches(terms: list[Term]) -> Iterator[tuple[Term, Term]]:
    """Pair vectors that point the same way, and single numbers that are equal."""
    if not terms:
        return
    vectors, tolerance = np.array([term.value for term in terms]), _SAME_VALUE
    if vectors.shape[1] > 1:
        vectors, tolerance = vectors / np.abs(vectors).max(axis=1, keepdims=True), _SAME_DIRECTION
    shadows = vectors @ np.random.default_rng(0).uniform(1, 2, vectors.shape[1])
    if vectors.shape[1] > 1:
        vectors, shadows = vectors * np.sign(shadows)[:, None], np.abs(shadows)
    for first, second in pairwise(np.argsort(shadows)):
        if np.abs(vectors[first] - vectors[second]).max() <= tolerance * np.abs(vectors[first]).max():
            yield terms[first], terms[second]


def _wholesale_matches(first: Equation, second: Equation) -> list[tuple[Term, Term]]:
    """A few small numbers recur by chance, so they count as the same inputs only if all of them recur."""
    by_name = first.observed.study.hash == second.observed.study.hash

    def keyed(equation: Equation) -> dict[object, Term]:
        if by_name:
            return {term.site: term for term in equation.terms}
        copies: dict[tuple[str, ...], list[Term]] = defaultdict(list)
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
    """Estimate a number's information: little if it is a simple fraction, in single or double precision."""
    for denominator, tolerance in ((1000, 2e-7), (10**5, 1e-14)):
        simple = Fraction(size).limit_denominator(denominator)
        if abs(simple - size) <= tolerance * size and (denominator > 1000 or size <= 1):
            return math.log2(1 + max(simple.numerator, simple.denominator))
    return _TELLING_BITS


def _scrambled(values: Matrix) -> np.ndarray:
    with np.errstate(over="ignore"):
        return ~(values.astype(np.float32).view(np.uint32) * np.uint32(2654435761))
