"""The exchange folder in object storage. Every client here has explicit credentials and a loopback endpoint."""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest

import securefed as sf
from securefed import deploy
from securefed.cli import main
from tests.deploy import s3
from tests.support import Deployment, findings, in_a_child, interruptible, undisturbed, with_data

lenient = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


@pytest.fixture(autouse=True)
def _no_account_and_short_pauses(monkeypatch):
    pytest.importorskip("obstore")
    for name in s3.cloud_variables():
        monkeypatch.delenv(name)
    monkeypatch.setattr(deploy.Bucket, "shortest_pause", 0.02)


@pytest.fixture
def server(tmp_path_factory):
    server = s3.Server(tmp_path_factory.mktemp("storage"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def federation(tmp_path):
    return Deployment(tmp_path, values=True)


def bucket(port, address=s3.ADDRESS, secret=s3.SECRET, scheme="http"):
    endpoint = f"{scheme}://{s3.HOST}:{port}"
    return deploy.Bucket(address, endpoint=endpoint, access_key_id=s3.KEY, secret_access_key=secret)


def total_through(folder, federation, values=1):
    parties = with_data(federation, lambda site: deploy.Data(values=values * 10 ** "abc".index(site)))
    transport = deploy.FolderTransport(folder, federation.study, timeout=120)
    with ThreadPoolExecutor(1) as pool:
        summing = pool.submit(
            sf.Connection(sf.Coordinator(federation.study, federation.keys["hub"]), transport).sum, values
        )
        while not summing.done():
            for party in parties.values():
                try:
                    deploy.serve_folder(party, folder, timeout=0)
                except sf.StudyError as error:
                    assert error.code == "outage"  # noqa: PT017
    return summing.result().value


def test_an_address_takes_its_credentials_from_the_environment(server, federation, monkeypatch):
    for name, value in s3.variables(server.port).items():
        monkeypatch.setenv(name, value)
    assert total_through(s3.ADDRESS, federation) == 111
    first_files = set(server.folder.iterdir())
    assert total_through(s3.ADDRESS + "/", federation) == 111
    assert len(first_files) == len(list(server.folder.iterdir())) == 12
    assert first_files.isdisjoint(server.folder.iterdir())


@pytest.mark.slow
def test_a_long_message_goes_in_chunks(server, federation):
    values, uploads = np.arange(400_000), []
    with s3.proxy(server.port, lambda method, path: uploads.append(path)) as port:
        assert np.array_equal(total_through(bucket(port), federation, values), 111 * values)
    assert any("partNumber=2" in path for path in uploads)


def test_messages_past_the_first_page_of_a_listing_are_found(server, federation):
    for number in range(1100):
        (server.folder / f"!{number}.txt").touch()  # these sort before every message
    paths = []
    with s3.proxy(server.port, lambda method, path: paths.append(path)) as port:
        assert total_through(bucket(port), federation) == 111
    assert any("continuation-token" in path for path in paths)


@lenient
@pytest.mark.parametrize("status", [503, 429])
def test_slow_listings_and_failing_requests_only_delay_a_sum(server, federation, status):
    numbers = count()

    def slow_or_failing(method, path):
        if "list-type" in path:
            time.sleep(0.05)
        return status if next(numbers) % 11 > 7 else None

    with s3.proxy(server.port, slow_or_failing) as port:
        assert total_through(bucket(port), federation) == 111


def test_a_listing_that_lags_behind_makes_nobody_write_twice(server, federation, monkeypatch):
    listing, first_seen, writes = deploy.Bucket.listing, {}, []

    def lagging(folder):
        now, found = time.monotonic(), listing(folder)
        return {name: stamp for name, stamp in found.items() if now - first_seen.setdefault(name, now) > 0.3}

    monkeypatch.setattr(deploy.Bucket, "listing", lagging)
    with s3.proxy(server.port, lambda method, path: writes.append(path) if method == "PUT" else None) as port:
        assert total_through(bucket(port), federation) == 111
    requests = [path for path in writes if "-0-to-" in path]
    assert len(requests) == len(set(requests)) == 6


def test_wrong_credentials_and_a_wrong_bucket_are_named_at_once(server, federation):
    with pytest.raises(sf.StudyError) as refused:
        deploy.FolderTransport(bucket(server.port, secret="mistyped"), federation.study)
    assert str(refused.value) == (
        "the storage refused to let this party list s3://trial/exchange (HTTP 403 SignatureDoesNotMatch); check its "
        "credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY), their rights to this folder, and the region"
    )
    with pytest.raises(sf.StudyError, match="the bucket of s3://other does not exist"):
        deploy.FolderTransport(bucket(server.port, "s3://other"), federation.study)


def test_credentials_that_may_only_read_end_the_wait_and_lose_nothing(server, federation):
    with s3.proxy(server.port, lambda method, path: 403 if method == "PUT" else None) as port:
        transport = deploy.FolderTransport(bucket(port), federation.study)
        with pytest.raises(sf.StudyError, match="refused to let this party write to s3://trial/exchange"):
            deploy.ResumableConnection(
                federation.study, federation.keys["hub"], transport, federation.ledger("hub")
            ).sum(0)
    assert federation.connection().coordinator.question.number == 1


def test_an_unknown_certificate_is_not_taken_for_an_outage(server, tmp_path):
    pytest.importorskip("flwr")
    from securefed.flower.loopback import _make_certificate

    _make_certificate(tmp_path / "certificate", tmp_path / "key")
    server.kill()
    server.start("--cert", tmp_path / "certificate", "--key", tmp_path / "key")
    with pytest.raises(sf.StudyError, match="a certificate that this machine does not trust"):
        bucket(server.port, scheme="https").check()


def test_a_server_that_stays_down_is_named_when_the_time_is_up(server, federation):
    server.kill()
    party = with_data(federation, lambda site: deploy.Data(values=1))["a"]
    with pytest.raises(sf.StudyError, match="s3://trial/exchange cannot be reached"):
        deploy.serve_folder(party, bucket(server.port), timeout=0)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("s3://trial", "no credentials for s3://trial; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ("az://trial", "no credentials for az://trial; set AZURE_STORAGE_ACCOUNT_KEY, or AZURE_STORAGE_SAS_TOKEN, or"),
        ("gs://trial", "no credentials for gs://trial; set GOOGLE_APPLICATION_CREDENTIALS"),
        ("sftp://host/trial", "must start with s3://, az:// or gs://, not sftp://"),
        ("az://trial?sig=hunter2", "takes no credentials"),
        ("s3://key:hunter2@trial", "takes no credentials"),
    ],
)
def test_no_client_is_made_without_credentials(federation, monkeypatch, address, message):
    monkeypatch.setattr("obstore.store.from_url", lambda *_, **__: pytest.fail("a client was made"))
    with pytest.raises(sf.StudyError, match=message) as refused:
        deploy.FolderTransport(address, federation.study)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    "credentials",
    [
        {"AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"hunter2").decode()},
        {"AZURE_STORAGE_SAS_TOKEN": "sv=1&sig=hunter2"},
    ],
)
def test_azures_refusal_is_named_without_the_token(monkeypatch, credentials):
    paths = []
    with s3.proxy(None, lambda method, path: paths.append(path) or 403) as port:
        account = {"AZURE_STORAGE_ACCOUNT_NAME": "hospital", "AZURE_STORAGE_ENDPOINT": f"http://{s3.HOST}:{port}"}
        for name, value in (account | credentials).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(sf.StudyError, match=r"list az://trial/exchange \(HTTP 403\).*AZURE_STORAGE") as refused:
            deploy.Bucket("az://trial/exchange").check()
    assert paths[0].startswith("/trial?restype=container")
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AWS_ACCESS_KEY_ID", "test-key\r", "AWS_ACCESS_KEY_ID starts or ends with a space or a line end"),
        ("AWS_SESSION_TOKEN", "two\nlines", "no AWS_ variable holds a stray character"),
        ("AWS_ENDPOINT_URL", f"{s3.HOST}:1", "any endpoint starts with https://"),
    ],
)
def test_a_faulty_variable_gets_one_clear_error(monkeypatch, variable, value, message):
    for name, text in (s3.variables(1) | {variable: value}).items():
        monkeypatch.setenv(name, text)
    with pytest.raises(sf.StudyError, match=message):
        deploy.Bucket(s3.ADDRESS).check()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_stops_a_site_whose_server_hangs(tmp_path):
    federation = Deployment(tmp_path)
    with socket.create_server((s3.HOST, 0)) as silent:
        command = [sys.executable, "-m", "securefed", "serve", *federation.arguments("a"), "--folder", s3.ADDRESS]
        with interruptible(command, env=os.environ | s3.variables(silent.getsockname()[1])) as site:
            request, _ = silent.accept()
            with request:
                site.send_signal(signal.SIGINT)
                assert site.wait(30) == 130  # the request itself would go on for a minute


