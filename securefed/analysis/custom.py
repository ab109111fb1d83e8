"""`ask` and `open_session`, with which users sum statistics of their own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from securefed.analysis.analysis import Analysis
from securefed.analysis.column_selection import ColumnSelection
from securefed.analysis.opening import open_analysis
from securefed.analysis.registry import check_definition
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend
from securefed.errors import InputError
from securefed.names import listed
from securefed.results.result import Result


def ask(sites: Any, statistic: Statistic, backend: str | Backend | None = None, **options: Any) -> Result:
    """Sum one statistic over the sites, and return the total as a table, with a record of what was disclosed.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        statistic: An instance of a `Statistic`, with its parameters.
        backend: "shamir" by default. With a connection, the study decides.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    if not isinstance(statistic, Statistic):
        raise InputError(f"ask takes an instance of a securefed.Statistic, with its parameters, not {statistic!r}")
    check_definition(type(statistic))
    named = listed(statistic.columns())
    selection = ColumnSelection(named, only_named=bool(named), in_given_order=True)
    privacy = options.pop("privacy", None)
    with open_analysis(sites, [type(statistic)], backend, options, selection, privacy) as analysis:
        analysis.command = f"securefed.ask(sites, {statistic!r:.200})"
        total = analysis.sum(statistic)
        return analysis.result(statistic.name, statistic.tabulate(total, analysis.coverage))


def open_session(
    sites: Any, statistics: Sequence[type[Statistic]], backend: str | Backend | None = None, **options: Any
) -> AbstractContextManager[Analysis]:
    """Start an analysis of your own, in a `with` block, that makes several sums on the same rows.

    `statistics` lists the classes of statistic that it may sum. The other arguments are as in `ask`.
    """
    privacy = options.pop("privacy", None)
    return open_analysis(sites, listed(statistics), backend, options, ColumnSelection(in_given_order=True), privacy)
