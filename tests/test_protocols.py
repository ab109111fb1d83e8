"""The vectors and the script in protocols/."""

import base64
import hashlib
import hmac
import json
import runpy
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import securefed as sf
from securefed.backends import Integers, Job
from securefed.backends.altering import altered
from securefed.multiplication import combinations
from securefed.multiplication.inner_products import Dealer, Multiplication, Multiplier, Progress
from securefed.multiplication.masks import Masks
from securefed.multiplication.ring import Ring
from securefed.protocol import preparation
from securefed.protocol.holder import open_request
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Prepare
from tests.support import BACKENDS

PROTOCOLS = Path(__file__).parents[1] / "protocols"


def load(name):
    return json.loads((PROTOCOLS / name / "vectors.json").read_text())


def decoded(field):
    return base64.b64decode(field) if isinstance(field, str) else {key: decoded(item) for key, item in field.items()}


def damaged(name, case):
    vectors, (*path, last), ((edit, amount),) = load(name), case["target"], case["edit"].items()
    holder = reduce(getitem, path, vectors)
    data = bytearray(decoded(holder[last]))
    if edit == "flip":
        data[amount] ^= 1
    else:
        data = {"keep": data[:amount], "append": data + bytes(abs(amount)), "fill": [amount % 256] * len(data)}[edit]
    holder[last] = base64.b64encode(bytes(data)).decode()
    return vectors


def run_backend(name, vectors, check):
    """Run every step after the uploads. With `check`, compare each result; without, use the listed replies."""
    backend, sites = sf.load_backend(name, **vectors.get("options", {})), tuple(vectors["inputs"])
    job = Job(
        tuple(vectors.get("roster", sites)),
        len(vectors["total"]),
        vectors["bits"],
        decoded(vectors.get("public_key", "")),
    )
    empty = dict.fromkeys(sites, "")
    summed = None
    for summand in decoded(vectors.get("summands", empty)).values():
        summed = backend.add(job, summed, summand)
    listed, secret = decoded(vectors.get("replies", {})), decoded(vectors.get("secret", ""))
    replies = {
        holder: backend.reply(job, holder, summed, decoded(vectors.get("shares", {}).get(holder, empty)), secret)
        for holder in listed
    }
    if check:
        assert hashlib.sha256(summed).digest() == decoded(vectors["summed_sha256"])
        assert replies == listed
    notes = decoded(vectors.get("notes", empty))
    return [backend.finish(job, summed, notes, chosen).to_ints() for chosen in (replies, listed)]


def cases(*names):
    return [pytest.param(name, case, id=f"{name}: {case['why']}") for name in names for case in load(name)["must_fail"]]


@pytest.mark.parametrize("name", BACKENDS)
def test_known_answers(name):
    vectors = load(name)
    assert run_backend(name, vectors, check=True) == [vectors["total"]] * 2


@pytest.mark.parametrize("name", ["paillier", "ckks"])
def test_the_stored_key_pair_still_works(name):
    vectors = load(name)
    backend = sf.load_backend(name, **vectors.get("options", {}))
    job = Job(tuple("abc"), 2, vectors["bits"], decoded(vectors["public_key"]))
    upload = backend.upload(job, "a", Integers.from_ints([5, -7], job.bits))
    reply = backend.reply(job, "", upload.summand, {"a": upload.shares["key holder"]}, decoded(vectors["secret"]))
    assert backend.finish(job, upload.summand, {"a": upload.note}, {"": reply}).to_ints() == [5, -7]


@pytest.mark.parametrize(("name", "case"), cases(*BACKENDS))
def test_must_fail(name, case):
    with pytest.raises(sf.ProtocolError, match=case["error"]):
        run_backend(name, damaged(name, case), check=False)


def resume(vectors):
    """Finish the recorded sum from its stored study, keys, states and uploads."""
    study, states = sf.Study.from_json(json.dumps(vectors["study"])), decoded(vectors["states"])
    assert study.hash == decoded(vectors["study_hash"])
    keys = {name: sf.PrivateKeys.from_json(json.dumps(document)) for name, document in vectors["keys"].items()}
    hub = sf.Coordinator(study, keys["hub"], state=states["hub"])
    for upload in decoded(vectors["uploads"]).values():
        hub.receive(upload)
    for name, request in hub.advance().items():
        hub.receive(sf.Site(study, keys[name], state=states[name]).receive(request))
    hub.advance()
    return hub.total.value


