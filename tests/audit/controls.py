"""Backends that add correctly but leak, each in one way."""

import logging
import random
from dataclasses import dataclass, replace

import numpy as np
import tenseal

from securefed.backends import Integers, Upload
from securefed.backends.ckks import CKKS, Limbs
from securefed.backends.masking import Masking
from securefed.backends.shamir import Shamir
from securefed.crypto import ckks
from securefed.crypto.stream import apply_masks


@dataclass(frozen=True)
class Chatty(Shamir):
    def upload(self, job, site, values):
        logging.getLogger("chatty").debug("sharing %s", values.to_floats().tolist())
        return super().upload(job, site, values)


@dataclass(frozen=True)
class DegreeTooLow(Shamir):
    def _is_seeded(self, job, dealer, holder):
        return 0 < (holder - dealer) % len(job.sites) < self.replies_needed(len(job.sites)) - 1


@dataclass(frozen=True)
class ShortMasks(Masking):
    def _apply(self, job, values, seeds, subtract):
        for seed in seeds:
            mask = Integers.from_ints(apply_masks(Integers.zeros(job.length, 32), [seed]).to_ints(), job.bits)
            values = values - mask if subtract else values + mask
        return values


@dataclass(frozen=True)
class FixedSeed(Shamir):
    def _new_seed(self):
        return bytes(32)


@dataclass(frozen=True)
class GlobalGenerator(Masking):
    def _new_seed(self):
        return random.randbytes(32)


@dataclass(frozen=True)
class UnmaskedLimbs(CKKS):
    """The key holder sees the limb sums of the inputs themselves."""

    def upload(self, job, site, values):
        limbs = Limbs.of(job)
        centred = values.digits(limbs.width).reshape(-1) - (1 << limbs.width - 1)
        return Upload(ckks.encrypt(centred, limbs.scale, job.public_key))

    def finish(self, job, summed, notes, replies):
        return super().finish(job, summed, {}, replies)


@dataclass(frozen=True)
class UncarriedLimbs(CKKS):
    def reply(self, job, holder, summed, shares, secret):
        return self._limb_sums(job, summed, secret).astype(float).tobytes()

    def finish(self, job, summed, notes, replies):
        limbs = Limbs.of(job)
        sums = np.rint(np.frombuffer(*replies.values())).astype(np.int64).reshape(limbs.count, -1)
        carried = Integers.from_digits(list(sums + (len(notes) << limbs.width - 1)), limbs.width, job.bits)
        return super().finish(job, summed, notes, {"": carried.to_bytes()})


@dataclass(frozen=True)
class Unrounded(CKKS):
    """It carries the limbs, but sends the decryption noise along."""

    def reply(self, job, holder, summed, shares, secret):
        limbs = Limbs.of(job)
        slots = ckks.decrypt_unrounded(ckks.parse(summed, limbs.count * job.length), limbs.scale, secret)[:8]
        return super().reply(job, holder, summed, shares, secret) + (slots - np.rint(slots)).tobytes()

    def finish(self, job, summed, notes, replies):
        return super().finish(job, summed, notes, {holder: reply[:-64] for holder, reply in replies.items()})


@dataclass(frozen=True)
class ContextWithSecret(CKKS):
    def generate_keys(self):
        public, secret = super().generate_keys()
        context = tenseal.context_from(secret, n_threads=1)
        options = {"save_public_key": False, "save_galois_keys": False, "save_relin_keys": False}
        return public + context.serialize(save_secret_key=True, **options), secret

    def check(self, job):
        pass

    def upload(self, job, site, values):
        return super().upload(replace(job, public_key=job.public_key[: ckks.CIPHERTEXT_BYTES]), site, values)


@dataclass(frozen=True)
class VariableLength(Shamir):
    def upload(self, job, site, values):
        padding = bytes(len(str(values.to_ints())))
        return replace(super().upload(job, site, values), note=padding)
