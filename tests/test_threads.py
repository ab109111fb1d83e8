"""Work on several threads gives the same bits as work on one."""

import subprocess
import sys
import threading
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed import threads
from securefed.arithmetic.integers import Integers
from securefed.backends.shamir import Shamir
from securefed.crypto.field import Field
from securefed.crypto.stream import Stream, apply_masks

LONG = 40_001


@pytest.fixture(autouse=True)
def _default_limit(monkeypatch):
    monkeypatch.delenv(threads.LIMIT_VARIABLE, raising=False)
    yield
    sf.limit_threads(None)


@pytest.fixture(scope="class")
def _tiny_spans():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "BYTES_WORTH_A_THREAD", 1)
        patch.setattr("securefed.crypto.field._BLOCK_CELLS", 8)
        patch.setattr("securefed.arithmetic.integers._BLOCK", 8)
        yield


def started_threads(monkeypatch):
    """Return a list that gets the number of running workers each time that one starts."""
    running, start = [], threading.Thread.start

    def counted(thread):
        start(thread)
        running.append(sum(other.name.startswith("securefed") for other in threading.enumerate()))

    monkeypatch.setattr(threading.Thread, "start", counted)
    return running


@pytest.mark.parametrize("name", ["shamir", "secagg", "masking", "plaintext"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_long_sum_is_exact_with_any_number_of_threads(name, count):
    inputs = np.random.default_rng(0).integers(-(2**40), 2**40, (4, LONG))
    sf.limit_threads(count)
    total = sf.SecureAggregator(["a", "b", "c", "d"], name).sum(inputs / 8, [1, 2, 3, 4])
    assert np.array_equal(total.value * 8, np.array([1, 2, 3, 4]) @ inputs)


def test_the_limit_holds_also_for_work_inside_work(monkeypatch):
    running = started_threads(monkeypatch)
    inputs = np.ones((6, 400_000))
    monkeypatch.setenv("SECUREFED_THREADS", "1")
    sf.secure_sum(inputs)
    assert running == []
    sf.limit_threads(3)
    sf.secure_sum(inputs)
    assert max(running) == 3
    assert not any(thread.name.startswith("securefed") for thread in threading.enumerate())


def test_a_short_sum_starts_no_thread(monkeypatch):
    running = started_threads(monkeypatch)
    sf.limit_threads(4)
    sf.secure_sum(np.ones((5, 1000)))
    assert running == []


def test_a_bad_limit_is_named(monkeypatch):
    with pytest.raises(sf.StudyError, match=r"threads.* at least 1, not 0"):
        sf.limit_threads(0)
    monkeypatch.setenv("SECUREFED_THREADS", "all")
    with pytest.raises(sf.StudyError, match="SECUREFED_THREADS must be a whole number of at least 1, not 'all'"):
        sf.secure_sum(np.ones((3, LONG)))


def test_parties_on_threads_keep_the_order_of_the_transcript_and_of_errors():
    sf.limit_threads(3)
    aggregator = sf.SecureAggregator(list("abcde"), record=True)
    inputs = np.ones((5, LONG))
    assert aggregator.sum(inputs, dropouts=["b"]).value[0] == 5
    assert "".join(one.sender for one in aggregator.transcript if one.recipient == "coordinator") == "abcdeacde"
    inputs[[1, 3], -1] = np.nan
    with pytest.raises(sf.RefusalError, match=r"site 'b' refused: .*NaN"):
        aggregator.sum(inputs)
    assert aggregator.sum(np.ones((5, LONG))).value[-1] == 5


def test_a_sum_finishes_in_a_thread_that_outlives_the_main_one():
    program = (
        "import threading, numpy, securefed as sf; sf.limit_threads(2); add = sf.secure_sum\n"
        "def late(): threading.main_thread().join(); print(add(numpy.ones((3, 300_000))).value.min())\n"
        "threading.Thread(target=late).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3.0\n"


@pytest.mark.parametrize(("sites", "options", "packing"), [(10, {}, 4), (10, {"threshold": 9}, 1), (3, {}, 1)])
def test_one_long_sum_is_packed_and_needs_as_many_colluders(monkeypatch, sites, options, packing):
    used, finish = set(), Shamir.finish
    monkeypatch.setattr(Shamir, "finish", lambda backend, *rest: used.add(backend) or finish(backend, *rest))
    inputs = np.random.default_rng(0).normal(size=(sites, LONG))
    packed, plain = sf.secure_sum(inputs, **options), sf.secure_sum(inputs, packing=1, **options)
    assert packed.value.tobytes() == plain.value.tobytes()
    assert replace(packed.disclosure, study_hash="") == replace(plain.disclosure, study_hash="")
    assert {backend.packing for backend in used} == {packing, 1}
    assert all(backend.replies_needed(sites) < sites for backend in used)


@pytest.mark.usefixtures("_tiny_spans")
class TestAgainstPythonsIntegers:
    """Spans and blocks are tiny here, so that every vector is cut at odd places."""

    @given(st.integers(2, 200), st.integers(0, 25), st.integers(1, 5), st.randoms(use_true_random=False))
    def test_masks(self, bits, length, count, generator):
        sf.limit_threads(count)
        half, size = 2 ** (bits - 1), 8 * -(-bits // 64)
        values = [generator.randrange(-half, half) for _ in range(length)]
        seeds = [generator.randbytes(32) for _ in range(2)]
        streams = [Stream(seed) for seed in seeds]
        added, subtracted = ([int.from_bytes(one.read(size), "little") for _ in values] for one in streams)
        expected = [(v + a - s + half) % (2 * half) - half for v, a, s in zip(values, added, subtracted, strict=True)]
        assert apply_masks(Integers.from_ints(values, bits), seeds, np.array([False, True])).to_ints() == expected

    @given(st.integers(2, 1100), st.integers(1, 25), st.integers(1, 5), st.randoms(use_true_random=False))
    def test_field(self, bits, length, count, generator):
        sf.limit_threads(count)
        field, half = Field.holding(bits), 2 ** (bits - 1)
        values = [generator.choice([-half, half - 1, generator.randrange(-half, half)]) for _ in range(length)]
        residues = field.from_integers(Integers.from_ints(values, bits))
        assert residues.tolist() == [[value % prime for value in values] for prime in field.primes]
        assert field.to_integers(residues, bits).to_ints() == values

        seeds = [generator.randbytes(32) for _ in range(3)]
        drawn, primes = field.random_each(seeds, length).astype(object), np.array(field.primes, object)[:, None]
        total = field.total(seeds, [residues.tobytes()] * 2, length)
        assert np.array_equal(total, (drawn.sum(axis=0) + 2 * residues.astype(object)) % primes)
        # The fourth differences of a cubic are 0.
        (next_value,) = field.interpolate(range(4), [residues, field.random_each(seeds, length)], [4])
        assert np.array_equal(next_value, (4 * drawn[2] - 6 * drawn[1] + 4 * drawn[0] - residues) % primes)

    @given(st.lists(st.lists(st.floats(-1e9, 1e9), max_size=7), max_size=5), st.integers(1, 5))
    def test_encoding(self, arrays, count):
        sf.limit_threads(count)
        encoding = sf.Encoding()
        encoded = encoding.encode([np.array(array) for array in arrays], encoding.bits(3))
        expected = [round(Fraction(value) / encoding.step) for array in arrays for value in array]
        assert encoded.to_ints() == expected
        assert encoding.decode(encoded).tolist() == [float(steps * encoding.step) for steps in expected]
