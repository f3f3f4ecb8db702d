"""Where a search of the heap starts."""

import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from gradsan.model.site import Site
from gradsan.observe import stacks
from gradsan.observe.heap.links import Link
from gradsan.observe.heap.members import ATOMS, frame_variables
from gradsan.source.ownership import users_modules

_NOTEBOOK_NAMES = frozenset({"In", "Out", "exit", "quit", "get_ipython", "_", "_ih", "_oh", "_dh"})


def variables(frames: list[FrameType], *, in_all_modules: bool) -> Iterator[Link]:
    """The locals of the frames, innermost first, and then the globals."""
    searched = set()
    for frame in frames:
        yield from _links(frame_variables(frame), stacks.site_at(frame.f_code, frame.f_lasti))
        if frame.f_code.co_name == "<module>":  # its locals are its globals
            searched.add(id(frame.f_globals))
    namespaces = [frame.f_globals for frame in frames]
    if in_all_modules:
        namespaces += users_modules().values()
    for namespace in namespaces:
        if id(namespace) not in searched:
            searched.add(id(namespace))
            yield from _links(dict(namespace), None)


def _links(namespace: dict[str, Any], frame: Site | None) -> Iterator[Link]:
    for name, value in namespace.items():
        if id(type(value)) not in ATOMS and _is_users_name(name):
            yield Link(value, "variable", name, None, frame)


def _is_users_name(name: object) -> bool:
    if type(name) is not str or not name.isidentifier():
        return False
    is_output_of_cell = name.startswith("_") and name[1:].isdigit()
    return not (name.startswith("__") or name in _NOTEBOOK_NAMES or is_output_of_cell)


def library_caches() -> Iterator[Link]:
    """The dicts and lists that torch.nn keeps in globals."""
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("torch.nn.") or type(module) is not ModuleType:
            continue
        for name, value in vars(module).items():
            if type(value) not in (dict, list) or name.startswith("__"):
                continue
            items = value.values() if type(value) is dict else value
            if not all(map(callable, items)):  # tables of functions are large, and hold no graph
                yield Link(value, "variable", f"{module_name}.{name}")
