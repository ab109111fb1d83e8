"""A long vector is one question: one charge and one cohort, however it is cut and whoever restarts."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed import audit, deploy
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Ask
from tests.support import Deployment, Parties, with_data

NARROW = {"values": sf.Encoding(2**40, 1)}
LONG = np.arange(3100.0)


def in_parts(backend="secagg", names="abc", values=lambda k: LONG * k, **settings):
    parties = Parties(backend, names, statistics=NARROW, **settings)
    parties.hub.part_bytes = 1
    for k, name in enumerate(names, start=1):
        parties.others[name].offer(values(k), k)
    return parties, dict(parties.hub.ask(values(0), weighted=True))


@settings(max_examples=12)
@given(
    st.sampled_from(["secagg", "shamir", "masking", "plaintext"]),
    st.lists(st.integers(0, 2500), min_size=1, max_size=4),
)
def test_any_arrays_come_out_as_from_one_message(name, sizes):
    def values(k):
        arrays = {f"w{at}": np.arange(2 * size).reshape(2, -1 if size else 0).T * k for at, size in enumerate(sizes)}
        return arrays | {"step": np.float32(k)}

    parties, requests = in_parts(name, values=values, max_sums=1)
    assert parties.hub.question.parts == max((2 * sum(sizes) + 1) // 1024, 1)
    parties.finish(requests)
    total = parties.hub.total
    assert all(np.array_equal(total.value[key], expected) for key, expected in values(14).items())
    assert (total.weight, total.disclosure.released[0].numbers) == (6, 2 * sum(sizes) + 1)


def test_everyone_can_restart_between_any_two_rounds(backend):
    if backend.name == "paillier":
        pytest.skip("too slow for so many values")
    parties, requests = in_parts(backend)
    while requests:
        requests = parties.deliver(parties.answers(requests))
        if requests:
            parties.hub = sf.Coordinator(parties.study, parties.keys["hub"], state=parties.hub.save())
            parties.others = {n: type(p)(parties.study, p.keys, state=p.save()) for n, p in parties.others.items()}
    assert np.array_equal(parties.hub.total.value, 14 * LONG)


def test_a_bad_value_in_the_last_part_is_refused_before_the_first_leaves():
    parties, requests = in_parts(values=lambda k: {"w": LONG, "last": np.r_[LONG, np.nan if k == 2 else 0]})
    with pytest.raises(sf.RefusalError, match=r"'b'.*NaN"):
        parties.deliver(parties.answers(requests))
    assert "['last']" in str(parties.others["b"].last_error)


@pytest.mark.parametrize("rounds", range(6))
def test_secagg_survives_a_site_that_leaves_at_any_point(rounds):
    parties, requests = in_parts(names="abcd", min_sites=3, max_sums=1)
    for _ in range(rounds):
        requests = parties.deliver(parties.answers(requests))
    opened_for = set()
    while requests:
        requests.pop("d", None)
        if Header.of(requests["a"]).kind == Kind.COLLECT:
            opened_for.add(parties.hub._state.current.contributors)
        requests = parties.deliver(parties.answers(requests))
    total = parties.hub.total
    assert opened_for == {total.contributors} == {tuple("abc" if rounds < 3 else "abcd")}
    assert np.array_equal(total.value, (14 if rounds < 3 else 30) * LONG)


def test_other_backends_wait_for_it_since_a_part_is_already_open():
    parties, requests = in_parts("shamir", "abcd", min_sites=3)
    for _ in range(2):
        requests = parties.deliver(parties.answers(requests))
    uploads = parties.answers(requests)
    late = {"d": uploads.pop("d")}
    with pytest.raises(sf.CohortError, match="'d' for part 2 of 3"):
        parties.deliver(uploads)
    assert parties.finish(parties.deliver(late)) == list(30 * LONG)


@pytest.mark.parametrize("name", ["secagg", "shamir"])
def test_through_a_folder_with_a_small_limit_and_new_processes_at_each_step(tmp_path, name):
    federation = Deployment(tmp_path, name, values=True, statistics=NARROW, max_message_bytes=20_000, max_sums=2)
    read = []

    def data(site):
        read.append(site)
        return deploy.Data(values=LONG * (1 + "abc".index(site)) + len(totals))

    totals = []
    for _ in range(30):
        try:
            totals.append(federation.connection().sum(LONG, params={"round": len(totals)}))
        except sf.WaitingError:
            for party in with_data(federation, data).values():
                deploy.serve_folder(party, federation.exchange, timeout=0)
        if len(totals) == 2:
            break
    assert [list(total.value) for total in totals] == [list(6 * LONG), list(6 * LONG + 3)]
    assert (read, totals[1].disclosure.budget.spent) == (list("abcabc"), 2)
    contents = federation.ledger("a").read()
    assert (contents.budget.spent, [name for name in contents.payloads if b"part" in name]) == (2, [])


def test_a_finished_long_sum_is_given_again_to_a_resumed_analysis(tmp_path):
    federation = Deployment(tmp_path, "secagg", values=True, statistics=NARROW, max_message_bytes=20_000)
    parties = with_data(federation, lambda site: deploy.Data({"values": lambda p: LONG * p["k"]}, arrays=[[1.0]]))
    for _ in range(30):
        try:
            with (connection := federation.connection()).analysis():
                totals = [connection.sum(LONG, params={"k": k}).value for k in (1, 2)]
            break
        except sf.WaitingError:
            for party in parties.values():
                deploy.serve_folder(party, federation.exchange, timeout=0)
    assert np.array_equal(totals, [3 * LONG, 6 * LONG])
    assert federation.ledger("a").read().history.spent[federation.study.hash] == 2


def test_the_audit_sees_one_sum():
    with audit.record() as recording:
        parties, requests = in_parts(values=lambda k: np.random.default_rng(k).integers(1, 2**30, 3100))
        parties.finish(requests)
    (observed,) = recording.sums
    assert (len(observed.parts), observed.weights, recording.missed) == (3, {"a": 1, "b": 2, "c": 3}, [])
    assert np.array_equal(sum(added for _, added in observed.added()), parties.hub.total.value)
    assert recording.audit().passed


@pytest.mark.parametrize("is_copied", [True, False])
def test_a_reused_buffer_gives_the_right_total_or_a_refusal(monkeypatch, is_copied):
    monkeypatch.setattr("securefed.protocol.answer._MOST_COPIED_BYTES", 10**6 * is_copied)
    parties, buffer = Parties("secagg", statistics=NARROW), np.zeros(3100)
    parties.hub.part_bytes = 1
    for k, (name, request) in enumerate(dict(parties.hub.ask(buffer)).items(), start=1):
        buffer[:] = k
        parties.others[name].offer(buffer)
        parties.hub.receive(parties.others[name].receive(request))
    if is_copied:
        assert set(parties.finish(parties.deliver({}))) == {6}
        assert len(parties.others["a"].save()) < 500
    else:
        with pytest.raises(sf.RefusalError, match=r"'a'.*changed"):
            parties.finish(parties.deliver({}))


def test_parts_of_two_answers_of_a_restored_site_are_not_mixed():
    parties, requests = in_parts(names="abcd", min_sites=3)
    uploads = parties.answers(requests)
    parties.others["d"] = sf.Site(parties.study, parties.keys["d"])
    parties.others["d"].offer(LONG + 99, 4)
    parties.others["d"].receive(requests["d"])
    assert parties.finish(parties.deliver(uploads)) == list(14 * LONG)


def test_a_request_of_an_abandoned_run_does_not_spoil_a_long_sum(tmp_path):
    federation = Deployment(tmp_path, "secagg", values=True, statistics=NARROW)
    parties = with_data(federation, lambda site: deploy.Data(values=LONG))
    abandoned, hub = (sf.Coordinator(federation.study, federation.keys["hub"], part_bytes=1) for _ in range(2))
    stale, requests = abandoned.ask(LONG)["a"], hub.ask(LONG)
    while requests:
        for name, request in requests.items():
            hub.receive(parties[name].receive(request))
        parties["a"].receive(stale)
        requests = hub.advance()
    assert np.array_equal(hub.total.value, 3 * LONG)


def test_the_shares_count_towards_the_limit_on_messages():
    parties, _ = in_parts(names="abcdefghijklmnopqrst", max_message_bytes=60_000)
    parties.hub.part_bytes = 2**25
    assert parties.finish(dict(parties.hub.ask(LONG, weighted=True))) == list(2870 * LONG)


def test_the_parts_of_one_answer_cannot_be_had_again_among_other_sites():
    """With every invited site there, no confirmation is needed, so this would be a second list for the same input."""
    parties = Parties("secagg", "abcde", min_sites=3)
    hub, site = sf.Coordinator(parties.study, parties.keys["hub"], part_bytes=1), parties.others["a"]
    site.offer(np.zeros(4096))
    site.receive(hub.ask(np.zeros(4096))["a"])
    mailbox = Mailbox(parties.study, parties.keys["hub"])
    for number, invited, kind in (2, (), Kind.UPLOAD), (3, ("a", "b", "c"), Kind.REFUSAL):
        again = msgspec.structs.replace(hub.question, number=number, repeats=1, invited=invited)
        assert Header.of(site.receive(mailbox.write("a", again.hash(), Ask(again)))).kind == kind
