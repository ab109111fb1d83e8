"""The flags of differential privacy."""

from typing import Annotated, Any

from typer import Option

import securefed as sf
from securefed.cli.options.groups import OptionGroup
from securefed.cli.options.parsing import parse_bounds
from securefed.errors import InputError


class PrivacyOptions(OptionGroup):
    """The arguments of `Privacy` that every command with noise takes."""

    panel = "Differential privacy"

    epsilon: Annotated[
        float | None,
        Option(help="Turn on differential privacy with this ε: what an analysis spends, or a study's whole budget."),
    ] = None
    delta: Annotated[
        float | None,
        Option(help="The δ of the guarantee. Keep it well under 1 / rows, such as 1e-6. Default: that of --study."),
    ] = None
    bounds: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN=LOW,HIGH",
            help="A column's least and greatest value, which must be public. Can be repeated.",
        ),
    ] = None
    colluders: Annotated[
        int | None,
        Option(help="How many sites may reveal their noise to the coordinator. Default: fewer than half of them."),
    ] = None
    rows_per_patient: Annotated[
        int | None,
        Option(help="The most rows that one patient counts as. A patient with more is weighted down. Default: 1."),
    ] = None

    def to_privacy(self, study: "sf.Study | None" = None) -> "sf.Privacy | None":
        """Return what the flags ask for, or None if none was given. A private study supplies a missing ε or δ."""
        if not self.keywords():
            return None
        return self._with_defaults(_one_share_of_budget(study))

    def _with_defaults(self, defaults: dict[str, Any]) -> "sf.Privacy":
        arguments = defaults | self.keywords()
        missing = [f"--{name}" for name in ("epsilon", "delta") if name not in arguments]
        if missing:
            raise InputError(f"differential privacy needs {' and '.join(missing)}, as in --epsilon 1 --delta 1e-6")
        arguments["bounds"] = parse_bounds(self.bounds or [])
        return sf.Privacy(**arguments)


class AnalysisPrivacyOptions(PrivacyOptions):
    """What one analysis spends."""

    release: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="A label for this answer. Repeating a question gives the same answer for free. With a new label it "
            "gets new noise, and spends budget again.",
        ),
    ] = None


class ForecastPrivacyOptions(PrivacyOptions):
    """What an analysis of tables, or a sum of arrays, would spend."""

    sensitivity: Annotated[
        float | None, Option(help="For sums of arrays: the most that one row can change a site's input (L2 norm).")
    ] = None

    def to_privacy(self, study: "sf.Study | None" = None) -> "sf.Privacy | None":
        """Without any flag, forecast one share of a private study's budget."""
        defaults = _one_share_of_budget(study)
        if not (defaults or self.keywords()):
            return None
        return self._with_defaults(defaults)


class StudyPrivacyOptions(ForecastPrivacyOptions):
    """The budget of a whole study."""

    shares: Annotated[
        int | None,
        Option(help="Split the budget into this many shares. A sum, or an analysis without --epsilon, spends one."),
    ] = None


def _one_share_of_budget(study: "sf.Study | None") -> dict[str, Any]:
    """Return the ε and δ of one share of a private study's budget. Return nothing for any other study."""
    if study is None or study.privacy is None:
        return {}
    from securefed.privacy.accounting import epsilon_of

    budget = study.privacy
    return {"epsilon": epsilon_of(budget.share, budget.delta), "delta": budget.delta}
