"""What an effect's result may claim, given how its graph was come by."""

import networkx as nx
import numpy as np
import pytest

import securefed as sf
from tests.support import from_edges, trial
from tests.tables.support import heard


@pytest.fixture(scope="module")
def weak():
    """An effect of t on y that is real, but too small for the search to keep."""
    generator = np.random.default_rng(3)
    tables = [table.assign(t=generator.normal(size=200)) for table in from_edges("xy", 200)]
    return [table.assign(y=table.y + 0.05 * table.t) for table in tables]


def test_a_missing_edge_is_not_detected_and_never_identified(weak):
    result, adjusted = sf.fed_ece(weak, "t", "y"), sf.fed_ece(weak, "t", "y", adjustment_set="x").effects.iloc[0]
    (row,), (conclusion,) = result.effects.itertuples(), result.conclusions
    assert (row.effect, row.is_undetected, conclusion.identified) == (0, True, False)
    assert "was not detected" in conclusion.text
    assert f"adjusted for x would be {adjusted.effect:.4g}" in conclusion.text
    assert row.overall_low <= 0 < adjusted.ci_high <= row.overall_high
    assert "not detected" in sf.fed_ece(weak, "t", "y", graph=result).conclusions[0].text


def test_an_edge_that_knowledge_orders_is_never_tested_away(weak):
    result = sf.fed_ece(weak, "t", "y", knowledge=sf.Knowledge(tiers=[["x", "t"], "y"]))
    assert result.effects["effect"].item() == sf.fed_ece(weak, "t", "y", adjustment_set="x").effects["effect"].item()
    assert result.edge_shares == {("x", "y"): 1, ("t", "y"): 1}


def test_the_users_own_graph_or_knowledge_still_gives_an_exact_zero(weak):
    for given in ({"graph": [("y", "t")]}, {"knowledge": sf.Knowledge(tiers=["y", "t"])}):
        result = sf.fed_ece(weak, "t", "y", **given)
        assert result.effects.loc[0, ["effect", "overall_low", "overall_high"]].tolist() == [0, 0, 0]
        assert "identified as 0" in result.conclusions[0].text


@pytest.mark.parametrize("options", [{"resamples": 0}, {"method": "vote"}])
def test_without_resampling_the_interval_is_said_to_be_conditional(weak, options):
    assert "overall intervals are conditional" in " ".join(sf.fed_ece(weak, "x", "y", **options).notes)


def test_an_unobserved_node_is_adjusted_round_or_refused():
    tables = [table.drop(columns="u") for table in from_edges("uz zt uy ty wy", 3000)]
    graph = nx.DiGraph(["uz", "zt", "uy", "ty", "wy"])
    result, said = heard(sf.fed_ece, tables, "t", "y", graph=graph)
    assert "'u' is in no table, and so counts as unobserved" in said
    assert result.effects.loc[0, "adjustment_set"] == ("w", "z")
    assert result.effects["effect"].item() == pytest.approx(0.8, abs=0.04)
    with pytest.raises(sf.InputError, match="no observed variables block the confounding through 'u'"):
        sf.fed_ece(tables, "t", "y", graph=graph, unobserved=["u", "z"])


def test_a_gap_in_a_node_that_is_not_used_costs_no_row():
    tables = [table.assign(m=table.m.mask(table.index < 300)) for table in from_edges("xt tm my xy")]
    result = sf.fed_ece(tables, "t", "y", graph=nx.DiGraph(["xt", "tm", "my", "xy"]))
    assert (result.rows, result.variables) == (3000, ["m", "t", "x", "y"])


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
@pytest.mark.parametrize(
    ("model", "outcome", "time"), [("logistic", "died", None), ("cox", "died", "days"), ("aipw", "bp", None)]
)
def test_any_model_takes_a_learned_graph_with_a_category_held_fixed(model, outcome, time):
    tables = [table[["age", "ward", "drug", outcome, *filter(None, [time])]] for table in trial(rows=800)]
    knowledge = sf.Knowledge(tiers=[["age", "ward"], "drug", outcome])
    learned = (result := sf.fed_ece(tables, "drug", outcome, model=model, time=time, knowledge=knowledge)).effects.iloc[
        0
    ]
    stated = sf.fed_ece(tables, "drug", outcome, model=model, time=time, adjustment_set=["age", "ward"]).effects.iloc[0]
    assert (learned.adjustment_set, learned.effect) == (("age", "ward"), stated.effect)
    again = sf.fed_ece(tables, "drug", outcome, model=model, time=time, graph=result)
    assert again.effects.loc[0, "adjustment_set"] == ("age", "ward")
    assert learned.overall_low <= learned.ci_low < learned.ci_high <= learned.overall_high
    assert learned.overall_high - learned.overall_low < 1.5 * (learned.ci_high - learned.ci_low)


def test_subgroups_of_a_mediator_and_rows_that_pairs_share_are_warned_of():
    tables = [table.assign(m=table.m > 0, z=table.y.mask(table.index < 50) ** 2) for table in from_edges("xm my")]
    assert "'x' affects 'm'" in heard(sf.fed_ece, tables, "x", "y", graph=nx.DiGraph(["xm", "my"]), by="m")[1]
    assert (
        "which dropped 150; ask for each effect by itself"
        in heard(sf.fed_ece, tables, "x", ["y", "z"], adjustment_set=[])[1]
    )


def test_a_treatment_with_levels_needs_tiers_or_a_set():
    tables = [table[["age", "arm", "bp"]] for table in trial()]
    with pytest.raises(sf.InputError, match="say what comes before and after 'arm'"):
        sf.fed_ece(tables, "arm", "bp")
    result = sf.fed_ece(tables, "arm", "bp", knowledge=sf.Knowledge(tiers=["age", "arm", "bp"]))
    assert result.effects["adjustment_set"].tolist() == [("age",)] * 2
