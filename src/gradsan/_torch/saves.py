"""The tensors that a node saved: their state, and releasing them."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NoReturn

import torch

from gradsan._torch import checkpoints, nodes, old_saves, tensor_info
from gradsan._torch.nodes import CustomNode, LiveNode
from gradsan.model.graph import Save, State

FREED_MESSAGE = "backward through the graph a second time"
MODIFIED_MESSAGE = old_saves.MODIFIED_MESSAGE
_SAVED_TENSOR = torch._C._autograd.SavedTensor
CAN_PEEK = hasattr(_SAVED_TENSOR, "data") and hasattr(_SAVED_TENSOR, "unpack_hook")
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
        if isinstance(node, CustomNode):
            node.saved_tensors  # noqa: B018
        elif hasattr(handle, "unpack") and not _is_output(handle):
            handle.unpack()
        else:
            getattr(node, "_saved_" + slot)
    except RuntimeError as error:
        return str(error)
    return ""


def _is_output(handle: Any) -> bool:
    """An op's own output is saved without its grad_fn, and only the node can unpack it."""
    return handle.data is None or not handle.data.requires_grad


def read(node: LiveNode, *, probe: bool = True) -> Iterator[tuple[Save, torch.Tensor | None]]:
    """Each save, with its tensor if that is at hand. No hook is run, so nothing is recomputed.

    Only unpacking tells whether a save was freed or modified, and `probe` does that. It is not safe
    inside an op.
    """
    if probe and type(node).__name__ == "CopySlices" and _copy_slices_freed(node):
        yield Save("slice", State.FREED), None
    for slot in slots(node.__class__):
        try:
            handles = _handles(node, slot)
        except RuntimeError:
            yield Save(slot, State.FREED), None
            continue
        # A list is unpacked as a whole, which would run the hook of any tensor in it.
        may_unpack = probe and all(handle.unpack_hook is None for handle in handles)
        for handle in handles:
            if isinstance(handle.unpack_hook, Released):
                yield Save(slot, State.FREED), None
            elif handle.unpack_hook is not None:
                yield Save(slot, State.PACKED), None
            else:
                complaint = _complaint(node, slot, handle) if may_unpack else ""
                save = _save_without_hook(slot, handle.data, complaint)
                if save:
                    yield save, handle.data


def _save_without_hook(slot: str, tensor: torch.Tensor | None, complaint: str) -> Save | None:
    """None if the op had no need to fill the slot."""
    is_modified = MODIFIED_MESSAGE in complaint
    if tensor is not None:
        # The complaint may be about another tensor of the same list.
        if is_modified and f"is at version {tensor_info.version(tensor)};" in complaint:
            return _describe(slot, tensor, State.MODIFIED)
        return _describe(slot, tensor, State.LIVE)
    if FREED_MESSAGE in complaint:
        return Save(slot, State.FREED)
    if is_modified and not CAN_PEEK:
        return Save(slot, State.MODIFIED)
    return None


def _describe(slot: str, tensor: torch.Tensor, state: State) -> Save:
    base = tensor_info.base_of(tensor)
    storage, size = tensor_info.storage_of(tensor)
    shape = None if tensor.is_nested else tuple(tensor.shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    is_parameter = isinstance(base, torch.nn.Parameter) or (base.requires_grad and base.is_leaf)
    return Save(slot, state, shape, storage, size, is_parameter, tensor.requires_grad, dtype)


def _living_handles(node: LiveNode) -> Iterator[tuple[str, Any]]:
    """Each handle with its slot, other than those of lists that were freed."""
    for slot in slots(node.__class__):
        try:
            handles = _handles(node, slot)
        except RuntimeError:
            continue
        for handle in handles:
            yield slot, handle


def behind_hooks(node: LiveNode) -> tuple[list[Save], list[Save]]:
    """What pack hooks gave for the node, and the inputs of the checkpointed region it is in."""
    packed: list[Save] = []
    inputs: list[Save] = []
    for slot, handle in _living_handles(node):
        if handle.unpack_hook is None or handle.data is None:
            continue
        for tensor in _tensors_in(handle.data):
            packed.append(_describe(slot, tensor, State.PACKED))
        if not inputs:
            with suppress(RuntimeError):  # they were freed
                for tensor in _tensors_in(checkpoints.inputs_behind(handle.unpack_hook)):
                    inputs.append(_describe("input", tensor, State.PACKED))
    return packed, inputs


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)


def _copy_slices_freed(node: LiveNode) -> bool:
    """It is run on an impossible gradient, which stops it just after it has checked its saves."""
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
    return _asks_for_saves(nodes.backward_of(nodes.function_of(node)))


@lru_cache(maxsize=256)
def _asks_for_saves(backward: Any) -> bool | None:
    """Judged by the bytecode. None if it may ask on some branch, or hands its ctx to other code."""
    code = getattr(backward, "__code__", None)
    if code is None or not code.co_argcount:
        return None
    context = code.co_varnames[0]
    has_branched = False
    is_handed_on = context in code.co_cellvars
    for instruction, following in pairwise(dis.get_instructions(code)):
        if instruction.argval in ("saved_tensors", "saved_variables"):
            return None if has_branched else True
        if "JUMP" in instruction.opname or instruction.opname == "FOR_ITER":
            has_branched = True
        if _hands_on(context, instruction, following):
            is_handed_on = True
    return None if is_handed_on else False


def _hands_on(variable: str, instruction: dis.Instruction, following: dis.Instruction) -> bool:
    """Whether it loads the variable for anything but reading an attribute."""
    argument = instruction.argval
    loaded = argument if isinstance(argument, tuple) else (argument,)  # 3.13 may load two at once
    if "LOAD_FAST" not in instruction.opname or variable not in loaded:
        return False
    return loaded[-1] != variable or following.opname not in ("LOAD_ATTR", "LOAD_METHOD")


def is_compiled(node: LiveNode) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def donates_buffers(node: LiveNode) -> bool:
    """Whether a compiled backward overwrites its saves, and so refuses a retained graph."""
    if not is_compiled(node):
        return False
    function = node._forward_cls
    donated = getattr(getattr(function, "metadata", None), "bw_donated_idxs", None)
    return bool(donated) and getattr(function, "compiled_bw", None) is not None


def forward_mentions(node: LiveNode, name: str) -> bool:
    for method in (node._forward_cls.forward, node._forward_cls.setup_context):
        code = getattr(inspect.unwrap(method), "__code__", None)
        if code is not None and name in code.co_names:
            return True
    return False


def release(node: LiveNode, marker: Released) -> None:
    """Drops the saves that have no hooks of their own yet."""
    for _, handle in _living_handles(node):
        if handle.unpack_hook is None and handle.data is not None:
            handle.register_hooks(_drop, marker)


def release_note(node: LiveNode) -> str | None:
    """Who released the node's saves, if gradsan did."""
    for _, handle in _living_handles(node):
        if isinstance(handle.unpack_hook, Released):
            return handle.unpack_hook.explanation
    return None


def _drop(tensor: torch.Tensor) -> None:
    return None
