"""The audit of ε passes the real thing and trips on each control, and the known attacks fail under noise."""

import numpy as np
import pytest

import securefed as sf
from securefed.audit import audit_privacy, record
from securefed.audit.privacy_checks import epsilon_at_least
from securefed.disclosure.table_policy import PrivateTablePolicy
from securefed.methods.noisy import box
from securefed.methods.noisy import statistic as moments
from securefed.privacy.mechanism import Mechanism
from tests.privacy.support import DELTA, covering
from tests.support import simulated, slow

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

NO_NOISE = 1e12
RULES_OFF = {"max_release_ratio": None, "min_rows": 4, "min_differing": 0}


def failures(report):
    return {finding.check for finding in report.findings if finding.status == "failed"}


def half_the_noise(patch):
    scale = Mechanism.scale.fget
    patch.setattr(Mechanism, "scale", property(lambda self: scale(self) // 2))


def no_clipping(patch):
    patch.setattr(box, "scaled", lambda values, declared, reach=1: np.minimum(values, 20))  # short of an overflow
    patch.setattr(moments, "_REACH", 30)
    patch.setattr(moments, "_pulled_in", lambda terms, _: (terms, np.zeros(len(terms), bool)))


def new_noise_on_a_retry(patch):
    charge = PrivateTablePolicy.charge

    def redrawn(self, question, uploads, digests, compute, **rest):
        charged, _ = charge(self, question, uploads, digests, compute, **rest)
        return charged, compute(charged)

    patch.setattr(PrivateTablePolicy, "charge", redrawn)


@pytest.mark.slow
def test_the_claim_holds_and_the_bound_comes_near_it():
    report = audit_privacy()
    assert [finding.status for finding in report.findings] == ["passed"] * 3
    assert 0.6 < float(report["noise"].detail.split()[4].rstrip(",")) < 1


@pytest.mark.parametrize(
    ("fault", "check"), slow((half_the_noise, "noise"), (no_clipping, "clipping"), (new_noise_on_a_retry, "retries"))
)
def test_each_control_trips_its_check(monkeypatch, fault, check):
    fault(monkeypatch)
    assert check in failures(audit_privacy())


@pytest.mark.parametrize("epsilon", [1, 4])
def test_the_lower_bound_is_under_the_true_epsilon_of_gaussian_noise(epsilon):
    scale = pytest.importorskip("dp_accounting").gaussian_mechanism.get_sigma_gaussian(epsilon, DELTA)
    without, with_row = np.random.default_rng(0).normal(0, scale, (2, 200_000))
    assert 0.8 * epsilon < epsilon_at_least(without, with_row + 1, DELTA) < epsilon
    assert epsilon_at_least(without, with_row, DELTA) == 0


def attacked(run, tables, epsilon):
    """With no ε, the sums are exact and the rules are off. A huge ε shows that the attack works on private sums."""
    with record() as recording:
        run(tables, **{"privacy": covering(tables, epsilon)} if epsilon else RULES_OFF)
    return recording.audit()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("epsilon", "status"), [(None, "failed"), (NO_NOISE, "failed"), (1, "passed")])
def test_a_small_table_comes_back_from_its_moments_only_without_noise(epsilon, status):
    tables = simulated(size=20, density=0.1, rows=8)[1]
    assert attacked(sf.fed_ishc, tables, epsilon)["moments"].status == status


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("run", [sf.fed_ishc, lambda sites, **given: sf.fed_ece(sites, "x0", "x1", **given)])
@pytest.mark.parametrize(("epsilon", "status"), [(None, "failed"), (NO_NOISE, "failed"), (1, "passed")])
def test_one_person_among_5000_comes_back_only_without_noise(run, epsilon, status):
    tables = [table.assign(rare=0) for table in simulated(size=8, sites=5, rows=1000)[1]]
    tables[3].loc[17, "rare"] = 1
    report = attacked(run, tables, epsilon)
    assert (report["rare-column"].status, report["dominant-row"].status) == (status, status)


@pytest.mark.parametrize(("epsilon", "status"), [(None, "failed"), (NO_NOISE, "failed"), (1, "passed")])
def test_one_more_patient_is_subtracted_out_only_without_noise(epsilon, status):
    def before_and_after(tables, **given):
        for own in (tables, [tables[0][:-1], *tables[1:]]):
            sf.fed_ece(own, "x0", "x1", center="pooled", **given)

    assert attacked(before_and_after, simulated(size=4)[1], epsilon)["close-rows"].status == status
