import math
import random

import gmpy2
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from securefed.arithmetic.integers import Integers
from securefed.crypto.field import Field, _float_mod
from securefed.crypto.stream import Stream


@given(st.integers(2, 600), st.randoms(use_true_random=False))
def test_residues_are_pythons_and_invert(bits, generator):
    half = 2 ** (bits - 1)
    values = [-half, half - 1, 0, -1, *(generator.randrange(-half, half) for _ in range(4))]
    field = Field.holding(bits)
    assert all(map(gmpy2.is_prime, field.primes))
    assert math.prod(field.primes) >= 2**bits
    residues = field.from_integers(Integers.from_ints(values, bits))
    assert residues.tolist() == [[value % prime for value in values] for prime in field.primes]
    assert field.to_integers(residues, bits).to_ints() == values


@pytest.mark.parametrize("threshold", [1, 2, 32, 33, 65, 501])
def test_interpolation_agrees_with_horners_rule(threshold):
    generator, field = random.Random(threshold), Field.holding(60)
    points = generator.sample(range(1001), threshold + 3)
    polynomials = [[generator.randrange(prime) for _ in range(threshold)] for prime in field.primes]

    def values_at(x):
        rows = []
        for coefficients, prime in zip(polynomials, field.primes, strict=True):
            value = 0
            for coefficient in coefficients:
                value = (value * x + coefficient) % prime
            rows.append([value, prime - 1])  # the second polynomial is the largest constant
        return np.array(rows, np.uint32)

    known, wanted = points[:threshold], points[threshold:]
    result = field.interpolate(known, [values_at(x) for x in known], wanted)
    assert np.array_equal(result, [values_at(x) for x in wanted])


@given(st.integers(-(2**21) + 32, 2**21 - 32), st.sampled_from(Field.holding(600).primes))
def test_reduction_in_floats_is_exact_beside_every_multiple(quotient, prime):
    values = [quotient * prime + step for step in (-1, 0, 1)]
    remainders = _float_mod(np.array(values, float), np.array(float(prime)), np.empty(3, np.uint32))
    assert remainders.tolist() == [prime - 1, 0, 1]


def test_the_stream_is_aes_of_a_counter():
    seed, blocks = bytes(range(32)), 5000
    counters = b"".join(count.to_bytes(16, "big") for count in range(blocks))
    expected = Cipher(algorithms.AES(seed), modes.ECB()).encryptor().update(counters)
    stream = Stream(seed)
    assert stream.read(7).tobytes() + stream.read(16 * blocks - 7).tobytes() == expected


def test_draws_have_no_modulo_bias():
    limits = [3 * 2**30, 2**32 - 5]
    for drawn, limit in zip(Stream(bytes(32)).below(limits, 60_000), limits, strict=True):
        assert drawn.max() < limit
        assert chisquare(np.histogram(drawn, 6, (0, limit))[0]).pvalue > 0.001
