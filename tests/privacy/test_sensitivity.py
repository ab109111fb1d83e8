"""No row moves a statistic by more than is stated, however odd the row or the table."""

from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from securefed.aggregator.in_process import InProcessConnection
from securefed.analysis.private_table import PrivateTable
from securefed.arithmetic.nested import flatten, layout_of
from securefed.methods.describe.private_statistic import PrivateTallies
from securefed.methods.noisy import statistic as moments
from securefed.methods.noisy.statistic import PrivateMoments
from securefed.privacy.guarantee import Privacy
from securefed.privacy.mechanism import Mechanism
from securefed.protocol.question import Question
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows
from securefed.tables.study import Study
from securefed.tables.table import Table
from tests.privacy.support import DELTA

KINDS = {
    "number": ({"bounds": (-3, 7.1)}, st.sampled_from([-3, 7.1, 2.05]) | st.floats(-20, 25) | st.floats()),
    "tiny": ({"bounds": (1e-300, 3e-300)}, st.floats()),
    "binary": ({"kind": "binary"}, st.sampled_from([0, 1, np.nan])),
    "category": ({"kind": "category", "levels": list("abc")}, st.sampled_from([0, 1, 2, np.nan])),
}


@cache
def federation(kinds, most_rows=None):
    schema = {f"x{at}": KINDS[kind][0] for at, kind in enumerate(kinds)}
    statistics = {kind.name: kind.encoding for kind in (PrivateMoments, PrivateTallies)}
    columns = dict.fromkeys("abc", tuple(schema))
    return InProcessConnection(
        list("abc"),
        "masking",
        study_class=Study,
        privacy=Privacy(1, DELTA, rows_per_patient=most_rows),
        statistics=statistics,
        columns=columns,
        schema=schema,
    )


@st.composite
def neighbours(draw):
    """Return the kinds of the columns, a table, and that table with one more row anywhere."""
    kinds = tuple(draw(st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=6)))
    row = st.tuples(*(KINDS[kind][1] for kind in kinds))
    table = np.reshape(draw(st.lists(row, max_size=5)) * draw(st.sampled_from([1, 700])), (-1, len(kinds))).astype(
        float
    )
    return kinds, table, np.insert(table, draw(st.integers(0, len(table))), draw(row), axis=0)


def rows_of(kinds, values, patients=None, most_rows=None):
    coverage = Coverage.of(federation(kinds, most_rows).study)
    table = Table(tuple(coverage.variables), values, patient_labels=patients)
    return Rows(coverage, "a", table, np.ones(len(values), bool), None)


def exact(sums):
    return np.array(
        [Fraction(x) for array in flatten(sums, layout_of(zeros_like(sums))) for x in array.ravel().tolist()]
    )


def zeros_like(sums):
    if isinstance(sums, dict):
        return {name: zeros_like(own) for name, own in sums.items()}
    return [*map(zeros_like, sums)] if isinstance(sums, list) else np.zeros(np.shape(sums))


def moved(compute, kinds, *tables):
    """The squared distance, in exact arithmetic."""
    first, second = (exact(compute(rows_of(kinds, table))) for table in tables)
    return ((first - second) ** 2).sum()


@settings(max_examples=150)
@given(neighbours(), st.sampled_from([(False, False), (False, True), (True, False)]), st.data())
def test_moments_about_any_centre(case, options, data):
    statistic = PrivateMoments(1.0, "", *options, predictors=data.draw(st.sampled_from([(), ("x0",)])))
    size = len(statistic.weights(rows_of(*case[:2]).coverage).box.terms)
    centre = np.array(data.draw(st.lists(st.floats(-1, 1), min_size=size, max_size=size))) * (not statistic.pooled)
    assert moved(lambda rows: statistic.about(rows, centre), *case) <= (1 if statistic.pooled else Fraction(9, 10))


@settings(max_examples=60)
@given(neighbours(), st.sampled_from([1, 3]), st.sampled_from([1, 2, 40]), st.data())
def test_all_the_rows_of_a_patient_move_a_sum_no_further_than_one_row(case, most_rows, copies, data):
    kinds, _, table = case
    table = np.vstack([table[:8], np.repeat(table[-1:], copies, axis=0)])
    others = data.draw(st.lists(st.integers(0, 2), min_size=len(table) - copies, max_size=len(table) - copies))
    patients = np.array([*others, *[0] * copies])
    with_patient = rows_of(kinds, table, patients, most_rows)
    without_patient = with_patient.subset(patients != 0)
    without_last_row = with_patient.subset(np.arange(len(table)) < len(table) - 1)

    centred = PrivateMoments(1.0, "", third=True)
    weights = centred.weights(with_patient.coverage)
    limits = {
        PrivateTallies(1.0, "").compute: 1,
        PrivateMoments(1.0, "", pooled=True).compute: 1,
        lambda rows: centred.about(rows, np.linspace(-1, 1, len(weights.box.terms))): Fraction(9, 10),
        lambda rows: np.array(centred.centre_sums(rows)): weights.centring.sensitivity**2,
    }
    for compute, limit in limits.items():
        for neighbour in (without_patient, without_last_row):
            assert ((exact(compute(with_patient)) - exact(compute(neighbour))) ** 2).sum() <= limit


@given(neighbours())
def test_the_sums_behind_a_centre(case):
    weights = PrivateMoments(1.0, "").weights(rows_of(*case[:2]).coverage)

    assert (
        moved(lambda rows: np.array(PrivateMoments(1.0, "").centre_sums(rows)), *case)
        <= weights.centring.sensitivity**2
    )
    most = Mechanism(1, 1.0, length=25_000)
    rounding = most.sensitivity_in_steps * most.step - 1
    assert weights.centring.cost + ((0.9**0.5 + rounding) / (1 + rounding)) ** 2 <= 1


@settings(max_examples=150)
@given(neighbours(), st.booleans())
def test_tallies(case, in_arms):
    by = next((f"x{at}" for at, kind in enumerate(case[0]) if in_arms and kind in ("binary", "category")), None)
    assert moved(PrivateTallies(1.0, "", by).compute, *case) <= 1


@given(neighbours(), st.booleans(), st.floats(-100, 1e5))
def test_all_else_that_a_site_sends_follows_from_its_noisy_centre(case, third, count):
    def noisy_centre(sums, mechanism):
        return np.linspace(-1, 1, len(sums) - 1), count

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moments, "_noisy_centre", noisy_centre)
        assert moved(PrivateMoments(1.0, "", third=third).compute, *case) <= Fraction(9, 10)


@pytest.mark.parametrize(
    ("statistic", "least"), [(PrivateMoments(1.0, "", pooled=True), 0.97), (PrivateTallies(1.0, ""), 0.97)]
)
def test_the_bound_is_nearly_reached_and_holds_on_the_grid(statistic, least):
    rehearsal, table = federation(("number",) * 3), np.random.default_rng(0).uniform(-3, 7, (50, 3))
    layout = layout_of(statistic.shape(Coverage.of(study := rehearsal.study)))
    question = Question(b"", 1, statistic.name, statistic.params(), layout, False)
    mechanism = question.mechanism(study)

    def in_steps(values):
        sums, _ = PrivateTable(study, "a", Table(("x0", "x1", "x2"), values)).answer(question)
        return np.array([round(own / Fraction(mechanism.step)) for own in exact(sums)])

    distance = np.linalg.norm(in_steps(np.vstack([table, [1e9] * 3])) - in_steps(table))
    assert least < distance / mechanism.sensitivity_in_steps <= 1
