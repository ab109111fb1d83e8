"""A statistical test of whether a coalition's view depends on the other sites' inputs.

A sound backend gives a coalition the same distribution of views for any inputs that have the same total. So an attack
studies some *training* runs on one set of inputs, and makes a score that should be higher on any other inputs. The
test then scores fresh runs on the *usual* inputs, and runs on *other* inputs with the same total. If the scores
separate, the backend leaks.
"""

import math
import secrets
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

from securefed.audit.protocol_attacks.federation import Federation
from securefed.audit.views import Coalition, Opened

ROUNDS = 20
"""How many runs are scored on the usual inputs, and how many on the other inputs."""
EXCEPTIONS = 3
"""How many usual runs may score as high as the lowest run on the other inputs, and still leave an alarm.

A usual run can score high through a rare event that no training run had, such as a carry between two words.
If the views are alike, all C(40, 20) orders of the scores are equally likely, and C(23, 3) of them are an alarm.
"""

Runs = Callable[[int], Opened]


def separates(score: Callable[[Opened], float], usual: Runs, other: Runs) -> bool:
    """Say whether the other runs score above the usual runs. For a sound backend, this stops after a few rounds."""
    usual_scores = []
    lowest_other = math.inf
    for number in range(ROUNDS):
        usual_scores.append(score(usual(number)))
        lowest_other = min(lowest_other, score(other(number)))
        if sum(usual_score >= lowest_other for usual_score in usual_scores) > EXCEPTIONS:
            return False
    return True


class Repeated:
    """Repeats one sum on the same inputs. Call it with a run's number: each run is made when it is first needed."""

    def __init__(self, federation: Federation, inputs: object, weights: Sequence[Fraction] | None = None) -> None:
        self._run = partial(federation.run, inputs, weights)
        self.made: list[Opened] = []

    def __call__(self, number: int) -> Opened:
        while len(self.made) <= number:
            self.made.append(Opened(self._run()))
        return self.made[number]


class Game:
    """Runs short sums of random inputs that fill the encoding, and of other inputs that have the same total.

    Attributes:
        training: The runs that an attack may study.
        usual: Further runs on the same inputs, which only the test sees.
    """

    def __init__(self, federation: Federation, length: int, weighted: bool) -> None:
        self.federation = federation
        self._weighted = weighted
        self._reach = int(Fraction(federation.encoding.bound) / federation.encoding.step) // 4
        # Each site's input, in steps of the encoding. The last number of each site makes its weight.
        self._steps = [[self._draw() for _ in range(length + 1)] for _ in federation.sites]
        self.training = self._repeated(self._steps)
        self.usual = self._repeated(self._steps)
        self._others: dict[tuple[int, ...], Repeated] = {}

    def __str__(self) -> str:
        bits = self.federation.study.job(self.federation.encoding, 0).bits
        return f"weighted sums of {bits} bits" if self._weighted else f"sums of {bits} bits"

    def is_won_by(self, coalition: Coalition, score: Callable[[Opened], float]) -> bool:
        """Say whether a score that was made from the `training` runs can tell that the honest sites' inputs changed."""
        honest = tuple(number for number, site in enumerate(self.federation.sites) if site not in coalition)
        if honest not in self._others:
            # Each honest site passes a random amount to the next, which keeps the total.
            steps = [list(own) for own in self._steps]
            for giver, taker in zip(honest, [*honest[1:], honest[0]], strict=True):
                for position in range(len(steps[0])):
                    moved = self._draw()
                    steps[giver][position] -= moved
                    steps[taker][position] += moved
            self._others[honest] = self._repeated(steps)
        return separates(score, self.usual, self._others[honest])

    def _draw(self) -> int:
        return secrets.randbelow(2 * self._reach) - self._reach

    def _repeated(self, steps: list[list[int]]) -> Repeated:
        weights = [2**20 + Fraction(own[-1], 2**100) if self._weighted else Fraction(1) for own in steps]
        step = self.federation.encoding.step
        inputs = [[count * step / weight for count in own[:-1]] for own, weight in zip(steps, weights, strict=True)]
        return Repeated(self.federation, inputs, weights if self._weighted else None)
