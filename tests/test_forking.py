"""Aggregators, parties and ledgers in programs of several processes."""

import copy
import os
import pickle
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import securefed as sf
from securefed import deploy
from securefed.arithmetic.encoding import Encoding
from securefed.backends.shamir import Shamir
from tests.support import Deployment, in_a_child, quick

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
INPUTS = [[1, 2], [3, 4], [5, 6]]


@contextmanager
def paused_in(owner, method, work):
    """Run the work on another thread, which stays inside this method during the block."""
    original, arrived, released = getattr(owner, method), threading.Event(), threading.Event()
    thread = threading.Thread(target=work)

    def pause(*arguments):
        if threading.current_thread() is thread:
            arrived.set()
            released.wait()
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, pause)
        thread.start()
        try:
            assert arrived.wait(120)
            yield
        finally:
            released.set()
            thread.join()


def test_an_aggregator_works_in_both_processes_and_sends_other_bytes_in_each(backend):
    aggregator = sf.SecureAggregator(list("abc"), quick(backend.name), record=True)

    def add():
        return aggregator.sum(INPUTS).value.tolist(), aggregator.transcript[-1].data

    add()
    outcomes = [in_a_child(add), in_a_child(add), add()]
    assert [total for total, _ in outcomes] == [[9, 12]] * 3
    assert len({message for _, message in outcomes}) == 3


def test_threads_work_in_a_child_whose_parent_has_used_them(monkeypatch):
    monkeypatch.setenv("SECUREFED_THREADS", "2")
    aggregator, inputs = sf.SecureAggregator(list("abc")), np.ones((3, 200_000))
    aggregator.sum(inputs)
    assert in_a_child(lambda: aggregator.sum(inputs).value.min()) == 3


def test_a_privacy_budget_stays_with_the_process_that_made_it():
    def private():
        return sf.SecureAggregator(list("abc"), privacy=sf.Privacy(1, 1e-6, sensitivity=1))

    aggregator = private()
    assert in_a_child(lambda: aggregator.sum(INPUTS)).startswith("CopyError: the privacy budget belongs to the process")
    assert aggregator.sum(INPUTS).noise_std > 0
    assert in_a_child(lambda: private().sum(INPUTS).noise_std) > 0


def test_a_fork_in_the_middle_of_a_sum_gives_an_error_and_not_a_hang():
    aggregator = sf.SecureAggregator(list("abc"))
    with paused_in(Shamir, "reply", lambda: aggregator.sum(INPUTS)):
        assert "forked while the aggregator was in the middle of a sum" in in_a_child(lambda: aggregator.sum(INPUTS))
        assert in_a_child(lambda: sf.secure_sum(INPUTS).value.tolist()) == [9, 12]
    assert in_a_child(lambda: aggregator.sum(INPUTS).value.tolist()) == [9, 12]


def test_a_fork_while_another_thread_reads_a_total_does_not_hang():
    with paused_in(Encoding, "decode", lambda: sf.secure_sum(INPUTS).value):
        assert in_a_child(lambda: sf.secure_sum(INPUTS).value.tolist()) == [9, 12]


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_an_aggregator_or_a_site_cannot_be_duplicated(duplicate):
    aggregator = sf.SecureAggregator(list("abc"))
    with pytest.raises(sf.CopyError, match=r"SecureAggregator cannot be pickled.*make an aggregator in each"):
        duplicate(aggregator)
    with pytest.raises(TypeError, match=r"party 'a' cannot be pickled.*save\(\)"):
        duplicate(aggregator._connection.sites["a"])


def test_a_child_does_not_join_its_parents_analysis(tmp_path):
    connection = Deployment(tmp_path, values=True).connection()
    with connection.analysis():
        assert "is running another analysis" in in_a_child(lambda: connection.sum(0))
    assert in_a_child(lambda: connection.sum(0)).startswith("WaitingError")


def test_a_symbolic_link_to_a_ledger_shares_its_lock_and_its_payloads(tmp_path, monkeypatch):
    monkeypatch.setattr("securefed.deploy.ledger.ledger._LOCK_SECONDS", 0)
    federation = Deployment(tmp_path, values=True)
    study, keys, link = federation.study, federation.keys["hub"], tmp_path / "link.ledger"
    link.symlink_to(federation.file("hub", "ledger"))
    linked = deploy.Ledger(link)
    with federation.ledger("hub").editing(study, keys) as contents:
        contents.payloads[b"kept"] = b"a sum"
        assert "cannot be locked" in in_a_child(lambda: linked.approve(study, keys))
    assert linked.read().payloads[b"kept"] == b"a sum"
    with federation.connection().analysis():
        other = deploy.ResumableConnection(study, keys, sf.MemoryTransport([]), linked)
        with pytest.raises(sf.StudyError, match="is running another analysis"):
            other.sum(0)
    assert link.is_symlink()


def test_a_ledger_with_a_hard_link_is_refused(tmp_path):
    federation = Deployment(tmp_path, values=True)
    os.link(federation.file("a", "ledger"), tmp_path / "second.ledger")
    with pytest.raises(sf.StudyError, match="has a second name, a hard link"):
        deploy.Ledger(tmp_path / "second.ledger").approve(federation.study, federation.keys["a"])
