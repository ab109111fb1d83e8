"""Describes a study in words, so that each party's operator knows what they are asked to approve."""

from securefed.analysis.registry import BUILT_IN, check_version, load_statistic
from securefed.backends.shamir import is_slow
from securefed.deploy.ledger.contents import LedgerContents
from securefed.errors import StudyError
from securefed.privacy.accounting import epsilon_of
from securefed.privacy.guarantee import Privacy, PrivacyBudget
from securefed.protocol.released import against_deviation, conditions_of_privacy
from securefed.protocol.study import VALUES
from securefed.tables.coverage import Coverage
from securefed.tables.questions import COMBINATIONS, MATCHING, MOMENTS, MULTIPLICATION
from securefed.tables.study import BLURRED, Study

_LINKED_CONTENTS = {
    MATCHING: "keyed tags of the identifiers, to the key holder; then counts of patients, and each column's rough size",
    MULTIPLICATION: "masked columns and products, to the other sites; then the counts of each pair of flags",
    MOMENTS: "the covariance of all sites' columns and, for discovery, their third and fourth moments",
    COMBINATIONS: "a few combinations of the fourth moments, for robust errors and to check for extreme values",
}


def describe(study: Study) -> list[str]:
    """Return lines that say who takes part, what each site would send, and what would be released."""
    lines = [f"Study {study.fingerprint}", *_parties(study)]
    lines += [f"  column {name}: {column}" for name, column in study.schema.items()]
    budget = "any number of" if study.max_sums is None else f"at most {study.max_sums}"
    lines.append(f"A site answers {budget} new questions, each for one of these statistics:")
    lines += [f"  {name}: {_contents(study, name)}" for name in study.statistics]
    lines.append(
        f"They leave the site under the {study.backend.name} backend, sealed. Their totals over at least "
        f"{study.min_sites} sites are released to {study.backend.audience}."
    )
    if study.privacy:
        lines += _guarantee(study, study.privacy)
    elif study.link:
        lines += _about_linking(study)
    elif study.columns:
        lines += _safeguards(study)
    lines.append(f"Who could learn one site's input: {study.exposure}.")
    lines += against_deviation(study)
    if _is_slow(study):
        lines.append(f"With {len(study.sites)} sites, shamir is slow for long vectors; the secagg backend is not.")
    rules = {"min_contributors": study.min_contributors}
    if study.columns and not study.privacy:
        rules |= vars(study.rules)
    lines.append("Rules: " + ", ".join(f"{name} {value}" for name, value in rules.items()))
    return lines


def privacy_so_far(ledger: LedgerContents, budget: PrivacyBudget) -> list[str]:
    """Return lines that say what a party has spent of its privacy budget, and whether it has also sent exact sums."""
    lines = [f"Privacy budget, over all this ledger's studies: {budget}."]
    if ledger.exact_sums:
        lines.append(f"This ledger also has {ledger.exact_sums:,} exact sums, which no guarantee covers.")
    return lines


def _parties(study: Study) -> list[str]:
    roles = ["coordinator", *["site"] * len(study.sites), "key holder"]
    lines = []
    for role, party in zip(roles, study.parties, strict=False):
        line = f"  {role} {party.name}, fingerprint {party.fingerprint}"
        if party.name in study.columns:
            line += f", holding {', '.join(study.columns[party.name])}"
        lines.append(line)
    return lines


def _guarantee(study: Study, privacy: Privacy) -> list[str]:
    """State the guarantee of a private study, its conditions, and what one sum costs."""
    epsilon = epsilon_of(privacy.share, privacy.delta)
    one_share = f"ε = {epsilon:.3g}; the budget covers {privacy.shares} of those"
    if study.columns:
        price = f"An analysis says what it spends, or else takes {one_share}."
    else:
        price = f"A sum takes {one_share}."
    return [
        f"Every total has noise. All that a site answers, in this study and in earlier private ones, is together "
        f"differentially private with ε = {privacy.epsilon:g} and δ = {privacy.delta:g}. That takes the place of "
        f"the rules on rows. This study's noise holds against the coordinator and {privacy.colluders} of the "
        f"{len(study.sites)} sites together, and an earlier study's against the colluders that it allowed for.",
        *conditions_of_privacy(study),
        price,
    ]


def _is_slow(study: Study) -> bool:
    """Guess whether the backend will be slow. A study does not state its vectors' lengths, so assume typical ones."""
    length_of_cumulants, length_of_a_model = 10**4, 10**7
    return is_slow(study.backend, len(study.sites), length_of_cumulants if study.columns else length_of_a_model)


def _contents(study: Study, name: str) -> str:
    """Say what a site's answer to one statistic holds."""
    arrays = f"arrays of values up to {study.statistics[name].bound:g} in size"
    if study.models:
        return f"models and their metrics, times a count of examples; at 8 bytes a parameter, as {arrays}"
    if study.link:
        return _LINKED_CONTENTS[name]
    if not study.columns or name == VALUES:
        return arrays
    try:
        kind = check_version(study, load_statistic(name))
    except StudyError:
        return f"{arrays}; it is not installed here in the study's version, so no more is known of it"
    contents = kind.describe(Coverage.of(study))
    if study.is_blurred and name not in BUILT_IN and not kind.uses_weights():
        return (
            f"{contents}. WARNING: it does not use the secret weights, so its totals are exact and not blurred, and "
            "two of them can give one person's values"
        )
    return contents


def _about_linking(study: Study) -> list[str]:
    *trust, protection = study.limits_of_totals()
    return [
        f"The tables are linked: their rows are matched on {study.link!r}, and their columns are multiplied.",
        *trust,
        protection if study.is_blurred else "WARNING: " + protection,
    ]


def _safeguards(study: Study) -> list[str]:
    """Say what protects the patients in a study of tables that is not private."""
    small_site_does = {
        "take part": "takes part like any other",
        "sit out": "adds nothing, and its patients are counted as left out",
        "refuse": "refuses the question",
    }
    lines = [
        "A question may name some of the columns, and reads all the rows that are complete in those. It may have each "
        "site set its outliers aside.",
        "It may also select rows by a filter, and derive columns by terms: logarithms, powers, splines, bands, merged "
        "levels and products. The number of rows that a filter selects is exact. A filter or a band is refused if it "
        "would single out a few people, by itself or with earlier ones.",
        f"A site with fewer than {study.rules.min_rows} patients in them {small_site_does[study.rules.small_sites]}.",
    ]
    if study.is_blurred:
        lines += [
            BLURRED,
            "A few numbers are exact: the counts of rows, patients and sites. So are each arm's size and events, one "
            "correction for each effect, and the log-rank test, but these are blurred too if they were sent before for "
            "nearly the same patients.",
        ]
    else:
        lines.append(
            "WARNING: totals are exact, and not blurred. Two questions whose rows differ by one person give that "
            "person's whole row, as after a new patient, a correction or a missing value. A covariance can give each "
            "site's size and number of events, and the coordinator sees small counts exactly."
        )
    if study.earlier and not study.earlier.is_unchanged:
        lines.append("This study was stored by an earlier release, and now has the rules above. Approve it once more.")
    return lines
