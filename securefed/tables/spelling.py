"""How people write numbers, truth values and missing values."""

import re

MISSING = frozenset({"", "na", "n/a", "n.a.", "nan", "#n/a", "<na>", "null", "none", "?", ".", "-", "--", "–", "—"})
TRUTH = {"yes": 1.0, "y": 1.0, "true": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "false": 0.0, "f": 0.0}
SPACES = " \u00a0\u202f\u2009'\u2019"
"""Separators of thousands that can mean nothing else."""


def number_pattern(decimal: str) -> str:
    other = "," if decimal == "." else "."
    in_threes = rf"[1-9][0-9]{{0,2}}(?:[{other}{SPACES}][0-9]{{3}})+"
    in_lakhs = rf"[1-9][0-9]?(?:[{other}][0-9]{{2}})+[{other}][0-9]{{3}}"
    whole = f"(?:[0-9]+|{in_threes}|{in_lakhs})"
    return rf"[-+−]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"


_NUMBER = re.compile(f"{number_pattern('.')}|{number_pattern(',')}")


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_number(cell: object) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip())) if isinstance(cell, str) else isinstance(cell, int | float)


def is_label(cell: object) -> bool:
    return isinstance(cell, str) and cell.strip().casefold() not in MISSING and not is_number(cell)
