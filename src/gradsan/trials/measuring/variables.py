"""What the program's variables lead to, under names that are the same from run to run."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradsan._torch import module_state
from gradsan.observe.heap.members import (
    ATOMS,
    attributes,
    frame_variables,
    is_a,
    is_users_class,
    length,
    members,
)

# The limits are counts and not seconds, so that two runs give up at the same place.
_MOST_OBJECTS = 5000
"""Apart from modules, optimizers and what those hold directly."""
_MOST_IN_MODELS = 100_000
_MOST_ITEMS = 64
_MOST_KEYS = 1024
_NUMBERS = frozenset(map(id, (int, float)))


class Reached(NamedTuple):
    path: str
    scope: str
    """The function whose variable the path starts at, if it is not a global."""
    sort: str
    """One of model.trial.SORTS."""
    value: Any

    @property
    def name(self) -> str:
        return f"`{self.path}` in {self.scope}()" if self.scope else f"`{self.path}`"

    def part(self, suffix: str, sort: str, value: Any) -> "Reached":
        return Reached(self.path + suffix, self.scope, sort, value)


def reachable(frames: list[FrameType]) -> Iterator[Reached]:
    """Tensors, arrays, numbers and generators, breadth first. Runs none of the program's code."""
    in_models: deque[Reached] = deque()
    others = deque(_roots(frames))
    visited: set[int] = set()
    left_in_models = _MOST_IN_MODELS
    left = _MOST_OBJECTS
    while True:
        if in_models and left_in_models:
            reached = in_models.popleft()
            left_in_models -= 1
        elif others and left:
            reached = others.popleft()
            left -= 1
        else:
            return
        if _is_value(reached.value):
            yield reached
        elif id(reached.value) not in visited:
            visited.add(id(reached.value))
            for part in _parts(reached):
                if part.sort != "variable" or is_a(part.value, Module):
                    in_models.append(part)
                else:
                    others.append(part)


def is_generator(value: object) -> bool:
    kinds = [torch.Generator, random.Random]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        kinds += [numpy_random.RandomState, numpy_random.Generator]
    return any(is_a(value, kind) for kind in kinds)


def is_real_array(value: Any) -> bool:
    """NumPy's scalars count too."""
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return False
    is_array = type(value) is numpy.ndarray or is_a(value, numpy.number)
    return is_array and value.dtype.kind in "biuf"


def _is_value(value: object) -> bool:
    return (
        id(type(value)) in ATOMS
        or is_a(value, torch.Tensor)
        or is_real_array(value)
        or is_generator(value)
    )


def _roots(frames: list[FrameType]) -> Iterator[Reached]:
    main = vars(sys.modules["__main__"])
    yield from _variables(main, "", "")
    seen = {id(main)}
    for frame in reversed(frames):
        if frame.f_code.co_name != "<module>":
            yield from _variables(frame_variables(frame), "", frame.f_code.co_name)
        if id(frame.f_globals) not in seen:
            seen.add(id(frame.f_globals))
            yield from _variables(frame.f_globals, f"{frame.f_globals.get('__name__')}.", "")


def _variables(namespace: dict[str, Any], prefix: str, scope: str) -> Iterator[Reached]:
    for name, value in list(namespace.items()):
        if type(name) is not str or not name.isidentifier():
            continue
        if name != "_" and not name.startswith("__"):
            yield Reached(prefix + name, scope, "variable", value)


def _parts(owner: Reached) -> list[Reached]:
    try:
        if is_a(owner.value, Module):
            return list(_parts_of_module(owner))
        return list(_parts_of_object(owner))
    except Exception:  # another thread changed it, or it is too odd to read
        return []


def _parts_of_module(owner: Reached) -> Iterator[Reached]:
    held = attributes(owner.value)
    buffers = module_state.buffer_names(held)
    is_users = is_users_class(type(owner.value))
    for name, item in module_state.module_members(held):
        if is_a(item, Parameter):
            sort = "parameter"
        elif name in buffers:
            sort = "buffer"
        elif name == "training":
            sort = "mode"
        elif not module_state.is_hook_table(name) and _may_matter(item, with_numbers=is_users):
            sort = "variable"
        else:
            continue
        yield owner.part(_spelled("attribute", name), sort, item)


def _parts_of_object(owner: Reached) -> Iterator[Reached]:
    value = owner.value
    if is_a(value, Optimizer) or is_a(value, LRScheduler):
        yield from _parts_of_optimizer(owner)
        return
    is_container = length(value) > 0
    if is_container and owner.sort == "variable":
        yield Reached(f"len({owner.path})", owner.scope, "variable", length(value))
    # A library's own numbers are counters, times and handles.
    with_numbers = is_container or callable(value) or is_users_class(type(value))
    most = _MOST_KEYS if is_a(value, dict) else _MOST_ITEMS
    for access, label, item in members(value, most):
        if not _may_matter(item, with_numbers=with_numbers):
            continue
        if access == "variable":  # of a closure or a generator
            yield Reached(str(label), owner.path, owner.sort, item)
        elif access != "hidden" and _is_lasting(label):
            yield owner.part(_spelled(access, label), owner.sort, item)


def _parts_of_optimizer(owner: Reached) -> Iterator[Reached]:
    held = attributes(owner.value)
    if "last_epoch" in held:
        yield owner.part(".last_epoch", "schedule", held["last_epoch"])
        yield owner.part(".optimizer", "variable", held.get("optimizer"))
    states = {id(weight): state for weight, state in dict.items(held.get("state", {}))}
    number = 0
    for i, group in enumerate(held.get("param_groups", ())):
        for name, setting in list(group.items()):
            if name != "params":
                yield owner.part(f".param_groups[{i}][{name!r}]", "setting", setting)
        for weight in group["params"]:
            for name, item in islice(states.get(id(weight), {}).items(), _MOST_ITEMS):
                yield owner.part(f".state[{number}][{name!r}]", "optimizer", item)
            number += 1


def _may_matter(item: object, *, with_numbers: bool) -> bool:
    kind = id(type(item))
    return kind not in ATOMS or (with_numbers and kind in _NUMBERS)


def _is_lasting(label: object) -> bool:
    """A key that is an object, or an object's id, differs from run to run."""
    return type(label) is str or (type(label) is int and abs(label) < 2**32)


def _spelled(access: str, label: object) -> str:
    if access != "attribute":
        return f"[{label!r}]"
    return f"[{label}]" if str(label).isdigit() else f".{label}"
