"""One party's view of the files in an exchange folder: which are new, which are faulty, and which it must write again.

A reader believes only a file's authenticated contents. The name merely saves it from opening files that are plainly
for someone else. So a file that is half copied, duplicated, out of date or unrelated is simply skipped.

A listing cannot show every change: some file systems keep times in whole seconds, and sync clients copy a file's time
along with it. So a file that matters is also read again from time to time, at ever longer intervals.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from securefed.errors import InputError, MessageError, SecureFedError, warn
from securefed.option_text import Advice
from securefed.protocol.envelopes import Header, split
from securefed.protocol.study import BaseStudy
from securefed.protocol.transports.storage import OutageError, Stamp, Storage

SUFFIX = ".sfm"
_USUAL_NAME = re.compile(r"(?P<study>[0-9a-f]{8})-(?P<question>[0-9a-f]{12})-[a-z]+-(?P<sender>\d+)-to-\d+\.sfm")
_LONGEST_INTERVAL = 300.0  # seconds


def file_name(header: Header) -> str:
    return header.label + SUFFIX


def is_from(name: str, study: BaseStudy, sender: str) -> bool:
    """Say whether a file has the name of a message that this party sent in this study."""
    usual = _USUAL_NAME.fullmatch(name)
    return bool(usual and usual["study"] == _prefix_of(study) and int(usual["sender"]) == study.numbers[sender])


def _prefix_of(study: BaseStudy) -> str:
    """Return the digits with which `Header.label` starts the names of this study's messages."""
    return study.hash.hex()[:8]


@dataclass
class _Look:
    """The latest look at a file: its stamp, and after how many seconds to look again even if that is the same."""

    stamp: Stamp
    interval: float
    taken_at: float = field(default_factory=lambda: time.monotonic())

    def is_outdated(self, stamp: Stamp) -> bool:
        return stamp != self.stamp or time.monotonic() >= self.taken_at + self.interval


