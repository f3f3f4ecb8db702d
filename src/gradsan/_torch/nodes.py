"""Reading the live nodes of PyTorch's graph without side effects.

A node that Python has seen is destroyed recursively, which overflows the C stack if its graph is
deep. So such a node is pinned: a tuple of its inputs is put into its metadata. They are then freed
by Python's deallocator, which unwinds deep structures in stages.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch

from gradsan._torch.tensor_info import base_of, version
from gradsan.model.graph import Shape

LiveNode = Any
"""A node of PyTorch's graph. Its classes share no base that declares what is read here."""
Edges = tuple[tuple[LiveNode, int], ...]
"""For each input of an op: the node that made it, or None, and which of its outputs it was."""

ACCUMULATE_GRAD: type[Any] = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
"""The class of a leaf's node, which adds the gradient to .grad."""
CustomNode = torch.autograd.function.BackwardCFunction
KNOWS_FORMS = hasattr(ACCUMULATE_GRAD, "_input_metadata")
"""Whether a node tells the shapes of its outputs, as it does from torch 2.5 on."""
next_sequence: Callable[[], int] = getattr(torch._C._autograd, "_get_sequence_nr", int)
"""The sequence number that this thread's next node will get."""

_PIN = "gradsan.next"
_SHALLOW = 200
"""So many nodes can die recursively on any stack. Pinning would double the memory they take."""
_STEP_FUNCTIONS = ("Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc")
_COMPARISONS = ("Gt", "Ge", "Lt", "Le", "Eq", "Ne")
_MAY_BE_FLAT = frozenset(
    {f"{op}Backward{overload}" for op in _STEP_FUNCTIONS + _COMPARISONS for overload in (0, 1)}
    | {"SoftmaxBackward0", "LogSoftmaxBackward0", "DivBackward2", "DivBackward3"}
)


def edges(node: LiveNode) -> Edges:
    """It also pins the node."""
    inputs: Edges = node.next_functions
    node.metadata[_PIN] = inputs
    return inputs


def inputs_of(node: LiveNode) -> list[LiveNode]:
    return [other for other, _ in edges(node) if other is not None]


def without_leaves(some: Iterable[LiveNode]) -> list[LiveNode]:
    return [node for node in some if type(node) is not ACCUMULATE_GRAD]


def walk(roots: Iterable[LiveNode], limit: int | None = None) -> dict[LiveNode, int] | None:
    """Numbers the nodes under the roots, breadth first. None if there are more than `limit`."""
    queue = list(dict.fromkeys(roots))
    numbers = {node: index for index, node in enumerate(queue)}
    visited_edges: list[Edges] = []
    shared = set()
    levels = 0
    end_of_level = 0
    is_whole = True
    for node in queue:
        if len(visited_edges) == end_of_level:
            levels += 1
            end_of_level = len(queue)
        inputs = node.next_functions
        visited_edges.append(inputs)
        for other, _ in inputs:
            if other is None:
                continue
            if other not in numbers:
                numbers[other] = len(queue)
                queue.append(other)
            elif type(other) is not ACCUMULATE_GRAD:
                shared.add(other)
        if limit is not None and len(queue) > limit:
            is_whole = False
            break
    # A path goes down level by level, except where it comes to a node that is shared.
    greatest_depth = min(len(queue), levels * (len(shared) + 1))
    if greatest_depth > _SHALLOW or not is_whole:
        for node, inputs in zip(queue, visited_edges, strict=False):
            node.metadata[_PIN] = inputs
    return numbers if is_whole else None


def sequence(node: LiveNode) -> int:
    """Each thread numbers the nodes that it makes. The engine runs higher numbers first."""
    return int(node._sequence_nr())


def top_sequence(outputs: Iterable[Any]) -> int:
    """No node under these outputs has a higher sequence number, leaves apart."""
    top = 0
    with torch._C.DisableTorchFunction():
        for output in outputs:
            root = output.grad_fn if isinstance(output, torch.Tensor) else output.node
            if root is not None:
                top = max(top, root._sequence_nr())
    return top


def running_node() -> LiveNode | None:
    return torch._C._current_autograd_node()


def output_forms(node: LiveNode) -> list[Any]:
    """Shape, dtype and device of each output of the forward op."""
    return list(node._input_metadata)


