"""Reading live nodes and tensors without side effects."""

import ctypes
import gc
import inspect
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from types import CodeType
from typing import Any

import torch

from gradsan.model.graph import Shape

LiveNode = Any
"""A node of PyTorch's graph. Its classes share no base that declares what is read here."""

ACCUMULATE_GRAD: type[Any] = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
CustomNode = torch.autograd.function.BackwardCFunction
KNOWS_FORMS = hasattr(ACCUMULATE_GRAD, "_input_metadata")
"""Whether a node tells the shapes of its outputs, as it does from torch 2.5 on."""
_PIN = "gradsan.next"
_SHALLOW = 200
"""So many nodes can die recursively on any stack. Pinning them would double what a graph that is kept costs."""
_FLAT_OPS = ("Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc", "Gt", "Ge", "Lt", "Le", "Eq", "Ne")
_MAY_BE_FLAT = frozenset(f"{op}Backward{overload}" for op in _FLAT_OPS for overload in (0, 1))
_MAY_BE_FLAT |= {"SoftmaxBackward0", "LogSoftmaxBackward0", "DivBackward2", "DivBackward3"}
_FLOATS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_PLAIN_TYPES = (torch.nn.Parameter, torch.Tensor)
hidden_from_modes = torch._C.DisableTorchFunction


_collector_paused_by: set[int] = set()


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides what gradsan reads from subclasses, modes and the profiler, and keeps the collector out of long walks."""
    collecting, profiling = gc.isenabled(), torch._C._autograd._profiler_enabled()
    if collecting:
        _collector_paused_by.add(threading.get_ident())
        gc.disable()
    if profiling:
        torch._C._autograd._enable_record_function(False)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        if profiling:
            torch._C._autograd._enable_record_function(True)
        if collecting:
            gc.enable()
            _collector_paused_by.discard(threading.get_ident())


def _resume_collector() -> None:
    """In a forked child, the thread that would have done so is gone."""
    if _collector_paused_by - {threading.get_ident()}:
        _collector_paused_by.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collector)


def edges(node: LiveNode) -> tuple[tuple[LiveNode, int], ...]:
    # A node that Python has seen is destroyed recursively, which overflows the C stack on deep graphs.
    # Holding its inputs in a tuple hands that to Python's deallocator, which unwinds in stages.
    found: tuple[tuple[LiveNode, int], ...] = node.next_functions
    node.metadata[_PIN] = found
    return found


def walk(roots: Iterable[LiveNode], limit: int | None = None) -> dict[LiveNode, int] | None:
    """Numbers the nodes under the roots, breadth first; None if there are more than `limit`."""
    queue = list(dict.fromkeys(roots))
    numbers = {node: i for i, node in enumerate(queue)}
    found_edges: list[tuple[tuple[LiveNode, int], ...]] = []
    shared = set()
    levels = level_end = 0
    for node in queue:
        if len(found_edges) == level_end:
            levels, level_end = levels + 1, len(queue)
        found_edges.append(below := node.next_functions)
        for other, _ in below:
            if other is None:
                continue
            if other not in numbers:
                numbers[other] = len(queue)
                queue.append(other)
            elif type(other) is not ACCUMULATE_GRAD:
                shared.add(other)
        if limit is not None and len(queue) > limit:
            break
    is_whole = limit is None or len(queue) <= limit
    # A way down leaves the order of the levels only where it comes to a shared node.
    greatest_depth = min(len(queue), levels * (len(shared) + 1))
    if greatest_depth > _SHALLOW or not is_whole:
        for node, below in zip(queue, found_edges, strict=False):
            node.metadata[_PIN] = below  # as in edges()
    return numbers if is_whole else None


def sequence(node: LiveNode) -> int:
    return int(node._sequence_nr())


def top_sequence(outputs: Iterable[Any]) -> int:
    """No node under these outputs has a higher sequence number, leaves apart."""
    top = 0
    with torch._C.DisableTorchFunction():
        for output in outputs:
            root = output.grad_fn if isinstance(output, torch.Tensor) else output.node
            if root is not None and (number := root._sequence_nr()) > top:
                top = number
    return top


next_sequence: Callable[[], int] = getattr(torch._C._autograd, "_get_sequence_nr", int)


def output_forms(node: LiveNode) -> list[Any]:
    """Shape, dtype and device of each output of the forward op."""
    return list(node._input_metadata)


def output_shape(node: LiveNode) -> Shape | None:
    try:
        shape = tuple(node._input_metadata[0].shape)
        return None if shape and torch.SymInt in map(type, shape) else shape
    except (AttributeError, IndexError, RuntimeError):  # no outputs, or a nested tensor
        return None


def output_bytes(node: LiveNode, index: int) -> int:
    try:
        form = node._input_metadata[index]
        return int(math.prod(form.shape) * form.dtype.itemsize)
    except (AttributeError, IndexError, RuntimeError):  # torch 2.4, or a nested tensor
        return 0


def flat_among(some: list[LiveNode]) -> list[LiveNode]:
    kinds = {kind for kind in set(map(type, some)) if kind.__name__ in _MAY_BE_FLAT}
    return [node for node in some if type(node) in kinds and is_flat(node)] if kinds else []


def is_flat(node: LiveNode) -> bool:
    """Whether the derivative of its op is zero everywhere."""
    name = type(node).__name__
    if name not in _MAY_BE_FLAT:
        return False
    if name.endswith("SoftmaxBackward0"):
        shape, dim = output_shape(node), node._saved_dim
        return shape is not None and (not shape or shape[dim if dim < 2**63 else dim - 2**64] == 1)
    if name.startswith("Sgn"):
        return KNOWS_FORMS and not node._input_metadata[0].dtype.is_complex
    return not name.startswith("Div") or node._saved_rounding_mode is not None


class _Use(torch.autograd.Function):
    """Leads to a leaf's node without an op on the leaf. PyTorch's own way takes a view, which some layouts lack."""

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
            is_plain_nested = (
                value.is_nested and value.layout is torch.strided
            )  # a Function cannot take one
            stand_in: Any = value.clone() if is_plain_nested else _Use.apply(value)  # type: ignore[no-untyped-call]
        return stand_in.grad_fn.next_functions[0][0]
    except (AttributeError, RuntimeError):  # a leaf of torch.func, or in inference mode
        return None


def nodes_of(values: Iterable[Any]) -> list[LiveNode]:
    """The nodes of those values that have one."""
    return [node for node in map(node_of, values) if node is not None]


def without_leaves(some: Iterable[LiveNode]) -> list[LiveNode]:
    return [node for node in some if type(node) is not ACCUMULATE_GRAD]


def inputs_of(node: LiveNode) -> list[LiveNode]:
    return [other for other, _ in edges(node) if other is not None]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def settled_grad_fn(tensor: torch.Tensor) -> LiveNode | None:
    """Reading the grad_fn of a view whose base was written to makes a node, so the base's stands in for it."""
    return (base_of(tensor) if version(tensor) else tensor).grad_fn


