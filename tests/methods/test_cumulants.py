"""The summed cumulants, against SciPy's k-statistics of linear combinations."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy.stats import kstat

import securefed as sf
from securefed.analysis.in_process import connect_tables
from securefed.analysis.screening.needs import Needs
from securefed.analysis.session import Session
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.ishc import summing
from securefed.methods.ishc.cumulants import Pairs, Tensor
from securefed.methods.ishc.pruning import prune
from securefed.methods.ishc.statistics import CumulantSums
from securefed.methods.linear import statistic as linear
from securefed.tables.tensor_cells import cell_count, cells
from tests.support import simulated


def joint(*columns):
    """A joint k-statistic by polarisation: it is the multilinear part of the k-statistic of sums."""
    order = len(columns)
    subsets = (subset for size in range(1, order + 1) for subset in combinations(columns, size))
    terms = ((-1) ** (order - len(subset)) * kstat(sum(subset) - sum(subset).mean(), order) for subset in subsets)
    return sum(terms) / np.prod(range(1, order + 1))


def expected(tables, names):
    holders = [table for table in tables if set(names) <= set(table)]
    values = [joint(*(table[name].to_numpy() for name in names)) for table in holders]
    return np.average(values, weights=[len(table) - (len(names) == 2) for table in holders])


def sum_tensors(session):
    cumulants, _ = summing.sum_tensors(session)
    return cumulants


def screened(tables):
    session = Session(connect_tables(tables, "plaintext", {"min_contributors": 1}))
    linear.screen(session, Needs([CumulantSums]))
    return session


@pytest.fixture
def tables():
    tables = simulated(size=4, sites=4, rows=300)[1]
    return [table[:rows] + rows for table, rows in zip(tables, (11, 50, 120, 300), strict=True)]


def test_full_tensors_with_a_denominator_for_each_cell(tables):
    tables[1], tables[2] = tables[1][["x3", "x1", "x0"]], tables[2][["x2", "x1"]]
    session = screened(tables)
    summed = sum_tensors(session)
    singles, pairs = cells(4, 1).tolist(), cells(4, 2).tolist()
    for matrix, rows, columns in [
        (summed.covariance.matrix, singles, singles),
        (summed.third.folded, pairs, singles),
        (summed.fourth.folded, pairs, pairs),
    ]:
        for row, column in np.ndindex(matrix.shape):
            cell = rows[row] + columns[column]
            found = matrix[row, column] * session.profile.scales.scale[cell].prod()
            assert found == pytest.approx(expected(tables, [session.variables[k] for k in cell]), rel=1e-7)


def test_pairwise_cumulants_and_the_papers_matrix(tables):
    tables = [tables[3][["x0", "x1"]], tables[3][["x2", "x0"]][:200], tables[3][["x1", "x2"]][50:]]
    session = screened(tables)
    summed, replicates = sum_tensors(session), summing.sum_replicates(screened(tables), 8)[0].matrices
    assert isinstance(summed.fourth, Pairs)
    for a, b in np.ndindex(3, 3):
        assert replicates.mean(axis=0)[a, b] == pytest.approx(expected(tables, [f"x{a}", f"x{a}", f"x{b}"]), rel=1e-7)
        for order, cumulant in ((3, summed.third), (4, summed.fourth)):
            for times in range(1, order):
                cell = [a] * times + [b] * (order - times)
                found = cumulant.slice(times)[a, b] * session.profile.scales.scale[cell].prod()
                assert found == pytest.approx(expected(tables, [f"x{k}" for k in cell]), rel=1e-7)


def test_deflation_gives_the_cumulants_of_the_residuals(tables):
    session = screened(tables[3:])
    summed, rows = sum_tensors(session), tables[3].to_numpy() / session.profile.scales.scale
    tensors = summed.third, summed.fourth
    for source, effects in [(1, np.array([0.5, -2, 1])), (2, np.array([3, -0.25]))]:
        rows = np.delete(rows, source, axis=1) - np.outer(rows[:, source], effects)
        tensors = [tensor.deflate(source, effects) for tensor in tensors]
        for order, tensor in enumerate(tensors, start=3):
            assert isinstance(tensor, Tensor)
            for times, a, b in product(range(1, order), *[range(len(effects))] * 2):
                columns = rows.T[[a] * times + [b] * (order - times)]
                assert tensor.slice(times)[a, b] == pytest.approx(joint(*columns), rel=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_pruning_is_backward_elimination_by_least_squares(seed):
    (table,) = simulated(seed, size=9, sites=1, rows=150)[1]
    session, rows = screened([table]), (table - table.mean()).to_numpy()
    constraints = Constraints.of(sf.Knowledge(required=[("x0", "x8")]), session.variables)
    fit = prune(sum_tensors(session).covariance, range(9), constraints)
    for effect in range(9):
        causes, freedom = list(range(effect)), len(rows) - 1
        while causes:
            slopes, squares, *_ = np.linalg.lstsq(rows[:, causes], rows[:, effect])
            variances = (
                np.linalg.inv(rows[:, causes].T @ rows[:, causes]).diagonal() * squares / (freedom - len(causes))
            )
            strength = np.where([(cause, effect) == (0, 8) for cause in causes], np.inf, slopes**2 / variances)
            if strength.min() > np.log(freedom):
                break
            del causes[strength.argmin()]
        assert np.flatnonzero(fit.weights[effect]).tolist() == causes


def test_chunks_add_up(monkeypatch):
    tables = simulated(size=3, rows=2500)[1]
    whole = sum_tensors(screened(tables)).fourth.folded
    monkeypatch.setattr("securefed.tables.rows._CHUNK_CELLS", 1)
    assert sum_tensors(screened(tables)).fourth.folded == pytest.approx(whole, rel=1e-10)


@pytest.mark.slow
def test_replicates_spread_as_the_cumulant_does_from_sample_to_sample():
    estimates, variances = [], []
    for seed in range(150):
        noise = np.random.default_rng(seed).uniform(size=(600, 2)) ** 3
        replicates = summing.sum_replicates(screened([noise @ [[1, 0.5], [0, 1]]]), 12)[0].matrices
        estimates.append(replicates.mean(axis=0))
        variances.append(replicates.var(axis=0, ddof=1) / 12)
    assert np.sqrt(np.mean(variances, axis=0)) == pytest.approx(np.std(estimates, axis=0), rel=0.2)


@pytest.mark.parametrize("extent", ["full", "pairs", "none"])
@pytest.mark.parametrize("order", [2, 3, 4])
def test_only_distinct_cells_are_sent(order, extent):
    listed = cells(6, order, extent).tolist()
    assert len({tuple(sorted(cell)) for cell in listed}) == len(listed) == cell_count(6, order, extent)
