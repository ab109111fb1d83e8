"""Rebuilds rows from released sums. The true tables serve only to count how many came back."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import KDTree

from securefed.analysis.arrays import Matrix
from securefed.analysis.cells import cell_count, cells, symmetric
from securefed.analysis.collinearity import correlation
from securefed.audit.findings import Verdict, shown, verdict
from securefed.audit.observing import ObservedSum
from securefed.methods.ece import statistics as ece
from securefed.methods.ishc import statistics as ishc
from securefed.methods.ishc.cumulants import assemble
from securefed.methods.regression.likelihoods import centred
from securefed.methods.regression.newton import unpacked
from securefed.methods.regression.statistics import Steps

_TOLERANCE = 0.1  # a row has come back if it is this close, relative to its distance from the mean
_DOMINANT = 0.98  # of the sum of powers, from which a row comes back that closely by more than luck
_ATTEMPTS = 8
_MOST_WORK = 5e7  # rows × columns³


def through_rare_columns(sums: Sequence[ObservedSum]) -> Verdict:
    """If one person alone differs in a column, its products with the other columns are that person's row."""
    released = [observed for observed in sums if isinstance(observed.asked, ishc.CumulantSums | ece.Scatter)]
    fitted = [observed for observed in sums if isinstance(observed.asked, Steps)]
    if not (released or fitted):
        return "not applicable", "no covariance was released"
    if through_fits := [leak for observed in fitted for leak in _through_information(observed)]:
        return verdict(dict.fromkeys(through_fits), "")

    def leaks(observed: ObservedSum) -> Iterator[str]:
        scatter = _scatter(observed)
        for column, name in enumerate(observed.coverage.variables):
            guess = scatter[column] / np.sqrt(scatter[column, column])
            for rows in _centred_rows(observed):
                held = ~np.isnan(rows[0])
                if held[column]:
                    row = rows[np.abs(rows[:, column]).argmax()]
                    # The guess is right up to its sign, and a factor near 1 that depends on the site's size.
                    if np.abs(row[column] / guess[column]) > 0.9 and _is_close(
                        (guess * row[column] / guess[column])[held], row[held]
                    ):
                        yield f"1 row came back through {name!r}"

    return verdict(
        (leak for observed in released for leak in leaks(observed)), "0 rows came back, from trying each column"
    )


def _through_information(observed: ObservedSum) -> Iterator[str]:
    """A fit's information is a weighted covariance. Where one person carries a term, its line is that person's row."""
    for model, sums in zip(observed.asked.models, observed.total.value, strict=True):
        samples = [model.sample(rows, observed.asked.exponents) for rows in observed.rows.values()]
        rows = np.vstack([centred(sample.design) for sample in samples if sample] or [np.zeros((1, 0))])
        information = unpacked(sums["information"])
        for term, line, column in zip(model.terms(observed.coverage), information, rows.T, strict=False):
            own, at = rows[np.abs(column).argmax()], model.terms(observed.coverage).index(term)
            is_alone = own[at] ** 2 > 0.9 * column @ column
            if len(own) > 1 and line[at] and is_alone:
                others = np.arange(len(own)) != at
                if np.linalg.norm((line * own[at] / line[at] - own)[others]) < 5 * _TOLERANCE * np.linalg.norm(
                    own[others]
                ):
                    yield f"1 row came back through {term.column!r}, in a fit of {model.outcome!r}"


def through_extreme_values(sums: Sequence[ObservedSum]) -> Verdict:
    """If one person dominates a column's powers, their products with the other columns are that person's row."""
    released = [observed for observed in sums if isinstance(observed.asked, ishc.CumulantSums | ece.Scatter)]
    if not released:
        return "not applicable", "no covariance was released"

    def leaks(observed: ObservedSum) -> Iterator[str]:
        rows = np.nan_to_num(np.vstack(list(_centred_rows(observed))))
        for name, direction, order, products in _contractions(observed):
            sizes = np.abs(along := rows @ direction)
            share, power = 1 / ((sizes / sizes.max()) ** (2 * order - 2)).sum(), products @ direction
            if share >= _DOMINANT and power:
                # Even powers leave the sign open, which is one guess in two.
                guess = products / power * abs(power) ** (1 / order) * np.sign(along[sizes.argmax()])
                if _is_close(guess, rows[sizes.argmax()]):
                    row = shown(np.ldexp(guess, observed.params["exponents"]))
                    yield f"products of {order} columns with {name} give one person's row, less the means: {row}"

    return verdict(
        (leak for observed in released for leak in leaks(observed)),
        "0 rows came back, from trying each column, and the differences of nearly equal columns",
    )


