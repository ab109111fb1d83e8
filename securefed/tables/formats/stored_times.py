"""Which stored dates and durations are possible. Any other is a missing value, so that it cannot stop a read."""

import datetime

DAY = 86_400
DATE_SECONDS = (-719_161 * DAY, 2_932_896 * DAY)
"""From the year 1 to the year 9999, in seconds since 1970. A day is spared at each end, for time zones."""
LONGEST_DURATION = datetime.timedelta(days=100_000)
"""This is about the longest that pandas can hold in nanoseconds."""
DURATION_SECONDS = (-LONGEST_DURATION.days * DAY, LONGEST_DURATION.days * DAY)


def impossible_time_warning(column: str, row: int) -> str:
    return f"{column!r} has impossible dates or durations, which count as missing; the first is on row {row}"
