"""A whole federation in one process, for pipelines that already hold every input, and for rehearsals."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from securefed.backends import Backend, load_backend
from securefed.errors import InputError, RefusalError, SecureFedError, StudyError, quoted
from securefed.federation.connection import Connection
from securefed.federation.coordinator import Coordinator
from securefed.federation.holder import Holder, KeyHolder
from securefed.federation.keys import PrivateKeys
from securefed.federation.site import Site, Statistic
from securefed.federation.study import VALUES, Study, check_roster
from securefed.federation.total import Total
from securefed.transports.memory import MemoryTransport

COORDINATOR = "coordinator"
KEY_HOLDER = "key holder"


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
            return super().sum(like, statistic, params, weighted)
        except RefusalError as refusal:
            # The caller operates the site too, and so may have its own account in place of the code's.
            cause = self.sites[refusal.site].last_error
            if not isinstance(cause, SecureFedError):
                raise
            raise RefusalError(f"site {refusal.site!r} refused: {cause}", refusal.code, refusal.site) from None


def by_site(entries: Any, what: str, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Read a mapping by its keys, or a sequence in the order of `names`, by default "0", "1" and so on."""
    if isinstance(entries, Mapping) or (hasattr(entries, "iloc") and entries.ndim == 1 and _is_labelled(entries)):
        named: dict[str, Any] = {}
        for key, entry in entries.items():
            if str(key) in named:
                raise InputError(f"duplicate site {str(key)!r} in the {what}; give each site once")
            named[str(key)] = entry
        return named
    # A set has no order to match by, and a table or a string would be taken apart.
    if isinstance(entries, str | bytes | set | frozenset) or hasattr(entries, "columns") or not _iterable(entries):
        raise InputError(
            f"the {what} must be a mapping or sequence with one entry per site, not a {type(entries).__name__}"
        )
    listed = list(entries)
    if names is not None and len(listed) != len(names):
        raise InputError(f"{len(listed)} {what} were given for {len(names)} sites; give one each, or name them")
    return dict(zip(names or map(str, range(len(listed))), listed, strict=True))


def _is_labelled(series: Any) -> bool:
    return list(series.index) != list(range(len(series)))


def _iterable(entries: Any) -> bool:
    try:
        iter(entries)
    except TypeError:
        return False
    return True
