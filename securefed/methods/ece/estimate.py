"""`fed_ece`: find or take a graph, work out the adjustment sets, and fit a model with each."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import networkx as nx
import numpy as np

from securefed.analysis.column_selection import Wanted
from securefed.analysis.opening import is_private, session_on
from securefed.analysis.private_session import PrivateSession
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend
from securefed.errors import InputError, quoted
from securefed.methods.ece import given_graph, graph_fit, planning, private
from securefed.methods.ece.fitting import Fitter
from securefed.methods.ece.learning import Learned, Learner
from securefed.methods.ece.planning import Plan, StatedGraph
from securefed.methods.ece.private import PrivateFitter
from securefed.methods.ece.result import Details, Effects, effects_frame
from securefed.methods.ece.settings import Settings
from securefed.methods.ece.statistics import EdgeVotes, Scatter, SetVotes, SiteEstimates
from securefed.methods.ece.tabulating import Findings
from securefed.methods.ece.wording import Wording, scale_of
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Knowledge, named_in
from securefed.methods.ishc.result import Discovery
from securefed.methods.linear import statistic as linear
from securefed.methods.noisy.statistic import PrivateMoments
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.methods.regression.statistics import Residuals, SiteFits, Steps
from securefed.methods.regression.weighting import WeightedOutcomes
from securefed.names import find, listed
from securefed.option_text import Advice, as_keywords, option
from securefed.privacy.guarantee import Privacy
from securefed.results.result import Result
from securefed.results.sections import FitCheck

_ON_SUMS = (Scatter, Residuals, Steps, SiteFits, WeightedOutcomes, FitSums)
STATISTICS_OF: dict[str, tuple[type[Statistic], ...]] = {
    "score": _ON_SUMS,
    "pc": _ON_SUMS,
    "vote": (EdgeVotes, SetVotes, SiteEstimates, SiteFits),
}
Names = str | Sequence[str]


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
    by: str | None = None,
    one_sum: bool = False,
    pairwise: bool = False,
    unobserved: Names = (),
    resamples: int | None = None,
    check_fit: bool = True,
    privacy: Privacy | None = None,
    **options: Any,
) -> Effects:
    """Estimate total causal effects from sums over the sites, as the same model on the stacked rows would.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        treatment, outcome: A name or a list each. Every ordered pair of two different names is answered.
        backend: "shamir" by default. A connection's study has its own.
        method: How a graph is learned: "score" or "pc" on one summed covariance, or the paper's "vote".
        estimator: "optimal", "local" or "global".
        graph: A known DAG or CPDAG: a DiGraph with undirected edges in both directions, a result, or an edge list.
        center: "site" removes each site's means; "pooled" is exactly as if the tables were stacked.
        alpha: The level of the independence tests of "pc" and "vote".
        adjustment_set: Adjust for just these, and use no graph.
        knowledge: Tiers, and forbidden and required edges.
        confidence: The level of the intervals.
        beta: For "vote", how many sites must keep an edge: a share of those voting, or an integer count.
        site_weights: For "vote", "equal" as published, or by "rows".
        max_depth: For "pc" and "vote", the largest conditioning set.
        restarts: For "score", the further starts of the search.
        model: "linear", "logistic", "poisson", "cox", or "aipw" for a doubly robust average effect.
        errors: "robust" or "classical". They are robust by default for "linear", "poisson" and "aipw".
        time: For "cox", the column of times to the event; for "poisson", that of times at risk.
        by: Fit each subgroup of this column, and test whether their effects differ.
        one_sum: Average the sites' own fits by their precision, which takes one sum in place of several.
        pairwise: Where a site lacks a covariate, use the pairs of columns that it holds, and do not leave it out.
        unobserved: Nodes of `graph` that were not measured. Those that are in no table count as such anyway.
        resamples: For the overall intervals of a learned graph. By default 80, or none if the graph is large.
        check_fit: False saves the sum that checks a learned graph against the data.
        privacy: What a linear model may spend under differential privacy. See docs/how-to/differential-privacy.md.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    arguments = locals()
    settings = Settings(**{field.name: arguments[field.name] for field in fields(Settings)})
    treatments, outcomes, others = listed(treatment), listed(outcome), [name for name in (time, by) if name]
    if not (treatments and outcomes):
        raise InputError("give at least one treatment and one outcome")
    if adjustment_set is not None and not (graph is None and knowledge is None):
        raise InputError(
            "a stated adjustment set uses no graph; give it, or else "
            + option("graph")
            + Advice(" and knowledge=", " and background knowledge")
        )
    if listed(unobserved) and graph is None:
        raise InputError(option("unobserved") + " names nodes of a stated graph; give one with " + option("graph"))
    stated, named = None if adjustment_set is None else listed(adjustment_set), [*treatments, *outcomes, *others]
    # With a graph or a set, nothing else is needed, so nothing else is released.
    if graph is not None:
        digraph, is_learned = given_graph.as_digraph(graph), isinstance(graph, Result)
        hidden, fixed = listed(unobserved), graph.details.held_fixed if isinstance(graph, Effects) else []
        given = StatedGraph(digraph, is_learned, treatments, outcomes, estimator, knowledge, hidden, others, fixed)
        wanted = Wanted([*named, *(node for node in digraph if node not in hidden)], True, given.columns)
    elif stated is not None:
        wanted = Wanted([*named, *stated], only_named=True)
    else:
        # Text that is named in any way is read, and a category among it is held fixed.
        wanted = Wanted([*named, *named_in(knowledge), *listed(options.get("categorical", ()))])

    statistics, wanted = STATISTICS_OF[method], replace(wanted, kinds=("number", "binary"))
    if is_private(sites, privacy):
        private.check_settings(settings)
        statistics = (PrivateMoments,)
    with session_on(sites, statistics, backend, options | {"privacy": privacy}, wanted) as session:
        linear.check_columns(names := session.variables)
        session.command = _call(arguments, settings)
        settings.time, settings.by = (name and names[find(name, names)] for name in (time, by))
        pairs = planning.positions(treatments, outcomes, names)
        # What needs no data is worked out first, so that a mistake in it costs no release.
        plan = given.plan if graph is not None else None if stated is None else planning.from_set(pairs, stated, names)
        fitter: Fitter | PrivateFitter
        if isinstance(session, PrivateSession):
            fitter = PrivateFitter(session, settings, [names[b] for _, b in pairs])
        else:
            fitter = Fitter(session, settings, [(names[a], names[b]) for a, b in pairs], is_learned=plan is None)
        if plan is None:
            learned = fitter.learn(Learner(session, settings, pairs, knowledge))
        else:
            _check_plan(session, plan, settings)
            _pass_on_doubts(session, graph)
            fitter.screen()
            learned = Learned(plan, is_new=False)
        return _estimate(session, settings, learned, fitter, knowledge)


