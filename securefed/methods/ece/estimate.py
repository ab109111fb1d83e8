"""`fed_ece`: take or learn a graph, work out what to adjust for, and fit a model with each adjustment set."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from securefed.analysis.analysis import Analysis
from securefed.analysis.linked.session import LinkedSession
from securefed.analysis.opening import is_linked, is_private, open_analysis
from securefed.analysis.private_session import PrivateSession
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend
from securefed.methods.ece import covariate_roles, linked, private, wording
from securefed.methods.ece.conclusions import Sentences
from securefed.methods.ece.fitting.fitter import Fitter
from securefed.methods.ece.fitting.linear import CovarianceFitter, VotingFitter
from securefed.methods.ece.fitting.models import ModelFitter
from securefed.methods.ece.learning import graph_fit
from securefed.methods.ece.learning.learner import Learned, Learner
from securefed.methods.ece.planning import Plan
from securefed.methods.ece.query import Names, Query
from securefed.methods.ece.result import Details, Effects, effects_frame
from securefed.methods.ece.settings import Settings
from securefed.methods.ece.statistics import EdgeVotes, Scatter, SetVotes, SiteEstimates
from securefed.methods.ece.tabulating import Tabulator
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Knowledge
from securefed.methods.linear.statistic import check_columns
from securefed.methods.noisy.statistic import PrivateMoments
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.methods.regression.statistics import Residuals, SiteFits, Steps
from securefed.methods.regression.weighting import WeightedOutcomes
from securefed.option_text import as_keywords
from securefed.privacy.guarantee import Privacy
from securefed.results.sections import FitCheck

_ON_SUMS = (Scatter, Residuals, Steps, SiteFits, WeightedOutcomes, FitSums)
STATISTICS_OF: dict[str, tuple[type[Statistic], ...]] = {
    "score": _ON_SUMS,
    "pc": _ON_SUMS,
    "vote": (EdgeVotes, SetVotes, SiteEstimates, SiteFits),
}
"""The statistics that a study must allow for each method."""


def fed_ece(
    sites: Any,
    treatment: Names,
    outcome: Names,
    backend: str | Backend | None = None,
    method: str = "score",
    estimator: str = "optimal",
    graph: Any = None,
    center: str = "site",
    alpha: float = 0.01,
    *,
    adjustment_set: Names | None = None,
    knowledge: Knowledge | None = None,
    confidence: float = 0.95,
    beta: float = 0.3,
    site_weights: str = "equal",
    max_depth: int | None = None,
    restarts: int = 8,
    model: str = "linear",
    errors: str | None = None,
    time: str | None = None,
    start: str | None = None,
    event: str | float | None = None,
    by: str | None = None,
    where: str | None = None,
    splines: bool = True,
    one_sum: bool = False,
    pairwise: bool = False,
    unobserved: Names = (),
    resamples: int | None = None,
    check_fit: bool = True,
    privacy: Privacy | None = None,
    link: str | None = None,
    **options: Any,
) -> Effects:
    """Estimate total causal effects from sums over the sites, as the same model would on the stacked rows.

    What to adjust for comes from `adjustment_set` or `graph`. If you give neither, a graph is learned from the data.
    A single binary or categorical treatment is then taken to come before a single outcome, unless `knowledge` differs.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        treatment, outcome: A column's name, or a list of names. Each treatment's effect on each outcome is estimated.
        backend: "shamir" by default. With a connection, the study decides.
        method: How a graph is learned. "score" searches for the best BIC, and "pc" runs the PC algorithm, both on one
            summed covariance. Under "vote", the paper's method, each site runs the tests, and the votes are summed.
        estimator: How adjustment sets are chosen. "optimal" takes the set with the least variance. "local" takes the
            treatment's parents. "global" takes them too, and counts how many DAGs give each value.
        graph: A known DAG or CPDAG: a DiGraph with undirected edges in both directions, a result, an edge list, or
            the path of a saved graph. An edge whose `direction` is "open", "weak" or "misfit" may point either way.
        center: "site" gives each site its own intercept. "pooled" has one intercept, as if there were one table.
        alpha: The significance level of the independence tests of "pc" and "vote".
        adjustment_set: Adjust for exactly these columns, and use no graph. With it, a term such as "log(crp)",
            "age^2", "spline(bmi)", "cut(age, 50, 65)" or "sex:age" can stand for any column. See
            docs/reference/terms-and-filters.md.
        knowledge: Tiers, and forbidden and required edges.
        confidence: The level of the confidence intervals.
        beta: For "vote", how many sites must vote to keep an edge: a share of those voting, or an integer count.
        site_weights: For "vote", how the sites' estimates are averaged: "equal" as published, or by "rows".
        max_depth: For "pc" and "vote", the size of the largest conditioning set.
        restarts: For "score", how many times the search starts again from a random order.
        model: A family of regression, such as "linear", "logistic", "poisson" or "cox"; or "aipw" for a doubly robust
            average effect.
        errors: "robust" or "classical" standard errors. They are robust by default for "linear", "poisson" and "aipw".
        time: For "cox", the column of times to the event or to censoring. For "poisson", the column of times at risk.
        start: With `time`, the column of times after which each row is at risk: for late entry, or for a patient with
            several rows that each have a start and a stop.
        event: The outcome's level or value that is the event, such as "deceased". All others count as no event. A
            model of times needs it, unless the outcome is plainly a flag for the event or has declared levels.
        by: Fit each subgroup of this column separately, and test whether the subgroups' effects differ.
        where: A filter that selects the rows, such as "age >= 18 and ward != 'ICU'".
        splines: False keeps AIPW from using splines of the continuous covariates.
        one_sum: Let each site fit the model alone, and average the fits. That takes one sum in place of several.
        pairwise: If a site lacks a covariate, use the pairs of columns that it holds. By default the site is left out.
        unobserved: Nodes of `graph` that were not measured. A node that is in no table counts as unobserved anyway.
        resamples: How many times a learned graph is learned again from resampled data, for the overall intervals.
            By default 80, or none if the graph is large.
        check_fit: False saves the sum that checks a learned graph against the data.
        privacy: What the analysis may spend under differential privacy, which covers only the linear model.
            See docs/how-to/differential-privacy.md.
        link: If the sites hold other columns of the same patients: the identifier by which their rows are matched.
            Only the linear model can be linked. See docs/reference/linked-tables.md.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    settings = Settings(
        method=method,
        estimator=estimator,
        center=center,
        alpha=alpha,
        confidence=confidence,
        beta=beta,
        site_weights=site_weights,
        max_depth=max_depth,
        restarts=restarts,
        model=model,
        errors=errors,
        time=time,
        start=start,
        event=event,
        by=by,
        one_sum=one_sum,
        pairwise=pairwise,
        resamples=resamples,
        check_fit=check_fit,
        splines=splines,
    )
    stated: dict[str, Any] = {"adjustment_set": adjustment_set, "knowledge": knowledge, "unobserved": unobserved}
    query = Query(treatment, outcome, settings, graph=graph, **stated)
    statistics = STATISTICS_OF[method]
    if link is not None:
        options["link"] = link
    if is_linked(sites, options):
        linked.check_settings(settings)
    elif is_private(sites, privacy):
        private.check_settings(settings)
        statistics = (PrivateMoments,)

    if where is not None:
        options["where"] = where
    selection = query.column_selection(options.get("categorical", ()))
    with open_analysis(sites, statistics, backend, options, selection, privacy, allows_link=True) as analysis:
        keywords = as_keywords(_without_defaults(asdict(settings) | stated | {"privacy": privacy}) | options)
        if graph is not None:
            keywords += ", graph=…"
        analysis.command = f"securefed.fed_ece(sites, {treatment!r:.500}, {outcome!r:.500}{keywords})"
        return _estimate(analysis, query, settings)


