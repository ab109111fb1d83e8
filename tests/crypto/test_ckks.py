import os

import numpy as np
import pytest
import tenseal

from securefed import ProtocolError, StudyError
from securefed.crypto import ckks


@pytest.fixture(scope="module")
def keys():
    return ckks.generate_keys()


def encrypt(limbs, public, scale=20):
    return ckks.parse(ckks.encrypt(np.asarray(limbs), scale, public), len(limbs))


@pytest.mark.parametrize("sites", [3, 8, 128, 1000])
def test_limbs_all_at_their_limit_add_exactly_with_the_stated_margin(keys, sites):
    width = ckks.widest_limb(sites)
    scale, limbs = ckks.scale_bits(width, sites), np.full(ckks.DEGREE, -(2 ** (width - 1)))
    total = encrypt(limbs, keys[0], scale)
    for _ in range(sites - 1):
        total = ckks.parse(ckks.add(total, encrypt(limbs, keys[0], scale)), ckks.DEGREE)
    assert np.array_equal(ckks.decrypt(total, scale, keys[1]), limbs * sites)
    assert 60 * np.std(ckks.decrypt_unrounded(total, scale, keys[1]) - limbs * sites) < 0.5


def test_every_ciphertext_has_fresh_randomness(keys):
    first, second = encrypt(np.zeros(2 * ckks.DEGREE), keys[0]).reshape(2, -1)
    again = encrypt([0], keys[0])
    assert len(np.unique([first, second, again])) == 3 * len(first)


def test_a_flipped_bit_or_another_key_is_an_error(keys):
    ciphertext = encrypt([1, 2, 3], keys[0]).copy()
    with pytest.raises(ProtocolError, match="noise"):
        ckks.decrypt(ciphertext, 20, ckks.generate_keys()[1])
    ciphertext[5000] ^= 1
    with pytest.raises(ProtocolError, match="noise"):
        ckks.decrypt(ciphertext, 20, keys[1])


@pytest.mark.parametrize("data", [bytes(4), b"\xff" * ckks.CIPHERTEXT_BYTES], ids=["cut", "out of range"])
def test_malformed_ciphertexts_never_reach_seal(data):
    with pytest.raises(ProtocolError):
        ckks.parse(data, 3)


def test_a_secret_key_with_other_parameters_is_named(keys):
    other = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 4096, coeff_mod_bit_sizes=[50, 49], n_threads=1)
    with pytest.raises(ProtocolError, match="no CKKS key"):
        ckks.decrypt(encrypt([1], keys[0]), 20, other.serialize(save_secret_key=True))


def test_a_secret_key_is_no_public_key(keys):
    with pytest.raises(StudyError, match="not a CKKS public key"):
        ckks.check_public_key(keys[1])


def test_systems_without_memfd_use_a_temporary_file(keys, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert ckks.decrypt(encrypt([1, -2, 3], keys[0]), 20, keys[1])[:4].tolist() == [1, -2, 3, 0]