def graph_of(tensor: torch.Tensor) -> LiveNode | None:
    """The node that made a tensor, or None for a leaf or a constant."""
    return settled_grad_fn(tensor) if tensor.requires_grad else None


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def gradient_stamps(leaves: Iterable[torch.Tensor]) -> dict[int, tuple[int, int] | None]:
    """By the id of each leaf, the id and the version of its .grad. Other tensors are left out."""
    stamps: dict[int, tuple[int, int] | None] = {}
    for leaf in leaves:
        if not leaf.is_leaf:
            continue
        gradient = leaf.grad
        try:
            stamps[id(leaf)] = None if gradient is None else (id(gradient), gradient._version)
        except RuntimeError:  # it was made in inference mode
            stamps[id(leaf)] = id(gradient), 0
    return stamps


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The identity and the size in bytes of the memory behind a tensor."""
    try:
        storage = tensor.untyped_storage()
        return storage._cdata, storage.nbytes()
    except (
        RuntimeError,
        NotImplementedError,
    ):  # sparse tensors and wrappers have none of their own
        return tensor._cdata, 0


def memory_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Unlike a tensor, it can be referred to weakly without torch.utils.swap_tensors refusing the tensor."""
    try:
        return tensor.untyped_storage()
    except (
        RuntimeError,
        NotImplementedError,
    ):  # sparse tensors and wrappers have none of their own
        return None


def bytes_of(tensor: torch.Tensor) -> bytes:
    """For a contiguous tensor in the CPU's memory. It needs no NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def few_bytes_of(tensor: torch.Tensor, most: int) -> bytes | None:
    """The values of a small, ordinary tensor in the CPU's memory, for a fraction of what any op on it costs."""
    if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or tensor.is_nested:
        return None
    try:
        memory = tensor.untyped_storage()
        size = tensor.nbytes
        if not 0 < size <= most or not memory.nbytes() or tensor.is_neg():
            return None
        values = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        address = values.data_ptr()
    except (
        RuntimeError,
        NotImplementedError,
    ):  # sparse tensors and wrappers have no memory of their own
        return None
    return ctypes.string_at(address, size) if address else None