def _without_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(fed_ece).parameters
    return {name: value for name, value in arguments.items() if repr(value) != repr(parameters[name].default)}


def _estimate(analysis: Analysis, query: Query, settings: Settings) -> Effects:
    """Run the steps, which are the same under differential privacy and for linked tables. Only the fitter differs."""
    session, names = analysis.session, analysis.variables
    check_columns(names)
    roles = {"time": settings.time, "start": settings.start, "by": settings.by}
    time, start, by = (analysis.variable(name, role) if name else None for role, name in roles.items())
    settings = replace(settings, time=time, start=start, by=by)
    pairs = query.pairs(analysis)
    # Whatever needs no data is worked out before the first sum, so that a mistake in it releases nothing.
    stated_plan = query.stated_plan(analysis)
    fitter = _choose_fitter(session, settings, [(names[a], names[b]) for a, b in pairs], stated_plan)

    if stated_plan is None:
        learner = Learner(session.coverage, settings, pairs, query.knowledge)
        analysis.add(fitter.screen())
        analysis.add(learner.assume_order(session.profile))
        if learner.needs_tiers:
            learned = learner.from_tiers()
        else:
            learned = learner.learn(session.profile, fitter.graph_evidence(learner))
    else:
        analysis.add(covariate_roles.check(stated_plan, settings, session.coverage))
        analysis.add(stated_plan.remarks)
        if query.graph is not None:
            analysis.add(wording.about_given_graph(query.graph, stated_plan, settings))
        analysis.add(fitter.screen())
        learned = Learned(stated_plan, is_new=False)
    analysis.add(learned.remarks)
    return _fit_and_assemble(analysis, query, settings, fitter, learned)


