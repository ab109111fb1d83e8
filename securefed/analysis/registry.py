"""Finds a statistic by name, among the built-in ones and installed entry points.

A study or a message gives only the name. The code always comes from this installation.
"""

from importlib.metadata import entry_points
from pkgutil import resolve_name

from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.errors import StudyError, quoted, unknown
from securefed.protocol.study import VALUES
from securefed.tables.study import Study

ENTRY_POINT_GROUP = "securefed.statistics"

# The built-in statistics are loaded by name, like installed ones, so that this layer imports no method.
BUILT_IN = {
    "flow": "securefed.analysis.screening.patient_flow:FlowCounts",
    "counts": "securefed.analysis.screening.rule_counts:Counts",
    "tails": "securefed.analysis.screening.tails:Tails",
    "screening": "securefed.analysis.screening.scales:ColumnScales",
    "cumulants": "securefed.methods.ishc.statistics:CumulantSums",
    "adjusted cumulants": "securefed.methods.ishc.statistics:AdjustedCumulants",
    "entropies": "securefed.methods.ishc.entropy_method:Entropies",
    "fit check": "securefed.methods.fit_check.statistics:FitSums",
    "entropy moments": "securefed.methods.ishc.additive.statistics:EntropyMoments",
    "knot counts": "securefed.methods.ishc.additive.statistics:KnotCounts",
    "spline products": "securefed.methods.ishc.additive.statistics:SplineProducts",
    "spline fit check": "securefed.methods.fit_check.statistics:SplineFitSums",
    "scatter": "securefed.methods.ece.statistics:Scatter",
    "edge votes": "securefed.methods.ece.statistics:EdgeVotes",
    "separating-set votes": "securefed.methods.ece.statistics:SetVotes",
    "estimates": "securefed.methods.ece.statistics:SiteEstimates",
    "regression": "securefed.methods.regression.statistics:Steps",
    "residuals": "securefed.methods.regression.statistics:Residuals",
    "site fits": "securefed.methods.regression.statistics:SiteFits",
    "weighted outcomes": "securefed.methods.regression.weighting:WeightedOutcomes",
    "baseline counts": "securefed.methods.describe.statistics:BaselineCounts",
    "baseline means": "securefed.methods.describe.statistics:BaselineMeans",
    "baseline bins": "securefed.methods.describe.statistics:BaselineBins",
    "log-rank": "securefed.methods.survival.statistics:LogRankSums",
    "life table": "securefed.methods.survival.statistics:LifeTable",
    "private moments": "securefed.methods.noisy.statistic:PrivateMoments",
    "private baseline": "securefed.methods.describe.private_statistic:PrivateTallies",
}

OPENING = "flow", "counts", "tails", "screening"
"""The statistics with which analyses open, and which every study of tables allows unless it is private."""


def available_statistics() -> tuple[str, ...]:
    """Return the names that a study of tables may allow."""
    return tuple(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def load_statistic(name: str) -> type[Statistic]:
    """Return the class of this name. A built-in name always wins, so that no package can stand in for it."""
    targets = [BUILT_IN[name]] if name in BUILT_IN else _installed(name)
    if not targets:
        missing = unknown("statistic", name, available_statistics())
        raise StudyError(f"{missing}. If a package provides it, install that here", "not-installed")
    if len(targets) > 1:
        raise StudyError(f"{quoted(targets)} both claim the statistic {name!r}; uninstall one", "not-installed")
    try:
        kind = resolve_name(targets[0])
    except Exception as error:  # importing runs the package's own code
        raise StudyError(
            f"the statistic {name!r} could not be loaded ({error!r}); install it again", "not-installed"
        ) from error
    if check_definition(kind).name != name:
        raise StudyError(f"the entry point {name!r} leads to a statistic named {kind.name!r}; give both the same name")
    return check_definition(kind)


def check_definition(kind: object) -> type[Statistic]:
    """Return a user's class of statistic, or raise an error that says what its definition lacks."""
    if not (isinstance(kind, type) and issubclass(kind, Statistic)):
        raise StudyError(f"a statistic must be a subclass of securefed.Statistic, not {kind!r}")
    taken = [name for name in kind.__struct_fields__ if name in (*vars(Statistic), *Statistic.__annotations__)]
    if taken:
        raise StudyError(
            f"the statistic {kind.__name__} has a parameter {quoted(taken)}, which is a member of Statistic; rename "
            "the parameter, or set the member without an annotation"
        )
    lacking = [name for name in ("describe", "shape", "compute") if not _defines(kind, name)]
    if not isinstance(getattr(kind, "name", None), str) or kind.name == VALUES:
        lacking.append("a name of its own")
    if not isinstance(kind.encoding, Encoding):
        lacking.append("an Encoding as its encoding")
    if lacking:
        raise StudyError(f"the statistic {kind.__name__} lacks {', '.join(lacking)}; add that to its class")
    return kind


def check_version(study: Study, kind: type[Statistic]) -> type[Statistic]:
    """Return the statistic, or raise if the study agreed on another version of it."""
    agreed = study.versions.get(kind.name, 1)
    if agreed != kind.version:
        raise StudyError(
            f"the study has version {agreed} of the statistic {kind.name!r}, but this installation has version "
            f"{kind.version}; install the study's version, or agree on a new study",
            "not-installed",
        )
    return kind


def _installed(name: str) -> list[str]:
    return sorted({entry.value for entry in entry_points(group=ENTRY_POINT_GROUP) if entry.name == name})


def _defines(kind: type[Statistic], method: str) -> bool:
    return any(method in vars(base) for base in kind.__mro__ if base is not Statistic)
