"""Blurred totals: every patient counts, effects equal the pooled ones, and subtracting gives no one's row."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import example, given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed import deploy
from securefed.audit import record
from securefed.methods.regression.families import FAMILIES
from securefed.methods.regression.sample import Sample
from securefed.methods.regression.site_fit import fit_alone
from securefed.tables.grouping import Patients
from tests.support import EXACT, Deployment, at_once, findings, from_edges, trial

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

COLUMNS = ["age", "drug", "dose", "bp", "died", "days", "visits", "sex", "arm"]
LEVELS = {"sex": ["F", "M"], "arm": ["placebo", "low", "high"]}


def deployed(folder, tables=None, **settings):
    """The sites read frames, which a test can then replace."""
    tables = [table[COLUMNS] for table in trial()] if tables is None else tables
    names = "abcdef"[: len(tables)]
    levels = {name: own for name, own in LEVELS.items() if name in tables[0]}
    federation = Deployment(folder, "plaintext", names, columns=list(tables[0]), categorical=levels, **settings)
    federation.tables = dict(zip(names, tables, strict=True))
    return federation


def effect(outcome="died", treatment="drug", **options):
    return partial(sf.fed_ece, treatment=treatment, outcome=outcome, **{"adjustment_set": ["age"]} | options)


def pooled(federation, analysis):
    held = federation.study.holding
    return analysis(federation.tables, backend="plaintext", categorical={n: LEVELS[n] for n in LEVELS if n in held})


def distance(result, reference):
    """In the reference's standard errors."""
    ours, theirs = result.effects, reference.effects
    return ((ours["effect"] - theirs["effect"]) / theirs["std_error"]).abs().max()


def admit(federation, site, count, **values):
    new = trial(count, 1, seed=count)[0].assign(**values)[federation.tables[site].columns]
    federation.tables[site] = pd.concat([federation.tables[site], new], ignore_index=True)


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize(
    "analysis",
    [
        effect("bp"),
        effect("bp", center="pooled", errors="classical"),
        effect(),
        effect(model="logistic"),
        effect("visits", model="poisson", time="days"),
        effect(model="cox", time="days"),
        effect("bp", model="aipw"),
        effect(model="aipw", treatment="arm", splines=False),
        effect("bp", treatment="arm", by="sex"),
        effect(model="logistic", one_sum=True),
        effect(["bp", "died", "visits"]),
    ],
)
def test_a_corrected_effect_equals_the_pooled_one(tmp_path, analysis):
    federation = deployed(tmp_path)
    result, reference = at_once(federation, analysis), pooled(federation, analysis)
    assert 0 < distance(result, reference) < 0.06
    assert result.effects["std_error"].tolist() == pytest.approx(reference.effects["std_error"].tolist(), rel=0.08)
    assert result.effects["rows"].tolist() == reference.effects["rows"].tolist()
    assert (result.rows, result.dropped, result.left_out, result.sites) == (1200, 0, 0, 4)
    outcome = analysis.keywords["outcome"]
    assert result.events == (pd.concat(federation.tables)[outcome].sum() if outcome in ("died", "visits") else None)
    assert sum("from the pooled one" in note for note in result.notes) == 1


def test_with_splines_in_each_of_three_arms_aipw_stays_near_the_pooled_effect(tmp_path):
    """The correction is linear in the weights, so what remains grows with the number of fitted terms."""
    federation, analysis = deployed(tmp_path), effect(model="aipw", treatment="arm")
    result = at_once(federation, analysis)
    assert "natural splines of age" in " ".join(result.notes)
    assert 0 < distance(result, pooled(federation, analysis)) < 0.15


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson", "cox"])
def test_a_weight_counts_as_so_many_copies_of_a_row(family):
    (table,) = trial(200, 1)
    generator = np.random.default_rng(0)
    copies, times = generator.integers(1, 4, 200), generator.random(200)
    design = table[["drug", "age"]].to_numpy(float) / [1, 10]
    outcome = table[{"linear": "bp", "poisson": "visits"}.get(family, "died")].to_numpy(float)
    sample = Sample(
        design, outcome, 1.0 * copies, np.ones(200, bool), Patients(200), times if family == "cox" else None
    )
    coefficients, _ = fit_alone(FAMILIES[family], sample, 1e-12)
    design, outcome, times = (np.repeat(own, copies, axis=0) for own in (design, outcome, times))
    if family == "cox":
        fitted = sm.PHReg(times, design, outcome, ties="breslow").fit()  # the copies of a row are no ties
        variances = fitted.cov_params()
    else:
        kinds = {"linear": sm.families.Gaussian, "logistic": sm.families.Binomial, "poisson": sm.families.Poisson}
        fitted = sm.GLM(outcome, sm.add_constant(design, prepend=False), kinds[family]()).fit(scale=1)
        variances = fitted.cov_params()[:2, :2]
    assert coefficients == pytest.approx(fitted.params[:2], rel=1e-5)
    assert np.linalg.inv(FAMILIES[family].evaluate(sample, coefficients).information) == pytest.approx(
        variances, rel=1e-4
    )


