"""The errors and warnings that a user can cause, and helpers that word them.

A message names the cause and the fix. It never holds a value from a site's data, unless it stays at that site.
"""

import inspect
import re
import traceback
import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path

from securefed.option_text import Advice, Option, setting


class SecureFedError(Exception):
    """The base of all securefed's errors.

    `code` is a short, stable name for the cause, such as "budget". When a site refuses, only this code is sent to the
    coordinator, because the message could reveal something about the site's data.
    """

    code = "failed"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    @property
    def advice(self) -> Advice:
        """The message as `Advice`, which remembers how the command line spells the options in it.

        To include the message in another one, add this to it. `str(error)` would lose those spellings.
        """
        return Advice.of(self.args[0])

    @property
    def options(self) -> tuple[Option, ...]:
        """The options that the message names, each with `.name` and any suggested `.value`."""
        return self.advice.options


class InputError(SecureFedError, ValueError):
    """Values, weights or tables that cannot be used as they are."""

    code = "bad-input"


class StudyError(SecureFedError, ValueError):
    """Settings, keys or a roster that do not make a valid study."""

    code = "bad-study"


class MessageError(SecureFedError):
    """A party rejected a message that it received, such as a damaged or replayed one. Its state is unchanged."""

    code = "malformed"


class OutOfStepError(MessageError):
    """A request is authentic, but does not fit where this party is in the protocol.

    Either the party has already moved past that sum, or it has no record of the sum's first round.
    """


class CohortError(SecureFedError):
    """Too few parties took part in a sum, or the set of sites differs from that in the earlier sums of the run."""

    code = "cohort"


class WaitingError(CohortError):
    """Some parties have not answered in time. Make the same call again to resume the analysis."""

    code = "waiting"


class RefusalError(SecureFedError):
    """A site declined to answer. `site` is its name, and `code` says why."""

    def __init__(self, message: str, code: str | None = None, site: str = "") -> None:
        super().__init__(message, code)
        self.site = site


class ProtocolError(SecureFedError):
    """Authentic messages contradict each other, or a party's methods were called in the wrong order."""

    code = "protocol"


class CopyError(SecureFedError, TypeError):
    """An object that holds keys and budgets was pickled, or its copy in a forked process cannot be used safely."""

    code = "copied"


class SecureFedWarning(UserWarning):
    """A result was produced, but something about it or its data needs attention."""


RESTART = Advice(
    "give it up with conclude(), or with --restart on the command line",
    "give it up with --restart",
    (Option("restart"),),
)


def out_of_step(cause: str) -> ProtocolError:
    """Return the error for an analysis that cannot be resumed, because the parties' records of it disagree."""
    return ProtocolError(
        f"this analysis cannot go on: {cause}, as happens when a ledger is restored from a backup; " + RESTART,
        "out-of-step",
    )


def warn(message: str) -> None:
    """Issue a `SecureFedWarning` that points at the user's own line of code, outside this package."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("securefed.", "contextlib")):
        level += 1
        frame = frame.f_back
    warnings.warn(SecureFedWarning(message), stacklevel=level)


def explain(error: BaseException) -> Advice:
    """Describe an error at a site, for that site's own operator.

    For an exception in the user's own code, such as a statistic's `compute`, this adds the file and the line.
    """
    if isinstance(error, SecureFedError):
        return error.advice
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return Advice(repr(error))
    package = Path(__file__).parent
    ours = [number for number, frame in enumerate(frames) if Path(frame.filename).is_relative_to(package)]
    # The first frame after our last is the user's function. Later ones are libraries that it called.
    after_ours = frames[max(ours, default=-1) + 1 :]
    frame = after_ours[0] if after_ours else frames[-1]
    return Advice(f"{error!r} in {frame.filename}, line {frame.lineno}")


def plain_spaces(text: str) -> str:
    """Replace no-break, thin and ideographic spaces with ordinary spaces, which they look like."""
    return re.sub("[\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000]", " ", text)


def quoted(names: Iterable[object], most: int = 12) -> str:
    """List names for a message, as in `'a', 'b' and 3 more`."""
    shown = [repr(plain_spaces(name) if isinstance(name, str) else name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Word the error for a name that is not among the known ones. It suggests the nearest, and lists the choices."""
    folded = {choice.casefold(): choice for choice in known}
    nearest = get_close_matches(str(name).casefold(), folded, n=1)
    hint = f"did you mean {folded[nearest[0]]!r}? " if nearest else ""
    return f"unknown {kind} {name!r}; {hint}the choices are {quoted(folded.values())}"


def check_choice(kind: str, value: str, choices: Sequence[str]) -> None:
    """Raise `InputError` unless the value is one of the choices."""
    if value not in choices:
        raise InputError(unknown(kind, value, choices))


def require(what: str, value: object, kind: type) -> None:
    """Raise `StudyError` unless the setting `what` has the right type."""
    if not isinstance(value, kind):
        raise StudyError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Return the setting `name` as an int. Raise `StudyError` unless it is a whole number within the limits."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise StudyError(setting(name) + f" must be a whole number {allowed}, not {value!r}")


def check_level(name: str, value: object) -> float:
    """Return a level of significance or confidence, or raise unless it is between 0 and 1."""
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise InputError(f"{name} must be between 0 and 1, not {value!r}")
    return float(value)
