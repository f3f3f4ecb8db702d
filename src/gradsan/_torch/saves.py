"""The tensors that a node saved: their state, and releasing them."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NoReturn

import torch

from gradsan._torch import checkpoints, nodes, old_saves
from gradsan._torch.nodes import CustomNode, LiveNode
from gradsan.model.graph import Save, State

FREED_MESSAGE = "backward through the graph a second time"
MODIFIED_MESSAGE = old_saves.MODIFIED_MESSAGE
CAN_PEEK = hasattr(torch._C._autograd.SavedTensor, "data") and hasattr(
    torch._C._autograd.SavedTensor, "unpack_hook"
)
"""Whether a save can be looked at without unpacking it."""
_RAW = "_raw_saved_"
_OPAQUE = ("CopySlices", "CppFunction")
_SAVE_NOTHING = ("AccumulateGrad", "CopyBackwards", "GraphRoot", "Identity")


class Released:
    """Stands where a save was, as its unpack hook."""

    def __init__(self, explanation: str) -> None:
        self.explanation = explanation

    def __call__(self, packed: None) -> NoReturn:
        raise RuntimeError(f"Trying to {FREED_MESSAGE}: {self.explanation}")


@cache
def slots(node_class: Any) -> tuple[str, ...]:
    return tuple(name.removeprefix(_RAW) for name in dir(node_class) if name.startswith(_RAW))


def may_save(node_class: Any) -> bool:
    return bool(slots(node_class)) or node_class.__name__ in _OPAQUE


def is_opaque(node: LiveNode) -> bool:
    return type(node).__name__ in _OPAQUE and not node.name().endswith(_SAVE_NOTHING)


def _handles(node: LiveNode, slot: str) -> tuple[Any, ...]:
    """Raises if the slot is a list that was freed. A handle must not outlive its node."""
    raw = getattr(node, _RAW + slot)
    raws = raw if isinstance(raw, tuple) else (raw,)
    return raws if CAN_PEEK else old_saves.handles(node, slot, raws)


def _complaint(node: LiveNode, slot: str, handle: Any) -> str:
    """What PyTorch says when a save without hooks is unpacked."""
    if not CAN_PEEK:
        return str(handle.complaint)
    try:
        if hasattr(handle, "unpack") and not (isinstance(node, CustomNode) or _is_output(handle)):
            handle.unpack()
        else:
            getattr(node, "saved_tensors" if isinstance(node, CustomNode) else "_saved_" + slot)
    except RuntimeError as error:
        return str(error)
    return ""


def _is_output(handle: Any) -> bool:
    """An op's own output is saved without its grad_fn, and can be unpacked through the node only."""
    return handle.data is None or not handle.data.requires_grad


def read(node: LiveNode, *, probe: bool = True) -> Iterator[tuple[Save, torch.Tensor | None]]:
    """Without `probe` nothing is unpacked, which is safe inside an op but does not tell freed or modified saves."""
    if probe and type(node).__name__ == "CopySlices" and _copy_slices_freed(node):
        yield Save("slice", State.FREED), None
    for slot in slots(node.__class__):
        try:
            handles = _handles(node, slot)
        except RuntimeError:
            yield Save(slot, State.FREED), None
            continue
        hooked = any(handle.unpack_hook is not None for handle in handles)
        for handle in handles:
            if handle.unpack_hook is not None:
                yield (
                    Save(
                        slot,
                        State.FREED if isinstance(handle.unpack_hook, Released) else State.PACKED,
                    ),
                    None,
                )
                continue
            complaint = "" if hooked or not probe else _complaint(node, slot, handle)
            tensor = handle.data
            if tensor is not None:
                changed = (
                    MODIFIED_MESSAGE in complaint
                    and f"is at version {nodes.version(tensor)};" in complaint
                )
                yield _describe(slot, tensor, State.MODIFIED if changed else State.LIVE), tensor
            elif FREED_MESSAGE in complaint:
                yield Save(slot, State.FREED), None
            elif MODIFIED_MESSAGE in complaint and not CAN_PEEK:
                yield Save(slot, State.MODIFIED), None