def _call(arguments: dict[str, Any], settings: Settings) -> str:
    """Write the call out again, without the data and the defaults."""
    defaults = dict(
        zip(("backend", "method", "estimator", "graph", "center", "alpha"), fed_ece.__defaults__ or (), strict=True)
    )
    defaults |= fed_ece.__kwdefaults__ or {}
    given = {
        name: arguments[name] for name in (*asdict(settings), "adjustment_set", "knowledge", "unobserved", "privacy")
    }
    given = {name: value for name, value in given.items() if repr(value) != repr(defaults[name])} | arguments["options"]
    keywords = as_keywords(given) + ", graph=…" * (arguments["graph"] is not None)
    return f"securefed.fed_ece(sites, {arguments['treatment']!r:.500}, {arguments['outcome']!r:.500}{keywords})"


def _check_plan(session: Session, plan: Plan, settings: Settings) -> None:
    session.warnings += plan.warnings
    if any(settings.time in names for pair in plan.pairs for names in pair.adjustments):
        raise InputError(f"{settings.time!r} is the time and also to be adjusted for; remove it from one")


def _pass_on_doubts(session: Session, graph: Any) -> None:
    """A graph that another analysis found is no surer for being given to this one."""
    if isinstance(graph, Discovery | Effects) and graph.fit.pairs:
        session.warnings.append(f"the given graph failed its fit check at {quoted(graph.fit.pairs, 8)}")
    if isinstance(graph, Discovery) and graph.trimmed:
        session.warnings.append(
            f"the given graph was found without {graph.trimmed:,} stray row{'s' * (graph.trimmed != 1)}, but effects "
            "do not trim, so those weigh on the estimates; correct them in the tables"
        )
    judged = given_graph.as_digraph(graph).edges(data="direction") if isinstance(graph, Discovery | nx.DiGraph) else ()
    if edges := [f"{cause} → {effect}" for cause, effect, how in judged if how in ("weak", "open")]:
        session.warnings.append(
            f"the data did not settle the direction of {quoted(edges, 8)} in the given graph, but it is taken as "
            "right here; find the graph again with background knowledge"
        )


