"""Each site's ledger holds it to the budget: over analyses, retries, restarts and studies."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed import deploy
from securefed.audit import record
from securefed.methods.describe.private_statistic import PrivateTallies
from securefed.privacy.accounting import cost_of
from tests.privacy.support import DELTA
from tests.support import Calls, Deployment, at_once, connect, from_edges, with_data

BOUNDS = dict.fromkeys("xyz", (-8, 8))


def agreed(epsilon=4, **settings):
    return {"privacy": sf.Privacy(epsilon, DELTA, bounds=BOUNDS), "methods": ["score", "tensor", "describe"]} | settings


def deployed(root, backend="masking", **settings):
    return Deployment(root, backend, tables=from_edges("xy yz", 3000), **agreed(**settings))


@pytest.fixture
def federation(tmp_path):
    return deployed(tmp_path)


def baseline(epsilon=None, **settings):
    return partial(sf.fed_describe, privacy=epsilon and sf.Privacy(epsilon, DELTA, **settings))


def spent(federation, name="a"):
    return federation.ledger(name).read().privacy_budget.spent


def test_a_study_through_a_folder_asks_one_noisy_question_and_every_ledger_counts_it(federation):
    with record() as recording:
        result = federation.run(partial(sf.fed_ece, treatment="x", outcome="y", adjustment_set=[]))
    assert [observed.statistic for observed in recording.sums] == ["private moments"]
    assert "one more release may have up to" in str(result.disclosure)
    for name in federation.keys:
        assert spent(federation, name) == pytest.approx(result.disclosure.privacy.epsilon)


def test_asking_again_is_free_and_gives_the_same_numbers_even_if_a_patient_has_come(federation):
    first = at_once(federation, baseline(1))
    pd.concat([table := pd.read_csv(federation.tables["a"]), table[:1] + 3]).to_csv(federation.tables["a"], index=False)
    again = at_once(federation, baseline(1))
    assert again.cells == first.cells
    assert "no later change to their tables" in " ".join(again.notes)
    assert spent(federation) == spent(federation, "hub") == pytest.approx(1)
    assert at_once(federation, baseline(1, release="May")).cells != first.cells
    assert 1.4 < spent(federation) < 1.5


@pytest.mark.parametrize(
    "analysis", [sf.fed_describe, sf.fed_ishc, partial(sf.fed_ece, treatment="x", outcome="y", adjustment_set=[])]
)
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_stored_answer_is_called_one(federation, analysis):
    results = [federation.run(analysis) for _ in range(2)]
    assert ["first asked for" in " ".join(result.notes) for result in results] == [False, True]


def test_another_order_of_the_columns_is_free(federation):
    first, second = (at_once(federation, partial(baseline(1), columns=list(order))) for order in ("xy", "yx"))
    assert first.cells == second.cells[::-1]
    assert spent(federation) == pytest.approx(1)


def test_a_site_is_charged_before_it_sends_and_a_retry_gets_the_same_bytes(federation):
    sent = []

    class Lossy:
        def exchange(self, requests):
            sent.append(federation.party("a").respond(requests["a"]))
            return []

    for _ in range(2):
        with pytest.raises(sf.WaitingError):
            baseline(1)(connect(federation, Lossy()))
    assert sent[0] == sent[1]
    assert (spent(federation), spent(federation, "b")) == (pytest.approx(1), 0)
    at_once(federation, baseline(1))
    assert spent(federation) == spent(federation, "b") == pytest.approx(1)


def test_what_is_shown_as_left_can_be_spent_and_then_nothing_more(federation):
    left = at_once(federation, baseline(3)).disclosure.privacy.budget.left
    with pytest.raises(sf.RefusalError, match="privacy budget") as refusal:
        at_once(federation, baseline(left * 1.01))
    assert (refusal.value.code, spent(federation)) == ("privacy-budget", pytest.approx(3))
    assert "nothing is left" in str(at_once(federation, baseline(left)).disclosure)
    assert at_once(federation, baseline(3)).cells


def test_the_sites_refuse_a_coordinator_that_has_lost_its_ledger(federation):
    at_once(federation, baseline(4))
    federation.ledger("hub").path.unlink()
    federation.ledger("hub").approve(federation.study, federation.keys["hub"])
    with pytest.raises(sf.RefusalError, match="privacy budget"):
        at_once(federation, baseline(0.1))


def test_the_budget_spans_studies(federation):
    at_once(federation, baseline(3))
    federation.agree("abc", backend="shamir", **agreed())
    with pytest.raises(sf.RefusalError, match="privacy budget"):
        at_once(federation, baseline(3))
    lines = deploy.check(federation.study, federation.keys["a"], federation.tables["a"], ledger=federation.ledger("a"))
    assert "ε = 3 of 4 is spent" in " ".join(lines)


@pytest.mark.parametrize("later", [agreed(5), agreed(privacy=sf.Privacy(4, DELTA, bounds=BOUNDS, colluders=0)), {}])
def test_a_weaker_promise_must_be_approved_as_such(federation, later):
    at_once(federation, baseline(1))
    with pytest.raises(sf.SecureFedError, match="new_budget"):
        federation.agree("abc", **later)
    federation.ledger("a").approve(federation.study, federation.keys["a"], new_budget=True)
    assert spent(federation) == pytest.approx(1)


def test_earlier_exact_sums_are_said_to_be_outside_the_guarantee(tmp_path):
    federation = Deployment(tmp_path)
    at_once(federation, sf.fed_ishc)
    federation.agree("abc", **agreed())
    with pytest.warns(sf.SecureFedWarning, match="are clipped"):
        lines = deploy.check(
            federation.study, federation.keys["a"], federation.tables["a"], ledger=federation.ledger("a")
        )
    assert "exact sums, which no guarantee covers" in " ".join(lines)


def test_an_exact_study_is_never_taken_for_a_private_one(tmp_path):
    federation = Deployment(tmp_path)
    with pytest.raises(sf.StudyError, match="this study is exact"):
        at_once(federation, partial(sf.fed_ishc, privacy=sf.Privacy(1, DELTA)))
    assert not federation.ledger("a").read().exact_sums


@pytest.mark.parametrize("statistic", ["counts", "screening", "cumulants", "baseline", "values"])
def test_a_private_study_allows_no_exact_statistic(federation, statistic):
    with pytest.raises(sf.StudyError, match="does not allow"):
        at_once(federation, lambda connection: connection.sum(0, statistic))


@pytest.mark.parametrize("cost", [0.0, -1.0, float("nan"), float("inf"), 1e-300, "1", None])
def test_a_question_cannot_name_a_cost_that_escapes_the_budget(federation, cost):
    like = {"sizes": np.zeros(2), "columns": [np.zeros((1, 4))] * 3}
    params = PrivateTallies(0.01, "").params()
    with pytest.raises(sf.SecureFedError):
        at_once(federation, lambda connection: connection.sum(like, PrivateTallies.name, params | {"cost": cost}))
    assert spent(federation) == 0
    assert at_once(federation, lambda connection: connection.sum(like, PrivateTallies.name, params)).noise_std


@pytest.mark.quick_cases(2)
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
@pytest.mark.parametrize("lines", ["", "1,2,3\n", "1,1,1\n" * 500, "1e300,?,x\n" * 50, ",,1\n" * 50], ids=len)
def test_no_table_makes_a_site_refuse_or_send_another_size(federation, lines):
    def sizes(release):
        found, parties = [], Calls({name: federation.party(name) for name in "abc"})

        class Measured:
            def exchange(self, requests):
                found.extend(map(len, answers := list(parties.exchange(requests))))
                return answers

        for analysis in (sf.fed_describe, sf.fed_ishc, partial(sf.fed_ece, treatment="x", outcome="y")):
            assert analysis(connect(federation, Measured()), privacy=sf.Privacy(1, DELTA, release=release)).rows > 4000
        return found

    usual = sizes("1")
    federation.tables["c"].write_text("x,y,z\n" + lines)
    assert sizes("2") == usual


def test_each_deployed_sum_of_arrays_takes_a_share(tmp_path):
    federation = Deployment(tmp_path, values=True, privacy=sf.Privacy(1, DELTA, sensitivity=1, shares=2))

    def add():
        parties = with_data(federation, lambda name: deploy.Data(values=1.5))
        return connect(federation, Calls(parties)).sum(0).value

    assert add() != add()
    with pytest.raises(sf.RefusalError, match="privacy budget"):
        add()


@settings(max_examples=6)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 3]), st.sampled_from("xy"), st.booleans()), min_size=3, max_size=6))
def test_no_history_passes_the_budget_or_gets_two_answers_for_one_price(tmp_path_factory, history):
    federation, answers = deployed(tmp_path_factory.mktemp("history")), {}
    for epsilon, release, is_interrupted in history:
        analysis, paid = baseline(epsilon, release=release), sum(cost_of(own, DELTA) for own, _ in answers)
        if (epsilon, release) not in answers and paid + cost_of(epsilon, DELTA) > cost_of(4, DELTA):
            with pytest.raises(sf.RefusalError):
                at_once(federation, analysis)
            continue
        if is_interrupted:
            federation.step(analysis)
        cells = at_once(federation, analysis).cells
        assert answers.setdefault((epsilon, release), cells) == cells
    assert federation.ledger("b").read().history.cost == pytest.approx(sum(cost_of(own, DELTA) for own, _ in answers))
