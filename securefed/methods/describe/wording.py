"""The warnings and notes that a baseline table can carry."""

from securefed.errors import InputError
from securefed.option_text import setting
from securefed.results.remarks import Remark, note, warning

BLURRED_SIZES = note(
    "The arms' sizes are blurred too, since exact ones were released before for nearly the same patients."
)
ROUGH_QUARTILES = note(
    "Medians and quartiles come from counts in bins, so that none is a single patient's value. Each may be a few "
    "patients away from the pooled one."
)
NO_QUARTILES = note("There are no medians or quartiles, since this study does not allow the statistic 'baseline bins'.")
TOO_FEW_ROWS = warning("the rows are too few to show through the noise; spend a larger " + setting("epsilon"))


def hidden_mean(name: str, objection: InputError) -> Remark:
    return note(f"The mean of {name} is hidden, by the " + objection.advice + ".")


def hidden_means_of_arms(name: str, objection: InputError) -> Remark:
    return note(f"The arms' means of {name} are hidden, by the " + objection.advice + ".")


def blurred_means(standard_errors: float) -> Remark:
    return note(
        f"Blurring moves each mean from the pooled one by about {standard_errors:.1g} standard errors, and each count "
        "within an arm by about 2 people."
    )


def rows_in_no_arm(rows: float, by: str) -> Remark:
    return note(f"About {rows:,.0f} rows are in no arm, because {by} is missing or is none of its declared levels.")


def clipped(name: str, share: float) -> Remark:
    return warning(
        f"about {share:.1%} of {name} is past its bounds, so its mean and SD are less certain, as their ± shows; "
        "widen the bounds, and check that every site uses the same units"
    )
