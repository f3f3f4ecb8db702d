"""Running single nodes outside PyTorch's engine."""

import torch

from gradsan._torch import nodes, saves
from gradsan._torch.nodes import ACCUMULATE_GRAD, CustomNode, LiveNode

Gradient = torch.Tensor | None


def obstacle(node: LiveNode) -> str | None:
    """Why the node cannot be run by itself without changing something."""
    if not isinstance(node, CustomNode):
        return None
    function = node._forward_cls  # type: ignore[attr-defined]
    if saves.is_compiled(node):
        return "a compiled backward may overwrite its saved tensors; step through the model without torch.compile"
    if function.__name__.endswith("CheckpointFunction"):
        return "a reentrant checkpoint runs a pass of its own, which fills .grad; pass use_reentrant=False"
    if function.__module__.startswith(("torch.distributed.fsdp", "torch.nn.parallel.distributed")):
        return "DDP and FSDP need PyTorch's engine; step through the model without them"
    if getattr(function, "clear_saved_tensors_on_access", False):
        return "it frees its saved tensors when they are read"
    return None


def _no_hook(*gradients: object) -> None:
    return None


def has_node_hooks(node: LiveNode) -> bool:
    """A node keeps its Python hooks in two dicts, to which only the handle of one more hook leads."""
    if type(node) is ACCUMULATE_GRAD:
        return False
    with node.register_prehook(_no_hook) as before, node.register_hook(_no_hook) as after:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (before, after))


def run(node: LiveNode, incoming: list[Gradient]) -> list[Gradient]:
    """One gradient for each of the node's edges."""
    try:
        if not isinstance(node, CustomNode):
            result = node(*incoming)
            return list(result) if isinstance(result, tuple) else [result]
        return _run_custom(node, incoming)
    except RuntimeError as error:
        if "callbacks can only be installed during backward" in str(error):
            raise RuntimeError(
                f"steps() cannot run {node.name()}: it queues a callback in PyTorch's engine"
            ) from error
        raise


def _run_custom(node: LiveNode, incoming: list[Gradient]) -> list[Gradient]:
    forms = nodes.output_forms(node)
    filled = [
        _zeros(form) if gradient is None else gradient
        for gradient, form in zip(incoming, forms, strict=True)
    ]
    result = (
        node.apply(filled)
        if getattr(node._forward_cls, "boxed_grads_call", False)
        else node.apply(*filled)
    )
    # backward() answers for every argument of forward(), and only the tensors among those have edges.
    answers = result if isinstance(result, tuple) else (result,)
    needed = iter(
        [answer for answer, need in zip(answers, node.needs_input_grad, strict=False) if need]
    )
    return [None if other is None else next(needed) for other, _ in node.next_functions]


def _zeros(form: LiveNode) -> Gradient:
    try:
        return torch.zeros(form.shape, dtype=form.dtype, device=form.device)
    except RuntimeError:  # an output that was no differentiable tensor
        return None


def fit(gradient: torch.Tensor, node: LiveNode, slot: int) -> torch.Tensor:
    """Gives a gradient the shape, type and device of the forward value."""
    form = nodes.output_forms(node)[slot]
    if not gradient.is_nested and list(gradient.shape) != list(form.shape):
        gradient = gradient.sum_to_size(form.shape)
    dtype = (
        getattr(node.variable, "grad_dtype", form.dtype)
        if type(node) is ACCUMULATE_GRAD
        else form.dtype
    )
    return gradient.to(device=form.device, dtype=dtype or gradient.dtype)
