"""The remarks on what the noise, the clipping and the missing values have done to a private result."""

from collections.abc import Mapping, Sequence

from securefed.analysis.profile import Profile
from securefed.analysis.terms import column_or_levels
from securefed.array_types import Matrix
from securefed.errors import quoted
from securefed.option_text import option, setting
from securefed.results.remarks import Remark, note, warning

LESS_NOISE = "spend a larger " + setting("epsilon") + ", use fewer columns, or narrow their bounds"
_NOTABLY_DROPPED = 0.5


def noisy_row_count(noise_std: float) -> Remark:
    return note(f"The count of rows has noise in it too, of about ±{noise_std:,.0f}.")


def too_few_rows(variables: Sequence[str]) -> Remark:
    return warning(
        f"the complete rows of {quoted(variables)} are too few to show through the noise, so nothing can be learned; "
        "use more rows or columns with fewer missing values, or spend a larger " + setting("epsilon")
    )


def small_sites(profile: Profile, fewest_rows: float, could_pool: bool) -> Remark:
    text = (
        f"{profile.sites_without_rows} of the {profile.sites + profile.sites_without_rows} sites seemed to have fewer "
        f"than {fewest_rows:,.0f} complete rows, too few to find their own means at this ε, and added only noise; "
        "spend a larger " + setting("epsilon")
    )
    if could_pool:
        text += ", or treat the tables as one with " + option("center", "pooled")
    return warning(text)


def about_unadjusted(unadjusted: Mapping[str, Sequence[str]]) -> list[Remark]:
    return [
        warning(
            f"{column_or_levels(name, levels)} varies too little to show through the noise, and was not adjusted for; "
            + LESS_NOISE
        )
        for name, levels in unadjusted.items()
    ]


def about_swamped(names: Sequence[str]) -> list[Remark]:
    if not names:
        return []
    return [
        warning(
            f"the noise is about as large as the variation of {quoted(names)} given the other columns, so edges there "
            "may be missing or false; " + LESS_NOISE
        )
    ]


def about_changed_rows(profile: Profile, shares: Matrix, predictors: Sequence[str]) -> list[Remark]:
    """Say how many rows were past their bounds, pulled in or dropped, as far as that shows through the noise.

    Args:
        shares: Of the rows that were past the bounds of each column, then pulled in, and then dropped.
        predictors: The columns in which a value past the bounds leaves its row out.
    """
    *past_bounds, pulled_in, dropped = shares
    remarks = _about_bounds(profile, past_bounds, predictors)
    if pulled_in:
        remarks.append(
            warning(
                f"about {pulled_in:.1%} of the rows were near the ends of so many columns that they were given less "
                "weight, which can bias the result; declare any column of 0 and 1 as binary, or widen the bounds"
            )
        )
    if dropped:
        share = dropped / (1 + dropped)
        text = f"{share:.0%} of the rows were dropped for missing values, or for cells that could not be read"
        if share > _NOTABLY_DROPPED:
            remarks.append(warning(f"about {text}; leave out the columns with the most"))
        else:
            remarks.append(note(f"About {text}."))
    return remarks


def _about_bounds(profile: Profile, shares: Sequence[float], predictors: Sequence[str]) -> list[Remark]:
    left_out: list[str] = []
    clipped: list[str] = []
    for name, share in zip(profile.variables, shares, strict=True):
        if share:
            # A row counts only for its first such column, so later columns' shares are in addition.
            columns = left_out if name in predictors else clipped
            columns.append(f"{name} ({share:.1%} more)" if columns else f"{name} ({share:.1%})")
    remedy = "widen the bounds, and check that every site uses the same units"
    remarks = []
    if left_out:
        remarks.append(
            warning(
                f"rows are past the bounds of {', '.join(left_out)} and were left out, so the result is about the "
                "patients within the bounds; " + remedy
            )
        )
    if clipped:
        remarks.append(
            warning(
                f"rows are far past the bounds of {', '.join(clipped)} and were clipped, so the errors are wider to "
                "allow for what was cut off; " + remedy
            )
        )
    return remarks
