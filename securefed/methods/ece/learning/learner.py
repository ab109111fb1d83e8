"""Learns the graph for a question about effects, and from that graph what to adjust for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from securefed.analysis.profile import Profile
from securefed.array_types import Flags
from securefed.errors import InputError, quoted
from securefed.methods.ece import planning, wording
from securefed.methods.ece.learning import resampling, structure
from securefed.methods.ece.learning.evidence import Evidence, PooledEvidence
from securefed.methods.ece.least_squares import Regression, least_squares
from securefed.methods.ece.planning import Pair, Plan
from securefed.methods.ece.settings import Settings
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints, Knowledge
from securefed.methods.graphs.order_search import TooDenseError
from securefed.methods.linear.combinations import Nodes
from securefed.methods.linear.covariance import Covariance
from securefed.option_text import option
from securefed.results.remarks import TIERS, Remark
from securefed.tables.coverage import Coverage

Positions = list[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class GraphEvidence:
    """What the sums say about the graph's nodes."""

    tests: Evidence
    nodes: Nodes | None = None
    """What the fit check needs. None unless the evidence is an exact covariance about the sites' own means."""
    remarks: Sequence[Remark] = ()


@dataclass(frozen=True, eq=False)
class Learned:
    """A plan, and what is known of the uncertainty of the graph behind it. The dicts are by pairs of names."""

    plan: Plan
    is_new: bool = True
    """Whether the plan was made in this analysis. False if the user stated a set or a graph."""
    intervals: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)
    """For each treatment and outcome: the interval of the linear effect over the resampled graphs."""
    relative_intervals: dict[tuple[str, str], tuple[float, float]] = field(default_factory=dict)
    """The same intervals, in standard errors from the linear estimate with the pair's first adjustment set. In that
    form they carry over to other families."""
    edge_shares: dict[tuple[str, str], float] = field(default_factory=dict)
    """For each edge: the share of the resampled graphs that join its ends."""
    nodes: Nodes | None = None
    """As in `GraphEvidence`."""
    remarks: Sequence[Remark] = ()


