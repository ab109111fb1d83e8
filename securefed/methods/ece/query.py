"""Which effects the user asks for, and what the user states about the causal structure."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from securefed.analysis.analysis import Analysis
from securefed.analysis.column_selection import ColumnSelection
from securefed.errors import InputError
from securefed.methods.ece import planning
from securefed.methods.ece.given_graph import read_graph
from securefed.methods.ece.planning import Plan
from securefed.methods.ece.settings import Settings
from securefed.methods.ece.stated_graph import StatedGraph
from securefed.methods.graphs.knowledge import Knowledge, named_in
from securefed.names import listed
from securefed.option_text import Advice, option
from securefed.tables.expressions.syntax import has_operators

Names = str | Sequence[str]


class Query:
    """The arguments of `fed_ece` that say what to estimate. See `fed_ece` for each of them."""

    def __init__(
        self,
        treatment: Names,
        outcome: Names,
        settings: Settings,
        *,
        adjustment_set: Names | None,
        graph: Any,
        knowledge: Knowledge | None,
        unobserved: Names,
    ) -> None:
        self.treatments, self.outcomes = listed(treatment), listed(outcome)
        if not (self.treatments and self.outcomes):
            raise InputError("give at least one treatment and one outcome")
        if adjustment_set is not None and (graph is not None or knowledge is not None):
            raise InputError(
                "a stated adjustment set uses no graph; give either the set, or "
                + option("graph")
                + Advice(" and knowledge=", " and background knowledge")
            )
        if listed(unobserved) and graph is None:
            raise InputError(option("unobserved") + " names nodes of a stated graph; give one with " + option("graph"))
        self.graph = None if graph is None else read_graph(graph)
        self.knowledge = knowledge
        self._other_columns = [name for name in (settings.time, settings.start, settings.by) if name]
        self._by_level = [] if settings.event is None else self.outcomes
        self._adjustment_set = None if adjustment_set is None else listed(adjustment_set)
        self._by = settings.by
        self._stated_graph = None
        if self.graph is not None:
            self._stated_graph = StatedGraph(
                graph=self.graph,
                treatments=self.treatments,
                outcomes=self.outcomes,
                estimator=settings.estimator,
                knowledge=knowledge,
                unobserved=listed(unobserved),
                other_columns=[name for name in self._other_columns if not self._is_term(name)],
            )

    def column_selection(self, categorical: Any) -> ColumnSelection:
        """Say which columns to read. With a stated graph or set no others are needed, so no others are released."""
        named = [*self.treatments, *self.outcomes, *self._other_columns]
        selection = partial(ColumnSelection, kinds=("number", "binary"), by_level=self._by_level)
        if self._stated_graph is not None:
            stated = self._stated_graph
            terms = list(filter(self._is_term, named))
            named += [node for node in stated.graph.nodes if node not in stated.unobserved]
            return selection(named, terms, only_named=True, narrow=stated.choose_columns)
        if self._adjustment_set is not None:
            with_terms, columns = selection(only_named=True).with_terms([*named, *self._adjustment_set])
            return replace(with_terms, named=columns)
        # A category is read only if the user names it in some way. It is then held fixed.
        return selection([*named, *named_in(self.knowledge), *listed(categorical)])

    def _is_term(self, name: str) -> bool:
        """A graph's nodes are columns, so beside a graph only the subgroups may come from a term."""
        return name == self._by and has_operators(name)

    def pairs(self, analysis: Analysis) -> list[tuple[int, int]]:
        """List the positions of each treatment and outcome among the variables."""
        treatments = [analysis.variable(name, "treatment") for name in self.treatments]
        outcomes = [analysis.variable(name, "outcome") for name in self.outcomes]
        return planning.positions(treatments, outcomes, analysis.variables)

    def stated_plan(self, analysis: Analysis) -> Plan | None:
        """Return what to adjust for, or None if a graph has to be learned first."""
        if self._stated_graph is not None:
            return self._stated_graph.plan
        if self._adjustment_set is not None:
            covariates = [variable for name in self._adjustment_set for variable in analysis.variables_of(name)]
            return planning.from_set(self.pairs(analysis), covariates, analysis.variables)
        return None
