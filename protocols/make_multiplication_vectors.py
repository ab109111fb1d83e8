"""Write multiplication/vectors.json if it is missing. An existing file is left as it is.

The protocol is worked out here from multiplication/README.md, without importing securefed. The package holds a number
as its residues, in NumPy. Here a number is one Python integer, and becomes residues only when it is written.
"""

import base64
import hashlib
import hmac
import json
import math
from itertools import combinations_with_replacement, count
from pathlib import Path

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

PRIMES = [16777213, 16777199, 16777183, 16777153]
MODULUS = math.prod(PRIMES)

SITES = ["a", "b", "c"]
COLUMNS = {
    "a": [[3, -1, 4, 1, -5], [0, 1, 1, 0, 1]],
    "b": [[2**17, -7, 0, 2, 8]],
    "c": [[-(2**18), 6, 5, -3, 9]],
}
ROW_WEIGHTS = [1, 2, 255, 3, 40]
BLOCK_ROWS = 2
BLOCKS = [range(2), range(2, 4), range(4, 5)]
# Site "b" has the second column of one product and the first column of the next, and then the second again.
PRODUCTS = [(0, 2), (2, 3), (1, 2), (0, 3)]

OWNERS = [site for site in SITES for _ in COLUMNS[site]]
ALL_COLUMNS = [column for site in SITES for column in COLUMNS[site]]
VECTORS = len(ALL_COLUMNS) + len(PRODUCTS)
WANTED = list(combinations_with_replacement(range(VECTORS), 2))
COEFFICIENTS = [[entry - 20 for entry in range(len(WANTED))], [(-1) ** entry for entry in range(len(WANTED))]]


def seed_of(name):
    return hashlib.sha256(name.encode()).digest()


def words_of(seed, purpose, block):
    """Yield the 32-bit words of the stream for one purpose and block."""
    key = hmac.digest(seed, f"{purpose} {block}".encode(), "sha256")
    cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    while True:
        yield int.from_bytes(cipher.update(bytes(4)), "little")


