"""The server's side of one round of training or evaluation: a secure weighted mean of the nodes' replies."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from securefed.errors import CohortError, MessageError, RefusalError, StudyError, quoted
from securefed.flower import scaling
from securefed.flower.mod import EXPECTED_LAYOUT
from securefed.flower.records import log, packed
from securefed.flower.reply_layout import FAULTS, ReplyLayout, hash_of_task
from securefed.flower.training_transport import TrainingTransport
from securefed.protocol.coordinator import Coordinator
from securefed.protocol.refusals import NO_INPUT, refusal_of
from securefed.protocol.trained_models import LEAST_CONSTANT

_LARGE = np.float64(LEAST_CONSTANT)


class InconsistentRepliesError(RefusalError):
    """The sites' replies have keys or shapes that plain FedAvg would reject too. Trying again would not help."""


@dataclass(frozen=True)
class Mean:
    """The weighted mean of one round's replies, and the sites that are in it."""

    arrays: ArrayRecord
    metrics: MetricRecord | None
    contributors: tuple[str, ...]
    error_bound: float


class Averaging:
    """One round's secure mean. Call `ask` for the messages, `take` with their replies, and then `finish`.

    A secure sum must state its layout before the sites have trained. So the layout is guessed, and if the sites report
    another one, they are asked again.

    Args:
        task: "train" or "evaluate".
        contents: By site, the model and config that the strategy wants to send.
        layout: That of the last round's replies, which is the best guess. None in the first round.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        transport: TrainingTransport,
        task: str,
        round_number: int,
        contents: Mapping[str, RecordDict],
        metrics: Sequence[str],
        weight_key: str,
        layout: ReplyLayout | None,
    ) -> None:
        self._coordinator = coordinator
        self._transport = transport
        self._study = coordinator.study
        self.contents = dict(contents)

        # Strategies usually send every site the same object, which is then hashed only once.
        distinct = list({id(content): content for content in contents.values()}.values())
        hashes = set(map(hash_of_task, distinct))
        if len(hashes) > 1:
            raise StudyError(
                "the strategy sends the sites different models or configs, and so the mean could show one site's "
                "update; send all of them the same, and put a site's own settings in its node's config"
            )
        self._model = next(iter(distinct[0].array_records.values()), ArrayRecord())
        self.layout = layout or ReplyLayout.expected(self._model if task == "train" else ArrayRecord(), metrics)
        self._params: dict[str, Any] = {
            "task": task,
            "round": round_number,
            "model": hashes.pop(),
            "metrics": list(metrics),
            "weight": weight_key,
        }
        if action := transport.message_type.partition(".")[2]:
            self._params["action"] = action
        self._token = os.urandom(16)  # by which a node finds its saved reply if it is asked again

    def ask(self) -> list[Message]:
        """Start the secure sum. Return the message for each site that is to train."""
        coordinator, transport, layout = self._coordinator, self._transport, self.layout
        expected = ConfigRecord({"token": self._token, "form": layout.outline})
        records = {site: RecordDict({**content, EXPECTED_LAYOUT: expected}) for site, content in self.contents.items()}
        transport.records = records
        if scaling.is_needed(self._study):
            self._attach_secret(records)
        like = {
            "arrays": {name: self._template(name, shape) for name, shape in layout.arrays.items()},
            "metrics": {name: np.zeros(shape) for name, shape in layout.metrics.items()},
        }
        transport.statuses = {}
        transport.rejections = {}
        transport.replies = []
        coordinator.new_run()  # each round has new inputs, so other sites may take part than in the last
        requests = coordinator.ask(
            like, params=self._params, weighted=True, sites=list(records), excuse=True, constants=True
        )
        return [transport.message(site, node, requests) for site, node in transport.present.items() if site in records]

    def _attach_secret(self, records: Mapping[str, RecordDict]) -> None:
        """Pass on to each site the sealed secret with which it scales its example count."""
        secrets = self._transport.secrets
        if not secrets:
            raise CohortError("no site could load this study; see each node's own log for the reason")
        dealer = next(iter(secrets))
        self._params["dealer"] = dealer
        for site, record in records.items():
            record[scaling.SECRET] = packed({site: secrets[dealer].get(site, b"")})

    def wait(self) -> None:
        """Send the coordinator's open requests, and give it the answers that come back in time."""
        self._receive(self._transport.exchange(self._coordinator.requests))

    def take(self, replies: Iterable[Message]) -> None:
        """Give the coordinator the replies to the messages of `ask`, if Flower's own loop has collected them."""
        self._receive(answer for _, answer in self._transport.answers(replies))
        self._transport.records = None

    def finish(self) -> Mean:
        """Run the remaining rounds of the secure sum, and return the mean."""
        layouts = self._layouts()
        # If every site reports another layout, the guess was wrong. If only some do, their training has diverged.
        if layouts and all(layout.outline != self.layout.outline for layout in layouts.values()):
            self.layout = next(iter(layouts.values()))
            self.ask()
            self.wait()
            layouts = self._layouts()
        try:
            while self._coordinator.advance():
                self.wait()
        except CohortError:
            if causes := self._causes():  # a site's own reason says more than "too few sites"
                raise next(iter(causes.values())) from None
            raise

        total = self._coordinator.total
        causes = self._causes()
        for site in self.contents:
            if site not in total.contributors:
                cause = causes.get(site, "it did not answer in time")
                log.warning("%r is left out of round %d: %s", site, self._params["round"], cause)
        reported = [layouts[site] for site in total.contributors if site in layouts] or [self.layout]
        least_weight = 0.5 * (scaling.LEAST_FACTOR if scaling.is_needed(self._study) else 1)
        arrays, metrics = _as_records(total._mean(least_weight), reported)
        return Mean(arrays, metrics, total.contributors, total.mean_error_bound)

    def _template(self, name: str, shape: tuple[int, ...]) -> Any:
        """Return an array like the sites' replies. Its values decide the grid and the constants of the sum."""
        array = self._model[name].numpy() if name in self._model else None
        if array is None or array.shape != shape:
            return np.broadcast_to(0.0, shape)
        if name in self.layout.with_constants or array.dtype.kind != "f":
            return array
        # The model may hold infinities that the replies do not, as a running minimum does before the first round.
        return np.where(np.abs(array) < _LARGE, array, 0)

    def _receive(self, answers: Iterable[bytes]) -> None:
        for answer in answers:
            try:
                self._coordinator.receive(answer)
            except MessageError as error:
                log.warning("a node's answer was invalid, and is ignored: %s", error)

    def _causes(self) -> dict[str, RefusalError | MessageError]:
        """Return, for each party that refused or rejected the request, the error that says why."""
        refused = {
            site: refusal_of(site, code, self._coordinator.study.refusals)
            for site, code in self._coordinator.excused.items()
            if code != NO_INPUT
        }
        return dict([*sorted(self._transport.rejections.items()), *sorted(refused.items())])

    def _layouts(self) -> dict[str, ReplyLayout]:
        """Return the layout that each site reported. Raise if plain FedAvg would reject such replies."""
        layouts: dict[str, ReplyLayout] = {}
        for site in self.contents:
            status = self._transport.statuses.get(site, ConfigRecord())
            fault = str(status.get("fault"))
            if fault in FAULTS:
                raise _inconsistent(site, FAULTS[fault])
            encoded = status.get("form")
            if isinstance(encoded, bytes):
                try:
                    layouts[site] = msgspec.json.decode(encoded, type=ReplyLayout)
                except msgspec.MsgspecError:
                    raise _inconsistent(site, "its description of its reply cannot be read") from None
        _check_alike(layouts)
        return layouts


