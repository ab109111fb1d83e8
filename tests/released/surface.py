"""Describes what is public, and says how a later description breaks an earlier one.

A description maps each dotted name or command to its facts. A parameter list is written as in Python, one item each.
"""

import dataclasses
import inspect
import io
import json
import tomllib
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import typer.main

import securefed as sf
from securefed import audit, backends, conformance, deploy
from securefed.cli import app, main
from tests.released.scenarios import made_up_tables

PROJECT = Path(__file__).parents[2]
MODULES = ["securefed", "securefed.deploy", "securefed.audit", "securefed.backends", "securefed.conformance"]
SPECIAL_METHODS = {"__call__", "__getitem__", "__iter__", "__len__", "__add__", "__sub__", "_repr_html_"}
MAY_RISE = {("securefed.deploy.causal_study", "max_sums"), ("securefed study --max-sums", "default")}


def run_command(*arguments):
    """Return the exit status and the standard output."""
    with redirect_stdout(io.StringIO()) as output:
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stopped:
            return stopped.code, output.getvalue()
    return 0, output.getvalue()


def entry_points():
    """Read from the project, because an editable install keeps those of the day on which it was made."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return {"console_scripts": project["scripts"], **project["entry-points"]}


def describe_library(folder):
    exported, returned = _examples(folder)
    described = {}
    for module in MODULES:
        described |= _describe_module(module, exported)
    for name, instance in returned.items():
        described |= describe_members(name, type(instance), instance)
    described["securefed.conformance.CHECKS"] = {"includes": [check.__name__ for check in conformance.CHECKS]}
    described["available_backends()"] = {"includes": list(sf.available_backends())}
    described["Recording.audit()"] = {"includes": [finding.check for finding in exported[audit.Report].findings]}
    described["Discovery.edges"] = {"includes": list(exported[sf.Discovery].edges.columns)}
    described["Effects.effects"] = {"includes": list(exported[sf.Effects].effects.columns)}
    described["securefed.cli.main"] = {"parameters": parameters(main)}
    return described


def describe_backend(name):
    backend = sf.load_backend(name)
    label = f"load_backend({name!r})"
    options = {f"{label} option {option}": {"default": value} for option, value in dataclasses.asdict(backend).items()}
    return describe_members(label, type(backend), backend) | options


def describe_flower():
    from securefed import flower

    study, keys = _study()
    examples = [flower.SecureFedAvg(study, keys["hub"]), flower.FlowerTransport(None, study)]
    return _describe_module("securefed.flower", {type(example): example for example in examples})


def describe_fixture(leakage_audit):
    return describe_members("leakage_audit", type(leakage_audit), leakage_audit)


def describe_entry_points():
    return {f"{group} {name}": {} for group, names in entry_points().items() for name in names}


def describe_commands(command=None, name="securefed"):
    command = command or typer.main.get_command(app)
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    described = {name: {"needs": [option.opts[0] for option in options if option.required]}}
    described[name]["arguments"] = [
        {"name": argument.name, "required": argument.required, "many": argument.nargs == -1} for argument in arguments
    ]
    for option in options:
        facts = {"switch": True} if option.is_flag else {"takes": option.nargs}
        facts |= {"repeatable": True} if option.multiple else {}
        facts |= {} if option.required else {"default": json.loads(json.dumps(option.default, default=str))}
        described |= {f"{name} {flag}": facts for flag in [*option.opts, *option.secondary_opts]}
    for word, subcommand in getattr(command, "commands", {}).items():
        described |= describe_commands(subcommand, f"{name} {word}")
    return described


def describe_json_output(folder):
    files = [folder / f"{site}.csv" for site in made_up_tables()]
    for file, table in zip(files, made_up_tables().values(), strict=True):
        table.to_csv(file, index=False)
    outputs = {
        "discover": run_command("discover", *files, "--json", "--out", folder / "graph.json"),
        "effect": run_command("effect", *files, "--treatment", "dose", "--outcome", "bp", "--json"),
        "show": run_command("show", folder / "graph.json", "--json"),
        "audit": run_command("audit", *files, "--backend", "plaintext", "--json"),
    }
    described = {
        f"securefed {name} --json": {"status": status, "includes": sorted(set(_key_paths(json.loads(text))))}
        for name, (status, text) in outputs.items()
    }
    # These are the names that `allow=` takes.
    checks = [finding["check"] for finding in json.loads(outputs["audit"][1])["checks"]]
    return described | {"securefed audit, its checks": {"includes": checks}}


def describe_class(name, kind, instance=None):
    exported = [getattr(module, member) for module in map(import_module, MODULES) for member in module.__all__]
    bases = [base for base in kind.__mro__[1:-1] if base in exported or _is_foreign(base)]
    described = describe_members(name, kind, instance)
    facts = described[name]
    facts["bases"] = [base.__name__ for base in bases]
    facts["needs"] = sorted(getattr(kind, "__abstractmethods__", ()))
    if getattr(kind, "_is_protocol", False):
        facts["needs"] = [member for member in dir(kind) if not member.startswith("_")]
    elif inspect.isfunction(kind.__init__):
        taken = parameters(kind)
        # A class that must be given private parts is made by the library alone.
        if not any(item.startswith("_") and "=" not in item for item in taken):
            facts["parameters"] = taken
    return described


def describe_members(name, kind, instance=None):
    """Fields, properties and instance attributes count alike, since code that reads them cannot tell."""
    described, fields = {name: {}}, []
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]
        described[name] = {"fields": fields, "frozen": kind.__dataclass_params__.frozen}
    for member in dir(kind if instance is None else instance):
        owner = next((base for base in kind.__mro__ if member in vars(base)), None)
        if (member.startswith("_") and member not in SPECIAL_METHODS) or (owner and _is_foreign(owner)):
            continue
        found = vars(owner)[member] if owner else None
        if isinstance(found, classmethod | staticmethod):
            facts = {"on_class": True, "parameters": parameters(getattr(kind, member))}
        elif inspect.isfunction(found):
            facts = {"parameters": parameters(found.__get__(object()))}
        else:
            if instance is not None:
                getattr(instance, member)  # a property that raises is as good as gone
            facts = {"attribute": True}
            if isinstance(found, str | int | float) and member not in fields:
                facts["value"] = found
        described[f"{name}.{member}"] = facts
    return described


def parameters(function):
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {field.name: field.default_factory for field in fields if callable(field.default_factory)}
    items, previous = [], None
    for parameter in inspect.signature(function).parameters.values():
        name, kind = parameter.name, parameter.kind
        if previous == parameter.POSITIONAL_ONLY != kind:
            items.append("/")
        if kind == parameter.KEYWORD_ONLY and previous not in (kind, parameter.VAR_POSITIONAL):
            items.append("*")
        default = factories[name]() if name in factories else parameter.default
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(kind, "")
        items.append(stars + name + ("" if default is parameter.empty else f"={_written(default)}"))
        previous = kind
    return items + ["/"] * (previous == inspect.Parameter.POSITIONAL_ONLY)


def breaks(released, current):
    """Say in which ways code that was written for `released` could fail on `current`."""
    problems = []
    for name, facts in released.items():
        if name not in current:
            problems.append(f"{name} is gone")
            continue
        for fact, before in facts.items():
            if fact in current[name]:
                problems += [f"{name}: {problem}" for problem in _changes(name, fact, before, current[name][fact])]
            else:
                problems.append(f"{name}: no longer has {fact} {before!r}")
    return problems


def _changes(name, fact, before, now):
    if fact == "parameters":
        return _parameter_changes(name, before, now)
    if fact == "arguments":
        return _argument_changes(before, now)
    if fact in ("includes", "bases"):
        return [f"{item} is gone" for item in before if item not in now]
    if fact == "needs":
        return [f"{item} is newly required" for item in now if item not in before]
    if fact == "fields":
        # Their positions, where they have any, are among the constructor's parameters.
        return [] if [item for item in now if item in before] == before else [f"fields {before} became {now}"]
    return [] if now == before or _has_risen(name, fact, before, now) else [f"{fact} {before!r} became {now!r}"]


def _has_risen(name, what, before, now):
    return (name, what) in MAY_RISE and str(now).isdigit() and int(now) > int(before)


def _parameter_changes(name, before, now):
    before, now = _parsed(before), _parsed(now)
    for parameter, (position, by_name, default) in before.items():
        if parameter not in now:
            yield f"{parameter} is gone"
            continue
        new_position, still_by_name, new_default = now[parameter]
        if position not in (None, new_position):
            yield f"{parameter} has left position {position}"
        if by_name and not still_by_name:
            yield f"{parameter} can no longer be given by name"
        if default not in (None, new_default) and not _has_risen(name, parameter, default, new_default):
            yield f"the default of {parameter} was {default}, and is {new_default or 'gone'}"
    for parameter, (_, _, default) in now.items():
        if parameter not in before and default is None and not parameter.startswith("*"):
            yield f"{parameter} is newly required"


def _parsed(items):
    """Return each parameter's position, whether it can be given by name, and its default. None stands for none."""
    parsed, is_positional = {}, True
    for index, item in enumerate(items):
        name, _, default = item.partition("=")
        if name.startswith("**"):
            parsed["**keywords"] = None, False, None
        elif name.startswith("*"):
            parsed |= {} if name == "*" else {"*arguments": (len(parsed), False, None)}
            is_positional = False
        elif name != "/":
            parsed[name] = len(parsed) if is_positional else None, "/" not in items[index:], default or None
    return parsed


