"""The warnings, notes and caveats that a result can carry whatever its method."""

from collections.abc import Sequence

from securefed.analysis.profile import Profile
from securefed.analysis.questioner import Questioner
from securefed.analysis.registry import BUILT_IN
from securefed.analysis.screening.patient_flow import sites_without_rows
from securefed.analysis.statistic import Statistic
from securefed.errors import InputError, quoted
from securefed.names import key
from securefed.option_text import Advice, Option
from securefed.results.remarks import Remark, caveat, note, warning
from securefed.tables.coverage import Coverage
from securefed.tables.tensor_cells import cells

NO_BUDGET_IN_ONE_PROCESS = (
    "An analysis in one process keeps no budget: each run draws new noise, and spends as much again."
)
BLURRED_FILTER_COUNT = note(
    "Every patient who meets the filter is in the analysis, but the counts of patients may be off by about 2. Exact "
    "counts could show something about a few people: those whom one condition excludes, who lack a value, or who have "
    "changed since an earlier analysis."
)
BLURRED_MISSING = note(
    "The counts of excluded rows and of missing values are blurred, since they would show whether the filter selects "
    "the few patients who lack a value."
)


def about_sums(questioner: Questioner, profile: Profile | None) -> list[Remark]:
    """Describe the sums so far. `profile` is None until the screening has finished."""
    remarks, flow, coverage = [], questioner.flow, questioner.coverage
    if flow and (lacking := sites_without_rows(flow, coverage)):
        remarks.append(warning(f"{lacking}, and {'sat out' if flow.sitting_out else 'so added nothing'}"))
    if flow and flow.is_count_blurred:
        remarks.append(BLURRED_FILTER_COUNT)
    elif flow and flow.is_missing_blurred:
        remarks.append(BLURRED_MISSING)
    remarks += map(waived, questioner.waived)
    if profile is not None and questioner.screened is not None:
        remarks += about_sites_without_columns(coverage, "nothing")
        remarks += _about_few_sites(profile, questioner.screened.plan.keeps_incomplete_rows)
    if questioner.study.is_blurred:
        # The built-in methods say for themselves how far their results may be from the pooled ones.
        remarks += [_about_weights(asked.kind) for asked in questioner.asked if asked.kind.name not in BUILT_IN]
    return remarks


def waived(objection: InputError) -> Remark:
    return warning("a deployment would refuse or step down here, by the " + objection.advice)


def about_sites_without_columns(coverage: Coverage, added: str) -> list[Remark]:
    study = coverage.study
    sites = [site for site in study.site_names if not coverage.held_by(site)]
    if not sites:
        return []
    needed = dict.fromkeys([*coverage.sources, *(coverage.row_filter.columns if coverage.row_filter else ())])
    lacking = [name for name in needed if any(name not in study.columns[site] for site in sites)]
    return [warning(f"site {quoted(sites)} lacks {quoted(lacking)}, and so added {added}")]


def columns_left_out(names: Sequence[str], why: str) -> Remark:
    return note(f"{quoted(names)} was left out, since " + why + ".")


def about_binary_coding(coverage: Coverage, except_for: Sequence[str]) -> list[Remark]:
    """Say which level of each binary column is read as 1, since the sign of an effect depends on that."""
    codings = []
    for name in coverage.variables:
        declared = coverage.schema.of(name)
        if key(name) in map(key, except_for):
            continue
        if declared.kind == "binary" and declared.levels and declared.levels != ("0", "1"):
            codings.append(f"{name} is 1 for {declared.levels[1]} and 0 for {declared.levels[0]}")
    return [note("; ".join(codings) + ".")] if codings else []


def default_share(shares: int | None) -> Remark:
    return note(f"No ε was named, so this analysis spent one of the budget's {shares} shares.")


def repeated_noisy_sum(time: str) -> Remark:
    return note(
        f"This sum was first asked for at {time}. Sites that answered then have sent the same numbers, free of charge, "
        "so no later change to their tables is in them. To spend on new ones, give another "
        + Advice("release= in Privacy", "--release", (Option("release"),))
        + "."
    )


def _about_few_sites(profile: Profile, keeps_incomplete_rows: bool) -> list[Remark]:
    coverage, remarks = profile.coverage, []
    if not coverage.held[coverage.takes_part].all():
        remarks.append(caveat("Sites hold different columns, so the row counts per cell can give a site's row count."))
    if keeps_incomplete_rows:
        return remarks
    fewest = coverage.contributors(cells(len(coverage.variables), 2)).min()
    if fewest < 3:
        remarks.append(caveat(f"Some released cells come from {'one site alone' if fewest == 1 else 'two sites'}."))
    levels = [coverage.label(*level) for level in profile.site_counts.levels_at_few_sites(coverage, 3)]
    if levels:
        remarks.append(caveat(f"The numbers of {quoted(levels)} come from one or two sites alone."))
    return remarks


def _about_weights(kind: type[Statistic]) -> Remark:
    if not kind.uses_weights():
        return note(f"{kind.name!r} does not use the secret weights, so its totals equal the pooled ones exactly.")
    return note(
        f"Each row has a secret weight near 1 in {kind.name!r}, so its totals may differ from the pooled ones by about "
        "what a few dozen random patients would add or take away."
    )