def test_the_recorded_sum_resumes():
    assert resume(load("messages")) == load("messages")["total"]


def test_an_envelope_opens_by_its_specification_alone():
    vectors = load("messages")
    site, hub = (sf.PrivateKeys.from_json(json.dumps(vectors["keys"][name])) for name in ("a", "hub"))
    shared = X25519PrivateKey.from_private_bytes(hub.identity[32:]).exchange(
        X25519PublicKey.from_public_bytes(site.public.identity[32:])
    )
    info = b"securefed pair" + b"".join(sorted([site.public.identity, hub.public.identity]))
    key = hmac.digest(hmac.digest(bytes(32), shared, "sha256"), info + b"\1", "sha256")
    message = decoded(vectors["uploads"]["a"])
    end = 82 + int.from_bytes(message[74:78])
    assert len(message) == end + int.from_bytes(message[78:82])
    body = AESGCM(key).decrypt(message[82:94], message[94:end], message[:82] + message[end:])
    assert msgspec.msgpack.decode(body)[:3] == [[b""], [b""], False]


@pytest.mark.parametrize("site", "abc")
def test_secagg_uploads_the_listed_bytes(site):
    vectors = load("secagg")
    seeds = decoded(vectors["seeds"])
    own = iter([seeds[site], hashlib.sha256(seeds[site]).digest()])
    job = Job(tuple("abcd"), 4, vectors["bits"], seed_with=lambda other: seeds["".join(sorted(site + other))])
    backend = altered(sf.load_backend("secagg"), _new_seed=lambda _: next(own))
    upload = backend.upload(job, site, Integers.from_ints(vectors["inputs"][site], job.bits))
    assert upload.summand == decoded(vectors["summands"][site])
    assert upload.shares == {holder: held[site] for holder, held in decoded(vectors["shares"]).items()}


@pytest.mark.parametrize(("name", "case"), cases("messages"))
def test_damaged_messages(name, case):
    with pytest.raises(sf.MessageError) as caught:
        resume(damaged(name, case))
    assert caught.value.code == case["error"]


def multiply(vectors):
    """Give each party the listed messages of the round before. Return all that they send, and the sites' shares."""
    ring, sites = Ring(vectors["primes"]), list(vectors["columns"])
    seeds, weights = decoded(vectors["seeds"]), np.array(vectors.get("row_weights", []))
    columns = {site: np.array(own) for site, own in vectors["columns"].items()}
    plan = Multiplication(
        ring,
        rows=columns["a"].shape[1],
        widths=tuple(map(len, columns.values())),
        products=np.array(vectors["products"]),
        wanted=np.array(vectors["wanted"]),
        is_weighted="row_weights" in vectors,
        block_rows=vectors["block_rows"],
    )

    def values_of(site):
        return lambda rows: ring.of(columns[site][:, rows])

    dealer = Dealer(plan, list(seeds.values()), Progress(), lambda rows: ring.of(weights[rows]))
    progress = {site: Progress() for site in sites}
    rounds = []
    for number, before in enumerate([{"from_sites": {}, "from_dealer": {}}, *map(decoded, vectors["rounds"])]):
        received, from_sites = dict(enumerate(before["from_sites"].values())), {}
        for at, site in enumerate(sites):
            multiplier = Multiplier(plan, at, seeds[site], values_of(site), progress[site])
            from_sites[site] = multiplier.run_round(number, received, before["from_dealer"].get(site, b""))
        from_dealer = {sites[at]: message for at, message in dealer.run_round(number).items()}
        rounds.append({"from_sites": from_sites, "from_dealer": from_dealer})
    return rounds, {site: own.total for site, own in progress.items()}


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_multiplication_sends_the_listed_bytes(is_weighted):
    vectors = load("multiplication")
    if is_weighted:
        vectors |= vectors["weighted"]
    (*rounds, last_round), shares = multiply(vectors)
    assert rounds == list(map(decoded, vectors["rounds"]))
    assert last_round == {"from_sites": dict.fromkeys("abc"), "from_dealer": {}}
    assert shares == decoded(vectors["shares"])
    ring = Ring(vectors["primes"])
    total = sum(ring.from_bytes(share, len(vectors["wanted"])) for share in shares.values())
    assert ring.to_ints(ring.reduced(total)).tolist() == vectors["inner_products"]


