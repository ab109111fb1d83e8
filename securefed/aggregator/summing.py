"""Secure sums in one call, with every party in this process."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn, Self

from securefed.aggregator.in_process import InProcessConnection
from securefed.aggregator.per_site import by_site, is_keyed
from securefed.arithmetic.encoding import DEFAULT_BOUND, DEFAULT_RESOLUTION, Encoding
from securefed.arithmetic.nested import Layout, layout_of, leaves, size_of
from securefed.backends import Backend, load_backend
from securefed.backends.shamir import Shamir, is_slow
from securefed.errors import CopyError, InputError, quoted, unknown, warn
from securefed.forking import OneThreadAtATime
from securefed.option_text import option
from securefed.privacy.guarantee import Privacy
from securefed.protocol.cohort import check_cohort
from securefed.protocol.study import VALUES, BaseStudy, ordered
from securefed.protocol.total import Total
from securefed.protocol.trained_models import model_encoding
from securefed.protocol.transports.in_memory import RecordedMessage

PerSite = Mapping[Any, Any] | Iterable[Any]

_PART_BYTES = 2**23  # rounds are cheap in one process, and small parts need little memory
_LONG_VECTOR = 2**15  # values; a shorter sum is mostly Python's own work, which neither threads nor packing speed up


class SecureAggregator:
    """Runs many secure sums among the same sites, all in this process. The keys are made only once.

    Threads may share an aggregator. A forked process may use its copy too, unless it has a privacy budget.

    Args:
        sites: The sites' names.
        backend: "shamir", "secagg", "masking", "paillier", "ckks", "plaintext", the name of an installed backend, or
            a `Backend`.
        bound: The largest magnitude of a value times its weight. Anything larger is refused, and not clipped.
        resolution: Values are rounded to multiples of a step: the largest power of two that is at most this.
        min_contributors: The fewest sites whose total may be released.
        min_sites: The fewest sites that must give an input. The default is all.
        record: Keep every message in `transcript`.
        privacy: Add noise for differential privacy. The budget covers all the aggregator's sums together, and its
            `shares` says how many sums that may be. The step then follows from the sensitivity, and a value past
            `bound` is clipped.
        backend_options: Such as `threshold=` for Shamir and `key_bits=` for Paillier.
    """

    def __init__(
        self,
        sites: Iterable[Any],
        backend: str | Backend = "shamir",
        *,
        bound: float = DEFAULT_BOUND,
        resolution: float = DEFAULT_RESOLUTION,
        min_contributors: int = 3,
        min_sites: int | None = None,
        record: bool = False,
        privacy: Privacy | None = None,
        **backend_options: Any,
    ) -> None:
        self._set_up(
            sites,
            load_backend(backend, **backend_options),
            statistics={VALUES: Encoding(bound, resolution)},
            min_contributors=min_contributors,
            min_sites=min_sites,
            record=record,
            privacy=privacy,
        )

    @classmethod
    def for_models(
        cls,
        sites: Iterable[Any],
        backend: str | Backend = "secagg",
        *,
        bound: float | None = None,
        resolution: float | None = None,
        min_contributors: int = 3,
        min_sites: int | None = None,
        record: bool = False,
        privacy: Privacy | None = None,
        **backend_options: Any,
    ) -> Self:
        """Return an aggregator for rounds of training. It sends 8 bytes per parameter, and survives dropouts.

        Each sum may have other contributors than the last, so never sum the same inputs twice. The first input whose
        weight is not 0 is the template, from which constants such as -inf are taken. `privacy` is not supported yet.
        """
        sites = ordered("sites", sites)
        aggregator = cls.__new__(cls)
        aggregator._set_up(
            sites,
            load_backend(backend, **backend_options),
            statistics={VALUES: model_encoding(len(sites), bound, resolution)},
            models=True,
            min_contributors=min_contributors,
            min_sites=min_sites,
            record=record,
            privacy=privacy,
        )
        return aggregator

    def _set_up(self, sites: Iterable[Any], backend: Backend, **settings: Any) -> None:
        names = [str(site) for site in ordered("sites", sites)]
        self._lock = OneThreadAtATime("the aggregator")
        self._connection = InProcessConnection(names, backend, part_bytes=_PART_BYTES, **settings)
        self._connection.agree_keys()

    def __reduce__(self) -> NoReturn:
        raise CopyError(
            "a SecureAggregator cannot be pickled or copied, since it holds every party's private keys and budget; "
            "send the inputs to the process that has it, or make an aggregator in each process"
        )

    @property
    def study(self) -> BaseStudy:
        """The study that the aggregator made from its arguments."""
        return self._connection.study

    @property
    def transcript(self) -> list[RecordedMessage]:
        """Every message so far, if `record` was set."""
        return self._connection.transport.transcript

    def sum(self, inputs: PerSite, weights: PerSite | None = None, *, dropouts: Collection[str] = ()) -> Total:
        """Return the sum of weight × input over the sites.

        Args:
            inputs: By site name, or in the sites' order: an array or scalar, or a list or dict of them.
            weights: By site name, or in the sites' order. Only their total is released.
            dropouts: To simulate failures: the parties that stop answering once the inputs are uploaded.
        """
        named = by_site(inputs, "inputs", self.study.site_names)
        silent = set(map(str, dropouts)) if isinstance(dropouts, list | tuple | set) else {str(dropouts)}
        _check_names(named, self.study.site_names)
        _check_names(silent, [party.name for party in self.study.parties if party != self.study.coordinator])
        named_weights = None if weights is None else self._weights_by_site(weights, list(named))
        check_cohort(self.study, list(named), None)
        length, sites = size_of(_common_layout(named)), len(self.study.sites)
        if is_slow(self.study.backend, sites, length):
            warn(f"shamir is slow for {sites} sites × {length:,} values; " + option("backend", "secagg") + " is faster")
        with self._lock.held():
            if self.study.models:
                self._connection.coordinator.new_run()
            self._connection.transport.dropouts = silent
            self._connection.transport.side_by_side = self.study.backend.is_thread_safe and length >= _LONG_VECTOR
            return self._connection.add(named, named_weights)

    def _weights_by_site(self, weights: PerSite, sites_with_input: list[str]) -> dict[str, Any]:
        named = by_site(weights, "weights", sites_with_input)
        if unmatched := named.keys() ^ set(sites_with_input):
            raise InputError(
                f"site {quoted(sorted(unmatched))} has an input or a weight, but not both; give each site both"
            )
        in_order = list(self.study.in_order(sites_with_input))
        if not is_keyed(weights, in_order) and sites_with_input != in_order:
            raise InputError(
                "the inputs are in another order than the sites, so a list of weights is ambiguous; give the weights "
                "as a dict by site"
            )
        return named

    def new_run(self) -> None:
        """Let the next sums have other contributors than the sums so far.

        Do this only once the inputs have changed. Two totals of the same inputs, one of which lacks a site, can be
        subtracted to show that site's input.
        """
        with self._lock.held():
            self._connection.coordinator.new_run()
            for site in self._connection.sites.values():
                site._state.had_examples.clear()


def secure_sum(
    inputs: PerSite, backend: str | Backend = "shamir", weights: PerSite | None = None, **options: Any
) -> Total:
    """Add up one input per site, so that only the total is revealed. The options are those of `SecureAggregator`.

    No site can drop out during this call. So unless `packing` is given, Shamir packs a long vector as tightly as its
    threshold allows. That is faster, and changes neither the total nor how many sites could learn an input.
    """
    named = by_site(inputs, "inputs")
    may_choose_packing = backend == "shamir" and "packing" not in options
    if may_choose_packing and named and size_of(_common_layout(named)) >= _LONG_VECTOR:
        options["packing"] = Shamir(options.get("threshold")).tightest_packing(len(named))
    return SecureAggregator(named, backend, **options).sum(named, weights)


def _check_names(names: Iterable[str], known: Iterable[str]) -> None:
    if unknown_names := sorted(set(names).difference(known)):
        raise InputError(unknown("site", unknown_names[0], known))


def _common_layout(inputs: Mapping[str, Any]) -> Layout:
    """Return the layout that all inputs share. If two differ, the error names both sites, since either may be wrong."""
    first = site = next(iter(inputs))
    try:
        layout = layout_of(inputs[first])
        for site in inputs:
            for _ in leaves(inputs[site], layout):
                pass  # going through the leaves raises if the input has another layout
    except InputError as error:
        compared = f" differs from site {first!r}" if error.code == "layout" else ""
        raise InputError(f"site {site!r}{compared}: {error}", error.code) from None
    return layout
