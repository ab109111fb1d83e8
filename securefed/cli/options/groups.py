"""Lets a command take a whole group of options as one parameter.

Typer reads a command's options from the parameters of its function, so commands that share options would each have to
repeat them. Here a group is declared once, as a class whose attributes are written like Typer's parameters:

    class BackendOptions(OptionGroup):
        threshold: Annotated[int | None, Option(help="...")] = None

    def discover(backend: BackendOptions) -> None: ...

`expand_groups(discover)` is the function that Typer gets. It has one parameter for each option, and calls `discover`
with the options gathered into their groups again. A group may contain other groups.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from inspect import Parameter
from typing import Annotated, Any, ClassVar, get_args, get_origin, get_type_hints


class OptionGroup:
    """Options that belong together. An instance holds their values for one run of a command."""

    panel: ClassVar[str | None] = None
    """The heading under which `--help` lists the group. None lists it with the command's own options."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    @classmethod
    def parameters(cls) -> list[Parameter]:
        """List the group's options. They are its annotated attributes, unless a subclass derives them."""
        annotations = get_type_hints(cls, include_extras=True)
        return [
            parameter(name, annotation, getattr(cls, name, Parameter.empty))
            for name, annotation in annotations.items()
            if get_origin(annotation) is not ClassVar
        ]

    def keywords(self) -> dict[str, Any]:
        """Return the options that have a value, as keywords for the library. Its defaults apply to the others."""
        return {name: value for name, value in vars(self).items() if value is not None}


def parameter(name: str, annotation: Any, default: Any = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command as Typer needs it, with each parameter that is a group replaced by the group's options."""
    declared = list(inspect.signature(command, eval_str=True).parameters.values())
    flattened = list(_flatten(declared, panel=None))

    def expanded(**values: Any) -> None:
        command(**_gather(declared, values))

    expanded.__name__ = command.__name__
    expanded.__doc__ = command.__doc__
    expanded.__annotations__ = {option.name: option.annotation for option in flattened}
    vars(expanded)["__signature__"] = inspect.Signature(flattened)  # fails if two groups declare the same name
    return expanded


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, OptionGroup)


def _flatten(parameters: Iterable[Parameter], panel: str | None) -> Iterator[Parameter]:
    for declared in parameters:
        if _is_group(declared.annotation):
            yield from _flatten(declared.annotation.parameters(), declared.annotation.panel)
        else:
            yield parameter(declared.name, _in_panel(declared.annotation, panel), declared.default)


def _in_panel(annotation: Any, panel: str | None) -> Any:
    if panel is None:
        return annotation
    value_type, option = get_args(annotation)
    option = copy(option)
    option.rich_help_panel = panel
    return Annotated[value_type, option]


def _gather(parameters: Iterable[Parameter], values: dict[str, Any]) -> dict[str, Any]:
    gathered = {}
    for declared in parameters:
        if _is_group(declared.annotation):
            gathered[declared.name] = declared.annotation(**_gather(declared.annotation.parameters(), values))
        else:
            gathered[declared.name] = values[declared.name]
    return gathered
