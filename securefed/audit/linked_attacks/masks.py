"""Checks that every value which a party receives is hidden by a uniform mask that serves no other value.

The mask on a value is the true value minus the value that was sent. So two masks are equal exactly if the difference of
two received values is the difference of the two true values, which is what a reused mask gives away.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.audit.findings import Outcome, outcome_of
from securefed.audit.linked_attacks.unmasking import Block, Unmasking
from securefed.audit.linked_attacks.views import LinkedAnalysis
from securefed.crypto.stream import SEED_BYTES
from securefed.multiplication.masks import Masks
from securefed.multiplication.ring import RESIDUE_BYTES, Residues, Ring
from securefed.tables.questions import COMBINATIONS

_RESIDUE_BITS = 8 * RESIDUE_BYTES
_FALSE_ALARM = 1e-12
"""The chance that one bit of one array of sound masks seems biased."""
_UNMASKED_SHARE = 2**-40
"""A masked value is as near to zero as this share of the ring only by a rare chance. Most true values are nearer."""

NamedMasks = Iterator[tuple[str, Residues]]
"""Arrays [prime, vector, row] of masks, each with the name of what it hides."""


def check_masks(unmaskings: Sequence[Unmasking]) -> Outcome:
    leaks: list[str] = []
    names, samples, count = [], [], 0
    for number, unmasking in enumerate(unmaskings, start=1):
        leaks += _sent_unmasked(unmasking)
        for name, masks in _all_masks(unmasking):
            names.append(name if len(unmaskings) == 1 else f"{name} of analysis {number}")
            samples.append(_samples_of(masks))
            count += masks[0].size
            if not masks.any():
                leaks.append(f"the masks on {names[-1]} are zero")
            elif _is_biased(masks):
                leaks.append(f"the masks on {names[-1]} are not uniform")
    leaks += _reused(names, samples)
    if not leaks and not all(unmasking.is_right for unmasking in unmaskings):
        return "not examined", "the audit could not recover the values under the masks; see dealer-with-site"
    return outcome_of(leaks, f"{count:,} masks have unbiased bits, and none is used twice")


def looks_unmasked(ring: Ring, values: Residues) -> bool:
    """Say whether several of these numbers are far smaller than random numbers of the ring would be."""
    flat = values.reshape(ring.size, -1)
    sample = flat[:, :: max(flat.shape[1] // 1000, 1)]
    return bool((np.abs(ring.to_ints(sample)) < ring.largest * _UNMASKED_SHARE).sum() > 1)


def _sent_unmasked(unmasking: Unmasking) -> Iterator[str]:
    """This attack needs only what a site receives."""
    for block in unmasking.blocks:
        for site, columns in zip(unmasking.analysis.sites, block.columns, strict=True):
            if looks_unmasked(unmasking.ring, columns):
                yield f"the other sites can read the columns of {site!r} in block {block.number}"
        if looks_unmasked(unmasking.ring, unmasking.ring.reduced(2 * block.weighted_shares[:, :1])):
            yield f"{unmasking.analysis.sites[-1]!r} can read the rows' weights in block {block.number}"


def _all_masks(unmasking: Unmasking) -> NamedMasks:
    if unmasking.is_right:
        for block in unmasking.blocks:
            for name, masks in _masks_of_block(unmasking, block):
                if masks.size:
                    yield f"{name} in block {block.number}", masks
    yield from _masks_of_combinations(unmasking.analysis)


def _masks_of_block(unmasking: Unmasking, block: Block) -> NamedMasks:
    """Solve the equations of protocols/multiplication/README.md for their masks."""
    plan, ring = unmasking.multiplication, unmasking.ring
    columns, masked = unmasking.true_columns(block), np.hstack(block.columns)
    column_masks = ring.reduced(columns - masked)

    a, b = plan.products.T
    corrections = ring.zeros(len(a), masked.shape[2])
    for at, of_site in enumerate(block.corrections):
        corrections[:, plan.is_second_factor(at)] = of_site
    offsets = ring.reduced(ring.times(column_masks[:, a], column_masks[:, b]) - corrections)
    first_halves = ring.reduced(ring.times(columns[:, a], masked[:, b]) + offsets)
    second_halves = ring.reduced(ring.times(masked[:, a], column_masks[:, b]) + corrections)

    product_masks = np.zeros_like(corrections)
    for at, site in enumerate(unmasking.analysis.sites):
        halves = np.where(plan.is_first_factor(at)[:, None], first_halves, second_halves)[:, plan.halves_of(at)]
        half_masks = ring.reduced(halves - block.halves[at])
        product_masks[:, plan.halves_of(at)] += half_masks
        yield f"the columns of {site!r}", column_masks[:, plan.columns_of(at)]
        yield f"the halves of {site!r}", half_masks
        yield f"the corrections for {site!r}", offsets[:, plan.is_second_factor(at)]

    if plan.is_weighted:
        weights = unmasking.weights[block.number]
        weighted_masks = ring.times(np.hstack([column_masks, product_masks]), weights[:, None])
        shared = np.hstack([ring.halved(weights)[:, None], weighted_masks])
        yield "the weights", ring.reduced(shared - block.weighted_shares)


def _masks_of_combinations(analysis: LinkedAnalysis) -> NamedMasks:
    ring, cells = analysis.plan.ring, len(analysis.plan.cells)
    openings = list(analysis.opened_moments())
    for number, question in enumerate(analysis.asked(COMBINATIONS), start=1):
        for piece in question.from_coordinator:
            if analysis.dealer in piece.readers:
                masks = Masks(ring, piece.data[:SEED_BYTES]).draw("weights", 0, question.total.shape[1] - cells, cells)
                yield f"the coefficients in question {number} for combinations", masks
        # The coordinator gets every moment under a mask. Where it has also opened the moment, that mask is known.
        for is_opened, moments in openings[-1:]:
            masks = ring.reduced(moments - question.total[:, :cells][:, is_opened])
            yield f"the moments in question {number} for combinations", masks[:, None]


def _is_biased(masks: Residues) -> bool:
    """Test each bit by Hoeffding's inequality. The primes are so near 2**24 that a sound bit is 1 half of the time."""
    allowed = math.sqrt(math.log(2 / _FALSE_ALARM) / (2 * masks.size))
    return any(abs(np.count_nonzero(masks & (1 << bit)) / masks.size - 0.5) > allowed for bit in range(_RESIDUE_BITS))


