"""The result of effect estimation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import pandas as pd

from securefed.errors import InputError, quoted, warn
from securefed.methods.ece.individual import OutcomeModel, individual_effects
from securefed.methods.ece.settings import AIPW, model_label
from securefed.option_text import option
from securefed.results import content, sections
from securefed.results.result import Result, StoredResult, finite
from securefed.results.sections import Estimate, EstimatesSection, FitCheck, GraphSection, Section, TableSection
from securefed.tables.schema import Column

COLUMNS = list(Estimate.__struct_fields__)
_LABELS = ["treatment", "outcome", "adjustment_set", "level", "subgroup", "in_words"]
NUMBERS = [name for name in COLUMNS if name not in (*_LABELS, "multiplicity", "rows", "is_undetected")]
_RATIOS = {"ratio": "estimate", "ratio_low": "ci_low", "ratio_high": "ci_high"}
_BALANCE = ["treatment", "subgroup", "covariate", "arm", "difference_before", "difference_after"]
_OVERLAP = ["treatment", "subgroup", "arm", "rows", "effective_rows", "unlikely"]

ALL_TERMS = "(all)"

Edge = tuple[str, str]


@dataclass(frozen=True)
class Conclusion:
    """What is known of one effect, as facts and in plain words."""

    treatment: str
    outcome: str
    identified: bool
    undirected_edges: tuple[Edge, ...]
    """The undirected edges that keep the effect from being identified."""
    text: str


class Heterogeneity(msgspec.Struct, frozen=True):
    """Cochran's Q test that one effect is the same at all sites."""

    treatment: str
    outcome: str
    q: float
    df: int
    p_value: float
    i2: float


class Interaction(msgspec.Struct, frozen=True):
    """Wald's test that one effect is the same in all subgroups."""

    treatment: str
    outcome: str
    by: str
    chi2: float
    df: int
    p_value: float


class Coefficient(msgspec.Struct, frozen=True):
    """One row of a model's table of coefficients. For a ratio, the numbers are its logarithms."""

    term: str
    estimate: float | None
    std_error: float | None
    ci_low: float | None
    ci_high: float | None
    p_value: float | None
    in_words: str
    """The term with its level, as in "sex = M"."""
    treatment: str
    outcome: str
    subgroup: str | None


class ArmCount(msgspec.Struct, frozen=True):
    """The patients and events at one level of the treatment."""

    arm: str
    patients: int
    events: int | None
    """None if the outcome has no events, or if so few that they are hidden."""
    subgroup: str | None


class ProportionalHazards(msgspec.Struct, frozen=True):
    """The score test that the hazard ratios of one column, or of `ALL_TERMS`, stay the same over time."""

    term: str
    chi2: float
    df: int
    p_value: float
    outcome: str
    subgroup: str | None


