"""Measures one case, given as JSON, in a process of its own so that its peak memory is its own."""

import json
import math
import sys
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import peers

import securefed as sf

WIDTHS = {"narrow": (2.0**20, 2.0**-32), "default": (1e15, 2.0**-64), "wide": (2.0**128, 2.0**-128)}


def timed(work, verify, budget):
    """Run up to 20 times within about `budget` seconds, verifying each. Return the quickest's times and outcome."""
    best, spent, deadline = ({"wall s": math.inf}, None), [], time.perf_counter() + budget
    for _ in range(20):
        cpu, wall = time.process_time(), time.perf_counter()
        outcome = work()
        times = {"CPU s": time.process_time() - cpu, "wall s": time.perf_counter() - wall}
        verify(*outcome)
        spent.append(times["CPU s"])
        best = min(best, (times, outcome), key=lambda run: run[0]["wall s"])
        if time.perf_counter() > deadline:
            break
    return best[0] | {"median CPU s": np.median(spent)}, best[1]


def inputs_of(sites, values):
    """Within ±8, the range to which SecAgg+ clips."""
    return np.random.default_rng(0).uniform(-7, 7, (sites, values))


def error_of(total, inputs):
    """Every value against NumPy's sum, which is itself off by under 1e-11 here."""
    return float(np.abs(total - inputs.sum(axis=0)).max())


def check(total, inputs, tolerance):
    if total is not None and not (error := error_of(total, inputs)) <= tolerance:
        raise AssertionError(f"the sum is off by {error}")


def meter(aggregator, seconds, sent):
    """Charge each party's CPU time and bytes to its role and phase."""
    from securefed.protocol.transports.in_memory import RecordedMessage

    def receive(party, original, message):
        role = "sites" if party.name in aggregator.study.site_names else "key holder"
        start = time.process_time()
        answer = original(message)
        seconds[f"{role} {RecordedMessage('', '', answer).kind}"] += time.process_time() - start
        sent.update({role: len(answer), "coordinator": len(message), "exchanges": party.name == "0" or role != "sites"})
        return answer

    for party in aggregator._connection.transport.parties.values():
        party.receive = partial(receive, party, party.receive)


def secure_sum(backend, budget, sites=10, values=10_000, width="narrow", dropouts=0, **options):
    inputs, (bound, resolution), seconds, sent = inputs_of(sites, values), WIDTHS[width], Counter(), Counter()
    sf.load_backend(backend)
    start = time.process_time()
    aggregator = sf.SecureAggregator(range(sites), backend, bound=bound, resolution=resolution, **options)
    if backend in ("paillier", "ckks"):
        aggregator.sum(inputs[:, :1])  # builds the tables that belong to the key
    set_up = time.process_time() - start
    meter(aggregator, seconds, sent)

    def work():
        seconds.clear(), sent.clear()
        total = aggregator.sum(inputs, dropouts=aggregator.study.site_names[sites - dropouts :])
        return total.value, total.error_bound, dict(seconds), dict(sent)

    times, outcome = timed(work, lambda value, bound, *_: check(value, inputs, bound + 1e-11), budget)
    value, _, phases, traffic = outcome
    return {
        **times,
        "ns per value per site": 1e9 * times["CPU s"] / inputs.size,
        "key set-up s": set_up,
        **{f"{phase} s": time for phase, time in phases.items()},
        "coordinator s": times["CPU s"] - sum(phases.values()),
        "bytes per value per site": traffic["sites"] / inputs.size,
        "coordinator MB": traffic["coordinator"] / 1e6,
        "key holder MB": traffic.get("key holder", math.nan) / 1e6,
        "rounds": traffic["exchanges"],
        "error": error_of(value, inputs),
    }


def whole_sum(backend, budget, sites, values, absent=0, min_sites=None, leaving=0):
    """Time a whole sum through the public API, and count its round trips. Each sum is a run of its own."""
    inputs, (bound, resolution), trips = inputs_of(sites, values)[absent:], WIDTHS["narrow"], []
    aggregator = sf.SecureAggregator(
        range(sites), backend, bound=bound, resolution=resolution, min_sites=min_sites or sites - absent
    )
    named = dict(zip(np.random.default_rng(0).permutation(sites).tolist(), inputs, strict=False))
    transport = aggregator._connection.transport
    exchange = transport.exchange
    transport.exchange = lambda requests: trips.append(1) or exchange(requests)

    def work():
        aggregator.new_run()
        trips.clear()
        return [aggregator.sum(named, dropouts=list(named)[:leaving]).value]

    return timed(work, lambda total: check(total, inputs, 1e-6), budget)[0] | {"trips": len(trips)}


