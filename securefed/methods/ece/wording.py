"""The warnings, notes and caveats that a result of `fed_ece` can carry."""

import math
from collections.abc import Sequence

import numpy as np

from securefed.analysis.profile import Profile
from securefed.errors import InputError, quoted
from securefed.methods.ece.given_graph import GivenGraph
from securefed.methods.ece.planning import Plan
from securefed.methods.ece.result import Effects, Heterogeneity
from securefed.methods.ece.settings import Settings
from securefed.methods.graphs import pdag
from securefed.methods.ishc.result import Discovery
from securefed.methods.noisy.wording import LESS_NOISE
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.option_text import Advice, option
from securefed.results.remarks import TIERS, Remark, arrows, caveat, counted, note, warning
from securefed.tables.coverage import Coverage

_SITES_DIFFER = 0.001
"""The p-value of Cochran's Q, over all the pairs together, below which the result warns."""
_POOR_OVERLAP = 0.01
_IMBALANCE = 0.1

ADVICE_ON_MISFIT = (
    "The graph may be wrong there, and the estimates with it; if you know what to adjust for, give "
    + option("adjustment_set")
)
VOTING_CAVEATS = (
    caveat("A unanimous vote shows each site's vote."),
    caveat("Together with a covariance of the same rows, the mean of the sites' slopes can show a small site's slope."),
)
POOLED_DOES_NOT_APPLY = warning(
    option("center", "pooled") + " does not apply to voting, where each site tests and fits alone"
)
POOLED_CAVEAT = caveat(
    "This covariance is about the overall means. Together with a covariance about the sites' own means, it shows how "
    "far apart the sites' means are."
)
PRIVATE_ERRORS = note(
    "Standard errors and intervals include the noise. They assume that the outcome varies equally at every value of "
    "the treatment, but are widened for unequal risks if both are binary. Whether the sites agree is not tested."
)


def about_given_graph(given: GivenGraph, plan: Plan, settings: Settings) -> list[Remark]:
    """Repeat the doubts about a graph that an earlier analysis found. Passing it on makes it no more certain."""
    remarks, result = [], given.result
    if isinstance(result, Discovery | Effects) and result.fit.pairs:
        remarks.append(warning(f"the given graph failed its fit check at {quoted(result.fit.pairs, 8)}"))
    if isinstance(result, Discovery) and result.trimmed:
        remarks.append(
            warning(
                f"the given graph was found without {counted(result.trimmed, 'outlying row')}, but effects use "
                "every row, so the outliers weigh on the estimates; correct them in the tables"
            )
        )
    if isinstance(result, Discovery) and not result.curves.empty:
        curved = arrows(dict.fromkeys(zip(result.curves["from"], result.curves["to"], strict=True)))
        remarks.append(
            warning(
                f"the given graph has curved effects at {quoted(curved, 8)}, which a straight line describes and "
                "adjusts for only in part; name such a column as spline(x) in " + option("adjustment_set")
            )
        )
    if plan.is_unsettled:
        remarks += _about_unsettled(plan, settings)
    unchecked = [(cause, effect) for cause, effect, direction in given.edges if direction == "unchecked"]
    if unchecked:
        remarks.append(
            warning(
                f"the direction of {quoted(arrows(unchecked), 8)} in the given graph had no fit check, but it is taken "
                "as right here; if possible, find the graph again with the check"
            )
        )
    return remarks


def _about_unsettled(plan: Plan, settings: Settings) -> list[Remark]:
    edges = [f"{plan.nodes[a]} – {plan.nodes[b]}" for a, b in pdag.pairs(np.triu(pdag.undirected(plan.graph)))]
    remarks = [
        warning(
            f"the given graph did not settle the direction of {quoted(edges, 8)}, so both directions are allowed; if "
            "you know which came first, say so with " + TIERS
        )
    ]
    if settings.estimator != "optimal":
        remarks.append(note(f"The estimator is optimal, since {settings.estimator} needs a DAG or a CPDAG."))
    return remarks


