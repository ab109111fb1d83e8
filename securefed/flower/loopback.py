"""Starts a Flower SuperLink and SuperNodes on this machine's loopback address, with TLS and node authentication."""

import datetime
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from securefed.errors import StudyError
from securefed.files import make_folder, write_atomically
from securefed.flower.node import check_platform, flower_command

_HOST = "127.0.0.1"
_START_SECONDS = 90


def flower_environment(home: Path) -> dict[str, str]:
    """Return the environment for a Flower process whose files are in `home`.

    Flower starts its helpers from PATH. Their folder is put first, in case the virtual environment is not activated.
    """
    path = os.pathsep.join([str(Path(flower_command("flwr")).parent), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path, "FLWR_HOME": str(home.absolute())}


def locked_node(arguments: Sequence[str]) -> list[str]:
    """Return the command line of `securefed flower node`, to which the SuperNode's own arguments can be appended."""
    return [sys.executable, "-m", "securefed", "flower", "node", *arguments, "--"]


def log_of(home: Path, number: int) -> Path:
    """Return the log file of one process. Number 0 is the SuperLink, and the nodes count from 1."""
    return home / (f"node-{number}.log" if number else "superlink.log")


@contextmanager
def local_federation(home: Path, nodes: Sequence[Sequence[str]]) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Run a SuperLink, and one SuperNode for each command line in `nodes`, until the block ends.

    Yields the processes, with the SuperLink first. Certificates, logs and Flower's config go into `home`, which an
    analysis then takes as --flower.
    """
    check_platform()  # first of all, because on Windows a server could be started but not stopped with its helpers
    home = home.absolute()
    make_folder(home, 0o700)
    port = _free_port()
    certificate, secret = home / "superlink.crt", home / "superlink.key"
    _make_certificate(certificate, secret)
    address = f"{_HOST}:{port}"
    config = f'[superlink]\ndefault = "local"\n[superlink.local]\naddress = "{address}"\n'
    config += f"root-certificates = {json.dumps(str(certificate), ensure_ascii=False)}\n"
    write_atomically(home / "config.toml", config.encode())
    link = [flower_command("flower-superlink"), "--host", _HOST, "--port", str(port), "--enable-supernode-auth"]
    link += ["--fleet-api-address", f"{_HOST}:{_free_port()}", "--database", ":flwr-in-memory:"]
    link += ["--ssl-ca-certfile", str(certificate), "--ssl-certfile", str(certificate), "--ssl-keyfile", str(secret)]
    with ExitStack() as stack:
        processes = [stack.enter_context(running(link, log_of(home, 0)))]
        _wait_for_port(port, processes[0], log_of(home, 0))
        for number, node in enumerate(nodes, start=1):
            identity = _register_node(home, number)
            command = [*node, "--superlink", address, "--host", _HOST, "--port", str(_free_port())]
            command += ["--root-certificates", str(certificate), "--auth-supernode-private-key", str(identity)]
            processes.append(stack.enter_context(running(command, log_of(home, number))))
        yield processes


@contextmanager
def running(command: list[str], log_path: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command until the block ends. Its Flower home is a folder named after its log."""
    home = log_path.with_suffix("")
    make_folder(home, 0o700)
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=flower_environment(home), start_new_session=True
        )
    try:
        yield process
    finally:
        # Signal the whole process group, so that the helpers that Flower started end too.
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(5)


def _register_node(home: Path, number: int) -> Path:
    """Make a key with which a node authenticates itself, and register it with the SuperLink. Return the key's path."""
    key = ec.generate_private_key(ec.SECP384R1())
    path, public = home / f"node-{number}.auth", home / f"node-{number}.pub"
    private_bytes = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    write_atomically(path, private_bytes, private=True)
    write_atomically(public, key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    done = subprocess.run(
        [flower_command("flwr"), "supernode", "register", public],
        env=flower_environment(home),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise StudyError(f"Flower could not register a node: {(done.stderr or done.stdout).strip()}")
    return path


def _make_certificate(certificate: Path, secret: Path) -> None:
    """Write a self-signed TLS certificate for the loopback address, and its private key."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "securefed rehearsal")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(now - datetime.timedelta(hours=1)).not_valid_after(
        now + datetime.timedelta(days=30)
    )
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(_HOST))]), critical=False
    )
    write_atomically(certificate, builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM))
    write_atomically(
        secret, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()), private=True
    )


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_for_port(port: int, process: subprocess.Popen[bytes], log_path: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((_HOST, port), 1):
            return
        time.sleep(0.2)
    raise StudyError(f"Flower's SuperLink did not start; its log is {log_path}")
