"""Rare, one-site and extreme columns, and the weighting of the covariance."""

import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import securefed as sf
from securefed.analysis import questioner
from securefed.analysis.screening import steps
from securefed.audit import record
from securefed.disclosure.rules import objections
from tests.support import EXACT, Deployment, at_once, from_edges

lenient = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
effect = partial(sf.fed_ece, treatment="x", outcome="y", center="pooled")


@pytest.fixture
def tables():
    return [table[:rows] for table, rows in zip(from_edges("xy yz", 500, noise="uniform"), (500, 500, 57), strict=True)]


def deployed(folder, tables, **settings):
    return Deployment(folder, "plaintext", "abcde"[: len(tables)], tables, **settings)


def rare(tables):
    return [table.assign(z=1234.5 * (table.index == 3)) for table in tables]


def at_one_site(tables):
    return [table.assign(z=table["z"] * (number == 2)) for number, table in enumerate(tables)]


def nearly_twice(tables):
    return [table.assign(z=table["x"] + (table.index == 3) * (number == 1)) for number, table in enumerate(tables)]


def extreme(tables, size=5000):
    return [tables[0].assign(z=tables[0]["z"] + size * (tables[0].index == 3)), *tables[1:]]


@lenient
def test_exact_discovery_and_effects_release_the_same_numbers(tmp_path, tables):
    federation = deployed(tmp_path, tables, rules=EXACT)
    with record() as recording:
        at_once(federation, sf.fed_ishc)
        at_once(federation, partial(effect, center="site"))
    totals = {observed.statistic: observed.total.value for observed in recording.sums}
    assert totals["cumulants"]["order 2"] == pytest.approx(totals["scatter"]["products"], rel=1e-12)
    assert recording.audit()["isolation"].status == "passed"


@lenient
def test_sorting_does_not_change_the_replicates(tables):
    with record() as recording:
        sf.fed_ishc(tables, method="ishc")
        sf.fed_ishc([tables[0], *(table.sort_values("y")[["z", "x", "y"]] for table in tables[1:])], method="ishc")
    first, second = (one.total.value["replicates"] for one in recording.sums if one.statistic == "cumulants")
    assert first == pytest.approx(second, abs=1e-9)


@lenient
@pytest.mark.parametrize(
    ("change", "complaint"), [(rare, "rare values.*'z'"), (at_one_site, "'z' varies at fewer than 3")]
)
def test_a_column_is_refused_on_counts_alone_and_at_no_cost(tmp_path, tables, change, complaint):
    federation = deployed(tmp_path, change(tables))
    with record() as recording, pytest.raises(sf.InputError, match=complaint):
        at_once(federation, effect)
    # A rare value is refused after the counts of people, and anything else after the counts of sites.
    assert [observed.statistic for observed in recording.sums] in (["flow", "counts"], ["flow", "counts", "counts"])
    assert federation.ledger("a").read().budget.spent == 0


@lenient
def test_two_columns_that_vary_together_at_one_site_are_refused(tmp_path):
    tables = from_edges("xy yz", 100, 5)
    tables = [table.assign(x=table["x"] * (k <= 2), y=table["y"] * (k >= 2)) for k, table in enumerate(tables)]
    with pytest.raises(sf.InputError, match=r"'x' and 'y' both vary at fewer than 3.*min_contributors=1"):
        at_once(deployed(tmp_path, tables), effect)


@lenient
def test_three_columns_that_vary_together_at_two_sites_make_discovery_step_down(tmp_path):
    tables = from_edges("xy yz", 300, 5, "uniform")
    tables[:3] = [table.assign(**{name: 0}) for table, name in zip(tables, "xyz", strict=False)]
    notes = at_once(deployed(tmp_path, tables), sf.fed_ishc).notes
    assert "Stepped down to the covariance, pairwise third" in " ".join(notes)


@pytest.mark.parametrize(("change", "setting"), [(at_one_site, "min_contributors"), (extreme, "max_row_share")])
def test_a_rehearsal_warns_and_a_study_refuses_unless_it_allows(tmp_path, tables, change, setting):
    with pytest.warns(sf.SecureFedWarning) as caught:
        rehearsed = effect(change(tables))
    assert any("a deployment would refuse" in str(one.message) and setting in str(one.message) for one in caught)
    federation = deployed(tmp_path, change(tables))
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(sf.InputError, match=setting),
    ):
        at_once(federation, effect)
    with warnings.catch_warnings(action="ignore"), pytest.raises(sf.InputError, match=setting):
        effect(change(tables), blur=True)
    allowed = {"min_contributors": 1, "rules": EXACT}
    if change is extreme:
        allowed = {"rules": sf.Rules(max_row_share=1, blur=False)}
    federation.agree("abc", backend="plaintext", **allowed)
    with warnings.catch_warnings(action="ignore"):
        assert at_once(federation, effect).effects["effect"].equals(rehearsed.effects["effect"])


@lenient
@pytest.mark.parametrize("unit", [1, 1e-25, 1e25])
@pytest.mark.parametrize(("size", "released"), [(0, "all fourth"), (10, "entropies"), (5000, None)])
def test_discovery_steps_down_before_it_refuses(tmp_path, tables, unit, size, released):
    tables = [table * unit / table["z"].std() for table in tables]
    tables[2].loc[5, "z"] = tables[2]["z"].mean() + 4.5 * unit  # it stands out at its small site, but not among all
    federation = deployed(tmp_path, extreme(tables, size * unit))
    if released is None:
        with pytest.raises(sf.InputError, match=r"rule of extreme values.*'z'"):
            at_once(federation, sf.fed_ishc)
        return
    found = at_once(federation, sf.fed_ishc)
    assert released in str(found.disclosure)
    assert any("so far from the rest in 'z'" in warning for warning in found.warnings) == bool(size)


