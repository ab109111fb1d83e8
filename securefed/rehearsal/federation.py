"""A whole federation in one process, for pipelines that already hold every input, and for rehearsals."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from securefed.backends import Backend, Integers, Job, load_backend
from securefed.errors import InputError, RefusalError, SecureFedError, StudyError, quoted
from securefed.federation.connection import Connection
from securefed.federation.coordinator import Coordinator
from securefed.federation.holder import Holder, KeyHolder
from securefed.federation.keys import PrivateKeys
from securefed.federation.site import Site, Statistic
from securefed.federation.study import VALUES, Study, check_roster, ordered
from securefed.federation.total import Total
from securefed.transports.memory import MemoryTransport, Record

COORDINATOR = "coordinator"
KEY_HOLDER = "key holder"


@dataclass(frozen=True, repr=False)
class ObservedSum:
    """Everything about one sum, as only an audit may see it."""

    study: Study
    keys: Mapping[str, PrivateKeys]
    statistic: str
    params: Mapping[str, Any]
    jobs: Sequence[Job]
    inputs: Mapping[str, Sequence[Integers]]
    tables: Mapping[str, Any]
    transcript: Sequence[Record]
    total: Total


# Not a context variable: a pipeline's threads must be seen too.
_observers: list[Callable[[ObservedSum], None]] = []


@contextmanager
def observing(observer: Callable[[ObservedSum], None], alone: bool = False) -> Iterator[None]:
    """Show each sum to the observer and, unless it is `alone`, to those outside it."""
    outer = _observers.copy()
    _observers[:] = [observer] if alone else [*outer, observer]
    try:
        yield
    finally:
        _observers[:] = outer


class LocalConnection(Connection):
    """Makes keys and a study, and joins separate parties by the in-memory transport.

    Args:
        functions: Returns a site's statistics, given the study and the site's name.
        rules: Passed on to `Study`.
    """

    transport: MemoryTransport

    def __init__(
        self,
        names: Sequence[str],
        backend: str | Backend,
        functions: Callable[[Study, str], Mapping[str, Statistic]] = lambda study, name: {},
        *,
        record: bool = False,
        min_contributors: int = 3,
        **rules: Any,
    ) -> None:
        backend = load_backend(backend)
        check_roster(names, min_contributors)
        if reserved := {COORDINATOR, KEY_HOLDER}.intersection(names):
            raise StudyError(f"the name {quoted(sorted(reserved))} belongs to another party; rename that site")
        site_keys = [PrivateKeys.generate(name) for name in names]
        coordinator_keys = PrivateKeys.generate(COORDINATOR)
        holder_keys = PrivateKeys.generate(KEY_HOLDER, backend) if backend.holders == "key holder" else None
        study = Study(
            [keys.public for keys in site_keys],
            coordinator_keys.public,
            holder_keys.public if holder_keys else None,
            backend=backend,
            min_contributors=min_contributors,
            **rules,
        )
        self.tables: Mapping[str, Any] = {}
        self.sites = {keys.name: Site(study, keys, functions(study, keys.name)) for keys in site_keys}
        parties: list[Holder] = [
            *self.sites.values(),
            *([KeyHolder(study, holder_keys)] if holder_keys else []),
        ]
        super().__init__(Coordinator(study, coordinator_keys), MemoryTransport(parties, record))

    def sum(
        self,
        like: Any,
        statistic: str = VALUES,
        params: Mapping[str, Any] | None = None,
        weighted: bool = False,
    ) -> Total:
        try:
            return (self._observed_sum if _observers else super().sum)(like, statistic, params, weighted)
        except RefusalError as refusal:
            # The caller operates the site too, and so may have its own account in place of the code's.
            cause = self.sites[refusal.site].last_error
            if not isinstance(cause, SecureFedError):
                raise
            raise RefusalError(f"site {refusal.site!r} refused: {cause}", refusal.code, refusal.site) from None

    def keys(self) -> dict[str, PrivateKeys]:
        return {COORDINATOR: self.coordinator.keys} | {
            name: party.keys for name, party in self.transport.parties.items()
        }

    def _observed_sum(self, like: Any, statistic: str, params: Mapping[str, Any] | None, weighted: bool) -> Total:
        transport, inputs = self.transport, dict[str, list[Integers]]()
        was_recording, start, transport.record = transport.record, len(transport.transcript), True
        for name, site in self.sites.items():
            site._on_input = partial(inputs.__setitem__, name)
        try:
            total, transcript = super().sum(like, statistic, params, weighted), transport.transcript[start:]
        finally:
            for site in self.sites.values():
                site._on_input = lambda integers: None
            if not was_recording:
                transport.record = False
                del transport.transcript[start:]
        inputs = {name: inputs[name] for name in total.contributors}
        jobs = [
            replace(self.study.job(self.study.statistics[statistic], len(part)), bits=part.bits)
            for part in inputs[total.contributors[0]]
        ]
        for observer in _observers:
            observer(
                ObservedSum(
                    self.study, self.keys(), statistic, params or {}, jobs, inputs, self.tables, transcript, total
                )
            )
        return total


def by_site(entries: Any, what: str, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Read a mapping by its keys, or a sequence in the order of `names`, by default "0", "1" and so on."""
    if is_keyed(entries, names):
        named: dict[str, Any] = {}
        for key, entry in entries.items():
            if str(key) in named:
                raise InputError(f"duplicate site {str(key)!r} in the {what}; give each site once")
            named[str(key)] = entry
        return named
    try:
        # Iterating over one table would give its column names.
        listed = ordered(what, None if hasattr(entries, "columns") else entries)
    except StudyError:
        raise InputError(
            f"the {what} must be a mapping or sequence with one entry per site, not a {type(entries).__name__}"
        ) from None
    if names is not None and len(listed) != len(names):
        raise InputError(f"{len(listed)} {what} were given for {len(names)} sites; give one each, or name them")
    return dict(zip(names or map(str, range(len(listed))), listed, strict=True))


def is_keyed(entries: Any, names: Sequence[str] | None) -> bool:
    """Tell a mapping from a sequence. A pandas Series is a sequence only if its index is the default one."""
    if not (hasattr(entries, "iloc") and entries.ndim == 1):
        return isinstance(entries, Mapping)
    labels = [str(label) for label in entries.index]
    return labels != [str(position) for position in range(len(labels))] or set(labels) == set(names or labels)
