"""Tries to rebuild people's rows from released sums. The true tables serve only to check the guesses."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import KDTree

from securefed.array_types import Matrix
from securefed.audit.findings import Outcome, outcome_of, shown
from securefed.audit.observing import ObservedSum
from securefed.audit.output_attacks.products import Products, products_in
from securefed.methods.describe.statistics import BaselineMeans
from securefed.methods.regression.newton import unpacked
from securefed.methods.regression.sample import centred
from securefed.methods.regression.statistics import Steps
from securefed.names import key
from securefed.tables.tensor_cells import cell_count

_TOLERANCE = 0.1
"""A row counts as recovered if the guess is this close, relative to the row's distance from the mean."""
_DOMINANT = 0.98
"""A person must have this share of a sum of powers before a close guess at their row counts as more than luck."""
_ATTEMPTS = 8
_MOST_WORK = 5e7
"""The largest rows × columns³ for which the moment equations are solved."""


def through_rare_columns(sums: Sequence[ObservedSum]) -> Outcome:
    """Try each column as a flag that one person alone has. Its products with the other columns are then their row."""
    released = products_in(sums)
    fitted = [observed for observed in sums if isinstance(observed.asked, Steps)]
    if not (released or fitted):
        return "not applicable", "no covariance was released"
    if through_fits := [leak for observed in fitted for leak in _through_information(observed)]:
        return outcome_of(dict.fromkeys(through_fits), "")

    def leaks(products: Products) -> Iterator[str]:
        scatter = products.slices[2]
        for column, name in enumerate(products.names):
            guess = scatter[column] / np.sqrt(abs(scatter[column, column]))
            if not guess[column] > 0:
                continue
            for rows in products.rows:
                held = ~np.isnan(rows[0])
                if not held[column]:
                    continue
                row = rows[np.abs(rows[:, column]).argmax()]
                # The guess is right up to its sign, and a factor near 1 that depends on the site's size.
                factor = row[column] / guess[column]
                if np.abs(factor) > 0.9 and _is_close(factor * guess[held], row[held]):
                    yield f"1 row came back through {name!r}"

    return outcome_of(
        (leak for products in released for leak in leaks(products)), "0 rows came back, from trying each column"
    )


def _through_information(observed: ObservedSum) -> Iterator[str]:
    """Try the same on a fit's information matrix, which is a weighted covariance of the model's terms."""
    for model, sums in zip(observed.asked.models, observed.total.value, strict=True):
        samples = [model.sample(rows, observed.asked.exponents) for rows in observed.rows.values()]
        rows = np.vstack([centred(sample.design, sample.weights) for sample in samples if sample] or [np.zeros((1, 0))])
        information = unpacked(sums["information"])
        terms = model.terms(observed.coverage)
        for at, (term, line, column) in enumerate(zip(terms, information, rows.T, strict=False)):
            row = rows[np.abs(column).argmax()]
            is_alone = row[at] ** 2 > 0.9 * column @ column
            if len(row) > 1 and line[at] and is_alone:
                guess = line * row[at] / line[at]
                others = np.arange(len(row)) != at
                if _is_close(guess[others], row[others], 5 * _TOLERANCE):
                    yield f"1 row came back through {term.column!r}, in a fit of {model.outcome!r}"


def through_extreme_values(sums: Sequence[ObservedSum]) -> Outcome:
    """Look for a person who dominates a column's powers. Their products with other columns are that person's row."""
    released = products_in(sums)
    tables = [observed for observed in sums if isinstance(observed.asked, BaselineMeans)]
    if not (released or tables):
        return "not applicable", "no covariance or baseline table was released"
    if through_spreads := [leak for observed in tables for leak in _through_spread(observed)]:
        return outcome_of(through_spreads, "")

    def leaks(released: Products) -> Iterator[str]:
        rows = np.nan_to_num(np.vstack(released.rows or [0 * released.units]))
        for name, direction, order, products in _contractions(released):
            along = rows @ direction
            sizes = np.abs(along)
            if not sizes.any():
                continue
            share = 1 / ((sizes / sizes.max()) ** (2 * order - 2)).sum()
            power = products @ direction
            if share >= _DOMINANT and power:
                # Even powers leave the sign open, which is one guess in two.
                guess = products / power * abs(power) ** (1 / order) * np.sign(along[sizes.argmax()])
                if _is_close(guess, rows[sizes.argmax()]):
                    row = shown(guess * released.units)
                    yield f"products of {order} columns with {name} give one person's row, less the means: {row}"

    return outcome_of(
        (leak for products in released for leak in leaks(products)),
        "0 rows came back, from trying each column, and the differences of nearly equal columns",
    )