def _estimate(
    session: Session, settings: Settings, learned: Learned, fitter: Fitter | PrivateFitter, knowledge: Knowledge | None
) -> Effects:
    plan = learned.plan
    findings = Findings(session, settings, learned)
    fitted = dict(zip(findings.models, fitter.fit(findings.models), strict=True))
    findings.take(fitted)
    _qualify(session, settings, learned)
    fit = FitCheck(reason="no graph was learned in this analysis")
    if learned.is_new and plan.basis == "learned":
        fit = graph_fit.check(session, learned.nodes, plan.graph, settings.check_fit)
    wording = Wording(session.coverage, settings, plan.basis)
    is_averaged = fitter.in_one_sum or settings.method == "vote"
    details = Details(
        settings.model,
        fitter.errors,
        scale_of(settings),
        wording.about(plan.pairs, fitter.errors, is_averaged, knowledge),
        findings.heterogeneity,
        findings.interaction,
        findings.balance,
        findings.overlap,
        [(*edge, float(share)) for edge, share in learned.shares.items()],
        list(plan.held_fixed),
        fit,
    )
    facts, nodes = _facts(session, fitted, fitter.has_events, is_averaged or settings.model == "aipw"), plan.nodes
    # A stated graph's nodes are all shown, though only some were read.
    in_order = (nodes, session.variables) if set(session.variables) <= set(nodes) else (session.variables, nodes)
    facts["variables"] = list(dict.fromkeys([*in_order[0], *in_order[1]]))
    return Effects(
        method=settings.method,
        estimator=settings.estimator,
        confidence=settings.confidence,
        directed=[(nodes[a], nodes[b]) for a, b in pdag.pairs(pdag.directed(plan.graph))],
        undirected=[(nodes[a], nodes[b]) for a, b in pdag.pairs(np.triu(pdag.undirected(plan.graph)))],
        effects=effects_frame(findings.estimates),
        conclusions=findings.conclusions,
        details=details,
        **facts,
    )


def _facts(session: Session, fitted: Mapping[Model, Fit], has_events: bool, sites_may_abstain: bool) -> dict[str, Any]:
    """Count the patients, sites and events behind the estimates. A site that could not fit a model is left out."""
    subgroups: dict[tuple[str, str, tuple[str, ...]], list[Fit]] = {}
    for model, fit in fitted.items():
        subgroups.setdefault((model.treatment, model.outcome, model.covariates), []).append(fit)
    fits = max(subgroups.values(), key=lambda fits: sum(fit.rows for fit in fits), default=[])
    facts = session.facts()
    if sites_may_abstain and (sites := [fit.sites for fit in fits if fit.sites]):
        facts = session.facts(min(sum(fit.rows for fit in fits), session.rows), max(sites))
    events = [fit.events for fit in fits if fit.events is not None]
    return facts | {"events": round(sum(events)) if has_events and events else None}


def _qualify(session: Session, settings: Settings, learned: Learned) -> None:
    plan, coverage = learned.plan, session.coverage
    if plan.basis == "learned" and not learned.intervals:
        note = Advice("The graph was not resampled, so the overall intervals are conditional on it")
        can_be = settings.method != "vote" and not settings.by and learned.is_new
        session.notes.append(
            note + ("; to add its uncertainty, ask for " + option("resamples", 80) if can_be else "") + "."
        )
    if settings.by in plan.nodes:
        arrows, by = pdag.directed(plan.graph), plan.nodes.index(settings.by)
        treatments = dict.fromkeys(pair.treatment for pair in plan.pairs)
        if causes := [name for name in treatments if pdag.reachable(arrows, plan.nodes.index(name))[by]]:
            session.warnings.append(
                f"in the graph, {quoted(causes)} affects {settings.by!r}, so the estimates in its subgroups are no "
                "total effects; split by something that came before the treatment"
            )
    dropped = session.flow.dropped if session.flow else 0
    if dropped and plan.basis != "learned" and len({frozenset(pair.columns) for pair in plan.pairs}) > 1:
        session.warnings.append(
            f"all these effects are from the rows that are complete in {quoted(session.variables)}, which dropped "
            f"{dropped:,}; asked by itself, each keeps the rows with gaps in columns that it does not use"
        )
    partly_held = {
        name
        for name, held in zip(coverage.variables, coverage.held.T, strict=True)
        if held.sum() < coverage.held.any(axis=1).sum()
    }
    covariates = {name for pair in plan.pairs for names in pair.multiplicities for name in names or ()}
    if plan.basis == "learned" and not settings.pairwise and (lacking := sorted(covariates & partly_held)):
        session.warnings.append(
            f"some sites lack the covariate {quoted(lacking)}, and still add to the other cells; to leave them out, "
            "ask again with this result as " + option("graph")
        )
