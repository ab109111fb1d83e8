"""A coordinator that cheats at random learns one total at most, and more once any safeguard is taken away."""

import random
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed import deploy
from securefed.audit.protocol_attacks.deduction import leak, learned
from securefed.audit.protocol_attacks.federation import Federation
from securefed.audit.protocol_attacks.scripted_sum import ScriptedSum
from securefed.backends import Job
from securefed.backends.agreement import Committee
from securefed.backends.altering import altered
from securefed.protocol import confirmations, holder, messages
from securefed.protocol.holder import Holder, RunProgress
from securefed.protocol.site import Site
from tests.audit.deviation_leaks import UnpaddedCKKS, UnpaddedPaillier
from tests.support import quick, slow

SEEDS = range(150)
SECURE = ["shamir", "masking", "secagg", "ckks"]


@cache
def keys_of(name, sites):
    return Federation(quick(name), [f"site {number}" for number in range(sites)]).keys


class Cheat:
    """One random coordinator, with as many colluders as the study withstands or with none."""

    def __init__(self, backend, seed, with_dropouts):
        self.random = generator = random.Random(seed)
        sites = tuple(f"site {number}" for number in range(generator.choice([4, 5, 5, 6, 7])))
        settings = {"min_sites": generator.choice([3, len(sites) - 1, len(sites) - 1, len(sites)])}
        stage = Federation(backend, sites, keys_of(backend.name, len(sites)), **settings)
        self.colluders = tuple(generator.sample(sites, stage.study.colluders if generator.random() < 0.75 else 0))
        self.coalition = ("coordinator", *self.colluders)
        self.honest_holders = [name for name in stage.study.holders if name not in self.colluders]
        self.invited = self.some(sites, stage.study.min_sites) if generator.random() < 0.15 else sites
        self.flaky = generator.sample(sites, 2) if with_dropouts else ()

        first = ScriptedSum(stage, self.colluders, invited=() if self.invited == sites else self.invited)
        again = generator.choice([stage, stage.with_settings(**settings, max_sums=99)])
        second = ScriptedSum(again, self.colluders, generator.choice([first.question, None]), first.question.invited)
        self.plays = [first, second]
        for play in self.plays:
            play.ask(asked := tuple(self.still_there(self.invited)))
            generator.choice([self.split_the_holders, self.tamper])(play, asked)

    def some(self, names, least):
        chosen = self.random.sample(names, self.random.randint(least, len(names)))
        return tuple(name for name in names if name in chosen)

    def still_there(self, parties):
        return [party for party in parties if party not in self.flaky or self.random.random() < 0.7]

    def split_the_holders(self, play, asked):
        """Give two groups of holders different lists, in any order, and then try each list on everyone."""
        lists = self.random.sample([asked, *(asked[:at] + asked[at + 1 :] for at in range(len(asked)))], 2)
        honest = self.random.sample(self.honest_holders, len(self.honest_holders))
        groups = honest[: len(honest) // 2], honest[len(honest) // 2 :]
        everyone_confirms = self.random.random() < 0.5
        steps = [(step, number) for step in ("confirm", "collect") for number in (0, 1)]
        if self.random.random() < 0.2:
            self.random.shuffle(steps)
        for step, number in steps:
            if step == "collect":
                play.collect(self.still_there(groups[number]), lists[number])
            elif lists[number] != self.invited:
                confirming = honest if everyone_confirms else groups[number]
                play.confirm([*self.still_there(confirming), *self.colluders], lists[number])
        for contributors in lists:
            play.collect(honest, contributors)

    def tamper(self, play, asked):
        """Shorten the list, or change, drop, reorder or replay what goes with it."""
        for _ in range(2):
            contributors = self.random.choice([asked, asked, asked, self.some(asked, 1)])
            trick = self.random.choice(
                [
                    {},
                    {},
                    {"summands_of": self.random.choices(asked, k=self.random.choice([1, len(asked)]))},
                    {"summands_of": asked[-1:], "shares_of": asked[-1:]},
                    {"shares_of": self.random.sample(asked, self.random.randint(1, len(asked)))},
                    {"other_shares": self.plays[0].sealed_shares_of(self.random.choice(asked))},
                ]
            )
            if contributors != self.invited:
                play.confirm([*self.still_there(self.honest_holders), *self.colluders], contributors)
            play.collect(self.still_there(self.honest_holders), contributors, **trick)


def cheat(backend, seed, with_dropouts):
    played = Cheat(backend, seed, with_dropouts)
    return played.plays, played.coalition


def leaks(backend, with_dropouts=False):
    return (found for seed in SEEDS if (found := leak(*cheat(backend, seed, with_dropouts))))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("with_dropouts", [False, True])
@pytest.mark.parametrize("name", [*SECURE, *slow(["paillier"])])
def test_it_never_isolates_an_input(name, with_dropouts):
    totals = 0
    for seed in SEEDS:
        plays, coalition = cheat(quick(name), seed, with_dropouts)
        assert leak(plays, coalition) is None, seed
        totals += len(learned(plays, coalition))
    assert totals >= 5, "so few sums finished that the test shows little"


def ignore(*arguments):
    pass


def unbound_seeds(site, job, question, job_number):
    return replace(job, seed_with=lambda other: site._mailbox.pair_key(other).digest(b"mask" + question))


def any_list_of_the_roster(party, question, contributors, run):
    holder.check_cohort(party.study, contributors, None)


def quorum_of_a_majority(committee, colluders):
    return committee.size // 2 + 1


WITHOUT = {
    "confirmations": [(confirmations, "check_confirmed", ignore)],
    "the list in a confirmation": [(confirmations, "_statement", lambda study, sender, run, _: sender.encode() + run)],
    "one list for each run": [(Holder, "_check_list", any_list_of_the_roster)],
    "a quorum that allows for the colluders": [
        (Committee, "quorum_against", quorum_of_a_majority),
        (Committee, "colluders_withstood_by", lambda committee, quorum: committee.threshold - 1),
    ],
    "min_sites at the holders": [(holder, "check_cohort", ignore)],
    "shares that are bound to their question": [(messages, "check_shares", ignore)],
    "seeds that are bound to their study": [(Site, "_seeded", unbound_seeds)],
    "one answer to each question": [(RunProgress, "has_replied", ignore), (RunProgress, "was_asked", ignore)],
}


@pytest.mark.parametrize(
    ("safeguard", "name"),
    [
        *(("confirmations", name) for name in ("shamir", "secagg")),
        *(("the list in a confirmation", name) for name in ("shamir", "secagg")),
        *(("one list for each run", name) for name in ("shamir", "secagg")),
        *(("a quorum that allows for the colluders", name) for name in ("shamir", "secagg")),
        *(("min_sites at the holders", name) for name in SECURE),
        ("shares that are bound to their question", "shamir"),
        ("seeds that are bound to their study", "secagg"),
        ("one answer to each question", "secagg"),
    ],
)
def test_it_does_without_a_safeguard(monkeypatch, safeguard, name):
    for patch in WITHOUT[safeguard]:
        monkeypatch.setattr(*patch)
    assert next(leaks(quick(name)), None)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", [UnpaddedCKKS, UnpaddedPaillier])
def test_it_does_without_the_pads(kind):
    assert next(leaks(kind()), None)


@pytest.mark.slow
def test_it_does_without_a_share_from_each_contributor(monkeypatch):
    """The built-in backends reject an empty share by themselves. One that does not is protected all the same."""
    sound = quick("ckks")

    def reply(_, job, name, summed, shares, secret):
        return sound.reply(job, name, summed, {site: seed for site, seed in shares.items() if seed}, secret)

    assert next(leaks(altered(sound, reply=reply)), None) is None
    monkeypatch.setattr(Holder, "_check_contributed", ignore)
    assert next(leaks(altered(sound, reply=reply)), None)


@given(st.integers(3, 55), st.data(), st.sampled_from(["shamir", "secagg", "masking"]))
def test_no_two_groups_of_honest_holders_can_open_different_lists(sites, data, name):
    min_sites = data.draw(st.integers(2, sites - 1))
    options = {"threshold": data.draw(st.none() | st.integers(2, sites))} if name == "shamir" else {}
    backend = sf.load_backend(name, **options).suited_to(sites, min_sites)
    agreement = backend.agreement(Job(tuple(map(str, range(sites))), 0, 8), min_sites)
    honest, threshold = sites - agreement.colluders, backend.colluders_withstood(sites) + 1
    for other_group in (agreement.quorum, threshold):
        assert (agreement.quorum - agreement.colluders) + (other_group - agreement.colluders) > honest
    assert 0 <= agreement.colluders <= min_sites - 2
    assert agreement.quorum <= (sites if options.get("threshold") or name == "masking" else max(min_sites, threshold))


@pytest.mark.parametrize("has_ledger", [False, True])
def test_a_decryption_that_fails_is_the_key_holders_one_reply(tmp_path, has_ledger):
    """Whether it fails depends on the total, so further tries would search for that of a second list."""
    stage = Federation(quick("paillier"), list("abcd"), min_sites=3)
    if has_ledger:
        ledger, keys = deploy.Ledger(tmp_path / "ledger"), stage.keys["key holder"]
        ledger.approve(stage.study, keys)
        stage.rehearsal.transport.parties["key holder"] = deploy.Participant(stage.study, keys, ledger)
    play = ScriptedSum(stage)
    play.ask("abcd")
    play.collect(["key holder"], tuple("abc"), summands_of="a")
    for contributors in "abcd", "abc":
        play.collect(["key holder"], tuple(contributors))
    assert [opening.replies for opening in play.openings] == [{}] * 3