def _through_spread(observed: ObservedSum) -> Iterator[str]:
    """Look for a person who dominates a column's squares. A baseline table's spread then gives their value."""
    sums = observed.total.value
    for name, arms in zip(observed.asked.columns(), [*sums["by arm"], *sums["overall"]], strict=True):
        people, total, squares, _ = arms.sum(axis=0)
        values = observed.stacked[key(name)].dropna().to_numpy()
        deviations = np.abs(values - values.mean())
        guess = np.sqrt(max(squares - total**2 / people, 0))
        if deviations.max() ** 2 >= _DOMINANT * deviations @ deviations > 0 and _is_close(guess, deviations.max()):
            yield f"the standard deviation of {name!r} gives one person's distance from the mean: {guess:.6g}"


def _contractions(released: Products) -> Iterator[tuple[str, Matrix, int, Matrix]]:
    """Yield where to look for an extreme person: each column, and each difference of similar columns.

    Each comes as its name, its coefficients, an order k, and the sums of its (k−1)-th power times each column.
    """
    names = released.names
    scatter = released.slices[2]
    units = np.eye(len(names))
    for order, products in released.slices.items():
        yield from ((repr(name), unit, order, row) for name, unit, row in zip(names, units, products, strict=True))
    scales = np.diag(released.units)
    spread = np.sqrt(np.abs(scatter.diagonal()))
    for a, b in np.argwhere(np.triu(scatter > 0.9 * np.outer(spread, spread), 1)):
        yield f"{names[a]!r} − {names[b]!r}", scales[a] - scales[b], 2, scatter @ (scales[a] - scales[b])


def from_moments(sums: Sequence[ObservedSum]) -> Outcome:
    """Solve the covariance and the third moments for the rows, wherever they are as many equations as unknowns."""
    released = [products for products in products_in(sums) if products.moments and products.rows]
    if not released:
        return "not applicable", "no third-order tensor of complete rows was released"
    leaks = []
    for products in released:
        assert products.moments is not None
        truth = np.vstack(products.rows)
        rows, size = truth.shape
        unknowns = (rows - len(products.rows)) * size  # each site's rows are centred, which fixes one of them
        if unknowns > cell_count(size, 2, "full") + cell_count(size, 3, "full"):
            continue
        if rows * size**3 > _MOST_WORK:
            leaks.append(
                f"the released moments are enough equations for all {rows * size:,} values, though the table is too "
                "large for the audit to solve them"
            )
        elif count := _count_recovered(*products.moments, truth):
            leaks.append(f"{count} of {rows} rows came back")
    return outcome_of(leaks, "0 rows came back; solving is tried wherever the equations are as many as the unknowns")


def _count_recovered(second: Matrix, third: Matrix, truth: Matrix) -> int:
    """Search for rows that have these second and third moments, and count the true rows that are near one of them."""
    rows, size = truth.shape
    values, vectors = np.linalg.eigh(second)
    # Whitening makes the equations well conditioned. Noise can have made a variance negative.
    whitening = vectors / np.sqrt(np.maximum(np.abs(values), 1e-12 * values[-1]))
    for _ in range(3):
        third = np.tensordot(third, whitening, (0, 0))

    def misfit(flat: Matrix) -> tuple[float, Matrix]:
        guess = flat.reshape(rows, size)
        products = (guess[:, :, None] * guess[:, None, :]).reshape(rows, -1)
        second_error = guess.T @ guess - np.eye(size)
        third_error = products.T @ guess - third.reshape(-1, size)
        gradient = 4 * guess @ second_error + 6 * products @ third_error
        return float((second_error**2).sum() + (third_error**2).sum()), gradient.reshape(-1)

    generator = np.random.default_rng(0)
    best = None
    for _ in range(_ATTEMPTS):
        start = generator.normal(size=rows * size) / np.sqrt(rows)
        found = minimize(misfit, start, jac=True, method="L-BFGS-B", options={"maxiter": 3000, "ftol": 1e-14})
        best = found if best is None or found.fun < best.fun else best
        if best.fun < 1e-6:
            break
    assert best is not None
    whitened = truth @ whitening
    distances = KDTree(best.x.reshape(rows, size)).query(whitened)[0]
    return int((distances < _TOLERANCE * np.linalg.norm(whitened, axis=1)).sum())


def _is_close(guess: Matrix, row: Matrix, tolerance: float = _TOLERANCE) -> bool:
    return bool(np.linalg.norm(guess - row) < tolerance * np.linalg.norm(row))
