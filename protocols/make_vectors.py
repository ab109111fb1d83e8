"""Write any files of test vectors that are missing. An existing file is left as it is.

Each backend's steps are worked out here from its specification, in plain Python integers, so that the vectors check
the real backend independently.
"""

import base64
import hashlib
import json
import math
import os
import random
from itertools import combinations
from pathlib import Path

import numpy as np
import phe
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

import securefed as sf
from securefed.crypto import ckks as seal

BITS = 62
INPUTS = {"a": [1, -1, 2**59, 255], "b": [2, -(2**59), 2**59, 1], "c": [-3, 7, 2**59, 0]}
LENGTH = 4
PAD_SEEDS = {site: hashlib.sha256(f"pad of {site}".encode()).digest() for site in INPUTS}
# Ways to damage a field: keep its first 4 bytes, append 8 bytes, or set every byte to 255.
CUT, LONGER, ALL_ONES = {"keep": 4}, {"append": 8}, {"fill": 255}


def totals(inputs):
    """Add lists of integers, position by position."""
    return [sum(column) for column in zip(*inputs, strict=True)]


def vector(values):
    """Return the wire form of integers: each wrapped to BITS bits, in one signed 64-bit word."""
    half = 2 ** (BITS - 1)
    return b"".join(((value + half) % 2**BITS - half).to_bytes(8, "little", signed=True) for value in values)


def stream(seed, width, count):
    """Expand a seed with AES-CTR into `count` integers of `width` bytes each."""
    data = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor().update(bytes(width * count))
    return [int.from_bytes(data[start : start + width], "little") for start in range(0, len(data), width)]


def fails(why, target, edit, error):
    """Describe a case that must fail: making `edit` to the field at the path `target` must cause `error`."""
    return {"why": why, "target": target, "edit": edit, "error": error}


def plaintext():
    return {
        "summands": {site: vector(values) for site, values in INPUTS.items()},
        "summed": vector(totals(INPUTS.values())),
        "must_fail": [
            fails("a truncated summand", ["summands", "b"], CUT, "expected 32 bytes"),
            fails("a summand with a value too many", ["summands", "b"], LONGER, "expected 32 bytes"),
        ],
    }


def shamir():
    """Shamir with a threshold of 2 among 3 sites. Each polynomial is the line through an input and one seeded share."""
    primes, sites = [2**32 - 5, 2**32 - 17], list(INPUTS)
    moduli = [prime for prime in primes for _ in range(LENGTH)]
    shares, held = {site: {} for site in sites}, {site: [] for site in sites}

    def wire(residues):
        return b"".join((r % p).to_bytes(4, "little") for r, p in zip(residues, moduli, strict=True))

    for index, dealer in enumerate(sites):
        seed, seeded_point = hashlib.sha256(dealer.encode()).digest(), (index + 1) % 3 + 1
        drawn = stream(seed, 4, len(moduli))
        assert max(drawn) < min(primes), "these seeds need no rejection step"
        for point, holder in enumerate(sites, start=1):
            line = zip(INPUTS[dealer] * len(primes), drawn, moduli, strict=True)
            share = [secret + (y - secret) * pow(seeded_point, -1, p) * point for secret, y, p in line]
            shares[holder][dealer] = seed if point == seeded_point else wire(share)
            held[holder].append(share)
    return {
        "options": {"threshold": 2},
        "shares": shares,
        "replies": {holder: wire(totals(held[holder])) for holder in sites},
        "must_fail": [
            fails("a truncated share", ["shares", "c", "a"], CUT, "expected a share of 32 bytes"),
            fails("a truncated seed", ["shares", "b", "a"], CUT, "expected a seed"),
            fails("a residue at or above its prime", ["shares", "c", "a"], ALL_ONES, "outside the field"),
            fails("a wrong share", ["shares", "c", "a"], {"flip": 0}, "disagree"),
            fails("a wrong reply among the first two", ["replies", "a"], {"flip": 9}, "disagree"),
            fails("a wrong spare reply", ["replies", "c"], {"flip": 9}, "disagree"),
        ],
    }


