"""Effects for single people: the models that a result stores for them, and how a site applies those to its rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from scipy.special import expit

from securefed.array_types import Matrix
from securefed.errors import InputError
from securefed.tables.every_row import read_every_row
from securefed.tables.expressions.terms import parse_term
from securefed.tables.schema import Column, Schema


class ArmPredictor(msgspec.Struct, frozen=True):
    """The linear predictor of the outcome in one arm."""

    arm: str
    intercept: float
    slopes: list[float]


class OutcomeModel(msgspec.Struct, frozen=True, omit_defaults=True):
    """Predicts one outcome in each arm. A person's effect is an arm's prediction less the first arm's."""

    outcome: str
    terms: list[tuple[str, int | None]]
    """Each is a column or a derived column, with the position of a level if the term is that level's indicator."""
    arms: list[ArmPredictor]
    is_logistic: bool = False
    subgroup: tuple[str, int] | None = None
    """The column and the level of the people to whom the model applies."""
    unseen_levels: list[tuple[str, int]] = []
    """The levels that no one in the analysis had, and about which the model knows nothing."""

    def __post_init__(self) -> None:
        if len(self.arms) < 2 or any(len(arm.slopes) != len(self.terms) for arm in self.arms):
            raise ValueError("a model of the outcome needs two arms or more, each with one slope for each term")

    def effects(self, covariates: pd.DataFrame, schema: Schema) -> Matrix:
        """Return [row, arm after the first]. It is NaN for a row to which the model does not apply."""
        names = [name for name, _ in self.terms + self.unseen_levels]
        values = {name: _values_of(name, covariates, schema) for name in dict.fromkeys(names)}
        applies = np.ones(len(covariates), bool)
        for column in values.values():
            applies &= np.isfinite(column)
        for name, unseen in self.unseen_levels:
            applies &= values[name] != unseen
        if self.subgroup:
            applies &= _values_of(self.subgroup[0], covariates, schema) == self.subgroup[1]

        design = np.zeros((len(covariates), len(self.terms)))
        for column, (name, level) in zip(design.T, self.terms, strict=True):
            column[applies] = values[name][applies] if level is None else values[name][applies] == level
        predictions = np.column_stack([arm.intercept + design @ arm.slopes for arm in self.arms])
        if self.is_logistic:
            predictions = expit(predictions)
        predictions[~applies] = np.nan
        return np.asarray(predictions[:, 1:] - predictions[:, :1])


def individual_effects(
    models: Sequence[OutcomeModel], columns: Mapping[str, Column], table: Any, reading: Mapping[str, Any]
) -> pd.Series | pd.DataFrame:
    """Return a column of effects for each outcome and arm, or a Series if there is only one such column."""
    schema = Schema(columns)
    covariates = read_every_row(table, schema, reading)
    by_contrast: dict[tuple[str, str], Matrix] = {}
    for model in models:
        for predictor, effects in zip(model.arms[1:], model.effects(covariates, schema).T, strict=True):
            contrast = model.outcome, predictor.arm
            of_other_subgroups = by_contrast.get(contrast, effects)
            by_contrast[contrast] = np.where(np.isnan(effects), of_other_subgroups, effects)
    if len(by_contrast) == 1:
        return pd.Series(*by_contrast.values(), index=covariates.index, name="effect")
    return pd.DataFrame({f"{arm} on {outcome}": each for (outcome, arm), each in by_contrast.items()}, covariates.index)


def _values_of(name: str, covariates: pd.DataFrame, schema: Schema) -> Matrix:
    """Compute a column or a derived column. Its name is parsed as every term is, and so is never evaluated."""
    column, *others = parse_term(name, list(schema), schema)
    if others:
        raise InputError(f"the result is damaged: its term {name!r:.200} is not one column; save the result again")
    return column.values(lambda source: covariates[source].to_numpy())
