"""Before torch 2.10, a save can be looked at only by unpacking it. This does so without running its hooks."""

import inspect
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import torch

from gradsan._torch.nodes import CustomNode, LiveNode

MODIFIED_MESSAGE = "modified by an inplace operation"


@dataclass
class Handle:
    """With the attributes that newer versions give their own."""

    raw: Any
    data: Any = None
    unpack_hook: Any = None
    complaint: str = ""

    def register_hooks(self, pack: Any, unpack: Any) -> None:
        self.raw.register_hooks(pack, unpack)


@dataclass
class Hook:
    """One that was about to run."""

    module: str
    variables: dict[str, Any]


class _Overwritten:
    """A pack hook is the only way to a save that was written to. This then raises as PyTorch would have."""

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint

    def __call__(self, packed: torch.Tensor) -> NoReturn:
        raise RuntimeError(self.complaint)


class _Stopped(BaseException):
    pass


def _stop(frame: FrameType, event: str, argument: object) -> NoReturn:
    given = inspect.getargvalues(frame)
    packed = [given.locals[name] for name in given.args[-1:]]
    raise _Stopped(
        Hook(frame.f_globals.get("__name__", ""), dict(given.locals)), next(iter(packed), None)
    )


def _unpack(node: LiveNode, attribute: str) -> Any:
    previous = sys.gettrace()
    sys.settrace(_stop)
    try:
        return getattr(node, attribute)
    finally:
        sys.settrace(previous)


def handles(node: LiveNode, slot: str, raws: tuple[Any, ...]) -> tuple[Handle, ...]:
    attribute = "saved_tensors" if isinstance(node, CustomNode) else "_saved_" + slot
    try:
        values = sys.call_tracing(_unpack, (node, attribute))
    except _Stopped as stopped:
        hook, packed = stopped.args
        owner = hook.variables.get("self")
        if isinstance(owner, _Overwritten):
            return (Handle(raws[0], packed, complaint=owner.complaint),)
        is_ours = hook.module.startswith("gradsan.")
        return tuple(Handle(raw, packed, owner if is_ours else hook) for raw in raws)
    except RuntimeError as error:
        complaint = str(error)
        if MODIFIED_MESSAGE in complaint and len(raws) == 1:
            raws[0].register_hooks(lambda tensor: tensor, _Overwritten(complaint))
            return handles(node, slot, raws)
        return tuple(Handle(raw, complaint=complaint) for raw in raws[:1])
    return tuple(map(Handle, raws, values if isinstance(values, tuple) else (values,)))