def test_join_does_not_approve_while_the_storage_cannot_be_reached(tmp_path, monkeypatch, capsys):
    federation = Deployment(tmp_path)
    federation.file("a", "json").write_text(federation.study.to_json().replace('"min_rows": 10', '"min_rows": 4'))
    for name, value in s3.variables(1).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit):
        main(["join", *federation.arguments("a"), "--folder", s3.ADDRESS, "--yes"])
    assert "s3://trial/exchange cannot be reached" in capsys.readouterr().err
    assert federation.ledger("a").read().approved == federation.study.hash


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.exceptions", None)
    with pytest.raises(sf.StudyError, match=r'pip install "\.\[cloud\]"'):
        bucket(1)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_where_it_would_hang(server):
    folder = bucket(server.port)
    assert folder.listing() == {}
    assert "forked after its parent had used it" in in_a_child(folder.listing)


@pytest.mark.slow
def test_separate_processes_finish_while_a_site_and_then_the_server_are_killed(server, tmp_path):
    federation = Deployment(tmp_path)
    for path in (tmp_path / "b").glob("b.ledger*"):  # this site joins for the first time
        path.unlink()
    command, environment = [sys.executable, "-m", "securefed"], os.environ | s3.variables(server.port)

    def uploads_of(site):
        ledger = federation.ledger(site)
        if not ledger.path.exists():
            return 0
        with ledger.lock(".lock", 60):
            return sum(entry.event == "uploaded" for entry in ledger.read().entries)

    with ExitStack() as stack:

        def start(*arguments, **streams):
            process = subprocess.Popen([*command, *arguments, "--folder", s3.ADDRESS], env=environment, **streams)
            stack.callback(stack.enter_context(process).kill)
            return process

        def join(site):
            return start("join", *federation.arguments(site), "--fingerprint", federation.study.fingerprint)

        def wait_until(is_reached):
            while not is_reached():
                assert hub.poll() is None, hub.stderr.read()
                time.sleep(0.02)

        sites = {site: join(site) for site in "abc"}
        asked = "discover", "--study", *federation.arguments("hub"), "--timeout", "120", "--json"
        hub = start(*asked, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        wait_until(lambda: uploads_of("b") >= 2)
        sites["b"].kill()
        sites["b"].wait()
        join("b")
        wait_until(lambda: uploads_of("b") >= 4)
        server.kill()
        said = []
        while not said or "Waiting for it to come back" not in said[-1]:
            said.append(hub.stderr.readline())
            assert said[-1], said
        server.start()
        result, _ = hub.communicate(timeout=300)

    assert findings(json.loads(result)) == undisturbed(federation)
    assert [uploads_of(site) for site in "abc"] == [6, 6, 6]
    assert said[0] == "sum 1 (flow), uploading: waiting for 'a', 'b', 'c'\n"
