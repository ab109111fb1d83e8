"""`fed_describe`: checks the arguments, runs the exact or the private steps, and assembles the result."""

from dataclasses import replace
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
from securefed.methods.describe.statistics import BaselineBins, BaselineCounts, BaselineMeans
from securefed.names import listed
from securefed.option_text import as_keywords, option
from securefed.privacy.guarantee import Privacy

STATISTICS = (BaselineCounts, BaselineMeans, BaselineBins)


def fed_describe(
    sites: Any,
    by: str | None = None,
    backend: str | Backend | None = None,
    *,
    where: str | None = None,
    privacy: Privacy | None = None,
    **options: Any,
) -> Baseline:
    """Make a baseline table: each column's counts, or its mean and quartiles, and how much the arms differ.

    A count below the study's `min_differing` is hidden. So are other counts from which it could be worked out.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        by: The column whose levels are the arms, such as the treatment. The table has a column for each arm.
            Here and in `columns`, a term such as "cut(age, 50, 65)" can stand for a column.
        backend: "shamir" by default. With a connection, the study decides.
        where: A filter that selects the rows, such as "age >= 18" or "visit == 1".
        privacy: What the analysis may spend under differential privacy. Numbers then have noise, and none is hidden.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    if not isinstance(by, str | None):
        raise InputError(option("by") + f" takes the name of one column, not {by!r}")
    named = [by] if by else []
    if options.get("columns") is not None:
        options["columns"] = list(dict.fromkeys([*listed(options["columns"]), *named]))
    statistics = (PrivateTallies,) if is_private(sites, privacy) else STATISTICS

    if where is not None:
        options["where"] = where
    selection, named = ColumnSelection(in_given_order=True).with_terms(named)
    selection = replace(selection, named=named)
    with open_analysis(sites, statistics, backend, options, selection, privacy) as analysis:
        arguments = {"by": by, **options}
        if privacy is not None:
            arguments["privacy"] = privacy
        analysis.command = f"securefed.fed_describe(sites{as_keywords(arguments)})"
        session = analysis.session
        by = _held_everywhere(session, analysis.variable(by, "column of arms")) if by else None
        if isinstance(session, PrivateSession):
            chosen = listed(options.get("columns") or ())
            table = private.describe(
                session, by, [each for name in chosen for each in analysis.terms.get(name, [name])]
            )
        else:
            table = exact.describe(session, by)
        analysis.add(table.remarks)
        return Baseline(method="describe", by=by, arms=table.arms, cells=table.cells, **analysis.result_fields())


def _held_everywhere(session: Session, by: str) -> str:
    lacking = [site for site in session.study.site_names if by not in session.coverage.held_by(site)]
    if lacking:
        raise InputError(f"site {quoted(lacking)} lacks {by!r}, so its patients are in no arm; leave that site out")
    return by
