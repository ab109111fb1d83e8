"""Effects for single people, from AIPW's models of the outcome."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import securefed as sf
from securefed.cli import main
from securefed.methods.regression import shrinkage

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def hospitals(rows=800, seed=0, sites=3):
    """The sites differ in their patients' ages and in their baselines. Columns that start with "true" hold effects."""
    generator, tables = np.random.default_rng(seed), []
    for site in range(sites):
        age = generator.normal(55 + 5 * site, 10, rows)
        ward = generator.choice(["a", "b", "c"], rows, p=[0.5, 0.3, 0.2])
        z = (age - 60) / 10
        t = 1 * (generator.logistic(size=rows) < 0.5 * z)
        table = pd.DataFrame({"site": site, "age": age, "ward": ward, "crp": generator.lognormal(size=rows), "t": t})
        table["true"] = 1 + z + 2 * (ward == "b")
        table["true_curved"] = z**2
        table["true_risk"] = expit(-0.5 - 0.5 * z + (ward == "b")) - expit(-1 + z)
        baseline = 3 * site + z + generator.normal(size=rows)
        table["y"], table["curved"] = baseline + t * table["true"], baseline + t * table["true_curved"]
        table["event"] = 1 * (generator.random(rows) < expit(-1 + z) + t * table["true_risk"])
        tables.append(table)
    return tables


def aipw(tables, outcome="y", covariates=("age", "ward"), **options):
    return sf.fed_ece(tables, "t", outcome, "plaintext", adjustment_set=list(covariates), model="aipw", **options)


def distance(found, expected):
    return np.sqrt(np.mean(np.square(np.asarray(found) - np.asarray(expected))))


@pytest.fixture(scope="module")
def result():
    return aipw(hospitals())


@pytest.fixture(scope="module")
def everyone():
    return pd.concat(hospitals(), ignore_index=True)


def test_without_shrinkage_the_slopes_are_those_of_statsmodels(monkeypatch, everyone):
    monkeypatch.setattr(shrinkage, "shrunk", lambda slopes, *_: slopes)
    result = aipw(hospitals(), covariates=["age", "ward", "log(crp)"], splines=False)
    control, treated = (
        smf.ols("y ~ C(site) + age + ward + np.log(crp)", arm).fit().predict(everyone.assign(site=0))
        for _, arm in everyone.groupby("t")
    )
    expected = treated - control - (treated - control).mean() + result.effects["effect"][0]
    np.testing.assert_allclose(result.individual_effects(everyone), expected, atol=1e-8)


def test_a_logistic_model_is_close_to_statsmodels():
    tables = hospitals(3000)
    rows, result = pd.concat(tables, ignore_index=True), aipw(tables, "event", splines=False)
    control, treated = (smf.logit("event ~ age + ward", arm).fit(disp=0).predict(rows) for _, arm in rows.groupby("t"))
    found = result.individual_effects(rows)
    assert distance(found, treated - control) < 0.015
    assert found.mean() == pytest.approx(result.effects["effect"][0], abs=0.003)


@pytest.mark.parametrize("blur", [False, True])
@pytest.mark.parametrize(
    ("outcome", "truth", "limit"), [("y", "true", 0.15), ("curved", "true_curved", 0.45), ("event", "true_risk", 0.06)]
)
def test_true_effects_are_found(everyone, outcome, truth, limit, blur):
    assert distance(aipw(hospitals(), outcome, blur=blur).individual_effects(everyone), everyone[truth]) < limit


def test_useless_covariates_invent_little_variation(monkeypatch):
    generator, names = np.random.default_rng(0), [f"x{number}" for number in range(20)]
    rows = pd.DataFrame(generator.normal(size=(300, 20)), columns=names).assign(t=generator.integers(2, size=300))
    rows["y"] = rows["t"] + rows[names].sum(axis=1) + generator.normal(size=300)
    tables = [rows[site::3] for site in range(3)]
    shrunk = aipw(tables, covariates=names).individual_effects(rows)
    monkeypatch.setattr(shrinkage, "shrunk", lambda slopes, *_: slopes)
    assert aipw(tables, covariates=names).individual_effects(rows).std() > 1.5 * shrunk.std()


def test_rows_keep_their_places(result):
    people = pd.DataFrame({"WARD": ["a", "b", None, "a", None], "age": [40, 60, 50, np.nan, np.nan]}, list("vwxxz"))
    found = result.individual_effects(people)
    assert found.index.equals(people.index)
    assert list(found) == pytest.approx([-1, 3, np.nan, np.nan, np.nan], abs=0.3, nan_ok=True)
    assert result.individual_effects(people[1:2]).item() == pytest.approx(found["w"])


