"""How an effect is to be estimated, checked before anything is read or released."""

from dataclasses import dataclass
from numbers import Real

from securefed.errors import InputError, check_choice, whole_number
from securefed.methods.ece.adjustment import ESTIMATORS
from securefed.methods.regression.statistics import is_robust
from securefed.option_text import option

METHODS = ("score", "pc", "vote")
MODELS = ("linear", "logistic", "poisson", "cox", "aipw")


@dataclass
class Settings:
    """The arguments of `fed_ece` of these names."""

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
    by: str | None
    one_sum: bool
    pairwise: bool
    resamples: int | None
    check_fit: bool

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        check_choice("estimator", self.estimator, ESTIMATORS)
        check_choice("center", self.center, ("site", "pooled"))
        check_choice("site_weights", self.site_weights, ("equal", "rows"))
        check_choice("model", self.model, MODELS)
        check_choice("errors", "robust" if self.errors is None else self.errors, ("robust", "classical"))
        self.alpha, self.confidence = check_level("alpha", self.alpha), check_level("confidence", self.confidence)
        self.restarts = whole_number("restarts", self.restarts, 0, 1000)
        self.max_depth = None if self.max_depth is None else whole_number("max_depth", self.max_depth, 0)
        self.resamples = None if self.resamples is None else whole_number("resamples", self.resamples, 0, 10_000)
        if self.resamples and self.resamples < (fewest := round(2 / (1 - self.confidence))):
            raise InputError(f"an interval at this level takes at least {fewest} resamples; give that many, or 0")
        for name, column in (("time", self.time), ("by", self.by)):
            if not isinstance(column, str | None):
                raise InputError(option(name) + f" takes the name of one column, not {column!r}")
        if self.model == "cox" and self.time is None:
            raise InputError("a Cox model needs the time to the event or to censoring; name it with " + option("time"))
        if self.time is not None and self.model not in ("cox", "poisson"):
            raise InputError(option("time") + " is for " + option("model", "cox") + " or " + option("model", "poisson"))
        if self.model == "aipw" and (self.errors == "classical" or self.one_sum or self.method == "vote"):
            raise InputError(
                "AIPW has robust errors alone, and takes several sums; leave out the options that say otherwise"
            )
        if self.one_sum and self.is_robust != is_robust(self.model):
            # Two weightings of the sites' estimates would be two equations in them.
            raise InputError("in one sum, a model has its default errors alone; leave " + option("errors") + " out")

    @property
    def is_robust(self) -> bool:
        return is_robust(self.model) if self.errors is None else self.errors == "robust"


def check_level(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise InputError(f"{name} must be between 0 and 1, not {value!r}")
    return float(value)