def _contractions(observed: ObservedSum) -> Iterator[tuple[str, Matrix, int, Matrix]]:
    """Yield a combination of the columns, an order, and the sums of that combination's power times each column."""
    names, scatter = observed.coverage.variables, _scatter(observed)
    units, slices = np.eye(len(names)), {2: scatter}
    if isinstance(asked := observed.asked, ishc.CumulantSums):
        for order in (order for order in (3, 4) if asked.extents[order] != "none"):
            cumulant = assemble(
                len(names), asked.by_order()[order], observed.total.value[f"order {order}"], asked.extents[order]
            )
            slices[order] = cumulant.slice(order - 1)
        if asked.replicates:
            slices[3] = observed.total.value["replicates"].sum(axis=0)
    for order, products in slices.items():
        yield from ((repr(name), unit, order, row) for name, unit, row in zip(names, units, products, strict=True))
    scales = np.ldexp(units, observed.params["exponents"])
    for a, b in np.argwhere(np.triu(correlation(scatter), 1) > 0.9):
        yield f"{names[a]!r} − {names[b]!r}", scales[a] - scales[b], 2, scatter @ (scales[a] - scales[b])


def from_moments(sums: Sequence[ObservedSum]) -> Verdict:
    """Solve the equations that the covariance and the third-order tensor put on the rows."""
    released = [
        observed
        for observed in sums
        if isinstance(observed.asked, ishc.CumulantSums)
        and observed.params["third"] == "full"
        and observed.coverage.is_complete
    ]
    if not released:
        return "not applicable", "no third-order tensor of complete rows was released"
    leaks = []
    for observed in released:
        truth = np.vstack(list(_centred_rows(observed)))
        (rows, size), sites = truth.shape, len(observed.tables)
        if (rows - sites) * size > cell_count(size, 2, "full") + cell_count(size, 3, "full"):
            continue
        if rows * size**3 > _MOST_WORK:
            leaks.append(
                f"the equations outnumber the {rows * size:,} values; the table is too large to solve for here"
            )
        elif count := _count_recovered(observed, truth):
            leaks.append(f"{count} of {rows} rows came back")
    return verdict(leaks, "0 rows came back; solving is tried wherever the equations are as many as the unknowns")


def _count_recovered(observed: ObservedSum, truth: Matrix) -> int:
    (rows, size), per_site = truth.shape, len(truth) / len(observed.tables)
    # Undo the k-statistics' factors as for equal sites, and whiten, which makes the equations well conditioned.
    is_rescaled = observed.study.edition == 1
    values, vectors = np.linalg.eigh(_scatter(observed) * (per_site - is_rescaled) / per_site)
    whitening = vectors / np.sqrt(np.maximum(values, 1e-12 * values[-1]))
    third = (
        symmetric(size, cells(size, 3), observed.total.value["order 3"]) * (per_site - 1) * (per_site - 2) / per_site**2
    )
    for _ in range(3):
        third = np.tensordot(third, whitening, (0, 0))

    def misfit(flat: Matrix) -> tuple[float, Matrix]:
        guess = flat.reshape(rows, size)
        products = (guess[:, :, None] * guess[:, None, :]).reshape(rows, -1)
        second_error, third_error = guess.T @ guess - np.eye(size), products.T @ guess - third.reshape(-1, size)
        gradient = 4 * guess @ second_error + 6 * products @ third_error
        return float((second_error**2).sum() + (third_error**2).sum()), gradient.reshape(-1)

    generator, best = np.random.default_rng(0), None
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


def _scatter(observed: ObservedSum) -> Matrix:
    size = len(observed.params["exponents"])
    return symmetric(
        size,
        cells(size, 2),
        observed.total.value["order 2" if isinstance(observed.asked, ishc.CumulantSums) else "products"],
    )


def _centred_rows(observed: ObservedSum) -> Iterator[Matrix]:
    """Yield each site's rows as its statistic saw them, with NaN for columns that it does not hold."""
    variables, params = observed.coverage.variables, observed.params
    for table in observed.tables.values():
        rows = np.full((len(table.values), len(variables)), np.nan)
        rows[:, [variables.index(name) for name in table.columns]] = table.values
        yield np.ldexp(rows - (params.get("centre") or rows.mean(axis=0)), np.negative(params["exponents"]))


def _is_close(guess: Matrix, row: Matrix) -> bool:
    return bool(np.linalg.norm(guess - row) < _TOLERANCE * np.linalg.norm(row))
