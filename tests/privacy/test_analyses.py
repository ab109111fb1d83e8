"""Private effects, discovery and baseline tables: right without noise, and honest with it."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import securefed as sf
from securefed.audit import record
from tests.privacy.support import DELTA, TRIAL, covering
from tests.support import BACKENDS, findings, from_edges, quick, simulated, slow, trial

SLIGHT = sf.Privacy(1e9, DELTA)
effect_of_drug = partial(sf.fed_ece, treatment="drug", outcome="bp", adjustment_set=["age", "ward"], schema=TRIAL)


@pytest.mark.parametrize(("center", "sites"), [("site", " + C(site)"), ("pooled", "")])
@pytest.mark.parametrize("treatment", ["drug", "arm", "dose"])
def test_with_hardly_any_noise_an_effect_is_that_of_statsmodels(center, sites, treatment):
    tables = trial()
    tables[0].loc[:20, "age"] = np.nan
    pooled = pd.concat(table.assign(site=at) for at, table in enumerate(tables))
    pooled["arm"] = pd.Categorical(pooled["arm"], TRIAL["arm"]["levels"])
    fit = smf.ols(f"bp ~ {treatment} + age + ward{sites}", pooled).fit()
    terms = fit.params.index.str.startswith(treatment)
    found = effect_of_drug(tables, treatment=treatment, center=center, privacy=SLIGHT).effects
    np.testing.assert_allclose(found["effect"], fit.params[terms], atol=0.01 * fit.bse[terms].min())
    np.testing.assert_allclose(found["std_error"], fit.bse[terms], rtol=0.005)


def test_with_hardly_any_noise_a_baseline_table_is_that_of_pandas():
    tables = trial()
    tables[1].loc[:29, "age"] = np.nan
    found = sf.fed_describe(tables, "arm", schema=TRIAL, privacy=SLIGHT).to_frame().set_index(["variable", "arm"])
    for arm, rows in pd.concat(tables).groupby("arm"):
        mean, gaps = (line for _, line in found.loc[[("age", arm)]].iterrows())
        assert (mean["mean"], mean["std"]) == pytest.approx((rows["age"].mean(), rows["age"].std(ddof=0)), abs=0.01)
        assert gaps["count"] == rows["age"].isna().sum()
        assert found.loc[[("ward", arm)], "count"].tolist() == rows["ward"].value_counts().sort_index().tolist()


@pytest.mark.parametrize("center", ["site", "pooled"])
@pytest.mark.parametrize("method", ["score", "pc"])
def test_a_graph_is_learned_from_one_noisy_sum(method, center):
    tables = from_edges("ac bc cd", 8000)
    with record() as recording:
        result = sf.fed_ece(tables, "a", "d", method=method, center=center, privacy=covering(tables, 4))
    assert set(result.directed) == {("a", "c"), ("b", "c"), ("c", "d")}
    assert abs(result.effects["effect"][0] - 0.64) < 3 * result.effects["std_error"][0]
    assert [observed.statistic for observed in recording.sums] == ["private moments"]


@pytest.mark.parametrize("name", [name for name in BACKENDS if name != "plaintext"])
def test_each_secure_backend_finds_the_directions(name):
    tables = from_edges("ab bc", 20_000, noise="exponential")
    result = sf.fed_ishc(tables, quick(name), privacy=covering(tables, 20))
    assert set(result.to_networkx().edges) == {("a", "b"), ("b", "c")}


def test_sites_with_other_means_do_not_confound():
    tables = [table + 2 * at for at, table in enumerate(from_edges("ac bd", 10_000))]
    effect = partial(sf.fed_ece, tables, "a", "b", adjustment_set=[], privacy=covering(tables, 4))
    found = pd.concat(effect().effects for _ in range(5))  # one draw of the noise can pass 3 errors by chance
    assert found["effect"].abs().max() < 0.1
    assert abs(found["effect"].mean()) < 3 * found["std_error"].mean() < 0.1
    assert effect(center="pooled").effects["effect"][0] > 0.5


def test_symmetric_data_give_no_direction():
    tables = from_edges("ab bc", 20_000)
    with pytest.warns(sf.SecureFedWarning, match="hardly tell the direction"):
        assert set(sf.fed_ishc(tables, privacy=covering(tables, 4)).directions["direction"]) == {"weak"}


def test_a_category_is_held_fixed_in_discovery():
    tables = []
    for table in from_edges("ab cd", 10_000, noise="exponential"):
        ward = np.random.default_rng(0).integers(0, 3, len(table))
        tables.append(table.add(np.outer(10 * (ward == 1), [1, 0, 1, 0]) + np.outer(8 * (ward == 1), [0, 1, 0, 1])))
    privacy = covering(tables, 100)
    tables = [table.assign(ward=np.array(list("pqr"))[ward]) for table in tables]
    result = sf.fed_ishc(tables, given="ward", categorical={"ward": list("pqr")}, privacy=privacy)
    assert set(result.to_networkx().edges) == {("a", "b"), ("c", "d"), ("ward", "a"), ("ward", "c")}


@pytest.mark.parametrize("declared", [{"kind": "binary"}, {"bounds": [0, 1]}])
def test_a_rare_treatment_and_outcome_get_no_bias_and_the_robust_error(declared):
    generator = np.random.default_rng(0)
    treated = 1 * (generator.random((3, 10_000)) < 0.03)
    tables = [pd.DataFrame({"x": x, "y": 1 * (generator.random(len(x)) < 0.02 + 0.3 * x)}) for x in treated]
    fit = smf.ols("y ~ x", pd.concat(tables)).fit(cov_type="HC1")
    found = sf.fed_ece(tables, "x", "y", adjustment_set=[], schema=dict.fromkeys("xy", declared), privacy=SLIGHT)
    assert found.effects[["effect", "std_error"]].values[0] == pytest.approx([fit.params["x"], fit.bse["x"]], rel=0.01)


def test_an_unused_level_costs_the_others_nothing():
    schema = TRIAL | {"arm": {"kind": "category", "levels": ["placebo", "low", "high", "none"]}}
    with pytest.warns(sf.SecureFedWarning, match="'arm = none → bp' is left out"):
        found = effect_of_drug(trial(3000), treatment="arm", schema=schema, privacy=sf.Privacy(4, DELTA)).effects
    assert found["effect"].tolist() == pytest.approx([1, 2, np.nan], abs=0.4, nan_ok=True)


@pytest.mark.parametrize(
    ("levels", "shares", "hidden", "adjusted"),
    [
        ("pq", [0.998, 0.002], "ward", ("age",)),
        ("pqr", [0.5, 0.498, 0.002], "ward being r", ("age", "ward")),
        ("pqr", [0.002, 0.498, 0.5], "ward being p", ("age", "ward")),
    ],
)
def test_a_confounder_that_the_noise_hides_is_not_called_adjusted_for(levels, shares, hidden, adjusted):
    generator = np.random.default_rng(0)
    tables = [table.assign(ward=generator.choice(list(levels), len(table), p=shares)) for table in trial(3000)]
    schema = TRIAL | {"ward": {"kind": "binary" if len(levels) == 2 else "category", "levels": list(levels)}}
    with pytest.warns(sf.SecureFedWarning, match=f"{hidden} varies too little"):
        found = effect_of_drug(tables, schema=schema, privacy=sf.Privacy(2, DELTA))
    (conclusion,) = found.conclusions
    assert (found.effects["adjustment_set"][0], conclusion.identified) == (adjusted, False)
    assert "is not identified" in conclusion.text
    assert f"may be confounded by {hidden}, which" in conclusion.text


@pytest.mark.parametrize(("share", "codes"), [(0.05, (0, 1)), (0.2, (0, 1)), (0.5, (0, 1)), (0.7, (1, 2))])
def test_a_binary_column_that_is_given_bounds_gets_no_direction(share, codes):
    generator = np.random.default_rng(0)
    ages = generator.uniform(0, 1, (3, 10_000))
    died = ages + generator.normal(0, 0.3, ages.shape)
    died = codes[0] + (died > np.quantile(died, 1 - share))
    tables = [pd.DataFrame({"age": age, "died": own}) for age, own in zip(ages, died, strict=True)]
    with pytest.warns(sf.SecureFedWarning, match="cannot direct the edges at 'died',"):
        found = sf.fed_ishc(tables, privacy=sf.Privacy(4, DELTA, bounds={"age": (0, 1), "died": codes}))
    assert (found.directions["direction"].tolist(), found.unplaced) == (["open"], ["died"])


def test_skewed_numbers_between_0_and_1_keep_their_directions():
    tables = from_edges("ab bc", 20_000, noise="exponential")
    tables = [table / pd.concat(tables).max() for table in tables]
    found = sf.fed_ishc(tables, privacy=sf.Privacy(20, DELTA, bounds=dict.fromkeys("abc", (0, 1))))
    assert (set(found.to_networkx().edges), found.unplaced) == ({("a", "b"), ("b", "c")}, [])


def test_columns_that_the_noise_swamps_get_no_place_in_the_order():
    tables = from_edges("ab bc", 2000, noise="exponential")
    with pytest.warns(sf.SecureFedWarning, match="noise is about as large"):
        found = sf.fed_ishc(tables, privacy=sf.Privacy(4, DELTA, bounds=dict.fromkeys("abc", (-2000, 2000))))
    assert found.unplaced == ["a", "b", "c"]


def test_the_forecast_says_how_many_rows_a_site_needs():
    privacy, columns = sf.Privacy(1, DELTA, bounds={"bp": (100, 140)}), {"categorical": {"drug": [0, 1]}}
    needed = sf.forecast_noise(privacy, 4, 9000, **columns)["rows that a site needs"].max()
    small, *others = trial(3000)
    with pytest.warns(sf.SecureFedWarning, match=f"1 of the .* fewer than {needed} complete rows"):
        sf.fed_ece([small[:10], *others], "drug", "bp", adjustment_set=[], privacy=privacy, **columns)


@pytest.mark.parametrize("epsilon", slow((1,), (4,)))
@pytest.mark.filterwarnings("ignore:rows are .*past the bounds")  # among so many noisy counts, one may be large
def test_intervals_cover_and_the_forecast_is_right(epsilon):
    """The columns are independent, with bounds at 3 standard deviations, as the forecast assumes."""
    generator, names, scores, errors = np.random.default_rng(0), list("abcdef"), [], []
    privacy = sf.Privacy(epsilon, DELTA, bounds=dict.fromkeys(names, (-3, 3)))
    for _ in range(60):
        tables = [pd.DataFrame(generator.uniform(-(3**0.5), 3**0.5, (3000, 6)), columns=names) for _ in range(3)]
        found = sf.fed_ece(tables, names[:3], names[3:], adjustment_set=[], privacy=privacy).effects
        scores += (found["effect"] / found["std_error"]).tolist()
        errors += found["effect"].tolist()
    assert 0.92 <= np.mean(np.abs(scores) < 1.96) <= 0.98
    forecast = sf.forecast_noise(privacy, 3, 9000).set_index("analysis").loc["effect"]
    assert np.std(errors) == pytest.approx(np.hypot(forecast["noise"], forecast["sampling error"]), rel=0.12)


def test_a_baseline_table_states_its_noise_as_forecast():
    tables, privacy, exact = trial(2000), sf.Privacy(1, DELTA), sf.Privacy(1e12, DELTA)
    found, true = (sf.fed_describe(tables, "ward", schema=TRIAL, privacy=own).to_frame() for own in (privacy, exact))
    both = found.merge(true, on=["variable", "level", "arm"], suffixes=("", " true"))
    for column in ("count", "mean", "std"):
        assert 0.6 < ((both[column] - both[f"{column} true"]) / both[f"{column}_noise"]).std() < 1.4
    forecast = sf.forecast_noise(privacy, 4, 8000, schema=TRIAL, columns=[name for name in TRIAL if name != "ward"])
    assert forecast["noise"][0] == pytest.approx(found.query("variable == 'sex'")["count_noise"].min(), rel=1e-3)


@pytest.mark.parametrize("analysis", [effect_of_drug, partial(sf.fed_describe, schema=TRIAL)])
@pytest.mark.filterwarnings("ignore:.*(check the column's unit|added only noise):securefed.SecureFedWarning")
def test_a_site_in_other_units_shows_as_clipping(analysis):
    tables = trial(2000)
    tables[2]["age"] *= 12
    with pytest.warns(sf.SecureFedWarning, match=r"past .* bounds.*same units"):
        analysis(tables, privacy=sf.Privacy(4, DELTA))


def test_a_small_site_sits_out_and_the_result_says_so():
    tables = [*trial(4000, 3), trial(3, 1)[0]]
    with pytest.warns(sf.SecureFedWarning, match="1 of the 4 sites seemed to have fewer than"):
        assert effect_of_drug(tables, privacy=sf.Privacy(2, DELTA)).effects["effect"].notna().all()


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_too_few_rows_give_no_number():
    tables, privacy = trial(20), sf.Privacy(0.5, DELTA)
    result = effect_of_drug(tables, privacy=privacy)
    assert result.effects[["effect", "std_error"]].isna().all(axis=None)
    assert "too few to show through the noise" in " ".join(result.warnings)
    with pytest.raises(sf.InputError, match="no graph can be learned"):
        sf.fed_ece(tables, "dose", "bp", schema=TRIAL, privacy=privacy)


@pytest.mark.parametrize("analysis", [sf.fed_ishc, partial(sf.fed_ece, treatment="x0", outcome="x1")])
def test_a_covariance_that_the_noise_made_indefinite_gives_a_warning_and_no_crash(analysis):
    tables = [table.assign(copy=table["x0"]) for table in simulated(size=8, rows=2000)[1]]
    with pytest.warns(sf.SecureFedWarning) as caught:
        analysis(tables, privacy=covering(tables, 1))
    assert "the noise is about as large as the variation" in " ".join(str(own.message) for own in caught)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "logistic", "outcome": "died"}, "model='logistic' cannot be private"),
        ({"errors": "robust"}, "errors='robust' cannot be private"),
        ({"by": "sex"}, "by= cannot be private"),
        ({"one_sum": True}, "one_sum=True cannot be private"),
        ({"pairwise": True}, "pairwise=True cannot be private"),
        ({"method": "vote", "adjustment_set": None}, "method='vote' cannot be private"),
        ({"backend": "plaintext"}, "plaintext"),
        ({"min_rows": 50}, "leave min_rows= out"),
        ({"schema": TRIAL | {"age": {"kind": "number"}}}, "'age'.*bounds"),
        ({"schema": None}, "bounds"),
    ],
)
def test_what_cannot_be_private_is_refused_by_name_before_any_sum(options, cause):
    with record() as recording, pytest.raises(sf.SecureFedError, match=cause):
        effect_of_drug(trial(), privacy=SLIGHT, **options)
    assert recording.sums == []


class Rows(sf.Statistic):
    name = "rows"

    @classmethod
    def describe(cls, coverage):
        return "the number of rows"

    def shape(self, coverage):
        return 0

    def compute(self, rows):
        return len(rows)


@pytest.mark.parametrize(
    "run",
    [
        *(partial(sf.fed_ishc, method=method) for method in ("entropy", "ishc", "hc")),
        partial(sf.fed_ishc, outliers="trim"),
        partial(sf.ask, statistic=Rows()),
    ],
)
def test_other_methods_are_refused_by_name(run):
    with pytest.raises(sf.InputError, match="cannot be private yet"):
        run(tables := from_edges("ab"), privacy=covering(tables, 1))


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
@pytest.mark.parametrize("analysis", [sf.fed_ishc, sf.fed_describe, partial(sf.fed_ece, treatment="a", outcome="b")])
def test_a_saved_result_keeps_its_guarantee(tmp_path, analysis):
    result = analysis(tables := from_edges("ab", 3000), privacy=covering(tables, 3))
    for ending in ("json", "html"):
        result.save(tmp_path / f"result.{ending}")
    loaded = sf.load_result(tmp_path / "result.json")
    assert (findings(loaded), loaded.disclosure.privacy) == (findings(result), result.disclosure.privacy)
    assert "ε = 3 and δ = 1e-06" in (tmp_path / "result.html").read_text("utf-8")
