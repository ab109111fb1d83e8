"""The `Ledger` class: it records which study a party approved, and guards every change with a lock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from securefed.crypto.sealing import fingerprint
from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.ledger.file import LedgerFile
from securefed.deploy.ledger.records import CARRIED_OVER, Approval, Entry
from securefed.errors import StudyError
from securefed.files import PathLike
from securefed.option_text import Advice, Option
from securefed.privacy.guarantee import Privacy
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import check_party
from securefed.protocol.study import BaseStudy

_LOCK_SECONDS = 600


class Ledger:
    """A party's durable record of the study that it approved, of all that it has sent, and of its budgets.

    A ledger is one signed file. Each step is added to the file before anything is sent, so a party that restarts
    cannot be made to answer twice or to overspend. Large items lie in the folder `PATH.payloads` beside the file.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def lock(self, suffix: str, seconds: float) -> BaseFileLock:
        """Return a lock that lies beside the ledger's real file, so that all symbolic links to the ledger share it.

        Two hard links would each get a lock of their own, so a file with a second hard link is refused.
        """
        if self.path.is_file() and self.path.stat().st_nlink > 1:
            raise StudyError(
                f"{self.path} has a second name, a hard link, through which another process could write to it at the "
                "same time; delete the other name, or replace it with a symbolic link"
            )
        return FileLock(f"{self.path.resolve()}{suffix}", seconds)

    def approve(
        self, study: BaseStudy, keys: PrivateKeys, *, new_cohort: bool = False, new_budget: bool = False
    ) -> None:
        """Make this the one study in which the party takes part. The ledger is made if it does not exist.

        Args:
            new_cohort: Let the study ask what was answered before on the same data, among other sites or with another
                weight. Whoever sees both totals can subtract them.
            new_budget: Let the study weaken the privacy guarantee under which the party has answered so far, by
                having a larger budget, allowing for fewer colluders, or releasing exact sums.
        """
        check_party(study, keys)
        with self._changing(keys, may_be_new=True) as contents:
            if contents.approved != study.hash:
                if not new_budget:
                    _check_keeps_guarantee(contents, study)
                contents.payloads.clear()
            _carry_over_spending(contents, study)
            contents.approve(_approval_of(study, new_cohort, contents.approval))
            event = "approved, also for a new cohort" if new_cohort else "approved"
            contents.add(Entry(event=event, study=study.hash))

    def read(self) -> LedgerContents:
        """Read the whole file, check its signature, and return what it holds. No private key is needed."""
        return LedgerFile.read(self.path).contents

    def check(self, study: BaseStudy, keys: PrivateKeys) -> LedgerContents:
        """Return the ledger's contents, or raise unless the ledger belongs to these keys and approves this study."""
        contents = self._file_of(keys).contents
        _check_approved(contents, study)
        return contents

    @contextmanager
    def editing(self, study: BaseStudy, keys: PrivateKeys) -> Iterator[LedgerContents]:
        """Lock the ledger and yield its contents. Changes are written when the block ends, unless it raises.

        Send nothing before the block has ended.
        """
        with self._changing(keys) as contents:
            _check_approved(contents, study)
            if contents.approval.max_sums != study.max_sums:  # an approval that was converted may lack the limit
                contents.approve(msgspec.structs.replace(contents.approval, max_sums=study.max_sums))
            yield contents

    @contextmanager
    def _changing(self, keys: PrivateKeys, may_be_new: bool = False) -> Iterator[LedgerContents]:
        # Without the lock, two processes of one party could give two different answers to one question.
        if_busy = f"{self.path} cannot be locked; stop any other process that uses it"
        with locked(self.lock(".lock", _LOCK_SECONDS), if_busy):
            is_new = may_be_new and not self.path.exists()
            file = LedgerFile.new(self.path, keys.public) if is_new else self._file_of(keys)
            # Contents with changes that are not on disk must not be handed to anyone else.
            cache = _cache_for(self.path.resolve())
            cache.file = None
            try:
                yield file.contents
                file.record_changes(keys)
            finally:
                if not file.contents.has_changes:
                    cache.file = file

    def _file_of(self, keys: PrivateKeys) -> LedgerFile:
        """Return the ledger's file, which must belong to these keys. It is read again only if it has changed."""
        cache = _cache_for(self.path.resolve())
        file = cache.file
        if file is None or not file.journal.is_untouched:
            file = cache.file = LedgerFile.read(self.path)
        if file.contents.owner != keys.public:
            raise StudyError(
                f"{self.path} is the ledger of other keys than those given for {keys.name!r}; each key file needs a "
                "ledger of its own",
                "wrong-key",
            )
        return file


