"""Dropouts at every step, the sizes of large rosters, and what a late or repeated upload shows."""

import math
import random
from functools import cache

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom

import securefed as sf
from securefed.audit.observing import observing
from securefed.audit.recovery import recoveries
from securefed.audit.views import Opened
from securefed.backends import Job
from securefed.backends.topology import Ring, chosen_ring, drawn_ring, smallest_committee
from securefed.protocol.envelopes import split
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Collect, Reply, Uploaded
from tests.support import Parties, slow

SECAGG = sf.load_backend("secagg")


@cache
def aggregator(sites, min_sites):
    return sf.SecureAggregator(range(sites), "secagg", bound=2**70, resolution=1, min_sites=min_sites)


def check_dropouts(sites, min_sites, seed):
    generator, adder = random.Random(seed), aggregator(sites, min_sites)
    study = adder.study
    present = generator.sample(study.site_names, generator.randint(min_sites, sites))
    inputs = {site: [generator.randint(-(2**70), 2**70) for _ in range(3)] for site in present}
    spare = len(study.holders) - (study.backend.replies_needed(sites) if len(present) == sites else study.quorum)
    silent = generator.sample(study.holders, generator.choice([spare, generator.randint(0, spare)]))
    adder.new_run()
    total = adder.sum(inputs, dropouts=[*silent, *(set(study.site_names) - set(study.holders))])
    assert list(total.exact) == [sum(column) for column in zip(*inputs.values(), strict=True)]
    assert set(total.contributors) == set(present)
    adder.new_run()
    with pytest.raises(sf.CohortError, match=r"threshold|must confirm"):
        adder.sum(inputs, dropouts=generator.sample(study.holders, spare + 1))


@settings(max_examples=40)
@given(st.integers(3, 14).flatmap(lambda n: st.tuples(st.just(n), st.integers(3, n))), st.integers())
def test_small_rosters_are_exact_whoever_drops_out(roster, seed):
    check_dropouts(*roster, seed)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(15, 200), st.sampled_from([0.95, 0.9, 0.8]), st.integers())
def test_large_rosters_are_too(sites, share, seed):
    check_dropouts(sites, math.ceil(share * sites), seed)


@pytest.mark.parametrize("sites", [64, *slow([200])])
def test_a_sparse_roster(sites):
    check_dropouts(sites, least := math.ceil(0.9 * sites), 0)
    assert len(aggregator(sites, least).study.holders) < 0.45 * sites


@pytest.mark.parametrize(
    ("sites", "collusion", "size", "threshold"),
    [(100, 0.2, 30, 20), (100, 0.33, 40, 30), (1000, 0.05, 25, 14), (1000, 0.2, 48, 32), (1000, 0.33, 75, 54)],
)
def test_a_committee_is_just_large_enough(sites, collusion, size, threshold):
    colluders, dropouts = round(collusion * sites), sites // 10
    found = smallest_committee(sites, colluders, dropouts, False)
    assert (found.size, found.threshold) == (size, threshold)
    assert hypergeom.sf(threshold - 1, sites, colluders, size) <= 2**-40
    assert hypergeom.sf(size - threshold, sites, dropouts, size) <= 2**-20


