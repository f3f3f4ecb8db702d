"""What an object holds, read without running any of its code."""

import gc
import inspect
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import torch

from gradsan._torch import nodes
from gradsan.source.ownership import is_users

Member = tuple[str, object, object]
"""How it is reached (a Part's access), under which label, and the value."""

ATOMS = frozenset(
    map(
        id,
        (
            str,
            bytes,
            int,
            float,
            complex,
            bool,
            type(None),
            range,
            torch.dtype,
            torch.device,
            torch.Size,
        ),
    )
)
"""The ids of the types that hold no tensor. A class of the user's may not be hashable."""
_CONTAINERS = (list, tuple, dict, deque, set, frozenset)
_TABLES = frozenset(map(id, (OrderedDict, dict, set)))
_KEYED_MODULES = (torch.nn.ModuleDict, torch.nn.ParameterDict)
BOUND_OBJECT = "__self__"
_OPAQUE_HOLDERS: tuple[type, ...] = (
    partial,
    type(lru_cache(len)),
    type(iter([])),
    type(iter(())),
    zip,
    map,
    enumerate,
)


def frame_variables(frame: types.FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before 3.13 the frame keeps this snapshot, and with it tensors that the program has since let go of.
    only_the_frame_has_it = sys.getrefcount(snapshot) == 3 and frame.f_trace is None
    if type(snapshot) is dict and frame.f_code.co_flags & 1 and only_the_frame_has_it:
        code = frame.f_code
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            snapshot.pop(name, None)
    return variables


def users_keywords(frame: types.FrameType) -> dict[str, Any]:
    """The **keywords of the library's function that the user called, on the way to a frame."""
    while frame.f_back is not None and not is_users(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    name = inspect.getargs(frame.f_code).varkw
    keywords = frame_variables(frame).get(name) if name else None
    return keywords if type(keywords) is dict else {}


def is_a(value: object, kind: type) -> bool:
    """isinstance() may run the code of the value or of a metaclass."""
    return type.__subclasscheck__(kind, type(value))


def length(value: Any) -> int:
    if not issubclass(type(value), _CONTAINERS):
        return 0
    for container in _CONTAINERS:
        if issubclass(type(value), container):
            return container.__len__(value)
    return 0


def attributes(value: object) -> dict[str, Any]:
    kind: Any = type(value)
    descriptor, slots = (
        _layout(kind)
        if type(kind) is type or isinstance(kind, Hashable)
        else _layout.__wrapped__(kind)
    )
    found = dict(descriptor.__get__(value)) if descriptor else {}
    for name, slot in slots:
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


@lru_cache(maxsize=4096)
def _layout(kind: Any) -> tuple[Any, list[tuple[str, Any]]]:
    members = [
        item for base in type.mro(kind) for item in type.__dict__["__dict__"].__get__(base).items()
    ]
    built_in = (types.GetSetDescriptorType, types.MemberDescriptorType)
    descriptor = next(
        (value for name, value in members if name == "__dict__" and type(value) in built_in), None
    )
    slots = [
        item
        for item in members
        if type(item[1]) is types.MemberDescriptorType and not item[0].startswith("__")
    ]
    return descriptor, slots


def members(value: Any, most: int, most_layers: int = sys.maxsize) -> list[Member]:
    """Of a container with more than `most` items, those at its two ends. Likewise of a module's layers."""
    kind = type(value)
    if kind is types.FunctionType:
        return _function_members(value)
    if issubclass(kind, torch.nn.Module):
        return _module_members(value, most_layers)
    if issubclass(kind, dict):
        return [
            ("key", key, item) for _, (key, item) in _ends(dict.items(value), length(value), most)
        ]
    if issubclass(kind, tuple) and type(fields := kind.__dict__.get("_fields")) is tuple:
        return [
            ("attribute", name, item)
            for name, item in zip(fields, tuple.__iter__(value), strict=False)
        ]
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            items = value if kind is sequence else list(sequence.__iter__(value))
            return [("index", i, item) for i, item in _ends(items, len(items), most)]
    if kind in (set, frozenset):
        return [("hidden", "", item) for item in islice(value, most)]
    if kind is types.MethodType:
        return [("attribute", BOUND_OBJECT, value.__self__)]
    if kind is types.GeneratorType:
        return (
            [("variable", *item) for item in frame_variables(value.gi_frame).items()]
            if value.gi_frame
            else []
        )
    if issubclass(kind, _OPAQUE_HOLDERS):
        return [
            ("hidden", "", item)
            for item in gc.get_referents(value)[: most * 4]
            if not callable(item)
        ]
    if issubclass(kind, type):
        return _class_members(value)
    if issubclass(kind, types.ModuleType):
        namespace = attributes(value)
        file = namespace.get("__file__")
        own = type(file) is str and is_users(file)
        return (
            [("attribute", *item) for item in namespace.items() if not item[0].startswith("__")]
            if own
            else []
        )
    if str(type.__dict__["__module__"].__get__(kind)).startswith("gradsan."):
        return []  # a running watch holds the call's tensors, under no name of the user's
    return [("attribute", *item) for item in attributes(value).items()] + _class_members(kind)


def _module_members(module: torch.nn.Module, most_layers: int) -> list[Member]:
    own, layers = nodes.module_contents(attributes(module))
    # Most of a module's attributes are numbers and empty tables of hooks.
    named = [
        pair
        for pair in own
        if (kind := id(type(pair[1]))) not in ATOMS and (kind not in _TABLES or pair[1])
    ]
    if layers:
        named += [
            pair
            for _, pair in _ends(layers.items(), len(layers), most_layers)
            if pair[1] is not None
        ]
    listed = issubclass(type(module), _KEYED_MODULES)
    return [_module_member(name, item, listed) for name, item in named] + _class_members(
        type(module)
    )


def _module_member(name: str, item: object, listed: bool) -> Member:
    return (
        ("index", int(name), item)
        if name.isdigit()
        else ("key" if listed else "attribute", name, item)
    )


def _ends(items: Any, size: int, most: int) -> Iterable[tuple[int, Any]]:
    if size <= most:
        return list(enumerate(items))
    half = most // 2
    last = list(islice(reversed(items), half))
    return [*enumerate(islice(items, half)), *enumerate(reversed(last), size - half)]


def _function_members(function: types.FunctionType) -> list[Member]:
    if not is_users(function.__code__.co_filename):
        return []
    found: list[Member] = [("attribute", *item) for item in vars(function).items()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        found += [("variable", name, item) for item in gc.get_referents(cell)]
    defaults: Sequence[object] = function.__defaults__ or ()
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return found + [
        ("variable", name, item) for name, item in zip(names[::-1], defaults[::-1], strict=False)
    ]


def tensor_fields(value: object) -> tuple[str, ...]:
    """For a frozen dataclass or one of PyTorch's distributions, the arguments that rebuild it; else nothing."""
    kind = type(value)
    tensors = {name: item for name, item in attributes(value).items() if is_a(item, torch.Tensor)}
    if getattr(inspect.getattr_static(kind, "__dataclass_params__", None), "frozen", False):
        return tuple(tensors)
    if not issubclass(kind, torch.distributions.Distribution) or is_users_class(kind):
        return ()
    arguments = inspect.signature(kind).parameters
    if "_param" in tensors:  # given probs or logits, it caches the other
        tensors = {name: item for name, item in tensors.items() if item is tensors["_param"]}
    is_whole = all(
        name in tensors or one.default is not one.empty for name, one in arguments.items()
    )
    return tuple(name for name in arguments if name in tensors and is_whole)


def is_users_class(kind: type) -> bool:
    name = type.__dict__["__module__"].__get__(kind)
    module = sys.modules.get(name) if type(name) is str else None
    file = (
        object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(module, types.ModuleType)
        else None
    )
    return name == "__main__" or (type(file) is str and is_users(file))


def _class_members(kind: type) -> list[Member]:
    if not is_users_class(kind):
        return []
    items = type.__dict__["__dict__"].__get__(kind).items()
    return [
        ("attribute", name, item)
        for name, item in items
        if not (_is_bare(item) or name.startswith("__"))
    ]


def _is_bare(value: object) -> bool:
    """Whether it is a function that holds nothing, as most methods are."""
    return type(value) is types.FunctionType and not (
        value.__closure__ or value.__defaults__ or vars(value)
    )
