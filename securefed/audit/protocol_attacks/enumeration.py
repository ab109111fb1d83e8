"""Checks exhaustively, modulo a tiny number, that a sharing backend's messages do not depend on the inputs.

The backend's own code runs on every possible choice of its randomness at once. Each seed stands for one random
element, and position k of the vectors holds the k-th combination of all those elements, which is one *case*. Two sets
of inputs with the same total must then give the coalition the same collection of views.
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


class _ScriptedSeeds:
    """Replaces the backend's randomness. It hands out numbered seeds, and expands each to its value in every case."""

    def __init__(self, modulus: int) -> None:
        self.modulus = modulus
        self.seeds: dict[bytes, int | None] = {}
        """Each seed's number among the free seeds, or None if the coalition knows the seed, which is then held at 0."""
        self.is_fixed = False
        """Whether the next seeds are a coalition member's own."""

    @property
    def free(self) -> int:
        """How many seeds the coalition does not know."""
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
        return "not applicable", "only shamir and masking compute modulo a number that can be made tiny"
    if isinstance(backend, Shamir) and backend.packing > 1:
        return "not applicable", "this check puts one case at each position, and packed shares mix the positions"
    prime = next(p for p in range(len(sites) + 1, 2 * len(sites) + 2) if all(p % q for q in range(2, p)))
    modulus = prime if isinstance(backend, Shamir) else 4
    cases = 0
    for coalition in coalitions[:: max(len(coalitions) - 1, 1)]:  # each takes seconds, so the first and the last
        first, second = [site for site in sites if site not in coalition][-2:]
        _, script = _run_all_cases(federation, coalition, {}, modulus, cases=1)
        cases = modulus**script.free
        if cases > _MOST_CASES:
            return "not applicable", f"{cases:,} cases are too many; audit with fewer sites"
        view, script = _run_all_cases(federation, coalition, {}, modulus, cases)
        if any(data not in script.seeds and len(data) % cases for data in view.protected().values()):
            return "not applicable", "the backend sends more than seeds and shares, which this check cannot read"
        reference = _views(federation, coalition, {}, modulus, cases)
        for shift in (1, 2):
            if not np.array_equal(
                reference, _views(federation, coalition, {first: shift, second: -shift}, modulus, cases)
            ):
                return (
                    "failed",
                    f"{quoted(coalition)} see differently distributed messages when {shift} moves from the input of "
                    f"{second!r} to that of {first!r}",
                )
    return "passed", f"modulo {modulus}, all {cases:,} choices of the other sites' randomness gave the same views"


def _run_all_cases(
    federation: Federation, coalition: Coalition, inputs: Mapping[str, int], modulus: int, cases: int
) -> tuple[View, _ScriptedSeeds]:
    """Run one sum with the backend altered to use the tiny modulus. Sites that `inputs` does not name add 0."""
    backend = federation.backend
    original = type(backend)
    bits = 3 if isinstance(backend, Shamir) else 2
    script = _ScriptedSeeds(modulus)

    class TinyField(Field):
        def random_each(self, seeds: Sequence[Buffer], length: int) -> NDArray[np.uint32]:
            return np.array([script.expand(seed, length) for seed in seeds], np.uint32).reshape(len(seeds), 1, length)

    def tiny(job: Job) -> Job:
        return replace(job, length=cases, bits=bits)

    def upload(self: Backend, job: Job, site: str, _: Integers) -> Any:
        script.is_fixed = site in coalition  # members know their own randomness
        return original.upload(
            self, tiny(job), site, Integers.from_digits([np.full(cases, inputs.get(site, 0))], 8, bits)
        )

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
        add=lambda self, job, *given: original.add(self, tiny(job), *given),
        reply=lambda self, job, *given: original.reply(self, tiny(job), *given),
        condense=lambda *_: {},
        finish=lambda _, job, *__: Integers.zeros(job.length, job.bits),
    )
    return Opened(federation.with_backend(variant).run([[0]] * len(federation.sites))).seen_by(coalition)[0], script


def _views(
    federation: Federation, coalition: Coalition, inputs: Mapping[str, int], modulus: int, cases: int
) -> NDArray[np.int64]:
    """Return the coalition's view in each case as a column, in sorted order."""
    view, script = _run_all_cases(federation, coalition, inputs, modulus, cases)
    rows = np.array(
        [
            script.expand(data, cases) if data in script.seeds else np.frombuffer(data, np.uint8)[:: len(data) // cases]
            for data in view.protected().values()
        ]
    )
    return np.asarray(rows[:, np.lexsort(rows)])