@pytest.mark.parametrize("sites", [64, 100, 1000])
def test_two_groups_of_a_drawn_committee_have_an_honest_holder_in_common(sites):
    found = smallest_committee(sites, sites // 5, sites // 10, True)
    in_common = 2 * found.threshold - found.size
    assert hypergeom.sf(in_common - 1, sites, sites // 5, found.size) <= 2**-40
    assert hypergeom.sf(found.size - found.threshold, sites, sites // 10, found.size) <= 2**-20


@given(st.integers(56, 1000), st.floats(0, 0.4), st.floats(0, 0.2))
def test_the_degree_bounds_the_chance_of_a_cut(sites, collusion, absence):
    colluders, absent, pairs_of_gaps = int(collusion * sites), int(absence * sites), sites**2 // 2
    ring = drawn_ring(tuple(map(str, range(sites))), colluders, absent)
    if ring.degree < sites - 1:
        assert pairs_of_gaps * hypergeom.sf(ring.colluding, sites, colluders, ring.degree) <= 1.001 * 2**-40
        assert pairs_of_gaps * hypergeom.sf(ring.degree - ring.colluding - 1, sites, absent, ring.degree) <= 2**-20


def graph_of(ring):
    rows = zip(ring.sites, ring.neighbours(ring.sites), strict=True)
    graph = nx.DiGraph((site, ring.sites[place]) for site, row in rows for place in row)
    assert graph.number_of_edges() == len(ring.sites) * ring.degree == 2 * graph.to_undirected().number_of_edges()
    return graph.to_undirected()


@given(st.integers(8, 24), st.integers(1, 4), st.integers(0, 4), st.data())
def test_a_ring_that_holds_together_does_so_whichever_sites_collude(count, reach, colluding, data):
    ring = Ring(tuple(map(str, range(count))), min(2 * reach, count - 1), colluding)
    absent = data.draw(st.sets(st.sampled_from(ring.sites), max_size=count - colluding - 2))
    present = graph_of(ring).subgraph(set(ring.sites) - absent)
    if ring.holds_together(list(present)):
        assert nx.node_connectivity(present) > colluding
    else:
        assert len(absent) + colluding >= ring.degree


@given(st.integers(4, 30), st.integers(0, 6), st.integers(0, 6))
def test_a_sample_holds_together_wherever_the_coordinator_puts_its_colluders(count, colluders, absent):
    ring = chosen_ring(tuple(map(str, range(count))), colluders, absent)
    assert nx.node_connectivity(graph_of(ring)) >= min(colluders + absent + 1, count - 1)


def test_holders_open_no_sum_in_which_only_colluders_could_bridge_the_gaps():
    backend, sites = SECAGG.suited_to(1000, 900), tuple(map(str, range(1000)))
    job = Job(sites, 1, 8)
    reach = len(backend.partners(job, "0")) // 2
    backend.check_cohort(job, [site for place, site in enumerate(sites) if place % 10])
    # Site 500 is left with one neighbour on each side, and the ring is still connected.
    absent = {str(500 + offset) for offset in range(-reach, reach + 1) if abs(offset) > 1}
    with pytest.raises(sf.CohortError, match="fall apart"):
        backend.check_cohort(job, [site for site in sites if site not in absent])


@pytest.mark.parametrize("invited", [58, 62])
def test_a_sample_of_a_large_roster_is_exact(invited):
    parties = Parties("secagg", list(map(str, range(64))), min_sites=58)
    parties.ask()
    requests = dict(parties.hub.ask([0, 0], sites=parties.study.site_names[:invited]))
    assert parties.finish(dict(list(requests.items())[:58])) == [58 * 59 // 2, -10 * 58 * 59 // 2]


def test_the_coordinator_cannot_move_the_draw():
    study = aggregator(64, 58).study
    renamed = [sf.PublicKeys("x" + site.name, site.identity) for site in study.sites[::-1]]
    other = sf.Study(renamed, sf.PrivateKeys.generate("other").public, backend="secagg", min_sites=58, max_sums=7)
    assert [name[1:] for name in other.shuffled] == list(study.shuffled) != list(study.site_names)
    assert {name[1:] for name in other.holders} == set(study.holders)


def test_a_low_min_sites_keeps_a_majority_and_a_stated_collusion_is_kept_or_refused():
    assert [aggregator(10, least).study.backend.replies_needed(10) for least in (10, 7, 3)] == [6, 6, 6]
    assert "any 6 of the 10" in aggregator(10, 3).study.backend.exposure(10)
    assert sf.SecureAggregator(range(10), "secagg", collusion=0.7).study.backend.replies_needed(10) == 8
    with pytest.raises(sf.StudyError, match=r"min_sites.* to 7, or lower collusion= to 0.2$"):
        sf.SecureAggregator(range(10), "secagg", collusion=0.5, min_sites=4)
    assert sf.SecureAggregator(range(10), "secagg", collusion=0.5, min_sites=7).study.colluders == 5
    assert sf.SecureAggregator(range(10), "secagg", collusion=0.2, min_sites=4).study.colluders == 2
    with pytest.raises(sf.StudyError, match=r"lower dropout= to 0.2$"):
        sf.SecureAggregator(range(10), "secagg", collusion=0.7, dropout=0.4)
    for share in (-0.1, 1, "0.2", True, math.nan):
        with pytest.raises(sf.StudyError, match="share of the sites"):
            sf.load_backend("secagg", dropout=share)


def test_a_sparse_ring_claims_no_more_colluders_than_it_is_sized_for():
    assert sf.load_backend("secagg", dropout=0.5).colluders_withstood(1000) == 200


def summand(parties, upload):
    body = Mailbox(parties.study, parties.keys["hub"]).open(split(parties.study, upload)[0], Uploaded)
    return np.frombuffer(body.summands[0], "<u8")


def test_a_late_upload_stays_masked_when_its_pairwise_seeds_are_opened():
    parties = Parties("secagg", "abcd", min_sites=3, statistics={"values": sf.Encoding(2**60, 1)})
    uploads = parties.answers(parties.ask())
    late, on_time = summand(parties, uploads.pop("d")), [summand(parties, upload) for upload in uploads.values()]
    requests = parties.deliver(parties.answers(parties.deliver(uploads)))
    replies = parties.answers(requests)
    parties.deliver(replies)
    assert list(parties.hub.total.value) == [6, -60]
    # With all four summands the pairwise masks cancel, so only the late site's own mask stands in the way.
    mailbox, job = Mailbox(parties.study, parties.keys["hub"]), parties.study.job(sf.Encoding(2**60, 1), 2)
    opened = {name: mailbox.open(split(parties.study, reply)[0], Reply).replies[0] for name, reply in replies.items()}
    assert {len(reply) for reply in opened.values()} == {6 * 32}
    attempt = parties.study.backend.finish(job, (sum(on_time) + late).tobytes(), dict.fromkeys("abc", b""), opened)
    assert min(map(abs, attempt.to_ints())) > 2**30
    for name, request in requests.items():
        with pytest.raises(sf.MessageError, match="replayed"):
            parties.others[name].receive(request)


def test_neither_a_restored_site_nor_a_restored_coordinator_gets_a_mask_twice():
    parties = Parties("secagg")
    blank, before, request = parties.others["a"].save(), parties.hub.save(), parties.ask()["a"]
    hub = sf.Coordinator(parties.study, parties.keys["hub"], state=before)
    again, masked = hub.ask([0, 0])["a"], []
    assert (hub.question.run, hub.question.number) == (parties.hub.question.run, parties.hub.question.number)
    assert hub.question.hash() != parties.hub.question.hash()
    for asked in (request, request, again):
        (site := sf.Site(parties.study, parties.keys["a"], state=blank)).offer([0, 0])
        masked.append(summand(parties, site.receive(asked))[:2].tobytes())
    assert len(set(masked)) == 3


def test_holders_are_not_sent_the_vector_and_keep_nothing():
    parties, zeros = Parties("secagg"), np.zeros(5000)
    blank = parties.others["a"].save()
    for site in parties.others.values():
        site.offer(zeros)
    requests = parties.deliver(parties.answers(parties.hub.ask(zeros)))
    assert max(map(len, requests.values())) < 1500
    assert Mailbox(parties.study, parties.keys["a"]).open(split(parties.study, requests["a"])[0], Collect).summed == [
        b""
    ]
    parties.others["a"] = sf.Site(parties.study, parties.keys["a"], state=blank)
    assert not any(parties.finish(requests))


def test_the_stated_coalition_is_the_smallest_that_recovers_an_input():
    seen = []
    with observing(seen.append):
        sf.secure_sum([[k, 2**40] for k in range(6)], "secagg")
    assert SECAGG.exposure(6) == "the coordinator and any 4 of the 6 sites together"
    assert not list(recoveries(Opened(seen[0]), [("coordinator", *"012"), tuple("0123")]))
    assert len(list(recoveries(Opened(seen[0]), [("coordinator", *"0123")]))) == 2


def test_only_the_invited_sites_are_asked():
    parties = Parties("secagg", "abcde", min_sites=3)
    parties.ask()
    requests = dict(parties.hub.ask([0, 0], sites=["e", "a", "b"]))
    assert list(requests) == ["a", "b", "e"]
    assert parties.finish(requests) == [8, -80]
    with pytest.raises(sf.CohortError, match="too few"):
        parties.hub.ask([0, 0], sites=["a", "b"])
