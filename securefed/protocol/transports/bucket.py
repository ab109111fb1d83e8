"""An exchange folder in S3, Azure Blob Storage or Google Cloud Storage, through the library obstore."""

import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import cache
from threading import Thread
from typing import Any, NamedTuple, TypeVar

from securefed.errors import CopyError, InputError, StudyError
from securefed.protocol.transports.storage import OutageError, Stamp, Storage

Result = TypeVar("Result")

MACHINE_IDENTITY = "SECUREFED_MACHINE_IDENTITY"
"""Set this variable to 1 to let obstore look for credentials by itself, which includes asking a metadata address."""


class _Provider(NamedTuple):
    prefix: str
    """How the names of its environment variables start."""
    credentials: tuple[dict[str, str], ...]
    """The ways to give credentials. Each maps the environment variables that it needs to obstore's settings."""

    @property
    def how_to_give_credentials(self) -> str:
        return ", or ".join(" and ".join(variables) for variables in self.credentials)

    def check_variables(self) -> None:
        for variable, value in os.environ.items():
            if variable.startswith(self.prefix) and value != value.strip():
                raise StudyError(
                    f"{variable} starts or ends with a space or a line end, as from a file that was saved on Windows; "
                    "set it again without that"
                )


_S3 = _Provider("AWS_", ({"AWS_ACCESS_KEY_ID": "access_key_id", "AWS_SECRET_ACCESS_KEY": "secret_access_key"},))
_AZURE = _Provider(
    "AZURE_",
    (
        {"AZURE_STORAGE_ACCOUNT_KEY": "account_key"},
        {"AZURE_STORAGE_SAS_TOKEN": "sas_key"},
        {"AZURE_CLIENT_ID": "client_id", "AZURE_CLIENT_SECRET": "client_secret", "AZURE_TENANT_ID": "tenant_id"},
    ),
)
_GOOGLE = _Provider("GOOGLE_", ({"GOOGLE_APPLICATION_CREDENTIALS": "application_credentials"},))
_PROVIDERS = {"s3": _S3, "az": _AZURE, "abfs": _AZURE, "abfss": _AZURE, "gs": _GOOGLE}

_CLIENT_OPTIONS = {
    "allow_http": True,  # takes effect only if the user names an http:// endpoint
    "connect_timeout": timedelta(seconds=10),
    "read_timeout": timedelta(seconds=60),
    "timeout": timedelta(hours=6),  # the default of 30 seconds is too short for a long message on a slow line
}
# Only a quick failure is tried again, and only once. The folder itself waits through an outage, and says so.
_RETRIES = {"max_retries": 1, "retry_timeout": timedelta(seconds=5)}
_STATUSES_OF_AN_OUTAGE = (408, 429)  # besides those from 500 on


