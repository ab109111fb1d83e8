"""The counts that go with a fit: of rows, patients and events, overall and in each arm.

They are exact even if totals are blurred, unless an exact count was sent before for nearly the same patients. The
difference of the two would then reveal a patient, so the count is blurred.
"""

from typing import Any

import numpy as np

from securefed.array_types import Matrix
from securefed.methods.regression.model import Model
from securefed.methods.regression.sample import Sample
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.rows import Rows, not_allowed


def zeros(model: Model, coverage: Coverage) -> dict[str, Any]:
    counted: dict[str, Any] = dict.fromkeys(("rows", "patients", "sites", "events", "blurred counts"), 0)
    return counted | zeros_by_arm(model, coverage) | ({"several spells": 0} if model.start else {})


def zeros_by_arm(model: Model, coverage: Coverage) -> dict[str, Any]:
    if not model.counts_arms:
        return {}
    return dict.fromkeys(("patients by arm", "events by arm"), np.zeros(coverage.level_count(model.treatment)))


def of_site(model: Model, sample: Sample, rows: Rows) -> dict[str, Any]:
    counts: dict[str, Any] = zeros(model, rows.coverage) | {"sites": 1}
    used = []
    for_sizes: Matrix = np.full(len(sample.outcome), rows.count / len(rows))
    if model.subgroup:
        used.append(rows.blur.for_exact_count(model.subgroup[0]))
        for_sizes = used[-1].values[sample.marked]
    counts["rows"] = for_sizes.sum()
    counts["patients"] = sample.patients.first(for_sizes).sum() if model.subgroup else rows.patient_count

    events = model.outcome_values(rows)[sample.marked]
    has_events = not model.kind.is_least_squares or model.event is not None or rows.has_levels(model.outcome)
    if has_events:
        used.append(rows.blur.for_exact_count(*model.effect_columns))
        counts["events"] = float(used[-1].values[sample.marked] @ events)

    if model.counts_arms:
        if not rows.has_levels(model.treatment):
            raise not_allowed("only a treatment with levels has arms")
        in_arms = np.equal.outer(rows[model.treatment][sample.marked], range(len(counts["patients by arm"])))
        used.append(rows.blur.for_exact_count(model.treatment))
        counts["patients by arm"] = sample.patients.first(used[-1].values[sample.marked]) @ sample.patients.sum(in_arms)
        if has_events:
            used.append(rows.blur.for_exact_number(*model.effect_columns))
            counts["events by arm"] = (used[-1].values[sample.marked] * events) @ in_arms

    if sample.start is not None and sample.time is not None:
        is_so = sample.patients.have_several_spells(sample.start, sample.time, events > 0)
        (counts["several spells"],) = rows.blur.presence(np.array([is_so]), noise_labels(model.outcome, [0], "spells"))
    return counts | {"blurred counts": any(weights.variances.any() for weights in used)}
