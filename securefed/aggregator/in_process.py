"""A connection with all parties in one process. `secure_sum`, analyses of files and the audit all run on one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from securefed.arithmetic.encoding import Encoding
from securefed.backends import Backend, load_backend
from securefed.errors import InputError, RefusalError, SecureFedError, StudyError, quoted
from securefed.protocol.answer import as_number
from securefed.protocol.connection import Connection
from securefed.protocol.coordinator import PART_BYTES, Coordinator
from securefed.protocol.holder import Holder, KeyHolder
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.preparation import Preparer
from securefed.protocol.site import Site
from securefed.protocol.study import VALUES, BaseStudy, check_roster
from securefed.protocol.total import Total
from securefed.protocol.transports.in_memory import MemoryTransport

COORDINATOR = "coordinator"
KEY_HOLDER = "key holder"


class InProcessConnection(Connection):
    """Makes keys, a study and all its parties, and connects the parties in memory.

    They are the same parties as in a deployment, and exchange the same messages.

    Args:
        names: The sites' names.
        make_site: Returns a site, given the study and that site's private keys.
        study_class: The class of the study to make.
        keys: The keys of an earlier connection with the same parties, which saves making new keys.
        make_dealer: For a study that has a dealer: returns what plays that role for the key holder, given the study.
        record: Keep every message in the transport's transcript.
        settings: Further arguments of `study_class`.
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
        make_dealer: Callable[[Any], Preparer] | None = None,
        record: bool = False,
        part_bytes: int = PART_BYTES,
        min_contributors: int = 3,
        **settings: Any,
    ) -> None:
        backend = load_backend(backend)
        check_roster(names, min_contributors)
        self.keys = keys = keys or _generate_keys(names, backend, has_dealer=make_dealer is not None)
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
            site._may_borrow = True  # the caller waits for the total, so it cannot change its arrays meanwhile
        parties: list[Holder] = list(self.sites.values())
        if holder:
            parties.append(KeyHolder(study, holder, dealer=make_dealer(study) if make_dealer else None))
        super().__init__(Coordinator(study, keys[COORDINATOR], part_bytes=part_bytes), MemoryTransport(parties, record))

    def agree_keys(self) -> None:
        """Derive the key of each pair of parties now, so that the first sum is no slower than the later ones."""
        study, job = self.study, self.study.job(Encoding(), 0)
        for site in study.site_names:
            for other in {COORDINATOR, *study.holders, *study.backend.partners(job, site)}:
                self.keys[site].signer.pair_key(self.keys[other].public.identity)
                self.keys[other].signer.pair_key(self.keys[site].public.identity)

    def sum(
        self,
        like: Any,
        statistic: str = VALUES,
        params: Mapping[str, Any] | None = None,
        weighted: bool = False,
        *,
        to_parties: Mapping[str, bytes] | None = None,
    ) -> Total:
        try:
            return super().sum(like, statistic, params, weighted, to_parties=to_parties)
        except RefusalError as refusal:
            # Here the caller operates the site too, so it may see the site's full error and not just the code.
            cause = self.transport.parties[refusal.site].last_error
            if not isinstance(cause, SecureFedError):
                raise refusal from cause
            raise RefusalError(f"site {refusal.site!r} refused: " + cause.advice, refusal.code, refusal.site) from None

    def add(self, inputs: Mapping[str, Any], weights: Mapping[str, Any] | None = None) -> Total:
        """Have each named site offer its input, and return their sum."""
        try:
            for name, values in inputs.items():
                self.sites[name].offer(values, None if weights is None else weights[name])
            return self.sum(inputs[_template_site(inputs, weights)], weighted=weights is not None)
        finally:
            for site in self.sites.values():
                site.withdraw()


def _template_site(inputs: Mapping[str, Any], weights: Mapping[str, Any] | None) -> str:
    """Choose the site whose input serves as the template: the first with any weight, or else the very first.

    A site with weight 0 has trained on nothing, so its model may hold any values.
    """
    with suppress(InputError):  # an invalid weight is left for its own site to refuse
        for name in inputs:
            if weights and as_number(weights[name]):
                return name
    return next(iter(inputs))


def _generate_keys(names: Sequence[str], backend: Backend, has_dealer: bool) -> dict[str, PrivateKeys]:
    if reserved := {COORDINATOR, KEY_HOLDER}.intersection(names):
        raise StudyError(
            f"the name {quoted(sorted(reserved))} is reserved for a party that is not a site; rename that site"
        )
    keys = {name: PrivateKeys.generate(name) for name in (COORDINATOR, *names)}
    if backend.holders == "key holder":
        keys[KEY_HOLDER] = PrivateKeys.generate(KEY_HOLDER, backend)
    elif has_dealer:
        keys[KEY_HOLDER] = PrivateKeys.generate(KEY_HOLDER)
    return keys