def _describe(slot: str, tensor: torch.Tensor, state: State) -> Save:
    base = nodes.base_of(tensor)
    storage, size = nodes.storage_of(tensor)
    shape = None if tensor.is_nested else tuple(tensor.shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    is_parameter = isinstance(base, torch.nn.Parameter) or (base.requires_grad and base.is_leaf)
    return Save(slot, state, shape, storage, size, is_parameter, tensor.requires_grad, dtype)


def behind_hooks(node: LiveNode) -> tuple[list[Save], list[Save]]:
    """The tensors that pack hooks gave for the node, and the inputs of the checkpointed region that it is in."""
    packed: list[Save] = []
    inputs: list[Save] = []
    for slot in slots(node.__class__):
        with suppress(RuntimeError):  # freed
            for handle in _handles(node, slot):
                if handle.unpack_hook is not None and handle.data is not None:
                    packed += [
                        _describe(slot, tensor, State.PACKED) for tensor in _tensors_in(handle.data)
                    ]
                    kept = (
                        [] if inputs else _tensors_in(checkpoints.inputs_behind(handle.unpack_hook))
                    )
                    inputs += [_describe("input", tensor, State.PACKED) for tensor in kept]
    return packed, inputs


def _tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _copy_slices_freed(node: LiveNode) -> bool:
    """The node checks that it is whole before it looks at its gradient, so an impossible one stops it harmlessly."""
    rank = len(nodes.output_shape(node) or ())
    try:
        node(torch.empty((2,) * (rank + 1), dtype=torch.uint8, device="cpu"))
    except RuntimeError as error:
        return FREED_MESSAGE in str(error)
    return False


def settings(node: LiveNode) -> dict[str, str]:
    """What a built-in node saved apart from tensors, such as a dimension."""
    names = [name.removeprefix("_saved_") for name in dir(node) if name.startswith("_saved_")]
    found = {}
    for name in set(names).difference(slots(node.__class__)):
        with suppress(RuntimeError):
            found[name] = str(getattr(node, "_saved_" + name))
    return found


def exponent(node: LiveNode) -> Any:
    """Of a power: a number or a tensor."""
    return node._saved_exponent


def reads_saves(node: LiveNode) -> bool | None:
    """Built-in nodes always do; a custom Function only if its backward asks for them."""
    if not isinstance(node, CustomNode) or is_compiled(node):
        return True
    function = node._forward_cls  # type: ignore[attr-defined]
    return _asks_for_saves(
        function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    )


@lru_cache(maxsize=256)
def _asks_for_saves(backward: Any) -> bool | None:
    code = getattr(inspect.unwrap(backward), "__code__", None)
    if code is None or not code.co_argcount:
        return None
    context, branched, handed_on = (
        code.co_varnames[0],
        False,
        code.co_varnames[0] in code.co_cellvars,
    )
    instructions = list(dis.get_instructions(code))
    for instruction, following in pairwise(instructions):
        if instruction.argval in ("saved_tensors", "saved_variables"):
            return None if branched else True
        branched |= "JUMP" in instruction.opname or instruction.opname == "FOR_ITER"
        loaded = (
            instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        )
        if "LOAD_FAST" in instruction.opname and context in loaded:
            handed_on |= loaded[-1] != context or following.opname not in (
                "LOAD_ATTR",
                "LOAD_METHOD",
            )
    return None if handed_on else False


def is_compiled(node: LiveNode) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def donates_buffers(node: LiveNode) -> bool:
    """Whether a compiled backward overwrites its saves, and so refuses to run in a retained graph."""
    function = node._forward_cls if is_compiled(node) else None
    donated = getattr(getattr(function, "metadata", None), "bw_donated_idxs", None)
    return bool(donated) and getattr(function, "compiled_bw", None) is not None


def forward_mentions(node: LiveNode, name: str) -> bool:
    methods = (node._forward_cls.forward, node._forward_cls.setup_context)
    return any(
        name in getattr(getattr(inspect.unwrap(m), "__code__", None), "co_names", ())
        for m in methods
    )


def release(node: LiveNode, marker: Released) -> None:
    """Drops the saves that have no hooks of their own yet."""
    for slot in slots(node.__class__):
        try:
            handles = _handles(node, slot)
        except RuntimeError:
            continue
        for handle in handles:
            if handle.unpack_hook is None and handle.data is not None:
                handle.register_hooks(_drop, marker)


def release_note(node: LiveNode) -> str | None:
    """Who released the node's saves, if gradsan did."""
    for slot in slots(node.__class__):
        with suppress(RuntimeError):
            for handle in _handles(node, slot):
                if isinstance(handle.unpack_hook, Released):
                    return handle.unpack_hook.explanation
    return None


def _drop(tensor: torch.Tensor) -> None:
    return None
