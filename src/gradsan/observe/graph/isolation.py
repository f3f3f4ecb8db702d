"""Running a user's custom Function once more, so that the program cannot tell."""

import copy
import inspect
import io
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch

from gradsan._torch import nodes, randomness
from gradsan.compat import ignoring_warnings
from gradsan.observe.graph import functions


@contextmanager
def silenced() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), ignoring_warnings():
        yield


@contextmanager
def random_state_restored(arguments: tuple[Any, ...]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random:
            undo.callback(numpy_random.set_state, numpy_random.get_state())
        undo.enter_context(randomness.preserved(arguments))
        yield


@contextmanager
def globals_restored(function: Any) -> Iterator[None]:
    """Puts back its class attributes and the outside variables that it names, one level deep."""
    with ExitStack() as undo:
        values = []
        for name, value in vars(function).items():
            if not name.startswith("__"):
                undo.callback(setattr, function, name, value)
                values.append(value)
        methods = (function.forward, function.setup_context, functions.backward_of(function))
        for method in map(inspect.unwrap, methods):
            for name in method.__code__.co_names & method.__globals__.keys():
                undo.callback(method.__globals__.__setitem__, name, method.__globals__[name])
                values.append(method.__globals__[name])
            for cell in method.__closure__ or ():
                undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                values.append(cell.cell_contents)
        for value in values:
            _preserve(value, undo)
        yield


def _preserve(value: Any, undo: ExitStack) -> None:
    if isinstance(value, list):
        undo.callback(value.__setitem__, slice(None), list(value))
    elif isinstance(value, dict | set):
        undo.callback(value.update, copy.copy(value))
        undo.callback(value.clear)
    elif isinstance(value, torch.Tensor) and nodes.has_plain_data(value):
        undo.callback(value.data.copy_, value.detach().clone())
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, random.Random):
        undo.callback(value.setstate, value.getstate())
    elif type(value).__module__.startswith("numpy.random") and hasattr(value, "bit_generator"):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, torch.nn.Module):
        raise TypeError("it uses a module from outside, whose state cannot be put back")
    elif _is_plain_object(value):
        _preserve(vars(value), undo)


def _is_plain_object(value: Any) -> bool:
    if callable(value) or inspect.ismodule(value):
        return False
    return type(getattr(value, "__dict__", None)) is dict
