"""Damaged and misdirected messages: each is refused, and the sum still comes out right afterwards."""

import signal
import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.protocol.envelopes import HEADER, split
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Refusal, Reply, Share, Uploaded
from tests.support import Parties

TOTAL = [6, -60]


def run_sum(parties, meddle):
    """Run a sum, and call meddle(receive, message) before each delivery."""
    requests = parties.ask()
    while requests:
        for name, request in requests.items():
            meddle(parties.others[name].receive, request)
            answer = parties.others[name].receive(request)
            meddle(parties.hub.receive, answer)
            parties.hub.receive(answer)
        requests = dict(parties.hub.advance())
    return list(parties.hub.total.value)


def refused(receive, message, match=None):
    with pytest.raises(sf.MessageError, match=match):
        receive(message)


def test_every_flipped_byte_and_every_truncation():
    def meddle(receive, message):
        for at in range(len(message)):
            refused(receive, message[:at], "truncated")
            refused(receive, message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :])

    assert run_sum(Parties(), meddle) == TOTAL


@settings(max_examples=15)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 40), st.binary(max_size=40))
def test_spliced_bytes(backend, where, cut, inserted):
    def meddle(receive, message):
        at = int(where * len(message))
        for damaged in {message[:at] + inserted + message[at + cut :], message + inserted, inserted} - {message}:
            refused(receive, damaged)

    assert run_sum(Parties(backend), meddle) == TOTAL


def test_replays_within_a_sum_and_from_earlier_sums_and_runs(backend):
    parties, seen = Parties(backend), []

    def meddle(receive, message):
        for earlier_receive, earlier in seen:
            refused(earlier_receive, earlier, "replayed")
        seen.append((receive, message))

    assert run_sum(parties, meddle) == run_sum(parties, meddle) == TOTAL
    parties.hub.new_run()
    assert run_sum(parties, meddle) == TOTAL


def test_messages_for_another_party(backend):
    parties = Parties(backend)

    def meddle(receive, message):
        for party in [parties.hub, *parties.others.values()]:
            if party.receive != receive:
                refused(party.receive, message, "addressed to")
                fields = list(HEADER.unpack_from(message))
                fields[6] = parties.study.numbers[party.name]
                refused(party.receive, HEADER.pack(*fields) + message[HEADER.size :], "altered")

    assert run_sum(parties, meddle) == TOTAL


def test_oversized_messages_are_neither_read_nor_sent():
    parties = Parties(max_message_bytes=2000)
    refused(parties.hub.receive, bytes(2001), "oversized")
    parties.others["a"].offer([0] * 1000)
    with pytest.raises(sf.RefusalError, match=r"'a'.*limit"):
        parties.hub.receive(parties.others["a"].receive(parties.hub.ask([0] * 1000)["a"]))
    assert parties.finish(parties.ask()) == TOTAL


def test_a_message_of_another_study_or_version():
    parties = Parties()
    request = parties.ask()["a"]
    refused(Parties().others["a"].receive, request, "another study")
    refused(parties.others["a"].receive, request[:4] + b"\x02" + request[5:], "version 2")
    refused(parties.others["a"].receive, "text", "bytes")


def test_a_message_made_with_another_key():
    parties = Parties()
    question = split(parties.study, parties.ask()["a"])[0].question
    impostor = Mailbox(parties.study, parties.keys["a"])
    impostor._keys = sf.PrivateKeys.generate("a")
    refused(parties.hub.receive, impostor.write("hub", question, Refusal("failed")), "'a'.*another key")


def test_relayed_shares_cannot_be_opened_swapped_or_reused():
    parties = Parties()
    earlier = parties.deliver(parties.answers(parties.ask()))
    uploads = parties.answers(parties.ask())
    share = split(parties.study, uploads["a"])[2]
    with pytest.raises(sf.MessageError, match="another key"):
        Mailbox(parties.study, parties.keys["hub"]).open(share, Share)
    requests = parties.deliver(uploads)
    request, from_b, from_c = (envelope.data for envelope in split(parties.study, requests["a"]))
    stale = split(parties.study, earlier["a"])[1].data
    for shares in ([from_c, from_b], [from_b, from_b], [stale, from_c]):
        refused(parties.others["a"].receive, b"".join([request, *shares]), "altered")
    assert parties.finish(requests) == TOTAL