def draw(seed, purpose, block, vectors, length):
    """Return `vectors` lists of `length` masks each."""
    stream, size = words_of(seed, purpose, block), vectors * length
    limits = [256 * prime for prime in PRIMES for _ in range(size)]
    words = [next(stream) for _ in limits]
    while rejected := [at for at, limit in enumerate(limits) if words[at] >= limit]:
        for at in rejected:
            words[at] = next(stream)
    masks = [from_residues([word // 256 for word in words[at::size]]) for at in range(size)]
    return [masks[start : start + length] for start in range(0, size, length)]


def from_residues(residues):
    terms = (r * (MODULUS // p) * pow(MODULUS // p, -1, p) for r, p in zip(residues, PRIMES, strict=True))
    return sum(terms) % MODULUS


def wire(vectors):
    residues = [value % prime for prime in PRIMES for vector in vectors for value in vector]
    return bytes(residue >> shift & 255 for shift in (0, 8, 16) for residue in residues)


def plus(*vectors):
    return [sum(values) for values in zip(*vectors, strict=True)]


def minus(left, right):
    return [x - y for x, y in zip(left, right, strict=True)]


def times(left, right):
    return [x * y for x, y in zip(left, right, strict=True)]


def dot(left, right):
    return sum(times(left, right))


def add_up_to(shares, expected):
    return all(difference % MODULUS == 0 for difference in minus(plus(*shares), expected))


def split(secret, seeds):
    """Return each site's share of a vector that the dealer knows."""
    shares = {site: draw(seeds[site], "share", 0, 1, len(secret))[0] for site in SITES[:-1]}
    return shares | {SITES[-1]: minus(secret, plus(*shares.values()))}


class Block:
    """All that the parties compute for one block of rows."""

    def __init__(self, number, seeds, is_weighted):
        rows = BLOCKS[number]

        def masks_for(site, purpose, numbers):
            return dict(zip(numbers, draw(seeds[site], purpose, number, len(numbers), len(rows)), strict=True))

        # Each of these dicts is by the number of a vector.
        products = dict(enumerate(PRODUCTS, start=len(ALL_COLUMNS)))
        column_masks, offsets, half_masks, own_masks = {}, {}, {}, {}
        for site in SITES:
            of_columns = masks_for(site, "columns", [at for at, owner in enumerate(OWNERS) if owner == site])
            as_first = [at for at, (x, _) in products.items() if OWNERS[x] == site]
            as_either = [at for at, (x, y) in products.items() if site in (OWNERS[x], OWNERS[y])]
            column_masks |= of_columns
            offsets |= masks_for(site, "offsets", as_first)
            half_masks[site] = masks_for(site, "halves", as_either)
            own_masks[site] = of_columns | half_masks[site]

        columns = [[column[row] for row in rows] for column in ALL_COLUMNS]
        masked = [minus(column, column_masks[at]) for at, column in enumerate(columns)]
        self.columns = {site: [masked[at] for at, owner in enumerate(OWNERS) if owner == site] for site in SITES}
        self.corrections = {site: [] for site in SITES}
        self.halves = {site: [] for site in SITES}
        for at, (x, y) in products.items():
            first, second = OWNERS[x], OWNERS[y]
            correction = minus(times(column_masks[x], column_masks[y]), offsets[at])
            first_half = plus(times(columns[x], masked[y]), offsets[at])
            second_half = plus(times(masked[x], column_masks[y]), correction)
            self.corrections[second].append(correction)
            self.halves[first].append(minus(first_half, half_masks[first][at]))
            self.halves[second].append(minus(second_half, half_masks[second][at]))
            masked.append(plus(self.halves[first][-1], self.halves[second][-1]))

        masks = {site: [own_masks[site].get(at, [0] * len(rows)) for at in range(VECTORS)] for site in SITES}
        all_masks = [plus(*of_vector) for of_vector in zip(*masks.values(), strict=True)]
        if is_weighted:
            self._add_with_weights(number, seeds, masked, all_masks)
        else:
            self._add_plainly(masked, masks, all_masks)

    def _add_plainly(self, masked, masks, all_masks):
        self.terms = {
            site: [dot(own[i], masked[j]) + dot(masked[i], own[j]) for i, j in WANTED] for site, own in masks.items()
        }
        self.terms[SITES[0]] = plus(self.terms[SITES[0]], [dot(masked[i], masked[j]) for i, j in WANTED])
        self.dealers_terms = [dot(all_masks[i], all_masks[j]) for i, j in WANTED]
        self.for_last_site = []

    def _add_with_weights(self, number, seeds, masked, all_masks):
        weights = [ROW_WEIGHTS[row] for row in BLOCKS[number]]
        weighted_masks = [times(mask, weights) for mask in all_masks]
        rest = [[weight * pow(2, -1, MODULUS) for weight in weights], *weighted_masks]
        shares = {site: draw(seeds[site], "weighted", number, 1 + VECTORS, len(weights)) for site in SITES[:-1]}
        for share in shares.values():
            rest = list(map(minus, rest, share))
        self.for_last_site = shares[SITES[-1]] = rest
        self.terms = {}
        for site, (halved, *own) in shares.items():
            left = [plus(times(masked[at], halved), own[at]) for at in range(VECTORS)]
            self.terms[site] = [dot(left[i], masked[j]) + dot(masked[i], left[j]) for i, j in WANTED]
        self.dealers_terms = [dot(weighted_masks[i], all_masks[j]) for i, j in WANTED]


def multiply(seeds, is_weighted):
    """Return the messages of each round, each site's share, and the inner products that the shares add up to."""
    blocks = [Block(number, seeds, is_weighted) for number in range(len(BLOCKS))]
    dealt = split(plus(*(block.dealers_terms for block in blocks)), seeds)
    rounds = [{"from_sites": dict.fromkeys(SITES, b""), "from_dealer": {}} for _ in range(len(blocks) + 1)]
    for number, block in enumerate(blocks):
        for site in SITES:
            rounds[number]["from_dealer"][site] = wire(block.corrections[site])
            rounds[number]["from_sites"][site] = wire(block.columns[site]) + rounds[number]["from_sites"][site]
            rounds[number + 1]["from_sites"][site] = wire(block.halves[site])
        rounds[number]["from_dealer"][SITES[-1]] += wire(block.for_last_site)
    rounds[-1]["from_dealer"][SITES[-1]] = wire([dealt[SITES[-1]]])
    shares = {site: plus(dealt[site], *(block.terms[site] for block in blocks)) for site in SITES}

    vectors = ALL_COLUMNS + [times(ALL_COLUMNS[x], ALL_COLUMNS[y]) for x, y in PRODUCTS]
    weights = ROW_WEIGHTS if is_weighted else [1] * len(ROW_WEIGHTS)
    inner_products = [dot(times(vectors[i], weights), vectors[j]) for i, j in WANTED]
    assert add_up_to(shares.values(), inner_products)
    return rounds, shares, inner_products


def listed(seeds, rounds, shares, inner_products):
    on_wire = {site: wire([share]) for site, share in shares.items()}
    return {"seeds": seeds, "rounds": rounds, "shares": on_wire, "inner_products": inner_products}


def combine(shares, inner_products):
    seed, seeds = seed_of("coordinator"), {site: seed_of(f"combination of {site}") for site in SITES}
    coefficient_masks = draw(seed, "weights", 0, len(COEFFICIENTS), len(WANTED))
    masked_coefficients = list(map(minus, COEFFICIENTS, coefficient_masks))
    masks = {site: draw(seeds[site], "vector", 0, 1, len(WANTED))[0] for site in SITES}
    dealt = split([dot(row, plus(*masks.values())) for row in coefficient_masks], seeds)
    inputs = {
        site: minus(shares[site], masks[site])
        + plus([dot(row, masks[site]) for row in masked_coefficients], dealt[site])
        for site in SITES
    }
    total, expected = plus(*inputs.values()), [dot(row, inner_products) for row in COEFFICIENTS]
    assert add_up_to([[dot(row, total[: len(WANTED)]) for row in COEFFICIENTS], total[len(WANTED) :]], expected)
    return {
        "coefficients": COEFFICIENTS,
        "seed": seed,
        "seeds": seeds,
        "from_coordinator": wire(masked_coefficients),
        "from_dealer": wire([dealt[SITES[-1]]]),
        "inputs": {site: wire([own]) for site, own in inputs.items()},
        "combinations": expected,
    }


def draw_with_rejection(size=50):
    """Find the first block whose stream has a word that must be drawn again."""
    seed = seed_of("rejection")
    for block in count():
        words = words_of(seed, "columns", block)
        if any(next(words) >= 256 * prime for prime in PRIMES for _ in range(size)):
            break
    masks = wire(draw(seed, "columns", block, 1, size))
    return {"seed": seed, "purpose": "columns", "block": block, "count": size, "masks": masks}


def fails(why, target, edit, error):
    return {"why": why, "target": target, "edit": edit, "error": error}


def as_json():
    seeds = {site: seed_of(site) for site in SITES}
    rounds, shares, inner_products = multiply(seeds, is_weighted=False)
    other_seeds = {site: seed_of(f"weighted {site}") for site in SITES}
    document = {
        "primes": len(PRIMES),
        "block_rows": BLOCK_ROWS,
        "columns": COLUMNS,
        "products": PRODUCTS,
        "wanted": WANTED,
        **listed(seeds, rounds, shares, inner_products),
        "weighted": {"row_weights": ROW_WEIGHTS, **listed(other_seeds, *multiply(other_seeds, is_weighted=True))},
        "combination": combine(shares, inner_products),
        "draw_with_rejection": draw_with_rejection(),
        "must_fail": [
            fails("truncated columns", ["rounds", 0, "from_sites", "b"], {"keep": 4}, "expected 24 bytes"),
            fails("halves that are too long", ["rounds", 1, "from_sites", "b"], {"append": 8}, "expected 72 bytes"),
            fails("a residue above its prime", ["rounds", 0, "from_sites", "a"], {"fill": 255}, "not below its prime"),
            fails("a truncated correction", ["rounds", 1, "from_dealer", "c"], {"keep": 4}, "expected 48 bytes"),
            fails("no share from the dealer", ["rounds", 3, "from_dealer", "c"], {"keep": 0}, "expected 432 bytes"),
        ],
    }
    return json.dumps(document, indent=1, default=lambda data: base64.b64encode(data).decode())


if __name__ == "__main__":
    path = Path(__file__).parent / "multiplication" / "vectors.json"
    if not path.exists():
        path.write_text(as_json() + "\n")