def test_a_table_of_all_pairs_is_not_corrected_and_its_intervals_are_wider(tmp_path):
    tables = from_edges("xy yz", 60)
    analysis = partial(sf.fed_ece, treatment=["x", "y"], outcome=["y", "z"], errors="classical")
    with record() as recording:
        result = analysis(tables, blur=True)
    assert not any(observed.params.get("corrects") for observed in recording.sums)
    assert (result.effects["std_error"] / analysis(tables).effects["std_error"]).mean() > 1.03
    assert "which its interval includes" in " ".join(result.notes)


@pytest.mark.parametrize(
    "analysis",
    [
        *(
            partial(sf.fed_ishc, method=method, columns=["age", "dose", "bp"])
            for method in ("tensor", "entropy", "ishc")
        ),
        partial(sf.fed_ishc, columns=["age", "dose", "bp", "arm"], given="arm"),
        partial(sf.fed_ece, treatment="dose", outcome="bp", method="vote", columns=["age", "dose", "bp"]),
        effect("bp", treatment="dose", one_sum=True),
        effect(model="cox", time="days"),
        effect("bp", model="aipw"),
        partial(sf.fed_describe, by="drug"),
    ],
)
def test_no_built_in_total_is_exact_but_those_of_counts(analysis):
    with record() as recording:
        analysis([table[COLUMNS] for table in trial()], backend="plaintext", blur=True)
    for observed in recording.sums:
        if observed.statistic not in ("flow", "edge votes"):
            exact = np.sum([observed.as_vector(own) for own in observed.without_weights()], axis=0)
            is_fraction = np.abs(exact - np.rint(exact)) > 1e-6
            assert not np.isclose(observed.flat_total, exact, 1e-9, 0).all(), observed.statistic
            assert not np.isclose(observed.flat_total, exact, 1e-9, 0)[is_fraction].any(), observed.statistic


@pytest.mark.parametrize("analysis", [effect(model="logistic"), partial(sf.fed_describe, by="drug")])
def test_a_repeated_question_gets_the_same_answer_for_nothing_however_the_table_is_saved(tmp_path, analysis):
    federation = deployed(tmp_path)
    first = at_once(federation, analysis)
    federation.tables["b"] = federation.tables["b"].sample(frac=1, random_state=0)[COLUMNS[::-1]].assign(note=1.5)
    again = at_once(federation, analysis)
    assert (findings(again), again.disclosure.budget) == (findings(first), first.disclosure.budget)
    assert findings(analysis(trial(), blur=True)) == findings(analysis(trial(), blur=True))


def weights_in(federation, analysis):
    with record() as recording:
        at_once(federation, analysis)
    return {site: np.log(rows.weights) for site, rows in recording.sums[-1].rows.items()}


def test_weights_are_secret_shared_between_related_questions_and_new_after_any_update(tmp_path):
    (tmp_path / "other").mkdir()
    federation = deployed(tmp_path)
    first, related = weights_in(federation, effect("bp")), weights_in(federation, effect("bp", adjustment_set="dose"))
    other_keys = weights_in(deployed(tmp_path / "other", seed=1), effect("bp"))
    admit(federation, "b", 1)
    updated = weights_in(federation, effect("bp"))
    assert np.corrcoef(first["a"], related["a"])[0, 1] > 0.4
    assert max(abs(np.corrcoef(first["a"], other["a"])[0, 1]) for other in (other_keys, updated)) < 0.25


def test_a_follow_up_keeps_every_death(tmp_path):
    final, analysis = [table[COLUMNS] for table in trial()], effect(model="cox", time="days")
    early = [table.assign(died=table.died * (table.days <= 26), days=table.days.clip(upper=26)) for table in final]
    federation = deployed(tmp_path, early)
    at_once(federation, partial(sf.fed_describe, by="drug"))
    at_once(federation, analysis)
    federation.tables = dict(zip("abcd", final, strict=True))
    result = at_once(federation, analysis)
    assert (result.rows, result.events) == (1200, pd.concat(final).died.sum())
    assert distance(result, pooled(federation, analysis)) < 0.05


def is_exact(federation, analysis):
    """Say whether the correction was, from the totals and not from the result's own words."""
    with record() as recording:
        result = at_once(federation, analysis)
    remaining = recording.sums[-1].total.value[0]["remaining blur"]
    assert ("An effect may be" in " ".join(result.notes)) == (remaining > 0)
    return remaining == 0


