"""Honest pipelines on a sound backend. Those in LEAKY give a site or a person away, and those in SOUND do not."""

import numpy as np

import securefed as sf
from tests.support import from_edges, simulated

LEAKY, SOUND = {}, {}
X = np.random.default_rng(0).normal(size=(5, 40))


def leaky(check):
    return lambda pipeline: LEAKY.setdefault(pipeline.__name__, (pipeline, check))


def sound(pipeline):
    return SOUND.setdefault(pipeline.__name__, pipeline)


def total(inputs, weights=None):
    return sf.secure_sum(list(inputs), "masking", weights)


def tables(**settings):
    return from_edges("ab bc cd", 300, **settings)


@leaky("isolation")
def one_site_gets_more_weight():
    total(X, [3, 4, 5, 6, 7]), total(X, [6, 8, 10, 12, 15])


@leaky("isolation")
def the_sites_scale_by_their_shares_in_single_precision():
    sizes = np.array([410, 733, 257, 90, 55])
    for cohort in (slice(5), slice(4)):
        total((X[cohort] * sizes[cohort, None] / sizes[cohort].sum()).astype(np.float32))


@leaky("isolation")
def leave_one_site_out():
    for site in range(4):
        total(np.delete(X[:4], site, axis=0))


@leaky("isolation")
def a_site_drops_out_of_a_second_sum_of_one_layer():
    total({"a": row[:30], "b": row[30:]} for row in X), total(X[1:, 30:])


@leaky("isolation")
def a_site_drops_out_of_a_rearranged_sum():
    total(X), total(X[:4, ::-1][:, :33])


@leaky("isolation")
def a_dropout_shows_its_example_count():
    aggregator, sizes = sf.SecureAggregator(list("abcd"), min_sites=3), {"a": 410, "b": 733, "c": 257, "d": 90}
    for number, cohort in enumerate(["abcd", "abd"]):
        updates = np.random.default_rng(number).normal(size=(len(cohort), 9))
        aggregator.new_run()
        aggregator.sum(dict(zip(cohort, updates, strict=True)), {site: sizes[site] for site in cohort})


@leaky("isolation")
def small_counts_with_and_without_a_site():
    counts = [[12, 3], [7, 4], [2, 8], [5, 5]]
    total(counts), total(counts[:3])


@leaky("isolation")
def column_totals_before_and_after_one_patient():
    rows = np.random.default_rng(1).normal(50, 9, size=(3, 200, 4))
    total(rows.sum(axis=1)), total([*rows[:2].sum(axis=1), rows[2, :-1].sum(axis=0)])


@leaky("isolation")
def a_study_with_and_without_a_site():
    sites = tables(sites=4)
    sf.fed_ece(sites, "a", "b"), sf.fed_ishc(sites[:3])


@leaky("weightings")
def the_mean_of_means_and_the_pooled_mean():
    total(X[:3]), total(X[:3], [410, 733, 257])


@leaky("weightings")
def votes_with_both_site_weights():
    for weights in ("equal", "rows"):
        sites = [table[:rows] for table, rows in zip(tables(), (300, 200, 57), strict=True)]
        sf.fed_ece(sites, "a", "b", method="vote", adjustment_set=[], site_weights=weights)


@leaky("contributors")
def each_site_trains_its_own_head():
    total({"body": row, "heads": np.outer(np.eye(5)[site], row[:3])} for site, row in enumerate(X))


@leaky("contributors")
def each_entry_is_held_by_two_sites():
    total(X[:4, :4] * (np.eye(4) + np.roll(np.eye(4), 1, axis=1)))


@leaky("contributors")
def one_weight_drowns_the_others():
    total(X, [1, 1, 1, 1, 1e6])


@leaky("contributors")
def a_drug_is_given_at_one_site():
    sites = [table.assign(drug=(np.arange(300) < 40) * (number == 1)) for number, table in enumerate(tables())]
    sf.fed_ece(sites, "drug", "d", adjustment_set=["a"])