def _samples_of(masks: Residues) -> NDArray[np.complex128]:
    """Return groups of three residues. A group has 72 bits, and so recurs only if masks do.

    Each mask gives one group, from its first three primes. But a random stream that is used again for an array of
    another shape falls on other rows and primes. So there are also groups of three rows in succession, which start at
    each residue that is a multiple of 8, wherever that residue is.
    """
    flat = masks.ravel()
    starts = np.flatnonzero(flat[:-2] % 8 == 0)
    of_masks, of_rows = masks[:3].reshape(3, -1), flat[starts + np.arange(3)[:, None]]
    if masks[0].size == 1:  # the two kinds of group would be the same
        of_rows = of_rows[:, :0]
    first, second, third = np.hstack([of_masks, of_rows], dtype=np.int64)
    # A complex number holds the three residues exactly, and NumPy can sort it.
    return np.asarray((first << _RESIDUE_BITS | second) + 1j * third)


def _reused(names: Sequence[str], samples: Sequence[NDArray[np.complex128]]) -> Iterator[str]:
    if not samples:
        return
    groups = np.concatenate(samples)
    order = np.argsort(groups, kind="stable")
    groups, owners = groups[order], np.repeat(np.arange(len(names)), list(map(len, samples)))[order]
    repeats = np.flatnonzero(groups[1:] == groups[:-1])
    for first, second in sorted(set(zip(owners[repeats].tolist(), owners[repeats + 1].tolist(), strict=True))):
        if first == second:
            yield f"a mask is used twice within {names[first]}"
        else:
            yield f"the same masks are on {names[first]} and on {names[second]}"
