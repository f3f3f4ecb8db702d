"""What an object holds, read without running any of its code.

A property, a __getattr__ or a metaclass of the user's could do anything. So this reads through the
built-in types' own descriptors, and tells types apart by id, since a class need not be hashable.
"""

import gc
import inspect
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import torch

from gradsan._torch import nodes
from gradsan.source.ownership import is_users

Member = tuple[str, object, object]
"""How it is reached (a Part's access), under which label, and the value."""

_PYTHON_ATOMS = (str, bytes, int, float, complex, bool, type(None), range)
ATOMS = frozenset(map(id, (*_PYTHON_ATOMS, torch.dtype, torch.device, torch.Size)))
"""The ids of the types that hold no tensor."""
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
"""Their contents have no names, and only the garbage collector can list them."""
_BUILT_IN_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def frame_variables(frame: types.FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 a function's frame keeps this snapshot, and with it tensors that the
    # program later lets go of. It is emptied, unless the program or a debugger has it too.
    only_the_frame_has_it = sys.getrefcount(snapshot) == 3 and frame.f_trace is None
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if type(snapshot) is dict and is_function and only_the_frame_has_it:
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
    """From its __dict__ and its slots."""
    kind: Any = type(value)
    is_hashable = type(kind) is type or isinstance(kind, Hashable)
    dict_descriptor, slots = _layout(kind) if is_hashable else _layout.__wrapped__(kind)
    by_name = dict(dict_descriptor.__get__(value)) if dict_descriptor else {}
    for name, slot in slots:
        try:
            by_name[name] = slot.__get__(value)
        except AttributeError:  # the slot is empty
            continue
    return by_name


@lru_cache(maxsize=4096)
def _layout(kind: Any) -> tuple[Any, list[tuple[str, Any]]]:
    dict_descriptor = None
    slots = []
    for base in type.mro(kind):
        for name, value in _namespace_of(base).items():
            if name == "__dict__":
                if dict_descriptor is None and type(value) in _BUILT_IN_DESCRIPTORS:
                    dict_descriptor = value
            elif type(value) is types.MemberDescriptorType and not name.startswith("__"):
                slots.append((name, value))
    return dict_descriptor, slots


def _namespace_of(kind: type) -> Mapping[str, Any]:
    namespace: Mapping[str, Any] = type.__dict__["__dict__"].__get__(kind)
    return namespace


def _module_name_of(kind: type) -> object:
    return type.__dict__["__module__"].__get__(kind)


def _labelled(access: str, pairs: Iterable[tuple[object, object]]) -> list[Member]:
    return [(access, label, value) for label, value in pairs]


def members(value: Any, most: int, most_layers: int = sys.maxsize) -> list[Member]:
    """Of a container with over `most` items it gives the two ends, as of a module's layers."""
    kind = type(value)
    if kind is types.FunctionType:
        return _function_members(value)
    if issubclass(kind, torch.nn.Module):
        return _module_members(value, most_layers)
    if issubclass(kind, dict):
        items = _ends(dict.items(value), length(value), most)
        return [("key", key, item) for _, (key, item) in items]
    if issubclass(kind, list | tuple | deque):
        return _sequence_members(value, most)
    if kind in (set, frozenset):
        return [("hidden", "", item) for item in islice(value, most)]
    if kind is types.MethodType:
        return [("attribute", BOUND_OBJECT, value.__self__)]
    if kind is types.GeneratorType:
        if value.gi_frame is None:
            return []
        return _labelled("variable", frame_variables(value.gi_frame).items())
    if issubclass(kind, _OPAQUE_HOLDERS):
        referents = gc.get_referents(value)[: most * 4]
        return [("hidden", "", item) for item in referents if not callable(item)]
    if issubclass(kind, type):
        return _class_members(value)
    if issubclass(kind, types.ModuleType):
        return _python_module_members(value)
    if str(_module_name_of(kind)).startswith("gradsan."):
        return []  # a running watch holds the call's tensors, under no name of the user's
    return _labelled("attribute", attributes(value).items()) + _class_members(kind)


def _sequence_members(value: Any, most: int) -> list[Member]:
    kind = type(value)
    if issubclass(kind, tuple):
        fields = kind.__dict__.get("_fields")
        if type(fields) is tuple:
            return _labelled("attribute", zip(fields, tuple.__iter__(value), strict=False))
    base: Any = next(base for base in (list, tuple, deque) if issubclass(kind, base))
    items = value if kind is base else list(base.__iter__(value))
    return _labelled("index", _ends(items, len(items), most))


def _python_module_members(module: types.ModuleType) -> list[Member]:
    if not _is_users_module(module):
        return []
    namespace = attributes(module)
    names = [name for name in namespace if not name.startswith("__")]
    return [("attribute", name, namespace[name]) for name in names]


def _module_members(module: torch.nn.Module, most_layers: int) -> list[Member]:
    own, layers = nodes.module_contents(attributes(module))
    access = "key" if issubclass(type(module), _KEYED_MODULES) else "attribute"
    listed = []
    for name, item in own:
        # Most of a module's attributes are numbers and empty tables of hooks.
        kind = id(type(item))
        if kind not in ATOMS and (kind not in _TABLES or item):
            listed.append(_module_member(access, name, item))
    for _, (name, layer) in _ends(layers.items(), len(layers), most_layers):
        if layer is not None:
            listed.append(_module_member(access, name, layer))
    return listed + _class_members(type(module))


def _module_member(access: str, name: str, item: object) -> Member:
    if name.isdigit():
        return "index", int(name), item
    return access, name, item


def _ends(items: Any, size: int, most: int) -> Iterable[tuple[int, Any]]:
    """The first and the last items, `most` in all, each with its index."""
    if size <= most:
        return list(enumerate(items))
    half = most // 2
    last = list(islice(reversed(items), half))
    return [*enumerate(islice(items, half)), *enumerate(reversed(last), size - half)]


def _function_members(function: types.FunctionType) -> list[Member]:
    code = function.__code__
    if not is_users(code.co_filename):
        return []
    listed = _labelled("attribute", vars(function).items())
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        for contents in gc.get_referents(cell):  # none, if the variable has no value yet
            listed.append(("variable", name, contents))
    defaults: Sequence[object] = function.__defaults__ or ()
    parameters = code.co_varnames[: code.co_argcount]
    return listed + _labelled("variable", zip(parameters[::-1], defaults[::-1], strict=False))


def tensor_fields(value: object) -> tuple[str, ...]:
    """The arguments that rebuild a frozen dataclass or a distribution. Empty for other values."""
    kind = type(value)
    tensors = {name: item for name, item in attributes(value).items() if is_a(item, torch.Tensor)}
    dataclass_options = inspect.getattr_static(kind, "__dataclass_params__", None)
    if getattr(dataclass_options, "frozen", False):
        return tuple(tensors)
    if not issubclass(kind, torch.distributions.Distribution) or is_users_class(kind):
        return ()
    if "_param" in tensors:  # it was given either probs or logits, and caches the other
        tensors = {name: item for name, item in tensors.items() if item is tensors["_param"]}
    fields = []
    for name, parameter in inspect.signature(kind).parameters.items():
        if name in tensors:
            fields.append(name)
        elif parameter.default is parameter.empty:
            return ()
    return tuple(fields)


def is_users_class(kind: type) -> bool:
    name = _module_name_of(kind)
    if type(name) is not str:
        return False
    return name == "__main__" or _is_users_module(sys.modules.get(name))


def _is_users_module(module: object) -> bool:
    if not is_a(module, types.ModuleType):
        return False
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return type(file) is str and is_users(file)


def _class_members(kind: type) -> list[Member]:
    if not is_users_class(kind):
        return []
    listed: list[Member] = []
    for name, item in _namespace_of(kind).items():
        if not (_holds_nothing(item) or name.startswith("__")):
            listed.append(("attribute", name, item))
    return listed


def _holds_nothing(value: object) -> bool:
    """True of most methods."""
    if type(value) is not types.FunctionType:
        return False
    return not (value.__closure__ or value.__defaults__ or vars(value))