def allows_tf32(*, cudnn: bool) -> bool:
    """Once a program has used the newer of PyTorch's two settings, reading the older one raises."""
    try:
        return bool(
            torch.backends.cudnn.allow_tf32 if cudnn else torch.backends.cuda.matmul.allow_tf32
        )
    except RuntimeError:
        return True


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which any op on a GPU would join or spoil."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_plain_data(tensor: torch.Tensor) -> bool:
    """Whether the values can be read. Reading a sharded parameter whose memory was given back crashes."""
    if (
        tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    ):  # a read would join the CUDA graph, or spoil it
        return False
    plain = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided
    return plain and not tensor.is_meta and not tensor.is_nested and storage_of(tensor)[1] > 0


def local_values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The values that this process holds, if they can be read: of a DTensor, its shard."""
    if tensor is None:
        return None
    if type(tensor) in _PLAIN_TYPES:
        return tensor if has_plain_data(tensor) else None
    is_sharded = any(
        kind.__name__ == "DTensor" for kind in type(tensor).__mro__
    )  # importing it takes seconds
    local: torch.Tensor = tensor._local_tensor if is_sharded else tensor  # type: ignore[attr-defined]
    return local if has_plain_data(local) else None


def is_finite_loss(loss: object) -> bool:
    """It is taken to be, unless it is one float in the CPU's memory: reading a GPU's would wait for it.

    This runs in every step. item() would cost three times as much, and show in the user's modes and profiles.
    """
    if (
        type(loss) is not torch.Tensor
        or torch._C._len_torch_function_stack()
        or not loss.is_cpu
        or loss.ndim
    ):
        return True
    number = _FLOATS.get(loss.dtype)
    address = loss.data_ptr() if number else 0
    return not (number and address) or math.isfinite(number.from_address(address).value)


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def outputs_on_context(node: LiveNode) -> list[str]:
    """The attributes of a custom Function's ctx that hold its own outputs."""
    stored = vars(node) if isinstance(node, CustomNode) else {}
    return [
        name
        for name, value in stored.items()
        if isinstance(value, torch.Tensor) and value.grad_fn is node
    ]


def forward_code(node: LiveNode) -> CodeType | None:
    function = node._forward_cls
    has_setup = function.setup_context is not torch.autograd.Function.setup_context
    return getattr(
        inspect.unwrap(function.setup_context if has_setup else function.forward), "__code__", None
    )


def function_of(node: LiveNode) -> type[torch.autograd.Function] | None:
    return node._forward_cls if isinstance(node, CustomNode) else None  # type: ignore[attr-defined]


def has_foreign_functions() -> bool:
    """Whether anything but PyTorch and gradsan has defined a custom Function."""
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return any(not str(kind.__module__).startswith(("torch.", "gradsan.")) for kind in kinds)


def python_tensors() -> list[torch.Tensor]:
    """All tensors that Python has an object for. A node does not lead back to its output, so this is the only way."""
    kinds = [torch.Tensor]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(map(id, kinds))  # not every class can be hashed
    everything = gc.get_objects()
    is_tensor = map(wanted.__contains__, map(id, map(type, everything)))
    return list(compress(everything, is_tensor))


def running_node() -> LiveNode | None:
    return torch._C._current_autograd_node()


def buffer_names(attributes: dict[str, Any]) -> set[str]:
    """Of a module with this `__dict__`."""
    return set(attributes.get("_buffers", ()))


def is_hook_table(attribute: str) -> bool:
    """Of a module. Their keys count all the hooks of the process."""
    return attribute.startswith("_") and "_hooks" in attribute


def module_members(attributes: dict[str, Any]) -> list[tuple[str, Any]]:
    """What a module with this `__dict__` holds, under the names that its user writes."""
    own, layers = module_contents(attributes)
    return [*own, *layers.items()]


def module_contents(attributes: dict[str, Any]) -> tuple[list[tuple[str, Any]], dict[str, Any]]:
    """The same, with its layers apart."""
    others = attributes.copy()
    parameters = others.pop("_parameters", {})
    buffers = others.pop("_buffers", {})
    layers = others.pop("_modules", {})
    return [*others.items(), *parameters.items(), *buffers.items()], layers
