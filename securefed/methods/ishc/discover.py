"""`fed_ishc`: checks the arguments, runs the exact or the private steps, and assembles the result."""

from collections.abc import Sequence
from typing import Any

from securefed.analysis.analysis import Analysis
from securefed.analysis.column_selection import ColumnSelection
from securefed.analysis.linked.session import LinkedSession
from securefed.analysis.opening import is_linked, is_private, open_analysis
from securefed.analysis.private_session import PrivateSession
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend
from securefed.errors import check_choice, whole_number
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs.knowledge import Knowledge, named_in
from securefed.methods.ishc import directions, exact, later_stages, linked, private, wording
from securefed.methods.ishc.conditioning import Roles
from securefed.methods.ishc.directions import JudgedGraph
from securefed.methods.ishc.entropy_method import Entropies
from securefed.methods.ishc.result import Discovery, total_effects
from securefed.methods.ishc.statistics import MAX_REPLICATES, AdjustedCumulants, CumulantSums
from securefed.methods.ishc.summing import FEWEST_REPLICATES
from securefed.methods.linear.statistic import check_columns
from securefed.methods.noisy.statistic import PrivateMoments
from securefed.names import listed
from securefed.option_text import as_keywords, option
from securefed.privacy.guarantee import Privacy

_BY_ANY_NOISE = CumulantSums, AdjustedCumulants, Entropies, FitSums
STATISTICS_OF: dict[str, tuple[type[Statistic], ...]] = {
    "auto": later_stages.STATISTICS,
    "tensor": _BY_ANY_NOISE,
    "entropy": _BY_ANY_NOISE,
    "ishc": (CumulantSums, FitSums),
    "hc": (CumulantSums, FitSums),
}
"""The statistics that a study must allow for each method."""
METHODS = tuple(STATISTICS_OF)


def fed_ishc(
    sites: Any,
    backend: str | Backend | None = None,
    method: str = "auto",
    *,
    knowledge: Knowledge | None = None,
    replicates: int = 12,
    given: str | Sequence[str] = (),
    outliers: str = "auto",
    check_fit: bool = True,
    privacy: Privacy | None = None,
    link: str | None = None,
    **options: Any,
) -> Discovery:
    """Find the causal graph from sums over the sites, and check that it fits the data.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        backend: "shamir" by default. With a connection, the study decides.
        method: "auto" starts with "tensor". If that graph is in doubt, it tries a search that resists outliers, and
            then curved effects. "tensor" uses third and fourth cumulants, and "entropy" is DirectLiNGAM.
            "ishc" and "hc" are the paper's methods, whose results depend on the columns' units.
        knowledge: Tiers, and forbidden and required edges.
        replicates: For "ishc" and "hc": into how many parts the rows are split, for the tests and standard errors.
        given: Columns that come before all others, such as sex or a ward. They are held fixed, and may be categories.
        outliers: "trim" has each site leave out its rows that are far from the rest. "keep" uses every row. By default
            only the later stages of the method "auto" trim.
        check_fit: False saves a sum, and leaves the fit and the directions unchecked. "auto" is then "tensor".
        privacy: What the analysis may spend under differential privacy. See docs/how-to/differential-privacy.md.
        link: If the sites hold other columns of the same patients: the identifier by which their rows are matched.
            See docs/reference/linked-tables.md.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    check_choice("method", method, METHODS)
    check_choice("outliers", outliers, ("auto", "keep", "trim"))
    replicates = whole_number("replicates", replicates, FEWEST_REPLICATES, MAX_REPLICATES)
    settings = exact.Settings(method, replicates, outliers, check_fit)
    given = list(listed(given))
    statistics = STATISTICS_OF[method]
    if link is not None:
        options["link"] = link
    if is_linked(sites, options):
        linked.check_settings(method, outliers)
    elif is_private(sites, privacy):
        private.check_settings(method, outliers)
        statistics = (PrivateMoments,)

    selection = ColumnSelection(
        [*given, *named_in(knowledge), *listed(options.get("categorical") or ())],
        kinds=("number", "binary"),
        why_left_out="it is a category; to hold it fixed, name it in " + option("given"),
    )
    with open_analysis(sites, statistics, backend, options, selection, privacy, allows_link=True) as analysis:
        check_columns(analysis.variables)
        arguments = {"method": method, "knowledge": knowledge, **options}
        analysis.command = _command(arguments, given, settings, privacy)
        session = analysis.session
        roles = Roles.of(session.coverage, given, knowledge)
        if isinstance(session, PrivateSession):
            found = private.find_graph(analysis, session, roles)
        elif isinstance(session, LinkedSession):
            found = linked.find_graph(analysis, session, roles, method)
        else:
            found = exact.find_graph(analysis, roles, settings)
        return _assemble(analysis, found)


def _command(arguments: dict[str, Any], given: list[str], settings: exact.Settings, privacy: Privacy | None) -> str:
    """Write the call out for the result's record, without the data."""
    if given:
        arguments["given"] = given
    if settings.outliers != "auto":
        arguments["outliers"] = settings.outliers
    if not settings.check_fit:
        arguments["check_fit"] = False
    if privacy:
        arguments["privacy"] = privacy
    return f"securefed.fed_ishc(sites{as_keywords(arguments)})"


def _assemble(analysis: Analysis, found: JudgedGraph) -> Discovery:
    names, graph = analysis.variables, found.graph
    undirectable = directions.ends_of_open_edges(found.discrete, found.judgements)
    analysis.add(wording.about_discrete(analysis.coverage.schema, found.discrete, undirectable))
    return Discovery(
        method=found.method,
        causal_order=[names[variable] for variable in graph.order],
        adjacency_matrix=graph.weights,
        std_errors=graph.std_errors,
        mixing_matrix=total_effects(graph.weights, graph.order) if found.mixing is None else found.mixing,
        fit=found.fit,
        errors=found.errors,
        trimmed=analysis.session.profile.trimmed,
        unplaced=[name for name in names if name in undirectable or name in found.swamped],
        stages=list(found.stages),
        _judgements=found.judgements,
        _curves=found.curves,
        **analysis.result_fields(),
    )
