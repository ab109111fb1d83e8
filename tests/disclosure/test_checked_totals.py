"""A site takes no total on the coordinator's word."""

from functools import partial

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.analysis.in_process import connect_tables
from securefed.audit import record
from securefed.protocol.evidence import _polynomial
from securefed.protocol.messages import Proof
from tests.support import Calls, Deployment, connect, from_edges

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
effect = partial(sf.fed_ece, treatment="x", outcome="y", adjustment_set=["z"])


def tables(seed=0):
    """One value is far out, so that the tails are summed too."""
    made = from_edges("xy yz", 300, noise="uniform", seed=seed)
    made[0].loc[7, "z"] = 14
    return made


def meddled(connection, position, meddle):
    """Have the coordinator call meddle(params) before the sum at this position, and return each sum's statistic."""
    honest, asked = connection.sum, []

    def sum_after_meddling(like, statistic, params):
        if len(asked) == position:
            params = meddle(msgspec.msgpack.decode(msgspec.msgpack.encode(params)))
        asked.append(statistic)
        return honest(like, statistic, params)

    connection.sum = sum_after_meddling
    effect(connection)
    return asked


def assert_refused(connection, position, meddle, code="unscreened"):
    with pytest.raises(sf.RefusalError) as refusal:
        meddled(connection, position, meddle)
    assert refusal.value.code == code


def blurred(backend="plaintext"):
    return connect_tables(tables(), backend, {"blur": True})


def test_an_honest_analysis_has_a_chain_of_five_checked_sums(backend):
    assert meddled(blurred(backend), None, None)[:6] == ["flow", "counts", "counts", "tails", "counts", "screening"]


def numbers_in(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers_in(item, (*path, key))
    elif isinstance(value, int | float):
        yield path


@settings(max_examples=60)
@given(st.integers(1, 6), st.data())
def test_no_number_that_is_passed_on_can_be_changed(position, data):
    def change_one(params):
        passed_on = {name: params[name] for name in ("flow", "survey", "securefed.screened") if name in params}
        *path, last = data.draw(st.sampled_from([path for path in numbers_in(passed_on) if "moments" not in path]))
        holder = params
        for key in path:
            holder = holder[key]
        holder[last] = not holder[last] if isinstance(holder[last], bool) else 2 * holder[last] + 1
        return params

    assert_refused(blurred(), position, change_one)


@pytest.mark.parametrize("position", range(1, 7))
@pytest.mark.parametrize("forgery", ["total", "total and a proof", "a proof left out", "no evidence"])
def test_false_evidence_is_refused(position, forgery):
    connection = blurred()

    def forge(params):
        stored, name = connection.coordinator._state.evidence, params["securefed.rests_on"]
        evidence = stored.pop(name)
        first, *others = evidence.proofs
        # The lowest bit of the last number, which no finding shows, and so only the proofs can.
        at = 8 * (evidence.question.jobs(connection.study)[0].length - 1)
        total = flipped(evidence.total, at)
        forged = {
            "total": {"total": total},
            "total and a proof": {"total": total, "proofs": [Proof(flipped(first.masked, at), first.tags), *others]},
            "a proof left out": {"proofs": others},
        }
        if forgery in forged:
            stored[name] = msgspec.structs.replace(evidence, **forged[forgery])
        return params

    assert_refused(connection, position, forge, "unscreened" if forgery == "no evidence" else "false-total")


def flipped(data, at):
    at %= len(data)
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_stage_of_the_opening_cannot_be_skipped():
    with record() as recording:
        effect(connection := blurred())
    flow, _, counts, *_ = recording.sums
    with pytest.raises(sf.RefusalError, match="does not rest on"):
        connection.sum(counts.total.value, "counts", counts.params | {"securefed.rests_on": flow.total._name})


def test_true_totals_from_before_an_update_are_refused(tmp_path):
    federation = Deployment(tmp_path, "shamir", tables=tables())
    with record() as recording:
        effect(before := connect(federation, Calls({name: federation.party(name) for name in "abc"})))
    stale, scatter = before.coordinator._state.evidence, next(s for s in recording.sums if s.statistic == "scatter")
    tables(seed=1)[1].to_csv(federation.tables["b"], index=False)
    parties = Calls({name: federation.party(name) for name in "abc"})
    for run, code in (None, "unscreened"), (before.coordinator.run, "data-changed"):
        coordinator = sf.Coordinator(federation.study, federation.keys["hub"])
        state = coordinator._state
        state.run, state.number, state.evidence = run or state.run, 99, stale
        state.secrets = before.coordinator._state.secrets
        with pytest.raises(sf.RefusalError) as refusal:
            sf.Connection(coordinator, parties).sum(scatter.total.value, "scatter", scatter.params)
        assert (refusal.value.code, bool(stale)) == (code, True)


def test_a_proof_shows_nothing_of_its_site():
    connection = blurred()
    effect(connection)
    flow = next(iter(connection.coordinator._state.evidence.values()))
    masked = np.array([np.frombuffer(proof.masked, "<i8") for proof in flow.proofs])
    assert np.abs(masked[:, 0]).min() > 2**20
    assert masked[:, 0].sum() % 2**52 == 900


@given(st.lists(st.integers(-(2**510), 2**510), max_size=30), st.integers(0, 2**256))
def test_the_mac_is_the_specified_polynomial(coefficients, point):
    exact = sum(coefficient * point**power for power, coefficient in enumerate(coefficients[::-1], start=1))
    assert _polynomial(coefficients, point) == exact % (2**521 - 1)
