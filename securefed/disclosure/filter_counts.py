"""Blurs the number of rows that a filter selects, if the exact number would give away a few changed patients.

The attack. Count the patients with "hiv == 1", wait until a site adds one patient, and count again.

The check. A filter's count is an exact number about each of its columns, over the whole table. So `ExactNumbers`
decides, from counts of the whole tables that were summed before. If some site finds the number unsafe, that site adds
noise to every count of rows or patients that it sends. Every patient is still in the analysis.

While the count is blurred, nothing else may show whether the selected rows have changed. So no other number is exact,
and missing values are counted among all the rows.
"""

import numpy as np
from scipy.special import ndtr

from securefed.array_types import Flags
from securefed.disclosure.blurring import COUNT_NOISE, CountNoise
from securefed.disclosure.exact_numbers import ExactNumbers
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.table_secret import TableSecret
from securefed.tables.noise import noise_labels
from securefed.tables.rows import CountOffset, Rows


def offset(
    whole: Rows, unfiltered: PatientFlow, used: Flags, secret: TableSecret, exact_numbers: ExactNumbers
) -> CountOffset | None:
    """Return what this site adds to its counts, or None if they may be exact.

    Args:
        whole, unfiltered: All the site's rows of the filter's columns, and their counts over all the sites.
        used: Marks the rows that the question uses.
    """
    allowed = [exact_numbers.allow_filter(whole, unfiltered, name) for name in whole.columns]
    if all(allowed):
        return None
    # The same rows get the same noise, however the filter is worded.
    labels = noise_labels("", range(4), f"{unfiltered.seed} {secret.fingerprint_of_rows(used)}")
    blur = CountNoise(secret, share=1 / len(whole.coverage.study.sites))
    noise = blur.count_noise(labels[:2]) * [1, unfiltered.most_rows]
    # Rounding at random keeps the noise even if each site's share is far below one person.
    uniform = ndtr(blur.count_noise(labels[2:], is_shared=False) / COUNT_NOISE)
    patients, further_rows = np.floor(noise + uniform).astype(int).tolist()

    in_use = secret.table.patients.count(used)
    repeats = int(used.sum()) - in_use
    return CountOffset(max(patients, 1 - in_use) if in_use else 0, max(further_rows, 1 - repeats) if repeats else 0)