def test_a_combination_sends_the_listed_bytes():
    vectors = load("multiplication")
    ring, listed = Ring(vectors["primes"]), vectors["combination"]
    weights, seed, seeds = ring.of(np.array(listed["coefficients"])), decoded(listed["seed"]), decoded(listed["seeds"])
    _, count, length = weights.shape
    to_sites = combinations.mask_weights(ring, weights, seed)
    assert to_sites == decoded(listed["from_coordinator"])
    from_dealer = combinations.deal(ring, count, length, seed, list(seeds.values()))
    assert from_dealer == decoded(listed["from_dealer"])

    inputs = {}
    for site, share in decoded(vectors["shares"]).items():
        masks = Masks(ring, seeds[site])
        masked = combinations.mask_share(masks, ring.from_bytes(share, length), count, to_sites)
        inputs[site] = combinations.add_dealt_share(masks, masked, count, site == "c", from_dealer)
    assert {site: ring.to_bytes(own) for site, own in inputs.items()} == decoded(listed["inputs"])
    opened = combinations.unmask(ring, weights, ring.reduced(sum(inputs.values())))
    assert ring.to_ints(opened).tolist() == listed["combinations"]


def test_a_draw_with_a_rejected_word_gives_the_listed_masks():
    vectors = load("multiplication")
    ring, listed = Ring(vectors["primes"]), vectors["draw_with_rejection"]
    masks = Masks(ring, decoded(listed["seed"])).draw(listed["purpose"], listed["block"], listed["count"])
    assert ring.to_bytes(masks) == decoded(listed["masks"])


@pytest.mark.parametrize(("name", "case"), cases("multiplication"))
def test_a_damaged_multiplication_fails(name, case):
    with pytest.raises(sf.ProtocolError, match=case["error"]):
        multiply(damaged(name, case))


def test_the_multiplication_vectors_are_those_of_their_script():
    script = runpy.run_path(PROTOCOLS / "make_multiplication_vectors.py")
    assert json.loads(script["as_json"]()) == load("multiplication")


def test_a_parcel_opens_by_its_specification_alone():
    vectors = load("messages")
    study = sf.Study.from_json(json.dumps(vectors["study"]))
    keys = {name: sf.PrivateKeys.from_json(json.dumps(document)) for name, document in vectors["keys"].items()}
    mailbox = Mailbox(study, keys["a"])
    question = open_request(mailbox, mailbox.accept(decoded(vectors["asks"]["a"]))[0]).question
    request = Prepare(question, 2, [])
    played = preparation.open_round(mailbox, request, b"")
    played.send(["b", "c"], b"contents")
    (parcel,) = preparation.seal_parcels(mailbox, played)

    def expanded(secret, info):
        extracted = hmac.digest(bytes(32), secret, "sha256")
        first = hmac.digest(extracted, info + b"\1", "sha256")
        return first, hmac.digest(extracted, first + info + b"\2", "sha256")

    sender, recipient = keys["a"].public.identity, keys["b"].public.identity
    private = X25519PrivateKey.from_private_bytes(keys["b"].identity[32:])
    shared = private.exchange(X25519PublicKey.from_public_bytes(sender[32:]))
    sealing, seeding = expanded(shared, b"securefed pair" + b"".join(sorted([sender, recipient])))
    label = msgspec.msgpack.encode(["securefed parcel", study.hash, question.hash(), 2, "a"])
    key = AESGCM(sealing).decrypt(parcel.keys["b"][:12], parcel.keys["b"][12:], label)
    of_contents, _ = expanded(key, b"securefed pair")
    assert AESGCM(of_contents).decrypt(parcel.sealed[:12], parcel.sealed[12:], label) == b"contents"
    assert played.seed_with("b") == hmac.digest(seeding, b"preparation" + study.hash + question.hash(), "sha256")
    assert request.hash() == hashlib.sha256(msgspec.msgpack.encode(["securefed round", question.hash(), 2])).digest()


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKENDS)
def test_the_script_plays_each_backend(name):
    played = subprocess.run([sys.executable, PROTOCOLS / "play.py", name], capture_output=True, text=True, check=True)
    assert played.stdout.count("UPLOAD") == 3
    assert played.stdout.endswith("total: [101.75, 38.0]\n")