def paillier():
    public, secret = sf.load_backend("paillier", key_bits=2048).generate_keys()
    n, base = int.from_bytes(public[:256]), int.from_bytes(public[256:])
    ciphertexts = {}
    for site, values in INPUTS.items():
        packed = sum(value << BITS * slot for slot, value in enumerate(values))
        pad = int.from_bytes(stream(PAD_SEEDS[site], 272, 1)[0].to_bytes(272, "little"))
        bare = phe.PaillierPublicKey(n).raw_encrypt((packed + pad) % n, r_value=1)
        ciphertexts[site] = bare * pow(base, random.Random(site).getrandbits(1024), n * n) % (n * n)
    return {
        "options": {"key_bits": 2048},
        "public_key": public,
        "secret": secret,
        "summands": {site: ciphertext.to_bytes(512) for site, ciphertext in ciphertexts.items()},
        "summed": (math.prod(ciphertexts.values()) % (n * n)).to_bytes(512),
        "shares": {"key holder": PAD_SEEDS},
        "replies": {"key holder": vector(totals(INPUTS.values()))},
        "must_fail": encrypted_failures("expected 512 bytes", "outside the key's range", "does not belong"),
    }


def ckks():
    """CKKS with three sites, for which each 62-bit value is cut into two limbs of 31 bits, at the scale 2**26."""
    public, secret = seal.generate_keys()
    seeds = {site: os.urandom(32) for site in INPUTS}
    masked = {site: totals([values, stream(seeds[site], 8, LENGTH)]) for site, values in INPUTS.items()}
    padded = {site: totals([values, stream(PAD_SEEDS[site], 8, LENGTH)]) for site, values in masked.items()}
    limbs = {
        site: [(value >> shift) % 2**31 - 2**30 for shift in (0, 31) for value in values]
        for site, values in padded.items()
    }
    summands = {site: seal.encrypt(np.array(limbs[site]), 26, public) for site in INPUTS}
    coefficients = totals(np.frombuffer(summand, "<u8").tolist() for summand in summands.values())
    return {
        "public_key": public,
        "secret": secret,
        "summands": summands,
        "notes": seeds,
        "shares": {"key holder": PAD_SEEDS},
        "summed": b"".join((total % (2**60 - 16383)).to_bytes(8, "little") for total in coefficients),
        "replies": {"key holder": vector(totals(masked.values()))},
        "must_fail": [
            *encrypted_failures("expected 65536 bytes", "outside the modulus", "no CKKS key"),
            fails("a truncated seed", ["notes", "a"], CUT, "expected a seed"),
        ],
    }


def masking():
    sites = list(INPUTS)
    seeds = {pair: hashlib.sha256("".join(pair).encode()).digest() for pair in combinations(sites, 2)}
    masks = {pair: stream(seed, 8, LENGTH) for pair, seed in seeds.items()}
    kept = {site: totals([INPUTS[site], *(masks[pair] for pair in masks if pair[0] == site)]) for site in sites}
    removed = {site: [[-word for word in masks[pair]] for pair in masks if pair[1] == site] for site in sites}
    return {
        "shares": {
            holder: {dealer: seeds.get((dealer, holder), b"") for dealer in sites} | {holder: vector(kept[holder])}
            for holder in sites
        },
        "replies": {site: vector(totals([kept[site], *removed[site]])) for site in sites},
        "must_fail": [
            fails("a truncated seed", ["shares", "c", "a"], CUT, "expected a seed"),
            fails("a truncated reply", ["replies", "b"], CUT, "expected 32 bytes"),
        ],
    }


def secagg():
    """SecAgg with four sites, of which "d" is absent. The threshold is 3, so each polynomial is a parabola."""
    prime, roster = 2**32 - 5, [*INPUTS, "d"]
    drawn = {name: hashlib.sha256(name.encode()).digest() for name in [*roster, *map("".join, combinations(roster, 2))]}
    summands, shares, replies = {}, {holder: {} for holder in roster}, dict.fromkeys(roster, b"")

    def wire(words):
        return b"".join((word % prime).to_bytes(4, "little") for word in words)

    for place, site in enumerate(INPUTS):
        neighbours = [roster[(place + offset) % 4] for offset in (1, 2, -1)]
        names = [site, *("".join(sorted(site + other)) for other in neighbours)]
        seeds = [
            [int.from_bytes(drawn[name][at : at + 4], "little") % 2**31 for at in range(0, 32, 4)] for name in names
        ]
        signs = [1, *(1 if other > site else -1 for other in neighbours)]
        masks = [
            [sign * word for word in stream(wire(seed), 8, LENGTH)] for sign, seed in zip(signs, seeds, strict=True)
        ]
        summands[site] = vector(totals([INPUTS[site], *masks]))
        free = stream(hashlib.sha256(drawn[site]).digest(), 4, 64)
        assert max(free) < prime, "this seed needs no rejection step"
        at_0, at_1, at_2 = [word for seed in seeds for word in seed], free[:32], free[32:]
        for x, holder in enumerate(roster, start=1):
            basis = (x - 1) * (x - 2) // 2, -x * (x - 2), x * (x - 1) // 2
            share = wire(totals([[b * y for y in ys] for b, ys in zip(basis, (at_0, at_1, at_2), strict=True)]))
            shares[holder][site] = share
            replies[holder] += share[:32] + share[32 * (1 + neighbours.index("d")) :][:32]
    return {
        "roster": roster,
        "seeds": drawn,
        "summands": summands,
        "summed": b"".join(
            (total % 2**64).to_bytes(8, "little")
            for total in totals(np.frombuffer(summand, "<u8").tolist() for summand in summands.values())
        ),
        "shares": shares,
        "replies": replies,
        "must_fail": [
            fails("a truncated summand", ["summands", "b"], CUT, "expected 32 bytes"),
            fails("a truncated share", ["shares", "c", "a"], CUT, "expected a share of 128 bytes"),
            fails("a residue at or above the prime", ["shares", "c", "a"], ALL_ONES, "outside the field"),
            fails("a wrong share", ["shares", "c", "a"], {"flip": 0}, "disagree"),
            fails("a truncated reply", ["replies", "b"], CUT, "expected a share of 192 bytes"),
            fails("a wrong spare reply", ["replies", "d"], {"flip": 40}, "disagree"),
        ],
    }


