"""What the live process shows of the cause of an exception from outside any backward call."""

import dis
import re
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, TracebackType

import torch

from gradsan._torch import nodes, tensor_info
from gradsan.model.events import NonFiniteOp, Replica, RequiresGrad
from gradsan.model.failures import NonFiniteInput, Refusal, Refused, Suspect, Uncaught, Unreduced
from gradsan.model.graph import op_of
from gradsan.model.history import History
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.graph.records import stack_of as stack_of_node
from gradsan.observe.heap import holders, members, operands
from gradsan.observe.recorder import Recorder

_MOST_SUSPECTS = 2000
"""Describing each tensor of a whole replay buffer would take seconds."""
_MOST_CAUSES = 8
"""An error can be among its own causes."""
_WAITING = re.compile(
    r"Expected to have finished reduction.*did not receive grad for rank \d+: ([\d ]+)", re.DOTALL
)
_ABOUT_NAN = re.compile(
    r"\b(nans?|infs?|infinity|finite)\b|between 0 and 1|found invalid values", re.IGNORECASE
)


def _is_inner(tensor: torch.Tensor) -> bool:
    return nodes.graph_of(tensor) is not None


def _requires_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad


def _is_not_scalar(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.numel() != 1


def _is_leaf(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor_info.base_of(tensor).grad_fn is None


def _is_view(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor_info.base_of(tensor) is not tensor


_REFUSALS: list[tuple[str, Refusal, Callable[[torch.Tensor], bool]]] = [
    ("leaf Variable that requires grad is being used in an in-place", "leaf", _is_leaf),
    ("is a view and is being modified inplace", "view", _is_view),
    ("is a view and its base or another view of its base has been modified", "view", _is_view),
    ("A view was created in", "view", _is_view),
    ("call numpy() on Tensor that requires grad", "numpy", _requires_grad),
    ("support the deepcopy protocol", "deepcopy", _is_inner),
    ("refusing to serialize non-leaf tensor", "pickle", _is_inner),
    ("Inference tensors cannot be saved", "inference", torch.Tensor.is_inference),
    ("inference tensor outside InferenceMode", "inference", torch.Tensor.is_inference),
    ("implicitly created only for scalar", "non-scalar", _is_not_scalar),
    ("can't optimize a non-leaf Tensor", "optimizer", _is_inner),
    ("only change requires_grad flags of leaf variables", "flag", _is_inner),
    ("out=... arguments don't support automatic differentiation", "out", _requires_grad),
]
"""Words of PyTorch's message, what it refused, and the test for a tensor that could be meant."""


def chain(error: BaseException) -> list[BaseException]:
    """The error and its causes, since libraries wrap errors in their own."""
    errors = [error]
    while len(errors) < _MOST_CAUSES:
        cause = errors[-1].__cause__ or errors[-1].__context__
        if not cause:
            break
        errors.append(cause)
    return errors


def entries(error: BaseException) -> list[TracebackType]:
    """Of its traceback, innermost first."""
    outermost_first = []
    entry = error.__traceback__
    while entry is not None:
        outermost_first.append(entry)
        entry = entry.tb_next
    return outermost_first[::-1]


def _users_entries(error: BaseException) -> list[TracebackType]:
    return [entry for entry in entries(error) if stacks.is_users_frame(entry.tb_frame)]


def stack_of(error: BaseException) -> Stack:
    users = _users_entries(error)[: stacks.DEEPEST]
    return tuple(stacks.site_at(entry.tb_frame.f_code, entry.tb_lasti) for entry in users)


def users_frames(error: BaseException) -> list[FrameType]:
    """The frames of the traceback, and then those above the place where it was caught."""
    if error.__traceback__ is None:
        return []
    frames = [entry.tb_frame for entry in _users_entries(error)]
    return frames + stacks.users_frames(error.__traceback__.tb_frame.f_back)


def describe(
    error: BaseException, recorder: Recorder, latest_nonfinite: NonFiniteOp | None
) -> Uncaught | None:
    message = str(error)
    stack = stack_of(error)
    for words, refusal, fits in _REFUSALS:
        if words in message:
            return Refused(stack, refusal, _suspects(error, fits, recorder))
    waiting = _WAITING.search(message)
    if waiting and (replica := _replica_that_raised(error, recorder)):
        leaves = list(replica.names)
        indices = map(int, waiting[1].split())
        return Unreduced(stack, replica, [leaves[i] for i in indices if i < len(leaves)])
    if latest_nonfinite and _ABOUT_NAN.search(message):
        return NonFiniteInput(stack, latest_nonfinite)
    return None


def _replica_that_raised(error: BaseException, recorder: Recorder) -> Replica | None:
    by_identity = {replica.identity: replica for replica in recorder.history.replicas}
    for entry in entries(error):
        running = id(members.frame_variables(entry.tb_frame).get("self"))
        if running in by_identity:
            return by_identity[running]
    return None


def _suspects(
    error: BaseException, fits: Callable[[torch.Tensor], bool], recorder: Recorder
) -> list[Suspect]:
    """The tensors that the error could be about, since PyTorch's message does not say."""
    suspects: dict[int, Suspect] = {}
    for tensor in _operands(error, fits):
        suspects[id(tensor)] = _suspect(tensor, recorder)
        suspects[id(tensor)].is_operand = True
    heap = holders.search(users_frames(error), holders.FULL)
    for link in heap.tensors:
        key = id(link.value)
        if key not in suspects and len(suspects) < _MOST_SUSPECTS and fits(link.value):
            suspects[key] = _suspect(link.value, recorder)
        if key in suspects and not link.is_inside(torch.optim.Optimizer):
            suspects[key].holders.append(heap.holder(link))
    loaded = _loaded_names(error)
    for suspect in suspects.values():
        suspect.is_loaded = any(holder.identifier in loaded for holder in suspect.holders)
    return list(suspects.values())


def _operands(error: BaseException, fits: Callable[[torch.Tensor], bool]) -> list[torch.Tensor]:
    """The fitting tensors of the innermost frame of a library that has any."""
    for entry in entries(error):
        if stacks.is_users_frame(entry.tb_frame):
            break
        values = members.frame_variables(entry.tb_frame).values()
        tensors = [value for value in values if members.is_a(value, torch.Tensor) and fits(value)]
        if tensors:
            return tensors
    return []


def _loaded_names(error: BaseException) -> set[str]:
    """The variables and attributes that the failed lines read. A C function hides its operands."""
    users = _users_entries(error)
    if not users:
        return set()
    code = users[0].tb_frame.f_code
    site = stacks.site_at(code, users[0].tb_lasti)
    lines = range(site.line, (site.end_line or site.line) + 1)
    offsets: set[int] = set()
    for start, stop, line in code.co_lines():
        if line in lines:
            offsets.update(range(start, stop))
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        loads_a_name = "LOAD" in instruction.opname and "CONST" not in instruction.opname
        if loads_a_name and instruction.offset in offsets:
            names.update(name for name in operands.names_in(instruction) if type(name) is str)
    return names


def _suspect(tensor: torch.Tensor, recorder: Recorder) -> Suspect:
    suspect = Suspect([], shape=() if tensor.is_nested else tuple(tensor.shape))
    base = tensor_info.base_of(tensor)
    node = base.grad_fn
    with suppress(RuntimeError):  # a view whose base was written to refuses to tell
        node = tensor.grad_fn
    if tensor.is_inference() and (memory := tensor_info.memory_of(tensor)) is not None:
        suspect.made = recorder.tracer.ops.inference.get(memory, ())
    elif node is not None:
        suspect.made = stack_of_node(node)
        suspect.op = op_of(node.name())
    if base.requires_grad and base.grad_fn is None:
        suspect.is_weight = isinstance(base, torch.nn.Parameter) or base.grad is not None
        suspect.leaf_made = _where_it_became_a_leaf(base, recorder.history)
    return suspect


def _where_it_became_a_leaf(leaf: torch.Tensor, history: History) -> Stack:
    if isinstance(leaf, torch.nn.Parameter) and id(leaf) in history.parameters:
        return history.parameters[id(leaf)].stack
    for flag in reversed(history.traced(RequiresGrad)):
        if flag.identity == id(leaf) and flag.enabled:
            return flag.stack
    return ()
