"""Runs a sharing backend's own code in a tiny ring, on every possible choice of its randomness at once.

Each seed stands for one random element, and position k of the vectors plays the k-th combination of them all.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import Buffer
from securefed.audit.findings import Outcome
from securefed.audit.protocol_attacks.federation import Federation
from securefed.audit.views import Coalition, Opened, View
from securefed.backends import Backend, Integers, Job
from securefed.backends.altering import altered
from securefed.backends.masking import Masking
from securefed.backends.shamir import Shamir
from securefed.crypto.field import Field
from securefed.errors import quoted

_MOST_CASES = 2_000_000


class _Script:
    """Hands out numbered seeds, and expands each to its element in every case."""

    def __init__(self, modulus: int) -> None:
        self.modulus, self.seeds, self.is_fixed = modulus, dict[bytes, int | None](), False

    @property
    def free(self) -> int:
        return sum(place is not None for place in self.seeds.values())

    def new_seed(self) -> bytes:
        seed = b"seed" + len(self.seeds).to_bytes(28)
        self.seeds[seed] = None if self.is_fixed else self.free
        return seed

    def expand(self, seed: Buffer, length: int) -> NDArray[np.int64]:
        place = self.seeds[bytes(seed)]
        return np.zeros(length, np.int64) if place is None else np.arange(length) // self.modulus**place % self.modulus


def compare_distributions(federation: Federation, coalitions: Sequence[Coalition]) -> Outcome:
    backend, sites = federation.backend, federation.sites
    if not isinstance(backend, Shamir | Masking):
        return "not applicable", "only shamir and masking have a ring that can be made tiny"
    if isinstance(backend, Shamir) and backend.packing > 1:
        return "not applicable", "packed shares mix the positions over which the cases are spread"
    prime = next(p for p in range(len(sites) + 1, 2 * len(sites) + 2) if all(p % q for q in range(2, p)))
    modulus, cases = prime if isinstance(backend, Shamir) else 4, 0
    for coalition in coalitions[:: max(len(coalitions) - 1, 1)]:  # each takes seconds, so the first and the last
        first, second = [site for site in sites if site not in coalition][-2:]
        cases = modulus ** _play(federation, coalition, {}, modulus, 1)[1].free
        if cases > _MOST_CASES:
            return "not applicable", f"{cases:,} cases are too many; audit with fewer sites"
        view, script = _play(federation, coalition, {}, modulus, cases)
        if any(data not in script.seeds and len(data) % cases for data in view.protected().values()):
            return "not applicable", "it sends more than seeds and shares"
        reference = _views(federation, coalition, {}, modulus, cases)
        for shift in (1, 2):
            if not np.array_equal(
                reference, _views(federation, coalition, {first: shift, second: -shift}, modulus, cases)
            ):
                return (
                    "failed",
                    f"{quoted(coalition)} see another distribution when {shift} moves from {second!r} to {first!r}",
                )
    return "passed", f"modulo {modulus}, all {cases:,} choices of the other sites' randomness gave the same views"


def _play(
    federation: Federation, coalition: Coalition, inputs: Mapping[str, int], modulus: int, cases: int
) -> tuple[View, _Script]:
    backend, script = federation.backend, _Script(modulus)
    own, bits = type(backend), 3 if isinstance(backend, Shamir) else 2

    class TinyField(Field):
        def random_each(self, seeds: Sequence[Buffer], length: int) -> NDArray[np.uint32]:
            return np.array([script.expand(seed, length) for seed in seeds], np.uint32).reshape(len(seeds), 1, length)

    def tiny(job: Job) -> Job:
        return replace(job, length=cases, bits=bits)

    def upload(self: Backend, job: Job, site: str, _: Integers) -> Any:
        script.is_fixed = site in coalition  # members know their own randomness
        return own.upload(self, tiny(job), site, Integers.from_digits([np.full(cases, inputs.get(site, 0))], 8, bits))

    def apply(self: Backend, job: Job, values: Integers, seeds: Iterable[Buffer], subtract: bool) -> Integers:
        masks = sum((script.expand(seed, cases) for seed in seeds), np.zeros(cases, np.int64))
        return values + Integers.from_digits([-masks if subtract else masks], 8, job.bits)

    # The parties carry the tiny job's bytes in place of their own sum's. Only the views matter, not the total.
    variant = altered(
        backend,
        _new_seed=lambda _: script.new_seed(),
        _field=lambda *_: TinyField((modulus,)),
        _apply=apply,
        upload=upload,
        add=lambda self, job, *given: own.add(self, tiny(job), *given),
        reply=lambda self, job, *given: own.reply(self, tiny(job), *given),
        condense=lambda *_: {},
        finish=lambda _, job, *__: Integers.zeros(job.length, job.bits),
    )
    return Opened(federation.with_backend(variant).run([[0]] * len(federation.sites))).seen_by(coalition)[0], script


def _views(
    federation: Federation, coalition: Coalition, inputs: Mapping[str, int], modulus: int, cases: int
) -> NDArray[np.int64]:
    """Return the coalition's view in each case as a column, in sorted order."""
    view, script = _play(federation, coalition, inputs, modulus, cases)
    rows = np.array(
        [
            script.expand(data, cases) if data in script.seeds else np.frombuffer(data, np.uint8)[:: len(data) // cases]
            for data in view.protected().values()
        ]
    )
    return np.asarray(rows[:, np.lexsort(rows)])
