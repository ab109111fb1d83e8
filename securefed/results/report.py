"""What a report says about several results together: their titles, the flow of patients, and the shared remarks."""

from collections.abc import Sequence

from securefed.results.content import TextTable
from securefed.results.presentable import Flow, Presentable
from securefed.tables.study import BLURRED


def headings(results: Sequence[Presentable]) -> list[str]:
    """Give each result the shortest of its headings that no other result has, and number them if there are several."""
    choices = [result.headings for result in results]
    if len(choices) == 1:
        return choices[0][:1]
    chosen = []
    for number, own in enumerate(choices):
        others = {heading for other in (*choices[:number], *choices[number + 1 :]) for heading in other}
        chosen.append(f"{number + 1}. {next((heading for heading in own if heading not in others), own[-1])}")
    return chosen


def flow_of_patients(results: Sequence[Presentable], titles: Sequence[str]) -> TextTable:
    """Give each analysis a row, from the rows in the tables to those that were analysed. Empty columns are left out."""
    rows = [{"analysis": title, **_flow_cells(result.flow)} for result, title in zip(results, titles, strict=True)]
    shown = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    note = "The counts are of rows."
    if all(result.flow.patients == result.flow.rows for result in results):
        note = "Each row of the tables is one patient."
    if any(result.flow.left_out for result in results):
        note += " The notes and warnings of an analysis say why it left rows out."
    if any(BLURRED in result.disclosure.lines() for result in results):
        note += " Where an analysis's notes say that a count is blurred, it may be off by about 2."
    if any(result.disclosure.privacy for result in results):
        note += " Under differential privacy, only a noisy count of the analysed rows is known."
    return TextTable(shown, [[row[heading] for heading in shown] for row in rows], note)


def once(lists: Sequence[Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """Take out the lines that several results have. Return those, each only once, and the lines that each result keeps.

    A line that not all the results have starts with the numbers of those that do.
    """
    having: dict[str, list[str]] = {}
    for number, lines in enumerate(lists, 1):
        for line in dict.fromkeys(lines):
            having.setdefault(line, []).append(str(number))
    shared = [
        line if len(numbers) == len(lists) else f"In {', '.join(numbers[:-1])} and {numbers[-1]}: {line}"
        for line, numbers in having.items()
        if len(numbers) > 1
    ]
    return shared, [[line for line in lines if len(having[line]) == 1] for lines in lists]


def _flow_cells(flow: Flow) -> dict[str, str]:
    """A count that is unknown or does not apply is empty."""
    in_tables = None
    if flow.dropped is not None:
        in_tables = flow.excluded + flow.dropped + (flow.left_out or 0) + flow.rows
    counts = {
        "in the tables": in_tables,
        "excluded by the filter": flow.excluded or None,
        "missing values": flow.dropped,
        "left out": flow.left_out or None,
        "analysed": flow.rows,
        "of patients": None if flow.patients == flow.rows else flow.patients,
        "events": flow.events,
    }
    cells = {heading: "" if count is None else f"{count:,}" for heading, count in counts.items()}
    return cells | {"patients by arm": "; ".join(f"{arm}: {patients:,}" for arm, patients in flow.patients_by_arm)}
