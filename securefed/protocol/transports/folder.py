"""A transport that passes messages as files in a folder, on a disk or in object storage. No party opens a port."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial

from securefed.errors import MessageError
from securefed.files import PathLike
from securefed.protocol.envelopes import Header, split
from securefed.protocol.study import BaseStudy
from securefed.protocol.transports.bucket import Bucket
from securefed.protocol.transports.message_files import MessageFiles, file_name
from securefed.protocol.transports.outbox import Outbox
from securefed.protocol.transports.storage import Directory, OutageError, Storage
from securefed.protocol.transports.waiting import Awaited, Patience

_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9]+:/")  # also with a slash missing, as after `Path("s3://...")`


def storage_at(folder: PathLike | Storage) -> Storage:
    """Return the storage that a user means by a path, or by an address such as `s3://bucket/folder`."""
    if isinstance(folder, Storage):
        return folder
    if _ADDRESS.match(os.fspath(folder)):
        return Bucket(re.sub(":/+", "://", os.fspath(folder), count=1))
    return Directory(folder)


class FolderTransport:
    """The coordinator's end of an exchange folder. It writes each request as a file, and waits for the answers' files.

    Args:
        folder: A path, an address that starts with `s3://`, `az://` or `gs://`, or a `Bucket`.
        timeout: How many seconds to wait for each round's answers. With 0, the folder is checked once.
        grace: Once enough parties have answered, wait only this many more seconds for the rest.
    """

    def __init__(
        self, folder: PathLike | Storage, study: BaseStudy, timeout: float = math.inf, grace: float | None = None
    ) -> None:
        self._files = MessageFiles(storage_at(folder), study)
        self._study = study
        self._timeout = timeout
        self._grace = grace

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[bytes]:
        if not requests:
            return
        files, awaited = self._files, Awaited(self._study)
        patience = Patience(requests, self._timeout, self._grace)
        headers = {party: awaited.expect(party, requests[party]) for party in requests}
        question = next(iter(headers.values())).question
        # The transport has no key, so it can authenticate a message only through the coordinator's `Outbox`.
        check = requests.check if isinstance(requests, Outbox) else partial(split, self._study)

        def is_intact(party: str, found: bytes) -> bool:
            if not isinstance(requests, Outbox):
                return found == requests[party]
            try:
                check(found)
            except MessageError:
                return False
            # Sealing gives other bytes each time, so an authentic message with the same header is the same request.
            return Header.of(found) == headers[party]

        files.start_over()
        is_cleared = False
        while True:
            with files.one_pass():
                files.refresh()
                for party in awaited.parties:
                    files.keep(
                        file_name(headers[party]), partial(requests.__getitem__, party), partial(is_intact, party)
                    )
                if not is_cleared:
                    files.remove_all_but(question)
                    is_cleared = True
                wanted = {file_name(header) for header in awaited.possible_answers}
                for _, message in files.arrivals(wanted.__contains__, check):
                    if awaited.take(message):
                        yield message
            if not awaited.parties or patience.is_over:
                break
            files.pause()
        if files.outage and awaited.parties and not patience.has_enough:
            raise OutageError(files.outage.advice + ". Run this again to resume")
