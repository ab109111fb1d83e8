"""Makes a study of tables from the names of the methods that it is to allow."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from securefed.analysis.linked.plan import ENCODINGS
from securefed.analysis.private_session import refuse_rules
from securefed.analysis.registry import OPENING, load_statistic
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.errors import StudyError, quoted, unknown
from securefed.methods.describe import baseline
from securefed.methods.describe.private_statistic import PrivateTallies
from securefed.methods.ece import estimate
from securefed.methods.ishc import discover
from securefed.methods.linear import statistic as linear
from securefed.methods.noisy.statistic import PrivateMoments
from securefed.methods.survival import curves
from securefed.names import key, listed, tidy
from securefed.protocol.keys import PublicKeys
from securefed.protocol.study import DEFAULT_MAX_SUMS, ordered
from securefed.tables.coverage import Coverage
from securefed.tables.rule_settings import Rules
from securefed.tables.schema import Schema
from securefed.tables.study import Study

DEFAULT_METHODS = ("auto", "score")
_BESIDE_EFFECTS = {"describe": baseline.STATISTICS, "survival": curves.STATISTICS}
STATISTICS_OF = discover.STATISTICS_OF | estimate.STATISTICS_OF | _BESIDE_EFFECTS
_LINKED_METHODS = ("auto", "tensor", "score", "pc")
_PRIVATE_STATISTICS_OF: dict[str, tuple[type[Statistic], ...]] = {
    **dict.fromkeys(("auto", "tensor", "score", "pc"), (PrivateMoments,)),
    "describe": (PrivateTallies,),
}


def causal_study(
    sites: Iterable[PublicKeys],
    coordinator: PublicKeys,
    key_holder: PublicKeys | None = None,
    *,
    columns: Sequence[str] | Mapping[str, Sequence[str]],
    methods: Sequence[str] = DEFAULT_METHODS,
    max_sums: int | None = DEFAULT_MAX_SUMS,
    statistics: Sequence[str] = (),
    categorical: Mapping[str, Sequence[Any]] | None = None,
    **settings: Any,
) -> Study:
    """Return a study of tables that allows just the statistics which these methods need.

    Args:
        columns: The columns' names: one list for all sites, or a dict with a list for each site.
        methods: The methods that the coordinator may run, such as "auto", "score", "describe" or "survival".
        max_sums: The query budget. An analysis costs two to twelve sums. The entropy method, and "auto" if the first
            graph is in doubt, take about one more for each column. Repeating a question is free.
        statistics: The names of further installed statistics to allow.
        categorical: The levels of each categorical column, with the reference level first. This is a short way to
            declare them in `schema=`.
        settings: Further arguments of `Study`. With `privacy=`, only the methods' private statistics are allowed.
            With `link=`, each site holds other columns of the same patients, and the key holder is the dealer.
    """
    sites = ordered("sites", sites)
    is_private = settings.get("privacy") is not None
    if is_private:
        refuse_rules(settings.get("rules", Rules()))
    is_linked = settings.get("link") is not None
    allowed = [] if is_linked else _statistics_for(listed(methods), is_private)
    allowed += map(load_statistic, listed(statistics))
    encodings = {kind.name: kind.encoding for kind in allowed}
    if is_linked:
        encodings |= _linked_encodings(listed(methods))
    if categorical:
        settings["schema"] = Schema(settings.get("schema")).with_public_levels(categorical)
    columns_by_site = columns if isinstance(columns, Mapping) else {site.name: columns for site in sites}
    study = Study(
        sites,
        coordinator,
        key_holder,
        statistics=encodings,
        versions={kind.name: kind.version for kind in allowed},
        columns=_with_one_spelling(columns_by_site),
        max_sums=max_sums,
        **settings,
    )
    coverage = Coverage.of(study)
    if listed(methods):
        linear.check_columns(coverage.variables)
        if not is_linked:
            coverage.check_pairs()
    return study


def _statistics_for(methods: Iterable[str], is_private: bool) -> list[type[Statistic]]:
    available = _PRIVATE_STATISTICS_OF if is_private else STATISTICS_OF
    needed = [] if is_private else [load_statistic(name) for name in OPENING]
    for method in methods:
        if method not in STATISTICS_OF:
            raise StudyError(unknown("method", method, STATISTICS_OF))
        if method not in available:
            raise StudyError(
                f"the method {method!r} cannot be private yet; choose among {quoted(available)}", "not-allowed"
            )
        needed += available[method]
        if method in ("score", "pc"):  # these estimate effects, whose report has a baseline table and curves
            needed += [kind for name in _BESIDE_EFFECTS for kind in available.get(name, ())]
    return needed


def _linked_encodings(methods: Sequence[str]) -> dict[str, Encoding]:
    for method in methods:
        if method not in _LINKED_METHODS:
            raise StudyError(
                f"the method {method!r} is not for linked tables; choose among {quoted(_LINKED_METHODS)}", "not-allowed"
            )
    return ENCODINGS


def _with_one_spelling(columns_by_site: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Spell each column as the first site that lists it does, so that "Age" and "age" are one column."""
    spellings: dict[str, str] = {}
    return {
        site: [spellings.setdefault(key(name), tidy(name)) for name in ordered("columns", names)]
        for site, names in columns_by_site.items()
    }
