"""The remarks on what the noise, the clipping and the missing values have done to a private result."""

from collections.abc import Mapping, Sequence

import numpy as np

from securefed.analysis.profile import Profile
from securefed.array_types import Matrix
from securefed.errors import quoted
from securefed.methods.noisy.covariance import CLEAR
from securefed.methods.terms import column_or_levels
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


def about_changed_rows(profile: Profile, counts: Matrix, noise_std: float) -> list[Remark]:
    """Say how many rows were clipped, pulled in or dropped, as far as that shows through the noise.

    Args:
        counts: The noisy counts of the rows that were clipped in each column, then pulled in, and then dropped.
    """
    clear_counts = np.where(counts > CLEAR * noise_std, counts, 0)
    *clipped, pulled_in, dropped = clear_counts / max(profile.rows, counts[:-1].sum(), 1)
    remarks = _about_clipping(profile, clipped, noise_std)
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


def _about_clipping(profile: Profile, shares: Sequence[float], noise_std: float) -> list[Remark]:
    columns: list[str] = []
    for name, share in zip(profile.variables, shares, strict=True):
        if share:
            # A row counts only for its first clipped column, so later columns' shares are in addition.
            columns.append(f"{name} ({share:.1%} more)" if columns else f"{name} ({share:.1%})")
    if columns:
        return [
            warning(
                f"rows are past the bounds of {', '.join(columns)}, and clipping them can bias the result by more than "
                "its errors allow for; widen the bounds, and check that every site uses the same units"
            )
        ]
    if any(profile.coverage.schema.of(name).bounds for name in profile.variables):
        return [
            note(
                "The result describes the numbers as clipped to their bounds, and its errors allow for no bias from "
                f"that. Up to about {CLEAR * noise_std:,.0f} clipped rows in a column would not show through the noise."
            )
        ]
    return []
