"""The warnings, notes and caveats that a result of `fed_ishc` can carry."""

import math
from collections.abc import Sequence

from securefed.analysis.profile import Profile
from securefed.array_types import Flags
from securefed.errors import quoted
from securefed.methods.noisy.wording import LESS_NOISE
from securefed.option_text import Advice, option
from securefed.results.remarks import TIERS, Remark, arrows, caveat, counted, note, warning
from securefed.results.sections import FitCheck
from securefed.tables.schema import Schema

Edges = Sequence[tuple[str, str]]

_NOTABLE_TRIM = 0.1
_NEARLY_COMPLETE = 0.7
_FEWEST_VARIABLES_FOR_DENSITY = 6
_STAGE_IN_WORDS = {
    "tensor": "cumulants",
    "entropy": "entropies",
    "resistant": "a search that resists outliers",
    "curved": "curved effects",
}

DO_NOT_TRUST = Advice("Do not trust the edges at these variables")
SITES_NOT_COMPARED = note("With so many edges, it was not tested whether the sites agree on them.")
PRIVATE_LIMITS = note(
    "Under privacy the model's fit is not checked, and directions rest on skewness alone. Standard errors include the "
    "noise."
)
LINKED_LIMITS = note(
    "The later stages, for outliers and curved effects, need more than moments too. So nothing has tested the model or "
    "the directions."
)
CLASSICAL_WITHOUT_FOURTH = note("Errors are classical, since robust errors need all the fourth moments.")


def about_rows(profile: Profile) -> list[Remark]:
    """Say what blurring and trimming have done to the rows."""
    remarks = []
    if profile.study.is_blurred:
        remarks.append(
            note(
                f"Blurring moves each weight from the pooled one by about {math.sqrt(profile.scales.blur.typical):.1g} "
                "standard errors, which its own standard error includes. So a faint edge may appear or disappear."
            )
        )
    if not profile.trimmed:
        return remarks
    share = profile.trimmed / (profile.rows + profile.trimmed)
    remarks.append(note(f"The sites set {counted(profile.trimmed, 'outlying row')} aside ({share:.1%})."))
    if share > _NOTABLE_TRIM:
        remarks.append(
            warning(
                f"trimming set {share:.0%} of the rows aside, which is more than a few outliers; the result describes "
                "only the other rows. If the columns have long tails, take logarithms"
            )
        )
    return remarks + about_outliers_in_totals(profile)


def about_outliers_in_totals(profile: Profile) -> list[Remark]:
    if not profile.trimmed:
        return []
    return [caveat("Totals with and without the outliers together show something of the outliers.")]


def stepped_down(to: str, reasons: Sequence[str]) -> Remark:
    text = Advice(f"Stepped down to {to}, because ") + reasons[0]
    for reason in reasons[1:]:
        text += " and " + reason
    return note(text + ".")


def extreme_row(columns: str, released: str) -> Remark:
    return warning(
        f"one person is so far from the rest in {columns} that only {released} could be released, and that row weighs "
        "heavily on the result too; check the value, or take logarithms"
    )


def near_gaussian(names: Sequence[str]) -> Remark:
    return warning(
        f"the noise of {quoted(names)} is too close to Gaussian for the directions between them to be trusted; add "
        "rows or background knowledge, or use " + Advice("fed_ece", "`securefed effect`") + ", which leaves them open"
    )


def symmetric_noise(names: Sequence[str]) -> Remark:
    return warning(
        f"the noise of {quoted(names)} looks symmetric, so the directions between them rest on pairwise fourth "
        "cumulants, which are unreliable in dense graphs; use fewer columns or more rows"
    )


def without_skewness(names: Sequence[str]) -> Remark:
    return warning(
        f"the noise of {quoted(names)} is too close to Gaussian, or to symmetric, for third cumulants to give "
        "trustworthy directions and weights; try " + option("method", "tensor")
    )


def forbidden_edges_are_needed(edges: Edges) -> Remark:
    return warning(
        f"the data clearly show {quoted(arrows(edges), 8)}, which the background knowledge forbids; other edges and "
        "their weights then stand in for it, so check that knowledge"
    )


def about_stages(stages: Sequence[tuple[str, str]], answered: str) -> Remark:
    """Say which stage of "auto" answered, and why. Each stage is a method with what became of it."""
    methods = [method for method, _ in stages]
    text = Advice(f"The graph is from stage {methods.index(answered) + 1}.")
    for number, (method, outcome) in enumerate(stages, start=1):
        text += f" Stage {number} ({_STAGE_IN_WORDS[method]}) " + outcome + "."
    return note(text)


def about_directions(weak: Edges, contradicted: Edges) -> list[Remark]:
    remarks = []
    if weak:
        remarks.append(
            warning(
                f"the data hardly tell the direction of {quoted(arrows(weak), 8)}: the noise is near Gaussian, or the "
                "relation is faint or nearly exact; add rows, or " + TIERS
            )
        )
    if contradicted:
        remarks.append(
            warning(
                f"the search found {quoted(arrows(contradicted), 8)}, but the check favours the reverse; trust "
                "neither direction, or give " + TIERS
            )
        )
    return remarks


def about_lone_edges(edges: Edges) -> list[Remark]:
    if not edges:
        return []
    return [
        warning(
            f"the data hardly tell the direction of {quoted(arrows(edges), 8)}: two columns without any other edge can "
            "pass the fit check in the wrong direction, or with a hidden common cause; add columns, or " + TIERS
        )
    ]


def weak_in_noise(edges: Edges) -> Remark:
    return warning(
        f"the noisy data hardly tell the direction of {quoted(arrows(edges), 8)}; give background knowledge, "
        + LESS_NOISE
    )


def about_discrete(schema: Schema, discrete: Sequence[str], undirectable: Sequence[str]) -> list[Remark]:
    """Say that the model does not cover discrete columns. The `undirectable` ones among them have open edges."""
    remarks = []
    categories = [name for name in undirectable if schema.of(name).kind == "category"]
    numbers = [name for name in undirectable if name not in categories]
    if numbers:
        remarks.append(
            warning(
                "a column that is binary, has few values, or has one value in many rows is outside the model: the "
                f"data cannot direct the edges at {quoted(numbers)}, and a wrong place for it in the order can "
                "mislead the rest. If it comes first, name it in "
                + option("given")
                + "; if it is an outcome, put all other columns before it with "
                + TIERS
            )
        )
    if categories:
        remarks.append(
            warning(
                f"a category is outside the model: the data cannot direct the edges at {quoted(categories)}, and it "
                "was held fixed as if it came first. If so, name it in " + option("given") + "; if not, leave it out"
            )
        )
    others = [name for name in discrete if name not in undirectable]
    if others:
        remarks.append(
            note(f"Discrete columns are outside the model, so no direction at {quoted(others)} is from the data.")
        )
    return remarks


def about_density(edges: Flags, fit: FitCheck) -> list[Remark]:
    """Say if nearly every pair is joined. `edges` is among the variables that are not held fixed."""
    count, pairs = int(edges.sum()), math.comb(len(edges), 2)
    if len(edges) < _FEWEST_VARIABLES_FOR_DENSITY or count < _NEARLY_COMPLETE * pairs:
        return []
    text = f"graph is nearly complete, with {count} of {pairs} possible edges, and so tells little"
    if fit.passed is False:
        return [warning(f"the {text}; a model that does not fit adds edges")]
    return [note(f"The {text}.")]
