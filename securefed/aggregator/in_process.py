"""A whole federation in one process. Secure sums, analyses of files, the audit and conformance all run on it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from securefed.arithmetic.encoding import Encoding
from securefed.backends import Backend, load_backend
from securefed.errors import InputError, RefusalError, SecureFedError, StudyError, quoted
from securefed.protocol.answer import as_number
from securefed.protocol.connection import Connection
from securefed.protocol.coordinator import PART_BYTES, Coordinator
from securefed.protocol.holder import KeyHolder
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.site import Site
from securefed.protocol.study import VALUES, BaseStudy, check_roster
from securefed.protocol.total import Total
from securefed.protocol.transports.in_memory import MemoryTransport

COORDINATOR = "coordinator"
KEY_HOLDER = "key holder"


class InProcessConnection(Connection):
    """Makes keys and a study, and joins the same parties as a deployment has by the in-memory transport.

    Args:
        make_site: Returns a site, given the study and its keys.
        keys: Those of an earlier rehearsal with the same parties, to save making them again.
        settings: Passed on to `Study`.
    """

    transport: MemoryTransport

    def __init__(
        self,
        names: Sequence[str],
        backend: str | Backend,
        make_site: Callable[[Any, PrivateKeys], Site] = Site,
        *,
        study_class: type[BaseStudy] = BaseStudy,
        keys: Mapping[str, PrivateKeys] | None = None,
        record: bool = False,
        part_bytes: int = PART_BYTES,
        min_contributors: int = 3,
        **settings: Any,
    ) -> None:
        backend = load_backend(backend)
        check_roster(names, min_contributors)
        self.keys = keys = keys or _generate_keys(names, backend)
        holder = keys.get(KEY_HOLDER)
        study = study_class(
            [keys[name].public for name in names],
            keys[COORDINATOR].public,
            holder.public if holder else None,
            backend=backend,
            min_contributors=min_contributors,
            **settings,
        )
        self.sites = {name: make_site(study, keys[name]) for name in names}
        for site in self.sites.values():
            site._may_borrow = True
        parties = [*self.sites.values(), *([KeyHolder(study, holder)] if holder else [])]
        super().__init__(Coordinator(study, keys[COORDINATOR], part_bytes=part_bytes), MemoryTransport(parties, record))

    def agree_keys(self) -> None:
        """Make each pair's key now, which the first sum would otherwise do."""
        study, job = self.study, self.study.job(Encoding(), 0)
        for site in study.site_names:
            for other in {COORDINATOR, *study.holders, *study.backend.partners(job, site)}:
                self.keys[site].signer.pair_key(self.keys[other].public.identity)
                self.keys[other].signer.pair_key(self.keys[site].public.identity)

    def sum(
        self, like: Any, statistic: str = VALUES, params: Mapping[str, Any] | None = None, weighted: bool = False
    ) -> Total:
        try:
            return super().sum(like, statistic, params, weighted)
        except RefusalError as refusal:
            # The caller operates the site too, and so may see its own error and not only the code.
            cause = self.sites[refusal.site].last_error
            if not isinstance(cause, SecureFedError):
                raise refusal from cause
            raise RefusalError(f"site {refusal.site!r} refused: " + cause.advice, refusal.code, refusal.site) from None

    def add(self, inputs: Mapping[str, Any], weights: Mapping[str, Any] | None = None) -> Total:
        """Have each named site offer its input, and return their sum."""
        try:
            for name, values in inputs.items():
                self.sites[name].offer(values, weights and weights[name])
            return self.sum(inputs[_template_site(inputs, weights)], weighted=weights is not None)
        finally:
            for site in self.sites.values():
                site.withdraw()


def _template_site(inputs: Mapping[str, Any], weights: Mapping[str, Any] | None) -> str:
    """Pass over sites without weight, whose model may be anything."""
    with suppress(InputError):  # a bad weight is for its site to refuse
        return next((name for name in inputs if weights and as_number(weights[name])), next(iter(inputs)))
    return next(iter(inputs))


def _generate_keys(names: Sequence[str], backend: Backend) -> dict[str, PrivateKeys]:
    if reserved := {COORDINATOR, KEY_HOLDER}.intersection(names):
        raise StudyError(f"the name {quoted(sorted(reserved))} belongs to another party; rename that site")
    keys = {name: PrivateKeys.generate(name) for name in (COORDINATOR, *names)}
    if backend.holders == "key holder":
        keys[KEY_HOLDER] = PrivateKeys.generate(KEY_HOLDER, backend)
    return keys
