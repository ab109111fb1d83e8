"""FedISHC and FedHC (Chen et al., AAAI 2026). For the paper's errors, see docs/reference/discovery-algorithms.md.

A cumulant matrix holds cum(a, a, b) at [a, b]. The rows are split into parts, and each part gives one replicate of the
matrix. The solver works on a stack of matrices: first that of all the rows, and then one without each part. So every
quantity that it derives comes with jackknife replicates, which give its tests and standard errors.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.methods.graphs.knowledge import Constraints

# The test has little power on small samples, and failing to reject is no reason to discard a large effect.
NEGLIGIBLE = 0.1


@dataclass(frozen=True, eq=False)
class Solution:
    """A causal order, with total effects (`mixing`) and direct effects (`weights`), indexed [effect, cause]."""

    order: list[int]
    mixing: Matrix
    weights: Matrix
    std_errors: Matrix
    symmetric: Flags
    """Marks the variables whose third cumulant could pass for 0. Their effects are divided by it, and so unreliable."""


def solve(replicates: Matrix, constraints: Constraints, *, eliminate: bool = True, alpha: float = 0.05) -> Solution:
    """Find the order and the effects from replicates whose mean is the cumulant matrix.

    With `eliminate` this is FedISHC, which deflates the matrix after each source. Without, it is FedHC.
    """
    count, size = len(replicates), replicates.shape[1]
    whole = replicates.mean(axis=0, keepdims=True)
    stack = whole if count == 1 else np.concatenate([whole, (count * whole - replicates) / (count - 1)])
    mixing = np.tile(np.eye(size), (len(stack), 1, 1))
    remaining, order, symmetric = list(range(size)), [], np.zeros(size, bool)
    first_sums = tau(stack[0]).sum(axis=1)
    while remaining:
        sums = tau(stack[0][np.ix_(remaining, remaining)]).sum(axis=1) if eliminate else first_sums[remaining]
        # No sum is exactly 0 in a sample, so the smallest marks the source.
        source = remaining.pop(int(np.where(constraints.ready(remaining), sums, np.inf).argmin()))
        order.append(source)
        own, cross = stack[:, source, source, None], stack[:, source, remaining]
        symmetric[source] = p_values(own)[0] > alpha or not own.all()
        # cum(s, s, x) / cum(s, s, s) is the total effect. Lemma 2 prints cum(x, x, s), which gives its square.
        effects = np.divide(cross, own, out=np.zeros_like(cross), where=own != 0)
        dependent = (
            (p_values(cross) <= alpha) | (np.abs(effects[0]) >= NEGLIGIBLE) | constraints.required[source, remaining]
        )
        mixing[:, remaining, source] = effects * dependent
        if eliminate:
            removed = mixing[:, :, source]
            stack = stack - own[:, :, None] * (removed**2)[:, :, None] * removed[:, None, :]
    weights = _direct_effects(mixing, order)
    std_errors = np.sqrt((count - 1) * weights[1:].var(axis=0)) if count > 1 else np.full((size, size), np.nan)
    return Solution(_siblings_first(mixing[0], order, constraints), mixing[0], weights[0], std_errors, symmetric)


def tau(cumulants: Matrix) -> Matrix:
    """Return the paper's τ (Eq. 4). If a is a source, its whole row is 0."""
    return np.asarray(np.abs(cumulants.diagonal()[:, None] * cumulants.T - cumulants**2))


def p_values(stack: Matrix) -> Matrix:
    """Test each entry against 0, by the exact permutation test that flips the signs of its pseudo-values."""
    count = len(stack) - 1
    if not count:
        return np.asarray(stack[0] == 0, float)
    pseudo = (count * stack[0] - (count - 1) * stack[1:]).reshape(count, -1)
    observed = np.abs(pseudo.sum(axis=0)) * (1 - 1e-12)
    blocks = np.array_split(_signs(count), 1 + pseudo.shape[1] * 2**count // 2**22)  # to bound the memory
    extreme = sum((np.abs(signs @ pseudo) >= observed).sum(axis=0) for signs in blocks)
    return np.asarray(extreme / 2 ** (count - 1)).reshape(stack.shape[1:])


@cache
def _signs(count: int) -> Matrix:
    """Return every pattern of `count` signs whose last sign is +, one in each row."""
    return np.asarray(1.0 - 2 * (np.arange(2 ** (count - 1))[:, None] >> np.arange(count) & 1))


def _direct_effects(mixing: Matrix, order: list[int]) -> Matrix:
    """Return B = I − A⁻¹ by forward substitution, which keeps the zeros of a triangular A exact."""
    inverse = np.tile(np.eye(len(order)), (len(mixing), 1, 1))
    for position, effect in enumerate(order):
        earlier = order[:position]
        inverse[:, effect] -= np.einsum("rk,rkj->rj", mixing[:, effect, earlier], inverse[:, earlier])
    return np.eye(len(order)) - inverse


def _siblings_first(mixing: Matrix, order: list[int], constraints: Constraints) -> list[int]:
    """Sort the order by depth in the graph, so that sources which do not affect each other stand together."""
    level = np.zeros(len(order), int)
    for position, effect in enumerate(order):
        above = [cause for cause in order[:position] if mixing[effect, cause] or constraints.precedes[cause, effect]]
        level[effect] = level[above].max(initial=-1) + 1
    return sorted(order, key=lambda variable: level[variable])