class MessageFiles:
    """Reads and writes one party's messages. Work on it in passes: see `one_pass`.

    Attributes:
        outage: Why the latest pass ended early, if it did.
    """

    def __init__(self, storage: Storage, study: BaseStudy) -> None:
        storage.check()
        self.outage: OutageError | None = None
        self._storage = storage
        self._study = study
        self._own_study = _prefix_of(study)
        self._listing: dict[str, Stamp] = {}
        self._read: dict[str, _Look] = {}
        self._written: dict[str, _Look] = {}
        self._renamed: dict[str, str] = {}
        """For each message that was found under an unusual name, such as a sync client's copy: its usual name."""
        self._reported: set[tuple[str, str]] = set()
        """Each file that was passed over, with the reason."""
        self._other_studies: set[str] = set()
        """The prefix of each other study whose files have been reported, and are no longer opened."""
        self._is_outage_reported = False
        self._last_activity = time.monotonic()

    def __contains__(self, name: str) -> bool:
        return name in self._listing

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Mark one pass over the folder, which starts with `refresh`. An outage ends the pass early."""
        try:
            yield
        except OutageError as error:
            self.outage = error
        else:
            self.outage = None
            self._is_outage_reported = False

    def refresh(self) -> None:
        # Hidden files are left out, since macOS writes a "._NAME" beside each file on a memory stick.
        listed = sorted(self._storage.listing().items())
        self._listing = {name: stamp for name, stamp in listed if name.endswith(SUFFIX) and name[0] != "."}
        self._read = {name: look for name, look in self._read.items() if name in self._listing}

    def pause(self) -> None:
        """Sleep until the next pass: for a tenth of the time since the latest message, within the storage's limits."""
        if self.outage and not self._is_outage_reported:
            self._is_outage_reported = True
            warn(self.outage.advice + ". Waiting for it to come back")
        silence = time.monotonic() - self._last_activity
        time.sleep(min(max(silence / 10, self._storage.shortest_pause), self._storage.longest_pause))

    def start_over(self) -> None:
        """Let `arrivals` yield every file again. What has been reported stays reported."""
        self._read = {}
        self._written = {}
        self._last_activity = time.monotonic()

    # Writing

    def keep(self, name: str, message: Callable[[], bytes], is_intact: Callable[[bytes], bool]) -> None:
        """See to it that the file holds the message. Call this in every pass, for as long as the message matters.

        A file that `is_intact` accepts is left as it is. Rewriting it would only make a synced folder copy it again.
        """
        stamp, earlier = self._listing.get(name), self._written.get(name)
        if earlier and stamp is not None and not earlier.is_outdated(stamp):
            return
        found = None
        if earlier or name in self._listing:  # a listing may lag behind, and lack a file that was just written
            with suppress(InputError):
                found = self._storage.read(name, self._study.max_message_bytes)
        if found is not None and is_intact(found):
            self._written[name] = self._look(stamp, earlier)
        else:
            self._written[name] = self._look(self._storage.write(name, message()), None)
            self._last_activity = time.monotonic()

    def forget(self, name: str) -> None:
        """Stop keeping a file."""
        self._written.pop(name, None)

    def remove_all_but(self, question: bytes) -> None:
        """Delete this study's message files, except those for the question with this hash."""
        for name in list(self._listing):
            usual = _USUAL_NAME.fullmatch(self._renamed.get(name, name))
            if usual and usual["study"] == self._own_study and not question.hex().startswith(usual["question"]):
                self._storage.delete(name)
                del self._listing[name]

    # Reading

    def arrivals(
        self, is_wanted: Callable[[str], bool], check: Callable[[bytes], object]
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the file name and the bytes of each new message that is wanted, and for which `check` does not raise.

        `is_wanted` is given the name that a message's file should have, even if the file has been renamed.
        """
        for name, stamp in self._listing.items():
            earlier = self._read.get(name)
            if not self._is_worth_opening(name, is_wanted) or (earlier and not earlier.is_outdated(stamp)):
                continue
            try:
                message = self._whole_message(name)
                is_arrival = is_wanted(file_name(Header.of(message)))
                if is_arrival:
                    check(message)
            except (InputError, MessageError) as error:
                self._read[name] = self._look(stamp, earlier)
                self._report_fault(name, error)
                continue
            self._read[name] = _Look(stamp, interval=math.inf)
            if is_arrival:
                yield name, message
                self._last_activity = time.monotonic()

    def pass_over(self, name: str, reason: str) -> None:
        """Warn that a file is skipped, but only once for each reason."""
        if (name, reason) not in self._reported:
            self._reported.add((name, reason))
            warn(f"{name} was passed over: " + reason)

    def _is_worth_opening(self, name: str, is_wanted: Callable[[str], bool]) -> bool:
        usual = _USUAL_NAME.fullmatch(name)
        if usual is None:
            return True
        if usual["study"] == self._own_study:
            return is_wanted(name)
        return usual["study"] not in self._other_studies

    def _whole_message(self, name: str) -> bytes:
        """Read a file, and raise unless it has the form of a message of this study."""
        message = self._storage.read(name, self._study.max_message_bytes)
        if message is None:
            raise MessageError("the file has just been deleted", "truncated")  # this code keeps it from being reported
        split(self._study, message)
        if not _USUAL_NAME.fullmatch(name):
            self._renamed[name] = file_name(Header.of(message))
        elif name != file_name(Header.of(message)):
            raise MessageError("it holds another message than its name says")
        return message

    def _report_fault(self, name: str, error: SecureFedError) -> None:
        if error.code == "truncated":  # the file is probably still being copied
            return
        reason = error.advice
        usual = _USUAL_NAME.fullmatch(name)
        if usual and usual["study"] != self._own_study:
            self._other_studies.add(usual["study"])
            reason += f". So are all files whose names start with {usual['study']}"
        elif usual and error.code == "wrong-study":
            reason = Advice("it is damaged, and its sender will write it again")
        self.pass_over(name, reason)

    def _look(self, stamp: Stamp, earlier: _Look | None) -> _Look:
        """Record a look that has just been taken. While the stamp stays the same, the interval doubles."""
        if earlier and earlier.stamp == stamp:
            return _Look(stamp, min(2 * earlier.interval, _LONGEST_INTERVAL))
        return _Look(stamp, self._storage.stamp_trusted_for)