def output_shape(node: LiveNode) -> Shape | None:
    try:
        shape = tuple(node._input_metadata[0].shape)
    except (AttributeError, IndexError, RuntimeError):  # no outputs, or a nested tensor
        return None
    return None if torch.SymInt in map(type, shape) else shape


def output_bytes(node: LiveNode, index: int) -> int:
    try:
        form = node._input_metadata[index]
        return int(math.prod(form.shape) * form.dtype.itemsize)
    except (AttributeError, IndexError, RuntimeError):  # torch 2.4, or a nested tensor
        return 0


def flat_among(some: list[LiveNode]) -> list[LiveNode]:
    candidates = {kind for kind in set(map(type, some)) if kind.__name__ in _MAY_BE_FLAT}
    if not candidates:
        return []
    return [node for node in some if type(node) in candidates and is_flat(node)]


def is_flat(node: LiveNode) -> bool:
    """Whether the derivative of its op is zero everywhere."""
    name = type(node).__name__
    if name not in _MAY_BE_FLAT:
        return False
    if name.endswith("SoftmaxBackward0"):
        return _is_softmax_of_one_value(node)
    if name.startswith("Sgn"):
        return KNOWS_FORMS and not node._input_metadata[0].dtype.is_complex
    if name.startswith("Div"):
        return node._saved_rounding_mode is not None
    return True


def _is_softmax_of_one_value(node: LiveNode) -> bool:
    shape = output_shape(node)
    if shape is None:
        return False
    dimension = node._saved_dim
    if dimension >= 2**63:  # a negative dimension is read back as unsigned
        dimension -= 2**64
    return not shape or shape[dimension] == 1


class _Use(torch.autograd.Function):
    """Leads to a leaf's node with no op on it. PyTorch's way takes a view, which may not exist."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu", dtype=torch.float32)


def node_of(value: Any) -> LiveNode | None:
    """The node that receives the gradient of a tensor or GradientEdge."""
    if not isinstance(value, torch.Tensor):
        return getattr(value, "node", None)
    if value.grad_fn is not None or not value.requires_grad:
        return value.grad_fn
    try:
        with torch.enable_grad():
            stand_in: Any
            if value.is_nested and value.layout is torch.strided:  # no Function can take one
                stand_in = value.clone()
            else:
                stand_in = _Use.apply(value)  # type: ignore[no-untyped-call]
        return stand_in.grad_fn.next_functions[0][0]
    except (AttributeError, RuntimeError):  # a leaf of torch.func, or in inference mode
        return None


def nodes_of(values: Iterable[Any]) -> list[LiveNode]:
    """The nodes of those values that have one."""
    return [node for node in map(node_of, values) if node is not None]


def settled_grad_fn(tensor: torch.Tensor) -> LiveNode | None:
    """Reading the grad_fn of a view that was written to makes a node, so its base's stands in."""
    if version(tensor):
        tensor = base_of(tensor)
    return tensor.grad_fn


def graph_of(tensor: torch.Tensor) -> LiveNode | None:
    """The node that made a tensor, or None for a leaf or a constant."""
    return settled_grad_fn(tensor) if tensor.requires_grad else None


def function_of(node: LiveNode) -> type[torch.autograd.Function] | None:
    return node._forward_cls if isinstance(node, CustomNode) else None  # type: ignore[attr-defined]


def outputs_on_context(node: LiveNode) -> list[str]:
    """The attributes of a custom Function's ctx that hold its own outputs."""
    if not isinstance(node, CustomNode):
        return []
    names = []
    for name, value in vars(node).items():
        if isinstance(value, torch.Tensor) and value.grad_fn is node:
            names.append(name)
    return names


def forward_code(node: LiveNode) -> CodeType | None:
    """The code of the method of a custom Function that fills its ctx."""
    function = node._forward_cls
    has_setup = function.setup_context is not torch.autograd.Function.setup_context
    method = function.setup_context if has_setup else function.forward
    return getattr(inspect.unwrap(method), "__code__", None)


def backward_of(function: Any) -> Any:
    """A custom Function may define it under either of two names."""
    has_vjp = function.vjp is not torch.autograd.Function.vjp
    return inspect.unwrap(function.vjp if has_vjp else function.backward)


def has_foreign_functions() -> bool:
    """Whether anything but PyTorch and gradsan has defined a custom Function."""
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return any(not str(kind.__module__).startswith(("torch.", "gradsan.")) for kind in kinds)
