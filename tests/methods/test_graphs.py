"""Graph algorithms, against listing every DAG of the class."""

import math
from collections import Counter
from itertools import combinations, permutations

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from securefed.methods.ece.adjustment import possibilities
from securefed.methods.ece.counting import count_dags
from securefed.methods.ece.learning import structure
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints


def colliders(dag):
    return {
        (a, child, b)
        for child in range(len(dag))
        for a, b in combinations(np.flatnonzero(dag[:, child]), 2)
        if not (dag[a, b] or dag[b, a])
    }


def equivalent(dag, known):
    oriented = {((dag | dag.T) & np.less.outer(order, order)).tobytes() for order in permutations(range(len(dag)))}
    candidates = (np.frombuffer(packed, bool).reshape(dag.shape) for packed in oriented)
    return [other for other in candidates if colliders(other) == colliders(dag) and not (known & ~other).any()]


def random_dag(seed, knowledge):
    generator = np.random.default_rng(seed)
    dag = np.triu(generator.random((6, 6)) < generator.uniform(0.3, 0.95), 1)
    if seed % 2:  # marrying parents leaves no collider, and so the largest classes
        for child in range(5, 0, -1):
            dag |= np.triu(np.outer(dag[:, child], dag[:, child]), 1)
    order = generator.permutation(6)
    dag = dag[np.ix_(order, order)]
    return generator, dag, dag & (generator.random((6, 6)) < knowledge)


cases = given(st.integers(0, 10**6), st.sampled_from([0, 0.15, 0.3]))


@pytest.mark.slow
@settings(max_examples=200)
@cases
def test_the_closure_is_the_union_of_the_class_and_counts_it(seed, knowledge):
    _, dag, known = random_dag(seed, knowledge)
    graph, listed = pdag.cpdag(dag, known), equivalent(dag, known)
    assert np.array_equal(graph, np.any(listed, axis=0))
    assert count_dags(graph) == len(listed)
    oriented = pdag.orient(dag | dag.T, pdag.directed(graph), range(6))
    assert any(np.array_equal(oriented, other) for other in listed)


@pytest.mark.slow
@settings(max_examples=60)
@cases
def test_adjustment_sets_give_the_effect_of_each_dag(seed, knowledge):
    generator, dag, known = random_dag(seed, knowledge)
    mixing = np.linalg.inv(np.eye(6) - dag.T * generator.uniform(0.3, 1, (6, 6)))
    covariance, listed, pairs = mixing @ mixing.T, equivalent(dag, known), list(permutations(range(6), 2))

    def effect(x, y, adjustment):
        if adjustment is None or y in adjustment:
            return 0
        chosen = [x, *adjustment]
        return round(np.linalg.solve(covariance[np.ix_(chosen, chosen)], covariance[chosen, y])[0], 7)

    for estimator in ("global", "local", "optimal"):
        for pair in possibilities(pdag.cpdag(dag, known), pairs, estimator, np.zeros_like(dag), "abcdef"):
            x, y = pair.treatment, pair.outcome
            parent_sets = [tuple(np.flatnonzero(other[:, x])) for other in listed]
            expected = Counter(
                effect(x, y, parents) for parents in (parent_sets if estimator == "global" else set(parent_sets))
            )
            found = Counter()
            for adjustment, multiplicity in pair.multiplicities.items():
                found[effect(x, y, adjustment)] += multiplicity
            assert found == expected
            assert bool(pair.open_neighbours) == (len(expected) > 1)


def test_counting_large_classes():
    assert count_dags(~np.eye(30, dtype=bool)) == math.factorial(30)
    assert count_dags(nx.to_numpy_array(nx.balanced_tree(3, 3), dtype=bool)) == 40


@pytest.mark.peers
@pytest.mark.parametrize("seed", range(10))
def test_counting_agrees_with_the_cliquepicking_package(seed):
    cliquepicking = pytest.importorskip("cliquepicking")
    chordal = nx.complete_to_chordal_graph(nx.gnp_random_graph(25, 0.15, seed))[0]
    assert count_dags(nx.to_numpy_array(chordal, dtype=bool)) == cliquepicking.mec_size(
        list(chordal.to_directed().edges)
    )


@settings(max_examples=200)
@given(st.integers(0, 10**6))
def test_any_test_results_resolve_to_a_valid_class_whatever_the_column_order(seed):
    generator = np.random.default_rng(seed)
    skeleton = pdag.adjacent(np.triu(generator.random((7, 7)) < 0.45, 1))
    claimed = [triple for triple in pdag.unshielded_triples(skeleton) if generator.random() < 0.4]
    graph = structure.resolve(skeleton, claimed, Constraints.none(7), list(range(7))).graph
    dag = pdag.orient(skeleton, pdag.directed(graph), range(7))
    assert nx.is_directed_acyclic_graph(nx.DiGraph(dag))
    assert np.array_equal(pdag.cpdag(dag), graph)

    new = generator.permutation(7)
    old = np.ix_(*[np.argsort(new)] * 2)
    renamed = [tuple(new[list(triple)]) for triple in claimed]
    assert np.array_equal(structure.resolve(skeleton[old], renamed, Constraints.none(7), list(new)).graph, graph[old])
