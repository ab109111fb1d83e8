import numpy as np
import pytest

import securefed as sf
from securefed.protocol.envelopes import split
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Ask, Collect, Refusal
from tests.support import Parties


def test_every_party_can_be_saved_and_restored_between_any_two_messages(backend):
    parties = Parties(backend)

    def restart(party):
        keys = sf.PrivateKeys.from_json(parties.keys[party.name].to_json())
        return type(party)(parties.study, keys, state=party.save())

    parties.ask()
    while parties.hub.waiting_for:
        for name in parties.hub.waiting_for:
            parties.hub = restart(parties.hub)
            request = parties.hub.requests[name]
            parties.hub.receive(parties.others[name].receive(request))
            parties.others[name] = restart(parties.others[name])
            with pytest.raises(sf.MessageError, match="replayed"):
                parties.others[name].receive(request)
        parties.hub = restart(parties.hub)
        parties.hub.advance()
    assert list(parties.hub.total.value) == [6, -60]


def test_damaged_or_foreign_state_is_refused():
    parties = Parties()
    saved = parties.others["a"].save()
    for name, state in [("b", saved), ("a", saved[:-1]), ("a", saved + b"0"), ("a", parties.ask()["a"])]:
        with pytest.raises(sf.MessageError):
            sf.Site(parties.study, parties.keys[name], state=state)


def test_a_missing_site_is_named_and_may_still_come(backend):
    parties = Parties(backend)
    uploads = parties.answers(parties.ask())
    late = {"b": uploads.pop("b")}
    with pytest.raises(sf.CohortError, match="no input from 'b'"):
        parties.deliver(uploads)
    assert parties.hub.waiting_for == ("b",)
    with pytest.raises(sf.ProtocolError, match="no total yet"):
        _ = parties.hub.total
    assert parties.finish(parties.deliver(late)) == [6, -60]


def test_an_upload_after_its_round_is_left_out():
    parties = Parties(names="abcd", min_sites=3)
    uploads = parties.answers(parties.ask())
    late = uploads.pop("d")
    requests = parties.deliver(uploads)
    with pytest.raises(sf.MessageError, match="late"):
        parties.hub.receive(late)
    assert parties.finish(requests) == [6, -60]
    assert parties.hub.total.contributors == ("a", "b", "c")


def collect_from(parties, holder, contributors):
    """Return the request that a coordinator would send, were it to pick the contributors itself."""
    hub, requests = Mailbox(parties.study, parties.keys["hub"]), parties.ask()
    envelope = split(parties.study, requests["a"])[0]
    question = Mailbox(parties.study, parties.keys["a"]).open(envelope, Ask).question
    uploads = parties.answers(requests)
    shares = [s for site in contributors for s in split(parties.study, uploads[site]) if s.recipient == holder]
    own = split(parties.study, uploads[holder])[0].stamp if holder in uploads else b""
    body = Collect(question, tuple(contributors), [b""], own, {})
    return hub.write(holder, envelope.question, body, [share.data for share in shares])


@pytest.mark.parametrize(("name", "holder"), [("shamir", "a"), ("ckks", "vault")])
def test_holders_enforce_the_cohort_themselves(name, holder):
    parties = Parties(name, names="abcd", min_sites=3)
    with pytest.raises(sf.CohortError, match="too few"):
        parties.others[holder].receive(collect_from(parties, holder, "ab"))
    with pytest.raises(sf.MessageError, match="roster"):
        parties.others[holder].receive(collect_from(parties, holder, "bbb"))
    assert parties.finish(parties.ask()) == [10, -100]
    with pytest.raises(sf.CohortError, match=r"differ.*'d'"):
        parties.others[holder].receive(collect_from(parties, holder, "abc"))


