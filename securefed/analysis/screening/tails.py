"""The sum by which a site learns whether a value that stands out among its own rows does so among all the rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Matrix
from securefed.disclosure.extreme_values import ROUGHNESS, own_tail
from securefed.disclosure.rule import Tail
from securefed.protocol.total import Total
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.questions import TAILS
from securefed.tables.rows import Rows, without_farthest

# Sixth powers span more orders of magnitude than an encoding can hold. So each sum has three entries, with these
# units, and a site puts its value into the one entry that suits its size.
_BANDS = 2.0 ** np.array([-400, 0, 400])


class Tails(Statistic):
    """Sums of the second, fourth and sixth powers of some columns' deviations from each site's mean.

    Each site leaves its farthest value out, so that the total does not reveal how large an extreme value is.
    """

    name = TAILS
    encoding = Encoding(2.0**240, 2.0**-260)
    is_screening = True

    names: tuple[str, ...]
    partial_sites: bool
    with_centres: bool
    """Also sum what gives a rough mean over all sites, for an analysis that measures values from that mean."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "if a value stands out at some site: that column's sums of powers and, for some analyses, its mean, all "
            "without each site's farthest value. These cost no budget"
        )

    def label(self) -> str:
        return "sums of powers of the columns in which a value stands out"

    def columns(self) -> tuple[str, ...]:
        return self.names

    def takes_partial_sites(self) -> bool:
        return self.partial_sites

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        return {
            "powers": np.zeros((len(self.names), 3, len(_BANDS))),
            "centres": np.zeros((len(self.names) if self.with_centres else 0, 2)),
        }

    def compute(self, rows: Rows) -> dict[str, Any]:
        sums = self.shape(rows.coverage)
        for place, name in enumerate(self.names):
            if name not in rows.columns:
                continue
            in_bands = own_tail(rows, name)[:, None] / _BANDS
            sums["powers"][place] = np.where((in_bands >= 2.0**-200) & (in_bands < 2.0**200), in_bands, 0)
            if self.with_centres and len(rows.patients_present(name)) > 2:
                sums["centres"][place] = _rough_centre(rows, name)
        return sums

    def read(self, total: Total, coverage: Coverage) -> tuple[Tail, ...]:
        centres: list[float | None] = [None] * len(self.names)
        if self.with_centres:
            centres = [float(values / weights) if weights else None for values, weights in total.value["centres"]]
        power_sums = (total.value["powers"] * _BANDS).sum(axis=2)  # not by BLAS: every party must get the same bits
        return tuple(
            Tail(coverage.variables.index(name), tuple(powers.tolist()), centre)
            for name, powers, centre in zip(self.names, power_sums, centres, strict=True)
        )


def _rough_centre(rows: Rows, name: str) -> Matrix:
    """Return the sum and the number of the values of all patients but the farthest.

    Both get noise. Otherwise this total, subtracted from a baseline table's, would give the values that are left out.
    """
    others = without_farthest(rows.present(name), rows.patients_present(name))
    shift, scale = rows.blur.count_noise(noise_labels(name, range(2), "centre"), is_shared=False)
    return np.asarray(np.array([others.sum() + 3 * shift * others.std(), len(others)]) * np.exp(ROUGHNESS * scale))