@leaky("close-rows")
def three_patients_are_added():
    sites = tables()
    sf.fed_ishc([sites[0][:-3], *sites[1:]]), sf.fed_ishc(sites)


@leaky("close-rows")
def one_value_is_corrected():
    sites = tables()
    sf.fed_ece(sites, "a", "c")
    sites[2].loc[7, "b"] += 1
    sf.fed_ece(sites, "a", "c")


@leaky("close-rows")
def two_subgroups_cover_all_but_one_patient():
    sites = tables()
    halves = [table[:150] for table in sites], [table[150:] for table in sites]
    halves[1][0] = halves[1][0][1:]
    for part in (sites, *halves):
        sf.fed_ece(part, "a", "b", adjustment_set=[], center="pooled")


@leaky("close-rows")
def a_gap_among_binary_columns():
    sites = [(table > 0).astype(float) for table in tables()]
    sites[0].loc[3, "c"] = np.nan
    sf.fed_ece(sites, "a", "b", adjustment_set=[]), sf.fed_ece(sites, "a", "b", adjustment_set=["c"])


@leaky("dominant-row")
def one_value_dominates_the_fourth_cumulants():
    sites = tables()
    sites[1].loc[5, "a"] = 14
    sf.fed_ishc(sites)


@leaky("dominant-row")
def two_columns_agree_for_all_but_one_person():
    sites = [table.assign(again=table["a"]) for table in tables()]
    sites[0].loc[9, "again"] += 1
    sf.fed_ece(sites, "b", "c")


@sound
def training_with_counts_metrics_and_a_frozen_layer():
    generator, aggregator, model = np.random.default_rng(0), sf.SecureAggregator(range(4), "masking"), X[0]
    for _ in range(30):
        updates = [
            {
                "trained": (model + generator.normal(size=40) / 50).astype(np.float32),
                "frozen": X[1].astype(np.float32),
                "unused": np.zeros(3),
                "accuracy": generator.integers(40, 50) / 50,
            }
            for _ in range(4)
        ]
        model = aggregator.sum(updates, [410, 733, 257, 90]).mean["trained"]


@sound
def training_with_sampled_sites_and_equal_weights():
    generator, aggregator = np.random.default_rng(1), sf.SecureAggregator(range(6), "ckks", min_sites=3)
    for _ in range(12):
        cohort = sorted(generator.choice(6, generator.integers(3, 7), replace=False))
        aggregator.new_run()
        aggregator.sum({site: generator.normal(size=20) for site in cohort}, dict.fromkeys(cohort, 32))


@sound
def gradient_descent_until_it_converges():
    generator, aggregator, model = np.random.default_rng(3), sf.SecureAggregator(range(3), "masking"), np.zeros(3)
    sites = [(x, x @ [1, 2, 3] + generator.normal(size=100)) for x in generator.normal(size=(3, 100, 3))]
    for _ in range(60):
        model = model - 0.3 * aggregator.sum([x.T @ (x @ model - y) / 100 for x, y in sites]).mean


@sound
def daily_counts():
    generator, aggregator = np.random.default_rng(2), sf.SecureAggregator(range(3), "masking")
    for _ in range(60):
        aggregator.sum(generator.poisson(4, size=(3, 3)))


@sound
def the_same_sum_again_in_other_units():
    total(X, [1, 2, 3, 4, 5]), total(1000 * X, [2, 4, 6, 8, 10]), total(X**2, [1, 2, 3, 4, 5])


@sound
def a_study_with_gaps_and_a_real_update():
    sites = simulated(size=5, rows=500)[1]
    for table in sites:
        table.loc[:29, "x4"] = table.loc[60:79, "x3"] = np.nan
    for rows in (400, 500):
        known = [table[:rows] for table in sites]
        sf.fed_ishc(known), sf.fed_ishc(known, method="ishc")
        for adjusted in ([], ["x3"], ["x3", "x4"]):
            sf.fed_ece(known, "x0", "x1", adjustment_set=adjusted, center="pooled")