@pytest.mark.parametrize("is_restored", [False, True])
def test_after_one_new_patient_the_correction_is_blurred_until_there_are_ten(tmp_path, is_restored):
    federation, ledger = deployed(tmp_path), tmp_path / "b" / "b.ledger"
    shutil.copy(ledger, tmp_path / "backup")
    found = [is_exact(federation, effect()), is_exact(federation, effect(adjustment_set=[]))]
    if is_restored:
        shutil.copy(tmp_path / "backup", ledger)
    for count in (1, 8, 10):
        admit(federation, "b", count)
        found.append(is_exact(federation, effect()))
        assert at_once(federation, effect()).rows == sum(map(len, federation.tables.values()))
    assert found == [True, True, False, False, True]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("column", "value", "later", "stays_exact"),
    [
        ("died", 1, effect(), False),
        ("age", 20, effect(), False),
        ("dose", np.nan, effect(adjustment_set=["dose"]), False),
        ("received", 1, effect(treatment="received"), False),
        ("dose", 99, effect(), True),
        ("dose", 99, effect(treatment="sex"), True),
    ],
)
def test_which_changes_blur_a_second_correction(tmp_path, column, value, later, stays_exact):
    tables = [table[COLUMNS].assign(received=table.drug) for table in trial()]
    person = tables[1].query("died == 0 and drug == 0").index[0]
    federation = deployed(tmp_path, tables)
    assert is_exact(federation, effect())
    federation.tables["b"] = tables[1].assign(**{column: tables[1][column].mask(tables[1].index == person, value)})
    assert is_exact(federation, later) == stays_exact


def record_deaths(federation, site, count):
    table = federation.tables[site] = federation.tables[site].copy()
    table.loc[table.query("died == 0").index[:count], "died"] = 1


@pytest.mark.slow
def test_a_large_update_at_one_site_keeps_the_correction_exact_and_a_repeat_free(tmp_path):
    federation = deployed(tmp_path)
    found = [is_exact(federation, effect())]
    for site, count in (("a", 15), ("b", 12), ("c", 2), ("a", 10), ("a", 1)):
        record_deaths(federation, site, count)
        found.append(is_exact(federation, effect()) and is_exact(federation, effect(adjustment_set=[])))
        first, again = (at_once(federation, effect()) for _ in range(2))
        assert first.disclosure.budget == again.disclosure.budget
    assert found == [True, True, True, False, True, False]


def test_a_restored_site_cannot_outdate_an_exact_number_that_it_has_forgotten(tmp_path):
    federation, ledger = deployed(tmp_path), tmp_path / "b" / "b.ledger"
    assert is_exact(federation, effect())
    shutil.copy(ledger, tmp_path / "backup")
    record_deaths(federation, "b", 15)
    assert is_exact(federation, effect())
    shutil.copy(tmp_path / "backup", ledger)
    record_deaths(federation, "b", 1)
    assert not is_exact(federation, effect())


@pytest.mark.parametrize(("column", "stays_exact"), [("age", True), ("died", False)])
def test_a_correction_blurs_the_count_of_events_only_if_it_changes_that(tmp_path, column, stays_exact):
    federation = deployed(tmp_path)
    at_once(federation, effect())
    table = federation.tables["b"] = federation.tables["b"].copy()
    table.loc[table.query("died == 0").index[0], column] += 1
    with record() as recording:
        at_once(federation, effect())
    events = recording.sums[-1].total.value[0]["events"]
    assert (events == pd.concat(federation.tables).died.sum()) == stays_exact


def test_the_arm_of_one_new_patient_is_not_in_the_totals(tmp_path):
    federation, describe, sizes = deployed(tmp_path), partial(sf.fed_describe, by="died", columns=["age"]), []
    for count in (0, 1):
        admit(federation, "b", count)
        with record() as recording:
            table = at_once(federation, describe)
        sizes += [one.total.value["sizes"] for one in recording.sums if one.statistic == "baseline counts"]
    assert [bool((own == np.rint(own)).all()) for own in sizes] == [True, False]
    assert table.arms["0"] + table.arms["1"] == table.rows == 1201


