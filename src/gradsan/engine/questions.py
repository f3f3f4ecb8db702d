"""gradsan.explain(), path() and shared()."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gradsan._torch import hiding, nodes, tensor_info
from gradsan.engine import arguments, graph_nodes
from gradsan.engine.graph_nodes import GraphNode
from gradsan.model import plan
from gradsan.model.graph import VIEW_OPS, Graph, Node, State, saved_bytes
from gradsan.model.words import count, listing, size
from gradsan.report.pictures.sketch import variable_of


@dataclass(frozen=True, repr=False)
class Explanation:
    is_leaf: bool
    gets_grad: bool
    """Whether a backward pass through it fills its .grad."""
    sentences: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join(self.sentences)


def explain(tensor: torch.Tensor) -> Explanation:
    """Says whether a tensor is a leaf and why, if it gets a .grad, and what its graph holds."""
    arguments.tensor(tensor, "the argument of explain()")
    with hiding.unobserved():
        name = _name_of(tensor)
        if tensor.grad_fn is None:
            gets_grad = tensor.requires_grad and not _is_cut_view(tensor)
            return Explanation(True, gets_grad, _about_leaf(tensor, name))
        graph = graph_nodes.look([tensor]).graph
    sentences = _about_non_leaf(tensor, name, graph) + _about_graph(graph)
    return Explanation(False, tensor.retains_grad, tuple(sentences))


def _name_of(tensor: torch.Tensor) -> str:
    heap = graph_nodes.callers_heap()
    for link in heap.tensors:
        if link.value is tensor:
            return f"`{heap.holder(link)}`"
    return "This tensor"


def _variables(some: Iterable[Node]) -> list[str]:
    return [f"`{name}`" for name in map(variable_of, some) if name]


def _in_brackets(text: str) -> str:
    return f" ({text})" if text else ""


def _is_cut_view(tensor: torch.Tensor) -> bool:
    """A view made under no_grad says that it requires grad, and passes none on."""
    base = tensor_info.base_of(tensor)
    return base is not tensor and base.requires_grad


def _about_leaf(tensor: torch.Tensor, name: str) -> tuple[str, ...]:
    if _is_cut_view(tensor):
        return (
            f"{name} is a leaf: it is a view made under no_grad,"
            " so no graph leads from it to its base.",
            "Its .grad stays None.",
        )
    if not tensor.requires_grad:
        return (
            f"{name} is a leaf, as is every tensor that does not require grad: it has no graph.",
            _why_it_needs_no_grad(tensor),
            "Its .grad is not filled.",
        )
    state = "it is None so far"
    if tensor.grad is not None:
        state = "it already holds a gradient, which the next one is added to"
    return (
        f"{name} is a leaf: it requires grad, and no recorded op computed it.",
        f"A backward pass through anything computed from it fills its .grad; {state}.",
    )


def _why_it_needs_no_grad(tensor: torch.Tensor) -> str:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return f"Its type, {tensor.dtype}, cannot have gradients."
    if tensor.is_inference():
        return "It was made under inference_mode."
    if isinstance(tensor, torch.nn.Parameter):
        return "It is a frozen parameter."
    return "Nothing that it came from required grad, or it was detached or made under no_grad."


def _about_non_leaf(tensor: torch.Tensor, name: str, graph: Graph) -> list[str]:
    root = graph.root_nodes[0]
    op = f"{root.op} at {root.site}" if root.site else root.op
    sources = _in_brackets(listing(_variables(graph.inputs_of(root)), 2))
    sentences = [
        f"{name} is not a leaf: {op} computed it from a tensor that requires grad{sources}."
    ]
    if root.op in VIEW_OPS | {"ToCopy", "Clone"}:
        sentences.append(
            "Indexing, reshaping, casting and moving are ops like any other:"
            " each gives a new tensor with a grad_fn."
        )
    if tensor.retains_grad:
        sentences.append(
            "Its .grad is filled all the same, because retain_grad() was called on it."
        )
    else:
        sentences.append(
            "Gradient passes through it, but its .grad stays None"
            " unless you call retain_grad() on it first."
        )
    return sentences


def _about_graph(graph: Graph) -> list[str]:
    leaves = [node for node in graph.nodes if node.leaf]
    ops = count(len(graph.nodes) - len(leaves), "op")
    reach = count(len(leaves), "leaf", "leaves") + _in_brackets(listing(_variables(leaves)))
    sentences = [f"Its graph has {ops} and reaches {reach}."]
    freed = sum(node.has(State.FREED) for node in graph.nodes)
    if freed:
        sentences.append(f"{freed:,} of them lost the tensors that they saved.")

    result = plan.plan_pass(graph)
    if result.blocked:
        reason = graph_nodes.why_blocked(result.blocked)
        sentences.append(f"backward() through it fails at {GraphNode(result.blocked)}: {reason}.")
    elif result.frees:
        held = size(saved_bytes(graph.nodes))
        savers = count(len(result.frees), "op")
        sentences.append(
            f"It holds {held} saved by {savers}, parameters apart; backward() frees that."
        )
    elif not freed:
        sentences.append(
            "None of them saved a tensor, so any number of backward passes can go through it."
        )
    return sentences


class Path(list[GraphNode]):
    """From the output's node down to the tensor's."""

    def __repr__(self) -> str:
        heading = f"Gradient gets there by {count(len(self), 'node')}:"
        return "\n".join([heading, *graph_nodes.abridged(self, "  {}".format)])


def path(output: torch.Tensor, tensor: torch.Tensor) -> Path | None:
    """A shortest way by which gradient gets from the output to the tensor, or None."""
    arguments.tensor(output, "output")
    arguments.tensor(tensor, "tensor")
    taken = graph_nodes.look([output])
    goals = taken.find([tensor])
    if not goals:
        return None
    goal = goals[0]
    if goals == taken.graph.root_nodes and output.output_nr == tensor.output_nr:
        return Path([GraphNode(goal)])

    def takes_the_tensor(node: Node) -> bool:
        # An op with several outputs may be in the graph through another of them.
        return (taken.live[goal.index], tensor.output_nr) in taken.live[node.index].next_functions

    route = taken.graph.route(taken.graph.root_nodes, takes_the_tensor)
    return None if route is None else Path(map(GraphNode, [*route, goal]))


@dataclass(frozen=True, repr=False)
class Sharing:
    """True if the graphs have an op in common."""

    nodes: list[GraphNode]
    """The ops in both graphs."""
    leaves: list[torch.Tensor]
    breaks: bool | None
    """Whether backward() on one makes it fail on the other; None if that cannot be known."""
    sentences: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.nodes)

    def __repr__(self) -> str:
        return "\n".join(self.sentences)


def shared(a: torch.Tensor, b: torch.Tensor) -> Sharing:
    """What the graphs of two tensors share, and whether backward() on one breaks the other."""
    first = arguments.tensors(arguments.tensor(a, "a"), "a")
    second = arguments.tensors(arguments.tensor(b, "b"), "b")
    taken = graph_nodes.look(first + second)
    graph = taken.graph
    under_second = set(graph.below(graph.root_nodes[1:]))
    common = [node for node in graph.below(graph.root_nodes[:1]) if node in under_second]
    ops = [node for node in common if not node.leaf]
    leaves = [node for node in common if node.leaf]

    fragile = []
    breaks: bool | None = False
    for node in ops:
        is_custom = isinstance(taken.live[node.index], nodes.CustomNode)
        fails = plan.fails_once_freed(node, is_custom=is_custom)
        if fails:
            fragile.append(node)
        elif fails is None:
            breaks = None
    if fragile:
        breaks = True

    shared_ops = count(len(ops), "op") if ops else "no op"
    sentences = [f"The two graphs share {shared_ops} and {count(len(leaves), 'leaf', 'leaves')}."]
    if ops:
        sentences.append(f"They meet at {_listed(_meeting_points(graph, ops))}.")
    sentences.append(_whether_it_breaks(breaks, fragile, ops, leaves))
    tensors = list(map(taken.variable, leaves))
    return Sharing(list(map(GraphNode, ops)), tensors, breaks, tuple(sentences))


def _listed(some: list[Node]) -> str:
    return listing(str(GraphNode(node)) for node in some)


def _meeting_points(graph: Graph, shared_ops: list[Node]) -> list[Node]:
    inside = set(shared_ops)
    points = []
    for node in shared_ops:
        if node.index in graph.roots or not inside.issuperset(graph.consumers_of(node)):
            points.append(node)
    return points


def _whether_it_breaks(
    breaks: bool | None, fragile: list[Node], ops: list[Node], leaves: list[Node]
) -> str:
    if breaks:
        sentence = f"backward() on one breaks the other: it frees what {_listed(fragile)} saved."
        if any(node.has(State.FREED) for node in fragile):
            sentence += " That has happened already."
        return sentence
    if breaks is None:
        return (
            "Whether backward() on one breaks the other depends on"
            " whether a custom backward reads its saves."
        )
    if ops:
        return "backward() on one leaves the other working: the shared ops need no saved tensor."
    if leaves:
        return "backward() on one leaves the other working: a leaf has nothing to free."
    return "backward() on one leaves the other working."