def encrypted_failures(size, out_of_range, bad_secret):
    """Return the failing cases that Paillier and CKKS share, given the three error texts in which they differ."""
    return [
        fails("a ciphertext cut to 4 bytes", ["summands", "b"], CUT, size),
        fails("a ciphertext out of range", ["summands", "b"], ALL_ONES, out_of_range),
        fails("a flipped bit", ["summands", "b"], {"flip": 100}, "decrypted to noise"),
        fails("a contributor without a pad", ["shares", "key holder", "b"], {"keep": 0}, "expected a seed"),
        fails("a damaged secret key", ["secret"], CUT, bad_secret),
        fails("a reply with a value too many", ["replies", "key holder"], LONGER, "expected 32 bytes"),
    ]


def messages():
    """Record the first round of a sum. Any implementation of the message format must get the total from it."""
    keys = {name: sf.PrivateKeys.generate(name) for name in [*INPUTS, "hub"]}
    study = sf.Study([keys[site].public for site in INPUTS], keys["hub"].public, max_message_bytes=4096)
    coordinator, sites = sf.Coordinator(study, keys["hub"]), [sf.Site(study, keys[site]) for site in INPUTS]
    asks, uploads = dict(coordinator.ask(like=0)), {}
    for site, value in zip(sites, (593, 0.1641340916202469, 0), strict=True):
        site.offer(value)
        uploads[site.name] = site.receive(asks[site.name])
    upload = ["uploads", "a"]
    return {
        "study": json.loads(study.to_json()),
        "study_hash": study.hash,
        "keys": {name: json.loads(private.to_json()) for name, private in keys.items()},
        "states": {party.name: party.save() for party in [coordinator, *sites]},
        "asks": asks,
        "uploads": uploads,
        "total": 593 + 0.1641340916202469,
        "must_fail": [
            fails("another format", upload, {"flip": 0}, "malformed"),
            fails("another version", upload, {"flip": 4}, "version"),
            fails("another study", upload, {"flip": 6}, "wrong-study"),
            fails("another question", upload, {"flip": 38}, "altered"),
            fails("another recipient", upload, {"flip": 73}, "misaddressed"),
            fails("a changed body", upload, {"flip": 120}, "altered"),
            fails("a changed share", upload, {"flip": -70}, "altered"),
            fails("a changed tag on a share", upload, {"flip": -1}, "altered"),
            fails("a cut tag", upload, {"keep": -1}, "truncated"),
            fails("too many bytes", upload, {"append": 4096}, "oversized"),
        ],
    }


def write(name, vectors):
    text = json.dumps(vectors, indent=1, default=lambda data: base64.b64encode(data).decode())
    path = Path(__file__).parent / name / "vectors.json"
    if not path.exists():
        path.write_text(text + "\n")


if __name__ == "__main__":
    for make in (plaintext, shamir, paillier, ckks, masking, secagg):
        steps = make()
        digest = hashlib.sha256(steps.pop("summed", b"")).digest()
        total = totals(INPUTS.values())
        write(make.__name__, {"bits": BITS, "inputs": INPUTS, "total": total, "summed_sha256": digest, **steps})
    write("messages", messages())
