"""Says in plain words what was asked, and what is known of each effect."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from securefed.methods.ece.planning import Pair
from securefed.methods.ece.result import Conclusion
from securefed.methods.ece.settings import Settings
from securefed.methods.graphs.knowledge import Knowledge
from securefed.names import listed
from securefed.results.sections import Estimate
from securefed.tables.coverage import Coverage

RATIOS = ("logistic", "poisson", "cox")

_MODELS = {
    "linear": "Linear regression",
    "logistic": "Logistic regression",
    "poisson": "Poisson regression",
    "cox": "Cox regression, stratified by site, with Efron's rule for ties",
    "aipw": "Augmented inverse probability weighting, which is right if either its linear model of the outcome or its "
    "logistic model of the treatment is",
}
_BASES = {
    "set": "The adjustment set was stated. The estimates are causal only if it holds every confounder.",
    "tiers": "Each effect is adjusted for all that the tiers put before its treatment. That must be every confounder.",
    "graph": "The adjustment sets come from a stated graph. The estimates are causal only if that graph is right.",
    "learned": "The adjustment sets come from a learned graph, which assumes linear effects and no hidden confounder.",
}


def scale_of(settings: Settings) -> str:
    poisson = "rate ratio" if settings.time else "risk ratio"
    return {"logistic": "odds ratio", "poisson": poisson, "cox": "hazard ratio"}.get(settings.model, "effect")


@dataclass(frozen=True)
class Wording:
    coverage: Coverage
    settings: Settings
    basis: str

    def about(self, pairs: Sequence[Pair], errors: str, is_averaged: bool, knowledge: Knowledge | None) -> list[str]:
        settings = self.settings
        treatments = ", ".join(dict.fromkeys(self._treatment(pair.treatment) for pair in pairs))
        outcomes = ", ".join(dict.fromkeys(self._outcome(pair.outcome) for pair in pairs))
        how = "as if the tables were stacked" if settings.center == "pooled" else "with an intercept for each site"
        how = "fitted at each site and averaged" if is_averaged else "" if settings.model == "cox" else how
        if settings.model in RATIOS:
            scale = f"{scale_of(settings)}, on which 1 is no effect"
        else:
            scale = "the difference in the outcome's mean, which for a binary outcome is a difference in risk"
        lines = [
            f"Question: the total effect of {treatments} on {outcomes}"
            + f", over the time {settings.time}" * bool(settings.time)
            + f", in each subgroup of {settings.by}" * bool(settings.by)
            + ".",
            f"Model: {'; '.join(filter(None, [_MODELS[settings.model], how, f'{errors} errors']))}.",
            f"Scale: {scale}; for one unit more of the treatment, or against its reference level.",
            _BASES[self.basis],
        ]
        return lines + ([f"Knowledge used: {said}."] if knowledge and (said := _knowledge(knowledge)) else [])

    def conclude(
        self,
        pair: Pair,
        rows: Sequence[Estimate],
        otherwise: Sequence[Estimate],
        is_resampled: bool,
        unadjusted: Sequence[str],
    ) -> Conclusion:
        subject = f"The effect of {self._treatment(pair.treatment)} on {self._outcome(pair.outcome)}"
        is_zero = [*pair.multiplicities] == [None]
        if any(row.effect is None for row in rows):
            why = "the noise is too large" if self.coverage.study.privacy else "too few sites could fit it"
            in_full = " in full" * any(row.effect is not None for row in rows)
            text = f"{subject} could not be estimated{in_full}: {why}."
        elif is_zero and pair.is_ruled_out:
            given = (
                "your knowledge rules it out"
                if self.basis == "learned"
                else "the graph has no causal path between them in that direction"
            )
            text = f"{subject} is identified as 0: {given}."
        elif is_zero:
            text = f"{subject} was not detected: the learned graph has no such path, which does not rule one out."
            if otherwise and None not in (row.effect for row in otherwise):
                adjusted = ", ".join(otherwise[0].adjustment_set) or "nothing"
                values = self._values(otherwise)
                text += f" If {pair.treatment} came first, the estimate adjusted for {adjusted} would be {values}."
            elif otherwise and self.coverage.study.privacy:
                text += " The noise is too large to estimate it."
        elif pair.open_neighbours:
            edges = ", ".join(f"{pair.treatment} – {neighbour}" for neighbour in pair.open_neighbours)
            values = self._values(rows)
            text = f"{subject} is only bounded, not identified: {values}, since the direction of {edges} is open."
        elif unadjusted:
            text = f"{subject} is not identified: the estimate is {self._values(rows)}."
        else:
            given = "that the adjustment set is valid" if self.basis in ("set", "tiers") else "the graph"
            text = f"{subject} is identified, given {given}: {self._values(rows)}."
        if is_resampled and not (is_zero and pair.is_ruled_out) and rows[0].overall_low is not None:
            ends = self._span(rows[0].overall_low, rows[0].overall_high)
            text += f" With the uncertainty of the graph, the {100 * self.settings.confidence:g}% interval is {ends}."
        if unadjusted and any(row.std_error for row in (*rows, *otherwise)):
            text += f" It may be confounded by {', '.join(dict.fromkeys(unadjusted))}, which the noise hid."
        edges_open = tuple((pair.treatment, other) for other in pair.open_neighbours)
        is_identified = not (edges_open or unadjusted) and (pair.is_ruled_out or not is_zero)
        return Conclusion(pair.treatment, pair.outcome, is_identified, edges_open, text)

    def _values(self, rows: Sequence[Estimate]) -> str:
        by_level: dict[str | None, list[Estimate]] = {}
        for row in rows:
            by_level.setdefault(row.level, []).append(row)
        parts = []
        for level, own in by_level.items():
            text = self._span(own[0].effect, own[-1].effect)
            if len(own) == 1 and own[0].std_error:
                text += f" ({100 * self.settings.confidence:g}% interval {self._span(own[0].ci_low, own[0].ci_high)})"
            parts.append(text + f" for {level}" * (len(by_level) > 1))
        return f"{scale_of(self.settings)} " * (self.settings.model in RATIOS) + "; ".join(parts)

    def _span(self, *ends: float | None) -> str:
        shown = (math.exp(min(end or 0, 700)) if self.settings.model in RATIOS else end for end in ends)
        return " to ".join(dict.fromkeys(f"{end:.4g}" for end in shown))

    def _treatment(self, name: str) -> str:
        levels = self.coverage.schema.of(name).levels
        return f"{name} ({levels[1] if len(levels) == 2 else 'each level'} against {levels[0]})" if levels else name

    def _outcome(self, name: str) -> str:
        return f"{name} being {levels[1]}" if (levels := self.coverage.schema.of(name).levels) else name


def _knowledge(knowledge: Knowledge) -> str:
    tiers = " before ".join(", ".join(map(str, listed(tier))) for tier in listed(knowledge.tiers))
    edges = [
        f"{kind} {', '.join(' → '.join(map(str, edge)) for edge in listed(pairs))}"
        for kind, pairs in (("forbidden", knowledge.forbidden), ("required", knowledge.required))
        if listed(pairs)
    ]
    return "; ".join(filter(None, [tiers, *edges]))
