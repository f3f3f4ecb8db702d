"""gradsan.backward() and gradsan.grad(): a pass that frees all but what later passes need.

It is PyTorch's own pass, run with retain_graph=True. A hook on each node that is not kept releases
its saves as soon as it has run.
"""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from gradsan._torch import hiding, nodes, saves
from gradsan._torch.calls import Request
from gradsan.engine import arguments, graph_nodes
from gradsan.engine.arguments import GraphError
from gradsan.engine.graph_nodes import GraphNode
from gradsan.model.graph import Node, State
from gradsan.model.plan import Pass, plan_pass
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
    """torch.autograd.backward, which also keeps the graphs of the tensors in `keep` for later.

    A pass that is bound to fail on a freed or overwritten tensor raises before any .grad changes.
    """
    roots = arguments.tensors(tensors, "tensors")
    wanted = None if inputs is None else arguments.tensors(inputs, "inputs")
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
    """torch.autograd.grad, which also keeps the graphs of the tensors in `keep` for later."""
    roots = arguments.tensors(outputs, "outputs")
    wanted = arguments.tensors(inputs, "inputs")
    options = (create_graph, only_inputs, allow_unused, is_grads_batched, materialize_grads)
    with _keeping(roots, wanted, keep, retain_graph, create_graph, accumulates=False) as retain:
        asked: Any = inputs if isinstance(inputs, Mapping) else wanted
        return torch.autograd.grad(roots, asked, grad_outputs, retain, *options)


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
    with hiding.unobserved():
        taken = snapshot.take(roots, also=kept)
        targets = None if wanted is None else taken.find(wanted)
        result = plan_pass(taken.graph, targets, accumulates=accumulates, keep=taken.find(kept))
        if result.blocked:
            raise _refusal(taken, result.blocked, roots, wanted, accumulates)
        is_selective = _keeps_any_save(taken, result)
    if retains or not kept or not is_selective:
        yield retains
        return
    _refuse_donated_buffers(taken, result)

    caller = _describe_caller("backward" if accumulates else "grad")
    marker = saves.Released(
        f"{caller} released this part of it. Add the tensor that is reused to keep=."
    )

    def release(*_: object) -> None:
        # It asks for the node, since a hook that held its own node would be a cycle.
        saves.release(nodes.running_node(), marker)

    handles = [taken.live[node.index].register_hook(release) for node in result.frees if node.saves]
    try:
        with current.releasing({taken.live[node.index] for node in result.frees}):
            yield True
    finally:
        for handle in handles:
            handle.remove()
    stuck = [node for node in result.frees if node.opaque or node.has(State.PACKED)]
    if stuck:
        warnings.warn(
            f"{caller} could not release what {count(len(stuck), 'node')} saved"
            f" ({listing(node.name for node in stuck)}): PyTorch hides those tensors,"
            " or they have hooks of their own. They are freed with the graph.",
            stacklevel=4,
        )


def _keeps_any_save(taken: Snapshot, result: Pass) -> bool:
    """If not, an ordinary pass does what is asked."""
    for node in set(result.runs).difference(result.frees):
        if node.saves or node.opaque or isinstance(taken.live[node.index], nodes.CustomNode):
            return True
    return False


def _refuse_donated_buffers(taken: Snapshot, result: Pass) -> None:
    for node in result.runs:
        if saves.donates_buffers(taken.live[node.index]):
            raise GraphError(
                f"{GraphNode(node)} was compiled to overwrite its saved tensors, so no part of"
                " this graph can be kept: set torch._functorch.config.donated_buffer = False"
                " before the first pass"
            )


def _describe_caller(function: str) -> str:
    stack = stacks.stack_of(stacks.users_frames(sys._getframe()))  # noqa: SLF001
    return f"gradsan.{function}() at {stack[0]}" if stack else f"gradsan.{function}()"


def _refusal(
    taken: Snapshot, blocked: Node, roots: list[Any], wanted: list[Any] | None, accumulates: bool
) -> GraphError:
    """It begins with PyTorch's own words, which programs and people search for."""
    taken.name_from(graph_nodes.callers_heap())
    lead = f"Trying to {saves.FREED_MESSAGE}"
    if blocked.has(State.MODIFIED):
        lead = f"A saved tensor has been {saves.MODIFIED_MESSAGE}"
    reason = saves.release_note(taken.live[blocked.index]) or f"{graph_nodes.why_blocked(blocked)}."
    error = GraphError(
        f"{lead}: {GraphNode(blocked)} cannot run, because {reason} No .grad was changed."
    )
    current.refused(Request(roots, False, False, wanted or (), accumulates), error)
    return error