def _frame(rows: Sequence[Any], columns: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(
        [msgspec.structs.astuple(row) if isinstance(row, msgspec.Struct) else row for row in rows], columns=columns
    )


class Details(msgspec.Struct, frozen=True, omit_defaults=True):
    """The model and the diagnostics that go with the estimates. `Effects` shows them as its own attributes."""

    model: str = "linear"
    errors: str = "classical"
    scale: str = "effect"
    about: list[str] = []
    """The question, the model and the knowledge, in words."""
    heterogeneity: list[Heterogeneity] = []
    interaction: list[Interaction] = []
    balance: list[tuple[str, str | None, str, str, float, float]] = []
    overlap: list[tuple[str, str | None, str, int, float, int]] = []
    edge_shares: list[tuple[str, str, float]] = []
    held_fixed: list[str] = []
    """The categories that were held fixed while the graph was learned."""
    is_unsettled: bool = False
    """Whether the undirected edges may point either way. Otherwise the graph is a CPDAG."""
    fit: FitCheck | None = None
    by: str | None = None
    coefficients: list[Coefficient] = []
    arms: list[ArmCount] = []
    proportional_hazards: list[ProportionalHazards] = []
    outcome_models: list[OutcomeModel] = []
    """Under AIPW, one for each subgroup and each outcome whose effect is identified."""
    covariates: dict[str, Column] = {}
    """The table's columns that `outcome_models` read."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Effects(Result):
    """Estimates of total causal effects, and the graph from which their adjustment sets came.

    In `effects`, the interval from `ci_low` to `ci_high` assumes that the graph is right. The interval from
    `overall_low` to `overall_high` also allows for undirected edges, and for chance in learning the graph.
    """

    kind = "effects"

    estimator: str
    confidence: float
    directed: list[Edge]
    undirected: list[Edge]
    effects: pd.DataFrame
    """A row for each value that the graph allows, at each level. Without a causal path, effect and error are 0."""
    conclusions: list[Conclusion]
    details: Details = field(default_factory=Details)

    @property
    def model(self) -> str:
        return self.details.model

    @property
    def errors(self) -> str:
        """Whether the standard errors are "robust", "classical", or "clustered" by patient."""
        return self.details.errors

    @property
    def fit(self) -> FitCheck:
        """Whether a learned graph fits the data: `passed`, and the `pairs` for which it does not."""
        return self.details.fit or FitCheck()

    @property
    def coefficients(self) -> pd.DataFrame:
        """Each term's estimate, std_error, ci_low, ci_high and p_value. A model of events also has the ratios.

        The covariates are listed if one treatment and one outcome were fitted in one model over all the sites. Columns
        for the treatment, the outcome and the subgroup are added if the rows differ in those.
        """
        frame = _frame(self.details.coefficients, Coefficient.__struct_fields__).drop(columns="in_words")
        frame = frame.astype(dict.fromkeys(frame.columns[1:6], float))
        if self.details.scale != "effect":
            for at, (ratio, name) in enumerate(_RATIOS.items(), start=6):
                frame.insert(at, ratio, frame[name].map(sections.as_ratio))
        return _without_constant(frame, "treatment", "outcome", "subgroup")

    @property
    def arms(self) -> pd.DataFrame:
        """The patients and the events in each arm, if one treatment with levels and one outcome were asked for."""
        frame = _frame(self.details.arms, ArmCount.__struct_fields__).astype({"events": "Int64"})
        return _without_constant(frame, "subgroup")

    @property
    def proportional_hazards(self) -> pd.DataFrame:
        """For a Cox model, the test that each column's hazard ratios stay the same over time, and that all do."""
        frame = _frame(self.details.proportional_hazards, ProportionalHazards.__struct_fields__)
        return _without_constant(frame, "outcome", "subgroup")

    @property
    def heterogeneity(self) -> pd.DataFrame:
        """Cochran's Q test that each effect is the same at all sites, with I² as a share from 0 to 1."""
        return _frame(self.details.heterogeneity, Heterogeneity.__struct_fields__)

    @property
    def interaction(self) -> pd.DataFrame:
        """Wald's test that the effect is the same in all subgroups."""
        return _frame(self.details.interaction, Interaction.__struct_fields__)

    @property
    def balance(self) -> pd.DataFrame:
        """Under AIPW, each covariate's difference from the reference arm within the sites, in standard deviations."""
        return _frame(self.details.balance, _BALANCE)

    @property
    def overlap(self) -> pd.DataFrame:
        """Under AIPW, each arm's effective size, and how many patients were very unlikely to be in that arm."""
        return _frame(self.details.overlap, _OVERLAP)

    @property
    def edge_shares(self) -> Mapping[Edge, float]:
        """For each learned edge, the share of the resamples whose graph joins its two ends."""
        return {(cause, effect): share for cause, effect, share in self.details.edge_shares}

    @property
    def title(self) -> str:
        return "Causal effects"

    @property
    def headings(self) -> list[str]:
        treatments, outcomes = (", ".join(self.effects[role].unique()) for role in ("treatment", "outcome"))
        scale = "difference" if self.details.scale == "effect" else self.details.scale
        heading = f"{treatments} on {outcomes}: {scale}"
        if self.model == AIPW:
            heading += " by AIPW"
        if self.details.by:
            heading += f", by {self.details.by}"
        heading += self._among
        covariates = ", ".join(dict.fromkeys(name for names in self.effects["adjustment_set"] for name in names))
        if not covariates:
            return [heading + ", unadjusted"]
        return [heading + ", adjusted", f"{heading}, adjusted for {covariates}"]

    @property
    def patients_by_arm(self) -> list[tuple[str, int]]:
        patients: Counter[str] = Counter()
        for row in self.details.arms:
            patients[row.arm] += row.patients
        return list(patients.items())

    @property
    def subtitle(self) -> str:
        subtitle = f"{super().subtitle}; {model_label(self.model)} model"
        if self.directed or self.undirected:
            subtitle += f", method {self.method}, {self.estimator} estimator"
        return subtitle

    @property
    def exported_graph(self) -> GraphSection:
        """A category that was held fixed is a cause of every other column. Without its edges, whoever reads the graph
        would not adjust for it."""
        graph, held_fixed = self.section(GraphSection), self.details.held_fixed
        others = [node for node in graph.nodes if node not in held_fixed]
        assumed = [sections.Edge(category, node) for category in held_fixed for node in others]
        return msgspec.structs.replace(graph, edges=[*graph.edges, *assumed])

    def to_frame(self) -> pd.DataFrame:
        return self.effects

    def individual_effects(self, table: Any, **reading: Any) -> pd.Series | pd.DataFrame:
        """Predict the treatment's effect for each row of a table, from the row's covariates. This needs model="aipw".

        Nothing is sent anywhere, so a site can apply a saved result to its own patients. A prediction is the average
        effect among people with these covariates. See docs/reference/effects.md.

        Args:
            table: A DataFrame or a file's path. It needs only the covariates, and the column of any subgroups.
            reading: How to read the table, such as `missing=[-9]` or `rename=`: see docs/how-to/prepare-tables.md.

        Returns:
            One effect for each row, or NaN if the row lacks a covariate. With more than two arms or with several
            outcomes, a DataFrame with a column such as "dose = high on bp" for each.
        """
        self._check_has_outcome_models()
        return individual_effects(self.details.outcome_models, self.details.covariates, table, reading)

    def _check_has_outcome_models(self) -> None:
        if self.model != AIPW:
            raise InputError(
                f"effects for single people come from AIPW, and this is the result of a {model_label(self.model)} "
                "model; run the analysis with " + option("model", AIPW)
            )
        modelled = {model.outcome for model in self.details.outcome_models}
        lacking = [conclusion.outcome for conclusion in self.conclusions if conclusion.outcome not in modelled]
        if not modelled and len(self.overlap) and all(conclusion.identified for conclusion in self.conclusions):
            raise InputError(
                "this result was made by an earlier version, which kept no models for the effects of single people; "
                "run the analysis again"
            )
        if not lacking:
            return
        problem = (
            f"there are no effects for single people on {quoted(lacking)}, since the graph has no causal path or "
            "leaves the effect open; state what to adjust for with " + option("adjustment_set")
        )
        if not modelled:
            raise InputError(problem)
        warn(problem)

    def __repr__(self) -> str:
        return f"<Effects by {self.method}: {len(self.conclusions)} pairs, {len(self.effects)} possible effects>"

    def _own_sections(self) -> tuple[Section, ...]:
        details, shares = self.details, self.edge_shares
        edges = [sections.Edge(*edge, share=shares.get(edge)) for edge in self.directed]
        edges += [
            sections.Edge(*edge, False, share=shares.get(edge), direction="open" if details.is_unsettled else None)
            for edge in self.undirected
        ]
        asked = {name for conclusion in self.conclusions for name in (conclusion.treatment, conclusion.outcome)}
        counted = "DAGs" if self.estimator == "global" else "parent sets"
        texts = [conclusion.text for conclusion in self.conclusions]
        tables = {
            "Patients in each arm": (
                self.arms,
                "The events are hidden if an arm has only a few, or only a few patients without one."
                if self.events is not None and self.arms["events"].isna().any()
                else "",
            ),
            "Coefficients": (
                self._coefficients_as_text(),
                "Only the treatment's coefficient is an effect. The covariates' may be confounded, or be partial.",
            ),
            "Proportional hazards": (
                self.proportional_hazards,
                "A small p-value says that the hazard ratio changes over time.",
            ),
            "Test of interaction": (
                self.interaction,
                "A small p-value says that the effect differs between the subgroups.",
            ),
            "Heterogeneity between sites": (
                self.heterogeneity,
                "Cochran's Q. I² is the share of the variation that is beyond chance.",
            ),
            "Balance": (
                self._with_subgroups_in_words(self.balance),
                "Differences from the reference arm, in standard deviations, before and after weighting.",
            ),
            "Overlap": (
                self._with_subgroups_in_words(self.overlap),
                "Unlikely: the patients whose chance of this arm was under a tenth of its share at their site.",
            ),
        }
        return (
            GraphSection(self.variables, edges, marked=sorted(asked), misfits=self.fit.pairs),
            self.fit,
            EstimatesSection(self._estimates(), self.confidence, counted, texts, details.scale, details.about),
            *(_table(title, frame, note) for title, (frame, note) in tables.items() if len(frame)),
        )

    def _with_subgroups_in_words(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.rename(columns={"subgroup": self.details.by or "subgroup"})

    def _coefficients_as_text(self) -> pd.DataFrame:
        """The frame is empty if there are no covariates, since it would only repeat the effects."""
        coefficients, scale = self.details.coefficients, self.details.scale
        if len(coefficients) <= len(self.effects):
            return pd.DataFrame()
        rows = [
            {
                "subgroup": row.subgroup,
                "term": row.in_words,
                "estimate" if scale == "effect" else scale: content.number(content.on_scale(scale, row.estimate)),
                f"{100 * self.confidence:g}% interval": content.interval(scale, row.ci_low, row.ci_high),
                "p": content.p_value_text(row.p_value),
            }
            for row in coefficients
        ]
        return pd.DataFrame(rows)

    def _estimates(self) -> list[Estimate]:
        def plain(name: str, value: Any) -> Any:
            if name in NUMBERS:
                return finite(value)
            is_missing = name != "adjustment_set" and pd.isna(value)
            return None if is_missing else value

        rows = self.effects[COLUMNS].to_dict("records")
        return [Estimate(**{name: plain(name, value) for name, value in row.items()}) for row in rows]

    def _stored(self, **common: Any) -> StoredEffects:
        graph = _StoredGraph(self.directed, self.undirected)
        return StoredEffects(
            self.estimator, self.confidence, graph, self._estimates(), self.conclusions, self.details, **common
        )


class _StoredGraph(msgspec.Struct):
    directed: list[Edge]
    undirected: list[Edge]


class StoredEffects(StoredResult, tag=Effects.kind):
    estimator: str
    confidence: float
    graph: _StoredGraph
    effects: list[Estimate]
    conclusions: list[Conclusion]
    details: Details = msgspec.field(default_factory=Details)

    def to_result(self) -> Effects:
        return Effects(
            **self.common_fields(),
            estimator=self.estimator,
            confidence=self.confidence,
            directed=self.graph.directed,
            undirected=self.graph.undirected,
            effects=effects_frame(self.effects),
            conclusions=self.conclusions,
            details=self.details,
        )


def effects_frame(rows: Sequence[Estimate]) -> pd.DataFrame:
    frame = pd.DataFrame(list(map(msgspec.structs.astuple, rows)), columns=COLUMNS, dtype=object)
    frame = frame.astype(dict.fromkeys(NUMBERS, float) | {"rows": "Int64", "is_undetected": bool})
    if sum(frame["multiplicity"]) >= 2**63:
        return frame  # counts of DAGs can overflow 64 bits, and then stay Python integers
    return frame.astype({"multiplicity": "int64"})


def _without_constant(frame: pd.DataFrame, *names: str) -> pd.DataFrame:
    return frame.drop(columns=[name for name in names if frame[name].nunique() < 2])


def _table(title: str, frame: pd.DataFrame, note: str) -> TableSection:
    frame = frame.dropna(axis=1, how="all").rename(columns={"q": "Q", "i2": "I²", "chi2": "χ²", "p_value": "p"})
    rows = [
        [float(f"{cell:.3g}") if isinstance(cell, float) else cell for cell in row]
        for row in frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    ]
    return TableSection([name.replace("_", " ") for name in frame], rows, note, title)
