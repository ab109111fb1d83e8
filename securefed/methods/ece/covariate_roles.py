"""Checks what the covariates are made of. A term can hide the outcome, the time or the treatment."""

from securefed.errors import InputError
from securefed.methods.ece import wording
from securefed.methods.ece.planning import Pair, Plan
from securefed.methods.ece.settings import Settings
from securefed.option_text import option
from securefed.results.remarks import Remark
from securefed.tables.coverage import Coverage


def check(plan: Plan, settings: Settings, coverage: Coverage) -> list[Remark]:
    """Refuse a covariate that reads the outcome or the time, and warn of one that reads the treatment."""
    remarks = []
    for pair in plan.pairs:
        if set(coverage.sources_of(pair.treatment)) & set(coverage.sources_of(pair.outcome)):
            raise InputError(f"the treatment {pair.treatment!r} and the outcome {pair.outcome!r} read the same column")
        for role, name in (("outcome", pair.outcome), ("time", settings.time)):
            if name and (covariates := _reading(name, pair, coverage)):
                raise InputError(
                    f"{name!r} is the {role} and also to be adjusted for, in {covariates[0]!r}; remove it from one of "
                    "the two"
                )
        if covariates := with_treatment(pair, coverage):
            if settings.is_aipw:
                raise InputError(
                    f"the covariate {covariates[0]!r} reads the treatment, but AIPW already fits each arm by itself; "
                    "leave that term out of " + option("adjustment_set")
                )
            remarks.append(wording.covariates_read_treatment(pair.treatment, covariates))
    return remarks


def with_treatment(pair: Pair, coverage: Coverage) -> list[str]:
    """List the covariates that read the treatment. With those, the treatment's coefficient is not its whole effect."""
    return _reading(pair.treatment, pair, coverage)


def _reading(name: str, pair: Pair, coverage: Coverage) -> list[str]:
    sources = set(coverage.sources_of(name))
    covariates = dict.fromkeys(covariate for adjustment in pair.adjustments for covariate in adjustment)
    return [covariate for covariate in covariates if sources.intersection(coverage.sources_of(covariate))]
