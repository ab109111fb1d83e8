"""The multiplication layer, against Python's integers."""

import os
from itertools import combinations_with_replacement

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.multiplication import combinations
from securefed.multiplication.inner_products import Dealer, Multiplication, Multiplier, Progress
from securefed.multiplication.masks import Masks
from securefed.multiplication.ring import EXACT_TERMS, PRIMES, Ring


def of_rows(plan, values):
    return lambda rows: plan.ring.of(values[..., rows])


def multiply(plan, columns, weights=None):
    """Play all rounds, and return each site's share and every message between the sites."""
    sites = range(len(plan.widths))
    seeds, progress = [os.urandom(32) for _ in sites], [Progress() for _ in sites]
    dealer = Dealer(plan, seeds, Progress(), of_rows(plan, weights))
    values = [of_rows(plan, columns[plan.columns_of(site)]) for site in sites]
    from_sites, from_dealer, transcript = {}, {}, []
    for number in range(plan.blocks + 2):
        from_sites = {
            site: Multiplier(plan, site, seeds[site], values[site], progress[site]).run_round(
                number, from_sites, from_dealer.get(site, b"")
            )
            for site in sites
        }
        from_dealer = dealer.run_round(number)
        transcript.append((from_sites, from_dealer))
    assert set(from_sites.values()) == {None}
    assert not from_dealer
    return [plan.ring.from_bytes(own.total, len(plan.wanted)) for own in progress], transcript[:-1]


def everything(ring, rows, widths, is_weighted=False, block_rows=0):
    """Plan every product across sites, and every inner product."""
    owner = np.repeat(range(len(widths)), widths)
    products = np.argwhere(owner[:, None] < owner)
    wanted = np.array(list(combinations_with_replacement(range(len(owner) + len(products)), 2)))
    return Multiplication(ring, rows, tuple(widths), products, wanted, is_weighted, block_rows)


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 2), min_size=2, max_size=4).filter(sum),
    st.integers(1, 12),
    st.integers(1, 5),
    st.sampled_from([3, 4, 7]),
    st.booleans(),
    st.data(),
)
def test_the_shares_add_up_to_pythons_inner_products(widths, rows, block_rows, primes, is_weighted, data):
    plan = everything(Ring(primes), rows, widths, is_weighted, block_rows)
    heaviest = 255 if is_weighted else 1
    most = int((plan.ring.largest / rows / heaviest) ** 0.25 * 0.999)
    value = st.one_of(st.sampled_from([-most, most, 0]), st.integers(-most, most))
    row_of = st.lists(value, min_size=rows, max_size=rows)
    columns = np.array([data.draw(row_of) for _ in range(sum(widths))], object)
    weights = np.array(data.draw(st.lists(st.integers(1, heaviest), min_size=rows, max_size=rows)), object)

    shares, _ = multiply(plan, columns, weights)
    vectors = [*columns, *(columns[a] * columns[b] for a, b in plan.products)]
    assert plan.ring.to_ints(plan.ring.reduced(sum(shares))).tolist() == [
        sum(weights * vectors[a] * vectors[b]) for a, b in plan.wanted
    ]


@pytest.mark.parametrize("size", range(1, len(PRIMES) + 1))
def test_integers_come_back_up_to_the_rings_bound(size):
    ring = Ring(size)
    numbers = np.array([-ring.largest, -1, 0, 1, ring.largest], object)
    residues = ring.from_bytes(ring.to_bytes(ring.of(numbers)), len(numbers))
    assert ring.to_ints(residues).tolist() == numbers.tolist()
    assert ring.to_ints(ring.of(numbers + 1))[-1] == -ring.largest


@pytest.mark.parametrize("length", [1, EXACT_TERMS, EXACT_TERMS + 1, 1100 * EXACT_TERMS])
@pytest.mark.parametrize("residue", [lambda p: 2**23 - 1, lambda p: 2**23, lambda p: p - 1])
def test_inner_products_are_exact_for_the_largest_residues(length, residue):
    vector = np.array([np.full((1, length), residue(prime), np.int32) for prime in PRIMES[:2]])
    expected = [length * residue(prime) ** 2 % prime for prime in PRIMES[:2]]
    assert Ring(2).inner_products(vector, vector).ravel().tolist() == expected


def test_floats_of_any_size_have_exact_residues():
    numbers = [2.0**120 + 2.0**70, -(3.0**33), 0.0]
    assert Ring(7).to_ints(Ring(7).of(np.array(numbers))).tolist() == list(map(int, numbers))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_traffic_is_that_of_the_messages(is_weighted):
    plan = everything(Ring(4), 50, [2, 1, 2], is_weighted, block_rows=16)
    _, transcript = multiply(plan, np.ones((5, 50), int), np.ones(50, int))
    from_sites = sum(len(message) for sites, _ in transcript for message in sites.values())
    from_dealer = sum(len(message) for _, dealt in transcript[:-1] for message in dealt.values())
    assert plan.traffic == 3 * from_sites + 2 * from_dealer


def test_constant_columns_give_messages_without_a_repeated_value():
    plan = everything(Ring(4), 40, [1, 1, 1], block_rows=8)
    _, transcript = multiply(plan, np.zeros((3, 40), int), np.ones(40, int))
    seen = []
    for number, (sites, _) in enumerate(transcript):
        columns_end = plan.ring.bytes_for(8) if number < plan.blocks else 0
        for message in sites.values():
            for part in (message[:columns_end], message[columns_end:]):
                seen += plan.ring.to_ints(plan.ring.from_bytes(part, len(part) // 12)).tolist()
    assert len(set(seen)) == len(seen) == 40 * (3 + 6)


def test_a_message_of_the_wrong_length_is_refused():
    plan = everything(Ring(4), 4, [1, 1])
    site = Multiplier(plan, 0, bytes(32), of_rows(plan, np.ones((1, 4), int)), Progress())
    site.run_round(0, {}, b"")
    with pytest.raises(sf.ProtocolError, match="damaged data"):
        site.run_round(1, {1: bytes(47)}, b"")


@settings(max_examples=25)
@given(
    st.integers(2, 4), st.integers(1, 3), st.lists(st.integers(-(2**110), 2**110), min_size=1, max_size=6), st.data()
)
def test_combinations_are_pythons(sites, count, vector, data):
    ring, length = Ring(7), len(vector)
    row = st.lists(st.integers(-(2**53), 2**53), min_size=length, max_size=length)
    weights, vector = np.array([data.draw(row) for _ in range(count)], object), np.array(vector, object)
    shares = [ring.random(os.urandom(32), length) for _ in range(sites - 1)]
    shares.append(ring.reduced(ring.of(vector) - sum(shares)))
    seeds, of_coordinator = [os.urandom(32) for _ in shares], os.urandom(32)

    masked_weights = combinations.mask_weights(ring, ring.of(weights), of_coordinator)
    dealt = combinations.deal(ring, count, length, of_coordinator, seeds)
    inputs = []
    for site, (seed, share) in enumerate(zip(seeds, shares, strict=True)):
        masked = combinations.mask_share(Masks(ring, seed), share, count, masked_weights)
        inputs.append(combinations.add_dealt_share(Masks(ring, seed), masked, count, site == sites - 1, dealt))
    total = ring.reduced(sum(inputs))
    assert ring.to_ints(combinations.unmask(ring, ring.of(weights), total)).tolist() == (weights @ vector).tolist()
    assert not set(ring.to_ints(total[:, :length])) & set(vector)