class Bucket(Storage):
    """An exchange folder in object storage.

    Args:
        address: `s3://BUCKET/FOLDER`, `az://CONTAINER/FOLDER` or `gs://BUCKET/FOLDER`.
        settings: obstore's settings for that provider, such as `endpoint=` and `access_key_id=`. Whatever is not given
            is taken from the provider's environment variables.
    """

    shortest_pause = 0.25
    longest_pause = 10.0
    stamp_trusted_for = 60.0  # an object's tag changes with its contents, so this is only a precaution

    def __init__(self, address: str, **settings: Any) -> None:
        scheme = address.partition("://")[0]
        if scheme not in _PROVIDERS:
            raise StudyError(
                f"a folder's address must start with s3://, az:// or gs://, not {scheme}://; for SFTP or another "
                "service, mount it or sync it, and give the local path"
            )
        self._provider = _PROVIDERS[scheme]
        if "?" in address or re.search(r"://[^/]*:[^/]*@", address):  # the error leaves the address and its secret out
            raise StudyError(
                f"a folder's address takes no credentials or options; set {self._provider.how_to_give_credentials}"
            )
        self._address = address.rstrip("/")
        self._provider.check_variables()
        try:
            from obstore.exceptions import BaseError
            from obstore.store import from_url
        except ModuleNotFoundError:
            raise StudyError(
                f'{self} needs the library obstore; in the securefed checkout, run: pip install ".[cloud]"'
            ) from None
        defaults: dict[str, Any] = {"client_options": _CLIENT_OPTIONS, "retry_config": _RETRIES}
        settings = defaults | self._credentials(settings) | settings
        self._library_error: type[Exception] = BaseError
        self._has_answered = False
        _check_process()
        try:
            self._store: Any = from_url(self._address, **settings)
        except (BaseError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise StudyError(f"{self} cannot be opened ({cause}); check the address and its settings") from None

    def __str__(self) -> str:
        return self._address

    def check(self) -> None:
        with suppress(OutageError):  # a party may be started while the storage is down
            self.listing()

    def listing(self) -> dict[str, Stamp]:
        objects = self._request("list", self._store.list_with_delimiter)["objects"]  # goes through all pages
        self._has_answered = True
        return {found["path"]: _stamp(found["size"], found["e_tag"] or found["last_modified"]) for found in objects}

    def read(self, name: str, limit: int) -> bytes | None:
        def download() -> bytes | None:
            try:
                found = self._store.get(name)
            except FileNotFoundError:
                return None
            if found.meta["size"] > limit:
                raise InputError(f"it is larger than the limit of {limit >> 20:,} MiB for a message")
            return bytes(found.bytes())

        return self._request("read", download)

    def write(self, name: str, data: bytes) -> Stamp:
        # A long message goes in chunks. With many at once on a slow line, each would pass the time limit.
        tag = self._request("write to", lambda: self._store.put(name, data, max_concurrency=2))["e_tag"]
        return _stamp(len(data), tag) if tag else None

    def delete(self, name: str) -> None:
        with suppress(StudyError):
            self._request("delete from", lambda: self._store.delete(name))

    def _credentials(self, settings: dict[str, Any]) -> dict[str, str]:
        """Return the credentials in the environment, unless the settings have their own.

        Without any, obstore would ask a cloud machine's metadata address. On a hospital's own machine that looks like
        an outage that never ends, so it is done only on request.
        """
        ways = self._provider.credentials
        has_own = "credential_provider" in settings or any(set(way.values()) <= settings.keys() for way in ways)
        if has_own or os.environ.get(MACHINE_IDENTITY) == "1":
            return {}
        for way in ways:
            if all(os.environ.get(variable) for variable in way):
                return {setting: os.environ[variable] for variable, setting in way.items()}
        raise StudyError(
            f"there are no credentials for {self}; set {self._provider.how_to_give_credentials}. To use a cloud "
            f"machine's own identity instead, set {MACHINE_IDENTITY}=1",
            "credentials",
        )

    def _request(self, action: str, call: Callable[[], Result]) -> Result:
        """Make a call of obstore. The text of its errors is not passed on, since a URL can hold an access token."""
        _check_process()
        outcome = _in_the_background(call)
        error = outcome.exception()
        if isinstance(error, self._library_error | OSError):
            raise self._explained(str(error), action)
        if error is not None and not isinstance(error, Exception):  # obstore panics if it cannot form a request
            raise self._faulty_setting()
        return outcome.result()

    def _faulty_setting(self) -> StudyError:
        return StudyError(
            f"no request to {self} can be made with these settings; check that any endpoint starts with https:// or "
            f"http://, and that no {self._provider.prefix} variable holds a stray character"
        )

    def _explained(self, error: str, action: str) -> StudyError:
        # obstore has one class for all errors of a listing, so only the text tells them apart.
        found = re.search(r"status code: (\d{3})", error)
        if found is None:
            if "builder error" in error:
                return self._faulty_setting()
            if "InvalidCertificate" in error:
                return StudyError(
                    f"the server of {self} has a certificate that this machine does not trust; check the endpoint, "
                    "or name your organisation's root certificates in SSL_CERT_FILE"
                )
            return OutageError(f"{self} cannot be reached; check the network and the endpoint")
        status, code = int(found[1]), re.search(r"<Code>(\w+)</Code>", error)
        reason = f"HTTP {status} {code[1]}" if code else f"HTTP {status}"
        # A server that is starting up again may not know the bucket yet.
        if status >= 500 or status in _STATUSES_OF_AN_OUTAGE or (status == 404 and self._has_answered):
            return OutageError(f"{self} is out of service ({reason})")
        if status == 404:
            return StudyError(f"the bucket of {self} does not exist ({reason}); make it, or check the address")
        return StudyError(
            f"the storage refused to let this party {action} {self} ({reason}); check its credentials "
            f"({self._provider.how_to_give_credentials}), their rights to this folder, and the region",
            "credentials",
        )


def _in_the_background(call: Callable[[], Result]) -> Future[Result]:
    """Start a call on a thread that the program does not wait for at its end. obstore itself ignores Ctrl-C."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return outcome


def _stamp(size: int, tag: object) -> Stamp:
    return size, str(tag).strip('"')  # some servers quote a tag in one kind of reply, and not in another


@cache
def _first_process() -> int:
    return os.getpid()


def _check_process() -> None:
    """obstore works on threads of its own. A fork does not copy them, so a child would wait for them for ever."""
    if os.getpid() != _first_process():
        raise CopyError(
            "object storage cannot be used in a process that was forked after its parent had used it; start the "
            'process with multiprocessing.get_context("spawn")'
        )
