"""Lets a NumPyClient answer, by translating between a strategy's records and those that Flower gives such an app."""

from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from securefed.errors import InputError

_NAMES = {"train": ("fitins", "fitres"), "evaluate": ("evaluateins", "evaluateres")}


def is_wanted(error: KeyError, task: str) -> bool:
    """Say whether the app failed on looking for the record that a NumPyClient reads."""
    return f"{_NAMES[task][0]}.parameters" in str(error)


def instruction(content: RecordDict, task: str) -> RecordDict:
    config = {name: value for record in content.config_records.values() for name, value in record.items()}
    model, name = next(iter(content.array_records.values())), _NAMES[task][0]
    return RecordDict({f"{name}.parameters": model, f"{name}.config": ConfigRecord(config)})


def result(content: RecordDict, asked: RecordDict, task: str, weight_key: str) -> RecordDict:
    """Return a NumPyClient's reply as a train or evaluate function would give it. Any other stays as it is."""
    name = _NAMES[task][1]
    if f"{name}.status" not in content:
        return content
    if content.config_records[f"{name}.status"]["code"]:
        raise InputError(f"the NumPyClient does not implement {name.removesuffix('res')}", "failed")
    given: Any = content
    metrics = {key: float(value) for key, value in given[f"{name}.metrics"].items() if isinstance(value, int | float)}
    metrics |= {**given.get(f"{name}.loss", {}), weight_key: given[f"{name}.num_examples"]["num_examples"]}
    records = RecordDict({"metrics": MetricRecord(dict(metrics))})
    if task == "train":
        model, arrays = next(iter(asked.array_records.values())), content.array_records["fitres.parameters"]
        names = model if len(model) == len(arrays) else arrays
        records["arrays"] = ArrayRecord(dict(zip(names, arrays.values(), strict=True)))
    return records