def about_stated_nodes(in_no_table: Sequence[str], not_in_graph: Sequence[str]) -> list[Remark]:
    remarks = []
    if in_no_table:
        remarks.append(warning(f"the graph's {quoted(in_no_table)} is in no table, and so counts as unobserved"))
    if not_in_graph:
        remarks.append(warning(f"{quoted(not_in_graph)} is not in the graph, and so counts as having no edge"))
    return remarks


def about_learned_graph(
    *, overruled: Sequence[str], reversed_pairs: Sequence[tuple[str, str]], assumed_first: Sequence[str]
) -> list[Remark]:
    remarks = []
    if overruled:
        remarks.append(
            warning(
                f"the tests gave no valid CPDAG at {quoted(overruled)}; the better supported colliders were kept and "
                "the other edges directed without a cycle, so treat the edges at these variables with care"
            )
        )
    for treatment, outcome in reversed_pairs:
        remarks.append(
            warning(
                f"the learned graph makes the outcome {outcome!r} a cause of the treatment {treatment!r}; if you know "
                "which came first, say so with " + TIERS
            )
        )
    if assumed_first:
        remarks.append(
            warning(
                f"the category {quoted(assumed_first)} was adjusted for as if it came before the treatment; say "
                "whether it does with " + TIERS
            )
        )
    return remarks


def treatment_assumed_first(treatment: str, outcome: str) -> Remark:
    return note(
        f"The treatment {treatment!r} was assumed to come before the outcome {outcome!r}. If the outcome came first, "
        "say so with " + TIERS + ". To let the data decide, name both columns as treatments and as outcomes."
    )


def learned_effects_of_outcome(outcome: str, columns: Sequence[str]) -> Remark:
    return warning(
        f"the learned graph makes {quoted(columns)} an effect of the outcome {outcome!r}, and so does not adjust for "
        "it; if it was there before the treatment, say so with " + TIERS
    )


def about_plan(profile: Profile, settings: Settings, plan: Plan, is_resampled: bool, is_new: bool) -> list[Remark]:
    """Say where the adjustment sets, or the rows that they use, limit what the estimates mean."""
    remarks = []
    if plan.basis == "learned" and not is_resampled:
        text = Advice("The graph was not resampled, so the overall intervals are conditional on it")
        if is_new and not settings.is_vote and not settings.by:
            text += "; to add its uncertainty, ask for " + option("resamples", 80)
        remarks.append(note(text + "."))

    causes = _treatments_that_affect(plan, settings.by)
    if causes:
        remarks.append(
            warning(
                f"in the graph, {quoted(causes)} affects {settings.by!r}, so the estimates in its subgroups are no "
                "total effects; split by something that came before the treatment"
            )
        )

    dropped = profile.dropped
    use_different_columns = len({frozenset(pair.columns) for pair in plan.pairs}) > 1
    if dropped and use_different_columns and plan.basis != "learned":
        remarks.append(
            warning(
                f"all these effects are from the rows that are complete in {quoted(profile.variables)}, which dropped "
                f"{dropped:,}; ask for each effect by itself to keep the rows whose missing values do not concern it"
            )
        )

    lacking = _covariates_that_some_sites_lack(profile.coverage, plan)
    if lacking and plan.basis == "learned" and not settings.pairwise:
        remarks.append(
            warning(
                f"some sites lack the covariate {quoted(lacking)}, and still add to the covariances of their other "
                "columns; to leave those sites out, ask again with this result as " + option("graph")
            )
        )
    return remarks


def pairwise_covariance(lacking: str) -> Remark:
    return note(
        f"Some sites lack {lacking}, so each pair of columns comes from the sites that hold both. That is valid only "
        "if the sites' patients are alike."
    )


def without_residuals(reason: str, was_asked_for: bool) -> Remark:
    text = Advice("Errors are classical, and heterogeneity was not tested, since ") + reason + "."
    return warning(text) if was_asked_for else note(text)


def classical_for_extreme_row(columns: str) -> Remark:
    return warning(
        f"errors are classical: one person is so far from the rest in {columns} that the sums for robust errors would "
        "show their residual; check the value, or take logarithms"
    )