def _check_alike(layouts: Mapping[str, ReplyLayout]) -> None:
    if not layouts:
        return
    first_site, first = next(iter(layouts.items()))
    for site, layout in layouts.items():
        if not layout.fits(first) or layout.keys != first.keys:
            names = sorted({name for name, _ in layout.arrays.items() ^ first.arrays.items()})
            where = f"in the arrays {quoted(names)}" if names else "in its metrics or in the names of its records"
            raise _inconsistent(site, f"its reply differs from that of {first_site!r} {where}")


def _inconsistent(site: str, reason: str) -> InconsistentRepliesError:
    return InconsistentRepliesError(
        f"site {site!r} has other shapes or keys than FedAvg can average: {reason}; correct that site's ClientApp",
        "layout",
        site,
    )


def _as_records(means: Any, layouts: Sequence[ReplyLayout]) -> tuple[ArrayRecord, MetricRecord | None]:
    """Give the means the dtypes and the order that plain FedAvg would give them."""
    arrays = ArrayRecord()
    for name in layouts[0].arrays:
        dtype = layouts[0].dtypes.get(name)
        if dtype not in ("float16", "float32"):
            dtype = "float64"  # also for the mean of integers
        arrays[name] = Array(np.asarray(means["arrays"][name], dtype))
    not_finite = {name for layout in layouts for name in layout.not_finite}
    metrics = {
        name: (mean * np.nan if name in not_finite else mean).tolist() for name, mean in means["metrics"].items()
    }
    return arrays, MetricRecord(metrics) or None
