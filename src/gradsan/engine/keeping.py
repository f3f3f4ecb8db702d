"""gradsan.backward() and gradsan.grad(): PyTorch's own pass, freeing all but what later passes need."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from gradsan._torch import nodes, saves
from gradsan._torch.calls import Request
from gradsan.engine import arguments, graph_nodes
from gradsan.engine.arguments import GraphError
from gradsan.engine.graph_nodes import GraphNode
from gradsan.model.graph import Node, State
from gradsan.model.plan import plan_pass
from gradsan.model.words import count, listing
from gradsan.observe import stacks
from gradsan.observe.graph import snapshot
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.session import current


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
    *,
    keep: Any = (),
) -> None:
    """torch.autograd.backward, which also keeps the graphs of the tensors in `keep` for another pass.

    If the pass is bound to fail on a freed or overwritten tensor, it raises before any .grad has changed.
    """
    roots, wanted = arguments.tensors(tensors, "tensors"), _listed(inputs)
    with _keeping(roots, wanted, keep, retain_graph, create_graph, accumulates=True) as retain:
        torch.autograd.backward(roots, grad_tensors, retain, create_graph, grad_variables, wanted)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    *,
    keep: Any = (),
) -> Any:
    """torch.autograd.grad, which also keeps the graphs of the tensors in `keep` for another pass."""
    roots, wanted = arguments.tensors(outputs, "outputs"), arguments.tensors(inputs, "inputs")
    options = (create_graph, only_inputs, allow_unused, is_grads_batched, materialize_grads)
    with _keeping(roots, wanted, keep, retain_graph, create_graph, accumulates=False) as retain:
        asked: Any = inputs if isinstance(inputs, Mapping) else wanted
        return torch.autograd.grad(roots, asked, grad_outputs, retain, *options)


def _listed(inputs: Any) -> list[Any] | None:
    return None if inputs is None else arguments.tensors(inputs, "inputs")


@contextmanager
def _keeping(
    roots: list[Any],
    wanted: list[Any] | None,
    keep: Any,
    retain_graph: bool | None,
    create_graph: bool,
    accumulates: bool,
) -> Iterator[bool]:
    """Checks the pass and sets up the releasing. Gives the retain_graph to run it with."""
    kept = arguments.tensors(keep, "keep", may_be_empty=True, need_graph=False)
    retains = create_graph if retain_graph is None else retain_graph
    with nodes.unobserved():
        taken = snapshot.take(roots, also=kept)
        targets = None if wanted is None else taken.find(wanted)
        result = plan_pass(taken.graph, targets, accumulates=accumulates, keep=taken.find(kept))
        if result.blocked:
            raise _refusal(taken, result.blocked, roots, wanted, accumulates)
        freed = set(result.frees)
        is_selective = any(
            (node.saves or node.opaque or _is_custom(taken, node)) and node not in freed
            for node in result.runs
        )
    if retains or not kept or not is_selective:
        yield retains
        return
    if donating := [node for node in result.runs if saves.donates_buffers(taken.live[node.index])]:
        raise GraphError(
            f"{GraphNode(donating[0])} was compiled to overwrite its saved tensors, so no part of this graph can be"
            " kept: set torch._functorch.config.donated_buffer = False before the first pass"
        )

    stack = stacks.stack_of(stacks.users_frames(sys._getframe()))  # noqa: SLF001
    caller = f"gradsan.{'backward' if accumulates else 'grad'}()" + (
        f" at {stack[0]}" if stack else ""
    )
    marker = saves.Released(
        f"{caller} released this part of it. Add the tensor that is reused to keep=."
    )

    def release(*_: object) -> None:
        saves.release(
            nodes.running_node(), marker
        )  # asking for the node avoids a cycle through its own hook

    handles = [taken.live[node.index].register_hook(release) for node in result.frees if node.saves]
    try:
        with current.releasing({taken.live[node.index] for node in result.frees}):
            yield True
    finally:
        for handle in handles:
            handle.remove()
    if stuck := [node for node in result.frees if node.opaque or node.has(State.PACKED)]:
        warnings.warn(
            f"{caller} could not release what {count(len(stuck), 'node')} saved"
            f" ({listing(node.name for node in stuck)}):"
            " PyTorch hides those tensors, or they have hooks of their own. They are freed with the graph.",
            stacklevel=4,
        )


def _is_custom(taken: Snapshot, node: Node) -> bool:
    return isinstance(taken.live[node.index], nodes.CustomNode)


def _refusal(
    taken: Snapshot, blocked: Node, roots: list[Any], wanted: list[Any] | None, accumulates: bool
) -> GraphError:
    taken.name_from(graph_nodes.callers_heap())
    lead = (
        f"A saved tensor has been {saves.MODIFIED_MESSAGE}"
        if blocked.has(State.MODIFIED)
        else f"Trying to {saves.FREED_MESSAGE}"
    )
    reason = saves.release_note(taken.live[blocked.index]) or f"{graph_nodes.why_blocked(blocked)}."
    error = GraphError(
        f"{lead}: {GraphNode(blocked)} cannot run, because {reason} No .grad was changed."
    )
    current.refused(Request(roots, False, False, wanted or (), accumulates), error)
    return error
