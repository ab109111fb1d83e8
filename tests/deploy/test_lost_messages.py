"""The exchange folder ends in the right total, whatever happens to its files and whenever it happens."""

import errno
import os
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed import deploy
from securefed.protocol.transports import storage
from securefed.protocol.transports.storage import Directory, OutageError
from tests.support import Deployment, with_data

lenient = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

DAMAGE = {
    "deleted": lambda data, others: None,
    "emptied": lambda data, others: b"",
    "cut": lambda data, others: data[:-1],
    "zeroed": lambda data, others: bytes(len(data)),
    "last byte": lambda data, others: data[:-1] + bytes([data[-1] ^ 1]),
    "recipient": lambda data, others: data[:73] + bytes([data[73] ^ 1]) + data[74:],
    "doubled": lambda data, others: data * 2,
    "swapped": lambda data, others: others[-1] if others else None,
}


class StopServingError(Exception):
    pass


class Unreliable(Directory):
    """A folder whose times never change. `faults` names the damage to each of the next writes, or None for none."""

    shortest_pause = 0.002
    stamp_trusted_for = 0.01

    def __init__(self, path, faults=()):
        super().__init__(path)
        self.faults, self.written, self.is_closed = list(faults), [], False
        self._lock = threading.Lock()

    def listing(self):
        if self.is_closed:
            raise StopServingError
        return {name: stamp and (stamp[0], 0) for name, stamp in super().listing().items()}

    def write(self, name, data):
        with self._lock:
            fault = self.faults.pop(0) if self.faults else None
        if fault == "outage":
            raise OutageError("the folder is away")
        stored = DAMAGE[fault](data, self.written) if fault else data
        self.written.append(data)
        if stored is None:
            self.delete(name)
        else:
            super().write(name, stored)


def total_through(folder, federation):
    """Add up 1, 10 and 100, with every party on a thread of its own."""
    parties = with_data(federation, lambda site: deploy.Data(values=10 ** "abc".index(site)))
    transport = deploy.FolderTransport(folder, federation.study, timeout=60)
    with ThreadPoolExecutor(3) as pool:
        serving = [pool.submit(deploy.serve_folder, party, folder) for party in parties.values()]
        try:
            total = sf.Connection(sf.Coordinator(federation.study, federation.keys["hub"]), transport).sum(0)
        finally:
            folder.is_closed = True
    assert [type(site.exception()) for site in serving] == [StopServingError] * 3
    return total.value


@lenient
@settings(max_examples=25)
@given(st.lists(st.sampled_from([None, "outage", *DAMAGE]), min_size=12, max_size=30))
def test_any_damage_to_any_message_is_repaired(tmp_path_factory, faults):
    federation = Deployment(tmp_path_factory.mktemp("parties"), values=True)
    assert total_through(Unreliable(federation.exchange, faults), federation) == 111
    events = [entry.event for entry in federation.ledger("a").read().entries]
    assert events == ["approved", "uploaded", "replied"]


class Clock:
    """Stands in for time. Each sleep passes at once, and calls `on_sleep` with the time reached."""

    def __init__(self, monkeypatch, on_sleep=lambda now: None):
        self.now, self._on_sleep = 0.0, on_sleep
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(time, "sleep", self.sleep)

    def sleep(self, seconds):
        self.now += seconds
        self._on_sleep(self.now)


@pytest.fixture
def asked(tmp_path):
    """A study of values whose first requests are in the folder."""
    federation = Deployment(tmp_path, values=True)
    with pytest.raises(sf.WaitingError):
        federation.connection().sum(0)
    federation.site = with_data(federation, lambda site: deploy.Data(values=1))["a"]
    return federation


def damage_unseen(path):
    """Change a file, but neither its size nor its time."""
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return data


@pytest.mark.parametrize("moment", [0, 3, 5000])
@pytest.mark.parametrize("pattern", ["*-upload-1-to-0.sfm", "*-ask-0-to-2.sfm"])
def test_damage_that_no_listing_shows_is_repaired_however_late(asked, monkeypatch, pattern, moment):
    originals = {}

    def damage_once(now):
        if now > moment and not originals:
            path = next(asked.exchange.glob(pattern))
            originals[path] = damage_unseen(path)

    Clock(monkeypatch, damage_once)
    if "upload" in pattern:
        deploy.serve_folder(asked.site, asked.exchange, timeout=moment + 310)
        assert [path.read_bytes() for path in originals] == list(originals.values()) != []
    else:
        transport = deploy.FolderTransport(asked.exchange, asked.study, timeout=moment + 310)
        with pytest.raises(sf.WaitingError):
            deploy.ResumableConnection(asked.study, asked.keys["hub"], transport, asked.ledger("hub")).sum(0)
        (path,) = originals
        assert with_data(asked, lambda site: deploy.Data(values=1))["b"].receive(path.read_bytes())