def test_a_file_is_read_as_a_site_reads_it(result, tmp_path):
    (path := tmp_path / "own.csv").write_text("years;ward\n40,5;a\n;\n-9;b\n60;B\n")
    found = result.individual_effects(path, rename={"years": "age"}, missing=[-9])
    expected = result.individual_effects(pd.DataFrame({"age": [40.5, None, None, 60], "ward": list("aabb")}))
    pd.testing.assert_series_equal(found, expected)


def test_a_saved_result_gives_the_same_effects(everyone, tmp_path, capsys):
    result = aipw(hospitals(), "event", ["age", "merge(ward, a + c)", "log(crp)"])
    result.save(saved := tmp_path / "result.json")
    expected = result.individual_effects(everyone)
    pd.testing.assert_series_equal(sf.load_result(saved).individual_effects(everyone), expected)

    everyone.to_csv(own := tmp_path / "own.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(saved), str(own)])
    header, *lines = capsys.readouterr().out.splitlines()
    assert header == "row,effect"
    assert [float(line.split(",")[1]) for line in lines] == pytest.approx(list(expected))


def test_subgroups_have_their_own_models(everyone):
    result = aipw(hospitals(), covariates=["age"], by="ward")
    found = result.individual_effects(everyone[["age", "ward"]])
    assert distance(found, everyone["true"]) < 0.25
    assert list(found.groupby(everyone["ward"]).mean()) == pytest.approx(list(result.effects["effect"]))


def test_each_arm_and_outcome_has_a_column(everyone):
    result = sf.fed_ece(hospitals(), "ward", ["y", "curved"], "plaintext", adjustment_set=["age"], model="aipw")
    found = result.individual_effects(everyone)
    assert list(found) == ["ward = b on y", "ward = c on y", "ward = b on curved", "ward = c on curved"]
    assert list(found.mean()) == pytest.approx(list(result.effects["effect"]))


@pytest.mark.parametrize("outcome", ["y", "event"])
def test_without_covariates_everyone_has_the_average_effect(everyone, outcome):
    result = aipw(hospitals(), outcome, [])
    assert list(result.individual_effects(everyone[:3])) == pytest.approx([result.effects["effect"][0]] * 3)


def test_a_level_that_no_one_had_gets_no_effect(everyone):
    found = aipw(hospitals(), where="ward != 'c'").individual_effects(everyone)
    assert found.isna().equals(everyone["ward"] == "c")


def test_the_intercept_does_not_show_the_mean_of_a_site_that_was_left_out():
    tables = hospitals(sites=4)
    tables[3] = tables[3].query("t == 0")
    result = aipw(tables)
    assert "Effects for single people may all be off" in " ".join(result.notes)
    assert result.individual_effects(pd.concat(tables)).mean() == pytest.approx(result.effects["effect"][0])


def test_clear_errors(result, everyone):
    with pytest.raises(sf.InputError, match="model='aipw'"):
        sf.fed_ece(hospitals(), "t", "y", "plaintext", adjustment_set=["age"]).individual_effects(everyone)
    with pytest.raises(sf.InputError, match="unknown column 'ward'"):
        result.individual_effects(everyone[["age"]])
    with pytest.raises(sf.InputError, match="none of the levels"):
        result.individual_effects(everyone.assign(ward="d"))
    open_graph = [("t", "y"), ("y", "t")]
    with pytest.raises(sf.InputError, match="leaves the effect open"):
        sf.fed_ece(hospitals(), "t", "y", "plaintext", graph=open_graph, model="aipw").individual_effects(everyone)


def test_old_and_damaged_results(result, everyone, tmp_path):
    def loaded(document):
        (path := tmp_path / "result.json").write_text(json.dumps(document))
        return sf.load_result(path)

    old = result.to_dict()
    del old["details"]["outcome_models"], old["details"]["covariates"]
    with pytest.raises(sf.InputError, match="earlier version"):
        loaded(old).individual_effects(everyone)

    damaged = result.to_dict()
    damaged["details"]["outcome_models"][0]["terms"][0][0] = "print(age)"
    with pytest.raises(sf.InputError, match="print"):
        loaded(damaged).individual_effects(everyone)
    damaged["details"]["outcome_models"][0]["terms"].pop()
    with pytest.raises(sf.SecureFedError, match="one slope for each term"):
        loaded(damaged)
