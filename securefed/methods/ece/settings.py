"""How effects are to be estimated. The settings are checked before any table is read or any number released."""

from collections.abc import Iterable
from dataclasses import dataclass

from securefed.errors import InputError, check_choice, check_level, whole_number
from securefed.methods.ece.adjustment import ESTIMATORS
from securefed.methods.regression.families import FAMILIES, LINEAR, Family
from securefed.option_text import option

METHODS = ("score", "pc", "vote")
AIPW = "aipw"
"""The one value of `model=` that is no family. AIPW combines linear and logistic models."""


@dataclass(kw_only=True)
class Settings:
    """The arguments of `fed_ece` that say how to estimate. See `fed_ece` for each of them."""

    method: str
    estimator: str
    center: str
    alpha: float
    confidence: float
    beta: float
    site_weights: str
    max_depth: int | None
    restarts: int
    model: str
    errors: str | None
    time: str | None
    start: str | None
    event: str | float | None
    by: str | None
    one_sum: bool
    pairwise: bool
    resamples: int | None
    check_fit: bool
    splines: bool

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("estimator", self.estimator, ESTIMATORS)
        check_choice("center", self.center, ("site", "pooled"))
        check_choice("site_weights", self.site_weights, ("equal", "rows"))
        check_choice("model", self.model, (*FAMILIES, AIPW))
        if self.errors is not None:
            check_choice("errors", self.errors, ("robust", "classical"))
        self.alpha = check_level("alpha", self.alpha)
        self.confidence = check_level("confidence", self.confidence)
        self.restarts = whole_number("restarts", self.restarts, 0, 1000)
        if self.max_depth is not None:
            self.max_depth = whole_number("max_depth", self.max_depth, 0)
        self._check_resamples()
        self._check_columns()
        if self.is_aipw and (self.errors == "classical" or self.one_sum or self.is_vote):
            raise InputError(
                "AIPW has only robust errors, and needs several sums; leave out "
                + option("errors", "classical")
                + ", "
                + option("one_sum")
                + " and "
                + option("method", "vote")
            )
        if self.one_sum:
            self.check_default_errors()

    @property
    def family(self) -> Family:
        """The family of the outcome's model."""
        return LINEAR if self.is_aipw else FAMILIES[self.model]

    @property
    def is_aipw(self) -> bool:
        return self.model == AIPW

    @property
    def is_linear(self) -> bool:
        return self.model == LINEAR.name

    @property
    def is_vote(self) -> bool:
        return self.method == "vote"

    @property
    def is_pooled(self) -> bool:
        return self.center == "pooled"

    @property
    def is_robust(self) -> bool:
        if self.errors is None:
            return self.family.is_robust_by_default
        return self.errors == "robust"

    @property
    def scale(self) -> str:
        """Either "effect" for a difference, or the name of the ratio."""
        return self.family.scale(has_time=bool(self.time))

    def check_default_errors(self) -> None:
        """Refuse another kind of error for a fit that averages the sites' own estimates.

        The errors decide how the estimates are weighted. Totals under two weightings would be two equations in the
        sites' estimates, from which the coordinator could learn more about them.
        """
        if self.is_robust != self.family.is_robust_by_default:
            raise InputError(
                "a fit in one sum has only its model's default kind of standard errors; leave "
                + option("errors")
                + " out"
            )

    def _check_resamples(self) -> None:
        if self.resamples is None:
            return
        self.resamples = whole_number("resamples", self.resamples, 0, 10_000)
        fewest = round(2 / (1 - self.confidence))
        if 0 < self.resamples < fewest:
            raise InputError(
                f"an interval at this confidence level takes at least {fewest} resamples; give that many, or 0 for none"
            )

    def _check_columns(self) -> None:
        for name, column in (("time", self.time), ("start", self.start), ("by", self.by)):
            if not isinstance(column, str | None):
                raise InputError(option(name) + f" takes the name of one column, not {column!r}")
        if isinstance(self.event, Iterable) and not isinstance(self.event, str):
            raise InputError(option("event") + f" takes one level of the outcome, not {self.event!r}")
        if self.family.time == "required" and self.time is None:
            raise InputError(
                f"a {self.family.label} model needs the time to the event or to censoring; name that column with "
                + option("time")
            )
        if self.start is not None and self.time is None:
            raise InputError(
                option("start") + " is for a model of times; also name each row's end with " + option("time")
            )
        if self.family.time == "none" and self.time is not None:
            with_time = [repr(family.name) for family in FAMILIES.values() if family.time != "none"]
            raise InputError(
                option("time")
                + f" is for the models {' and '.join(with_time)}; leave it out, or choose one of them with "
                + option("model")
            )


def model_label(model: str) -> str:
    """Spell a value of `model=` for running text. A stored result may name a family that is not installed."""
    if model in FAMILIES:
        return FAMILIES[model].label
    return "AIPW" if model == AIPW else model
