"""Rare, one-site and extreme columns, and the weighting of the covariance."""

import warnings
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import securefed as sf
from securefed import deploy
from securefed.analysis import session, verdicts
from securefed.audit import record
from tests.support import Deployment, at_once, from_edges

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


def extreme(tables, size=5000):
    return [tables[0].assign(z=tables[0]["z"] + size * (tables[0].index == 3)), *tables[1:]]


@lenient
@pytest.mark.parametrize("first_edition", [False, True])
def test_discovery_and_effects_release_the_same_numbers_unless_the_study_is_stored(tmp_path, tables, first_edition):
    federation = deployed(tmp_path, tables, first_edition=first_edition)
    with record() as recording:
        found = at_once(federation, sf.fed_ishc)
        at_once(federation, partial(effect, center="site"))
    totals = {observed.statistic: observed.total.value for observed in recording.sums}
    assert np.allclose(totals["cumulants"]["order 2"], totals["scatter"]["products"], 1e-12, 0) != first_edition
    assert (recording.audit()["isolation"].status == "failed") == first_edition
    assert ("can give a site's own away" in str(found.disclosure)) == first_edition
    assert ("what it lacks" in " ".join(deploy.check(federation.study, federation.keys["hub"]))) == first_edition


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
    assert [observed.statistic for observed in recording.sums] == ["counts"]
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
    assert "Stepped down to the covariance, pairwise third" in at_once(deployed(tmp_path, tables), sf.fed_ishc).notes[0]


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
    allowed = {"min_contributors": 1} if change is at_one_site else {"rules": sf.Rules(max_row_share=1)}
    for settings in (allowed, {"first_edition": True}):
        federation.agree("abc", backend="plaintext", **settings)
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
        (rare, "check_rare_values", "rare-values"),
        (at_one_site, "thin_columns", "few-varying"),
        (extreme, "extreme_values", "extreme-value"),
        (list, "loads", "too-much"),
    ],
)
def test_sites_apply_a_rule_that_the_coordinator_skips(tmp_path, tables, monkeypatch, change, skipped, code):

    careless = SimpleNamespace(**vars(verdicts) | {skipped: lambda *_: () if skipped == "loads" else None})
    monkeypatch.setattr(session, "verdicts", careless)
    federation = deployed(tmp_path, change(tables), rules=sf.Rules(max_release_ratio=0.001 if change is list else 0.5))
    with pytest.raises(sf.RefusalError) as refusal:
        at_once(federation, effect)
    assert refusal.value.code == code


@lenient
def test_a_site_answers_no_question_that_skipped_the_screening(tmp_path, tables):
    like, params = {"products": np.zeros(6), "rows": np.zeros(1)}, {"exponents": [0, 0, 0], "centre": None}
    with pytest.raises(sf.RefusalError, match="did not come from an analysis that screened"):
        at_once(deployed(tmp_path, tables), lambda connection: connection.sum(like, "scatter", params))
