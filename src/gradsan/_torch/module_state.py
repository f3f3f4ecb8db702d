"""What a module holds, read from its __dict__."""

from typing import Any


def buffer_names(attributes: dict[str, Any]) -> set[str]:
    return set(attributes.get("_buffers", ()))


def is_hook_table(attribute: str) -> bool:
    """The keys of such a table count all the hooks of the process, so they vary between runs."""
    return attribute.startswith("_") and "_hooks" in attribute


def module_members(attributes: dict[str, Any]) -> list[tuple[str, Any]]:
    """Under the names that the module's user writes."""
    own, layers = module_contents(attributes)
    return [*own, *layers.items()]


def module_contents(attributes: dict[str, Any]) -> tuple[list[tuple[str, Any]], dict[str, Any]]:
    """The same, with its layers apart."""
    others = attributes.copy()
    parameters = others.pop("_parameters", {})
    buffers = others.pop("_buffers", {})
    layers = others.pop("_modules", {})
    return [*others.items(), *parameters.items(), *buffers.items()], layers
