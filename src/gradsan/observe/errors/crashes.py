"""From an exception that was raised outside any backward call to what the live process shows of its cause."""

import dis
import re
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, TracebackType

import torch

from gradsan._torch import nodes
from gradsan.model.events import NonFiniteOp, RequiresGrad
from gradsan.model.failures import NonFiniteInput, Refusal, Refused, Suspect, Uncaught, Unreduced
from gradsan.model.graph import op_of
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.graph.records import record_of
from gradsan.observe.heap import holders, members
from gradsan.observe.recorder import Recorder

_MOST_SUSPECTS = 2000
_WAITING = re.compile(
    r"Expected to have finished reduction.*did not receive grad for rank \d+: ([\d ]+)", re.DOTALL
)
_ABOUT_NAN = re.compile(
    r"\b(nans?|infs?|infinity|finite)\b|between 0 and 1|found invalid values", re.IGNORECASE
)


def _is_inner(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and nodes.settled_grad_fn(tensor) is not None


def _is_leaf(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and nodes.base_of(tensor).grad_fn is None


def _is_view(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and nodes.base_of(tensor) is not tensor


_REFUSALS: list[tuple[str, Refusal, Callable[[torch.Tensor], bool]]] = [
    ("leaf Variable that requires grad is being used in an in-place", "leaf", _is_leaf),
    ("is a view and is being modified inplace", "view", _is_view),
    ("is a view and its base or another view of its base has been modified", "view", _is_view),
    ("A view was created in", "view", _is_view),
    ("call numpy() on Tensor that requires grad", "numpy", lambda tensor: tensor.requires_grad),
    ("support the deepcopy protocol", "deepcopy", _is_inner),
    ("refusing to serialize non-leaf tensor", "pickle", _is_inner),
    ("Inference tensors cannot be saved", "inference", torch.Tensor.is_inference),
    ("inference tensor outside InferenceMode", "inference", torch.Tensor.is_inference),
    (
        "implicitly created only for scalar",
        "non-scalar",
        lambda tensor: tensor.requires_grad and tensor.numel() != 1,
    ),
    ("can't optimize a non-leaf Tensor", "optimizer", _is_inner),
    ("only change requires_grad flags of leaf variables", "flag", _is_inner),
    (
        "out=... arguments don't support automatic differentiation",
        "out",
        lambda tensor: tensor.requires_grad,
    ),
]


def chain(error: BaseException) -> list[BaseException]:
    """Libraries wrap errors in their own."""
    found = [error]
    while len(found) < 8 and (cause := found[-1].__cause__ or found[-1].__context__):
        found.append(cause)
    return found


def entries(error: BaseException) -> list[TracebackType]:
    """Innermost first."""
    found, entry = [], error.__traceback__
    while entry is not None:
        found.append(entry)
        entry = entry.tb_next
    return found[::-1]


def stack_of(error: BaseException) -> Stack:
    own = [entry for entry in entries(error) if stacks.is_users_frame(entry.tb_frame)][
        : stacks.DEEPEST
    ]
    return tuple(stacks.site_at(entry.tb_frame.f_code, entry.tb_lasti) for entry in own)


def users_frames(error: BaseException) -> list[FrameType]:
    frames = [entry.tb_frame for entry in entries(error)]
    own = [frame for frame in frames if stacks.is_users_frame(frame)]
    return own + (stacks.users_frames(frames[-1].f_back) if frames else [])


def describe(
    error: BaseException, recorder: Recorder, latest_nonfinite: NonFiniteOp | None
) -> Uncaught | None:
    message, stack = str(error), stack_of(error)
    for words, refusal, fits in _REFUSALS:
        if words in message:
            return Refused(stack, refusal, _suspects(error, fits, recorder))
    if waiting := _WAITING.search(message):
        owners = [
            id(members.frame_variables(entry.tb_frame).get("self")) for entry in entries(error)[:3]
        ]
        for replica in reversed(recorder.history.replicas):
            if replica.identity in owners:
                leaves, indices = list(replica.names), map(int, waiting[1].split())
                return Unreduced(stack, replica, [leaves[i] for i in indices if i < len(leaves)])
    if latest_nonfinite and _ABOUT_NAN.search(message):
        return NonFiniteInput(stack, latest_nonfinite)
    return None


def _suspects(
    error: BaseException, fits: Callable[[torch.Tensor], bool], recorder: Recorder
) -> list[Suspect]:
    found: dict[int, Suspect] = {}
    for entry in entries(error):
        if found or stacks.is_users_frame(entry.tb_frame):
            break
        for value in members.frame_variables(entry.tb_frame).values():
            if members.is_a(value, torch.Tensor) and fits(value):
                found.setdefault(id(value), _suspect(value, recorder)).is_operand = True
    heap = holders.search(users_frames(error), holders.FULL)
    for link in heap.tensors:
        if id(link.value) not in found and len(found) < _MOST_SUSPECTS and fits(link.value):
            found[id(link.value)] = _suspect(link.value, recorder)
        if (suspect := found.get(id(link.value))) and not link.is_inside(torch.optim.Optimizer):
            suspect.holders.append(heap.holder(link))
    loaded = _loaded_names(error)
    for suspect in found.values():
        suspect.is_loaded = any(holder.identifier in loaded for holder in suspect.holders)
    return list(found.values())


def _loaded_names(error: BaseException) -> set[str]:
    """The variables and attributes in the bytecode of the failed lines. A function written in C hides its operands."""
    entry = next((entry for entry in entries(error) if stacks.is_users_frame(entry.tb_frame)), None)
    if entry is None:
        return set()
    code = entry.tb_frame.f_code
    site = stacks.site_at(code, entry.tb_lasti)
    lines = range(site.line, (site.end_line or site.line) + 1)
    offsets = {
        offset
        for start, stop, line in code.co_lines()
        if line in lines
        for offset in range(start, stop)
    }
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if (
            instruction.offset in offsets
            and "LOAD" in instruction.opname
            and "CONST" not in instruction.opname
        ):
            # Since Python 3.13 one instruction can load two variables.
            loaded = (
                instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
            )
            names.update(name for name in loaded if type(name) is str)
    return names


def _suspect(tensor: torch.Tensor, recorder: Recorder) -> Suspect:
    base, history = nodes.base_of(tensor), recorder.history
    found = Suspect([], shape=() if tensor.is_nested else tuple(tensor.shape))
    node = base.grad_fn
    with suppress(RuntimeError):  # a view whose base was written to refuses to tell
        node = tensor.grad_fn
    if tensor.is_inference() and (memory := nodes.memory_of(tensor)) is not None:
        found.made = recorder.tracer.ops.inference.get(memory, ())
    elif node is not None:
        found.made, found.op = (
            record.stack if (record := record_of(node)) else (),
            op_of(node.name()),
        )
    if base.requires_grad and base.grad_fn is None:
        found.is_weight = isinstance(base, torch.nn.Parameter) or base.grad is not None
        flags = [
            flag
            for flag in history.traced(RequiresGrad)
            if flag.identity == id(base) and flag.enabled
        ]
        made = history.parameters.get(id(base)) if isinstance(base, torch.nn.Parameter) else None
        found.leaf_made = made.stack if made else flags[-1].stack if flags else ()
    return found