@pytest.mark.slow
def test_whatever_the_history_every_complete_row_is_used_and_the_audit_finds_no_row(tmp_path_factory):
    @settings(max_examples=12)
    @given(
        st.integers(0, 2**32),
        st.lists(st.sampled_from(["admit", "remove", "blank", "correct"]), min_size=3, max_size=5),
    )
    @example(1, ["admit"] * 3)  # one site alone tells the others that many of its rows have changed
    @example(234, ["remove", "admit", "admit"])  # the same tails are summed twice
    def run_history(seed, changes):
        generator, names = np.random.default_rng(seed), ["age", "dose", "bp", "drug"]
        federation = deployed(tmp_path_factory.mktemp("history"), [table[names] for table in trial(150, 3)], seed=seed)
        asked = []
        with record() as recording:
            for change in ["none", *changes]:
                site, count, column = generator.choice(list("abc")), generator.choice([1, 2, 9, 30]), names[seed % 3]
                table = federation.tables[site]
                is_chosen = np.isin(table.index, generator.choice(table.index, count, replace=False))
                if change == "admit":
                    admit(federation, site, count)
                elif change == "remove":
                    federation.tables[site] = table[~is_chosen].reset_index(drop=True)
                elif change != "none":
                    value = np.nan if change == "blank" else table[column].median()
                    federation.tables[site] = table.assign(**{column: table[column].mask(is_chosen, value)})
                analysis = effect("bp", adjustment_set=names[: generator.integers(3)])
                result, everyone = at_once(federation, analysis), pd.concat(federation.tables)
                assert (result.rows, result.rows + result.dropped) == (
                    len(everyone[result.variables].dropna()),
                    len(everyone),
                )
                asked.append((result, analysis, dict(federation.tables)))
                assert at_once(federation, partial(sf.fed_describe, by="drug")).rows == len(everyone)
        recording.audit().assert_passed(allow="sums-only")  # the backend is plaintext, for speed
        for result, analysis, tables in asked:
            assert distance(result, analysis(tables, backend="plaintext")) < 0.7

    run_history()


@pytest.mark.parametrize("model", ["linear", "logistic", "cox", "aipw"])
def test_a_site_of_three_patients_is_counted_whatever_it_lacks(tmp_path, model):
    *tables, small = (table[COLUMNS] for table in trial())
    small = small[:3].assign(drug=1, dose=np.nan)
    federation = deployed(tmp_path, [*tables, small])
    analysis = effect(model=model, time="days" if model == "cox" else None)
    result = at_once(federation, analysis)
    assert (result.rows, result.left_out, result.sites) == ((900, 3, 3) if model == "aipw" else (903, 0, 4))
    assert distance(result, pooled(federation, analysis)) < 0.06
    result = at_once(federation, partial(analysis, adjustment_set=["dose"]))
    assert (result.rows, result.dropped, result.left_out, result.sites) == (900, 3, 0, 3)
    assert "at 3 sites" in result.subtitle


def test_a_ledger_does_not_grow_with_the_table_and_shows_nothing_of_it(tmp_path):
    sizes = []
    for rows in (100, 10_000):
        (folder := tmp_path / str(rows)).mkdir()
        at_once(federation := deployed(folder, from_edges("xy yz", rows)), effect("y", "x", adjustment_set=[]))
        sizes.append(federation.ledger("a").path.stat().st_size)
    assert sizes[1] < sizes[0] + 100
    (sealed,) = federation.ledger("a").read().history.exact_numbers
    with pytest.raises(sf.MessageError, match="sealed to another key"):
        federation.keys["b"].signer.open(sealed, b"securefed exact numbers")


class Plain(sf.Statistic):
    name = "plain"

    @classmethod
    def describe(cls, coverage):
        return "the total age"

    def columns(self):
        return ["age"]

    def shape(self, coverage):
        return 0

    def compute(self, rows):
        return rows["age"].mean() * len(rows)


class Weighted(Plain):
    name = "weighted"

    def compute(self, rows):
        return sum(rows.weights @ rows[name] for name in rows.columns)


@pytest.mark.parametrize("kind", [Plain, Weighted])
def test_check_and_the_result_say_whether_a_users_statistic_is_blurred(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("securefed.analysis.registry._installed", lambda name: [f"{__name__}:{kind.__name__}"])
    federation = deployed(tmp_path, statistics=[kind.name])
    (line,) = (line for line in deploy.check(federation.study, federation.keys["hub"]) if "the total age" in line)
    with record() as recording:
        result = at_once(federation, partial(sf.ask, statistic=kind()))
        exact = pd.concat(federation.tables)["age"].sum()
        admit(federation, "a", 1)
        at_once(federation, partial(sf.ask, statistic=kind()))
    said = "does not use the secret weights"
    found = [said in line, said in result.notes[0], result.to_frame()["total"][0] == pytest.approx(exact, rel=1e-9)]
    assert [*found, recording.audit()["close-rows"].status == "failed"] == [kind is Plain] * 4


def test_sites_may_agree_on_exact_totals_and_are_told_what_that_gives_away(tmp_path):
    federation, analysis = deployed(tmp_path, rules=EXACT), effect(model="logistic")
    assert findings(at_once(federation, analysis))["effects"] == findings(pooled(federation, analysis))["effects"]
    assert "give that person's whole row" in " ".join(deploy.check(federation.study, federation.keys["hub"]))
    with pytest.raises(sf.StudyError, match="the study and the sites decide 'blur'"):
        at_once(federation, partial(analysis, blur=True))
    with pytest.raises(sf.StudyError, match="takes the place of blurring"):
        sf.fed_describe(trial(), blur=True, privacy=sf.Privacy(1, 1e-6))
