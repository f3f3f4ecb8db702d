"""The arguments and the return statements of a custom Function."""

import dis
import inspect
from typing import Any

import torch

from gradsan.model.events import CustomFunction
from gradsan.model.site import Site
from gradsan.observe import stacks


def backward_of(function: Any) -> Any:
    """A Function may define it under either of two names."""
    has_vjp = function.vjp is not torch.autograd.Function.vjp
    return inspect.unwrap(function.vjp if has_vjp else function.backward)


def describe(function: Any) -> CustomFunction:
    return CustomFunction(function.__name__, _arguments(function), _returns(function))


def _arguments(function: Any) -> tuple[str, ...]:
    parameters = inspect.signature(function.forward).parameters.values()
    names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    return tuple(names[1:] if takes_context else names)


def _returns(function: Any) -> tuple[Site, ...]:
    code = backward_of(function).__code__
    by_line = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith("RETURN_"):
            site = stacks.site_at(code, instruction.offset)
            by_line[site.line] = site
    return tuple(by_line[line] for line in sorted(by_line))
