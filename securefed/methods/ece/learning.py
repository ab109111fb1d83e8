"""Learns the graph for a question about effects, and how far that graph can be relied on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags
from securefed.errors import InputError, quoted
from securefed.methods.ece import planning, resampling, structure
from securefed.methods.ece.evidence import Evidence, PooledEvidence
from securefed.methods.ece.least_squares import Regression, fit
from securefed.methods.ece.planning import Pair, Plan
from securefed.methods.ece.settings import Settings
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints, Knowledge
from securefed.methods.graphs.order_search import TooDenseError
from securefed.methods.linear.combinations import Nodes
from securefed.methods.linear.covariance import Covariance
from securefed.methods.regression.model import Model, Term
from securefed.methods.regression.newton import unpacked
from securefed.methods.regression.statistics import Steps
from securefed.option_text import Advice, option

_TIERS = Advice("tiers in knowledge=", "--tier")


@dataclass(frozen=True, eq=False)
class Learned:
    plan: Plan
    reaches: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)
    """By pair: the interval over the resamples, in standard errors from the linear estimate of its first set."""
    intervals: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)
    """The same interval of the linear effect itself."""
    shares: dict[tuple[str, str], float] = field(default_factory=dict)
    is_new: bool = True
    """Whether it was learned in this analysis, and not given."""
    nodes: Nodes | None = None
    """The graph's, if a covariance about the sites' own means gave it."""


class Learner:
    """Graphs are over numbers and binary columns. Categories are held fixed, and a model's time is left out."""

    def __init__(
        self, session: Session, settings: Settings, pairs: Sequence[tuple[int, int]], knowledge: Knowledge | None
    ) -> None:
        self._session, self._settings, names = session, settings, session.variables
        self._asked, self._known = list(pairs), Constraints.of(knowledge, names)
        is_category = np.array([session.coverage.schema.of(name).kind == "category" for name in names])
        self._kept = pdag.members(~is_category & np.array([name != settings.time for name in names]))
        self._treatments = sorted({treatment for treatment, _ in pairs})
        self.by_tiers = bool(is_category[self._treatments].any())
        """A treatment with several levels has no place in a graph, so only knowledge can say what precedes it."""
        follows = self._known.precedes[self._treatments].any(axis=0)
        self.fixed = [names[at] for at in pdag.members(is_category & ~follows) if at not in self._treatments]
        self.nodes = [names[at] for at in self._kept]
        self._adjusted: Nodes | None = None
        if self.by_tiers and not all(self._known.precedes[pair] for pair in pairs):
            raise InputError(
                f"a graph cannot be learned round a treatment with more than two levels; say what precedes and follows "
                f"{quoted(names[at] for at in self._treatments)} with "
                + _TIERS
                + ", or give "
                + option("adjustment_set")
            )
        if settings.method == "vote" and len(self._kept) < len(names) and not self.by_tiers:
            raise InputError(
                "voting learns no graph beside categories or a time; state one, or use " + option("method", "score")
            )

    def from_tiers(self) -> Learned:
        names, precedes = self._session.variables, self._known.precedes
        pairs = [
            Pair(names[a], names[b], {tuple(names[at] for at in pdag.members(precedes[:, a])): 1})
            for a, b in self._asked
        ]
        return Learned(Plan("tiers", pairs))

    def evidence(self, whole: PooledEvidence | None) -> PooledEvidence:
        """Take the covariance of all the variables if none is a category, and return that of the graph's nodes."""
        if whole is None:
            self._adjusted = self._given_categories()
            return PooledEvidence(self._adjusted.covariance, self._settings.alpha)
        is_whole = len(self._kept) == len(whole.covariance.matrix)
        return whole if is_whole else replace(whole, covariance=whole.covariance.part(self._kept))

    def learn(self, evidence: Evidence) -> Learned:
        session, settings, kept = self._session, self._settings, np.ix_(self._kept, self._kept)
        pairs = [(self._kept.index(a), self._kept.index(b)) for a, b in self._asked]
        precedes, forbidden, required = (marks[kept] for marks in vars(self._known).values())
        # A test that misses a small effect would otherwise pass for proof that there is none.
        for pair in pairs:
            required[pair] |= precedes[pair] and not forbidden[pair]
        constraints = Constraints(precedes, forbidden, required)
        learned = self._structure(evidence, constraints, settings.restarts)
        if learned.overruled:
            session.warnings.append(
                f"the tests gave no valid CPDAG at {quoted(self.nodes[node] for node in learned.overruled)}; the "
                "better supported colliders were kept and the rest directed without a cycle, so treat those edges "
                "with care"
            )
        self._warn_if_reversed(learned.graph, pairs, constraints)
        plan = planning.from_graph(learned.graph, self.nodes, pairs, settings.estimator, constraints, is_learned=True)
        found = self._resampled(evidence, plan, pairs, constraints, learned.work)
        if assumed := [name for name in self.fixed if name != settings.by and not self._precedes_treatments(name)]:
            session.warnings.append(
                f"the category {quoted(assumed)} was adjusted for as if it came before the treatment; say whether it "
                "does with " + _TIERS
            )
        nodes = self._adjusted
        if nodes is None and isinstance(evidence, PooledEvidence) and settings.center == "site":
            nodes = Nodes.plain(session, self.nodes, evidence.covariance)
        return replace(found, plan=plan.also_adjusting(self.fixed), nodes=nodes)

    def _precedes_treatments(self, name: str) -> bool:
        return bool(self._known.precedes[self._session.variables.index(name), self._treatments].all())

    def _structure(self, evidence: Evidence, constraints: Constraints, restarts: int) -> structure.Structure:
        if self._settings.method == "score" and isinstance(evidence, PooledEvidence):
            return structure.by_score(evidence.covariance, constraints, restarts)
        return structure.by_tests(evidence, constraints, self._settings.max_depth)

    def _given_categories(self) -> Nodes:
        """The first step of a linear model of one node on all else holds the covariance of every node and level."""
        session, (*others, last) = self._session, self.nodes
        model = Model("linear", last, others[0], (*others[1:], *self.fixed))
        (sums,) = session.sum(Steps(session.scales.exponents, [model])).value
        whole = np.block(
            [[unpacked(sums["information"]), sums["score"][:, None]], [sums["score"], -2 * sums["likelihood"]]]
        )
        return Nodes.given_levels(session, [*model.terms(session.coverage), Term(last)], whole)

    def _resampled(
        self, evidence: Evidence, plan: Plan, pairs: list[tuple[int, int]], constraints: Constraints, work: float
    ) -> Learned:
        settings, nodes = self._settings, self.nodes
        is_small = len(nodes) <= resampling.MOST_VARIABLES and len(pairs) <= resampling.MOST_PAIRS
        is_small &= work <= resampling.MOST_WORK
        default = max(resampling.RESAMPLES, round(4 / (1 - settings.confidence))) if is_small else 0
        count = min(default, 1000) if settings.resamples is None else settings.resamples
        if not (count and isinstance(evidence, PooledEvidence)) or settings.by:
            return Learned(plan)
        covariance = evidence.covariance

        def learn(drawn: Covariance) -> Flags:
            return self._structure(replace(evidence, covariance=drawn), constraints, restarts=0).graph

        try:
            found = resampling.resample(covariance, learn, pairs, constraints, count, settings.confidence)
        except TooDenseError:
            return Learned(plan)
        learned = Learned(plan, shares={(nodes[a], nodes[b]): found.shares[a, b] for a, b in pdag.pairs(plan.graph)})
        scale = self._session.scales.scale[self._kept]
        for pair, (a, b), ends in zip(plan.pairs, pairs, found.intervals, strict=True):
            learned.intervals[nodes[a], nodes[b]] = tuple(ends * scale[b] / scale[a])
            for names in pair.adjustments[:1]:
                own = fit(covariance.matrix, covariance.rows, [Regression(b, a, tuple(map(nodes.index, names)))])
                learned.reaches[nodes[a], nodes[b]] = tuple((ends - own.slopes[0]) / np.sqrt(own.variances[0]))
        return learned

    def _warn_if_reversed(self, graph: Flags, pairs: list[tuple[int, int]], constraints: Constraints) -> None:
        """Whoever names one variable the treatment and another the outcome seldom expects the reverse."""
        treatments, outcomes = map(set, zip(*pairs, strict=True))
        for treatment, outcome in pairs if not treatments & outcomes else ():
            if (
                pdag.reachable(pdag.directed(graph), outcome)[treatment]
                and not constraints.precedes[outcome, treatment]
            ):
                self._session.warnings.append(
                    f"the learned graph makes the outcome {self.nodes[outcome]!r} a cause of the treatment "
                    f"{self.nodes[treatment]!r}; if you know which came first, say so with tiers"
                )
