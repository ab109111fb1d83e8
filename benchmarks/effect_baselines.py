"""The truth, the error measure and the ten baselines of the FedECE supplement.

The baselines need each site's own graph and estimates, which the package never releases.
"""

import networkx as nx
import numpy as np

from securefed.methods.ece.adjustment import possibilities
from securefed.methods.ece.learning import structure
from securefed.methods.ece.learning.evidence import PooledEvidence
from securefed.methods.ece.least_squares import Regression, least_squares
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.linear.covariance import Covariance

ESTIMATORS = {"L": "local", "O": "optimal"}


def effect_sets(graph, pairs, estimator, covariances, combine=np.mean):
    """Return each pair's possible effects, with `combine` applied across the covariances."""
    allowed = possibilities(graph, pairs, estimator, np.zeros_like(graph), range(len(graph)))
    regressions = [
        Regression(pair.outcome, pair.treatment, adjustment)
        for pair in allowed
        for adjustment in pair.multiplicities
        if adjustment is not None
    ]
    slopes = iter(
        combine(
            np.nan_to_num([least_squares(matrix, np.inf, regressions).values for matrix in covariances]), axis=0
        ).tolist()
    )
    return {
        (pair.treatment, pair.outcome): [
            0.0 if adjustment is None else next(slopes) for adjustment in pair.multiplicities
        ]
        for pair in allowed
    }


def true_sets(dag, covariance, pairs):
    return effect_sets(pdag.cpdag(dag), pairs, "optimal", [covariance])


def errors(estimated, truth):
    """Return the mean Hausdorff distance over all pairs, and over those that may have an effect."""
    distances = np.array([_hausdorff(estimated[pair], values) for pair, values in truth.items()])
    has_effect = np.array([any(values) for values in truth.values()])
    return {"MAE": distances.mean(), "MAE with effect": distances[has_effect].mean() if has_effect.any() else np.nan}


def baselines(sites, voted_graph, truth):
    """Yield each baseline's name and errors. `voted_graph` is FedECE's own, as a DiGraph."""
    pairs, covariances = list(truth), [site.cov().to_numpy() for site in sites]
    graphs = [_own_graph(matrix, len(site)) for matrix, site in zip(covariances, sites, strict=True)]
    federated, majority = nx.to_numpy_array(voted_graph, list(sites[0]), bool), _majority(graphs)
    for letter, estimator in ESTIMATORS.items():
        alone = [
            errors(effect_sets(graph, pairs, estimator, [matrix]), truth)
            for graph, matrix in zip(graphs, covariances, strict=True)
        ]
        yield f"IDA-Avg {letter}", {key: np.mean([site[key] for site in alone]) for key in alone[0]}
        yield f"IDA-Best {letter}", min(alone, key=lambda site: site["MAE"])
        yield f"FedECE-min {letter}", errors(effect_sets(federated, pairs, estimator, covariances, np.min), truth)
        yield f"FedECE-max {letter}", errors(effect_sets(federated, pairs, estimator, covariances, np.max), truth)
        yield f"FedECE-vote {letter}", errors(effect_sets(majority, pairs, estimator, covariances), truth)


def _hausdorff(left, right):
    return max(min(abs(a - b) for b in far) for near, far in ((left, right), (right, left)) for a in near)


def _own_graph(matrix, rows):
    covariance = Covariance(matrix, np.full(matrix.shape, rows - 1.0), np.ones((1, len(matrix)), bool))
    return structure.by_tests(PooledEvidence(covariance, 0.01), Constraints.none(len(matrix))).graph


def _majority(graphs):
    """Vote once on finished graphs: on each adjacency, and then on each collider."""
    skeleton = np.mean([pdag.adjacent(graph) for graph in graphs], axis=0) > 0.5
    arrows = np.array([pdag.directed(graph) for graph in graphs])
    shares = {(a, m, b): (arrows[:, a, m] & arrows[:, b, m]).mean() for a, m, b in pdag.unshielded_triples(skeleton)}
    colliders = sorted((triple for triple in shares if shares[triple] > 0.5), key=shares.get, reverse=True)
    return structure.resolve(skeleton, colliders, Constraints.none(len(skeleton)), range(len(skeleton))).graph