@lenient
@pytest.mark.parametrize("seed", range(8))
def test_no_row_comes_back_from_lognormal_costs(tmp_path, tables, seed):
    generator = np.random.default_rng(seed)
    federation = deployed(tmp_path, [table.assign(z=generator.lognormal(7, 1.5, len(table))) for table in tables])
    with record() as recording, suppress(sf.InputError):
        at_once(federation, sf.fed_ishc)
    assert recording.audit()["dominant-row"].status != "failed"


@lenient
@pytest.mark.parametrize(
    ("change", "skipped", "code"),
    [
        (rare, "rare values", "rare-values"),
        (at_one_site, "contributors", "few-varying"),
        (nearly_twice, "differences", "few-differ"),
        (extreme, "extreme values", "extreme-value"),
        (list, "released numbers", "too-much"),
    ],
)
def test_sites_apply_a_rule_that_the_coordinator_skips(tmp_path, tables, monkeypatch, change, skipped, code):
    def careless(*arguments):
        found = list(objections(*arguments))
        return [] if any(rule.name == skipped for rule, _ in found) else found

    monkeypatch.setattr(questioner, "objections", careless)
    if change is rare:
        monkeypatch.setattr(steps, "find_too_rare", lambda *_: steps.TooRare())
    federation = deployed(tmp_path, change(tables), rules=sf.Rules(max_release_ratio=0.001 if change is list else 0.5))
    with pytest.raises(sf.RefusalError) as refusal:
        at_once(federation, effect)
    assert refusal.value.code == code


@lenient
def test_a_site_answers_no_question_that_skipped_the_screening(tmp_path, tables):
    like, params = {"products": np.zeros(6), "rows": np.zeros(1)}, {"exponents": [0, 0, 0], "centre": None}
    with pytest.raises(sf.RefusalError, match="does not rest on the totals"):
        at_once(deployed(tmp_path, tables), lambda connection: connection.sum(like, "scatter", params))


def with_flags(tables, formula):
    """Add the flags `a` and `b`, and `c` by the formula, in which `first` marks each site's first row."""
    generator = np.random.default_rng(0)
    flagged = [
        table.assign(a=1 * (generator.random(len(table)) < 0.4), first=1 * (table.index == 0)) for table in tables
    ]
    flagged = [table.assign(b=(1 - table["a"]) * (generator.random(len(table)) < 0.4)) for table in flagged]
    return [table.eval(f"c = {formula}").drop(columns="first") for table in flagged]


@pytest.mark.quick_cases(4)
@lenient
@pytest.mark.parametrize("rules", [sf.Rules(), EXACT])
@pytest.mark.parametrize(
    ("formula", "complaint"),
    [
        ("abs(a - first)", "'a' and 'c' say the same"),
        ("1 - abs(a - first)", "'a' and 'c' say the same"),
        ("x + 0.01 * first", "'x' and 'c' say the same"),
        ("2.2 * x + 0.01 * first", "'x', 'c' determine each other"),
        ("abs(a + b - first)", "'a', 'b', 'c' determine each other"),
        ("2.2 * x + 0.0001 * sin(1000 * y) + 0.1 * first", "combination of 'x', 'c'"),
    ],
)
def test_a_few_people_may_not_be_the_only_ones_in_whom_columns_disagree(tmp_path, tables, rules, formula, complaint):
    federation = deployed(tmp_path, with_flags(tables, formula), columns=list("xyzabc"), rules=rules)
    with record() as recording, pytest.raises(sf.InputError, match=complaint):
        at_once(federation, effect)
    assert {observed.statistic for observed in recording.sums} <= {"flow", "counts", "tails"}
    assert at_once(federation, partial(effect, exclude=["c"])).rows == 1057


@pytest.mark.quick_cases(3)
@lenient
@pytest.mark.parametrize("rows", [1, 3, 57])
@pytest.mark.parametrize("analysis", [effect, partial(effect, model="aipw", center="site", treatment="a")])
def test_a_typo_is_refused_before_its_size_is_seen_however_small_its_site(tmp_path, tables, rows, analysis):
    tables = with_flags([*tables[:2], from_edges("xy yz", 300, 1, seed=1)[0], tables[2][:rows]], "x")
    tables = [table.drop(columns=["b", "c"]) for table in tables]
    tables[3].loc[0, "z"] = 1e6
    federation = deployed(tmp_path, tables, columns=list("xyza"))
    with record() as recording:
        with pytest.raises(sf.InputError, match=r"extreme values.*'z'"):
            at_once(federation, analysis)
        table = at_once(federation, sf.fed_describe).to_frame()
    assert table.dropna(subset="mean")["variable"].tolist() == ["x", "y"]
    tails = [observed.total.value["powers"][:, 0, 1] for observed in recording.sums if observed.statistic == "tails"]
    assert np.concatenate(tails).max() < 1e5


@lenient
@pytest.mark.parametrize("size", [12, 20])
def test_a_far_value_gives_every_row_more_noise(tables, size):
    tables = [table / table.std() for table in tables]
    with record() as recording:
        effect(extreme(tables, size), blur=True)
    least = min(rows.blur.weights.variances.min() for rows in recording.sums[-1].rows.values())
    assert 2 * (size - 2) ** 2 / 1057 < least <= 1