def on_all_cores(backend, budget, values, width, threads=None, in_one_call=False):
    """Time a sum of 10 sites through the public API alone, so that an earlier version can be timed too."""
    inputs, (bound, resolution) = inputs_of(10, values), WIDTHS[width]
    options = {"backend": backend, "bound": bound, "resolution": resolution}
    if threads:
        sf.limit_threads(threads)
    add = partial(sf.secure_sum, **options) if in_one_call else sf.SecureAggregator(range(10), **options).sum
    return timed(lambda: [add(inputs).value], lambda total: check(total, inputs, 1e-8), budget)[0]


def resnet18(generator):
    """Arrays of the shapes and dtypes in its state dict: 11.2 million parameters, without the last layer."""
    convolutions = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for width in (128, 256, 512):
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1), *[(width, width, 3, 3)] * 3]
    model = {}
    for layer, shape in enumerate(convolutions):
        model[f"{layer}.weight"], model[f"{layer}.batches"] = generator.standard_normal(shape, np.float32), np.int64(9)
        model |= {f"{layer}.norm{part}": generator.random(shape[0], np.float32) for part in range(4)}
    return model


def model_mean(for_models, budget, sites=10):
    generator = np.random.default_rng(0)
    models, examples = [resnet18(generator) for _ in range(sites)], generator.integers(100, 10**5, sites)
    aggregator = sf.SecureAggregator.for_models(range(sites)) if for_models else sf.SecureAggregator(range(sites))

    def verify(mean):
        for name, found in mean.items():
            if np.abs(found - np.average([np.float64(own[name]) for own in models], 0, examples)).max() > 1e-11:
                raise AssertionError(f"the mean of {name} is off")

    return timed(lambda: [aggregator.sum(models, examples).mean], verify, budget)[0]


def long_sum(backend, budget, sites, values):
    """Of float32 values, at the default encoding."""
    inputs = [np.random.default_rng(site).random(values, np.float32) for site in range(sites)]

    def verify(total):
        for start in range(0, values, 10**6):
            check(total[start : start + 10**6], np.float64([own[start : start + 10**6] for own in inputs]), 0)

    return timed(lambda: [sf.secure_sum(inputs, backend).value], verify, 0)[0]


def peer(name, budget, sites=10, values=10_000):
    inputs = inputs_of(sites, values)
    times, (total, sent) = timed(getattr(peers, name)(inputs), lambda total, _: check(total, inputs, 1e-3), budget)
    return {
        **times,
        "ns per value per site": 1e9 * times["CPU s"] / inputs.size,
        "bytes per value per site": sent / inputs.size,
        "error": math.nan if total is None else error_of(total, inputs),
    }


def causal(method, sites, rows, variables, budget):
    """Check by the share of true adjacencies that were found."""
    from securefed import fed_ece, fed_ishc
    from securefed.methods.graphs.simulation import LinearModel

    generator, is_pc = np.random.default_rng(0), method.endswith("pc")
    model = LinearModel.random(generator, variables, 2 / (variables - 1) if variables > 20 else 0.3, (0.5, 1))
    tables = [model.sample(generator, rows, "gaussian" if is_pc else "exponential") for _ in range(sites)]
    stacked = np.vstack(tables) if method in ("lingam", "causal-learn pc") else None
    if method == "causal-learn pc":
        from causallearn.search.ConstraintBased.PC import pc
    elif method == "lingam":
        from lingam import DirectLiNGAM

    def work():
        if stacked is not None:
            matrix = (
                pc(stacked, 0.01, show_progress=False).G.graph
                if is_pc
                else DirectLiNGAM().fit(stacked).adjacency_matrix_
            )
            return [LinearModel(model.variables, matrix).edges]
        result = fed_ece(tables, "x0", "x1", "shamir", method) if is_pc else fed_ishc(tables, "shamir", method)
        return [result.to_networkx().edges]

    def verify(found):
        if (recall := len(set(map(frozenset, found)) & set(map(frozenset, model.edges))) / len(model.edges)) < 0.8:
            raise AssertionError(f"{method} found only {recall:.0%} of the edges")

    return timed(work, verify, budget)[0]


def peak_megabytes():
    """On Linux. The portable ru_maxrss would count the parent's memory too."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3 if status.exists() else math.nan


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    case = {"budget": 3} | json.loads(sys.argv[1])
    try:
        kinds = {"sum": secure_sum, "whole": whole_sum, "model": model_mean, "long": long_sum, "cores": on_all_cores}
        measured = (kinds | {"peer": peer, "causal": causal})[case.pop("kind")](**case)
    except ImportError as missing:
        measured = {"note": f"skipped: {missing.name} is not installed"}
    print(json.dumps(measured if "note" in measured else measured | {"peak MB": peak_megabytes()}))
