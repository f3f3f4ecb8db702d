"""Reading a live tensor's version, memory and values without side effects."""

import ctypes
import gc
import math
from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch

_PLAIN_TYPES = (torch.nn.Parameter, torch.Tensor)
_C_FLOATS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_HAS_NO_MEMORY = (RuntimeError, NotImplementedError)
"""What a sparse tensor or a wrapper raises when it is asked for its storage."""


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def version(tensor: torch.Tensor) -> int:
    """It goes up with each write in place. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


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
    except _HAS_NO_MEMORY:
        return tensor._cdata, 0


def memory_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """It may be referred to weakly. The tensor may not: swap_tensors() would then refuse it."""
    try:
        return tensor.untyped_storage()
    except _HAS_NO_MEMORY:
        return None


def bytes_of(tensor: torch.Tensor) -> bytes:
    """For a contiguous tensor in the CPU's memory. It needs no NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def few_bytes_of(tensor: torch.Tensor, most: int) -> bytes | None:
    """The values of a small, ordinary tensor on the CPU, for a fraction of what any op costs."""
    if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or tensor.is_nested:
        return None
    try:
        memory = tensor.untyped_storage()
        size = tensor.nbytes
        if not 0 < size <= most or not memory.nbytes() or tensor.is_neg():
            return None
        values = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        address = values.data_ptr()
    except _HAS_NO_MEMORY:
        return None
    return ctypes.string_at(address, size) if address else None


def allows_tf32(*, cudnn: bool) -> bool:
    """Once a program has used the newer of PyTorch's two settings, reading the older one raises."""
    backend = torch.backends.cudnn if cudnn else torch.backends.cuda.matmul
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:
        return True


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which any op on a GPU would join or spoil."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_plain_data(tensor: torch.Tensor) -> bool:
    """Whether its values can be read."""
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    if type(tensor) not in _PLAIN_TYPES or tensor.layout is not torch.strided:
        return False
    if tensor.is_meta or tensor.is_nested:
        return False
    # FSDP gives back the memory of a sharded parameter, and reading it then crashes.
    return storage_of(tensor)[1] > 0


def local_values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The values that this process holds, if they can be read: of a DTensor, its shard."""
    if tensor is None:
        return None
    local: Any = tensor
    if type(tensor) not in _PLAIN_TYPES and is_dtensor(tensor):
        local = local._local_tensor
    return local if has_plain_data(local) else None


def is_dtensor(tensor: torch.Tensor) -> bool:
    """By name, since importing the class takes seconds."""
    return any(kind.__name__ == "DTensor" for kind in type(tensor).__mro__)


def is_finite_loss(loss: object) -> bool:
    """It is taken to be, unless it is one float on the CPU: reading a GPU's would wait for it.

    This runs in every step. item() would cost three times as much, and show in the user's profiles.
    """
    if type(loss) is not torch.Tensor or torch._C._len_torch_function_stack():
        return True
    if not loss.is_cpu or loss.ndim:
        return True
    c_float = _C_FLOATS.get(loss.dtype)
    if c_float is None:
        return True
    address = loss.data_ptr()
    return not address or math.isfinite(c_float.from_address(address).value)


def python_tensors() -> list[torch.Tensor]:
    """All tensors that Python has an object for. No node leads back to its output tensor."""
    kinds = [torch.Tensor]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(map(id, kinds))  # not every class can be hashed
    everything = gc.get_objects()
    is_tensor = map(wanted.__contains__, map(id, map(type, everything)))
    return list(compress(everything, is_tensor))
