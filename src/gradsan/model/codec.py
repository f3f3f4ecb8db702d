"""Records to JSON values, and back with the types checked."""

import dataclasses
import inspect
import types
from functools import cache
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
_hints = cache(get_type_hints)


def encode(value: Any) -> Any:
    if _is_record(type(value)):
        return {name: encode(getattr(value, name)) for name in _hints(value.__class__)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return [encode(item) for item in value] if isinstance(value, list | tuple) else value


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def decode(kind: type[T], value: object, where: str = "report") -> T:
    """Unknown keys are passed over; ValueError names the first part that has the wrong form."""
    return cast(T, _decode(kind, value, where))


@cache
def _required(kind: Any) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is types.UnionType:  # the only unions are those with None
        return None if value is None else _decode(arguments[0], value, where)
    if _is_record(kind) and isinstance(value, dict):
        return _decode_record(kind, value, where)
    if origin is list and isinstance(value, list):
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is tuple and isinstance(value, list) and len(value) == len(arguments):
        pairs = zip(arguments, value, strict=True)
        return tuple(_decode(hint, item, where) for hint, item in pairs)
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{where} has the wrong type")


def _decode_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    fields = {}
    for name, hint in _hints(kind).items():
        if name in value:
            fields[name] = _decode(hint, value[name], f"{where}.{name}")
    for name in _required(kind):
        if name not in fields:
            raise ValueError(f"{where} has no {name!r}")
    return kind(**fields)
