"""Makes a study of tables, and says in words what a study allows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from securefed.analysis.private_session import refuse_rules
from securefed.analysis.registry import BUILT_IN, OPENING, check_version, load_statistic
from securefed.analysis.statistic import Statistic
from securefed.backends.shamir import is_slow
from securefed.deploy.ledger.contents import LedgerContents
from securefed.errors import StudyError, quoted, unknown
from securefed.methods.describe import baseline
from securefed.methods.describe.private_statistic import PrivateTallies
from securefed.methods.ece import estimate
from securefed.methods.ishc import discover
from securefed.methods.linear import statistic as linear
from securefed.methods.noisy.statistic import PrivateMoments
from securefed.names import key, listed, tidy
from securefed.privacy.accounting import epsilon_of
from securefed.privacy.guarantee import Privacy, PrivacyBudget
from securefed.protocol.keys import PublicKeys
from securefed.protocol.released import against_deviation, conditions_of_privacy
from securefed.protocol.study import DEFAULT_MAX_SUMS, VALUES, ordered
from securefed.tables.coverage import Coverage
from securefed.tables.rule_settings import Rules
from securefed.tables.schema import Schema
from securefed.tables.study import BLURRED, Study

DEFAULT_METHODS = ("tensor", "score")
STATISTICS_OF = discover.STATISTICS_OF | estimate.STATISTICS_OF | {"describe": baseline.STATISTICS}
_PRIVATE_STATISTICS_OF: dict[str, tuple[type[Statistic], ...]] = {
    **dict.fromkeys(("tensor", "score", "pc"), (PrivateMoments,)),
    "describe": (PrivateTallies,),
}


def causal_study(
    sites: Iterable[PublicKeys],
    coordinator: PublicKeys,
    key_holder: PublicKeys | None = None,
    *,
    columns: Sequence[str] | Mapping[str, Sequence[str]],
    methods: Sequence[str] = DEFAULT_METHODS,
    max_sums: int | None = DEFAULT_MAX_SUMS,
    statistics: Sequence[str] = (),
    categorical: Mapping[str, Sequence[Any]] | None = None,
    **settings: Any,
) -> Study:
    """Return a study of tables that allows the statistics of these methods.

    Args:
        columns: The same for all sites, or by site.
        max_sums: The query budget. An analysis costs two to ten sums, and entropy one for each column.
            Repeats are free.
        statistics: The names of installed statistics to allow as well.
        categorical: Each category's levels, the reference first. This is short for declaring them in `schema=`.
        settings: Passed on to `Study`. With `privacy=`, the methods' private statistics alone are allowed.
    """
    sites, is_private = ordered("sites", sites), settings.get("privacy") is not None
    allowed, offered = (
        list[type[Statistic]]([] if is_private else map(load_statistic, OPENING)),
        _PRIVATE_STATISTICS_OF if is_private else STATISTICS_OF,
    )
    if is_private:
        refuse_rules(settings.get("rules", Rules()))
    for method in listed(methods):
        if method not in STATISTICS_OF:
            raise StudyError(unknown("method", method, STATISTICS_OF))
        if method not in offered:
            raise StudyError(
                f"the method {method!r} cannot be private yet; choose among {quoted(offered)}", "not-allowed"
            )
        # A report of effects needs its baseline table.
        allowed += [*offered[method], *offered["describe"] * (method in ("score", "pc"))]
    allowed += map(load_statistic, listed(statistics))
    if categorical:
        settings["schema"] = Schema(settings.get("schema")).with_public_levels(categorical)
    held = columns if isinstance(columns, Mapping) else {site.name: columns for site in sites}
    spelling: dict[str, str] = {}
    study = Study(
        sites,
        coordinator,
        key_holder,
        statistics={kind.name: kind.encoding for kind in allowed},
        versions={kind.name: kind.version for kind in allowed},
        columns={
            site: [spelling.setdefault(key(name), tidy(name)) for name in ordered("columns", names)]
            for site, names in held.items()
        },
        max_sums=max_sums,
        **settings,
    )
    coverage = Coverage.of(study)
    if listed(methods):
        linear.check_columns(coverage.variables)
        coverage.check_pairs()
    return study


def describe(study: Study) -> list[str]:
    """Say who takes part, what each site would send, and what would be released."""
    roles = ["coordinator", *["site"] * len(study.sites), "key holder"]
    lines = [f"Study {study.fingerprint}"]
    for role, party in zip(roles, study.parties, strict=False):
        holds = f", holding {', '.join(study.columns[party.name])}" if party.name in study.columns else ""
        lines.append(f"  {role} {party.name}, fingerprint {party.fingerprint}{holds}")
    lines += [f"  column {name}: {column}" for name, column in study.schema.items()]
    budget = "any number of" if study.max_sums is None else f"at most {study.max_sums}"
    lines.append(f"A site answers {budget} new questions, each for one of these statistics:")
    lines += [f"  {name}: {_contents(study, name)}" for name in study.statistics]
    lines += [
        f"They leave the site under the {study.backend.name} backend, sealed. Their totals over at least "
        f"{study.min_sites} sites are released to {study.backend.audience}.",
        *(_guarantee(study, study.privacy) if study.privacy else _safeguards(study) if study.columns else []),
        f"Who could learn one site's input: {study.backend.exposure(len(study.sites))}.",
        *against_deviation(study),
    ]
    lines += _speed(study)
    rules = {
        "min_contributors": study.min_contributors,
        **(vars(study.rules) if study.columns and not study.privacy else {}),
    }
    return [*lines, "Rules: " + ", ".join(f"{name} {value}" for name, value in rules.items())]


def privacy_so_far(book: LedgerContents, budget: PrivacyBudget) -> list[str]:
    exact = f"This ledger also has {book.exact_sums:,} exact sums, which no guarantee covers."
    return [f"Privacy budget, over all this ledger's studies: {budget}.", *[exact] * bool(book.exact_sums)]


def _guarantee(study: Study, privacy: Privacy) -> list[str]:
    epsilon = epsilon_of(privacy.share, privacy.delta)
    one_share = f"ε = {epsilon:.3g}; the budget covers {privacy.shares} of those"
    return [
        f"Every total has noise. All that a site answers, in this study and in earlier private ones, is together "
        f"differentially private with ε = {privacy.epsilon:g} and δ = {privacy.delta:g}. That takes the place of "
        f"the rules on rows. This study's noise holds against the coordinator and {privacy.colluders} of the "
        f"{len(study.sites)} sites together, and an earlier study's against the colluders that it allowed for.",
        *conditions_of_privacy(study),
        f"An analysis says what it spends, or else takes {one_share}."
        if study.columns
        else f"A sum takes {one_share}.",
    ]


def _speed(study: Study) -> list[str]:
    """A study does not say how long its vectors are, so take them to be as long as cumulants or as a model."""
    is_long = is_slow(study.backend, len(study.sites), 10**4 if study.columns else 10**7)
    return [f"With {len(study.sites)} sites, shamir is slow for long vectors; the secagg backend is not."] * is_long


def _contents(study: Study, name: str) -> str:
    arrays = f"arrays of values up to {study.statistics[name].bound:g} in size"
    if study.models:
        return f"models and their metrics, times a count of examples; at 8 bytes a parameter, as {arrays}"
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


def _safeguards(study: Study) -> list[str]:
    small = {
        "take part": "takes part like any other",
        "sit out": "adds nothing, and its patients are counted as left out",
        "refuse": "refuses the question",
    }
    lines = [
        "A question may name some of the columns, and reads all the rows that are complete in those. It may have each "
        "site set its outliers aside.",
        f"A site with fewer than {study.rules.min_rows} such rows {small[study.rules.small_sites]}.",
    ]
    if study.is_blurred:
        lines += [
            BLURRED,
            "A few numbers are exact: the counts of rows and sites, each arm's size, the count of events, and one "
            "correction for each effect. The last three are blurred too if they were sent before for nearly the same "
            "patients.",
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