def _argument_changes(before, now):
    if [argument["name"] for argument in now[: len(before)]] != [argument["name"] for argument in before]:
        yield f"its arguments became {[argument['name'] for argument in now]}"
        return
    for position, new in enumerate(now):
        old = before[position] if position < len(before) else {"required": False, "many": False}
        if new["required"] and not old["required"]:
            yield f"{new['name']} is newly required"
        if old["many"] and not new["many"]:
            yield f"{new['name']} no longer takes several values"


def _written(default):
    if callable(default):
        return "<callable>"
    # The repr would change with each new field, and the class's own defaults are described with the class.
    if dataclasses.is_dataclass(default) and default == type(default)():
        return f"{type(default).__name__}()"
    return repr(default)


def _is_foreign(kind):
    return kind.__module__.partition(".")[0] in ("builtins", "flwr")


def _key_paths(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield (inner := f"{path}.{key}".lstrip("."))
            yield from _key_paths(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _key_paths(item, f"{path}[]")


def _describe_module(name, examples):
    module, described = import_module(name), {}
    for member in module.__all__:
        found, label = getattr(module, member), f"{name}.{member}"
        if inspect.isclass(found):
            instance = found("why") if issubclass(found, Exception) else examples.get(found)
            described |= describe_class(label, found, instance)
        else:
            described[label] = {"parameters": parameters(found)} if callable(found) else {}
    return described


def _study():
    keys = {name: sf.PrivateKeys.generate(name) for name in ("a", "b", "c", "hub")}
    return sf.Study([keys[name].public for name in "abc"], keys["hub"].public), keys


def _examples(folder):
    """Return an instance of each exported class that has any; and, by where they come from, the other objects."""
    study, keys = _study()
    sites = [sf.Site(study, keys[name]) for name in "abc"]
    for site in sites:
        site.offer(1.0)
    coordinator, transport = sf.Coordinator(study, keys["hub"]), sf.MemoryTransport(sites, record=True)
    connection = sf.Connection(coordinator, transport)
    total = connection.sum(0.0)

    vault = sf.PrivateKeys.generate("vault", paillier := sf.load_backend("paillier", key_bits=2048))
    held = sf.Study(study.sites, study.coordinator, vault.public, backend=paillier)
    ledgers = {name: deploy.Ledger(folder / f"{name}.ledger") for name in ("a", "hub")}
    for name, ledger in ledgers.items():
        ledger.approve(study, keys[name])
    book = ledgers["a"].read()

    tables = {site: table.dropna() for site, table in made_up_tables().items()}
    with audit.record() as recording:
        effects = sf.fed_ece(tables, "dose", "bp")
    report = recording.audit()
    exported = [
        *(study, keys["a"], keys["a"].public, sites[0], coordinator, transport, connection, total),
        *(sf.KeyHolder(held, vault), sf.SecureAggregator(["a", "b", "c"]), sf.Encoding(), sf.Rules(), sf.Knowledge()),
        *(sf.fed_ishc(tables), effects, recording, report, report.findings[0]),
        *(ledgers["a"], deploy.Data(), deploy.Participant(study, keys["a"], ledgers["a"])),
        deploy.FolderTransport(folder, study),
        deploy.ResumableConnection(study, keys["hub"], transport, ledgers["hub"]),
        *(backends.Job(("a",), 1, 8), backends.Upload(), backends.Integers.zeros(1, 8)),
    ]
    returned = {
        "Total.disclosure": total.disclosure,
        "Total.disclosure.released[0]": total.disclosure.released[0],
        "Effects.disclosure": effects.disclosure,
        "Effects.conclusions[0]": effects.conclusions[0],
        "MemoryTransport.transcript[0]": transport.transcript[0],
        "Ledger.read()": book,
        "Ledger.read().entries[0]": book.entries[0],
        "Recording.sums[0]": recording.sums[0],
    }
    return {type(example): example for example in exported}, returned
