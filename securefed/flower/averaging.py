"""One secure mean of the nodes' replies: the server's side of a round of training or evaluation."""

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
from securefed.flower.mod import WANTED
from securefed.flower.records import log, packed
from securefed.flower.reply_layout import FAULTS, Form, hash_of_task
from securefed.flower.training_transport import Roll
from securefed.protocol.coordinator import Coordinator
from securefed.protocol.refusals import NO_INPUT, refusal_of
from securefed.protocol.trained_models import LEAST_CONSTANT

_LARGE = np.float64(LEAST_CONSTANT)


class InconsistentError(RefusalError):
    """Plain FedAvg would reject these replies."""


@dataclass(frozen=True)
class Mean:
    arrays: ArrayRecord
    metrics: MetricRecord | None
    contributors: tuple[str, ...]
    error_bound: float


class Averaging:
    """Takes what a strategy would send each site. `ask` gives the messages, `take` the replies, and `finish` the mean.

    Args:
        form: That of the last round's replies. Nodes whose replies have another say so, and are asked again.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        roll: Roll,
        task: str,
        number: int,
        contents: Mapping[str, RecordDict],
        metrics: Sequence[str],
        weight_key: str,
        form: Form | None,
    ) -> None:
        self._coordinator, self._roll, self._study, self.contents = coordinator, roll, coordinator.study, dict(contents)
        distinct = {id(content): content for content in contents.values()}.values()
        if len(hashes := set(map(hash_of_task, distinct))) > 1:
            raise StudyError(
                "the strategy sends the sites different models or configs, and so the mean could show one site's "
                "update; send all of them the same, and put a site's own settings in its node's config"
            )
        self._model = next(iter(next(iter(distinct)).array_records.values()), ArrayRecord())
        self.form = form or Form.expected(self._model if task == "train" else ArrayRecord(), metrics)
        self._params: dict[str, Any] = {"task": task, "round": number, "model": hashes.pop()}
        self._params |= {"metrics": list(metrics), "weight": weight_key}
        self._token = os.urandom(16)

    def ask(self) -> list[Message]:
        coordinator, roll, form = self._coordinator, self._roll, self.form
        wanted = ConfigRecord({"token": self._token, "form": form.outline})
        roll.records = records = {site: RecordDict({**own, WANTED: wanted}) for site, own in self.contents.items()}
        if scaling.is_needed(self._study):
            if (dealer := next(iter(roll.secrets), None)) is None:
                raise CohortError("no site could load the study, and their own logs say why")
            self._params["dealer"] = dealer
            for site, record in records.items():
                record[scaling.SECRET] = packed({site: roll.secrets[dealer].get(site, b"")})
        like = {
            "arrays": {name: self._template(name, shape) for name, shape in form.arrays.items()},
            "metrics": {name: np.zeros(shape) for name, shape in form.metrics.items()},
        }
        roll.statuses, roll.rejections, roll.replies = {}, {}, []
        coordinator.new_run()  # each round has new inputs, so its cohort may differ
        requests = coordinator.ask(
            like, params=self._params, weighted=True, sites=list(records), excuse=True, constants=True
        )
        return [roll.message(site, node, requests) for site, node in roll.present.items() if site in records]

    def wait(self) -> None:
        """Send the open round's requests, and take what comes back in time."""
        self._receive(self._roll.exchange(self._coordinator.requests))

    def take(self, replies: Iterable[Message]) -> None:
        self._receive(answer for _, answer in self._roll.answers(replies))
        self._roll.records = None

    def finish(self) -> Mean:
        forms = self._forms()
        # Only if all differ: by itself, a site with infinities has diverged.
        if forms and all(form.outline != self.form.outline for form in forms.values()):
            self.form = next(iter(forms.values()))
            self.ask()
            self.wait()
            forms = self._forms()
        try:
            while self._coordinator.advance():
                self.wait()
        except CohortError:
            if cause := next(iter(self._causes().values()), None):
                raise cause from None
            raise
        total = self._coordinator.total
        for site in (site for site in self.contents if site not in total.contributors):
            cause = self._causes().get(site)
            log.warning("%r sits out round %d: %s", site, self._params["round"], cause or "it did not answer in time")
        reported = [forms[site] for site in total.contributors if site in forms] or [self.form]
        least_weight = 0.5 * (scaling.LEAST_FACTOR if scaling.is_needed(self._study) else 1)
        return Mean(*_records(total._mean(least_weight), reported), total.contributors, total.mean_error_bound)

    def _template(self, name: str, shape: tuple[int, ...]) -> Any:
        if name in self._model and (array := self._model[name].numpy()).shape == shape:
            # A running minimum, say, starts at infinity and is finite from the first round on.
            is_kept = name in self.form.with_constants or array.dtype.kind != "f"
            return array if is_kept else np.where(np.abs(array) < _LARGE, array, 0)
        return np.broadcast_to(0.0, shape)

    def _receive(self, answers: Iterable[bytes]) -> None:
        for answer in answers:
            try:
                self._coordinator.receive(answer)
            except MessageError as error:
                log.warning("an answer was passed over: %s", error)

    def _causes(self) -> dict[str, RefusalError | MessageError]:
        """Return why each party that gave a reason did not take part."""
        refused = {
            site: refusal_of(site, code, self._coordinator.study.refusals)
            for site, code in self._coordinator.excused.items()
            if code != NO_INPUT
        }
        return dict([*sorted(self._roll.rejections.items()), *sorted(refused.items())])

    def _forms(self) -> dict[str, Form]:
        """Return the form of each site's reply, or raise where plain FedAvg would."""
        forms: dict[str, Form] = {}
        for site, status in ((site, self._roll.statuses.get(site, ConfigRecord())) for site in self.contents):
            if (fault := str(status.get("fault"))) in FAULTS:
                raise _inconsistent(site, FAULTS[fault])
            try:
                if isinstance(data := status.get("form"), bytes):
                    forms[site] = msgspec.json.decode(data, type=Form)
            except msgspec.MsgspecError:
                raise _inconsistent(site, "the form of its reply cannot be read") from None
        for site, form in forms.items():
            first, usual = next(iter(forms.items()))
            if not form.fits(usual) or form.keys != usual.keys:
                names = sorted({name for name, _ in form.arrays.items() ^ usual.arrays.items()})
                where = f"in the arrays {quoted(names)}" if names else "in its metrics or in the names of its records"
                raise _inconsistent(site, f"its reply differs from that of {first!r} {where}")
        return forms


def _inconsistent(site: str, how: str) -> InconsistentError:
    return InconsistentError(f"site {site!r} has other shapes or keys than FedAvg can average: {how}", "layout", site)


def _records(means: Any, forms: Sequence[Form]) -> tuple[ArrayRecord, MetricRecord | None]:
    def dtype(name: str) -> str:
        """As in plain FedAvg, the mean of integers is a float64."""
        return found if (found := forms[0].dtypes.get(name)) in ("float16", "float32") else "float64"

    not_finite = {name for form in forms for name in form.not_finite}
    arrays = ArrayRecord({name: Array(np.asarray(means["arrays"][name], dtype(name))) for name in forms[0].arrays})
    metrics = {
        name: (mean * np.nan if name in not_finite else mean).tolist() for name, mean in means["metrics"].items()
    }
    return arrays, MetricRecord(metrics) or None