class Learner:
    """Learns a graph over the numeric and binary columns. Categories are held fixed, and a model's time is left out.

    Args:
        pairs: The position of each treatment and outcome among the variables.

    Attributes:
        nodes: The names of the graph's variables.
        needs_tiers: Whether a treatment has more than two levels. Such a treatment has no place in a linear graph, so
            only the user's tiers can say what comes before it.
    """

    def __init__(self, coverage: Coverage, settings: Settings, pairs: Positions, knowledge: Knowledge | None) -> None:
        names = coverage.variables
        self._names, self._settings, self._pairs = names, settings, pairs
        self._known = Constraints.of(knowledge, names)
        self._is_order_assumed = False
        self._treatments = sorted({treatment for treatment, _ in pairs})
        self._is_category = coverage.is_category
        self._kept = [at for at in pdag.members(~self._is_category) if names[at] != settings.time]

        self.nodes = [names[at] for at in self._kept]
        self.needs_tiers = bool(self._is_category[self._treatments].any())
        if self.needs_tiers:
            self._put_treatment_first()
            self._check_tiers_suffice()
        if settings.is_vote and len(self.nodes) < len(names) and not self.needs_tiers:
            raise InputError(
                "voting learns no graph if the columns include a category or a time; state a graph, or use "
                + option("method", "score")
            )

    @property
    def held_fixed(self) -> list[str]:
        """The categories that are adjusted for throughout, as if they came before the treatments."""
        follows_a_treatment = self._known.precedes[self._treatments].any(axis=0)
        fixed = pdag.members(self._is_category & ~follows_a_treatment)
        return [self._names[at] for at in fixed if at not in self._treatments]

    def assume_order(self, profile: Profile) -> list[Remark]:
        """Put a treatment with arms before its outcome. Call this after the screening, which finds out if it has arms.

        The linear model of a graph fits a binary column badly, and often makes the outcome its cause. But someone who
        asks what one treatment does to one outcome has nearly always measured the outcome later.
        """
        treatment, outcome = (self._names[at] for at in self._pairs[0])
        if _is_binary(profile, treatment):
            self._put_treatment_first()
        return [wording.treatment_assumed_first(treatment, outcome)] if self._is_order_assumed else []

    def _put_treatment_first(self) -> None:
        """Do nothing if there are several pairs, or if the knowledge already gives an order."""
        (treatment, outcome), *other_pairs = self._pairs
        precedes = self._known.precedes
        if other_pairs or precedes[treatment, outcome] or precedes[outcome, treatment]:
            return
        self._known = self._known.with_order(treatment, outcome)
        self._is_order_assumed = True

    def _check_tiers_suffice(self) -> None:
        """Refuse to guess whether a column is a confounder or a mediator, since no graph is learned to tell."""
        precedes, settings = self._known.precedes, self._settings
        what = "what comes"
        is_enough = all(precedes[pair] for pair in self._pairs)
        if self._is_order_assumed:
            (treatment,) = self._treatments
            is_placed = precedes[treatment] | precedes[:, treatment]
            with_a_role = self._names[treatment], settings.time, settings.start, settings.by
            unplaced = [self._names[at] for at in pdag.members(~is_placed) if self._names[at] not in with_a_role]
            what, is_enough = f"which of {quoted(unplaced)} come", not unplaced
        if not is_enough:
            raise InputError(
                f"a graph cannot be learned for a treatment with more than two levels; say {what} before and after "
                f"{quoted(self._names[at] for at in self._treatments)} with "
                + TIERS
                + ", or give "
                + option("adjustment_set")
            )

    def from_tiers(self) -> Learned:
        """Adjust each effect for everything that the tiers put before its treatment."""
        names, pairs = self._names, []
        for treatment, outcome in self._pairs:
            earlier = tuple(names[at] for at in pdag.members(self._known.precedes[:, treatment]))
            pairs.append(Pair(names[treatment], names[outcome], {earlier: 1}))
        return Learned(Plan("tiers", pairs))

    def learn(self, profile: Profile, evidence: GraphEvidence) -> Learned:
        settings = self._settings
        pairs = [(self._kept.index(treatment), self._kept.index(outcome)) for treatment, outcome in self._pairs]
        constraints = self._known.among(self._kept)
        # If the treatment is known to come first, its edge to the outcome is kept. Otherwise a test that misses a small
        # effect would pass for proof that there is none.
        for pair in pairs:
            if constraints.precedes[pair] and not constraints.forbidden[pair]:
                constraints.required[pair] = True
        found = self._structure(evidence.tests, constraints, settings.restarts)
        plan = planning.from_graph(found.graph, self.nodes, pairs, settings.estimator, constraints, is_learned=True)

        learned = Learned(plan)
        resamples = self._resample_count(len(pairs), found.work)
        if resamples and isinstance(evidence.tests, PooledEvidence):
            learned = self._resampled(profile, evidence.tests, plan, pairs, constraints, resamples)
        remarks = wording.about_learned_graph(
            overruled=[self.nodes[node] for node in found.overruled],
            reversed_pairs=self._reversed_pairs(found.graph, pairs, constraints),
            assumed_first=[name for name in self.held_fixed if not self._is_known_to_come_first(name)],
        )
        if self._is_order_assumed:
            remarks += self._about_effects_of_outcome(found.graph, *pairs[0], constraints)
        return replace(
            learned,
            plan=plan.also_adjusting(self.held_fixed),
            nodes=evidence.nodes,
            remarks=[*evidence.remarks, *remarks],
        )

    def _structure(self, evidence: Evidence, constraints: Constraints, restarts: int) -> structure.Structure:
        if self._settings.method == "score" and isinstance(evidence, PooledEvidence):
            return structure.by_score(evidence.covariance, constraints, restarts)
        return structure.by_tests(evidence, constraints, self._settings.max_depth)

    def _resample_count(self, pairs: int, work: float) -> int:
        settings = self._settings
        if settings.by:
            return 0
        if settings.resamples is not None:
            return settings.resamples
        return resampling.default_count(len(self.nodes), pairs, work, settings.confidence)

    def _resampled(
        self,
        profile: Profile,
        evidence: PooledEvidence,
        plan: Plan,
        pairs: Positions,
        constraints: Constraints,
        count: int,
    ) -> Learned:
        covariance, nodes = evidence.covariance, self.nodes

        def learn(drawn: Covariance) -> Flags:
            return self._structure(replace(evidence, covariance=drawn), constraints, restarts=0).graph

        try:
            found = resampling.resample(covariance, learn, pairs, constraints, count, self._settings.confidence)
        except TooDenseError:
            return Learned(plan)
        learned = Learned(plan)
        for cause, effect in pdag.pairs(plan.graph):
            learned.edge_shares[nodes[cause], nodes[effect]] = found.shares[cause, effect]
        scale = profile.scales.scale[self._kept]
        for pair, (treatment, outcome), ends in zip(plan.pairs, pairs, found.intervals, strict=True):
            names = pair.treatment, pair.outcome
            learned.intervals[names] = tuple(ends * scale[outcome] / scale[treatment])
            if pair.adjustments:
                regression = Regression(outcome, treatment, tuple(map(nodes.index, pair.adjustments[0])))
                slope = least_squares(covariance.matrix, covariance.rows, [regression])
                learned.relative_intervals[names] = tuple((ends - slope.values[0]) / np.sqrt(slope.variances[0]))
        return learned

    def _is_known_to_come_first(self, category: str) -> bool:
        """Whoever splits by a column, or puts it in an earlier tier, says that it comes before the treatments."""
        is_in_earlier_tier = self._known.precedes[self._names.index(category), self._treatments].all()
        return category == self._settings.by or bool(is_in_earlier_tier)

    def _about_effects_of_outcome(
        self, graph: Flags, treatment: int, outcome: int, constraints: Constraints
    ) -> list[Remark]:
        """Warn of the columns that only the learned graph puts after the outcome.

        If such a column is really a cause of the outcome, it may be a confounder that goes unadjusted.
        """
        children = pdag.directed(graph)[outcome] & ~constraints.precedes[treatment]
        if not children.any():
            return []
        return [
            wording.learned_effects_of_outcome(self.nodes[outcome], [self.nodes[at] for at in pdag.members(children)])
        ]

    def _reversed_pairs(self, graph: Flags, pairs: Positions, constraints: Constraints) -> list[tuple[str, str]]:
        """List the treatments and outcomes for which the graph, and not the user, has the outcome as the cause."""
        treatments, outcomes = map(set, zip(*pairs, strict=True))
        if treatments & outcomes:
            return []  # the user asks in both directions, and so expects neither
        arrows = pdag.directed(graph)
        return [
            (self.nodes[treatment], self.nodes[outcome])
            for treatment, outcome in pairs
            if pdag.reachable(arrows, outcome)[treatment] and not constraints.precedes[outcome, treatment]
        ]


def _is_binary(profile: Profile, name: str) -> bool:
    """Say whether a column is declared as binary, or holds only 0 and 1 or only 1 and 2.

    Under differential privacy no one looks at the values, so the column's public bounds decide.
    """
    column = profile.coverage.schema.of(name)
    if column.kind == "binary":
        return True
    if profile.study.privacy:
        return column.bounds in ((0, 1), (1, 2))
    values = profile.ranges.get(name)
    return values is not None and not (values.is_not_binary and values.is_not_one_or_two)
