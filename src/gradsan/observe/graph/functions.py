"""The arguments and the return statements of a custom Function."""

import dis
import inspect
from typing import Any

import torch

from gradsan.model.events import CustomFunction
from gradsan.observe import stacks


def backward_of(function: Any) -> Any:
    return inspect.unwrap(
        function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    )


def describe(function: Any) -> CustomFunction:
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    given = inspect.signature(function.forward).parameters.values()
    arguments = tuple(one.name for one in given if one.kind < one.VAR_POSITIONAL)[takes_context:]
    code = backward_of(function).__code__
    offsets = [one.offset for one in dis.get_instructions(code) if one.opname.startswith("RETURN_")]
    returns = {site.line: site for site in (stacks.site_at(code, offset) for offset in offsets)}
    return CustomFunction(
        function.__name__, arguments, tuple(returns[line] for line in sorted(returns))
    )
