"""`fed_describe`: checks the arguments, runs the exact or the private steps, and assembles the result."""

from typing import Any

from securefed.analysis.column_selection import ColumnSelection
from securefed.analysis.opening import is_private, open_analysis
from securefed.analysis.private_session import PrivateSession
from securefed.analysis.session import Session
from securefed.backends import Backend
from securefed.errors import InputError, quoted
from securefed.methods.describe import exact, private
from securefed.methods.describe.private_statistic import PrivateTallies
from securefed.methods.describe.result import Baseline
from securefed.methods.describe.statistics import BaselineCounts, BaselineMeans
from securefed.names import find, listed
from securefed.option_text import as_keywords, option
from securefed.privacy.guarantee import Privacy

STATISTICS = (BaselineCounts, BaselineMeans)


def fed_describe(
    sites: Any,
    by: str | None = None,
    backend: str | Backend | None = None,
    *,
    privacy: Privacy | None = None,
    **options: Any,
) -> Baseline:
    """Make a baseline table: each column's counts, or its mean and standard deviation, and its missing values.

    A count below the study's `min_differing` is hidden. So are other counts from which it could be worked out.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        by: The column whose levels are the arms, such as the treatment. The table has a column for each arm.
        backend: "shamir" by default. With a connection, the study decides.
        privacy: What the analysis may spend under differential privacy. Numbers then have noise, and none is hidden.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    if not isinstance(by, str | None):
        raise InputError(option("by") + f" takes the name of one column, not {by!r}")
    named = [by] if by else []
    if options.get("columns") is not None:
        options["columns"] = list(dict.fromkeys([*listed(options["columns"]), *named]))
    statistics = (PrivateTallies,) if is_private(sites, privacy) else STATISTICS

    selection = ColumnSelection(named, in_given_order=True)
    with open_analysis(sites, statistics, backend, options, selection, privacy) as analysis:
        arguments = {"by": by, **options}
        if privacy is not None:
            arguments["privacy"] = privacy
        analysis.command = f"securefed.fed_describe(sites{as_keywords(arguments)})"
        session = analysis.session
        by = _column_of_arms(session, by) if by else None
        if isinstance(session, PrivateSession):
            table = private.describe(session, by, first_columns=listed(options.get("columns") or ()))
        else:
            table = exact.describe(session, by)
        analysis.add(table.remarks)
        return Baseline(method="describe", by=by, arms=table.arms, cells=table.cells, **analysis.result_fields())


def _column_of_arms(session: Session, by: str) -> str:
    """Return the name as the tables spell it, and require that every site holds the column."""
    by = session.variables[find(by, session.variables)]
    lacking = [site for site in session.study.site_names if by not in session.coverage.held_by(site)]
    if lacking:
        raise InputError(f"site {quoted(lacking)} lacks {by!r}, so its patients are in no arm; leave that site out")
    return by
