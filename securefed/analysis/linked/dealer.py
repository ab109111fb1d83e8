"""The key holder's side of an analysis of linked tables: it matches the tags, draws the weights, and deals."""

import msgspec
import numpy as np

from securefed.analysis.linked import matching, weights
from securefed.analysis.linked.plan import MOST_COEFFICIENTS, Layout, MomentPlan
from securefed.analysis.linked.questions import Combining, Multiplying, parameters
from securefed.multiplication import combinations
from securefed.multiplication.inner_products import Dealer, Progress
from securefed.multiplication.ring import Residues
from securefed.protocol.preparation import Round
from securefed.protocol.question import packed
from securefed.tables.questions import MATCHING, MULTIPLICATION
from securefed.tables.rows import not_allowed
from securefed.tables.study import Study


class _Workspace(msgspec.Struct):
    patients: bytes
    """Eight bytes of each analysed patient's tag, in the order of the rows."""
    plan: MomentPlan | None = None
    progress: Progress = msgspec.field(default_factory=Progress)


class LinkDealer:
    """Plays the key holder's rounds of preparation. `private_key` is the secret from which the weights are derived."""

    def __init__(self, study: Study, private_key: bytes) -> None:
        self._study, self._private_key = study, private_key

    def prepare(self, this_round: Round) -> None:
        if this_round.question.statistic == MATCHING:
            self._match(this_round)
            return
        workspace = matching.decode(this_round.workspace, _Workspace)
        seeds = [this_round.seed_with(site) for site in self._study.site_names]
        if this_round.question.statistic == MULTIPLICATION:
            self._multiply(this_round, workspace, seeds)
        elif this_round.number == 0:
            self._combine(this_round, workspace, seeds)

    def _match(self, this_round: Round) -> None:
        if this_round.number != 2:  # the sites first agree on a key, and then send their tags
            return
        sites = self._study.site_names
        lists = [matching.decode(this_round.received.get(site, b""), matching.TagList) for site in sites]
        answers, tags = matching.match(lists, self._study.rules.min_rows)
        for site, answer in zip(sites, answers, strict=True):
            this_round.send([site], packed(answer))
        this_round.workspace = packed(_Workspace(tags.view("<u8")[::2].tobytes()))

    def _multiply(self, this_round: Round, workspace: _Workspace, seeds: list[bytes]) -> None:
        plan = parameters(this_round.question, Multiplying).plan
        if this_round.number == 0:
            workspace = _Workspace(workspace.patients, plan)
        patients, columns = np.frombuffer(workspace.patients, "<u8"), [term.column for term in plan.terms]

        def weights_of(rows: slice) -> Residues:
            return plan.ring.of(weights.draw(self._private_key, plan.noise, columns, patients[rows]))

        dealer = Dealer(
            Layout.of(plan, self._study).multiplication(len(patients)), seeds, workspace.progress, weights_of
        )
        for site, message in dealer.run_round(this_round.number).items():
            this_round.send([self._study.site_names[site]], message)
        this_round.workspace = packed(workspace)

    def _combine(self, this_round: Round, workspace: _Workspace, seeds: list[bytes]) -> None:
        plan, count = workspace.plan, parameters(this_round.question, Combining).count
        if plan is None or count * len(plan.cells) > MOST_COEFFICIENTS:
            raise not_allowed("they ask for too many combinations, or before the multiplication")
        seed = this_round.received.get(self._study.coordinator.name, b"")
        this_round.send(self._study.site_names[-1:], combinations.deal(plan.ring, count, len(plan.cells), seed, seeds))
