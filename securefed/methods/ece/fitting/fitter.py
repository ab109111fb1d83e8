"""What every way of fitting provides, and what the ways without differential privacy share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from types import MappingProxyType

from securefed.analysis.session import Session
from securefed.array_types import Flags
from securefed.disclosure.rule import Moment
from securefed.errors import InputError, check_level, whole_number
from securefed.forking import cached_property
from securefed.methods.ece import wording
from securefed.methods.ece.fitting import blurring
from securefed.methods.ece.learning.evidence import PooledEvidence, VotedEvidence, sum_covariance, sum_given_categories
from securefed.methods.ece.learning.learner import GraphEvidence, Learner
from securefed.methods.ece.settings import Settings
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.linear.combinations import Nodes
from securefed.methods.linear.covariance import Covariance
from securefed.methods.meaning import Event
from securefed.methods.regression.families import COX
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.option_text import option
from securefed.results.remarks import Remark
from securefed.tables.coverage import Coverage
from securefed.tables.questions import Columns


@dataclass(frozen=True)
class Fitted:
    """A fit for each model that was asked for."""

    fits: list[Fit]
    errors: str
    """Either "robust" or "classical". If the rules forbid robust errors, it is not the kind that was asked for."""
    remarks: Sequence[Remark] = ()


class Fitter(ABC):
    """One way to get effects from sums. Call `screen`, then `graph_evidence` if a graph is needed, and then `fit`."""

    averages_sites = False
    """Whether each site fits the model alone, and the estimates are averaged."""
    events: Mapping[str, Event] = MappingProxyType({})
    """Each outcome's event, if the user named one. It is known after `screen`."""

    @abstractmethod
    def screen(self) -> list[Remark]:
        """Run the sums that open the analysis, and refuse data that do not suit the model."""

    @abstractmethod
    def graph_evidence(self, learner: Learner) -> GraphEvidence:
        """Return what the learner needs in order to find the graph over its nodes."""

    @abstractmethod
    def fit(self, models: Sequence[Model]) -> Fitted: ...

    @property
    def has_events(self) -> bool:
        """Whether the result can report a number of events."""
        return False

    @property
    def counts_arms(self) -> bool:
        """Whether the result can report the patients and events in each arm."""
        return False


