"""Lets an app that is written as Flower's `NumPyClient` train under a strategy, which uses other record names."""

from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from securefed.errors import InputError

# The NumPyClient's method for each task. Flower names its records after it: "fitins.config", "fitres.metrics".
_METHOD_OF = {"train": "fit", "evaluate": "evaluate"}


def is_raised_by_numpy_client(error: KeyError, task: str) -> bool:
    """Say whether the app failed because it looked for the record that only a NumPyClient reads."""
    return f"{_METHOD_OF[task]}ins.parameters" in str(error)


def to_instruction(content: RecordDict, task: str) -> RecordDict:
    """Rename a strategy's model and config to the records that a NumPyClient reads."""
    config = {name: value for record in content.config_records.values() for name, value in record.items()}
    model = next(iter(content.array_records.values()))
    name = f"{_METHOD_OF[task]}ins"
    return RecordDict({f"{name}.parameters": model, f"{name}.config": ConfigRecord(config)})


def from_result(content: RecordDict, asked: RecordDict, task: str, weight_key: str) -> RecordDict:
    """Rewrite a NumPyClient's reply as a train or evaluate function would give it. Leave any other reply as it is."""
    name = f"{_METHOD_OF[task]}res"
    if f"{name}.status" not in content:
        return content
    if content.config_records[f"{name}.status"]["code"]:
        raise InputError(f"this node's NumPyClient does not implement {_METHOD_OF[task]}(); add that method", "failed")
    given: Any = content
    metrics = {key: float(value) for key, value in given[f"{name}.metrics"].items() if isinstance(value, int | float)}
    metrics |= {**given.get(f"{name}.loss", {}), weight_key: given[f"{name}.num_examples"]["num_examples"]}
    records = RecordDict({"metrics": MetricRecord(dict(metrics))})
    if task == "train":
        model = next(iter(asked.array_records.values()))
        arrays = content.array_records["fitres.parameters"]
        # A NumPyClient returns a plain list of arrays, so they get the model's names back by position.
        names = model if len(model) == len(arrays) else arrays
        records["arrays"] = ArrayRecord(dict(zip(names, arrays.values(), strict=True)))
    return records
