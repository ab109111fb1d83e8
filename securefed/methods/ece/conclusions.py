"""Says in plain words what was asked, and what is known of each effect."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from securefed.methods.ece import covariate_roles
from securefed.methods.ece.planning import Names, Pair
from securefed.methods.ece.result import Conclusion
from securefed.methods.ece.settings import Settings
from securefed.methods.graphs.knowledge import Knowledge
from securefed.methods.meaning import Event
from securefed.names import listed
from securefed.results.remarks import arrows
from securefed.results.sections import Estimate, as_ratio
from securefed.tables.coverage import Coverage

_MOST_EDGES = 8
_AIPW = (
    "Augmented inverse probability weighting, which is right if either its model of the outcome or its model of the "
    "treatment is right"
)
_BASES = {
    "set": "The adjustment set was stated. The estimates are causal only if it holds every confounder.",
    "tiers": "Each effect is adjusted for all that the tiers put before its treatment. That must be every confounder.",
    "graph": "The adjustment sets come from a stated graph. The estimates are causal only if that graph is right.",
    "learned": "The adjustment sets come from a learned graph, which assumes linear effects and no hidden confounder.",
}


@dataclass(frozen=True)
class Sentences:
    """Writes the sentences of one analysis. `basis` is that of its plan."""

    coverage: Coverage
    settings: Settings
    basis: str
    events: Mapping[str, Event]
    terms: Mapping[str, Names]
    """The variables that each of the user's terms stands for."""

    def as_written(self, variables: Iterable[str]) -> Names:
        """Name derived columns by the terms that the user wrote."""
        written = {name: term for term, names in self.terms.items() for name in names if name in self.coverage.derived}
        return tuple(dict.fromkeys(written.get(name, name) for name in variables))

    def about(self, pairs: Sequence[Pair], errors: str, averages_sites: bool, knowledge: Knowledge | None) -> list[str]:
        """Return a line each on the question, the model, the scale, the assumptions and any knowledge."""
        settings = self.settings
        treatments = ", ".join(dict.fromkeys(self._treatment(pair.treatment) for pair in pairs))
        outcomes = ", ".join(dict.fromkeys(self._outcome(pair.outcome) for pair in pairs))
        question = f"the total effect of {treatments} on {outcomes}"
        if settings.time:
            question += f", over the time {settings.time}"
        if settings.start:
            question += f", at risk after {settings.start}"
        if settings.by:
            question += f", in each subgroup of {settings.by}"
        if self.coverage.row_filter:
            question += f", among the patients with {self.coverage.where}"

        model = [_AIPW if settings.is_aipw else settings.family.description]
        if averages_sites:
            model.append("fitted at each site and averaged")
        elif self.coverage.study.link:
            model.append("on the linked rows")
        elif settings.is_pooled:
            model.append("as if the tables were stacked")
        elif settings.family.has_intercept:
            model.append("with an intercept for each site")
        model.append("errors clustered by patient" if errors == "clustered" else f"{errors} errors")

        scale = "the difference in the outcome's mean, which for a binary outcome is a difference in risk"
        if self._is_ratio:
            scale = f"{settings.scale}, on which 1 is no effect"
        lines = [
            f"Question: {question}.",
            f"Model: {'; '.join(model)}.",
            f"Scale: {scale}; for one unit more of the treatment, or against its reference level.",
            _BASES[self.basis],
        ]
        if settings.time and any(self.coverage.schema.of(name).kind == "category" for name in self.events):
            lines.append("The outcome's other levels count as censoring, so the ratio is specific to this event.")
        statements = _statements(knowledge) if knowledge else []
        if statements:
            lines.append(f"Knowledge used: {'; '.join(statements)}.")
        return lines

    def conclude(
        self,
        pair: Pair,
        rows: Sequence[Estimate],
        if_it_had_an_effect: Sequence[Estimate],
        is_resampled: bool,
        unadjusted: Sequence[str],
    ) -> Conclusion:
        """Say what is known of one effect.

        Args:
            rows: Its estimates.
            if_it_had_an_effect: The estimates for the case that a learned graph is wrong to have no causal path.
            unadjusted: The covariates that could not be adjusted for, because the privacy noise hid them.
        """
        has_no_path = list(pair.multiplicities) == [None]
        with_treatment = covariate_roles.with_treatment(pair, self.coverage)
        text = f"The effect of {self._treatment(pair.treatment)} on {self._outcome(pair.outcome)} "
        if any(row.effect is None for row in rows):
            text += self._not_estimated(rows)
        elif has_no_path:
            text += self._without_path(pair, if_it_had_an_effect)
        elif pair.open_edges:
            edges = ", ".join(f"{first} – {second}" for first, second in pair.open_edges[:_MOST_EDGES])
            if len(pair.open_edges) > _MOST_EDGES:
                edges += f" and {len(pair.open_edges) - _MOST_EDGES} more"
            text += f"is only bounded, not identified: {self._values(rows)}, since the direction of {edges} is open."
        elif with_treatment:
            terms = ", ".join(self.as_written(with_treatment))
            text += f"also depends on {terms}. Its own coefficient is {self._values(rows)}."
        elif unadjusted:
            text += f"is not identified: the estimate is {self._values(rows)}."
        else:
            given = "that the adjustment set is valid" if self.basis in ("set", "tiers") else "the graph"
            text += f"is identified, given {given}: {self._values(rows)}."

        is_known_to_be_zero = has_no_path and pair.is_ruled_out
        if is_resampled and not is_known_to_be_zero and rows[0].overall_low is not None:
            ends = self._span(rows[0].overall_low, rows[0].overall_high)
            text += f" With the uncertainty of the graph, the {self._level} interval is {ends}."
        if unadjusted and any(row.std_error for row in (*rows, *if_it_had_an_effect)):
            text += f" It may be confounded by {', '.join(dict.fromkeys(unadjusted))}, which the noise hid."

        is_undetected = has_no_path and not pair.is_ruled_out
        is_identified = not (pair.open_edges or unadjusted or with_treatment or is_undetected)
        return Conclusion(pair.treatment, pair.outcome, is_identified, pair.open_edges, text)

    def _not_estimated(self, rows: Sequence[Estimate]) -> str:
        why = "the noise is too large" if self.coverage.study.privacy else "too few sites could fit it"
        if any(row.effect is not None for row in rows):
            return f"could not be estimated in full: {why}."
        return f"could not be estimated: {why}."

    def _without_path(self, pair: Pair, if_it_had_an_effect: Sequence[Estimate]) -> str:
        if pair.is_ruled_out and self.basis == "learned":
            return "is identified as 0: your knowledge rules it out."
        if pair.is_ruled_out:
            return "is identified as 0: the graph has no causal path between them in that direction."
        text = "was not detected: the learned graph has no such path, which does not rule one out."
        if not if_it_had_an_effect:
            return text
        if all(row.effect is not None for row in if_it_had_an_effect):
            adjusted = ", ".join(if_it_had_an_effect[0].adjustment_set) or "nothing"
            values = self._values(if_it_had_an_effect)
            text += f" If {pair.treatment} came first, the estimate adjusted for {adjusted} would be {values}."
        elif self.coverage.study.privacy:
            text += " The noise is too large to estimate it."
        return text

    def _values(self, rows: Sequence[Estimate]) -> str:
        """Give each level's estimate with its interval or, if the graph allows several values, their range."""
        by_level: dict[str | None, list[Estimate]] = {}
        for row in rows:
            by_level.setdefault(row.label, []).append(row)
        parts = []
        for level, estimates in by_level.items():
            lowest, highest = estimates[0], estimates[-1]
            text = self._span(lowest.effect, highest.effect)
            if len(estimates) == 1 and lowest.std_error:
                text += f" ({self._level} interval {self._span(lowest.ci_low, lowest.ci_high)})"
            if len(by_level) > 1:
                text += f" for {level}"
            parts.append(text)
        values = "; ".join(parts)
        return f"{self.settings.scale} {values}" if self._is_ratio else values

    def _span(self, *ends: float | None) -> str:
        """Write "low to high", or one number if both ends read the same."""
        if self._is_ratio:
            ends = tuple(as_ratio(end or 0) for end in ends)
        return " to ".join(dict.fromkeys(f"{end:.4g}" for end in ends))

    def _treatment(self, name: str) -> str:
        levels = self.coverage.schema.of(name).levels
        if not levels:
            return name
        compared = levels[1] if len(levels) == 2 else "each level"
        return f"{name} ({compared} against {levels[0]})"

    def _outcome(self, name: str) -> str:
        if name in self.events:
            return f"{name} being {self.events[name].label}"
        levels = self.coverage.schema.of(name).levels
        return f"{name} being {levels[1]}" if levels else name

    @property
    def _is_ratio(self) -> bool:
        return self.settings.scale != "effect"

    @property
    def _level(self) -> str:
        return f"{100 * self.settings.confidence:g}%"


def _statements(knowledge: Knowledge) -> list[str]:
    statements = []
    tiers = " before ".join(", ".join(map(str, listed(tier))) for tier in listed(knowledge.tiers))
    if tiers:
        statements.append(tiers)
    for kind, edges in (("forbidden", knowledge.forbidden), ("required", knowledge.required)):
        if listed(edges):
            statements.append(f"{kind} {', '.join(arrows(listed(edges)))}")
    return statements
