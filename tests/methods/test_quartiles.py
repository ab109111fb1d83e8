"""A baseline table's medians, quartiles and standardised differences."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed import deploy
from tests.support import Deployment, at_once, trial

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

KINDS = {
    "normal": lambda generator, rows: generator.normal(size=rows),
    "skewed": lambda generator, rows: generator.lognormal(size=rows),
    "whole": lambda generator, rows: generator.integers(-20, 90, rows) * 1.0,
    "mostly zero": lambda generator, rows: generator.exponential(size=rows) * (generator.random(rows) < 0.4),
}


def tables_of(kind, seed, unit=1.0, offset=0.0, rows=120):
    generator = np.random.default_rng(seed)
    return [
        pd.DataFrame({"arm": generator.integers(0, 2, rows), "x": offset + unit * KINDS[kind](generator, rows)})
        for _ in range(3)
    ]


def found(tables, **options):
    """Yield the table's quartiles for each arm and for everyone, each with the true values."""
    frame, rows = sf.fed_describe(tables, "arm", "plaintext", **options).to_frame(), pd.concat(tables)
    groups = [*(own["x"] for _, own in rows.groupby("arm")), rows["x"]]
    return zip(frame[["q1", "median", "q3"]].to_numpy(), groups, strict=True)


@settings(max_examples=30)
@given(
    st.sampled_from(list(KINDS)), st.integers(0, 99), st.sampled_from([1e-6, 0.1, 1, 1e9]), st.sampled_from([0, 1e4])
)
def test_exact_quartiles_are_numpys(kind, seed, unit, offset):
    for ours, values in found(tables_of(kind, seed, unit, offset * unit)):
        assert ours == pytest.approx(np.quantile(values, [0.25, 0.5, 0.75]), abs=1e-7 * values.std(), rel=0)


@pytest.mark.parametrize("kind", KINDS)
def test_blurred_quartiles_are_a_few_patients_from_the_pooled_ones(kind):
    for ours, values in found(tables_of(kind, 0, rows=300), blur=True):
        margin = 15 / len(values)
        low, high = (np.quantile(values, np.add([0.25, 0.5, 0.75], side * margin)) for side in (-1, 1))
        assert (low - 0.002 * values.std() <= ours).all()
        assert (ours <= high).all()


def test_standardised_differences_are_the_textbooks():
    tables = trial()
    tables[0].loc[:40, ["age", "ward"]] = None
    frame = sf.fed_describe(tables, "drug", columns=["age", "ward"]).to_frame().dropna(subset="std_difference")
    rows = pd.concat(tables)
    ages = rows.groupby("drug")["age"].agg(["mean", "var"])
    shares = rows.groupby("drug")["ward"].value_counts(normalize=True).unstack()
    expected = [
        ages["mean"].diff()[1] / np.sqrt(ages["var"].mean()),
        *(shares.diff().loc[1] / np.sqrt((shares * (1 - shares)).mean())),
    ]
    assert frame["std_difference"].tolist() == pytest.approx(expected)


def test_a_hidden_level_has_no_standardised_difference():
    tables = trial()
    tables[0].loc[:3, "ward"] = "d"
    frame = sf.fed_describe(tables, "drug", columns=["ward"]).to_frame()
    assert frame["count"].isna().any()
    assert frame[frame["count"].isna()]["std_difference"].isna().all()


def test_a_study_from_before_quartiles_still_gets_its_table(tmp_path):
    older = {"methods": [], "statistics": ["baseline counts", "baseline means"], "columns": ["arm", "x"]}
    federation = Deployment(tmp_path, "plaintext", tables=tables_of("normal", 0), **older)
    table = at_once(federation, sf.fed_describe)
    assert table.to_frame()["median"].isna().all()
    assert any("no medians" in note for note in table.notes)


def test_check_describes_every_new_statistic(tmp_path):
    federation = Deployment(tmp_path, "plaintext")
    text = "\n".join(deploy.check(federation.study, federation.keys["hub"]))
    for words in (
        "medians and quartiles",
        "log-rank: for survival curves",
        "life table:",
        "proportional hazards",
        "by a filter",
    ):
        assert words in text