@pytest.mark.parametrize("body", [([bytes(4)], [b""]), ([], []), ("text", None)])
def test_an_authentic_but_malformed_upload_names_its_site(backend, body):
    parties = Parties(backend)
    uploads = parties.answers(parties.ask())
    first, *shares = split(parties.study, uploads["b"])
    forged = Mailbox(parties.study, parties.keys["b"]).write(
        "hub", first.question, Uploaded(*body), [share.data for share in shares]
    )
    refused(parties.hub.receive, forged, "'b'.* (malformed|wrong number)")
    assert parties.finish(parties.deliver(uploads)) == TOTAL


@pytest.mark.parametrize("name", ["shamir", "masking"])
def test_a_genuine_share_from_a_second_upload_cannot_be_swapped_in(name):
    parties = Parties(name)
    blank, requests = parties.others["a"].save(), parties.ask()
    uploads = parties.answers(requests)
    restored = sf.Site(parties.study, parties.keys["a"], state=blank)
    restored.offer([1, -10])
    for_b, swapped = (split(parties.study, up)[1].data for up in (uploads["a"], restored.receive(requests["a"])))
    refused(parties.hub.receive, uploads["a"].replace(for_b, swapped), "altered")
    collects = parties.deliver(uploads)
    refused(parties.others["b"].receive, collects["b"].replace(for_b, swapped), "altered")
    assert parties.finish(collects) == TOTAL


@pytest.mark.parametrize(("name", "counts"), [("masking", [2, 1, 0]), ("ckks", [1] * 3), ("secagg", [3] * 3)])
def test_empty_shares_are_left_out_where_every_site_replies(name, counts):
    parties = Parties(name)
    assert [len(split(parties.study, upload)) - 1 for upload in parties.answers(parties.ask()).values()] == counts


@given(st.lists(st.sampled_from([0, 1, 300, 70_000]), min_size=1, max_size=3), st.booleans())
def test_a_body_in_pieces_reads_as_the_whole(sizes, is_idle):
    body = Share([bytes([size % 251]) * size for size in sizes], is_idle)
    assert msgspec.msgpack.decode(b"".join(body.serialized()), type=Share) == body


def test_a_bad_weight_leaves_no_trace_of_its_upload_in_the_sum():
    parties = Parties("secagg", "abcd")
    for site in parties.others.values():
        site.offer([1, 2], 3)
    uploads = parties.answers(parties.hub.ask([0, 0], weighted=True))
    first, *shares = split(parties.study, last := uploads.pop("d"))
    body = Mailbox(parties.study, parties.keys["hub"]).open(first, Uploaded)
    body.summands[1] = body.summands[1][:-1]
    for upload in uploads.values():
        parties.hub.receive(upload)
    forged = Mailbox(parties.study, parties.keys["d"]).write("hub", first.question, body, [s.data for s in shares])
    refused(parties.hub.receive, forged, "malformed")
    assert parties.finish(parties.deliver({"d": last})) == [12, 24]


def test_the_coordinator_keeps_one_masked_vector_however_many_arrive():
    parties, zeros = Parties("masking", "abcde"), [0] * 1000
    for site in parties.others.values():
        site.offer(zeros)
    replies = parties.answers(parties.deliver(parties.answers(parties.hub.ask(zeros))))
    first = split(parties.study, replies["b"])[0]
    refused(
        parties.hub.receive, Mailbox(parties.study, parties.keys["b"]).write("hub", first.question, Reply([b""])), "'b'"
    )
    for reply in replies.values():
        parties.hub.receive(reply)
    assert len(parties.hub.save()) < 1.5 * len(reply)
    assert parties.finish(parties.hub.advance()) == zeros


@pytest.mark.parametrize("name", ["paillier", "ckks"])
def test_a_key_holder_with_the_wrong_secret_releases_nothing(name):
    parties = Parties(sf.load_backend(name, **({"key_bits": 2048} if name == "paillier" else {})))
    wrong = replace(parties.keys["vault"], backend_secret=parties.study.backend.generate_keys()[1])
    parties.others["vault"] = sf.KeyHolder(parties.study, wrong)
    with pytest.raises(sf.ProtocolError, match="key"):
        parties.finish(parties.ask())


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a POSIX timer")
def test_ctrl_c_is_never_taken_for_a_bad_message():
    """The cipher's library turns an interrupt that arrives while it works into a bad tag."""
    program = """
import signal
from securefed import PrivateKeys
keys = PrivateKeys.generate("a")
sealed = keys.public.verifier.seal(bytes(10_000), b"")
signal.signal(signal.SIGALRM, signal.default_int_handler)
for trial in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + trial * 1e-5)
        while True:
            keys.signer.open(sealed, b"")
    except KeyboardInterrupt:
        pass
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60).stderr == b""