class ExactFitter(Fitter):
    """A fitter whose totals are exact or blurred.

    Args:
        pairs: The name of each treatment and outcome.
        is_learned: Whether a graph will be learned, for which the screening has to prepare.
    """

    def __init__(
        self, session: Session, settings: Settings, pairs: Sequence[tuple[str, str]], is_learned: bool
    ) -> None:
        self.session, self.settings, self.pairs, self.is_learned = session, settings, pairs, is_learned
        self.outcomes = tuple(dict.fromkeys(outcome for _, outcome in pairs))

    @property
    @abstractmethod
    def needs_whole_sites(self) -> bool:
        """Whether only the sites that hold every column take part. Otherwise each site adds what it holds."""

    @abstractmethod
    def fit_models(self, models: Sequence[Model], corrects: bool) -> Fitted:
        """Fit one model or more. With `corrects`, also ask for the correction for blurring."""

    @property
    def wanted_errors(self) -> str:
        """Robust errors are clustered by patient, so they are the only kind that holds if patients repeat."""
        return "robust" if self.settings.is_robust or self.session.profile.has_repeats else "classical"

    @property
    def has_events(self) -> bool:
        if len(self.outcomes) > 1:
            return False
        if self.events or not self.settings.family.is_least_squares:
            return True
        return self.session.profile.is_binary(self.outcomes[0])

    @property
    def counts_arms(self) -> bool:
        (treatment, _), *other_pairs = self.pairs
        profile = self.session.profile
        return not other_pairs and (treatment in profile.coverage.categories or profile.is_binary(treatment))

    @property
    def counted_exactly(self) -> Columns:
        """The columns about which exact numbers may be wanted: the outcomes and, for its arms, a single treatment."""
        (treatment, _), *other_pairs = self.pairs
        return self.outcomes if other_pairs else (*self.outcomes, treatment)

    @property
    def checks_graph(self) -> bool:
        """Whether the fit check of a learned graph may follow."""
        return self.is_learned and not self.settings.is_vote and self.session.allows(FitSums)

    @property
    def moments(self) -> list[Moment]:
        """The moments that may be summed. Robust errors and the fit check reveal as much as third moments.

        Whether patients repeat, and so need robust errors, is not known until the screening has begun.
        """
        if self.settings.errors != "classical" or self.checks_graph or self.may_have_one_spell_each:
            return [Moment(2), Moment(3)]
        return [Moment(2)]

    @property
    def may_have_one_spell_each(self) -> bool:
        """Whether a patient's rows may just be parts of one time at risk. A Cox model then needs no clustering."""
        return self.settings.family is COX and self.settings.start is not None

    def graph_evidence(self, learner: Learner) -> GraphEvidence:
        session, settings = self.session, self.settings
        session.profile.check_one_row_each(
            "learning a graph", "state what to adjust for with " + option("adjustment_set") + " or " + option("graph")
        )
        if session.coverage.categories:
            nodes = sum_given_categories(session, learner.nodes, learner.held_fixed)
            return GraphEvidence(PooledEvidence(nodes.covariance, settings.alpha), nodes)
        if settings.is_vote:
            return GraphEvidence(self.votes(), remarks=wording.VOTING_CAVEATS)
        covariance = self.covariance
        if len(learner.nodes) < len(session.variables):
            covariance = covariance.part([session.variables.index(name) for name in learner.nodes])
        evidence = GraphEvidence(PooledEvidence(covariance, settings.alpha), remarks=self.covariance.remarks)
        if settings.is_pooled:
            return evidence
        return replace(evidence, nodes=Nodes.plain(session.profile, learner.nodes, covariance))

    def fit(self, models: Sequence[Model]) -> Fitted:
        if not models:
            return Fitted([], self.wanted_errors)
        profile = self.session.profile
        if self.settings.errors == "classical" and not self.may_have_one_spell_each:
            profile.check_one_row_each("classical errors", "leave " + option("errors") + " out")
        fitted = self.fit_models(models, blurring.can_correct(profile.coverage, models))
        if not profile.study.is_blurred:
            return fitted
        shares = [blurring.added_variance(profile, model, fit) for model, fit in zip(models, fitted.fits, strict=True)]
        widened = [blurring.widened(profile, *each) for each in zip(models, fitted.fits, shares, strict=True)]
        remarks = [*fitted.remarks, *wording.about_blurring(widened, max(shares))]
        if len(self.pairs) == 1 and any(fit.covariates for fit in widened):
            remarks.append(wording.blurred_coefficients(profile.scales.blur.typical))
        return Fitted(widened, fitted.errors, remarks)

    def fall_back_for_extreme_row(self, extreme: Flags) -> Remark:
        """Warn that an extreme value in these columns forbids robust errors. Raise if no other errors would hold."""
        columns = self.session.coverage.names(extreme)
        self.session.profile.check_one_row_each(
            "classical errors",
            f"check the values of {columns} or take logarithms. One patient is so far from the rest there that the "
            "sums for clustered errors would show their residual",
        )
        return wording.classical_for_extreme_row(columns)

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance of all the variables. It is summed once, and serves both the graph and the effects."""
        return sum_covariance(self.session, self.needs_whole_sites)

    def votes(self) -> VotedEvidence:
        return VotedEvidence(self.session, self.settings.alpha, self._share_to_keep_an_edge())

    def check_voting(self, needs_same_columns: bool) -> list[Remark]:
        """Refuse settings or columns with which the sites cannot vote."""
        coverage = self.session.coverage
        if needs_same_columns and not coverage.is_complete:
            raise InputError(
                f"voting needs the same columns at every site, but not all hold {partly_held(coverage)}; leave those "
                "columns out, or use " + option("method", "score")
            )
        self._share_to_keep_an_edge()
        return [wording.POOLED_DOES_NOT_APPLY] if self.settings.is_pooled else []

    def _share_to_keep_an_edge(self) -> float:
        beta, sites = self.settings.beta, len(self.session.study.sites)
        if isinstance(beta, Integral):
            beta = whole_number("beta", beta, 1, sites) / sites
        return beta if beta == 1 else check_level("beta", beta)


def partly_held(coverage: Coverage) -> str:
    """Name the columns that some site lacks."""
    return coverage.names(coverage.held.sum(axis=0) < len(coverage.study.sites))
