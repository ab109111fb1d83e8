"""A treatment with arms is taken to come before its outcome when a graph is learned."""

import numpy as np
import pandas as pd
import pytest

import securefed as sf

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def trial(arms=(0, 1), rows=600):
    """The treatment is random, and each arm adds 1 to y. Alone, t and y cannot tell which causes which."""
    generator, tables = np.random.default_rng(0), []
    for _ in range(3):
        arm = generator.integers(len(arms), size=rows)
        y = np.clip(arm + generator.normal(size=rows), -4, 6)
        tables.append(pd.DataFrame({"t": np.array(arms)[arm], "y": y}))
    return tables


def is_assumed(result):
    return any("assumed to come before" in note for note in result.notes)


@pytest.mark.parametrize("blur", [False, True])
@pytest.mark.parametrize("method", ["score", "pc", "vote"])
@pytest.mark.parametrize("arms", [(0, 1), (1, 2), ("control", "drug")])
def test_a_binary_treatment_comes_first(arms, method, blur):
    result = sf.fed_ece(trial(arms), "t", "y", "plaintext", method, blur=blur)
    assert result.directed == [("t", "y")]
    assert is_assumed(result)
    assert list(result.effects["effect"]) == pytest.approx([1], abs=0.15)


def test_the_resampled_graphs_share_the_order():
    assert sf.fed_ece(trial(), "t", "y", "plaintext").effects["overall_low"][0] > 0.7


@pytest.mark.parametrize("arms", [(0, 1), (1, 2)])
def test_under_privacy_the_bounds_decide(arms):
    privacy = sf.Privacy(epsilon=8, delta=1e-6, bounds={"t": arms, "y": (-4, 6)})
    result = sf.fed_ece(trial(arms, rows=4000), "t", "y", privacy=privacy)
    assert result.directed == [("t", "y")]
    assert is_assumed(result)


def test_nothing_is_assumed_of_a_dose_or_of_several_pairs():
    for result in (
        sf.fed_ece(trial((0, 1, 2)), "t", "y", "plaintext"),
        sf.fed_ece(trial(), ["t", "y"], ["t", "y"], "plaintext"),
    ):
        assert result.undirected
        assert not is_assumed(result)


def with_column(name, of):
    generator = np.random.default_rng(1)
    return [table.assign(**{name: table[of] + generator.normal(size=len(table))}) for table in trial()]


@pytest.mark.parametrize("knowledge", [sf.Knowledge(tiers=["y", "t"]), sf.Knowledge(required=[("y", "m"), ("m", "t")])])
def test_knowledge_can_reverse_the_order(knowledge):
    result = sf.fed_ece(with_column("m", "y"), "t", "y", "plaintext", knowledge=knowledge)
    assert not is_assumed(result)
    assert list(result.effects["effect"]) == [0]


def test_a_forbidden_edge_stays_out():
    result = sf.fed_ece(with_column("m", "t"), "t", "y", "plaintext", knowledge=sf.Knowledge(forbidden=[("t", "y")]))
    assert is_assumed(result)
    assert not result.to_networkx().to_undirected().has_edge("t", "y")


def test_a_learned_effect_of_the_outcome_gets_a_warning():
    tables = with_column("later", "y")
    assert "'later' an effect of the outcome" in " ".join(sf.fed_ece(tables, "t", "y", "plaintext").warnings)
    told = sf.fed_ece(tables, "t", "y", "plaintext", knowledge=sf.Knowledge(tiers=["y", "later"]))
    assert "an effect of the outcome" not in " ".join(told.warnings)


def test_three_arms_need_a_place_for_every_other_column():
    tables = trial(("a", "b", "c"))
    assert list(sf.fed_ece(tables, "t", "y", "plaintext").effects["effect"]) == pytest.approx([1, 2], abs=0.15)

    generator = np.random.default_rng(2)
    tables = [table.assign(age=generator.normal(size=len(table))) for table in tables]
    with pytest.raises(sf.InputError, match="which of 'age' come before and after 't'"):
        sf.fed_ece(tables, "t", "y", "plaintext")
    result = sf.fed_ece(tables, "t", "y", "plaintext", knowledge=sf.Knowledge(tiers=["age", ["t", "y"]]))
    assert is_assumed(result)
    assert set(result.effects["adjustment_set"]) == {("age",)}