def classical_for_linked(reason: str) -> Remark:
    return warning(
        Advice("errors are classical, since ")
        + reason
        + ". Intervals may be too narrow if the outcome's spread depends on the treatment; use fewer columns"
    )


def covariates_without_errors(names: Sequence[str]) -> Remark:
    return note(
        f"The coefficients of {quoted(names)} have no errors, since robust ones could single out a patient with an "
        "extreme value."
    )


def blurred_linked_effects(added_variance: float, has_counts: bool) -> Remark:
    text = (
        f"Blurring moves each coefficient from the pooled one by about {math.sqrt(added_variance):.1g} standard "
        "errors, or more if events are few. Its interval includes that."
    )
    if has_counts:
        text += " The counts of events, and the sizes of the arms, are blurred too."
    return note(text)


def voters_abstained(models: Sequence[Model], least: int) -> Remark:
    pairs = dict.fromkeys((model.treatment, model.outcome) for model in models)
    return warning(
        f"some sites could not fit {quoted(arrows(pairs))} and abstained; where fewer than "
        + option("min_contributors", least)
        + " could, the effect is withheld as NaN. "
        + option("method", "score")
        + " needs no site to fit alone"
    )


def coordinator_withheld(least: int) -> Remark:
    return caveat(f"The coordinator saw, and withheld, sums of fewer than {least} sites' estimates.")


def about_one_sum(models: Sequence[Model], fits: Sequence[Fit], sites: int) -> list[Remark]:
    remarks = [
        caveat("Together with other fits of the same rows, the weighted mean narrows down each site's estimate.")
    ]
    for model, fit in zip(models, fits, strict=True):
        abstained = sites - (fit.sites or 0)
        if abstained > 0:
            remarks.append(
                warning(f"{abstained} of the sites could not fit the model of {model.outcome!r} alone, and abstained")
            )
    return remarks


def about_weighting(models: Sequence[Model], fits: Sequence[Fit], sites: int) -> list[Remark]:
    """Say where AIPW lost sites, lacked overlap, or left the arms unbalanced."""
    remarks = []
    for model, fit in zip(models, fits, strict=True):
        treatment, left_out = model.treatment, sites - (fit.sites or 0)
        if left_out > 0:
            remarks.append(warning(f"{left_out} of the sites lacked a level of {treatment!r}, and were left out"))
            remarks.append(
                note(
                    "Effects for single people may all be off by one amount, if the patients of a site that was left "
                    "out differ from the others."
                )
            )
        if fit.share_clipped > _POOR_OVERLAP:
            remarks.append(
                warning(
                    f"poor overlap: {quoted(model.covariates)} almost determine {treatment!r} for "
                    f"{fit.share_clipped:.0%} of the patients, so their part of the effect rests on the outcome's "
                    "model alone"
                )
            )
        # A difference counts only if it is beyond what chance gives in arms of these effective sizes.
        sizes = [arm.effective_rows * (fit.patients or fit.rows) / fit.rows for arm in fit.overlap]
        limit = max(_IMBALANCE, 2 * math.sqrt(1 / min(sizes) + 1 / max(sizes)))
        uneven = dict.fromkeys(row.covariate for row in fit.balance if abs(row.difference_after) > limit)
        if uneven:
            remarks.append(warning(f"after weighting, the arms of {treatment!r} still differ in {quoted(uneven)}"))
    return remarks


def aipw_models(models: Sequence[Model], with_splines: Sequence[str] = ()) -> Remark:
    kinds = " or ".join(dict.fromkeys(model.kind.label for model in models))
    text = f"AIPW fitted a {kinds} model of the outcome in each arm, and a logistic model of the treatment."
    if with_splines:
        text += f" Both have natural splines of {', '.join(with_splines)}."
    return note(text)


def too_few_rows_for_splines(names: Sequence[str]) -> Remark:
    return note(f"AIPW takes {', '.join(names)} as linear, since the smallest arm has too few patients for splines.")


