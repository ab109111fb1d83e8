"""The rules that rest on the totals of `Counts`. The coordinator applies them first, and then each site again."""

from collections.abc import Iterator, Mapping

import numpy as np

from securefed.advice import option, setting
from securefed.analysis.counts import Screened
from securefed.analysis.statistic import Statistic
from securefed.arrays import Flags
from securefed.errors import InputError, quoted
from securefed.federation import policy
from securefed.federation.history import Columns
from securefed.federation.messages import REFUSALS
from securefed.tables.coverage import Coverage

Load = tuple[int, float, str]
"""How many numbers would have been released, from how many values, and what those are."""


def check_rare_values(coverage: Coverage, screened: Screened) -> None:
    policy.check_rare_values(coverage.study, dict(zip(coverage.variables, screened.differing, strict=True)))
    if len(screened.levels) != len(coverage.levels):
        raise InputError(REFUSALS["unscreened"], "unscreened")
    least = coverage.study.rules.min_differing
    # A level that no one has gives no one away.
    if rare := coverage.name_levels(np.array([0 < people < least for people, _ in screened.levels], bool)):
        raise InputError(
            f"rule of rare values: fewer than {least} people differ from the rest of their site in {quoted(rare)}, and "
            "the sums could give their rows away; merge that level with another, declare it with "
            + option("missing")
            + ", or lower "
            + setting("min_differing"),
            "rare-values",
        )


def thin_levels(coverage: Coverage, screened: Screened, least: int) -> list[str]:
    """Name the levels that occur, but at fewer than this many sites."""
    return coverage.name_levels(np.array([0 < sites < least for _, sites in screened.levels], bool))


def in_parts(coverage: Coverage, screened: Screened, statistic: Statistic) -> InputError | None:
    """Object if a subgroup or arm that a statistic sums by itself is too small, too uneven, or at too few sites."""
    parts = statistic.subgroups()
    if parts and (screened.parts is None or screened.parts.split.parts != parts):
        raise InputError(REFUSALS["unscreened"], "unscreened")
    return screened.parts.objection(coverage, statistic.columns()) if screened.parts else None


def thin_columns(coverage: Coverage, screened: Screened, statistic: Statistic | None = None) -> InputError | None:
    """Object if fewer than `min_contributors` sites would add anything to a column, a pair, or a statistic's cell."""
    least, names = coverage.study.min_contributors, coverage.variables
    first, second, fewest = screened.thinnest
    if levels := thin_levels(coverage, screened, coverage.fewest_sites):
        what, fewest = f"{quoted(levels)} occurs", min(sites for _, sites in screened.levels if sites)
    elif (thin := np.less(screened.varying, least)).any():
        what = f"{coverage.names(thin)} varies"
    elif fewest < least:
        what = f"{names[first]!r} and {names[second]!r} both vary"
    else:
        cells = statistic.cells(coverage) if statistic else []
        fewest = min((screened.fewest_varying(coverage, at) for at in cells), default=least)
        what = "some three or four columns may all vary"
    if fewest >= least:
        return None
    return InputError(
        f"rule of contributors per cell: {what} at fewer than {least} sites, so a sum would show those sites' own "
        "statistics; leave that out, or allow it with " + option("min_contributors", max(fewest, 1)),
        "few-varying",
    )


def extreme_values(coverage: Coverage, dominated: Flags, statistic: Statistic) -> InputError | None:
    if not dominated.any():
        return None
    return InputError(
        f"rule of extreme values: one person is so far from the rest in {coverage.names(dominated)} that their whole "
        f"row could be read from {statistic.label()}; correct the value, take logarithms or leave the column out, or "
        "allow it by setting " + setting("max_row_share") + " to 1",
        "extreme-value",
    )


def equations(coverage: Coverage, column_rows: list[float], numbers: int, earlier: Mapping[Columns, int]) -> Load:
    """Add up every step of every fit in the study. Each is as many equations in the rows as it has numbers."""
    width = len(set(coverage.variables).union(*earlier))
    source = f"{max(column_rows):,.0f} rows of {width} columns, with the study's earlier fits"
    return numbers + sum(earlier.values()), float(np.mean(column_rows)) * width, source


def loads(coverage: Coverage, column_rows: list[float], numbers: int, earlier: Mapping[Columns, int]) -> Iterator[Load]:
    """Take the numbers of this analysis, and those that earlier ones released of the same statistic."""
    rows, names = f"{max(column_rows):,.0f} rows", set(coverage.variables)
    yield numbers, sum(column_rows), f"{rows} of {quoted(coverage.variables)}"
    # Many questions about a few columns each must not add up to what one about them all may not release.
    if others := {columns: size for columns, size in earlier.items() if set(columns) - names}:
        width = len(names.union(*others))
        source = f"{rows} of {width} columns, with the study's earlier analyses"
        yield numbers + sum(others.values()), float(np.mean(column_rows)) * width, source
