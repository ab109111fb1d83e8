"""Trains a classifier to tell two inputs with the same total apart from a coalition's view, and tests it afresh."""

import math
import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.audit.findings import Verdict, verdict
from securefed.audit.stage import BOUND, Stage
from securefed.audit.views import Coalition, View
from securefed.errors import quoted

RUNS = 100  # for training, and as many again for testing
FALSE_ALARM = 1e-6
_BYTES_PER_END = 512


def equal_total_inputs(sites: int, length: int) -> list[list[list[int]]]:
    """Return two sets of inputs that differ in size and sign at the last two sites, and in every carry of their sum."""
    large, others = BOUND // 2, [[0] * length] * (sites - 2)
    patterns = ((pattern * length)[:length] for pattern in ([large, 0, large // 3], [-large, -1, 0]))
    return [[*others, moved, [-value for value in moved]] for moved in patterns]


def distinguish(stage: Stage, coalitions: Sequence[Coalition]) -> Verdict:
    inputs = equal_total_inputs(len(stage.sites), 3)
    # Fresh coin flips make the score exactly binomial if the views do not depend on the input.
    labels = np.array([secrets.randbits(1) for _ in range(2 * RUNS)], bool)
    features: dict[Coalition, list[NDArray[np.uint8]]] = {coalition: [] for coalition in coalitions}
    for label in labels.tolist():
        observed = stage.run(inputs[label])
        for coalition, rows in features.items():
            rows.append(_bits(View.opened(observed, coalition)[0].everything()))
    alarm = next(
        k for k in range(RUNS + 1) if sum(math.comb(RUNS, j) for j in range(k, RUNS + 1)) <= FALSE_ALARM * 2**RUNS
    )
    scores = {coalition: _score(np.array(rows), labels) for coalition, rows in features.items()}
    return verdict(
        (
            f"{quoted(coalition)} guessed {score} of {RUNS} inputs"
            for coalition, score in scores.items()
            if score >= alarm
        ),
        f"at most {max(scores.values())} of {RUNS} guesses were right; {alarm} would be an alarm, which chance raises "
        f"with probability below {FALSE_ALARM:g} per coalition",
    )


def _bits(parts: Mapping[str, bytes]) -> NDArray[np.uint8]:
    ends = (
        data[:_BYTES_PER_END].ljust(_BYTES_PER_END)
        + data[-_BYTES_PER_END:].rjust(_BYTES_PER_END)
        + len(data).to_bytes(4)
        for data in parts.values()
    )
    return np.unpackbits(np.frombuffer(b"".join(ends), np.uint8))


def _score(bits: NDArray[np.uint8], labels: NDArray[np.bool_]) -> int:
    """Let the bits that predict the training labels best vote on the others."""
    agreement = (bits[:RUNS] == labels[:RUNS, None]).mean(axis=0) - 0.5
    best = np.argsort(-np.abs(agreement))[:5]
    guesses = (bits[RUNS:, best] - 0.5) @ agreement[best] ** 3 > 0
    return int((guesses == labels[RUNS:]).sum())
