"""The backend that encrypts with Paillier's scheme, with many values in each ciphertext. See protocols/paillier."""

from collections.abc import Mapping
from dataclasses import dataclass

from securefed.arithmetic.integers import Buffer, Integers
from securefed.backends.base import Backend, Job, Upload
from securefed.crypto import paillier
from securefed.crypto.stream import Stream
from securefed.errors import StudyError, whole_number

_GUARD_BITS = 32  # left empty in each plaintext, so that the key holder can tell a damaged ciphertext from a total


@dataclass(frozen=True)
class Paillier(Backend):
    """Sites encrypt to a key holder, the coordinator adds the ciphertexts, and the key holder decrypts the sum.

    It is safe as long as the coordinator and the key holder do not collude. Both of them learn the total.

    Args:
        key_bits: The size of the modulus. 3072 bits give 128-bit security, and 2048 give 112.
    """

    key_bits: int = 3072

    name = "paillier"
    holders = "key holder"
    audience = "the coordinator and the key holder"

    def __post_init__(self) -> None:
        object.__setattr__(self, "key_bits", whole_number("key_bits", self.key_bits, 2048, 8192))
        if self.key_bits % 256:
            raise StudyError(f"key_bits must be a multiple of 256, such as 3072, not {self.key_bits}")

    def exposure(self, sites: int) -> str:
        return "the coordinator and the key holder together"

    def check(self, job: Job) -> None:
        self._key(job)
        if job.bits > self.key_bits - _GUARD_BITS:
            raise StudyError(
                f"the totals need {job.bits} bits, which a Paillier key of {self.key_bits} bits cannot hold; "
                "raise key_bits=, or lower bound="
            )

    def generate_keys(self) -> tuple[bytes, bytes]:
        return paillier.generate_keys(self.key_bits)

    def upload_bytes(self, job: Job) -> int:
        return self.key_bits // 4 * len(self._spans(job))

    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        key, numbers = self._key(job), values.to_ints()
        packed = (paillier.pack(numbers[span.start : span.stop], job.bits, key.n) for span in self._spans(job))
        # Only the key holder can remove the pads, and it removes them only from a whole total. So a coordinator that
        # has it decrypt one site's ciphertext learns nothing.
        seed = self._new_seed()
        padded = ((plaintext + pad) % key.n for plaintext, pad in zip(packed, self._pads(job, seed), strict=True))
        return Upload(summand=key.encrypt(padded), shares={job.key_holder: seed})

    def add(self, job: Job, summed: bytes | None, summand: bytes) -> bytes:
        key, count = self._key(job), len(self._spans(job))
        ciphertexts = key.parse(summand, count)
        return summand if summed is None else key.add(key.parse(summed, count), ciphertexts)

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> bytes:
        key, spans = self._key(job), self._spans(job)
        plaintexts = key.decrypt(key.parse(summed, len(spans)), secret)
        for seed in shares.values():
            plaintexts = [plaintext - pad for plaintext, pad in zip(plaintexts, self._pads(job, seed), strict=True)]
        totals: list[int] = []
        for plaintext, span in zip(plaintexts, spans, strict=True):
            totals += paillier.unpack(plaintext, len(span), job.bits, key.n)
        return Integers.from_ints(totals, job.bits).to_bytes()

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        (reply,) = replies.values()
        return Integers.from_bytes(reply, job.length, job.bits)

    def decrypted(self, job: Job, summed: bytes, secret: bytes) -> bytes:
        key = self._key(job)
        plaintexts = key.decrypt(key.parse(summed, len(self._spans(job))), secret)
        return b"".join(plaintext.to_bytes(key.size) for plaintext in plaintexts)

    def _pads(self, job: Job, seed: Buffer) -> list[int]:
        """Expand a seed into one pad for each plaintext. A pad has 128 bits more than n, so it is uniform modulo n."""
        size = self.key_bits // 8 + 16
        count = len(self._spans(job))
        stream = Stream(seed).read(size * count).tobytes()
        return [int.from_bytes(stream[start : start + size]) for start in range(0, len(stream), size)]

    def _key(self, job: Job) -> paillier.PublicKey:
        return paillier.PublicKey.load(job.public_key, self.key_bits)

    def _spans(self, job: Job) -> list[range]:
        """Return, for each ciphertext, the positions of the values that it holds."""
        slots = (self.key_bits - _GUARD_BITS) // job.bits
        return [range(start, min(start + slots, job.length)) for start in range(0, job.length, slots)]
