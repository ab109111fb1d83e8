"""The names of statistics and parameters that questions about tables use, and the refusals that they can meet."""

from securefed.protocol.question import Question

Columns = tuple[str, ...]

FLOW, COUNTS, TAILS = OPENING_STATISTICS = "flow", "counts", "tails"
"""The statistics with which every analysis starts. The disclosure rules use their totals, so the sites check those."""

PRIVATE_MOMENTS, PRIVATE_BASELINE = PRIVATE_STATISTICS = "private moments", "private baseline"
"""The only statistics that a private study of tables can allow. Each is scaled to an L2 sensitivity of 1."""

MATCHING, MULTIPLICATION, MOMENTS, COMBINATIONS = LINKED_STATISTICS = (
    "matching",
    "multiplication",
    "linked moments",
    "linked combinations",
)
"""The only statistics of a study of linked tables. See `analysis/linked/`."""

COLUMNS = "securefed.columns"
"""The parameter that names the columns which a question reads. Some may be derived by a term."""
WHERE = "securefed.where"
"""The parameter that, if it is present, has the text of the filter that selects the rows."""
CHECKS_GROUPS = "groups"
"""The parameter that marks the first of two sums of `FLOW`, which only a question with a term or a filter makes."""
SCREENED = "securefed.screened"
"""The parameter that passes on what the opening sums found, so that each site can apply the disclosure rules."""
TRIMMED = "securefed.trimmed"
"""The parameter that, if it is present, has each site leave out its outliers."""
PATIENT = "securefed.patient"
"""The parameter that, if it is present, names the column by which the coordinator expects rows to be grouped."""

UNSCREENED, OTHER_IDENTIFIER, FEW_CHOSEN = "unscreened", "other-identifier", "few-chosen"
BAD_LINK, FEW_COMPLETE = "bad-link", "few-complete"

# Each reason completes the sentence "site 'north' refused: ...". See `protocol/refusals.py`.
TABLE_REFUSALS = {
    "too-few-rows": (
        "it has fewer patients with complete rows than the study's min_rows, or all sites but the largest together "
        "have fewer"
    ),
    "too-few-holders": "fewer sites than the study's min_contributors hold the columns behind one of the numbers",
    "not-installed": (
        "it lacks that statistic, or the study's version of it; run `securefed check` at that site for details"
    ),
    "few-differ": "some columns are the same for all but fewer people than the study's min_differing",
    UNSCREENED: (
        "the question does not rest on the totals that the sites checked at the start of this analysis; ask through "
        "securefed.ask or securefed.open_session, which make those sums first"
    ),
    OTHER_IDENTIFIER: (
        "it does not identify its patients by the column that the question names; that site's operator can name the "
        "column with --patient"
    ),
    FEW_CHOSEN: "a filter or a term would single out fewer people than the study's min_differing",
    "rare-values": "in some column, fewer people than the study's min_differing differ from everyone else",
    "few-varying": "a column varies at fewer sites than the study's min_contributors",
    "extreme-value": "one person's extreme value would make up more of a sum than the study's max_row_share allows",
    BAD_LINK: "an identifier in its table is missing, repeated or unreadable; the row is shown only at that site",
    FEW_COMPLETE: (
        "missing values at some site would drop more of the matched patients than this site's max_dropped allows; "
        "leave out a column with many missing values"
    ),
    "too-much": "more numbers would be released, for so few rows, than the study's max_release_ratio allows",
}


def columns_of(question: Question) -> Columns:
    """Return the columns whose complete rows a question reads. An empty tuple stands for all the study's columns."""
    named = question.params.get(COLUMNS, ())
    if not isinstance(named, list | tuple):
        named = [named]
    return tuple(map(str, named))


def filter_of(question: Question) -> str:
    """Return the text of a question's filter, which is empty if it has none."""
    return str(question.params.get(WHERE, ""))


def with_filter(columns: Columns, where: str) -> Columns:
    """Name what a question reads, as a ledger lists it: the columns, and then any filter."""
    return (*columns, f"where {where}") if where else columns