def test_named_statistics_get_their_parameters():
    parties = Parties(statistics={"power": sf.Encoding(100, 1)})
    sites = [
        sf.Site(parties.study, parties.keys[name], {"power": lambda params, x=x: {"sum": x ** params["order"]}})
        for name, x in zip("abc", (1, 2, 3), strict=True)
    ]
    connection = sf.Connection(parties.hub, sf.MemoryTransport(sites))
    assert connection.sum({"sum": 0}, "power", {"order": 3}).value == {"sum": 36}
    with pytest.raises(sf.RefusalError, match=r"'c'.*bound"):
        connection.sum({"sum": 0}, "power", {"order": 5})
    with pytest.raises(sf.StudyError, match="does not allow the statistic 'values'"):
        connection.sum(0)


@pytest.mark.parametrize("error", [KeyError("patient 4711"), sf.InputError("patient 4711", "patient 4711")])
def test_only_a_known_code_leaves_a_site(error):
    def statistic(params):
        raise error

    parties = Parties(statistics={"s": sf.Encoding()})
    site = sf.Site(parties.study, parties.keys["a"], {"s": statistic})
    answer = split(parties.study, site.receive(parties.hub.ask(0, "s")["a"]))[0]
    assert Mailbox(parties.study, parties.keys["hub"]).open(answer, Refusal) == Refusal("failed          ")
    assert site.last_error is error


def test_an_offer_answers_one_question():
    parties = Parties()
    parties.finish(parties.ask())
    with pytest.raises(sf.CohortError, match="no input"):
        parties.finish(dict(parties.hub.ask([0, 0])))


def test_each_role_needs_its_own_keys():
    parties = Parties("ckks")
    for role, keys in [
        (sf.Coordinator, parties.keys["vault"]),
        (sf.KeyHolder, parties.keys["hub"]),
        (sf.Site, parties.keys["hub"]),
        (sf.Site, sf.PrivateKeys.generate("a")),
        (sf.Site, sf.PrivateKeys.generate("stranger")),
    ]:
        with pytest.raises(sf.StudyError, match=keys.name):
            role(parties.study, keys)


@pytest.mark.parametrize(("name", "sites"), [("shamir", "abc"), ("masking", "a")])
def test_a_site_that_forgot_its_upload_cannot_spoil_the_total(name, sites):
    parties = Parties(name, sites, min_contributors=1)
    blank, requests = parties.others["a"].save(), parties.ask()
    collect = parties.deliver(parties.answers(requests))
    restored = sf.Site(parties.study, parties.keys["a"], state=blank)
    restored.offer([1, -10])
    restored.receive(requests["a"])
    with pytest.raises(sf.MessageError, match="no record of the upload"):
        restored.receive(collect["a"])


def test_no_offer_is_left_over_for_a_later_sum():
    parties = Parties()
    connection = sf.Connection(parties.hub, sf.MemoryTransport(parties.others))
    for name, value in zip("abc", (float("nan"), 1, 1), strict=True):
        parties.others[name].offer(value)
    with pytest.raises(sf.RefusalError, match="'a'"):
        connection.sum(0)
    parties.others["a"].offer(100, params={"round": 2})
    parties.others["b"].offer(100, params={"round": 1})
    with pytest.raises(sf.CohortError, match="no input from 'b', 'c'"):
        connection.sum(0, params={"round": np.int64(2)})


def test_a_reply_that_is_late_for_one_sum_does_not_spoil_the_next():
    parties = Parties()
    replies = parties.answers(parties.deliver(parties.answers(parties.ask())))
    late = replies.pop("c")
    parties.deliver(replies)

    class Slow(sf.MemoryTransport):
        def exchange(self, requests):
            return [late, *super().exchange(requests)]

    for site in parties.others.values():
        site.offer(2)
    assert sf.Connection(parties.hub, Slow(parties.others)).sum(0).value == 6


def test_an_excused_site_sits_out_and_is_remembered():
    parties = Parties("secagg", "abcd", min_sites=3)
    parties.ask()
    parties.others["d"].offer([1, float("nan")])
    requests = parties.deliver(parties.answers(parties.hub.ask([0, 0], excuse=True)))
    parties.hub = sf.Coordinator(parties.study, parties.keys["hub"], state=parties.hub.save())
    assert (parties.finish(requests), parties.hub.excused) == ([6, -60], {"d": "not-finite"})
