import math
import subprocess
import sys

import phe
import pytest
from hypothesis import given
from hypothesis import strategies as st

from securefed import ProtocolError
from securefed.crypto import paillier
from tests.support import QuickPaillier


@pytest.fixture(scope="module")
def keys():
    public, secret = QuickPaillier().generate_keys()
    return paillier.PublicKey.load(public, 2048), secret


def test_keys_meet_the_conditions_of_the_short_exponent(keys):
    key, secret = keys
    p, q = int.from_bytes(secret[:128]), int.from_bytes(secret[128:])
    assert (p * q, p % 4, q % 4, math.gcd(p - 1, q - 1)) == (key.n, 3, 3, 2)


def test_ciphertexts_add_with_phes_own(keys):
    key, secret = keys
    theirs = phe.PaillierPublicKey(int(key.n)).raw_encrypt(40)
    assert key.decrypt(key.parse(key.add(key.parse(key.encrypt([2]), 1), [theirs]), 1), secret) == [42]


def test_the_table_computes_the_power_that_the_random_bytes_spell(keys, monkeypatch):
    key, exponent = keys[0], bytes(range(128, 256))
    monkeypatch.setattr(paillier.secrets, "token_bytes", lambda size: exponent[:size])
    base = int.from_bytes(QuickPaillier().generate_keys()[0][256:])
    assert key.parse(key.encrypt([0]), 1) == [pow(base, int.from_bytes(exponent, "little"), key.n**2)]


def test_a_thread_that_outlives_the_main_one_can_decrypt():
    script = """if True:
        import threading, securefed as sf
        def work():
            threading.main_thread().join()
            print(sf.secure_sum([1, 2, 3], "paillier", key_bits=2048).value)
        threading.Thread(target=work).start()
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "6.0\n"


@given(st.lists(st.tuples(*[st.integers(-63, 63)] * 2), min_size=1, max_size=20))
def test_packed_slots_add_without_touching(pairs):
    n = 2**255 - 19
    total = sum(paillier.pack(values, 8, n) for values in zip(*pairs, strict=True)) % n
    assert paillier.unpack(total, len(pairs), 8, n) == [a + b for a, b in pairs]


def test_noise_and_a_wrong_secret_are_errors(keys):
    key, secret = keys
    with pytest.raises(ProtocolError, match="noise"):
        paillier.unpack(key.decrypt([123456789], secret)[0], 3, 64, key.n)
    with pytest.raises(ProtocolError, match="does not belong"):
        key.decrypt([1], secret[::-1])
