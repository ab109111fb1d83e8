"""Makes a study of tables, and says in words what a study allows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from securefed.analysis import screening as screening_statistic
from securefed.analysis.cells import cell_count
from securefed.analysis.coverage import Coverage
from securefed.analysis.opening import ENCODINGS
from securefed.errors import StudyError, unknown
from securefed.federation.keys import PublicKeys
from securefed.federation.study import Study, ordered
from securefed.methods.ece import statistics as ece
from securefed.methods.ishc import statistics as ishc
from securefed.tables.names import key, listed, tidy

STATISTICS_OF = {
    **dict.fromkeys(("tensor", "ishc", "hc"), (ishc.NAME,)),
    **dict.fromkeys(("score", "pc"), (ece.SCATTER,)),
    "vote": (ece.EDGE_VOTES, ece.SET_VOTES, ece.ESTIMATES),
}


def causal_study(
    sites: Iterable[PublicKeys],
    coordinator: PublicKeys,
    key_holder: PublicKeys | None = None,
    *,
    columns: Sequence[str] | Mapping[str, Sequence[str]],
    methods: Sequence[str] = ("tensor", "score"),
    max_sums: int | None = 20,
    **settings: Any,
) -> Study:
    """Return a study that allows the statistics of these methods.

    Args:
        columns: The same for all sites, or by site.
        max_sums: The query budget. Voting takes about seven sums, and any other analysis two.
        settings: Passed on to `Study`.
    """
    sites, statistics = ordered("sites", sites), [screening_statistic.NAME]
    for method in listed(methods):
        if method not in STATISTICS_OF:
            raise StudyError(unknown("method", method, STATISTICS_OF))
        statistics += STATISTICS_OF[method]
    held = columns if isinstance(columns, Mapping) else {site.name: columns for site in sites}
    spelling: dict[str, str] = {}
    study = Study(
        sites,
        coordinator,
        key_holder,
        statistics={name: ENCODINGS[name] for name in statistics},
        columns={
            site: [spelling.setdefault(key(name), tidy(name)) for name in ordered("columns", names)]
            for site, names in held.items()
        },
        max_sums=max_sums,
        **settings,
    )
    Coverage.of(study).check_pairs(study.min_contributors)
    return study


def describe(study: Study) -> list[str]:
    """Say who takes part, what each site would send, and what would be released."""
    roles = ["coordinator", *["site"] * len(study.sites), "key holder"]
    lines = [f"Study {study.fingerprint}"]
    for role, party in zip(roles, study.parties, strict=False):
        holds = f", holding {', '.join(study.columns[party.name])}" if party.name in study.columns else ""
        lines.append(f"  {role} {party.name}, fingerprint {party.fingerprint}{holds}")
    budget = "any number of" if study.max_sums is None else f"at most {study.max_sums}"
    lines.append(f"A site answers {budget} questions, each for one of these statistics:")
    lines += [f"  {name}: {_contents(study, name)}" for name in study.statistics]
    lines += [
        f"They leave the site under the {study.backend.name} backend, sealed. Their totals over at least "
        f"{study.min_sites} sites are released to {study.backend.audience}.",
        f"Who could learn one site's input: {study.backend.exposure(len(study.sites))}.",
    ]
    rules = {"min_contributors": study.min_contributors, **(vars(study.rules) if study.columns else {})}
    return [*lines, "Rules: " + ", ".join(f"{name} {value}" for name, value in rules.items())]


def _contents(study: Study, name: str) -> str:
    if not (study.columns and name in ENCODINGS):
        return f"arrays of values up to {study.statistics[name].bound:g} in size"
    size = len(Coverage.of(study).variables)
    counts = [cell_count(size, order, "full") for order in (2, 3, 4)]
    return {
        screening_statistic.NAME: "the row count; for each column its spread, its mean if rows are pooled, how many "
        f"people differ from the rest (counted up to {study.rules.min_differing}), and whether it is collinear",
        ishc.NAME: f"row counts and the covariance ({counts[0]:,} numbers); then third and fourth cumulants (up to "
        f"{sum(counts[1:]):,}), or pairwise third cumulants in replicates (up to {ishc.MAX_REPLICATES * size**2:,})",
        ece.SCATTER: f"row counts and the covariance ({counts[0]:,} numbers)",
        ece.EDGE_VOTES: f"a vote on each edge (up to {counts[0] - size:,}), and whether it was cast",
        ece.SET_VOTES: "a vote and a p-value for each set that might separate two variables",
        ece.ESTIMATES: "for each regression: a slope, its variance, whether it was fitted, and if asked the rows",
    }[name]
