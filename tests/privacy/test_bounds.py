"""Private intervals cover the true effect when values pass their bounds, and when patients have several rows."""

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from tests.privacy.support import DELTA
from tests.support import Deployment, at_once

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

ROWS = 10_000


def long_tailed_treatment(generator):
    x = generator.lognormal(0, 1, ROWS)
    return {"x": x, "y": 2 * x + generator.normal(0, 5, ROWS)}


def long_tailed_confounder(generator):
    confounder = generator.lognormal(0, 1, ROWS)
    x = generator.normal(size=ROWS) + confounder / 4
    return {"x": x, "c": confounder, "y": 2 * x + 3 * confounder + generator.normal(size=ROWS)}


def long_tailed_outcome(generator):
    x = generator.integers(0, 2, ROWS)
    return {"x": x, "y": generator.lognormal(0, 1, ROWS) * (1 + 2 * x * np.exp(-0.5))}


def gaussian(generator):
    x = generator.normal(size=ROWS)
    return {"x": x, "y": 2 * x + generator.normal(size=ROWS)}


def copied_visits(generator):
    patients = np.repeat(np.arange(ROWS // 8), generator.integers(1, 12, ROWS // 8))
    return {"mrn": patients, **{name: values[patients] for name, values in gaussian(generator).items()}}


def estimates(make, privacy, repeats, **options):
    for seed in range(repeats):
        generator = np.random.default_rng(seed)
        tables = [pd.DataFrame(make(generator)) for _ in range(3)]
        covariates = ["c"] if "c" in tables[0] else []
        yield sf.fed_ece(tables, "x", "y", adjustment_set=covariates, privacy=privacy, **options).effects.iloc[0]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("center", ["site", "pooled"])
@pytest.mark.parametrize(
    ("make", "settings", "largest_error"),
    [
        (long_tailed_treatment, {"bounds": {"x": (0, 8), "y": (-25, 45)}}, 0.05),
        (long_tailed_confounder, {"bounds": {"x": (-4, 6), "c": (0, 8), "y": (-12, 40)}}, 0.05),
        (long_tailed_outcome, {"bounds": {"x": (0, 1), "y": (0, 20)}}, 0.5),
        (gaussian, {"bounds": {"x": (-3, 3), "y": (-6.5, 6.5)}}, 0.02),
        (gaussian, {"bounds": {"x": (-3, 3), "y": (-2, 2)}}, 3),
        (copied_visits, {"bounds": {"x": (-4, 4), "y": (-9, 9)}}, 0.05),
        (copied_visits, {"bounds": {"x": (-4, 4), "y": (-9, 9)}, "rows_per_patient": 11}, 0.1),
    ],
)
def test_the_interval_covers_the_true_effect(make, settings, largest_error, center):
    found = pd.DataFrame(estimates(make, sf.Privacy(20, DELTA, **settings), repeats=20, center=center))
    assert ((found.ci_low < 2) & (found.ci_high > 2)).sum() >= 17
    assert found.std_error.median() < largest_error


def test_a_row_is_left_out_for_a_predictor_past_its_bounds_and_the_result_says_so():
    tables = [pd.DataFrame(long_tailed_treatment(np.random.default_rng(seed))) for seed in range(3)]
    privacy = sf.Privacy(1e8, DELTA, bounds={"x": (0, 8), "y": (-40, 60)})
    result = sf.fed_ece(tables, "x", "y", adjustment_set=[], center="pooled", privacy=privacy)
    within = pd.concat(tables).query("x <= 8")
    assert result.rows == len(within)
    assert result.effects.effect[0] == pytest.approx(np.polyfit(within.x, within.y, 1)[0], rel=1e-3)
    assert f"x ({1 - len(within) / (3 * ROWS):.1%}) and were left out" in " ".join(result.warnings)


def test_the_uncertainty_of_a_mean_allows_for_clipping():
    tables = [pd.DataFrame(long_tailed_treatment(np.random.default_rng(seed))) for seed in range(3)]
    privacy = sf.Privacy(20, DELTA, bounds={"x": (0, 8)})
    (line,) = sf.fed_describe(tables, columns=["x"], privacy=privacy).to_frame().itertuples()
    assert 0.05 < pd.concat(tables).x.mean() - line.mean < 2 * line.mean_noise


@pytest.mark.parametrize("most_rows", [None, 3, 5])
def test_a_patient_counts_as_at_most_the_stated_rows(tmp_path, most_rows):
    sizes = np.tile([1, 1, 1, 1, 2, 2, 3, 3, 4, 5], 20)
    table = pd.DataFrame({"Subject ID": np.repeat(np.arange(200), sizes), "x": 0.5, "y": 0.25})
    privacy = sf.Privacy(1e8, DELTA, bounds={"x": (0, 1), "y": (0, 1)}, rows_per_patient=most_rows)
    federation = Deployment(tmp_path, tables=[table] * 3, columns=["x", "y"], methods=["score"], privacy=privacy)
    assert sf.Study.from_json(federation.study.to_json()).privacy.rows_per_patient == most_rows
    result = at_once(federation, sf.fed_describe)
    assert result.rows == 3 * np.minimum(sizes, most_rows or 1).sum()
    assert f"count as at most {most_rows or 'one'} row" in " ".join(result.disclosure.caveats)