def test_an_idle_site_polls_gently_and_opens_only_its_own_files(asked, monkeypatch):
    listings, opened, listing, read = [], Counter(), Directory.listing, Directory.read
    clock = Clock(monkeypatch)
    monkeypatch.setattr(Directory, "listing", lambda folder: listings.append(clock.now) or listing(folder))
    monkeypatch.setattr(
        Directory, "read", lambda folder, name, limit: opened.update([name]) or read(folder, name, limit)
    )
    deploy.serve_folder(asked.site, asked.exchange, timeout=3600)
    assert listings[1] < 0.1
    assert len(listings) < 3600 / 2 + 60
    assert {name[22:]: count for name, count in opened.items()} == {"ask-0-to-1.sfm": 1, "upload-1-to-0.sfm": 20}


def test_stale_files_are_reported_once_in_a_whole_analysis(tmp_path):
    federation = Deployment(tmp_path, sites="abcd")
    federation.step()
    (federation.exchange / "notes.sfm").write_text("hello")
    assert len(list(federation.exchange.iterdir())) == 9
    federation.agree("abcd", max_sums=99)
    connection = federation.connection()
    with warnings.catch_warnings(record=True, action="always") as at_the_coordinator:
        while True:
            try:
                sf.fed_ishc(connection)
                break
            except sf.WaitingError:
                with warnings.catch_warnings(action="ignore"):
                    for name in federation.others:
                        deploy.serve_folder(federation.party(name), federation.exchange, timeout=0)
    of_the_study, of_the_notes = (str(warning.message) for warning in at_the_coordinator)
    assert "another study" in of_the_study
    assert "So are all files whose names start with" in of_the_study
    assert of_the_notes.startswith("notes.sfm was passed over")


def test_a_renamed_message_counts_and_is_cleared_away(asked):
    request = next(asked.exchange.glob("*-to-1.sfm"))
    request.rename(asked.exchange / "copy from the stick.sfm")
    assert deploy.serve_folder(asked.site, asked.exchange, timeout=0) == 1
    connection = asked.connection()
    for _ in range(3):
        connection.conclude()
        with pytest.raises(sf.WaitingError):
            connection.sum(0)
    assert len(list(asked.exchange.iterdir())) == 3


def test_a_site_waits_for_an_unmounted_folder_with_one_warning(asked, monkeypatch):
    away = asked.root / "away"
    requests = {path: path.read_bytes() for path in asked.exchange.iterdir()}
    for path in requests:
        path.unlink()

    def unmount_for_a_minute(now):
        if now < 60 and not away.exists():
            asked.exchange.rename(away)
        if now >= 60 and away.exists():
            away.rename(asked.exchange)
            for path, data in requests.items():
                path.write_bytes(data)

    Clock(monkeypatch, unmount_for_a_minute)
    with pytest.warns(sf.SecureFedWarning, match="check that it is mounted. Waiting for it") as said:
        assert deploy.serve_folder(asked.site, asked.exchange, timeout=100) == 1
    assert len(said) == 1


@lenient
@pytest.mark.parametrize(("code", "is_retried"), [(errno.ENOENT, True), (errno.EIO, True), (errno.EROFS, False)])
def test_a_failed_write_is_tried_again_unless_waiting_cannot_help(asked, monkeypatch, code, is_retried):
    failures, replace = [code], Path.replace

    def fail_once(path, target):
        if failures and target.suffix == ".sfm":
            raise OSError(failures.pop(), os.strerror(code))
        return replace(path, target)

    Clock(monkeypatch)
    monkeypatch.setattr(Path, "replace", fail_once)
    if is_retried:
        assert deploy.serve_folder(asked.site, asked.exchange, timeout=1) == 1
    else:
        with pytest.raises(storage.WriteError, match=r"upload-1-to-0.sfm cannot be written \(Read-only"):
            deploy.serve_folder(asked.site, asked.exchange, timeout=1)
    assert len(list(asked.exchange.glob("*-upload-*"))) == is_retried


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_in_the_folder_is_not_waited_for(asked):
    os.mkfifo(asked.exchange / "0.sfm")
    with pytest.warns(sf.SecureFedWarning, match="not an ordinary file"):
        assert deploy.serve_folder(asked.site, asked.exchange, timeout=0) == 1
