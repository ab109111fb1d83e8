"""Looks for the moments, and for the coordinator's coefficients, in the views of the sites and the dealer.

A site that has the moments can solve them, with its own columns, for other sites' values. The coefficients of a
combination are computed from the covariance, and so must stay with the coordinator too.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from securefed.analysis.linked.moments import LinkedMoments
from securefed.analysis.linked.own_columns import Findings
from securefed.audit.findings import Outcome, outcome_of, shown
from securefed.audit.linked_attacks.masks import looks_unmasked
from securefed.audit.linked_attacks.searching import Secrets
from securefed.audit.linked_attacks.views import LinkedAnalysis, OpenedQuestion
from securefed.audit.recovery import recoveries
from securefed.audit.views import Opened
from securefed.crypto.stream import SEED_BYTES
from securefed.errors import quoted
from securefed.multiplication.ring import Residues, Ring
from securefed.tables.questions import COLUMNS, COMBINATIONS

_LARGEST_COUNT = 2**16
_DIGEST_LENGTH = 44
"""That of 32 bytes in base64."""
_FIRST_BYTES = 480
"""How much of an array is searched for."""

Form = tuple[bytes, str, str]
"""Some secret bytes, what they are, and the site that may know them or ""."""


def check_moments(analyses: Sequence[LinkedAnalysis]) -> Outcome:
    leaks: list[str] = []
    for analysis in analyses:
        leaks += _in_messages(analysis)
        for question in analysis.questions:
            leaks += _in_parameters(analysis, question)
            leaks += _from_coordinator(analysis, question)
        for question in analysis.questions[1:]:
            for part in question.observed.parts or [question.observed]:
                leaks += recoveries(Opened(part), [(party,) for party in (*analysis.sites, analysis.dealer)])
    return outcome_of(
        leaks, "no site and no dealer saw a total, another site's share, a covariance or an unmasked coefficient"
    )


def _in_parameters(analysis: LinkedAnalysis, question: OpenedQuestion) -> Iterator[str]:
    """A question needs only names, small counts and a digest. Anything else could be moments, in any unit."""
    for name, parameter in question.observed.params.items():
        where = f"in the parameter {name!r} of {question.statistic!r}"
        values = list(_leaves(parameter))
        numbers = [value for value in values if isinstance(value, int | float)]
        if any(isinstance(number, float) or abs(number) > _LARGEST_COUNT for number in numbers):
            yield f"the sites can read the numbers {shown(numbers)} {where}"
        texts = [value for value in values if isinstance(value, str | bytes) and value not in analysis.study.holding]
        if any(len(text) > _DIGEST_LENGTH for text in texts):
            yield f"the sites can read data that are neither a name nor a digest {where}"


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _from_coordinator(analysis: LinkedAnalysis, question: OpenedQuestion) -> Iterator[str]:
    """The coordinator sends nothing of its own but masked coefficients to the sites, and their seed to the dealer."""
    ring = analysis.plan.ring
    for piece in question.from_coordinator:
        is_for_dealer, expected_bytes = analysis.dealer in piece.readers, 0
        if question.statistic == COMBINATIONS and piece.round == 0:
            cells = len(analysis.plan.cells)
            coefficients = (question.total.shape[1] - cells) * cells
            expected_bytes = SEED_BYTES if is_for_dealer else ring.bytes_for(coefficients)
        if len(piece.data) != expected_bytes:
            yield f"{quoted(piece.readers)} can read {len(piece.data):,} unexplained bytes in {piece.name}"
        elif not is_for_dealer and looks_unmasked(ring, ring.from_bytes(piece.data, coefficients)):
            yield f"{quoted(piece.readers)} can read unmasked coefficients in {piece.name}"


def _in_messages(analysis: LinkedAnalysis) -> Iterator[str]:
    forms = [*_totals_and_shares(analysis), *_floats(analysis)]
    # Bytes with few different values, such as those of the float 1.0, also occur in harmless data.
    meanings = {secret: (what, owner) for secret, what, owner in forms if len(set(secret)) >= 6}
    secrets = Secrets(meanings)
    for piece in analysis.pieces:
        for what, owner in dict.fromkeys(meanings[secret] for secret in secrets.found_in(piece.data)):
            allowed = [analysis.coordinator, owner]
            if owner and piece.sender == analysis.dealer:
                allowed.append(analysis.dealer)  # where a site adds nothing of its own, its share is what was dealt
            # The sender counts too: a key holder that decrypts a total has seen that total.
            if parties := [party for party in (piece.sender, *piece.readers) if party not in allowed]:
                yield f"{quoted(parties)} can read {what} in {piece.name}"


def _totals_and_shares(analysis: LinkedAnalysis) -> Iterator[Form]:
    ring = analysis.plan.ring
    for question in analysis.questions[1:]:
        total, statistic = question.total, question.statistic
        arrays = [(total, f"the total of {statistic!r}", "")]
        for site, added in question.observed.added():
            share = added.astype(np.int32).reshape(total.shape)
            arrays.append((share, f"the share of {site!r} in {statistic!r}", site))
            if len(analysis.sites) > 2:
                arrays.append((total - share, f"what completes the share of {site!r} in {statistic!r}", ""))
        for residues, what, owner in arrays:
            yield from ((secret, what, owner) for secret in _written(ring, residues))


def _written(ring: Ring, residues: Residues) -> Iterator[bytes]:
    """Yield short stretches of an array, as the multiplication, the secure sum or NumPy would write it."""
    reduced = ring.reduced(residues.copy())
    writings = [(ring.to_bytes(reduced), 8)]
    for array in (residues, reduced):
        writings += [(array.astype(kind).tobytes(), 3 * np.dtype(kind).itemsize) for kind in ("<u4", "<i8", "<f8")]
    for data, length in writings:
        for start in range(0, min(len(data), _FIRST_BYTES) - length + 1, length):
            yield data[start : start + length]


def _floats(analysis: LinkedAnalysis) -> Iterator[Form]:
    """Compute the means and the covariance as the coordinator does."""
    matching = analysis.matching.observed
    *_, rows = matching.total.value["counts"].astype(int).tolist()
    findings = map(Findings._make, matching.total.value["findings"].astype(int).tolist())
    exponents = {name: found.exponent for name, found in zip(matching.params[COLUMNS], findings, strict=True)}
    moments = LinkedMoments(analysis.plan, rows, exponents)
    for is_opened, total in analysis.opened_moments():
        moments.add(is_opened, total)
        scatter = moments.scatter.ravel()
        sums = analysis.plan.ring.to_ints(total[:, :_FIRST_BYTES]).astype(float)
        for number in np.concatenate([sums, moments.means, scatter, scatter / rows, scatter / (rows - 1)]):
            for kind in ("<f8", ">f8"):  # NumPy writes the first, and MessagePack the second
                yield np.array(number, kind).tobytes(), "moments as floats", ""
