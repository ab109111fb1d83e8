"""The backend that encrypts with the lattice scheme CKKS, and rounds to exact totals. See protocols/ckks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import Buffer, Integers
from securefed.backends.base import Backend, Job, Upload
from securefed.crypto import ckks
from securefed.crypto.stream import apply_masks


@dataclass(frozen=True)
class Limbs:
    """How a job's integers are cut into small pieces, called limbs, for encryption.

    CKKS adds noise, so it is exact only for integers that are small enough to be rounded back. We use as few limbs as
    that allows. Each has `width` bits, and is multiplied by 2**`scale` when it is encrypted.
    """

    count: int
    width: int
    scale: int

    @classmethod
    def of(cls, job: Job) -> "Limbs":
        count = -(-job.bits // ckks.widest_limb(len(job.sites)))
        width = -(-job.bits // count)
        # A larger scale would only push the noise below what float64 resolves.
        return cls(count, width, min(ckks.scale_bits(width, len(job.sites)), 30))


@dataclass(frozen=True)
class CKKS(Backend):
    """Sites encrypt to a key holder, the coordinator adds the ciphertexts, and the key holder decrypts the sum.

    It is safe as long as the coordinator and the key holder do not collude. The key holder does not learn the total.
    """

    name = "ckks"
    holders = "key holder"

    def exposure(self, sites: int) -> str:
        return "the coordinator and the key holder together"

    def check(self, job: Job) -> None:
        ckks.check_public_key(job.public_key)

    def generate_keys(self) -> tuple[bytes, bytes]:
        return ckks.generate_keys()

    def upload_bytes(self, job: Job) -> int:
        return 16 * Limbs.of(job).count * job.length

    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        # The key holder sees the sum of each limb, which reveals more than the total does. The mask, which only the
        # coordinator can remove, makes those sums random. The pad, which only the key holder can remove, hides the
        # input even from a coordinator that has tricked the key holder into decrypting it. Neither costs extra bits.
        limbs = Limbs.of(job)
        mask_seed, pad_seed = self._new_seed(), self._new_seed()
        masked = apply_masks(values, [mask_seed, pad_seed])
        centred = masked.digits(limbs.width).reshape(-1) - (1 << limbs.width - 1)
        ciphertexts = ckks.encrypt(centred, limbs.scale, job.public_key)
        return Upload(summand=ciphertexts, shares={job.key_holder: pad_seed}, note=mask_seed)

    def add(self, job: Job, summed: bytes | None, summand: bytes) -> bytes:
        size = Limbs.of(job).count * job.length
        ciphertexts = ckks.parse(summand, size)
        return summand if summed is None else ckks.add(ckks.parse(summed, size), ciphertexts)

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> bytes:
        width = Limbs.of(job).width
        sums = self._limb_sums(job, summed, secret) + (len(shares) << width - 1)  # undoes each site's centring
        padded = Integers.from_digits(list(sums), width, job.bits)
        return apply_masks(padded, shares.values(), subtract=True).to_bytes()

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        (reply,) = replies.values()
        return apply_masks(Integers.from_bytes(reply, job.length, job.bits), notes.values(), subtract=True)

    def decrypted(self, job: Job, summed: bytes, secret: bytes) -> bytes:
        return self._limb_sums(job, summed, secret).tobytes()

    def _limb_sums(self, job: Job, summed: bytes, secret: bytes) -> NDArray[np.int64]:
        limbs = Limbs.of(job)
        size = limbs.count * job.length
        return ckks.decrypt(ckks.parse(summed, size), limbs.scale, secret)[:size].reshape(limbs.count, job.length)