def splines_failed(error: InputError) -> Remark:
    return warning(
        "AIPW takes its covariates as linear, so curved confounding may remain. With splines it met this: "
        + error.advice
    )


def logistic_outcome_failed(error: InputError) -> Remark:
    return note("AIPW's model of the outcome is linear, since a logistic one met this: " + error.advice + ".")


def covariates_read_treatment(treatment: str, covariates: Sequence[str]) -> Remark:
    return warning(
        f"{quoted(covariates)} also reads the treatment, so the estimate for {treatment!r} is only one coefficient, "
        "and not the whole effect; read it with the other coefficients, or compare subgroups with " + option("by")
    )


def hazards_not_proportional(treatment: str, p_value: float) -> Remark:
    return warning(
        f"the hazard ratio of {treatment!r} seems to change over time (p = {p_value:.1g}), so the estimate is an "
        "average over the follow-up; look at the survival curves"
    )


def blurred_coefficients(added_variance: float) -> Remark:
    return note(
        f"The covariates' coefficients are not corrected for blurring. Each may be about "
        f"{math.sqrt(added_variance):.1g} standard errors from its pooled value, which its interval includes."
    )


def about_blurring(fits: Sequence[Fit], added_variance: float) -> list[Remark]:
    """Say how far blurring may have moved the effects. `added_variance` is a share of the sampling variance."""
    distance = f"about {math.sqrt(added_variance):.1g} standard errors"
    if any(fit.remaining_blur is None for fit in fits):
        text = (
            f"Blurring moves an effect from the pooled one by {distance}, which its interval includes. The effects "
            "were not corrected, since the correction is only for a few effects at a time, from sums over sites that "
            "hold all their columns."
        )
    elif any(fit.remaining_blur for fit in fits):
        text = (
            f"An effect may be {distance} from the pooled one, which its interval includes. An exact correction was "
            "released before for nearly the same patients, and a second one could show who differs."
        )
    else:
        text = f"Totals are blurred, but after its correction an effect is only {distance} from the pooled one."
    remarks = [note(text)]
    if any(fit.has_blurred_counts for fit in fits):
        remarks.append(
            note(
                "Counts of events, and the sizes of arms and subgroups, may be off by about 2 people, since exact ones "
                "were released before for nearly the same patients."
            )
        )
    return remarks


def about_heterogeneity(tests: Sequence[Heterogeneity], pairs: int) -> list[Remark]:
    return [
        warning(
            f"the sites disagree on the effect of {test.treatment!r} on {test.outcome!r} (Q = {test.q:.3g} on "
            f"{test.df} degrees of freedom, I² = {test.i2:.0%}); check that every site codes both columns in the same "
            "way and in the same units"
        )
        for test in tests
        if test.p_value < _SITES_DIFFER / pairs
    ]


def subgroups_share_patients(by: str) -> Remark:
    return note(
        f"Some patients have rows in several subgroups of {by!r}, so the subgroups' estimates are correlated. Whether "
        "the effects differ was not tested."
    )


def lost_in_noise(effects: Sequence[str]) -> Remark:
    return warning(
        f"the effect {quoted(dict.fromkeys(effects), 8)} is left out, since the noise is about as large as the "
        "variation of the treatment or of what is adjusted for; " + LESS_NOISE
    )


def _treatments_that_affect(plan: Plan, column: str | None) -> list[str]:
    if column not in plan.nodes:
        return []
    directed, target = pdag.directed(plan.graph), plan.nodes.index(column)
    treatments = dict.fromkeys(pair.treatment for pair in plan.pairs)
    return [name for name in treatments if pdag.reachable(directed, plan.nodes.index(name))[target]]


def _covariates_that_some_sites_lack(coverage: Coverage, plan: Plan) -> list[str]:
    sites = coverage.sites_taking_part
    holders = dict(zip(coverage.variables, coverage.held.sum(axis=0), strict=True))
    covariates = {name for pair in plan.pairs for names in pair.multiplicities for name in names or ()}
    return sorted(name for name in covariates if holders.get(name, sites) < sites)