def _choose_fitter(
    session: Session, settings: Settings, pairs: Sequence[tuple[str, str]], stated: Plan | None
) -> Fitter:
    if isinstance(session, PrivateSession):
        return private.PrivateFitter(session, settings, pairs, stated)
    is_learned = stated is None
    if isinstance(session, LinkedSession):
        return linked.LinkedFitter(session, settings, pairs, is_learned)
    reads_plain_numbers = settings.event is None and not session.coverage.categories
    needs_only_slopes = settings.is_linear and reads_plain_numbers and not (settings.by or settings.one_sum)
    if needs_only_slopes and not settings.is_vote:
        return CovarianceFitter(session, settings, pairs, is_learned)
    if needs_only_slopes and settings.errors != "robust":
        return VotingFitter(session, settings, pairs, is_learned)
    return ModelFitter(session, settings, pairs, is_learned)


def _fit_and_assemble(
    analysis: Analysis, query: Query, settings: Settings, fitter: Fitter, learned: Learned
) -> Effects:
    session, plan = analysis.session, learned.plan
    sentences = Sentences(session.coverage, settings, plan.basis, fitter.events, analysis.terms)
    tabulator = Tabulator(session.profile, settings, learned, fitter, sentences)
    fitted = fitter.fit(tabulator.models)
    fits = dict(zip(tabulator.models, fitted.fits, strict=True))
    tables = tabulator.tabulate(fits)
    analysis.add([*fitted.remarks, *tables.remarks])
    analysis.add(wording.about_heterogeneity(tables.heterogeneity, len(plan.pairs)))
    analysis.add(wording.about_plan(session.profile, settings, plan, bool(learned.intervals), learned.is_new))

    fit_check = FitCheck(reason="no graph was learned in this analysis")
    if learned.is_new and plan.basis == "learned":
        fit_check, remarks = graph_fit.check(session, learned.nodes, plan.graph, settings.check_fit)
        analysis.add(remarks)

    largest = _fits_with_most_rows(fits)
    site_counts = [fit.sites for fit in largest if fit.sites]
    if site_counts and (fitter.averages_sites or settings.is_aipw):
        # Under these methods a site may abstain, and its patients then count as left out.
        rows = min(sum(fit.rows for fit in largest), analysis.rows)
        patients = min(sum(fit.patients or fit.rows for fit in largest), session.profile.patients)
        fields = analysis.result_fields(rows, patients, sites=max(site_counts))
    else:
        fields = analysis.result_fields()
    events = [fit.events for fit in largest if fit.events is not None]
    if events and fitter.has_events:
        fields["events"] = round(sum(events))
    fields["variables"] = _shown_variables(plan, analysis.variables)

    errors = "clustered" if session.profile.has_repeats and fitted.errors == "robust" else fitted.errors
    nodes = plan.nodes
    return Effects(
        method=settings.method,
        estimator="optimal" if plan.is_unsettled else settings.estimator,
        confidence=settings.confidence,
        directed=[(nodes[a], nodes[b]) for a, b in pdag.pairs(pdag.directed(plan.graph))],
        undirected=[(nodes[a], nodes[b]) for a, b in pdag.pairs(np.triu(pdag.undirected(plan.graph)))],
        effects=effects_frame(tables.estimates),
        conclusions=tables.conclusions,
        details=Details(
            model=settings.model,
            errors=errors,
            scale=settings.scale,
            about=sentences.about(plan.pairs, errors, fitter.averages_sites, query.knowledge),
            heterogeneity=tables.heterogeneity,
            interaction=tables.interaction,
            balance=tables.balance,
            overlap=tables.overlap,
            edge_shares=[(*edge, float(share)) for edge, share in learned.edge_shares.items()],
            held_fixed=list(plan.held_fixed),
            is_unsettled=plan.is_unsettled,
            fit=fit_check,
            by=settings.by,
            coefficients=tables.coefficients,
            arms=tables.arms,
            proportional_hazards=tables.proportional_hazards,
            outcome_models=tables.outcome_models,
            covariates=tables.covariates,
        ),
        **fields,
    )


def _fits_with_most_rows(fits: Mapping[Model, Fit]) -> list[Fit]:
    """Return the fits, one for each subgroup, of the model that used the most rows. The result reports their counts."""
    by_model: dict[tuple[str, str, tuple[str, ...]], list[Fit]] = {}
    for model, fit in fits.items():
        by_model.setdefault((model.treatment, model.outcome, model.covariates), []).append(fit)
    return max(by_model.values(), key=lambda subgroups: sum(fit.rows for fit in subgroups), default=[])


def _shown_variables(plan: Plan, variables: Sequence[str]) -> list[str]:
    """The result shows all the nodes of a stated graph, although only some of them were read."""
    if set(variables) <= set(plan.nodes):
        return list(plan.nodes)
    return list(dict.fromkeys([*variables, *plan.nodes]))