@dataclass
class _Cache:
    file: LedgerFile | None = None


@lru_cache(maxsize=256)
def _cache_for(path: Path) -> _Cache:
    """Return where this process keeps the ledger at this path, so that the file is not read anew for each answer."""
    return _Cache()


def ledger_of(key: PathLike) -> Ledger:
    """Return the ledger that lies beside a private key's file: `north.ledger` for `north.key`."""
    return Ledger(Path(key).with_suffix(".ledger"))


@contextmanager
def locked(lock: BaseFileLock, if_busy: str) -> Iterator[None]:
    """Hold a file lock for the block. If another process keeps it too long, raise with the message `if_busy`."""
    try:
        lock.acquire()
    except Timeout:
        raise StudyError(if_busy, "busy") from None
    except OSError as error:
        raise StudyError(
            f"{lock.lock_file} cannot be locked ({error.strerror}); check that its folder exists and can be written"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _approval_of(study: BaseStudy, new_cohort: bool, previous: Approval) -> Approval:
    """Return the approval of a study. A study that is not private inherits the latest private study's guarantee."""
    privacy, colluders = previous.privacy, previous.colluders
    if study.privacy:
        privacy = study.privacy.epsilon, study.privacy.delta
        colluders = study.privacy.colluders or 0
    return Approval(study.hash, new_cohort, study.max_sums, privacy, colluders)


def _carry_over_spending(contents: LedgerContents, study: BaseStudy) -> None:
    """Count the sums that a study made before an upgrade changed its hash, so that upgrading resets no budget."""
    earlier_hash = study.earlier_hash
    spent_earlier = contents.history.spent[earlier_hash]
    if spent_earlier and not contents.history.spent[study.hash]:
        contents.add(Entry(event=CARRIED_OVER, study=study.hash, sums=spent_earlier, carried_from=earlier_hash))


def _check_keeps_guarantee(contents: LedgerContents, study: BaseStudy) -> None:
    """Refuse a study that would weaken the privacy guarantee under which the party has already answered.

    That guarantee is a promise to the patients, and a routine approval must not end it.
    """
    promised = contents.approval
    if not (promised.privacy and contents.history.cost):
        return
    privacy = study.privacy
    if privacy is None:
        change = "releases exact sums"
    elif not Privacy(*promised.privacy).allows(privacy.cost):
        change = f"raises the limit to ε = {privacy.epsilon:g} at δ = {privacy.delta:g}"
    elif (privacy.colluders or 0) < promised.colluders:
        change = f"allows for {privacy.colluders} colluders, in place of {promised.colluders}"
    else:
        return
    raise StudyError(
        f"{contents.owner.name!r} has answered under a privacy budget ({contents.privacy_budget}), and this study "
        f"{change}, which weakens that guarantee; to allow that, approve it with "
        + Advice("new_budget=True", "--new-budget", (Option("new_budget"),)),
        "privacy-budget",
    )


def _check_approved(contents: LedgerContents, study: BaseStudy) -> None:
    if contents.approved == study.hash:
        return
    owner = contents.owner.name
    if contents.approved == study.earlier_hash:
        raise StudyError(
            f"{owner!r} approved this study under an earlier release, and today's rules and protocol give it "
            "another fingerprint; read what `securefed check` prints, and run `securefed approve` once more. What was "
            "spent of the budget is carried over",
            "wrong-study",
        )
    raise StudyError(
        f"{owner!r} approved the study {fingerprint(contents.approved)}, but this is {study.fingerprint}: "
        "it is another study, or was edited; check it, and approve it if you agree",
        "wrong-study",
    )
