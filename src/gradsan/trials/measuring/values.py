"""A few numbers for each value that the program holds, and for its random generators."""

import math
import pickle
import random
import sys
import zlib
from collections.abc import Container
from types import FrameType
from typing import Any

import torch

from gradsan._torch import tensor_info
from gradsan.model.trial import Sketch, Value
from gradsan.observe.heap.members import is_a
from gradsan.observe.weights.sketches import is_coarse, sketch
from gradsan.trials.measuring import variables
from gradsan.trials.measuring.variables import Reached

_MOST_ELEMENTS = 2**22
"""Of a larger tensor, an even sample is read."""


def of_program(frames: list[FrameType], trained: Container[int]) -> dict[str, Value]:
    """`trained` has the ids of the leaves that are being trained."""
    values = _global_generators()
    held = list(variables.reachable(frames))
    # Gradients are compared as they arrive. What is left in one depends on how it is cleared.
    gradients = _gradients_by_id(held)
    for reached in held:
        if reached.name in values or id(reached.value) in gradients:
            continue
        value = _measure(reached)
        if value:
            value.trained = id(reached.value) in trained
            values[reached.name] = value
    return values


def _gradients_by_id(held: list[Reached]) -> dict[int, torch.Tensor]:
    gradients = {}
    for reached in held:
        tensor = reached.value
        if not is_a(tensor, torch.Tensor) or tensor_info.base_of(tensor) is not tensor:
            continue
        if tensor.is_leaf and tensor.grad is not None:
            gradients[id(tensor.grad)] = tensor.grad
    return gradients


def _global_generators() -> dict[str, Value]:
    states: dict[str, object] = {
        "torch": torch.get_rng_state().tolist(),
        "`random`": random.getstate(),
    }
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        states["NumPy"] = numpy_random.get_state(legacy=False)
    if torch.cuda.is_initialized() and not tensor_info.is_capturing():
        for i, state in enumerate(torch.cuda.get_rng_state_all()):
            states[f"cuda:{i}"] = state.tolist()
    return {f"the random generator of {owner}": _digest(state) for owner, state in states.items()}


def _measure(reached: Reached) -> Value | None:
    value = reached.value
    try:
        if is_a(value, torch.Tensor):
            return _of_tensor(value, reached.sort)
        if variables.is_generator(value):
            return _digest(_state_of(value))
        if variables.is_real_array(value) and value.ndim:
            return _of_array(value, reached.sort)
        if variables.is_real_array(value) or type(value) in (int, float, bool):
            sort = "number" if reached.sort == "variable" else reached.sort
            return Value(sort, Sketch([float(value)], abs(float(value))))
    except (RuntimeError, TypeError, ValueError, OverflowError):
        pass  # a form or a dtype that has no plain numbers
    return None


def _of_tensor(tensor: torch.Tensor, sort: str) -> Value | None:
    local = tensor_info.local_values(tensor)
    if local is None or local.is_quantized:
        return None
    sample = _sample(local.detach())
    is_rounded = local.is_floating_point() and is_coarse(local)
    return Value(
        sort, _finite_sketch(sample), local.numel(), is_rounded, tensor_info.version(local)
    )


def _of_array(array: Any, sort: str) -> Value:
    sample = torch.from_numpy(_sample(array).astype("float64", order="C"))
    return Value(sort, _finite_sketch(sample), array.size, coarse=array.dtype.name == "float16")


def _finite_sketch(values: torch.Tensor) -> Sketch:
    """The infinities of a mask would hide all its other values."""
    result = sketch(values)
    return result if math.isfinite(result.norm) else sketch(values.nan_to_num(0.5, 1.0, -1.0))


def _sample(values: Any) -> Any:
    """A view, so that nothing large is copied."""
    while math.prod(values.shape) > _MOST_ELEMENTS:
        stride = math.ceil(math.prod(values.shape) / _MOST_ELEMENTS)
        longest = values.shape.index(max(values.shape))
        whole_dimensions = [slice(None)] * longest
        values = values[(*whole_dimensions, slice(None, None, stride))]
    return values


def _state_of(generator: Any) -> object:
    if is_a(generator, torch.Generator):
        return generator.get_state().tolist()
    if is_a(generator, random.Random):
        return random.Random.getstate(generator)
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _digest(state: object) -> Value:
    return Value("generator", Sketch([float(zlib.crc32(pickle.dumps(state)))]))
